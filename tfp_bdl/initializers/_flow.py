"""Running a random sample of the data through any model, intercepting its mean-field layers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import devices, ops, replicas
from tfp_bdl._base import Inputs, Nest, Targets, Tensor, sizes
from tfp_bdl._data import arrays, as_tensors, streams
from tfp_bdl._keras import Substitution, datasets, keras_internals
from tfp_bdl._model import has_preprocessor, preprocessed_pairs, unmark_preprocessed
from tfp_bdl.initializers._layers import is_convolution
from tfp_bdl.layers import MeanFieldLinear, intercepting, outputs_at_mean, sampled_outputs

_MOST_BYTES = 2**29  # The limit on a dataset's sample. Arrays are not copied, and need no limit.
_MOST_ACTIVATIONS = 2**27  # The limit for one forward pass, and again for the cache between passes.
# The batch size is chosen to bound the activations, but only those of mean-field layers can be
# counted. So a model is assumed to hold at least this many per input element, as a ResNet does.
_ACTIVATIONS_PER_INPUT = 160
_LARGEST_BATCH = 2048
_SMALLEST_BATCH_FOR_BATCH_NORM = 32  # It fits in memory, since it is a usual training batch.

# Given a layer and the number of its call in the pass, it returns outputs that replace the layer's
# own before the activation, or None to keep those.
Override = Callable[[MeanFieldLinear, int], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Examples:
    """Nests of arrays, and the shuffled rows of them to use."""

    x: Nest
    y: Nest
    order: np.ndarray

    def __len__(self) -> int:
        return len(self.order)

    def take(self, positions: Any) -> tuple[Nest, Nest]:
        return arrays.take((self.x, self.y), self.order[positions])


class Batch(NamedTuple):
    x: Nest
    y: Nest
    rows: range


class _Reached(BaseException):
    """Ends a pass early. Keras would rewrite an `Exception`, and a user's layer might catch one."""


class Flow:
    """Eager forward passes in inference mode that change nothing in the model.

    Attributes:
        probe_outputs: The model's outputs for the probe, which is the first few examples.
        shapes: For each mean-field layer, the shape of one example's outputs in each call, with the
            channels last. The layers are in the order in which the data reaches them.
        batch_size: How many examples one pass can take in bounded memory.
    """

    probe_size = 8

    def __init__(
        self, model: keras.Model, examples: Examples, rng: np.random.Generator | None = None
    ) -> None:
        """With `rng` the layers sample, and without it they use their means."""
        self.model, self.examples, self._rng = model, examples, rng
        self._probe = examples.take(np.arange(self.probe_size) % len(examples))[0]
        self._cache: dict[Any, Tensor] = {}
        self._cache_space = most = sizes.within(4 * _MOST_ACTIVATIONS, devices.free_bytes()) // 4
        self.shapes: dict[MeanFieldLinear, list[tuple[int, ...]]] = {}
        with replicas.scope_of(model), intercepting(self._measure):
            # This also builds the model.
            self.probe_outputs = model(as_tensors(self._probe), training=False)
        counted = sum(math.prod(shape) for calls in self.shapes.values() for shape in calls)
        inputs = sum(np.size(leaf) for leaf in keras.tree.flatten(self._probe)) // self.probe_size
        size = max(3 * counted, _ACTIVATIONS_PER_INPUT * inputs)
        self.batch_size = 2 ** int(np.log2(np.clip(most // size, 1, _LARGEST_BATCH)))

    def in_order(self, layers: list[MeanFieldLinear]) -> list[MeanFieldLinear]:
        if missed := [layer.name for layer in layers if layer not in self.shapes]:
            raise ValueError(
                f"The data must reach every trainable mean-field layer, but not {missed}. Freeze "
                "those that inference does not use, and call none inside a compiled function."
            )
        return [layer for layer in self.shapes if layer in layers]

    def batches(self, count: int) -> Iterator[Batch]:
        """The first `count` examples, in batches of `batch_size`."""
        count = min(count, len(self.examples))
        for start in range(0, count, self.batch_size):
            rows = range(start, min(start + self.batch_size, count))
            yield Batch(*self.examples.take(rows), rows)

    def inputs_of(self, layer: MeanFieldLinear, batch: Batch) -> np.ndarray:
        """What the layer receives. Earlier layers must be final, since their outputs are cached."""
        return _join(layer, self._run(batch, None, layer, stop=True)[0], len(batch.rows))

    def inputs_and_outputs(
        self, layer: MeanFieldLinear, batch: Batch, override: Override | None = None
    ) -> tuple[np.ndarray, Nest]:
        """As `inputs_of`, and also the model's outputs."""
        inputs, outputs = self._run(batch, override, layer)
        return _join(layer, inputs, len(batch.rows)), outputs

    def inputs_and_layout(self, layer: MeanFieldLinear, batch: Batch) -> tuple[np.ndarray, Nest]:
        """As `inputs_and_outputs`, but quicker: only the outputs' shapes and masks are right."""
        heads = keras.tree.flatten(self.probe_outputs)
        if any(keras_internals.mask_of(head) is not None for head in heads):
            return self.inputs_and_outputs(layer, batch)
        return self.inputs_of(layer, batch), keras.tree.map_structure(
            lambda head: ops.repeat(head[:1], len(batch.rows), 0), self.probe_outputs
        )

    def probe_with(self, override: Override) -> Nest:
        """The model's outputs for the probe, after `override` has replaced some layers' outputs."""
        return self._run(Batch(self._probe, None, range(self.probe_size)), override)[1]

    def calibrate(self, norms: list[keras.Layer]) -> None:
        """Sets BatchNorm's statistics to a batch's, so that inference sees what training will."""
        if not norms:
            return
        size = max(self.batch_size, _SMALLEST_BATCH_FOR_BATCH_NORM)
        momenta = [norm.momentum for norm in norms]
        try:
            for norm in norms:
                norm.momentum = 0.0
            with Substitution() as scope, intercepting(self._propagate):
                self.model(as_tensors(self.examples.take(slice(size))[0]), training=True)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
        for variable in (v for norm in norms for v in (norm.moving_mean, norm.moving_variance)):
            if (value := scope.get_current_value(variable)) is not None:
                variable.assign(value)

    def _run(
        self,
        batch: Batch,
        override: Override | None,
        watched: MeanFieldLinear | None = None,
        *,
        stop: bool = False,
    ) -> tuple[list[Tensor], Nest]:
        """The inputs of each call of `watched`, and the outputs. `stop` skips the later layers."""
        calls, captured = dict.fromkeys(self.shapes, 0), []

        def intercept(layer: MeanFieldLinear, inputs: Tensor) -> Tensor:
            index, calls[layer] = calls[layer], calls[layer] + 1
            if layer is watched:
                captured.append(inputs)
                if stop and calls[layer] == len(self.shapes[layer]):
                    raise _Reached
            if override and (outputs := override(layer, index)) is not None:
                shape = (len(batch.rows), *self.shapes[layer][index])
                outputs = ops.broadcast_to(ops.namespace().cast(outputs, inputs.dtype), shape)
                return ops.reshape(outputs, (len(inputs), *shape[1 - inputs.ndim :]))
            if watched is None or captured:
                return self._propagate(layer, inputs)
            return self._cached((layer, index, batch.rows), inputs)

        with contextlib.suppress(_Reached), intercepting(intercept):
            return captured, self.model(as_tensors(batch.x), training=False)
        return captured, None

    def _cached(self, key: tuple[MeanFieldLinear, int, range], inputs: Tensor) -> Tensor:
        """The outputs of a layer that is already initialised, cached while there is space.

        The pass for each later layer then need not compute them again.
        """
        if key in self._cache:
            return self._cache[key]
        outputs = self._propagate(key[0], inputs)
        if math.prod(outputs.shape) <= self._cache_space:
            self._cache[key] = outputs
            self._cache_space -= math.prod(outputs.shape)
        return outputs

    def _propagate(self, layer: MeanFieldLinear, inputs: Tensor) -> Tensor:
        if self._rng is None:
            return outputs_at_mean(layer, inputs)
        key = ops.on_device(self._rng.integers(2**32, size=2, dtype=np.uint32))
        return sampled_outputs(layer, inputs, key)

    def _measure(self, layer: MeanFieldLinear, inputs: Tensor) -> Tensor:
        outputs = outputs_at_mean(layer, inputs)
        if not ops.has_value(outputs):
            return outputs  # Keras is working out shapes, or this is a user's compiled function.
        folded, rest = divmod(len(outputs), self.probe_size)
        if rest or (folded > 1 and is_convolution(layer)):
            raise ValueError(
                f"The inputs of {layer.name!r} must have a row for each example. Received: shape "
                f"{tuple(inputs.shape)} for {self.probe_size} examples"
            )
        steps = (folded,) if folded > 1 else ()  # The model has folded an axis into the batch.
        self.shapes.setdefault(layer, []).append((*steps, *outputs.shape[1:]))
        return outputs


def read(
    x: Inputs,
    y: Targets,
    *,
    limit: int | None,
    num_data: int,
    rng: np.random.Generator,
    model: keras.Layer | None = None,
) -> Examples:
    """A random sample of at most `limit` examples, after any preprocessor of `model`.

    Of a stream of unknown length, the first `num_data` examples are read.
    """
    if has_preprocessor(model) or arrays.is_stream(x):
        # A resumed run skips the initialiser, yet must train on the same batches as the first.
        # So this pass must not advance the order of `tfp_bdl.batches`.
        with datasets.keeping_position(x):
            pairs = _one_epoch(x, y, num_data)
            if has_preprocessor(model):
                pairs = preprocessed_pairs(model, pairs, None, 1)
            x, y = _reservoir(pairs, limit, rng)
        x = unmark_preprocessed(x)
    else:
        x, y = arrays.as_arrays("x", x), arrays.as_arrays("y", y)
    return Examples(x, y, rng.permutation(arrays.count_examples(x=x, y=y))[:limit])


def _one_epoch(x: Inputs, y: Targets, num_data: int) -> Iterator[tuple[Any, Any]]:
    if not arrays.is_stream(x) or arrays.count_batches(x, batch_size=1) is not None:
        yield from streams.pairs(x, y, batch_size=256)  # A stream keeps its own batches.
        return
    for batch in streams.pairs(streams.elements(x), y, batch_size=1):
        yield batch
        num_data -= arrays.count_examples(x=batch[0])
        if num_data <= 0:
            return


def _reservoir(batches: Iterator[Any], limit: int | None, rng: np.random.Generator) -> Any:
    """Keeps the examples with the lowest random ranks: a fair sample of sorted data too."""
    parts: list[tuple[Any, np.ndarray]] = []
    held, cutoff, capacity = 0, 1.0, 0
    for batch in batches:
        size = arrays.count_examples(x=batch[0])
        if not capacity:
            first = batch
            fits = _MOST_BYTES * size // arrays.count_bytes(batch)
            capacity = max(1, min(fits, limit or fits))
        _require_same_shapes(first, batch)
        ranks = rng.random(size)
        parts.append((arrays.take(batch, ranks < cutoff), ranks[ranks < cutoff]))
        held += len(parts[-1][1])
        if held > 1.5 * capacity:
            parts = [_lowest(parts, capacity)]
            held, cutoff = capacity, parts[0][1].max()
    return _lowest(parts, capacity)[0]


def _lowest(parts: list[tuple[Any, np.ndarray]], count: int) -> tuple[Any, np.ndarray]:
    joined, ranks = keras.tree.map_structure(arrays.join, *parts)
    kept = np.sort(np.argsort(ranks)[:count])
    return arrays.take(joined, kept), ranks[kept]


def _require_same_shapes(first: Any, batch: Any) -> None:
    shapes = [[array.shape[1:] for array in arrays.leaves(nest)] for nest in (first, batch)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            "The batches of `x` must hold examples of one shape: pad them, or pass one bucket. "
            f"Received: {shapes[0]} and {shapes[1]}"
        )


def _join(layer: MeanFieldLinear, captured: list[Tensor], size: int) -> np.ndarray:
    """The inputs of all the layer's calls in a pass of `size` examples, as one array.

    A dense layer's calls are stacked as positions. A convolution's may differ in size, so only the
    first is used.
    """
    arrays = [np.array(ops.cast(inputs, layer.variable_dtype)) for inputs in captured]
    if is_convolution(layer) or (len(arrays) == 1 and len(arrays[0]) == size):
        return arrays[0]
    return np.concatenate([array.reshape(size, -1, array.shape[-1]) for array in arrays], axis=1)
