"""Matching a data frame's columns, by name, to those that a model was trained on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import warn

# Each frame's column names, by its place in the data: "x", "y" or "x['numbers']", say.
Columns = dict[str, list[str]]


def columns_of(**nests: Nest) -> Columns:
    found: Columns = {}
    for name, nest in nests.items():
        _map_frames(lambda place, frame: found.setdefault(place, list(frame.columns)), name, nest)
    return found


def matched(name: str, data: Nest, columns: Columns) -> Nest:
    """The data, with each frame's columns in the order of `columns`."""

    def match(place: str, frame: Any) -> Any:
        given, wanted = list(frame.columns), columns.get(place)
        if wanted in (None, given):
            return frame
        if set(given) == set(wanted):
            return frame[wanted]
        problem = f"`{place}` had the columns {wanted} in training. Received: {given}."
        is_misplaced = any(
            new != old and new in wanted for new, old in zip(given, wanted, strict=False)
        )
        if is_misplaced or len(given) != len(wanted):
            raise ValueError(f"{problem} Select or rename them, so that the names agree.")
        warn(f"{problem} They are read by position.")
        return frame

    return _map_frames(match, name, data) if columns else data


def matched_together(name: str, y: Any, weights: Any, columns: Columns) -> tuple[Any, Any]:
    """One head's targets, `matched`, and weights whose columns have moved with theirs."""
    moved = matched(name, y, columns)
    if not _has_names(y) or np.shape(weights) != y.shape:
        return moved, weights
    is_named = _has_names(weights) and set(weights.columns) == set(y.columns)
    names = list((weights if is_named else y).columns)
    return moved, np.asarray(weights)[:, [names.index(each) for each in moved.columns]]


def check_order(given: Columns, wanted: Columns) -> None:
    """For frames that have become arrays already."""
    for place, names in given.items():
        if names != wanted.get(place, names) and set(names) == set(wanted[place]):
            raise ValueError(
                f"The columns of `{place}` must be in one order throughout: {wanted[place]}. "
                f"Received: {names}"
            )


def _map_frames(function: Callable[[str, Any], Any], place: str, data: Nest) -> Nest:
    if _has_names(data):
        return function(place, data)
    if isinstance(data, Mapping):
        return {key: _map_frames(function, f"{place}[{key!r}]", data[key]) for key in data}
    if isinstance(data, list | tuple) and any(hasattr(each, "columns") for each in data):
        return tuple(_map_frames(function, f"{place}[{i}]", each) for i, each in enumerate(data))
    return data


def _has_names(data: Any) -> bool:
    names = list(getattr(data, "columns", ()))
    return bool(names) and len({name for name in names if isinstance(name, str)}) == len(names)
