"""Targets with their sample weights. A target of weight 0 is missing, and may be anything."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays, frames

_HINT = "Leave a missing target out, or give it a `sample_weight` of 0."


def as_targets(
    y: Nest, sample_weight: Nest, columns: frames.Columns | None = None, name: str = "y"
) -> tuple[Nest, Nest]:
    """Nests of arrays, with data frames matched to `columns`.

    The weights are nested as `y` is, unless one for each example was given for all the heads.
    """
    if sample_weight is None:
        y = arrays.as_arrays(name, frames.matched(name, y, columns or {}), hint=_HINT)
        return y, None
    if y is None:
        raise ValueError("`sample_weight` needs the targets `y` that it weighs. Received: y=None")
    if not isinstance(y, Mapping) and not arrays.holds_several(y):
        return _of_one_head(y, _only(sample_weight), columns or {}, name)
    parts = dict(y) if isinstance(y, Mapping) else dict(enumerate(y))
    given = _by_key(sample_weight, list(parts), name)
    pairs = [_of_part(parts[key], given[key], columns, f"{name}[{key!r}]") for key in parts]
    targets, weights = (
        dict(zip(y, each, strict=True)) if isinstance(y, Mapping) else each
        for each in zip(*pairs, strict=True)
    )
    first = arrays.leaves(weights)[0]
    is_shared = all(each is sample_weight for each in given.values()) and first.size == len(first)
    return targets, first if is_shared else weights


def of_examples(sample_weight: Nest) -> np.ndarray | None:
    """How many times each example counts, if there are weights.

    One weight for each example repeats it. With more, it counts once if any of it is read.
    """
    distinct = {id(each): each for each in arrays.leaves(sample_weight)}.values()
    if not distinct:
        return None
    columns = np.hstack([each.reshape(len(each), -1) for each in distinct])
    return np.asarray(columns[:, 0] if columns.shape[1] == 1 else columns.any(axis=1), np.float64)


def without_missing(y: Nest, sample_weight: Nest) -> Nest:
    """The targets, as masked arrays if there are weights."""

    def masked(targets: Any, weights: Any) -> Any:
        if targets is None:
            return None
        return np.ma.masked_array(targets, _laid_over(weights, targets, "y") == 0)

    if isinstance(sample_weight, np.ndarray):
        return keras.tree.map_structure(lambda each: masked(each, sample_weight), y)
    return y if sample_weight is None else keras.tree.map_structure(masked, y, sample_weight)


def _of_part(y: Nest, weights: Nest, columns: frames.Columns | None, name: str) -> Nest:
    y, found = as_targets(y, None if y is None else weights, columns, name)
    if found is None:  # Keras needs weights for all the heads, or for none.
        found = keras.tree.map_structure(lambda a: a if a is None else np.ones(len(a)), y)
    return y, found


def _by_key(sample_weight: Nest, keys: list[Any], name: str) -> dict[Any, Nest]:
    """One array serves every head."""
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


def _only(sample_weight: Nest) -> Any:
    if not isinstance(sample_weight, Mapping) and not arrays.holds_several(sample_weight):
        return sample_weight
    if len(sample_weight) != 1:
        raise ValueError(
            f"`sample_weight` must be one array, as `y` is. Received: {len(sample_weight)} entries"
        )
    return next(
        iter(sample_weight.values() if isinstance(sample_weight, Mapping) else sample_weight)
    )


def _of_one_head(
    y: Any, sample_weight: Any, columns: frames.Columns, name: str
) -> tuple[np.ndarray, np.ndarray]:
    y, sample_weight = frames.matched_together(name, y, sample_weight, columns)
    weights = arrays.as_arrays("sample_weight", sample_weight)
    if weights.dtype.kind not in "biuf" or weights.min(initial=0) < 0:
        found = weights.min() if weights.dtype.kind in "if" else weights.dtype
        raise ValueError(f"`sample_weight` must hold numbers >= 0. Received: {found}")
    targets = arrays.as_array(name, y)
    is_read = _laid_over(weights, targets, name) > 0
    if targets.dtype.kind == "f":
        arrays.require_finite(name, np.where(is_read, targets, 0), _HINT)
    return targets, weights if weights.dtype.kind == "f" else weights.astype(np.float32)


def _laid_over(weights: np.ndarray, targets: np.ndarray, name: str) -> np.ndarray:
    """A view in the targets' shape. The weights have their leading axes."""
    shape = (*weights.shape, *[1] * targets.ndim)
    sizes = (*targets.shape, *[1] * weights.ndim)
    pairs = zip(shape, sizes, strict=True)
    if len(weights) != len(targets) or any(own not in (1, size) for own, size in pairs):
        raise ValueError(
            f"`sample_weight` must have a weight for each example or each target of `{name}`, "
            f"which is {targets.shape}. Received: shape {weights.shape}"
        )
    return np.broadcast_to(weights.reshape(shape[: targets.ndim]), targets.shape)
