"""Thresholds that follow drifting scores, by quantile tracking (Angelopoulos et al. 2023).

The tracked quantile takes a step for each score in turn: up by `level` for a miss, and down by
`1 - level` for a hit. It stays near the scores' range, so in the long run its misses and hits must
balance at the level. Steps are taken in the logarithm, so that they suit scores of any size.

A user's intervals for a batch were made before any of its outcomes, and miss more often than the
tracked quantile does if errors come in runs. An offset integrates the difference in misses. It is
bounded too, so the user's intervals also balance at the level.
"""

from typing import NamedTuple, Self

import numpy as np

_SHIFT = 0.1  # Added before the logarithm, since a score may be 0.
# Larger batches take smaller steps, or the last few of their scores would decide the next batch.
_STEP, _LEAST_STEP, _MOST_STEP = 0.3, 0.01, 0.06
_GAIN, _MOST_GAIN = 4.0, 0.01


class Tracker(NamedTuple):
    """The arrays have an entry for each cell."""

    level: float
    thresholds: np.ndarray
    log_quantiles: np.ndarray
    offsets: np.ndarray
    updates: int

    @classmethod
    def at(cls, thresholds: np.ndarray, level: float) -> Self:
        return cls(level, thresholds, np.log(thresholds + _SHIFT), np.zeros_like(thresholds), 0)

    def after(self, scores: np.ndarray, cells: np.ndarray) -> Self:
        """The arguments are `[examples, outputs]`, and no row has a cell twice."""
        step = np.clip(_STEP / len(scores) ** 0.5, _LEAST_STEP, _MOST_STEP)
        gain = min(_GAIN / len(scores) ** 1.5, _MOST_GAIN)
        quantiles, floor = self.log_quantiles.copy(), np.log(_SHIFT)
        own_misses = np.empty(scores.shape, bool)
        for row, (score, cell) in enumerate(zip(np.log(scores + _SHIFT), cells, strict=True)):
            own_misses[row] = score > quantiles[cell]
            moved = quantiles[cell] + step * (own_misses[row] - (1 - self.level))
            quantiles[cell] = np.maximum(moved, floor)  # Lower, it would be slow to rise again.
        excess = (scores > self.thresholds[cells]).astype(int) - own_misses
        offsets = self.offsets + gain * np.bincount(cells.ravel(), excess.ravel(), len(quantiles))
        thresholds = np.maximum(np.exp(quantiles + offsets) - _SHIFT, 0)
        return type(self)(self.level, thresholds, quantiles, offsets, self.updates + 1)
