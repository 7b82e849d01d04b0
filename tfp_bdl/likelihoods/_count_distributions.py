"""The formulas of the distributions of counts, and of targets with extra zeros."""

import abc
import dataclasses
import importlib
import math
from types import ModuleType
from typing import Any, Self

from tfp_bdl._backend import ops, tfd
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import Shape, Tensor
from tfp_bdl.likelihoods import _special
from tfp_bdl.likelihoods._distributions import Cdf, Distribution, ElementwiseDistribution

LOG_OF_ZERO = -800.0  # Its exponential is 0, in float64 too.
# From this mean up, JAX's Poisson sampler loses its precision, and an expansion errs by under 1e-5.
_LARGE_MEAN = 1e4


class _CountDistribution(ElementwiseDistribution):
    """`parameter` is the logarithm of the mean."""

    is_discrete = True

    def mean(self) -> Tensor:
        return ops.exp(self.parameter)

    def cdf(self, value: Tensor) -> Cdf:
        is_lower, log_tail = self._log_tail(ops.maximum(value, 0.0))
        is_count = ops.cast(value >= 0, log_tail.dtype)
        whole = is_count * (1 - ops.cast(is_lower, log_tail.dtype))
        return Cdf(whole, (is_count - 2 * whole) * ops.exp(log_tail))

    def log_survival(self, value: Tensor) -> Tensor:
        is_lower, log_tail = self._log_tail(ops.maximum(ops.floor(value), 0.0))
        complement = _special.log_complement(ops.minimum(log_tail, -1e-7))
        return ops.where(value < 0, 0.0, ops.where(is_lower, complement, log_tail))

    @abc.abstractmethod
    def _log_tail(self, count: Tensor) -> tuple[Tensor, Tensor]:
        """Whether the tail is P(Y <= count) and not P(Y > count), and its logarithm."""

    @property
    def _log_mean(self) -> Tensor:
        return ops.maximum(self.parameter, -1000.0)


class PoissonDistribution(_CountDistribution):
    def to_tfp(self) -> TfpDistribution:
        kind = _adapter_module().PrecisePoisson
        return kind(log_rate=self.parameter, force_probs_to_zero_outside_support=True)

    def log_prob(self, y: Tensor) -> Tensor:
        return _special.poisson_log_prob(y, self.parameter)

    def draw(self, generator: Any) -> Tensor:
        mean = self.mean()
        small = ops.cast(generator.poisson(ops.minimum(mean, _LARGE_MEAN)), mean.dtype)
        z = generator.normal(mean.shape)  # The Cornish-Fisher expansion, with the skewness.
        large = ops.floor(mean + (ops.sqrt(mean) * z + (ops.square(z) - 1) / 6 + 0.5))
        return ops.where(mean < _LARGE_MEAN, small, large)

    def variance(self) -> Tensor:
        return self.mean()

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.parameter, self.mean())]

    def _log_tail(self, count: Tensor) -> tuple[Tensor, Tensor]:
        # At most k events happen by a time if the next one, which is Gamma(k + 1), comes later.
        return _special.gamma_log_tail(count + 1, self._log_mean)


@dataclasses.dataclass(frozen=True)
class NegativeBinomialDistribution(_CountDistribution):
    log_dispersion: Tensor

    def to_tfp(self) -> TfpDistribution:
        logits = self.parameter + self.log_dispersion
        return _adapter_module().PreciseNegativeBinomial(
            ops.exp(-self.log_dispersion), logits=logits
        )

    def log_prob(self, y: Tensor) -> Tensor:
        return _special.negative_binomial_log_prob(y, self._log_mean, self.log_dispersion)

    def draw(self, generator: Any) -> Tensor:
        log_gamma = generator.loggamma(ops.exp(-self.log_dispersion), self.parameter.shape)
        return PoissonDistribution(self.parameter + self.log_dispersion + log_gamma).draw(generator)

    def variance(self) -> Tensor:
        return self.mean() + ops.exp(2 * self.parameter + self.log_dispersion)

    def tempered(self, temperature: float) -> Self:
        return dataclasses.replace(self, log_dispersion=self.log_dispersion + math.log(temperature))

    def fisher_information(self) -> list[tuple[Tensor, Tensor]]:
        if self.log_dispersion.ndim:  # The information about a dispersion has no closed form.
            return []
        return [(self.parameter, 1 / (ops.exp(-self.parameter) + ops.exp(self.log_dispersion)))]

    def _log_tail(self, count: Tensor) -> tuple[Tensor, Tensor]:
        return _special.negative_binomial_log_tail(count, self._log_mean, self.log_dispersion)


class ZeroInflatedDistribution(Distribution):
    """`zero` with a probability of sigmoid(`logit`), and otherwise a draw of `rest`.

    `logit` has the targets' shape.
    """

    has_atoms = True

    def __init__(self, rest: Distribution, logit: Tensor, zero: float = 0.0) -> None:
        self._rest, self._logit, self._zero = rest, logit, zero
        self.is_discrete, self.has_moments = rest.is_discrete, rest.has_moments
        self.has_exact_cdf = rest.has_exact_cdf

    def to_tfp(self) -> TfpDistribution:
        # TFP's `Inflated` would double the logit.
        zeros = ops.zeros_like(self._logit)
        which = tfd.Categorical(logits=ops.stack([self._logit, zeros], -1))
        kind = (
            tfd.Mixture if self._rest.has_probability_mass() else _adapter_module().ZerosAndDensity
        )
        return kind(which, [tfd.Deterministic(zeros), self._rest.to_tfp()])

    def log_prob(self, y: Tensor) -> Tensor:
        log_extra, log_rest = -ops.softplus(-self._logit), -ops.softplus(self._logit)
        if self._rest.has_probability_mass():
            of_rest = log_rest + self._rest.log_prob(y)
            return ops.where(y == 0, log_extra + ops.softplus(of_rest - log_extra), of_rest)
        of_rest = log_rest + self._rest.log_prob(ops.where(y == 0, 0.5, y))
        return ops.where(y == 0, log_extra, of_rest)

    def draw(self, generator: Any) -> Tensor:
        return ops.where(
            generator.bernoulli(self._zero_probability), self._zero, self._rest.draw(generator)
        )

    def mean(self) -> Tensor:
        return self._zero_probability * self._zero + self._rest_probability * self._rest.mean()

    def variance(self) -> Tensor:
        between = self._zero_probability * ops.square(self._rest.mean() - self._zero)
        return self._rest_probability * (self._rest.variance() + between)

    def cdf(self, value: Tensor) -> Cdf:
        whole, rest, density = self._rest.cdf(value)
        step = ops.cast(value >= self._zero, whole.dtype) - whole
        density = None if density is None else self._rest_probability * density
        return Cdf(whole, self._rest_probability * rest + self._zero_probability * step, density)

    def log_survival(self, value: Tensor) -> Tensor:
        of_rest = self._rest.log_survival(value) - ops.softplus(self._logit)
        log_extra = -ops.softplus(-self._logit)
        return ops.where(value < 0, log_extra + ops.softplus(of_rest - log_extra), of_rest)

    def target_shape(self) -> tuple[Shape, Tensor]:
        return self._rest.target_shape()

    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        logit = ops.cast(ops.reshape(self._logit, shape) if shape else self._logit, dtype)
        return type(self)(self._rest.marginals(dtype, shape), logit, self._zero)

    def without_unread_gradients(self, is_read: Tensor) -> Self:
        return type(self)(self._rest.without_unread_gradients(is_read), self._logit, self._zero)

    def has_probability_mass(self) -> bool:
        if not self._rest.has_probability_mass():
            raise TypeError("A likelihood that has extra zeros already cannot be given more.")
        return True

    def has_integer_values(self) -> bool:
        return self._rest.has_integer_values()

    def precision(self, dtype: str) -> str:
        return self._rest.precision(dtype)

    def just_below(self, value: Tensor) -> Tensor:
        return self._rest.just_below(value)

    def of_logarithms(self) -> Distribution | None:
        rest = self._rest.of_logarithms()
        return None if rest is None else ZeroInflatedDistribution(rest, self._logit, LOG_OF_ZERO)

    def tempered(self, temperature: float) -> Self | None:
        rest = self._rest.tempered(temperature)
        return None if rest is None else type(self)(rest, self._logit)

    @property
    def _zero_probability(self) -> Tensor:
        return ops.sigmoid(self._logit)

    @property
    def _rest_probability(self) -> Tensor:
        return ops.sigmoid(-self._logit)


def _adapter_module() -> ModuleType:
    """The adapter imports TFP, which is optional, so it is imported on demand."""
    return importlib.import_module("tfp_bdl.likelihoods._tfp_adapter")
