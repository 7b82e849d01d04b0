"""A random sample of the data, in memory that does not grow with it."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ordering
from tfp_bdl._base.types import Inputs, Nest, Targets
from tfp_bdl._data import arrays, streams
from tfp_bdl._model import preprocessed_data, preprocessing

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
    if preprocessing.has_preprocessor(model):
        raw = _one_epoch(x, y, num_data) if arrays.is_stream(x) else streams.pairs(x, y, 256)
        with ordering.unmoved(x):
            x, y = _reservoir(preprocessed_data.pairs(model, raw, None, 1), limit, rng)
        x = preprocessing.unmarked(x)
    elif arrays.is_stream(x):
        # A resumed run skips the initialiser, yet must train on the same batches as the first.
        # So this pass must not advance the order of `tfp_bdl.batches`.
        with ordering.unmoved(x):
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
