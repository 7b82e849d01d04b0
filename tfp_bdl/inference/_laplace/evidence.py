"""The Laplace approximation of the marginal likelihood, and the settings that maximise it."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from scipy import optimize

from tfp_bdl._base.warning import warn

_LOG_RANGE = 40.0  # Of a precision.


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Its two arguments multiply the precisions of the prior and of the noise.

    Attributes:
        eigenvalues: Of the curvature, in units of the prior's scales.
        distance: The weights' squared distance from the prior's centre, in those units.
        log_likelihood: At the weights. Where the noise is chosen, it is a unit normal's.
        num_targets: How many numbers that is of.
    """

    eigenvalues: np.ndarray
    distance: float
    log_likelihood: float
    num_targets: float

    def log(self, prior: float, noise: float) -> float:
        fit = self.log_likelihood
        if noise != 1:
            fit += (self.num_targets * math.log(noise) - (noise - 1) * self._squared_error) / 2
        occam = np.log1p(noise / prior * self.eigenvalues).sum()
        return float(fit - (prior * self.distance + occam) / 2)

    def maximum(self, *, frees_prior: bool, frees_noise: bool) -> tuple[float, float]:
        """It is concave in their logarithms, so each level has one root of its slope."""

        def best_prior(noise: float) -> float:
            if not frees_prior:
                return 1.0
            return _root(lambda prior: self._determined(prior, noise) - prior * self.distance)

        def slope_in_noise(noise: float) -> float:
            left_over = self.num_targets - self._determined(best_prior(noise), noise)
            return left_over - noise * self._squared_error

        noise = _root(slope_in_noise) if frees_noise else 1.0
        prior = best_prior(noise)
        if max(abs(math.log(prior)), abs(math.log(noise))) > _LOG_RANGE - 1:
            warn(
                "The marginal likelihood has no maximum: the chosen weights are zero or have no "
                "effect, or the fit is exact. Give a `prior` and a `likelihood`."
            )
        return prior, noise

    @property
    def _squared_error(self) -> float:
        return max(-2 * self.log_likelihood - self.num_targets * math.log(2 * math.pi), 0)

    def _determined(self, prior: float, noise: float) -> float:
        """MacKay's number of well-determined parameters."""
        return float(np.sum(self.eigenvalues / (self.eigenvalues + prior / noise)))


def _root(falling: Callable[[float], float]) -> float:
    def of_log(value: float) -> float:
        return falling(math.exp(value))

    if of_log(_LOG_RANGE) >= 0 or of_log(-_LOG_RANGE) <= 0:
        return math.exp(math.copysign(_LOG_RANGE, of_log(_LOG_RANGE)))
    return math.exp(optimize.brentq(of_log, -_LOG_RANGE, _LOG_RANGE, xtol=1e-9))
