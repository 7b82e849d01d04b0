"""The rules of VSGD and Constant VSGD (Chen, Kuzina, Esmaeili & Tomczak 2024), element-wise.

The true gradient is the last mean plus normal drift, and the observed one adds normal noise. Each
precision has a gamma posterior, of which the state holds rate / shape: a variance. So the paper's
b1 / a and b2 / a are `drift` and `noise` here.
"""

import dataclasses
from typing import NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.rule import Rule, Step


class GammaPrior(NamedTuple):
    """A gamma prior on a precision, and how many times larger the noise is than the drift."""

    shape: float
    rate: float
    variance_ratio: float

    @property
    def variance(self) -> float:
        return self.rate / self.shape


class FilterState(NamedTuple):
    mean: Tensor
    drift: Tensor
    noise: Tensor


class ConstantFilterState(NamedTuple):
    mean: Tensor
    noise: Tensor


@dataclasses.dataclass(frozen=True)
class Filter(Rule[FilterState]):
    """VSGD as a rule. It optimises, so it uses neither noise nor a temperature."""

    prior: GammaPrior
    kappa_1: float
    kappa_2: float
    epsilon: float
    max_variance_ratio: float | None

    def init(self, weights: Tensor) -> FilterState:
        zeros, drift = ops.zeros_like(weights), self.prior.variance
        return FilterState(zeros, zeros + drift, zeros + self.prior.variance_ratio * drift)

    def update(
        self, state: FilterState, weights: Tensor, gradient: Tensor, noise: None, step: Step
    ) -> tuple[Tensor, FilterState]:
        count = ops.cast(step.index + 1, gradient.dtype)
        direction, state = filter_step(state, gradient, count, **vars(self))
        return -step.size * direction, state


@dataclasses.dataclass(frozen=True)
class ConstantFilter(Rule[ConstantFilterState]):
    """Constant VSGD as a rule."""

    prior: GammaPrior
    kappa: float
    epsilon: float

    def init(self, weights: Tensor) -> ConstantFilterState:
        zeros = ops.zeros_like(weights)
        return ConstantFilterState(zeros, zeros + self.prior.variance)

    def update(
        self,
        state: ConstantFilterState,
        weights: Tensor,
        gradient: Tensor,
        noise: None,
        step: Step,
    ) -> tuple[Tensor, ConstantFilterState]:
        count = ops.cast(step.index + 1, gradient.dtype)
        direction, state = constant_filter_step(state, gradient, count, **vars(self))
        return -step.size * direction, state


def filter_step(
    state: FilterState,
    gradient: Tensor,
    count: Tensor,
    *,
    prior: GammaPrior,
    kappa_1: float,
    kappa_2: float,
    epsilon: float,
    max_variance_ratio: float | None = None,
) -> tuple[Tensor, FilterState]:
    """VSGD's direction, in [-1, 1], and its next state. `count` is 1 at the first step."""
    # No product of two variances, which would overflow float32. And only these two quotients mix
    # the old slots: XLA computes a quotient once, so it can update each slot without a copy.
    moved = (gradient - state.mean) / (1 + state.noise / state.drift)
    variance = 1 / (1 / state.drift + 1 / state.noise)
    mean = state.mean + moved

    shape = prior.shape + 0.5
    drift = (prior.rate + 0.5 * (variance + ops.square(moved))) * (1 / shape)
    noise_rate = prior.variance_ratio * prior.rate
    noise = (noise_rate + 0.5 * (variance + ops.square(gradient - mean))) * (1 / shape)
    drift = _blend(state.drift, drift, count, kappa_1)
    noise = _blend(state.noise, noise, count, kappa_2)
    if max_variance_ratio is not None:  # Not in the paper.
        drift = ops.maximum(drift, noise * (1 / max_variance_ratio))
    return _direction(mean, variance, epsilon), FilterState(mean, drift, noise)


def constant_filter_step(
    state: ConstantFilterState,
    gradient: Tensor,
    count: Tensor,
    *,
    prior: GammaPrior,
    kappa: float,
    epsilon: float,
) -> tuple[Tensor, ConstantFilterState]:
    """`filter_step` with the noise held at `variance_ratio` times the drift."""
    drift_share = 1 / (prior.variance_ratio + 1)
    mean = state.mean + drift_share * (gradient - state.mean)
    variance = drift_share * state.noise
    # The paper's variance + (mean - gradient)^2 + K (variance + (mean - last mean)^2), collected.
    squares = state.noise + (1 + 1 / prior.variance_ratio) * ops.square(gradient - mean)
    noise = (prior.rate + 0.5 * squares) * (1 / (prior.shape + 1))
    return _direction(mean, variance, epsilon), ConstantFilterState(
        mean, _blend(state.noise, noise, count, kappa)
    )


def _direction(mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return mean / (ops.sqrt(ops.square(mean) + variance) + epsilon)


def _blend(old: Tensor, new: Tensor, count: Tensor, kappa: float) -> Tensor:
    # Late in a run the weight is so small that float32 would round `1 - weight` by several percent.
    return old + count**-kappa * (new - old)
