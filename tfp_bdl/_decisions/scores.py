"""A head's conformity scores, and the thresholds that they give.

Scores are at least 0, and a target is covered if its score is within the threshold of its *cell*.
There is a cell for each group, output and, if classes are covered separately, class.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from tfp_bdl._decisions.tracking import Tracker

_MOST_LEVELS_KEPT = 16


@dataclasses.dataclass(frozen=True)
class Scores:
    """The held-out scores, and then those of each update.

    Attributes:
        values: `[examples, outputs]`, with the outputs flattened.
        cells: For each of those, its cell's position in the flattened `shape`.
        ends: The number of examples after the held-out ones, and after each update.
        delays: For each update, how many others came between its answers and itself.
        shape: `(groups, *outputs, classes)`. The groups or the classes may count as one.
    """

    values: np.ndarray
    cells: np.ndarray
    ends: tuple[int, ...]
    delays: tuple[int, ...]
    shape: tuple[int, ...]
    # By level, so that a stream of updates is followed once and not from its start each time.
    _trackers: dict[float, Tracker] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        groups: np.ndarray,
        labels: np.ndarray | int,
        shape: tuple[int, ...],
    ) -> Self:
        """`values` and `labels` are `[examples, *outputs]`, and `groups` is `[examples]`."""
        outputs = math.prod(shape[1:-1])
        places = (groups[:, np.newaxis] * outputs + np.arange(outputs)).reshape(values.shape)
        cells = (places * shape[-1] + labels).reshape(-1, outputs)
        return cls(values.reshape(-1, outputs), cells, (len(values),), (), shape)

    def followed_by(self, later: Self, delay: int) -> Self:
        values = np.concatenate([self.values, later.values])
        cells, ends = np.concatenate([self.cells, later.cells]), (*self.ends, len(values))
        # A tracker keeps only as many past thresholds as the delays so far have needed.
        trackers = {k: each for k, each in self._trackers.items() if delay < len(each.thresholds)}
        return type(self)(values, cells, ends, (*self.delays, delay), self.shape, trackers)

    def as_arrays(self) -> list[np.ndarray]:
        return [self.values, self.cells, np.array(self.ends), np.array(self.delays, int)]

    @classmethod
    def from_arrays(cls, arrays: Iterator[np.ndarray], shape: Sequence[int]) -> Self:
        values, cells, ends, delays = itertools.islice(arrays, 4)
        return cls(values, cells, tuple(ends.tolist()), tuple(delays.tolist()), tuple(shape))

    def counts(self) -> np.ndarray:
        """The held-out examples of each cell."""
        cells = self.cells[: self.ends[0]].ravel()
        return np.bincount(cells, minlength=math.prod(self.shape)).reshape(self.shape)

    def thresholds(self, level: float) -> np.ndarray:
        """In `shape`. They mean nothing for a cell with too few held-out examples."""
        tracker = self._trackers.get(level) or Tracker.at(
            self._held_out_thresholds(level), level, max(self.delays, default=0)
        )
        for index in range(tracker.updates, len(self.delays)):
            batch = slice(*self.ends[index : index + 2])
            tracker = tracker.after(self.values[batch], self.cells[batch], self.delays[index])
        if level in self._trackers or len(self._trackers) < _MOST_LEVELS_KEPT:
            self._trackers[level] = tracker
        return tracker.thresholds[0].reshape(self.shape)

    def _held_out_thresholds(self, level: float) -> np.ndarray:
        values, cells = (each[: self.ends[0]].ravel() for each in (self.values, self.cells))
        ordered, counts = values[np.lexsort([values, cells])], self.counts().ravel()
        positions = np.cumsum(counts) - counts + rank(counts, level) - 1
        return ordered[np.minimum(positions, len(ordered) - 1)]


def rank(count: np.ndarray | int, level: float) -> np.ndarray:
    """A new score is at most the one of this rank, from 1, with probability `level` or more."""
    return np.maximum(np.ceil((count + 1) * level - 1e-9), 1).astype(int)


def fewest_examples(level: float) -> int:
    return max(math.ceil(level / (1 - level) - 1e-6), 1)
