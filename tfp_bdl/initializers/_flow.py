"""Following data through any model, by running it and intercepting its mean-field layers."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops, replicas
from tfp_bdl._base import Inputs, Nest, Targets, Tensor
from tfp_bdl._data import arrays, as_tensors, streams
from tfp_bdl._keras import datasets, keras_internals
from tfp_bdl._model import has_preprocessor, preprocessed_pairs, unmark_preprocessed
from tfp_bdl.layers import MeanFieldLayer, intercepting, outputs_at_mean, sampled_outputs

# MERGED _examples:
# A random sample of the data, in memory that does not grow with it.


_MOST_BYTES = 2**29  # Of the sample of a dataset. Arrays are not copied, and need no limit.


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


def read(
    x: Inputs,
    y: Targets,
    *,
    limit: int | None,
    num_data: int,
    rng: np.random.Generator,
    model: keras.Layer | None = None,
) -> Examples:
    """At most `limit` examples. A stream of unknown length is read for `num_data` of them.

    They have been through any preprocessor of `model`.
    """
    if has_preprocessor(model):
        raw = _one_epoch(x, y, num_data) if arrays.is_stream(x) else streams.pairs(x, y, 256)
        with datasets.unmoved(x):
            x, y = _reservoir(preprocessed_pairs(model, raw, None, 1), limit, rng)
        x = unmark_preprocessed(x)
    elif arrays.is_stream(x):
        # A resumed run skips the initialiser, yet must train on the same batches as the first.
        # So this pass must not advance the order of `tfp_bdl.batches`.
        with datasets.unmoved(x):
            x, y = _reservoir(_one_epoch(x, y, num_data), limit, rng)
    else:
        x, y = arrays.as_arrays("x", x), arrays.as_arrays("y", y)
    return Examples(x, y, rng.permutation(arrays.count_examples(x=x, y=y))[:limit])


def _one_epoch(x: Inputs, y: Targets, num_data: int) -> Iterator[tuple[Any, Any]]:
    if arrays.count_batches(x, batch_size=1) is not None:
        yield from streams.pairs(x, y, batch_size=1)
        return
    is_indexed = isinstance(x, keras.utils.PyDataset)
    source = (x[index] for index in itertools.count()) if is_indexed else iter(x)
    for batch in streams.pairs(source, y, batch_size=1):
        yield batch
        num_data -= arrays.count_examples(x=batch[0])
        if num_data <= 0:
            return


def _reservoir(batches: Iterator[Any], limit: int | None, rng: np.random.Generator) -> Any:
    """Keeps the examples with the lowest random ranks: a fair sample, of sorted data too."""
    parts: list[tuple[Any, np.ndarray]] = []
    held, cutoff, capacity = 0, 1.0, 0
    for batch in batches:
        size = arrays.count_examples(x=batch[0])
        if not capacity:
            first = batch
            fits = _MOST_BYTES * size // sum(array.nbytes for array in arrays.leaves(batch))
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


# MERGED _flow


_MOST_ACTIVATIONS = 2**27  # In one forward pass, and again in what is kept between passes.
# The batch size is chosen to bound the activations, but only those of mean-field layers can be
# counted. So a model is taken to hold at least this many per input element, as a ResNet does.
_ACTIVATIONS_PER_INPUT = 160
_LARGEST_BATCH = 2048
_FEWEST_FOR_STATISTICS = 32  # BatchNorm's. As a usual training batch, it fits in memory.

# What goes into a layer's activation in its n-th call, or None to let the layer work.
Override = Callable[[MeanFieldLayer, int], np.ndarray | None]


class Batch(NamedTuple):
    x: Nest
    y: Nest
    rows: range


class _Capture(NamedTuple):
    """Whose inputs a pass is to keep, for which rows, and whether it ends once it has them."""

    layer: MeanFieldLayer | None
    rows: range
    captured: list[Tensor]
    stops: bool


class _Reached(BaseException):
    """Ends a pass early. Keras would rewrite an `Exception`, and a user's layer might catch one."""


class Flow:
    """Eager forward passes in inference mode that change nothing in the model.

    Attributes:
        probe_outputs: The model's outputs for a few examples, the probe.
        shapes: For each mean-field layer, in the order in which the data reaches them, the shape of
            each call's outputs per example, with channels last.
        batch_size: How many examples one pass can take in bounded memory.
    """

    probe_size = 8

    def __init__(
        self, model: keras.Model, examples: Examples, rng: np.random.Generator | None = None
    ) -> None:
        """With `rng` the layers sample; without, they use their means."""
        self.model, self.examples, self._rng = model, examples, rng
        self._probe = examples.take(np.arange(self.probe_size) % len(examples))[0]
        self._cache: dict[Any, Tensor] = {}
        self._cache_space = _MOST_ACTIVATIONS
        self.shapes: dict[MeanFieldLayer, list[tuple[int, ...]]] = {}
        with replicas.scope_of(model), intercepting(self._measure):
            # This also builds the model.
            self.probe_outputs = model(as_tensors(self._probe), training=False)
        counted = sum(math.prod(shape) for calls in self.shapes.values() for shape in calls)
        inputs = sum(np.size(leaf) for leaf in keras.tree.flatten(self._probe)) // self.probe_size
        size = max(3 * counted, _ACTIVATIONS_PER_INPUT * inputs)
        self.batch_size = 2 ** int(np.log2(np.clip(_MOST_ACTIVATIONS // size, 1, _LARGEST_BATCH)))

    def in_order(self, layers: list[MeanFieldLayer]) -> list[MeanFieldLayer]:
        if missed := [layer.name for layer in layers if layer not in self.shapes]:
            raise ValueError(
                f"The data must reach every trainable mean-field layer, but not {missed}. Freeze "
                "those that inference does not use, and call none inside a compiled function."
            )
        return [layer for layer in self.shapes if layer in layers]

    def batches(self, count: int) -> Iterator[Batch]:
        """The first `count` examples."""
        count = min(count, len(self.examples))
        for start in range(0, count, self.batch_size):
            rows = range(start, min(start + self.batch_size, count))
            yield Batch(*self.examples.take(rows), rows)

    def inputs_of(self, layer: MeanFieldLayer, batch: Batch) -> np.ndarray:
        """What the layer receives. Earlier layers' outputs are cached, so they must be final."""
        captured: list[Tensor] = []
        with contextlib.suppress(_Reached):
            self._run(batch.x, lambda *_: None, _Capture(layer, batch.rows, captured, stops=True))
        return _join(layer, captured, len(batch.rows))

    def inputs_and_outputs(
        self, layer: MeanFieldLayer, batch: Batch, override: Override
    ) -> tuple[np.ndarray, Nest]:
        """As `inputs_of`, and the model's outputs."""
        captured: list[Tensor] = []
        outputs = self._run(batch.x, override, _Capture(layer, batch.rows, captured, stops=False))
        return _join(layer, captured, len(batch.rows)), outputs

    def probe_with(self, override: Override) -> Nest:
        """The model's outputs for the probe, with the layers' outputs that `override` replaces."""
        return self._run(self._probe, override, _Capture(None, range(self.probe_size), [], False))

    def inputs_and_layout(self, layer: MeanFieldLayer, batch: Batch) -> tuple[np.ndarray, Nest]:
        """As `inputs_of`, and outputs of which only the shapes and masks are right."""
        if any(
            keras_internals.mask_of(h) is not None for h in keras.tree.flatten(self.probe_outputs)
        ):
            return self.inputs_and_outputs(layer, batch, lambda *_: None)
        return self.inputs_of(layer, batch), keras.tree.map_structure(
            lambda head: ops.repeat(head[:1], len(batch.rows), 0), self.probe_outputs
        )

    def calibrate(self, norms: list[keras.Layer]) -> None:
        """Sets BatchNorm's statistics to a batch's, so that inference sees what training will."""
        if not norms:
            return
        size = max(self.batch_size, _FEWEST_FOR_STATISTICS)
        momenta = [norm.momentum for norm in norms]
        try:
            for norm in norms:
                norm.momentum = 0.0
            with keras.StatelessScope() as scope, intercepting(self._propagate):
                self.model(as_tensors(self.examples.take(slice(size))[0]), training=True)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
        for variable in (v for norm in norms for v in (norm.moving_mean, norm.moving_variance)):
            if (value := scope.get_current_value(variable)) is not None:
                variable.assign(value)

    def _run(self, x: Nest, override: Override, capture: _Capture) -> Nest:
        calls = dict.fromkeys(self.shapes, 0)

        def intercept(layer: MeanFieldLayer, inputs: Tensor) -> Tensor:
            index, calls[layer] = calls[layer], calls[layer] + 1
            if layer is capture.layer:
                capture.captured.append(inputs)
                if capture.stops and calls[layer] == len(self.shapes[layer]):
                    raise _Reached
            if (outputs := override(layer, index)) is not None:
                shape = (len(capture.rows), *self.shapes[layer][index])
                outputs = ops.broadcast_to(ops.namespace().cast(outputs, inputs.dtype), shape)
                return ops.reshape(outputs, (len(inputs), *shape[1 - inputs.ndim :]))
            if capture.layer is None or capture.captured:
                return self._propagate(layer, inputs)
            return self._cached((layer, index, capture.rows), inputs)

        with intercepting(intercept):
            return self.model(as_tensors(x), training=False)

    def _cached(self, key: tuple[MeanFieldLayer, int, range], inputs: Tensor) -> Tensor:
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

    def _propagate(self, layer: MeanFieldLayer, inputs: Tensor) -> Tensor:
        if self._rng is None:
            return outputs_at_mean(layer, inputs)
        key = ops.on_device(self._rng.integers(2**32, size=2, dtype=np.uint32))
        return sampled_outputs(layer, inputs, key)

    def _measure(self, layer: MeanFieldLayer, inputs: Tensor) -> Tensor:
        outputs = outputs_at_mean(layer, inputs)
        if not ops.has_value(outputs):
            return outputs  # Keras is working out shapes, or this is a user's compiled function.
        folded, rest = divmod(len(outputs), self.probe_size)
        if rest or (folded > 1 and layer.kernel.ndim > 2):
            raise ValueError(
                f"The inputs of {layer.name!r} must have a row for each example. Received: shape "
                f"{tuple(inputs.shape)} for {self.probe_size} examples"
            )
        steps = (folded,) if folded > 1 else ()  # The model has folded an axis into the batch.
        self.shapes.setdefault(layer, []).append((*steps, *outputs.shape[1:]))
        return outputs


def _join(layer: MeanFieldLayer, captured: list[Tensor], size: int) -> np.ndarray:
    """The inputs of all the layer's calls in a pass of `size` examples, as one array.

    A dense layer's calls are stacked as positions. A convolution's may differ in size, so only the
    first is used.
    """
    arrays = [np.array(ops.cast(inputs, layer.variable_dtype)) for inputs in captured]
    if layer.kernel.ndim > 2 or (len(arrays) == 1 and len(arrays[0]) == size):
        return arrays[0]
    return np.concatenate([array.reshape(size, -1, array.shape[-1]) for array in arrays], axis=1)
