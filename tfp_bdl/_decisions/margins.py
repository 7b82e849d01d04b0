"""`Conformal.margin`: conformalized quantile regression (Romano, Patterson & Candes 2019).

Its scores depend on the level, so it needs the held-out prediction itself.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl._decisions.predictor import Head, require_finite
from tfp_bdl._decisions.scores import rank
from tfp_bdl.likelihoods import Prediction


class HeldOut(NamedTuple):
    outputs: np.ndarray
    weights: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, head: Head) -> Self:
        return cls(head.prediction.outputs, head.prediction.weights, head.targets())

    def margin(self, likelihood: Any, level: float) -> np.ndarray:
        """By how many standard deviations the interval must grow at each end."""
        prediction = Prediction(self.outputs, likelihood, weights=self.weights)
        low, high = prediction.interval(level)
        excess = np.maximum(low - self.y, self.y - high) / require_finite(prediction.stddev())
        return np.sort(excess, axis=0)[rank(len(excess), level) - 1]
