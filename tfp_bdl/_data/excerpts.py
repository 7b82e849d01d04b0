"""A random part of the training data that is small enough to hold, in batches."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import keras
import numpy as np

from tfp_bdl._backend import datasets, ordering
from tfp_bdl._base.types import Inputs
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.streams import Rows

_MOST_EXAMPLES, _MOST_BYTES = 2**15, 2**28


def of_arrays(rows: Rows, batch_size: int) -> list[Rows]:
    """Shuffled, since a batch of one class is like no batch of training. Always the same ones."""
    size = arrays.count_examples(x=rows.x)
    fitting = _MOST_BYTES * size // max(_count_bytes(rows), 1)
    chosen = np.random.default_rng(0).permutation(size)
    chosen = chosen[: min(_MOST_EXAMPLES, max(fitting, batch_size))]
    parts = np.array_split(chosen, -(-len(chosen) // batch_size))
    return [arrays.take(rows, part) for part in parts]


def of_dataset(data: Inputs, *, examples: int | None = None) -> list[Rows]:
    """Its first batches, up to `examples`. A generator's are used up."""
    data = datasets.without_repeat(data)
    with ordering.unmoved(data):
        for order in ordering.orders_of(data):  # The same batches, wherever a run has resumed.
            order.seed, order.position = 0, 0
        return of_batches(streams.weighted(_elements(data), None, None, 1), examples=examples)


def of_batches(batches: Iterable[Rows], *, examples: int | None = None) -> list[Rows]:
    """The first ones, up to `examples`."""
    found, count, size_in_bytes = [], 0, 0
    for rows in batches:
        found.append(rows)
        count, size_in_bytes = count + length(rows), size_in_bytes + _count_bytes(rows)
        if count >= min(examples or _MOST_EXAMPLES, _MOST_EXAMPLES) or size_in_bytes >= _MOST_BYTES:
            break
    return found


def length(rows: Rows) -> int:
    """The targets' if there are any, since an input's rows may be the nodes of graphs."""
    return len(arrays.leaves(rows.x if rows.y is None else rows.y)[0])


def _elements(data: Inputs) -> Iterator[Any]:
    if not isinstance(data, keras.utils.PyDataset) or isinstance(data, ordering.Ordered):
        return iter(cast(Iterable[Any], data))
    count = data.num_batches  # Its batches may be sorted, as `fit` shuffles their order.
    order = itertools.count() if count is None else np.random.default_rng(0).permutation(count)
    return (data[int(index)] for index in order)


def _count_bytes(rows: Rows) -> int:
    return sum(leaf.nbytes for leaf in arrays.leaves(rows))
