"""Tracing a model with the inputs and pre-activations of its dense and convolutional layers."""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
from keras import layers

from tfp_bdl._backend import autodiff, compiling, graphs, keras_internals, ops
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._model.function import ModelFunction, Outputs
from tfp_bdl.likelihoods._targets import count_elements

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """A layer as one matrix, `[fan_in, width]`: its kernel, and then any bias as a last row."""

    layer: keras.Layer
    positions: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.layer.kernel.shape[-1]

    @property
    def fan_in(self) -> int:
        return math.prod(self.layer.kernel.shape[:-1]) + len(self.positions) - 1

    def patches(self, inputs: Tensor) -> Tensor:
        """What the matrix multiplies, `[examples, places, fan_in]`."""
        shape = self.layer.kernel.shape[:-1]
        if isinstance(self.layer, _CONVOLUTIONS):
            picks = ops.reshape(ops.beside().eye(math.prod(shape), inputs.dtype), [*shape, -1])
            inputs = self.layer.convolution_op(inputs, picks)
        rows = by_place(inputs, math.prod(shape))
        return (
            ops.concatenate([rows, ops.ones_like(rows[..., :1])], -1)
            if self.positions[1:]
            else rows
        )


class Tap(NamedTuple):
    """One call of a linear map."""

    map: LinearMap
    inputs: Tensor
    outputs: Tensor
    mask: Tensor | None = None  # Of the inputs.


class TappedModel:
    """The model at its present weights, to be traced.

    Attributes:
        maps: Of the layers whose kernels are among `positions`, and that may be linear maps.
        unseen: Those of them that are also used where no tap sees it. They have no taps.
    """

    def __init__(self, model: keras.Model, positions: Collection[int]) -> None:
        copy, self.maps = keras_internals.shallow_copy(model), []
        for layer in filter(_is_plain, keras_internals.all_layers(copy)):
            own = positions_of([layer.kernel, layer.bias][: 1 + layer.use_bias], model.weights)
            if own[0] in positions:
                self.maps.append(LinearMap(layer, tuple(i for i in own if i in positions)))
                vars(layer)["call"] = types.MethodType(self._tapping(self.maps[-1]), layer)
        self.function = ModelFunction(copy, use_cudnn=False)
        self.unseen: set[LinearMap] = set()
        self._taps: list[Tap] = []

    def forward(
        self, weights: list[Tensor], x: Nest, mark: autodiff.Mark = lambda outputs: outputs
    ) -> tuple[Outputs, list[Tap]]:
        """Each tap's outputs pass through `mark`, in order."""
        self._taps, self._mark, self._trace = [], mark, compiling.current_trace()
        return run_model(self.function, weights, x), self._taps

    def note_ties(self, program: graphs.Program, outputs: Outputs, taps: Sequence[Tap]) -> None:
        """Finds the maps whose weights are also read elsewhere, in a trace of `forward`."""
        needed, _ = program.upstream([each.op for each in outputs.values], lambda _: False)
        within: dict[LinearMap, set[Any]] = {each: set() for each in self.maps}
        for tap in taps:
            own, _ = program.upstream([tap.outputs.op], functools.partial(operator.is_, tap.inputs))
            within[tap.map].update(own)
        for linear, own_reads in within.items():
            names = {program.inputs[0][i].name for i in linear.positions}
            others = (each for each in needed if each not in own_reads)
            if any(tensor.name in names for each in others for tensor in each.inputs):
                self.unseen.add(linear)

    def _tapping(self, linear: LinearMap) -> Any:
        @compiling.as_written
        def call(layer: keras.Layer, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if compiling.current_trace() != self._trace:  # It runs in a loop or function.
                self.unseen.add(linear)
            if linear in self.unseen:
                return type(layer).call(layer, inputs, *args, **kwargs)
            activation, vars(layer)["activation"] = layer.activation, None  # It is a passing copy.
            outputs = self._mark(type(layer).call(layer, inputs, *args, **kwargs))
            vars(layer)["activation"] = activation
            self._taps.append(Tap(linear, inputs, outputs, keras_internals.mask_of(inputs)))
            return outputs if activation is None else activation(outputs)

        return call


def run_model(function: ModelFunction, weights: list[Tensor], x: Nest) -> Outputs:
    forward = compiling.with_autograph(ModelFunction.forward)
    return forward(function, weights, x, ops.beside().zeros([2], "uint32"))


def by_place(values: Tensor, width: int) -> Tensor:
    """`[examples, places, width]`, in at least single precision."""
    values = values if values.dtype == "float64" else ops.cast(values, "float32")
    known = count_elements(values.shape[1:-1])
    return ops.reshape(values, [ops.dynamic_shape(values)[0], known or -1, width])


def _is_plain(layer: keras.Layer) -> bool:
    if type(layer) not in (layers.Dense, *_CONVOLUTIONS) or not layer.built:
        return False
    if layer.lora_enabled or layer.quantization_mode:
        return False
    return type(layer) is layers.Dense or (
        (layer.groups, layer.data_format) == (1, "channels_last") and layer.padding != "causal"
    )
