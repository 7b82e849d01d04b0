"""Each example's group, such as its region, read as a table's column of categories is."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl._base import Inputs, checks
from tfp_bdl._data.arrays import is_stream
from tfp_bdl._data.tables import Values, read_table

_MOST_NAMED = 5


class Groups(NamedTuple):
    """The groups that some data had.

    Attributes:
        labels: As text, so that 1, 1.0 and "1" are one group.
        dtype: That of a served model's input.
        name: The argument that holds them, for errors.
    """

    labels: Sequence[str]
    dtype: str = "string"
    name: str = "groups"

    @classmethod
    def of(cls, groups: Any) -> Self:
        values = _read("groups", groups)
        labels = [values.levels[each] for each in np.unique(values.array)]
        if len(labels) > max(len(values.array) // 2, _MOST_NAMED):
            raise ValueError(
                "`groups` must be labels that many examples share; cut a measurement into ranges. "
                f"Received: {len(labels)} labels for {len(values.array)} examples"
            )
        if values.were_numbers and set(labels) <= {"False", "True"}:
            return cls(labels, "bool")
        if values.were_numbers and all(each.removeprefix("-").isdigit() for each in labels):
            return cls(sorted(labels, key=int), "int64")
        return cls(labels)

    def positions(self, groups: Any) -> np.ndarray:
        """The place of each example's group among the `labels`."""
        values, known = _read(self.name, groups), {each: i for i, each in enumerate(self.labels)}
        given = [values.levels[each] for each in np.unique(values.array)]
        if unseen := [each for each in given if each not in known]:
            rule = (
                f"`{self.name}` must hold only labels that were seen before: {listed(self.labels)}"
            )
            raise ValueError(f"{rule}. Received: {listed(unseen)}")
        return np.array([known.get(each, -1) for each in values.levels], "int32")[values.array]

    def positions_beside(self, x: Inputs, groups: Any) -> np.ndarray:
        """As `positions`, but it refuses groups that may be in another order than `x`."""
        if is_stream(x):
            raise ValueError(
                "With `groups`, `x` must be arrays or a table, since a dataset may yield its "
                f"examples in another order. Received: {type(x).__name__}"
            )
        own: Any = getattr(groups, "index", None)
        other: Any = getattr(x, "index", None)
        has_indexes = hasattr(own, "equals") and hasattr(other, "equals")
        if has_indexes and not own.equals(other) and set(own) == set(other):
            raise ValueError(
                "`groups` is read by position, so it must be in the order of `x`. Received: the "
                "index of `x` in another order; pass `groups.loc[x.index]`"
            )
        return self.positions(groups)


def listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(map(repr, labels[:_MOST_NAMED])) + more


def _read(name: str, groups: Any) -> Values:
    if groups is None or isinstance(groups, str) or np.isscalar(groups):
        raise TypeError(checks.message(name, "a label for each example, such as a column", groups))
    groups = list(groups) if isinstance(groups, tuple) else groups
    values = read_table({name: groups}, {name: "level"})[name]
    if len(missing := np.flatnonzero(values.is_missing)):
        raise ValueError(
            f"`{name}` must have a label for every example. Received: {len(missing)} missing "
            f"values, the first at position {missing[0]}"
        )
    return values
