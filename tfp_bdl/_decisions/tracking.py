"""Thresholds that follow drifting scores, by conformal PID control (Angelopoulos et al. 2023).

A tracked quantile takes a step for each score in turn: up by `level` for a miss, and down by
`1 - level` for a hit. Steps are taken in the logarithm, so that they suit scores of any size.

That follows the scores quickly, but guarantees nothing: a user's intervals were made before a whole
batch of outcomes, and miss more often if errors come in runs. So the threshold also rises with the
running sum of the user's own excess misses. Once it is above every score there are no more misses,
so that sum is bounded, and the share of misses tends to `1 - level` at most.
"""

from typing import NamedTuple, Self

import numpy as np

_SHIFT = 0.1  # Added before the logarithm, since a score may be 0.
_FLOOR = np.log(_SHIFT)  # Any lower, a threshold would be slow to rise again.
# Steps shrink as the lag grows, or a few stale scores would decide many intervals.
_STEP, _LEAST_STEP, _MOST_STEP = 0.3, 0.01, 0.06
_GAIN, _MOST_GAIN = 0.4, 0.01


class Tracker(NamedTuple):
    """The arrays have an entry for each cell.

    Attributes:
        thresholds: After each of the latest updates, the newest first.
        excess_misses: How many more scores were above their threshold than the level allows.
        lags: The sum of each score's lag, the number of scores that one threshold had to serve.
    """

    level: float
    thresholds: tuple[np.ndarray, ...]
    log_quantiles: np.ndarray
    excess_misses: np.ndarray
    counts: np.ndarray
    lags: np.ndarray
    updates: int = 0

    @classmethod
    def at(cls, thresholds: np.ndarray, level: float, most_delay: int = 0) -> Self:
        zeros, latest = np.zeros_like(thresholds), (thresholds,) * (most_delay + 1)
        return cls(level, latest, np.log(thresholds + _SHIFT), zeros, zeros, zeros)

    def after(self, scores: np.ndarray, cells: np.ndarray, delay: int = 0) -> Self:
        """The arrays are `[examples, outputs]`, and no row has a cell twice."""
        allowed, size = 1 - self.level, len(self.counts)
        counts = np.bincount(cells.ravel(), minlength=size)
        lag = np.maximum(counts * (delay + 1), 1)
        steps = np.clip(_STEP / np.sqrt(lag), _LEAST_STEP, _MOST_STEP)
        quantiles = self.log_quantiles.copy()
        for score, cell in zip(np.log(scores + _SHIFT), cells, strict=True):
            moved = quantiles[cell] + steps[cell] * ((score > quantiles[cell]) - allowed)
            quantiles[cell] = np.maximum(moved, _FLOOR)

        misses = np.bincount(cells[scores > self.thresholds[delay][cells]], minlength=size)
        excess = self.excess_misses + misses - allowed * counts
        counts, lags = self.counts + counts, self.lags + counts * lag
        # One gain for the whole sum, so that a miss counts the same in a batch of any size.
        gains = np.minimum(_GAIN * (counts + 1) / (lags + 1), _MOST_GAIN)
        excess = np.maximum(excess, (_FLOOR - quantiles) / gains)
        found = np.maximum(np.exp(quantiles + gains * excess) - _SHIFT, 0)
        latest = found, *self.thresholds[:-1]
        return type(self)(self.level, latest, quantiles, excess, counts, lags, self.updates + 1)
