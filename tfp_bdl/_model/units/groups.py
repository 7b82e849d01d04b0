"""Columns that meet the same weights, and so must share one shift and scale.

A shared layer, a sum, or the steps of a sequence bring several columns to one input channel of a
layer. Its weights can make up for one shift and scale there, and not for several.
"""

import dataclasses
from collections.abc import Collection, Sequence

import keras
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from tfp_bdl._data import scaling
from tfp_bdl._model.units import probing


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One column of an input, with the `shift` and `scale` that it would have by itself.

    Attributes:
        channels: Those that get its values unchanged.
        is_by_choice: Whether the user's prior or weights hold it in its units.
        is_free: Whether nothing does.
    """

    key: str
    index: int
    values: np.ndarray
    shift: float
    scale: float
    channels: frozenset[probing.Channel]
    is_by_choice: bool
    is_free: bool


class Group:
    """Its `shift` and `scale` are 0 and 1 unless all its columns are free."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.channels = {channel for column in columns for channel in column.channels}
        self.shift, self.scale = 0.0, 1.0
        self.is_pooled = len({(column.shift, column.scale) for column in columns}) > 1
        if all(column.is_free for column in columns):
            found = scaling.Scaling(np.array([columns[0].shift]), np.array([columns[0].scale]))
            if self.is_pooled:
                found = scaling.of_columns(np.concatenate([c.values for c in columns])[:, None])
            may_shift = all(probing.has_bias(layer) for layer, _ in self.channels)
            [self.shift], [self.scale] = found.only(found.changes, np.array([may_shift]))

    @property
    def is_scaled(self) -> bool:
        return (self.shift, self.scale) != (0, 1)


def of_columns(columns: Sequence[Column]) -> list[Group]:
    sets = DisjointSet(range(len(columns)))
    first: dict[probing.Channel, int] = {}
    for number, column in enumerate(columns):
        for channel in column.channels:
            sets.merge(number, first.setdefault(channel, number))
    return [Group([columns[number] for number in sorted(each)]) for each in sets.subsets()]


def not_absorbed(
    groups: Sequence[Group], arrivals: probing.Arrivals, paddings: Collection[float]
) -> list[Group]:
    """The scaled groups for which no change of the weights would restore the user's function."""
    scaled = [group for group in groups if group.is_scaled]
    owners = {channel: group for group in scaled for channel in group.channels}
    if arrivals.has_others:
        return scaled
    found: dict[Group, None] = {}
    for layer, (raw, new) in arrivals.inputs.items():
        for index in np.flatnonzero(~np.isclose(raw, new, 1e-5, 0, equal_nan=True).all(axis=0)):
            if (group := owners.get((layer, int(index)))) is None:
                return scaled
            is_padding = (raw[:, index] == new[:, index]) & np.isin(raw[:, index], [0, *paddings])
            kept = np.isfinite(raw[:, index]) & ~is_padding
            if not _differ_by_a_constant(layer, raw[kept, index], group.scale * new[kept, index]):
                found[group] = None
    return list(found)


def _differ_by_a_constant(layer: keras.Layer, raw: np.ndarray, rescaled: np.ndarray) -> bool:
    if not len(raw):
        return True
    rounding = 4 * probing.rounding_of(layer) * np.abs([raw, rescaled]).max()
    return bool(np.ptp(raw - rescaled) <= 1e-3 * np.ptp(raw) + rounding)
