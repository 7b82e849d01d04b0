"""Data as users pass it, turned into checked nests of arrays.

A data frame's columns are matched by label to those that the model was trained on. A target whose
sample weight is 0 counts as missing, and may hold any value.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Inputs, Nest, checks
from tfp_bdl._data.labels import are_default, labels_of
from tfp_bdl._data.schema import Schema
from tfp_bdl._keras import Ordered, datasets

# Each frame's column labels, as text, by its place in the data: "x", "y" or "x['numbers']", say.
# A model of a raw table has a `Schema` in place of the labels of "x".
Columns = dict[str, Any]

_MISSING_TARGET_HINT = "Leave a missing target out, or give it a `sample_weight` of 0."


def is_stream(x: Inputs) -> bool:
    """Whether `x` yields batches, as a dataset or a generator does."""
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
    array = _as_array(name, data)
    _require_finite(name, array, hint)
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
    return -(-(x.shape[0] if ops.is_variable(x) else len(x)) // batch_size)


def count_bytes(nest: Nest) -> int:
    texts = (array.flat for array in leaves(nest) if array.dtype == object)
    of_texts = sum(sum(map(sys.getsizeof, each)) for each in texts)
    return of_texts + sum(array.nbytes for array in leaves(nest))


def leaves(nest: Nest) -> list[Any]:
    """The arrays of a nest, in which None stands for one that is absent."""
    return [leaf for leaf in keras.tree.flatten(nest) if leaf is not None]


def digest(nest: Nest) -> str:
    """A hash of the arrays' values."""
    total = hashlib.sha256()
    for array in map(np.asarray, leaves(nest)):
        if array.dtype == object:  # NumPy would decode only ASCII.
            texts = [
                each.decode("latin-1") if isinstance(each, bytes) else each for each in array.flat
            ]
            total.update(np.array(texts, object).astype(str).tobytes())
        else:
            total.update(array.tobytes())
    return total.hexdigest()


def as_tensors(nest: Nest) -> Nest:
    return keras.tree.map_structure(lambda a: a if a is None else ops.on_device(a), nest)


def as_batch(nest: Nest) -> Nest:
    """Tensors for a training step, in the dtypes that `fit` would feed."""
    return as_tensors(keras.tree.map_structure(as_fed, nest))


def keeps_float64() -> bool:
    return "float64" in (keras.config.floatx(), keras.config.dtype_policy().compute_dtype)


def as_fed(array: np.ndarray | None) -> np.ndarray | None:
    """Turns float64 into float32 as `fit` does, unless the model may compute in float64."""
    if array is None or array.dtype != np.float64 or keeps_float64():
        return array
    return array.astype(np.float32)


def take(nest: Nest, rows: Any) -> Nest:
    return keras.tree.map_structure(lambda array: None if array is None else array[rows], nest)


def copy(nest: Nest) -> Nest:
    return keras.tree.map_structure(lambda array: None if array is None else array.copy(), nest)


def join(*parts: Any) -> np.ndarray | None:
    """Concatenates the batches of one array. It is meant to be mapped over nests."""
    return None if parts[0] is None else np.concatenate(parts)


def holds_several(data: Any) -> bool:
    """Whether a list or tuple holds several arrays, and not the rows of one."""
    if not isinstance(data, list | tuple) or not data:
        return False
    first = data[0]
    if isinstance(first, list | tuple):
        # Keras reads a tuple as structure, so only a list can be a list of rows.
        return isinstance(data, tuple) or holds_several(first)
    return isinstance(first, Mapping) or np.ndim(first) > 0


def columns_of(**nests: Nest) -> Columns:
    """The labels of the frames in the named nests, or of those behind a `tfp_bdl.batches`."""
    found: Columns = {}

    def note(place: str, frame: Any) -> None:
        found[place] = labels_of(frame)

    for name, nest in nests.items():
        if isinstance(nest, Ordered):
            found.update(nest.contents.columns)
        else:
            _map_frames(note, name, nest)
    return found


def match_columns(name: str, data: Nest, columns: Columns) -> Nest:
    """The data with each frame's columns in the order of `columns`. A moved one is an array."""
    if isinstance(columns.get(name), Schema):
        return columns[name].read(data)

    def match(place: str, frame: Any) -> Any:
        order = _order(place, labels_of(frame), columns.get(place))
        return frame if order is None else _as_array(place, frame)[:, order]

    return _map_frames(match, name, data) if columns else data


def only_labels(columns: Columns) -> Columns:
    """Without any `Schema`, which is stored with its model."""
    return {place: each for place, each in columns.items() if not isinstance(each, Schema)}


def check_column_order(given: Columns, wanted: Columns) -> None:
    """Refuses another order, for frames that are arrays already and so cannot be reordered."""
    for place, labels in given.items():
        if isinstance(wanted.get(place), Schema):
            wanted[place].require_order(labels)
        elif _order(place, labels, wanted.get(place)) is not None:
            raise ValueError(
                f"The columns of `{place}` must be in one order throughout: {wanted[place]}. "
                f"Received: {labels}"
            )


def as_targets(
    y: Nest, sample_weight: Nest, columns: Columns | None = None, name: str = "y"
) -> tuple[Nest, Nest]:
    """The targets and their weights as nests of arrays, with data frames matched to `columns`.

    The weights are nested as `y` is, unless one for each example was given for all the heads.
    """
    if sample_weight is None:
        y = as_arrays(name, match_columns(name, y, columns or {}), hint=_MISSING_TARGET_HINT)
        return y, None
    if y is None:
        raise ValueError("`sample_weight` needs the targets `y` that it weighs. Received: y=None")
    if not isinstance(y, Mapping) and not holds_several(y):
        return _checked_head(y, _single_weights(sample_weight), columns or {}, name)
    parts = dict(y) if isinstance(y, Mapping) else dict(enumerate(y))
    given = _weights_by_head(sample_weight, list(parts), name)
    pairs = [
        _head_with_weights(parts[key], given[key], columns, f"{name}[{key!r}]") for key in parts
    ]
    targets, weights = (
        dict(zip(y, each, strict=True)) if isinstance(y, Mapping) else each
        for each in zip(*pairs, strict=True)
    )
    first = leaves(weights)[0]
    is_shared = all(each is sample_weight for each in given.values()) and first.size == len(first)
    return targets, first if is_shared else weights


def example_weights(sample_weight: Nest) -> np.ndarray | None:
    """How many times each example counts, if there are weights.

    An example with one weight counts that many times. One with several weights counts once, unless
    all of them are 0.
    """
    distinct = {id(each): each for each in leaves(sample_weight)}.values()
    if not distinct:
        return None
    columns = np.hstack([each.reshape(len(each), -1) for each in distinct])
    return np.asarray(columns[:, 0] if columns.shape[1] == 1 else columns.any(axis=1), np.float64)


def without_missing(y: Nest, sample_weight: Nest) -> Nest:
    """The targets, as masked arrays if there are weights."""

    def masked(targets: Any, weights: Any) -> Any:
        if targets is None:
            return None
        return np.ma.masked_array(targets, _broadcast_weights(weights, targets, "y") == 0)

    if isinstance(sample_weight, np.ndarray):
        return keras.tree.map_structure(lambda each: masked(each, sample_weight), y)
    return y if sample_weight is None else keras.tree.map_structure(masked, y, sample_weight)


def _as_array(name: str, data: Any) -> np.ndarray:
    """A value that is missing, in pandas or under a NumPy mask, becomes NaN."""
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


def _require_finite(name: str, array: np.ndarray, hint: str = "") -> None:
    # The extremes catch NaN too, without a temporary array of the data's size.
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
        problem = f"`{name}` must be finite. Received: {array[index]} at index {index}"
        raise ValueError(f"{problem}. {hint}" if hint else problem)


def _order(place: str, given: list[str], wanted: list[str] | None) -> list[int] | None:
    """The position of each wanted column among the given ones; None if none has to move."""
    if wanted is None or given == wanted:
        return None
    if len(set(given)) == len(given) == len(wanted) and set(given) == set(wanted):
        positions = {label: position for position, label in enumerate(given)}
        return [positions[label] for label in wanted]
    # A frame with default labels is read by position, unless a label of both is at two positions.
    if len(given) == len(wanted) and (are_default(given) or are_default(wanted)):
        in_place = {new for new, old in zip(given, wanted, strict=True) if new == old}
        if set(given) & set(wanted) == in_place:
            return None
    raise ValueError(
        f"`{place}` must have the columns {wanted}. Select or rename them, or pass an array to "
        f"have them read by position. Received: {given}"
    )


def _map_frames(function: Callable[[str, Any], Any], place: str, data: Nest) -> Nest:
    if labels_of(data):
        return function(place, data)
    if isinstance(data, Mapping):
        return {key: _map_frames(function, f"{place}[{key!r}]", data[key]) for key in data}
    if isinstance(data, list | tuple) and any(map(_may_hold_frames, data)):
        return tuple(_map_frames(function, f"{place}[{i}]", each) for i, each in enumerate(data))
    return data


def _may_hold_frames(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def _head_with_weights(y: Nest, weights: Nest, columns: Columns | None, name: str) -> Nest:
    y, found = as_targets(y, None if y is None else weights, columns, name)
    if found is None:  # Keras needs weights for all the heads, or for none.
        found = keras.tree.map_structure(lambda a: a if a is None else np.ones(len(a)), y)
    return y, found


def _weights_by_head(sample_weight: Nest, keys: list[Any], name: str) -> dict[Any, Nest]:
    """The weights of each head. A single array serves them all."""
    if isinstance(sample_weight, Mapping):
        given = dict(sample_weight)
    elif isinstance(sample_weight, list | tuple) and any(
        each is None or np.ndim(each) for each in sample_weight
    ):
        given = dict(enumerate(sample_weight))
    else:
        return dict.fromkeys(keys, sample_weight)
    is_short = not isinstance(sample_weight, Mapping) and len(given) != len(keys)
    if is_short or not given.keys() <= set(keys):
        raise ValueError(
            f"`sample_weight` must be one array, or have the entries of `{name}`, {keys}. "
            f"Received: entries {list(given)}"
        )
    return {key: given.get(key) for key in keys}


def _single_weights(sample_weight: Nest) -> Any:
    if not isinstance(sample_weight, Mapping) and not holds_several(sample_weight):
        return sample_weight
    if len(sample_weight) != 1:
        raise ValueError(
            f"`sample_weight` must be one array, as `y` is. Received: {len(sample_weight)} entries"
        )
    return next(
        iter(sample_weight.values() if isinstance(sample_weight, Mapping) else sample_weight)
    )


def _checked_head(
    y: Any, sample_weight: Any, columns: Columns, name: str
) -> tuple[np.ndarray, np.ndarray]:
    y, sample_weight = _matched_together(name, y, sample_weight, columns)
    weights = as_arrays("sample_weight", sample_weight)
    if weights.dtype.kind not in "biuf" or weights.min(initial=0) < 0:
        found = weights.min() if weights.dtype.kind in "if" else weights.dtype
        raise ValueError(f"`sample_weight` must hold numbers >= 0. Received: {found}")
    targets = _as_array(name, y)
    is_read = _broadcast_weights(weights, targets, name) > 0
    if targets.dtype.kind == "f":
        _require_finite(name, np.where(is_read, targets, 0), _MISSING_TARGET_HINT)
    return targets, weights if weights.dtype.kind == "f" else weights.astype(np.float32)


def _matched_together(name: str, y: Any, weights: Any, columns: Columns) -> tuple[Any, Any]:
    """Matches one head's targets to `columns`, and moves the weights' columns with theirs."""
    if (labels := labels_of(y)) and np.shape(weights) == y.shape:
        weights = match_columns("sample_weight", weights, {"sample_weight": labels})
        if (order := _order(name, labels, columns.get(name))) is not None:
            weights = _as_array("sample_weight", weights)[:, order]
    return match_columns(name, y, columns), weights


def _broadcast_weights(weights: np.ndarray, targets: np.ndarray, name: str) -> np.ndarray:
    """The weights broadcast to the targets' shape, whose leading axes they must have."""
    shape = (*weights.shape, *[1] * targets.ndim)
    sizes = (*targets.shape, *[1] * weights.ndim)
    pairs = zip(shape, sizes, strict=True)
    if len(weights) != len(targets) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"`sample_weight` must have a weight for each example or each target of `{name}`, "
            f"which is {targets.shape}. Received: shape {weights.shape}"
        )
    return np.broadcast_to(weights.reshape(shape[: targets.ndim]), targets.shape)
