"""Data as people pass it, turned into nests of arrays or a stream of batches."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs, Nest, Targets
from tfp_bdl._data.frames import Columns, check_order, matched
from tfp_bdl._data.ordering import OrderedDataset

_STREAMS = (tf.data.Dataset, keras.utils.PyDataset, Iterator)


def is_stream(x: Inputs) -> bool:
    return isinstance(x, _STREAMS)


def as_arrays(name: str, data: Nest) -> Nest:
    """A nest of finite NumPy arrays. A list of numbers is one array; a list of arrays, several."""
    if isinstance(data, Mapping):
        return {key: as_arrays(f"{name}[{key!r}]", part) for key, part in data.items()}
    if _holds_several(data):
        return tuple(as_arrays(f"{name}[{i}]", part) for i, part in enumerate(data))
    return None if data is None else _as_array(name, data)


def as_pair(x: Nest, y: Nest, columns: Columns | None) -> tuple[Nest, Nest]:
    x, y = matched("x", x, columns or {}), matched("y", y, columns or {})
    return as_arrays("x", x), as_arrays("y", y)


def count_examples(**nests: Nest) -> int:
    """The length that all the arrays in the named nests share."""
    lengths = {
        name: [len(array) for array in leaves(nest)]
        for name, nest in nests.items()
        if nest is not None
    }
    distinct = {length for found in lengths.values() for length in found}
    names = " and ".join(f"`{name}`" for name in lengths or nests)
    if len(distinct) > 1:
        raise ValueError(f"{names} must have equally many examples. Received: lengths {lengths}")
    if not any(distinct):
        raise ValueError(f"{names} must not be empty. Received: 0 examples")
    return distinct.pop()


def stream(
    x: Inputs, y: Targets, batch_size: int, columns: Columns | None = None
) -> Iterator[tuple[Nest, Nest]]:
    """One pass over the data, as `(x, y)` batches of arrays; `y` is None where there is none.

    Data frames are matched to `columns`.
    """
    batch_size = checks.integer("batch_size", batch_size)
    if not is_stream(x):
        return _slices(*as_pair(x, y, columns), batch_size)
    if y is not None:
        raise ValueError(
            "`y` must be None when `x` is a dataset, which yields its own targets. "
            f"Received: y of type {type(y).__name__}"
        )
    if isinstance(x, OrderedDataset):
        check_order(x.contents.columns, columns or {})
    return _batches_of(x, columns)


def replayable(
    x: Inputs, y: Targets, batch_size: int, columns: Columns | None
) -> Callable[[], Iterator[tuple[Nest, Nest]]]:
    """A function that starts a new `stream`. A generator's batches are kept for it."""
    if isinstance(x, Iterator):
        batches = list(stream(x, y, batch_size, columns))
        return lambda: iter(batches)
    return lambda: stream(x, y, batch_size, columns)


def count_batches(x: Inputs, batch_size: int) -> int | None:
    """How many batches `stream` will yield, where that is known beforehand."""
    if isinstance(x, tf.data.Dataset):
        return int(x.cardinality()) if x.cardinality() >= 0 else None
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    if is_stream(x):
        return None
    while isinstance(x, Mapping) or _holds_several(x):
        x = next(iter(x.values() if isinstance(x, Mapping) else x))
    return -(-(x.shape[0] if isinstance(x, tf.Variable) else len(x)) // batch_size)


def leaves(nest: Nest) -> list[Any]:
    """The arrays of a nest, in which None stands for one that is absent."""
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def digest(nest: Nest) -> str:
    """A hash of the arrays' values."""
    total = hashlib.sha256()
    for array in map(np.asarray, leaves(nest)):
        total.update((array.astype(str) if array.dtype == object else array).tobytes())
    return total.hexdigest()


def as_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda a: a if a is None else tf.convert_to_tensor(a), nest)


def take(nest: Nest, rows: Any) -> Nest:
    return tf.nest.map_structure(lambda array: None if array is None else array[rows], nest)


def join(*parts: Any) -> np.ndarray | None:
    """One array's batches end to end, to be mapped over nests."""
    return None if parts[0] is None else np.concatenate(parts)


def _slices(x: Nest, y: Nest, batch_size: int) -> Iterator[tuple[Nest, Nest]]:
    for start in range(0, count_examples(x=x, y=y), batch_size):
        yield take((x, y), slice(start, start + batch_size))


def _batches_of(source: Inputs, columns: Columns | None) -> Iterator[tuple[Nest, Nest]]:
    is_empty = True
    for element in _elements(source):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(element)
        if sample_weight is not None and y is not None:
            raise ValueError(
                "The dataset `x` must yield `x` or `(x, y)`: sample weights are not supported "
                "here. Received: elements of 3 parts"
            )
        x, y = as_pair(x, y, columns)
        count_examples(x=x, y=y)
        is_empty = False
        yield x, y
    if is_empty:
        raise ValueError("`x` must not be empty. Received: a dataset with no batches")


def _elements(source: Any) -> Iterator[Any]:
    is_py_dataset = isinstance(source, keras.utils.PyDataset)
    if (is_py_dataset and source.num_batches is None) or (
        isinstance(source, tf.data.Dataset) and source.cardinality() == tf.data.INFINITE_CARDINALITY
    ):
        raise ValueError("`x` must be finite. Received: a dataset that repeats forever")
    return (source[i] for i in range(source.num_batches)) if is_py_dataset else iter(source)


def _holds_several(data: Any) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    first = data[0]
    if isinstance(first, list | tuple):
        # Keras reads a tuple as structure, so only a list can be a list of rows.
        return isinstance(data, tuple) or _holds_several(first)
    return isinstance(first, Mapping) or np.ndim(first) > 0


def _as_array(name: str, data: Any) -> np.ndarray:
    if isinstance(data, tf.RaggedTensor | tf.SparseTensor) or hasattr(data, "tocoo"):
        raise TypeError(f"`{name}` must be dense. Received: {type(data).__name__}")
    if tf.is_symbolic_tensor(data):
        raise TypeError(
            f"`{name}` must hold values, since this call works in NumPy and cannot be traced. To "
            "predict inside a `tf.function`, use `posterior.as_model()`."
        )
    try:
        array = np.asarray(data)
        if array.dtype == object and not all(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(np.float64)  # pandas, with columns of several types
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if array.ndim == 0:
        raise ValueError(checks.message(name, "an array with a leading axis of examples", data))
    if hasattr(data, "iloc") and array.ndim == 1:
        array = array[:, np.newaxis]  # Keras reads a pandas Series as one column.
    if array.dtype.kind == "f" and array.size:
        _refuse_non_finite(name, array)
    return array


def _refuse_non_finite(name: str, array: np.ndarray) -> None:
    # The extremes catch NaN too, without a temporary array of the data's size.
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        raise ValueError(f"`{name}` must be finite. Received: {array[index]} at index {index}")
