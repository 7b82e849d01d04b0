"""Choosing how `laplace` computes the curvature, from one trace of the model.

A tap records the inputs and the pre-activations of a dense or convolutional layer. The curvature of
a tapped layer comes from those tensors; any other weight needs a gradient for each example.
"""

import dataclasses
import functools
import math
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
from keras import layers

from tfp_bdl._backend import autodiff, compiling, devices, ops, positions_of
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl._graph import graphs, programs
from tfp_bdl._keras import captured_weights_error, keras_internals, positions_read
from tfp_bdl._model import ModelFunction, Outputs
from tfp_bdl.likelihoods import Categorical, count_elements, distribution_at, untempered

KINDS = ("full", "kronecker", "diagonal")

_EXAMPLES = 7919  # A prime, so that the trace shows where the examples' axis has gone.
# For "auto". An eigendecomposition takes the cube of the size; of 2,048, a few seconds.
_LARGEST_MATRIX = {"full": 2048, "kronecker": 8192}
_BYTES_PER_ENTRY = 5 * 8  # The sum, a batch's term, the eigenvectors and LAPACK's room.
_DEVICE_BYTES_PER_ENTRY = 2 * 8  # A batch's sum over the probes, and one probe's term.
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_COPYING = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims"}
_AFFINE = {"Mul", "AddV2", "Sub", "ConcatV2"}  # With a constant, as for `LearnedScale`.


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
        has_bias = len(self.positions) > 1
        return ops.concatenate([rows, ops.ones_like(rows[..., :1])], -1) if has_bias else rows


class Tap(NamedTuple):
    """One call of a linear map."""

    map: LinearMap
    inputs: Tensor
    outputs: Tensor
    mask: Tensor | None = None  # Of the inputs.


class TappedModel:
    """A copy of the model whose dense and convolutional layers record their calls.

    Attributes:
        maps: A map for each stock Dense or Conv layer whose kernel is among `positions`.
        unseen: The maps whose weights are also read where no tap can see. They get no taps.
    """

    def __init__(self, model: keras.Model, positions: Collection[int]) -> None:
        copy, self.maps = keras_internals.shallow_copy(model), []
        for layer in filter(_is_plain, keras_internals.all_layers(copy)):
            variables = [layer.kernel, layer.bias] if layer.use_bias else [layer.kernel]
            own = positions_of(variables, model.weights)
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

    def find_tied_weights(
        self, program: graphs.Program, outputs: Outputs, taps: Sequence[Tap]
    ) -> None:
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
        @compiling.without_autograph
        def call(layer: keras.Layer, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if compiling.current_trace() != self._trace:  # It runs in a loop or function.
                self.unseen.add(linear)
            if linear in self.unseen:
                return type(layer).call(layer, inputs, *args, **kwargs)
            activation, vars(layer)["activation"] = layer.activation, None  # The layer is a copy.
            outputs = self._mark(type(layer).call(layer, inputs, *args, **kwargs))
            vars(layer)["activation"] = activation
            self._taps.append(Tap(linear, inputs, outputs, keras_internals.mask_of(inputs)))
            return outputs if activation is None else activation(outputs)

        return call


@dataclasses.dataclass(frozen=True)
class CurvaturePlan:
    """How the chosen weights are divided, for one `kind` of curvature.

    Attributes:
        calls: The linear maps whose curvature comes from their taps, once for each call.
        others: The positions of the other chosen weights.
        heads: If the scored heads are linear in the chosen weights, the one that each call gives.
        tasks: The task of each scored head, as in `Prediction.task`.
    """

    function: ModelFunction
    tapped: TappedModel
    kind: str
    calls: list[LinearMap]
    others: list[int]
    heads: list[int] | None
    tasks: dict[int, str]

    @classmethod
    def of(
        cls,
        model: keras.Model,
        function: ModelFunction,
        program: graphs.Program,
        positions: list[int],
        likelihoods: Sequence[Any],
        curvature: str,
    ) -> Self:
        """`program` is a trace of `function`, and `likelihoods` has one or None per head."""
        chosen = [function.variables[i] for i in positions]
        if captured := positions_read(chosen, program.variables):
            raise captured_weights_error([chosen[i] for i in captured])
        tapped = TappedModel(model, positions)
        traced, outputs, taps, head_kinds = _trace_taps(tapped, program, likelihoods)
        tasks = {head: each.task for head, each in head_kinds.items()}

        def planned(kind: str, heads: list[int] | None) -> Any:
            unfit = {tap.map for tap in taps if heads is None and not _can_give(tap, kind)}
            calls = [tap.map for tap in taps if tap.map not in unfit]
            others = sorted(set(positions).difference(*(each.positions for each in calls)))
            return cls(function, tapped, kind, calls, others, heads, tasks)

        others = set(positions).difference(*(tap.map.positions for tap in taps))
        heads = None if others else _linear_heads(traced, outputs, taps, likelihoods, head_kinds)
        for likelihood, head in zip(likelihoods, outputs.values, strict=True):
            plain = untempered(likelihood)
            if not (getattr(plain, "from_logits", True) or programs.ending_of(head)):
                raise ValueError(
                    "Probabilities cannot be linearised, so the model must give logits, or have "
                    "Keras's own softmax or sigmoid as its last step, outside any loop."
                )
        plans = {kind: planned(kind, heads) for kind in KINDS}
        if curvature == "kronecker" and not plans[curvature].calls:
            raise ValueError(
                '`curvature` must be "full" or "diagonal" here: a Kronecker curvature needs a '
                "stock Dense or Conv layer among `layers`, without LoRA and outside any loop."
            )
        if curvature == "auto":
            curvature = next(kind for kind, plan in plans.items() if plan.is_affordable())
        plans[curvature].refuse_beyond_memory()
        return plans[curvature]

    @property
    def maps(self) -> list[LinearMap]:
        return list(dict.fromkeys(self.calls))

    def is_affordable(self) -> bool:
        if self.kind == "diagonal":
            return True
        sides = self._sides()
        return 0 < max(sides, default=0) <= _LARGEST_MATRIX[self.kind] and not self._excess()

    def refuse_beyond_memory(self) -> None:
        if excess := self._excess():
            cheaper = " or ".join(f'"{kind}"' for kind in KINDS[KINDS.index(self.kind) + 1 :])
            advice = f"Choose fewer `layers`, or {cheaper}" if cheaper else "Choose fewer `layers`"
            raise MemoryError(f"The {self.kind} curvature of these weights {excess}. {advice}.")

    def _excess(self) -> str | None:
        """Says which memory is too small, if any is."""
        needs = [(self._bytes(), checks.total_memory(), "memory")]
        if (free := devices.free_bytes()) is not None:
            needs.append((self._device_bytes(), free, "device's free memory"))
        for needed, available, name in needs:
            if needed > available / 2:
                return f"needs {needed / 1e9:,.1f} GB, more than half of the {name}"
        return None

    def _device_bytes(self) -> int:
        """A full curvature, and any of the last layers alone, is summed on the host."""
        if self.heads is not None or self.kind == "full":
            return 0
        entries = [side**2 for side in self._sides()] or self._sizes()
        return _DEVICE_BYTES_PER_ENTRY * sum(entries)

    def _sides(self) -> list[int]:
        """The sizes of the square matrices that this plan decomposes."""
        if self.kind == "kronecker":
            return [side for each in self.maps for side in (each.fan_in, each.width)]
        return self._sizes() if self.kind == "full" else []

    def _sizes(self) -> list[int]:
        others = sum(math.prod(self.function.variables[i].shape) for i in self.others)
        return [*(each.fan_in * each.width for each in self.maps), others]

    def _bytes(self) -> int:
        return _BYTES_PER_ENTRY * (sum(side**2 for side in self._sides()) + sum(self._sizes()))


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


class _HeadKind(NamedTuple):
    task: str
    has_information: bool


def _trace_taps(
    tapped: TappedModel, program: graphs.Program, likelihoods: Sequence[Any]
) -> tuple[graphs.Program, Outputs, list[Tap], dict[int, _HeadKind]]:
    """A trace for `_EXAMPLES` examples; its outputs, its taps, and each scored head's kind."""
    maps: list[LinearMap] = []
    head_kinds = {}

    def forward(weights: list[Tensor], x: Nest) -> Nest:
        outputs, taps = tapped.forward(weights, x)
        maps[:] = [tap.map for tap in taps]
        for head, likelihood in enumerate(likelihoods):
            if likelihood is not None:
                distribution = distribution_at(likelihood, outputs.values[head])
                head_kinds[head] = _HeadKind(
                    distribution.task, bool(distribution.fisher_information())
                )
        return outputs, [(tap.inputs, tap.outputs) for tap in taps]

    def spec_of(part: Any) -> Any:
        return None if part is None else compiling.spec([_EXAMPLES, *part.shape[1:]], part.dtype)

    weights, x, _ = program.specs
    traced = graphs.Program(forward, [weights, keras.tree.map_structure(spec_of, x)])
    outputs, ends = traced.outputs
    taps = [Tap(each, *map(programs.origin_of, own)) for each, own in zip(maps, ends, strict=True)]
    tapped.find_tied_weights(traced, outputs, taps)
    return traced, outputs, [tap for tap in taps if tap.map not in tapped.unseen], head_kinds


def _can_give(tap: Tap, kind: str) -> bool:
    """Whether a tap gives that kind of curvature, after a backward pass."""
    if kind == "kronecker":  # A layer on a table has a gradient that is summed over the examples.
        return (count_elements(tap.inputs.shape) or 0) % _EXAMPLES == 0
    return kind == "diagonal" and tap.inputs.shape[0] == _EXAMPLES


def _linear_heads(
    program: graphs.Program,
    outputs: Outputs,
    taps: Sequence[Tap],
    likelihoods: Sequence[Any],
    head_kinds: Mapping[int, _HeadKind],
) -> list[int] | None:
    """For each tap, the scored head that it gives; None unless the heads are linear in them all."""
    reaches = [program.downstream([tap.outputs.op], through=programs.reads_values) for tap in taps]
    heads = [[h for h in head_kinds if outputs.values[h].op in reach] for reach in reaches]
    if any(len(each) != 1 for each in heads) or len({h for [h] in heads}) < len(taps):
        return None
    for tap, reach, [head] in zip(taps, reaches, heads, strict=True):
        tensor, likelihood = outputs.values[head], likelihoods[head]
        is_categorical = head_kinds[head].task == "categorical"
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
            if len(sources) != 1 or not is_allowed or _broadcasts(tensor, sources[0]):
                return None
            [tensor] = sources
        if not head_kinds[head].has_information:
            return None
    return [head for [head] in heads]


def _broadcasts(result: Tensor, source: Tensor) -> bool:
    """Whether arithmetic broadcasts one of the layer's outputs to several of the head's."""
    is_arithmetic = result.op.type in _AFFINE - {"ConcatV2"}
    return is_arithmetic and tuple(result.shape) != tuple(source.shape)
