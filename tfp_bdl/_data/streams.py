"""One pass over data in any form, as batches of arrays."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import keras
import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, checks
from tfp_bdl._data import arrays
from tfp_bdl._data.arrays import Columns, check_column_order, columns_of, match_columns
from tfp_bdl._keras import Ordered, datasets

# MERGED streams


class Rows(NamedTuple):
    """Some examples, as nests of arrays. What they do not have is None."""

    x: Nest
    y: Nest = None
    sample_weight: Nest = None


def as_rows(x: Nest, y: Nest, sample_weight: Nest, columns: Columns | None = None) -> Rows:
    """Data frames are matched to `columns`."""
    rows = as_batch(x, y, sample_weight, columns)
    arrays.count_examples(x=rows.x, y=rows.y)
    return rows


def as_batch(x: Nest, y: Nest, sample_weight: Nest, columns: Columns | None = None) -> Rows:
    """As `as_rows`, for a dataset's batch, which may be joined."""
    x = arrays.as_arrays("x", match_columns("x", x, columns or {}))
    return Rows(x, *arrays.as_targets(y, sample_weight, columns))


def is_joined(batch: Rows) -> bool:
    """Whether its parts differ in length, as those of joined graphs do. It must then stay whole."""
    return len({part.shape[0] for part in arrays.leaves(batch[:2])}) > 1


def count_examples(batch: Rows) -> int:
    """A joined batch has as many as it has targets; without those, as its shortest part."""
    return min(map(len, arrays.leaves(batch.y) or arrays.leaves(batch.x)))


def first_examples(batch: Rows, count: int) -> Rows:
    """All of a joined batch."""
    return batch if is_joined(batch) else arrays.take(batch, slice(count))


def with_columns(x: Inputs, y: Targets) -> tuple[Inputs, Columns]:
    """The data, still whole, and the columns of its frames; of a dataset, its first batch's."""
    if isinstance(x, Iterator):
        first = list(itertools.islice(x, 1))
        x = itertools.chain(first, x)
    elif isinstance(x, keras.utils.PyDataset) and not isinstance(x, Ordered):
        first = [x[0]] if x.num_batches != 0 else []
    else:
        return x, columns_of(x=x, y=y)
    inputs, targets, _ = keras.utils.unpack_x_y_sample_weight(first[0] if first else None)
    return x, columns_of(x=inputs, y=targets)


def weighted(
    x: Inputs,
    y: Targets,
    sample_weight: Nest,
    batch_size: int,
    columns: Columns | None = None,
) -> Iterator[Rows]:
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


def require_alone(y: Targets, sample_weight: Nest) -> None:
    """Refuses what a dataset `x` has to bring itself."""
    for name, value in (("y", y), ("sample_weight", sample_weight)):
        if value is not None:
            raise ValueError(
                f"`{name}` must be None when `x` is a dataset, which yields its own, as "
                f"`(x, y, sample_weight)`. Received: {name} of type {type(value).__name__}"
            )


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
    is_empty = True
    for element in _elements(source):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
        columns = columns_of(x=x, y=y) | (columns or {})  # Later batches match the first.
        batch = as_batch(x, y, None if y is None else sample_weight, columns)
        if not is_joined(batch):
            arrays.count_examples(x=batch.x)  # It refuses an empty one.
        yield batch
        is_empty = False
    if is_empty:
        raise ValueError("`x` must not be empty. Received: a dataset with no batches")


def _elements(source: Any) -> Iterator[Any]:
    is_py_dataset = isinstance(source, keras.utils.PyDataset)
    if (is_py_dataset and source.num_batches is None) or (
        datasets.is_tf_dataset(source) and datasets.is_endless(source)
    ):
        raise ValueError("`x` must be finite. Received: a dataset that repeats forever")
    return (source[i] for i in range(source.num_batches)) if is_py_dataset else iter(source)


# MERGED excerpts:
# A random part of the training data that is small enough to hold, in batches.


_MOST_EXAMPLES, _MOST_BYTES = 2**15, 2**28


def excerpt_of_arrays(rows: Rows, batch_size: int) -> list[Rows]:
    """Shuffled, since a batch of one class is like no batch of training. Always the same ones."""
    size = arrays.count_examples(x=rows.x)
    fitting = _MOST_BYTES * size // max(_count_bytes(rows), 1)
    chosen = np.random.default_rng(0).permutation(size)
    chosen = chosen[: min(_MOST_EXAMPLES, max(fitting, batch_size))]
    parts = np.array_split(chosen, -(-len(chosen) // batch_size))
    return [arrays.take(rows, part) for part in parts]


def excerpt_of_dataset(data: Inputs, *, examples: int | None = None) -> list[Rows]:
    """Its first batches, up to `examples`. A generator's are used up."""
    data = datasets.without_repeat(data)
    with datasets.unmoved(data):
        for order in datasets.orders_of(data):  # The same batches, wherever a run has resumed.
            order.seed, order.position = 0, 0
        return excerpt_of_batches(weighted(_count_elements(data), None, None, 1), examples=examples)


def excerpt_of_batches(batches: Iterable[Rows], *, examples: int | None = None) -> list[Rows]:
    """The first ones, up to `examples`."""
    found, count, size_in_bytes = [], 0, 0
    for rows in batches:
        found.append(rows)
        count, size_in_bytes = count + excerpt_length(rows), size_in_bytes + _count_bytes(rows)
        if count >= min(examples or _MOST_EXAMPLES, _MOST_EXAMPLES) or size_in_bytes >= _MOST_BYTES:
            break
    return found


def excerpt_length(rows: Rows) -> int:
    """The targets' if there are any, since an input's rows may be the nodes of graphs."""
    return len(arrays.leaves(rows.x if rows.y is None else rows.y)[0])


def _count_elements(data: Inputs) -> Iterator[Any]:
    if not isinstance(data, keras.utils.PyDataset) or isinstance(data, datasets.Ordered):
        return iter(cast(Iterable[Any], data))
    count = data.num_batches  # Its batches may be sorted, as `fit` shuffles their order.
    order = itertools.count() if count is None else np.random.default_rng(0).permutation(count)
    return (data[int(index)] for index in order)


def _count_bytes(rows: Rows) -> int:
    return sum(leaf.nbytes for leaf in arrays.leaves(rows))
