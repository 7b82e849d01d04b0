"""A table's targets, as the estimators and their calibration read them."""

import narwhals.stable.v2 as nw
import numpy as np

from tfp_bdl._base import TensorLike
from tfp_bdl._data.tables import has_names, read_table

_IF_MISSING = "Leave those rows out, or give them a `sample_weight` of 0."


def real_targets(y: TensorLike, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """`[rows, targets]`, with a duration in seconds."""
    if not has_names(y) and not nw.dependencies.is_into_series(y):
        y = np.asanyarray(y)
    columns = read_table(y if has_names(y) or len(y.shape) > 1 else {"y": y}).values()
    for each in columns:
        if each.kind != "number":
            rule = "The targets `y` must be numbers or durations"
            raise ValueError(f"{rule}. Received: {each.example()!r}")
        require_known(~each.is_missing, rows)
    return np.column_stack([each.array[rows] for each in columns])


def require_known(is_known: np.ndarray, rows: np.ndarray | slice) -> None:
    if len(unknown := np.unique(np.arange(len(is_known))[rows][~is_known[rows]])):
        raise ValueError(
            f"The targets `y` must not be missing or NaN. {_IF_MISSING} Received: "
            f"{len(unknown)} such rows, the first at position {unknown[0]}"
        )
