"""Data as people pass it, turned into nests of arrays."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import datasets, ops
from tfp_bdl._backend.variables import is_variable
from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs, Nest


def is_stream(x: Inputs) -> bool:
    return datasets.is_tf_dataset(x) or isinstance(x, keras.utils.PyDataset | Iterator)


def as_arrays(name: str, data: Nest, *, hint: str = "") -> Nest:
    """A nest of finite NumPy arrays. A list of numbers is one array; a list of arrays, several.

    `hint` ends the message about a value that is not finite.
    """
    if isinstance(data, Mapping):
        return {key: as_arrays(f"{name}[{key!r}]", part, hint=hint) for key, part in data.items()}
    if holds_several(data):
        return tuple(as_arrays(f"{name}[{i}]", part, hint=hint) for i, part in enumerate(data))
    if data is None:
        return None
    array = as_array(name, data)
    require_finite(name, array, hint)
    return array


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


def count_batches(x: Inputs, batch_size: int) -> int | None:
    """How many batches a pass has, where that is known beforehand."""
    if datasets.is_tf_dataset(x):
        return datasets.count_batches(x)
    if isinstance(x, keras.utils.PyDataset):
        return x.num_batches
    if is_stream(x):
        return None
    while isinstance(x, Mapping) or holds_several(x):
        x = next(iter(x.values() if isinstance(x, Mapping) else x))
    return -(-(x.shape[0] if is_variable(x) else len(x)) // batch_size)


def leaves(nest: Nest) -> list[Any]:
    """The arrays of a nest, in which None stands for one that is absent."""
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def digest(nest: Nest) -> str:
    """A hash of the arrays' values."""
    total = hashlib.sha256()
    for array in map(np.asarray, leaves(nest)):
        total.update((array.astype(str) if array.dtype == object else array).tobytes())
    return total.hexdigest()


def as_tensors(nest: Nest) -> Nest:
    return keras.tree.map_structure(lambda a: a if a is None else ops.on_device(a), nest)


def take(nest: Nest, rows: Any) -> Nest:
    return keras.tree.map_structure(lambda array: None if array is None else array[rows], nest)


def copy(nest: Nest) -> Nest:
    return keras.tree.map_structure(lambda array: None if array is None else array.copy(), nest)


def join(*parts: Any) -> np.ndarray | None:
    """One array's batches end to end, to be mapped over nests."""
    return None if parts[0] is None else np.concatenate(parts)


def holds_several(data: Any) -> bool:
    if not isinstance(data, list | tuple) or not data:
        return False
    first = data[0]
    if isinstance(first, list | tuple):
        # Keras reads a tuple as structure, so only a list can be a list of rows.
        return isinstance(data, tuple) or holds_several(first)
    return isinstance(first, Mapping) or np.ndim(first) > 0


def as_array(name: str, data: Any) -> np.ndarray:
    """What is missing, in pandas or under a NumPy mask, becomes NaN."""
    if not ops.is_dense(data) or hasattr(data, "tocoo"):
        raise TypeError(f"`{name}` must be dense. Received: {type(data).__name__}")
    if not ops.has_value(data):
        raise TypeError(
            f"`{name}` must hold values, since this call works in NumPy and cannot be traced. To "
            "predict inside a compiled function, use `posterior.as_model()`."
        )
    try:
        array = np.asarray(data)
        if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
            array = np.ma.filled(data.astype(np.float64), np.nan)
        elif array.dtype == object and not all(isinstance(v, str | bytes) for v in array.flat):
            filled = np.where(data.isna(), np.nan, array) if hasattr(data, "isna") else array
            array = filled.astype(np.float64)  # pandas, with columns of several types
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if array.ndim == 0:
        raise ValueError(checks.message(name, "an array with a leading axis of examples", data))
    if hasattr(data, "iloc") and array.ndim == 1:
        array = array[:, np.newaxis]  # Keras reads a pandas Series as one column.
    return array


def require_finite(name: str, array: np.ndarray, hint: str = "") -> None:
    # The extremes catch NaN too, without a temporary array of the data's size.
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        problem = f"`{name}` must be finite. Received: {array[index]} at index {index}"
        raise ValueError(f"{problem}. {hint}" if hint else problem)
