"""Matching a data frame's columns, by label, to those that a model was trained on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfp_bdl._backend.ordering import Ordered
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays

# Each frame's column labels, as text, by its place in the data: "x", "y" or "x['numbers']", say.
Columns = dict[str, list[str]]

# How pandas and polars label the columns of a frame that was made from an array.
_DEFAULT_LABELS = ("{}", "column_{}")


def columns_of(**nests: Nest) -> Columns:
    """A dataset of `tfp_bdl.batches` stands for the frames that it was made from."""
    found: Columns = {}

    def note(place: str, frame: Any) -> None:
        found[place] = _labels(frame)

    for name, nest in nests.items():
        if isinstance(nest, Ordered):
            found.update(nest.contents.columns)
        else:
            _map_frames(note, name, nest)
    return found


def matched(name: str, data: Nest, columns: Columns) -> Nest:
    """The data, in which a frame whose columns had to move has become an array."""

    def match(place: str, frame: Any) -> Any:
        order = _order(place, _labels(frame), columns.get(place))
        return frame if order is None else arrays.as_array(place, frame)[:, order]

    return _map_frames(match, name, data) if columns else data


def matched_together(name: str, y: Any, weights: Any, columns: Columns) -> tuple[Any, Any]:
    """One head's targets, `matched`, and weights whose columns have moved with theirs."""
    if (labels := _labels(y)) and np.shape(weights) == y.shape:
        weights = matched("sample_weight", weights, {"sample_weight": labels})
        if (order := _order(name, labels, columns.get(name))) is not None:
            weights = arrays.as_array("sample_weight", weights)[:, order]
    return matched(name, y, columns), weights


def check_order(given: Columns, wanted: Columns) -> None:
    """For frames that have become arrays already, whose columns can no longer be moved."""
    for place, labels in given.items():
        if _order(place, labels, wanted.get(place)) is not None:
            raise ValueError(
                f"The columns of `{place}` must be in one order throughout: {wanted[place]}. "
                f"Received: {labels}"
            )


def _order(place: str, given: list[str], wanted: list[str] | None) -> list[int] | None:
    """Where each wanted column is among the given ones; None if they are to stay as they are."""
    if wanted is None or given == wanted:
        return None
    if len(set(given)) == len(given) == len(wanted) and set(given) == set(wanted):
        positions = {label: position for position, label in enumerate(given)}
        return [positions[label] for label in wanted]
    # Default labels say no more than an array does, unless the other frame has one elsewhere.
    if len(given) == len(wanted) and (_are_default(given) or _are_default(wanted)):
        in_place = {new for new, old in zip(given, wanted, strict=True) if new == old}
        if set(given) & set(wanted) == in_place:
            return None
    raise ValueError(
        f"`{place}` must have the columns {wanted}. Select or rename them, or pass an array to "
        f"have them read by position. Received: {given}"
    )


def _are_default(labels: list[str]) -> bool:
    return any(labels == list(map(form.format, range(len(labels)))) for form in _DEFAULT_LABELS)


def _map_frames(function: Callable[[str, Any], Any], place: str, data: Nest) -> Nest:
    if _labels(data):
        return function(place, data)
    if isinstance(data, Mapping):
        return {key: _map_frames(function, f"{place}[{key!r}]", data[key]) for key in data}
    if isinstance(data, list | tuple) and any(map(_may_hold_frames, data)):
        return tuple(_map_frames(function, f"{place}[{i}]", each) for i, each in enumerate(data))
    return data


def _may_hold_frames(data: Any) -> bool:
    return isinstance(data, Mapping) or hasattr(data, "columns")


def _labels(data: Any) -> list[str]:
    """Empty for anything but a frame. An Arrow table's `columns` are its values."""
    names = (name for name in ("column_names", "columns") if hasattr(type(data), name))
    return list(map(_as_text, getattr(data, next(names, ""), ())))


def _as_text(label: Any) -> str:
    """Equal labels give equal text, whatever their types: 2020, `np.int64(2020)` and 2020.0."""
    if isinstance(label, tuple):
        return repr(tuple(map(_as_text, label)))
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if is_whole else label)
