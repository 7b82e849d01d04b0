"""Tracing a model with the inputs and pre-activations of its dense and convolutional layers."""

import dataclasses
import functools
import itertools
import math
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from tfp_bdl._backend import autodiff, compiling, ops, positions_of
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._graph import graphs, programs
from tfp_bdl._inference.laplace_curvature import Block, Fisher, Scales
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import ModelFunction, Outputs
from tfp_bdl.likelihoods import Categorical, Law, count_elements, law_at, unpadded

# MERGED taps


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
            picks = ops.reshape(ops.namespace().eye(math.prod(shape), inputs.dtype), [*shape, -1])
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
    return forward(function, weights, x, ops.namespace().zeros([2], "uint32"))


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


# MERGED output_layers:
# The curvature of layers that give a head's parameters directly. It needs no backward pass.
#
# At each place the Fisher matrix in the layer's outputs is diag(d) - p p', where p is zero but for a
# categorical head.


_COPYING = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}
_AFFINE = {"Mul", "AddV2", "Sub", "ConcatV2"}  # With a constant, as for `LearnedScale`.
_PENDING_BYTES = 32 * 2**20


class PlaceTerms(NamedTuple):
    """Each has a row for each place of each example."""

    patches: Tensor
    d: Tensor
    p: Tensor | None


class LawKind(NamedTuple):
    task: str
    has_information: bool


def heads_of(
    program: graphs.Program,
    outputs: Outputs,
    taps: Sequence[Tap],
    fisher: Fisher,
    laws: Mapping[int, LawKind],
) -> list[int] | None:
    """For each tap, the scored head that it gives; None unless the heads are linear in them all."""
    reaches = [program.downstream([tap.outputs.op], through=programs.reads_values) for tap in taps]
    heads = [[h for h in fisher.heads if outputs.values[h].op in reach] for reach in reaches]
    if any(len(each) != 1 for each in heads) or len({h for [h] in heads}) < len(taps):
        return None
    for tap, reach, [head] in zip(taps, reaches, heads, strict=True):
        tensor, likelihood = outputs.values[head], fisher.likelihoods[head]
        is_categorical = laws[head].task == "categorical"
        ending = programs.ending_of(tensor)
        if is_categorical:
            squash = "Softmax" if not getattr(likelihood, "from_logits", True) else None
            is_plain = type(likelihood) is Categorical and tensor.shape[-1] == tap.map.width
            if not is_plain or (ending[0].type if ending else None) != squash:
                return None
        elif ending and ending[0].type == "Softmax":
            return None
        allowed = _COPYING if is_categorical else _COPYING | _AFFINE
        while tensor is not tap.outputs:
            sources = [each for each in tensor.op.inputs if each.op in reach]
            is_allowed = tensor.op.type in allowed or tensor.op in ending[:1]
            if len(sources) != 1 or not is_allowed or _spreads(tensor, sources[0]):
                return None
            [tensor] = sources
        if not laws[head].has_information:
            return None
    return [head for [head] in heads]


def rows_of(
    tapped: TappedModel, weights: list[Tensor], x: Nest, heads: Sequence[int], fisher: Fisher
) -> tuple[Outputs, list[PlaceTerms]]:
    """The outputs of a pass, and the terms of each tap, which gives that one of the `heads`."""
    maps: list[LinearMap] = []

    def law_of(outputs: Outputs, head: int) -> Law:
        return law_at(fisher.likelihoods[head], outputs.values[head])

    def run(mark: autodiff.Mark) -> Nest:
        outputs, taps = tapped.forward(weights, x, mark)
        maps[:] = [tap.map for tap in taps]
        pairs = [law_of(outputs, head).information() for head in heads]
        parameters = [parameter for own in pairs for parameter, _ in own]
        information = [[each for _, each in own] for own in pairs]
        return parameters, (outputs, [tap.inputs for tap in taps], information)

    (outputs, inputs, information), pull_back = autodiff.to_marks(run)
    rows, places = [], itertools.count()
    count = sum(map(len, information))
    for number, (linear, head) in enumerate(zip(maps, heads, strict=True)):
        law, mask = law_of(outputs, head), outputs.masks[head]
        own = {next(places): each for each in information[number]}
        if law.task == "categorical":
            d = p = unpadded(law.arranged("float64").mean(), mask)
        else:
            roots = {place: unpadded(ops.sqrt(each), mask) for place, each in own.items()}
            alone = [
                [root if i == place else None for i in range(count)]
                for place, root in roots.items()
            ]
            slopes = [by_place(pull_back(each)[number], linear.width) for each in alone]
            d, p = ops.add_n(list(map(ops.square, slopes))), None
        rows.append(_by_row(linear, linear.patches(inputs[number]), d, p, mask))
    return outputs, rows


def _by_row(
    linear: LinearMap, patches: Tensor, d: Tensor, p: Tensor | None, mask: Tensor | None
) -> PlaceTerms:
    if mask is not None:  # Padding must not count in the mean of the patches' products.
        is_data = ops.any(ops.reshape(d, [*ops.shape(patches)[:2], -1]) > 0, -1)
        patches = ops.where(is_data[..., None], patches, np.nan)
    d, p = (each if each is None else ops.reshape(each, [-1, linear.width]) for each in (d, p))
    return PlaceTerms(ops.reshape(patches, [-1, linear.fan_in]), d, p)


class OutputCurvature:
    """Sums one map's curvature, in float64."""

    def __init__(self, linear: LinearMap, kind: str) -> None:
        self._map, self._kind = linear, kind
        self._pending: list[list[np.ndarray]] = []
        self._sums: list[np.ndarray] = []
        self._count = self._pending_count = 0
        columns = linear.fan_in * linear.width if kind == "full" else linear.fan_in + linear.width
        self._most_pending = max(_PENDING_BYTES // (8 * columns), 1)

    def add(self, rows: PlaceTerms) -> None:
        self._pending.append([np.asarray(each) for each in rows if each is not None])
        self._pending_count += len(rows.d)
        if self._pending_count >= self._most_pending:
            self._flush()

    def block(self, scales: Scales) -> Block:
        self._flush()
        if self._kind == "kronecker":
            inputs, outputs = self._sums
            return Block.kronecker(self._map.positions, scales, inputs / self._count, outputs)
        make = Block.full if self._kind == "full" else Block.diagonal
        return make(self._map.positions, scales, *self._sums)

    def _flush(self) -> None:
        """Large products are faster than a batch's."""
        parts = [np.concatenate(each) for each in zip(*self._pending, strict=True)]
        for start in range(0, self._pending_count, self._most_pending):
            rows = [each[start : start + self._most_pending].astype(np.float64) for each in parts]
            is_data = ~np.isnan(rows[0][:, 0]) | rows[1].any(axis=1)
            terms = self._terms(*(rows if is_data.all() else [each[is_data] for each in rows]))
            self._sums = list(map(np.add, self._sums, terms)) if self._sums else terms
            self._count += is_data.sum()
        self._pending, self._pending_count = [], 0

    def _terms(self, a: np.ndarray, d: np.ndarray, p: np.ndarray | None = None) -> list[np.ndarray]:
        if p is not None:  # Rounded to float32, they would give diag(p) - p p' a false direction.
            d = p = p / np.maximum(p.sum(axis=1, keepdims=True), 0.5)
        if self._kind == "diagonal":
            return [np.square(a).T @ (d if p is None else d - p * p)]
        if self._kind == "kronecker":
            return [a.T @ a, np.diag(d.sum(axis=0)) - (0 if p is None else p.T @ p)]
        width = self._map.width
        full = np.zeros((self._map.fan_in * width,) * 2)
        if p is not None:
            products = (a[:, :, np.newaxis] * p[:, np.newaxis]).reshape(len(a), len(full))
            full -= products.T @ products
        for unit in range(width):
            scaled = a * np.sqrt(d[:, unit : unit + 1])
            full[unit::width, unit::width] += scaled.T @ scaled
        return [full]


def _spreads(result: Tensor, source: Tensor) -> bool:
    """Whether arithmetic broadcasts one of the layer's outputs to several of the head's."""
    is_arithmetic = result.op.type in _AFFINE - {"ConcatV2"}
    return is_arithmetic and tuple(result.shape) != tuple(source.shape)
