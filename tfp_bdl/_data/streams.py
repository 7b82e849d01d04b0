"""One pass over data in any form, as batches of arrays."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import datasets
from tfp_bdl._backend.ordering import Ordered
from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs, Nest, Targets
from tfp_bdl._data import arrays, weighting
from tfp_bdl._data.frames import Columns, check_order, columns_of, matched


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
    x = arrays.as_arrays("x", matched("x", x, columns or {}))
    return Rows(x, *weighting.as_targets(y, sample_weight, columns))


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
        check_order(x.contents.columns, columns or {})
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
