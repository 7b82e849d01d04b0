"""The fixed features that the default network computes from a table's numbers and levels.

A number gives itself, a flag for being missing, its distance beyond the training range, and a
piecewise-linear basis. That basis is Faber and Schauder's: a tent over the number's whole range,
then one over each half of the rows, and so on. If a tent's height is the root of its share of the
rows, normal weights make the sum a Brownian bridge in nearly the number's rank. One ramp for each
bin would give much the same prior, but neighbouring ramps are nearly equal, so a sampler with a
step size for each weight would mix slowly.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from tfp_bdl._base import Tensor
from tfp_bdl._data import Schema

_MOST_ONE_HOT = 32  # A column with more levels has an embedding.
_LINEAR_RANGE = 2.0  # Further from the median, a scaled number grows as its logarithm.
_SLOPE_BEYOND = 3.0
_ROWS_FOR_MEANS = 4096
_ROUNDS_OF_CAPPING = 20


class Tent(NamedTuple):
    """A function of one number, which is 0 outside `(start, end)` and `height` at `peak`."""

    number: int
    start: float
    peak: float
    end: float
    height: float


@dataclasses.dataclass(frozen=True)
class Features:
    """The features in order are the numbers, their flags and distances, the tents and the levels.

    Attributes:
        ranges: The least and the greatest of each number in training.
        one_hot: The columns of levels that are one-hot, by their position in `schema.categories`.
        means: Each feature's mean in training, which is subtracted from it.
    """

    schema: Schema
    ranges: list[list[float]]
    tents: list[Tent]
    one_hot: list[int]
    means: list[float]

    @classmethod
    def of(cls, schema: Schema, matrix: np.ndarray, bins: int) -> Self:
        """`matrix` is the training table, as `schema` encodes it."""
        numbers, flags, _ = schema.split(matrix)
        tents: list[Tent] = []
        ranges = []
        for i in range(numbers.shape[1]):
            knots = _knots(_compressed(numbers[flags[:, i] == 0, i], np), bins).tolist()
            ranges.append([knots[0], knots[-1]])
            tents += _tents(i, knots, 0, len(knots) - 1)
        one_hot = [i for i, count in enumerate(schema.level_counts) if count <= _MOST_ONE_HOT]
        some = matrix[np.random.default_rng(0).permutation(len(matrix))[:_ROWS_FOR_MEANS]]
        uncentred = cls(schema, ranges, tents, one_hot, [0.0])(ops.convert_to_tensor(some))
        means = ops.convert_to_numpy(uncentred).mean(0, np.float64).round(3)
        return cls(schema, ranges, tents, one_hot, means.tolist())

    @classmethod
    def from_json(cls, schema: Schema, stored: Mapping[str, Any]) -> Self:
        tents = [Tent(*each) for each in stored["tents"]]
        return cls(schema, stored["ranges"], tents, stored["one_hot"], stored["means"])

    def as_json(self) -> dict[str, Any]:
        plain = {"ranges": self.ranges, "one_hot": self.one_hot, "means": self.means}
        return plain | {"tents": list(map(list, self.tents))}

    def __call__(self, matrix: Tensor) -> Tensor:
        numbers, flags, positions = self.schema.split(matrix)
        numbers = _compressed(numbers, ops)
        constant = functools.partial(ops.array, dtype=matrix.dtype)
        least, greatest = map(constant, np.reshape(self.ranges, (-1, 2)).T)
        beyond = ops.relu(ops.maximum(least - numbers, numbers - greatest))
        parts = [numbers, flags, _SLOPE_BEYOND * beyond]
        if self.tents:
            column, start, peak, end, height = map(np.array, zip(*self.tents, strict=True))
            values = ops.take(numbers, column, axis=1)
            rising = (values - constant(start)) * constant(height / (peak - start))
            falling = (constant(end) - values) * constant(height / (end - peak))
            parts.append(ops.relu(ops.minimum(rising, falling)))
        if self.one_hot:
            column, level = np.transpose(self._levels())
            is_level = ops.equal(ops.take(positions, column, axis=1), constant(level))
            parts.append(ops.cast(is_level, matrix.dtype))
        return ops.concatenate(parts, 1) - constant(self.means)

    def groups(self) -> list[tuple[str, int]]:
        """For each feature, the group whose scale it shares."""
        linear = [("number", i) for i in range(len(self.schema.numbers))]
        tents = [("tents", each.number) for each in self.tents]
        return [*linear * 3, *tents, *(("levels", i) for i, _ in self._levels())]

    def _levels(self) -> list[tuple[int, int]]:
        counts = self.schema.level_counts
        return [(i, level) for i in self.one_hot for level in range(counts[i])]


def _compressed(numbers: Tensor, library: Any) -> Tensor:
    """An outlier cannot swamp the network, and yet the uncertainty grows far from the data."""
    return _LINEAR_RANGE * library.arcsinh(numbers / _LINEAR_RANGE)


def _knots(values: np.ndarray, bins: int) -> np.ndarray:
    """Quantiles, where a value that many rows share counts for one bin at most."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= bins + 1:
        return distinct
    for _ in range(_ROUNDS_OF_CAPPING):
        counts = np.minimum(counts, counts.sum() / bins)
    ranks = np.cumsum(counts) - counts / 2
    return distinct[np.unique(np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], bins + 1)))]


def _tents(number: int, knots: list[float], first: int, last: int) -> Iterator[Tent]:
    if last - first >= 2:
        middle = (first + last) // 2
        height = math.sqrt((last - first) / (len(knots) - 1))
        yield Tent(number, knots[first], knots[middle], knots[last], round(height, 3))
        yield from _tents(number, knots, first, middle)
        yield from _tents(number, knots, middle, last)
