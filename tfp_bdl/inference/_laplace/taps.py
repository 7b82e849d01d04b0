"""Tracing a model with the inputs and pre-activations of its dense and convolutional layers."""

import dataclasses
import math
import types
from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from tfp_bdl._backend import keras_internals
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest
from tfp_bdl._model.function import ModelFunction, Outputs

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

    def patches(self, inputs: tf.Tensor) -> tf.Tensor:
        """What the matrix multiplies, `[examples, places, fan_in]`."""
        shape = self.layer.kernel.shape[:-1]
        if isinstance(self.layer, _CONVOLUTIONS):
            picks = tf.reshape(tf.eye(math.prod(shape), dtype=inputs.dtype), [*shape, -1])
            inputs = self.layer.convolution_op(inputs, picks)
        rows = by_place(inputs, math.prod(shape))
        return tf.concat([rows, tf.ones_like(rows[..., :1])], -1) if self.positions[1:] else rows


class Tap(NamedTuple):
    """One call of a linear map."""

    map: LinearMap
    inputs: tf.Tensor
    outputs: tf.Tensor


class TappedModel:
    """The model at its present weights, to be traced.

    Attributes:
        maps: Of the layers whose kernels are among `positions`, and that may be linear maps.
    """

    def __init__(self, model: keras.Model, positions: Collection[int]) -> None:
        copy, self.maps = keras_internals.shallow_copy(model), []
        for layer in filter(_is_plain, keras_internals.all_layers(copy)):
            own = positions_of([layer.kernel, layer.bias][: 1 + layer.use_bias], model.weights)
            if own[0] in positions:
                self.maps.append(LinearMap(layer, tuple(i for i in own if i in positions)))
                vars(layer)["call"] = types.MethodType(self._tapping(self.maps[-1]), layer)
        self.function = ModelFunction(copy)
        self._taps: list[Tap] = []
        self._reads: dict[int, int] = {}
        self._weights: list[tf.Tensor] = []

    def forward(self, weights: list[tf.Tensor], x: Nest) -> tuple[Outputs, list[Tap]]:
        """The taps are of the maps whose every use has been seen.

        So not of one that runs in a loop or function of its own, or whose kernel is tied.
        """
        self._taps, self._reads, self._weights = [], {}, weights
        outputs = run_model(self.function, weights, x)
        graph = tf.compat.v1.get_default_graph()
        unseen = {tap.map for tap in self._taps if tap.outputs.graph is not graph}
        for each in self.maps:
            if any(len(weights[i].consumers()) != self._reads.get(i) for i in each.positions):
                unseen.add(each)
        return outputs, [tap for tap in self._taps if tap.map not in unseen]

    def _tapping(self, linear: LinearMap) -> Any:
        @tf.autograph.experimental.do_not_convert
        def call(layer: keras.Layer, inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            before = {i: len(self._weights[i].consumers()) for i in linear.positions}
            activation, vars(layer)["activation"] = layer.activation, None  # It is a passing copy.
            outputs = type(layer).call(layer, inputs, *args, **kwargs)
            vars(layer)["activation"] = activation
            for i, count in before.items():
                self._reads[i] = self._reads.get(i, 0) + len(self._weights[i].consumers()) - count
            self._taps.append(Tap(linear, inputs, outputs))
            return outputs if activation is None else activation(outputs)

        return call


def run_model(function: ModelFunction, weights: list[tf.Tensor], x: Nest) -> Outputs:
    """AutoGraph is on for the user's code, which may need it, and off for ours around it."""
    return tf.autograph.to_graph(ModelFunction.forward)(
        function, weights, x, tf.zeros([2], tf.uint32)
    )


def by_place(values: tf.Tensor, width: int) -> tf.Tensor:
    """`[examples, places, width]`, in at least single precision."""
    values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
    known = values.shape[1:-1].num_elements()
    return tf.reshape(values, [tf.shape(values)[0], known or -1, width])


def _is_plain(layer: keras.Layer) -> bool:
    if type(layer) not in (layers.Dense, *_CONVOLUTIONS) or not layer.built:
        return False
    if layer.lora_enabled or layer.quantization_mode:
        return False
    return type(layer) is layers.Dense or (
        (layer.groups, layer.data_format) == (1, "channels_last") and layer.padding != "causal"
    )
