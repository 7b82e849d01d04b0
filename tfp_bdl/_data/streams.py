"""Passes over data in any form, as batches of arrays.

An excerpt is a random part of the training data that is small enough to hold in memory.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, checks
from tfp_bdl._data import arrays
from tfp_bdl._data.arrays import Columns, check_column_order, columns_of, match_columns
from tfp_bdl._keras import Ordered, datasets

_MOST_EXAMPLES, _MOST_BYTES = 2**15, 2**28  # The largest excerpt.


class Rows(NamedTuple):
    """Some examples, as nests of arrays. A part that the data lacks is None."""

    x: Nest
    y: Nest = None
    sample_weight: Nest = None


def as_rows(x: Nest, y: Nest, sample_weight: Nest, columns: Columns | None = None) -> Rows:
    """Checked arrays of equal length, with data frames matched to `columns`."""
    rows = as_batch(x, y, sample_weight, columns)
    arrays.count_examples(x=rows.x, y=rows.y)
    return rows


def as_batch(x: Nest, y: Nest, sample_weight: Nest, columns: Columns | None = None) -> Rows:
    """As `as_rows`, for a dataset's batch, whose parts may differ in length."""
    x = arrays.as_arrays("x", match_columns("x", x, columns or {}))
    return Rows(x, *arrays.as_targets(y, sample_weight, columns))


def is_joined(batch: Rows) -> bool:
    """Whether the parts differ in length, as for joined graphs. Such a batch cannot be cut."""
    return len({part.shape[0] for part in arrays.leaves(batch[:2])}) > 1


def count_examples(batch: Rows) -> int:
    """For a joined batch, the number of targets, or else the length of the shortest input."""
    return min(map(len, arrays.leaves(batch.y) or arrays.leaves(batch.x)))


def first_examples(batch: Rows, count: int) -> Rows:
    """The first `count` examples, or the whole of a joined batch."""
    return batch if is_joined(batch) else arrays.take(batch, slice(count))


def weighted(
    x: Inputs,
    y: Targets,
    sample_weight: Nest,
    batch_size: int,
    columns: Columns | None = None,
) -> Iterator[Rows]:
    """One pass, with sample weights. A dataset keeps its own batches."""
    batch_size = checks.integer("batch_size", batch_size)
    if not arrays.is_stream(x):
        return _slices(as_rows(x, y, sample_weight, columns), batch_size)
    require_alone(y, sample_weight)
    if isinstance(x, Ordered):
        check_column_order(x.contents.columns, columns or {})
    return _batches_of(x, columns)


def pairs(
    x: Inputs, y: Targets, batch_size: int, columns: Columns | None = None
) -> Iterator[tuple[Nest, Nest]]:
    """`(x, y)` batches, for a caller that would not honour sample weights."""
    return map(_unweighted, weighted(x, y, None, batch_size, columns))


def replayable(
    x: Inputs, y: Targets, sample_weight: Nest, batch_size: int, columns: Columns | None
) -> Callable[[], Iterator[Rows]]:
    """A function that starts a new pass. A generator's batches are kept for it."""
    if isinstance(x, Iterator):
        batches = list(weighted(x, y, sample_weight, batch_size, columns))
        return lambda: iter(batches)
    return lambda: weighted(x, y, sample_weight, batch_size, columns)


def elements(data: Any) -> Iterator[Any]:
    """The batches of a dataset or a generator, which later ones do not overwrite."""
    if isinstance(data, keras.utils.PyDataset):
        return elements_at(data, itertools.islice(itertools.count(), data.num_batches))
    return iter(data) if datasets.is_tf_dataset(data) else map(_frozen, data)


def elements_at(data: keras.utils.PyDataset, indices: Iterable[int]) -> Iterator[Any]:
    return (_frozen(data[index]) for index in indices)


def require_alone(y: Targets, sample_weight: Nest) -> None:
    """Refuses targets and weights given beside a dataset, which must yield its own."""
    for name, value in (("y", y), ("sample_weight", sample_weight)):
        if value is not None:
            raise ValueError(
                f"`{name}` must be None when `x` is a dataset, which yields its own, as "
                f"`(x, y, sample_weight)`. Received: {name} of type {type(value).__name__}"
            )


def excerpt_of_arrays(rows: Rows, batch_size: int) -> list[Rows]:
    """Always the same rows, shuffled so that sorted data gives batches like those of training."""
    size = arrays.count_examples(x=rows.x)
    affordable = _MOST_BYTES * size // max(arrays.count_bytes(rows), 1)
    chosen = np.random.default_rng(0).permutation(size)
    chosen = chosen[: min(_MOST_EXAMPLES, max(affordable, batch_size))]
    parts = np.array_split(chosen, -(-len(chosen) // batch_size))
    return [arrays.take(rows, part) for part in parts]


def excerpt_of_dataset(data: Inputs, *, examples: int | None = None) -> list[Rows]:
    """The first batches, up to `examples` examples. Those of a generator are used up."""
    data = datasets.without_repeat(data)
    with datasets.keeping_position(data):
        for order in datasets.orders_of(data):  # The same batches, wherever a run has resumed.
            order.seed, order.position = 0, 0
        return excerpt_of_batches(
            weighted(_shuffled_elements(data), None, None, 1), examples=examples
        )


def excerpt_of_batches(batches: Iterable[Rows], *, examples: int | None = None) -> list[Rows]:
    """The first batches, up to `examples` examples."""
    found, count, size_in_bytes = [], 0, 0
    for rows in batches:
        found.append(rows)
        count += excerpt_length(rows)
        size_in_bytes += arrays.count_bytes(rows)
        if count >= min(examples or _MOST_EXAMPLES, _MOST_EXAMPLES) or size_in_bytes >= _MOST_BYTES:
            break
    return found


def excerpt_length(rows: Rows) -> int:
    """The number of targets if there are any, since an input's rows may be a graph's nodes."""
    return len(arrays.leaves(rows.x if rows.y is None else rows.y)[0])


def _frozen(element: Nest) -> Nest:
    """With read-only copies of its arrays, since a source may refill one array for every batch."""

    def freeze(part: Any) -> Any:
        if isinstance(part, np.ndarray) and (part.flags.writeable or not part.flags.owndata):
            part = part.copy()
            part.flags.writeable = False
        return part

    return keras.tree.map_structure(freeze, element)


def _unweighted(rows: Rows) -> tuple[Nest, Nest]:
    if rows.sample_weight is not None:
        raise ValueError(
            "The dataset `x` must yield `x` or `(x, y)`: sample weights are not supported "
            "here. Received: elements of 3 parts"
        )
    return rows.x, rows.y


def _slices(rows: Rows, batch_size: int) -> Iterator[Rows]:
    for start in range(0, arrays.count_examples(x=rows.x), batch_size):
        yield arrays.take(rows, slice(start, start + batch_size))


def _batches_of(source: Inputs, columns: Columns | None) -> Iterator[Rows]:
    if _is_endless(source):
        raise ValueError("`x` must be finite. Received: a dataset that repeats forever")
    is_empty = True
    for element in elements(source):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
        columns = columns_of(x=x, y=y) | (columns or {})  # Later batches match the first.
        batch = as_batch(x, y, None if y is None else sample_weight, columns)
        if not is_joined(batch):
            arrays.count_examples(x=batch.x)  # Refuses an empty batch.
        yield batch
        is_empty = False
    if is_empty:
        raise ValueError("`x` must not be empty. Received: a dataset with no batches")


def _is_endless(data: Any) -> bool:
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches is None
    return datasets.is_tf_dataset(data) and datasets.is_endless(data)


def _shuffled_elements(data: Any) -> Iterator[Any]:
    """A user's `PyDataset` may be sorted, since `fit` shuffles the order of its batches."""
    may_be_sorted = isinstance(data, keras.utils.PyDataset) and not isinstance(data, Ordered)
    if not may_be_sorted or data.num_batches is None:
        return elements(data)
    return elements_at(data, np.random.default_rng(0).permutation(data.num_batches).tolist())
