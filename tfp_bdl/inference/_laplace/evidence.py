"""The Laplace approximation of the marginal likelihood, and the settings that maximise it."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize

_LOG_RANGE = 40.0  # Of a precision, about the one that the weights' or the errors' size suggests.


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Its two arguments multiply the precisions of the prior and of the noise.

    Attributes:
        eigenvalues: Of the curvature, in units of the prior's scales.
        distance: The weights' squared distance from the prior's centre, in those units.
        log_likelihood: At the weights. Where the noise is chosen, it is that of normals.
        num_targets: How many numbers that is of.
        squared_error: Their sum of squared errors, in units of those normals' scales.
    """

    eigenvalues: np.ndarray
    distance: float
    log_likelihood: float
    num_targets: float
    squared_error: float

    def log(self, prior: float, noise: float) -> float:
        fit = self.log_likelihood
        if noise != 1:
            fit += (self.num_targets * math.log(noise) - (noise - 1) * self.squared_error) / 2
        occam = np.log1p(noise / prior * self.eigenvalues).sum()
        return float(fit - (prior * self.distance + occam) / 2)

    def maximum(self, *, frees_prior: bool, frees_noise: bool) -> tuple[float, float]:
        """It is concave in their logarithms, so each level has one root of its slope."""

        def best_prior(noise: float) -> float:
            if not frees_prior:
                return 1.0
            return _root(
                lambda prior: self._determined(prior, noise) - prior * self.distance, self.distance
            )

        def slope_in_noise(noise: float) -> float:
            left_over = self.num_targets - self._determined(best_prior(noise), noise)
            return left_over - noise * self.squared_error

        noise = _root(slope_in_noise, self.squared_error) if frees_noise else 1.0
        return best_prior(noise), noise

    def _determined(self, prior: float, noise: float) -> float:
        """MacKay's number of well-determined parameters."""
        return float(np.sum(self.eigenvalues / (self.eigenvalues + prior / noise)))


def _root(falling: Callable[[float], float], squares: float) -> float:
    """The precision at which a slope is zero. `squares` is the sum that it multiplies."""

    def of_log(value: float) -> float:
        return falling(math.exp(value) / squares)

    if squares <= 0 or of_log(_LOG_RANGE) >= 0 or of_log(-_LOG_RANGE) <= 0:
        raise ValueError(
            "The marginal likelihood has no maximum, since the chosen weights are all zero or have "
            "no effect on the outputs. Train the model, choose other `layers`, or give a `prior`."
        )
    return math.exp(optimize.brentq(of_log, -_LOG_RANGE, _LOG_RANGE, xtol=1e-9)) / squares
