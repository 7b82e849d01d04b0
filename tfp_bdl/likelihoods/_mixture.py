"""The summaries of a mixture with a component per draw, for `Prediction` and `as_model`.

Everything here, the search for quantiles included, can be exported and differentiated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._likelihood import Likelihood, distribution_at
from tfp_bdl.likelihoods._special import tiny

_MOST_STEPS = 200
# The next step of Newton's method squares these errors.
_NEWTON_TOLERANCE = {"float32": 2e-3, "float64": 1e-5}
# Between draws that lie far apart, the CDF can be flat at the very level sought: with 20 draws, at
# 0.05. So a level counts as reached this much sooner, and rounding does not pick the answer.
_LEEWAY = 1e-9
_LEAST_DENSITY = 1e-30
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}


class Mixture:
    """Each summary has a row per example. `Prediction`'s methods of the same names define them.

    Args:
        distribution: Its first axis joins the draws and the examples, so that a likelihood sees
            outputs of the rank that it trained with.
        weights: The draws' shares, in the dtype to compute in.
    """

    def __init__(self, distribution: Distribution, weights: Tensor) -> None:
        self._distribution, self._weights = distribution, ops.expand_dims(weights, -1)
        self._dtype, self._num_draws = weights.dtype.name, ops.shape(weights)[0]
        self.is_regression = distribution.task == "regression"

    @classmethod
    def of(cls, likelihood: Likelihood, outputs: TensorLike, weights: Tensor) -> Self:
        """`outputs` holds the examples of the first draw, then those of the second, and so on."""
        if outputs.ndim == 1:  # A likelihood that needs a last axis must not use the examples'.
            distribution_at(likelihood, ops.reshape(outputs[0], [1]))
        return cls(distribution_at(likelihood, outputs), weights)

    def mean(self) -> Tensor:
        return self._by_example(self._mean)

    def draw_means(self) -> Tensor:
        """`[examples, draws, ...]`."""
        means = ops.reshape(self._means, (self._num_draws, -1, *self._shape))
        return ops.swapaxes(means, 0, 1)

    def stddev(self) -> Tensor:
        return self._by_example(self._stddev)

    def epistemic(self) -> Tensor:
        if self.is_regression:
            return self._by_example(self._variance_of_means)
        return ops.maximum(self._per_label(self._entropy(self._mean) - self._expected_noise), 0.0)

    def aleatoric(self) -> Tensor:
        return (self._by_example if self.is_regression else self._per_label)(self._expected_noise)

    def tail_probabilities(self, y: Tensor) -> Tensor:
        """P(Y <= y) and P(Y < y), `[examples, 2, ...]`."""
        y = ops.reshape(ops.cast(y, self._dtype), (1, 1, -1))
        has_jumps = self._distribution.is_discrete or self._distribution.has_atoms
        points = ops.concatenate([y, self._columns.just_below(y)]) if has_jumps else y
        cdf = self._columns.cdf(points)
        tails = self._average(cdf.whole + cdf.rest)
        tails = tails if has_jumps else ops.tile(tails, (2, 1))
        return self._each_by_example(self._checked_by_sampling(tails, y[0], tails[:1], tails[1:]))

    def quantiles(self, probabilities: Sequence[float]) -> Tensor:
        """The quantiles of a regression, `[examples, probabilities, ...]`."""
        distribution, transform = self._distribution.as_transformed()
        if transform is not None:
            return transform(Mixture(distribution, self._weights[:, 0]).quantiles(probabilities))
        try:
            centre, width = self._mean, self._stddev
        except NotImplementedError:
            centre = width = ops.zeros(
                [ops.prod(self._distribution.target_shape()[1]) // self._num_draws]
            )
        centre, width = ops.cast(centre, self._dtype), ops.cast(width, self._dtype)
        levels = _Levels.of(probabilities, self._dtype)
        found = _invert_cdf(self._columns, self._weights, levels, centre, width)
        level = levels.whole + levels.rest
        return self._each_by_example(self._checked_by_sampling(found, found, level, level))

    # From here on every target has a column: tensors are `[draws, targets]` or `[targets]`.

    @functools.cached_property
    def _columns(self) -> Distribution:
        return self._distribution.marginals(self._dtype, (self._num_draws, -1))

    @functools.cached_property
    def _probabilities(self) -> Tensor:
        return self._distribution.marginals(self._dtype).mean()

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one example's mean."""
        if not self.is_regression:
            return tuple(ops.shape(self._probabilities))[1:]
        known, shape = self._distribution.target_shape()
        return tuple(size or shape[axis] for axis, size in enumerate(known))[1:]

    @functools.cached_property
    def _means(self) -> Tensor:
        if self.is_regression:
            return self._columns.mean()
        return ops.reshape(self._probabilities, (self._num_draws, -1))

    @functools.cached_property
    def _mean(self) -> Tensor:
        return self._average(self._means)

    @functools.cached_property
    def _variance_of_means(self) -> Tensor:
        return self._average(ops.square(self._means - self._mean))

    @functools.cached_property
    def _expected_noise(self) -> Tensor:
        is_real = self.is_regression
        return self._average(self._columns.variance() if is_real else self._entropy(self._means))

    @functools.cached_property
    def _stddev(self) -> Tensor:
        variance = self._variance_of_means + (self._expected_noise if self.is_regression else 0)
        return ops.sqrt(variance + tiny(variance))  # At zero the gradient would be NaN.

    def _checked_by_sampling(
        self, result: Tensor, values: Tensor, at_most: Tensor, below: Tensor
    ) -> Tensor:
        """Raises if samples deny that P(Y <= value) >= `at_most` or P(Y < value) <= `below`.

        A traced function cannot raise, so there the result is NaN for those targets.
        """
        if self._distribution.has_exact_cdf:
            return result
        from tfp_bdl.likelihoods._tfp_cdf import is_contradicted  # It imports TFP.

        distribution = self._distribution.to_tfp()
        is_wrong = is_contradicted(distribution, self._weights, values, at_most, below)
        if ops.has_value(is_wrong) and ops.any(is_wrong):
            raise NotImplementedError(
                f"The CDF of the likelihood's distribution, {type(distribution).__name__}, "
                "disagrees with its samples for these outputs, so its intervals would be wrong. "
                "Take the quantiles of `Prediction.sample`, or have `distribution` return a "
                "subclass that defines `_cdf`."
            )
        return ops.where(is_wrong, float("nan"), result)

    def _average(self, per_draw: Tensor) -> Tensor:
        return ops.sum(self._weights * per_draw, -2)

    def _entropy(self, probabilities: Tensor) -> Tensor:
        """Each class's term of the entropy, or the whole entropy of a binary label."""
        sides = [probabilities]
        if self._distribution.task == "binary":
            sides.append(1 - probabilities)
        return -sum(each * ops.log(ops.maximum(each, tiny(each))) for each in sides)

    def _per_label(self, terms: Tensor) -> Tensor:
        terms = self._by_example(terms)
        return terms if self._distribution.task == "binary" else ops.sum(terms, -1)

    def _by_example(self, columns: Tensor) -> Tensor:
        return ops.reshape(columns, (-1, *self._shape))

    def _each_by_example(self, rows: Tensor) -> Tensor:
        return ops.swapaxes(ops.reshape(rows, (ops.shape(rows)[0], -1, *self._shape)), 0, 1)


def interval_covers(at_most: np.ndarray, below: np.ndarray, level: float) -> np.ndarray:
    """Whether y lies in the mixture's central interval, given P(Y <= y) and P(Y < y)."""
    mass = (1 - level) / 2
    return (at_most >= mass * (1 - _LEEWAY)) & (below < 1 - mass * (1 + _LEEWAY))


class _Levels(NamedTuple):
    """Probabilities, `[levels, 1]`, as `whole + rest`; and their quantiles of N(0, 1)."""

    whole: Tensor
    rest: Tensor
    normal: Tensor

    @classmethod
    def of(cls, probabilities: Sequence[float], dtype: str) -> Self:
        column = np.reshape(probabilities, (-1, 1))
        parts = column > 0.5, column - (column > 0.5), special.ndtri(column)
        return cls(*(ops.convert(part.astype(dtype)) for part in parts))


class _Residual(NamedTuple):
    """`excess` is the mixture's CDF less the level. Its tolerance is relative to `tails`."""

    excess: Tensor
    tails: Tensor
    density: Tensor


_ResidualAt = Callable[[Tensor], _Residual]


def _invert_cdf(
    distribution: Distribution, weights: Tensor, levels: _Levels, centre: Tensor, width: Tensor
) -> Tensor:
    """The least values where the CDF reaches the levels, `[levels, targets]`.

    `distribution` is `[draws, targets]`. The mixture has mean `centre` and deviation `width`.
    """
    mass = ops.abs(levels.rest)

    def residual(value: Tensor) -> _Residual:
        def average(per_draw: Tensor) -> Tensor:
            return ops.sum(weights * per_draw, -2)

        cdf = distribution.cdf(ops.expand_dims(value, 1))
        steps = average(cdf.whole - ops.expand_dims(levels.whole, 1)) - levels.rest
        steps *= ops.cast(ops.abs(steps) > _ROUNDING[mass.dtype.name] * mass, mass.dtype)
        density = None if cdf.density is None else average(cdf.density) + _LEAST_DENSITY
        excess = steps + average(cdf.rest) + _LEEWAY * mass
        return _Residual(excess, average(ops.abs(cdf.rest)), density)

    centre, width = ops.stop_gradient(centre), ops.stop_gradient(width)
    if distribution.has_moments:
        reach = width / ops.sqrt(mass)  # By Chebyshev's inequality.
    else:
        centre = ops.where(ops.isfinite(centre), centre, 0.0)
        width = ops.where(ops.isfinite(width) & (width > 0), width, 1.0)
        reach = _widened(residual, centre, width + 0 * mass)
    low, high = centre - reach, centre + reach
    if distribution.is_discrete or distribution.has_atoms:
        whole = _bisected(residual, ops.floor(low) - 1, ops.floor(high) + 1)
        if distribution.is_discrete:
            return whole
        # Most atoms are integers, which Newton's method would approach but never reach.
        is_found = residual(distribution.just_below(whole)).excess < 0
        low = ops.where(is_found, whole, ops.maximum(low, whole - 1))
        high = ops.where(is_found, whole, ops.minimum(high, whole))
    guess = ops.clip(centre + levels.normal * width, low, high)
    root = ops.stop_gradient(_newton(residual, guess, low, high))
    excess, tails, density = residual(root)
    is_smooth = (low < high) & (density > 2 * _LEAST_DENSITY) & ~ops.isnan(excess)
    if distribution.has_atoms:
        # Any other atom is known only to rounding. An interval must not stop short of it.
        is_smooth &= ops.abs(excess) <= _NEWTON_TOLERANCE[root.dtype.name] * tails
        outward = (2 * levels.whole - 1) * 2 * (root - distribution.just_below(root))
        root += ops.where(is_smooth | (low == high), 0.0, outward)
    # This adds nothing to the value, and the gradient of the implicit function theorem.
    slope = ops.stop_gradient(ops.where(is_smooth, density, 1.0))
    return root - ops.where(is_smooth, excess - ops.stop_gradient(excess), 0.0) / slope


def _widened(residual: _ResidualAt, centre: Tensor, reach: Tensor) -> Tensor:
    """`reach`, doubled until the quantile lies within it."""

    def is_short(reach: Tensor) -> Tensor:
        return (residual(centre - reach).excess >= 0) | (residual(centre + reach).excess < 0)

    def step(reach: Tensor, short: Tensor) -> tuple[Tensor, Tensor]:
        reach = ops.where(short, 2 * reach, reach)
        return reach, is_short(reach)

    return _while_any(step, reach, is_short(reach))[0]


def _bisected(residual: _ResidualAt, low: Tensor, high: Tensor) -> Tensor:
    def middle_of(low: Tensor, high: Tensor) -> Tensor:
        return ops.floor(0.5 * (low + high))

    def step(low: Tensor, high: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        middle = middle_of(low, high)
        is_below = residual(middle).excess < 0
        low, high = ops.where(is_below, middle, low), ops.where(is_below, high, middle)
        return low, high, _is_between(low, middle_of(low, high), high)

    return ops.stop_gradient(_while_any(step, low, high, low < high)[1])


def _newton(residual: _ResidualAt, guess: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Newton's method, which bisects where a step would leave the bracket or fails to halve."""

    def step(
        value: Tensor, low: Tensor, high: Tensor, last: Tensor, _: Tensor
    ) -> tuple[Tensor, ...]:
        excess, tails, density = residual(value)
        is_below = excess < 0
        low, high = ops.where(is_below, value, low), ops.where(is_below, high, value)
        change, middle = excess / density, 0.5 * (low + high)
        proposal, size = value - change, ops.abs(change)
        is_close = ops.abs(excess) <= _NEWTON_TOLERANCE[value.dtype.name] * tails
        is_taken = (low <= proposal) & (proposal <= high) & (is_close | (size < 0.5 * last))
        has_room = _is_between(low, middle, high)
        value = ops.where(is_taken, proposal, ops.where(has_room, middle, high))
        size = ops.where(is_taken, size, high - low)
        return value, low, high, size, has_room & ~(is_close & is_taken)

    return _while_any(step, guess, low, high, high - low, low < high)[0]


def _is_between(low: Tensor, value: Tensor, high: Tensor) -> Tensor:
    return (low < value) & (value < high)


def _while_any(step: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> Sequence[Tensor]:
    """The last part of the state says which elements need another step."""

    def keeping_shapes(*old: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(step(*old), old, strict=True)
        return tuple(ops.ensure_shape(new, each.shape) for new, each in pairs)

    return ops.while_loop(lambda *s: ops.any(s[-1]), keeping_shapes, state, _MOST_STEPS)
