"""The shift and the scale that bring each column of a table near unit scale."""

from typing import Any, NamedTuple

import numpy as np

# A column whose mean and deviation are within these bounds is near enough, and is left as it is.
_LARGEST, _SMALLEST = 3.0, 0.2
_FEWEST_PIXELS, _FEWEST_FEATURES = 32, 64
_ROWS_PER_WILD_VALUE, _FEWEST_TO_CALL_WILD, _WILD = 200, 20, 20.0
_ROUNDING = 1e-14  # Values this close, for their size, differ only by the rounding of float64.


class Scaling(NamedTuple):
    """For each column: `(column - shift) / scale` is near unit scale."""

    shift: np.ndarray
    scale: np.ndarray

    @property
    def changes(self) -> np.ndarray:
        return (self.shift != 0) | (self.scale != 1)

    def as_json(self) -> dict[str, Any]:
        return {"shift": self.shift.tolist(), "scale": self.scale.tolist()}

    def only(self, is_scaled: np.ndarray, may_shift: np.ndarray) -> "Scaling":
        """This scaling for the columns `is_scaled`, and none for the others.

        A column that may not be shifted is divided by its root mean square.
        """
        scale = np.where(may_shift, self.scale, np.hypot(self.shift, self.scale))
        return Scaling(
            np.where(is_scaled & may_shift, self.shift, 0), np.where(is_scaled, scale, 1)
        )


def column_scaling(table: np.ndarray) -> Scaling:
    """The scaling of a table `[rows, columns]`, in which a missing value is NaN."""
    others = ~is_binary(table)
    shift, scale = np.zeros(len(others)), np.ones(len(others))
    alike = np.zeros_like(others)
    if others.sum() >= _FEWEST_PIXELS:
        alike[others] = _share_a_range(table[:, others]) or _are_learned(table[:, others])
    if alike.any():
        shift[alike], scale[alike] = _of_column(table[:, alike].ravel())
    for index in np.flatnonzero(others & ~alike):
        shift[index], scale[index] = _of_column(table[:, index])
    return Scaling(shift, scale)


def wild_values(column: np.ndarray) -> np.ndarray:
    """Marks the few furthest values, if they make the deviation many times that of the others."""
    count = -(-len(column) // _ROWS_PER_WILD_VALUE)
    if len(column) >= _FEWEST_TO_CALL_WILD:
        distances = np.abs(column - np.median(column))
        others = np.sort(column[distances <= np.sort(distances)[-count - 1]])
        if np.ptp(others) and column.std() > _WILD * others.std():
            return distances > _WILD * others.std()
    return np.zeros(len(column), bool)


def centre_and_spread(column: np.ndarray) -> tuple[float, float]:
    """The mean and the deviation of the finite values that are not wild, or a constant's size."""
    column = column[np.isfinite(column)]
    if not len(column := column[~wild_values(column)]):
        return 0.0, 1.0
    return column.mean(), column.std() if np.ptp(column) else abs(column[0]) or 1.0


def is_binary(table: np.ndarray) -> np.ndarray:
    """Which columns hold only 0 and 1. Standardising would make a rare 1 a very large input."""
    return np.all((table == 0) | (table == 1) | np.isnan(table), axis=0)


def _share_a_range(table: np.ndarray) -> bool:
    """Whether the columns are like pixels: one that is dark in training may be lit later."""
    low, high = np.nanmin(table, axis=0), np.nanmax(table, axis=0)
    return bool(np.median(high - low) >= 0.9 * (high.max() - low.min()))


def _are_learned(table: np.ndarray) -> np.ndarray:
    """Which columns are like a backbone's features: many, none large, and of no typical size.

    A feature that varies little also says little, so scaling each by itself would amplify noise.
    """
    centres, spreads = np.nanmean(table, axis=0), np.nanstd(table, axis=0)
    typical = np.median(spreads)
    alike = (np.maximum(np.abs(centres), spreads) <= _LARGEST) & (spreads >= typical / 100)
    are_many = alike.sum() >= max(_FEWEST_FEATURES, 0.9 * len(alike))
    return alike & (are_many and np.std(centres[alike]) < 10 * typical)


def _of_column(column: np.ndarray) -> tuple[float, float]:
    column = column[~np.isnan(column)].astype(np.float64)
    centre, spread = column.mean(), column.std()
    if abs(centre) <= _LARGEST and _SMALLEST <= spread <= _LARGEST:
        return 0.0, 1.0
    median = np.median(column)
    others = column[~np.isclose(column, median, _ROUNDING, 0)]
    if 2 * len(others) >= len(column):
        return centre, spread
    # The column is mostly one value, so its deviation says little about the size of the others.
    spread = np.sqrt(np.mean((others - median) ** 2)) if len(others) else abs(median)
    is_near = max(abs(median), spread) <= _LARGEST and (spread >= _SMALLEST or not len(others))
    return (0.0, 1.0) if is_near else (median, spread)
