"""The search for a mixture's quantiles, which can be exported and differentiated."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl.likelihoods._distributions import Distribution

_MOST_STEPS = 200
# The next step of Newton's method squares these errors.
_NEWTON_TOLERANCE = {"float32": 2e-3, "float64": 1e-5}
# Between draws that lie far apart, the CDF can be flat at the very level sought: with 20 draws, at
# 0.05. So a level counts as reached this much sooner, and rounding does not pick the answer.
_LEEWAY = 1e-9
_LEAST_DENSITY = 1e-30
_FAINTEST = 1e-5  # Below this share of the mass that is sought, a tail's mass is lost in rounding.
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}


def interval_covers(at_most: np.ndarray, below: np.ndarray, level: float) -> np.ndarray:
    """Whether y lies in the mixture's central interval, given P(Y <= y) and P(Y < y)."""
    mass = (1 - level) / 2
    return (at_most >= mass * (1 - _LEEWAY)) & (below < 1 - mass * (1 + _LEEWAY))


class Levels(NamedTuple):
    """Probabilities, `[levels, 1 or targets]`, as `whole + rest`; and N(0, 1)'s quantiles."""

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


def invert_cdf(
    distribution: Distribution, weights: Tensor, levels: Levels, centre: Tensor, width: Tensor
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
    precision = distribution.precision(guess.dtype.name)
    root = ops.stop_gradient(_newton(residual, levels, precision, guess, low, high))
    if isinstance(root, np.ndarray) and not distribution.has_atoms:  # NumPy takes no gradient.
        return root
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


def _newton(
    residual: _ResidualAt, levels: Levels, precision: str, guess: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """Newton's method, which bisects where a step would leave the bracket or fails to halve.

    It runs on the logarithm of the tail's mass, which is much straighter than the CDF.
    """
    dtype = guess.dtype.name

    def step(
        value: Tensor, low: Tensor, high: Tensor, last: Tensor, is_open: Tensor
    ) -> tuple[Tensor, ...]:
        excess, tails, density = residual(value)
        is_below = excess < 0
        low, high = ops.where(is_below, value, low), ops.where(is_below, high, value)
        ratio = ops.maximum(1 + excess / levels.rest, _FAINTEST)  # The mass, over its goal.
        is_near = ops.abs(ratio - 1) < _NEWTON_TOLERANCE["float32"]
        change = ops.where(is_near, excess, levels.rest * ratio * ops.log(ratio)) / density
        proposal, size, middle = value - change, ops.abs(change), 0.5 * (low + high)
        tolerance = _NEWTON_TOLERANCE[dtype] * tails
        if precision != dtype:  # No step can improve on the rounding of the CDF and of its point.
            noise = float(np.finfo(precision).eps) * (levels.whole + density * ops.abs(value))
            tolerance = ops.clip(noise, tolerance, _NEWTON_TOLERANCE[precision] * tails)
        is_close = ops.abs(excess) <= tolerance
        is_taken = (low < proposal) & (proposal < high) & (size < 0.5 * last) & (ratio > _FAINTEST)
        is_found = is_close & (low <= proposal) & (proposal <= high)
        is_taken |= is_found
        has_room = _is_between(low, middle, high)
        moved = ops.where(is_taken, proposal, ops.where(has_room, middle, high))
        size = ops.where(is_taken, size, high - low)
        return ops.where(is_open, moved, value), low, high, size, is_open & has_room & ~is_found

    return _while_any(step, guess, low, high, high - low, low < high)[0]


def _is_between(low: Tensor, value: Tensor, high: Tensor) -> Tensor:
    return (low < value) & (value < high)


def _while_any(step: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> Sequence[Tensor]:
    """The last part of the state says which elements need another step."""

    def keeping_shapes(*old: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(step(*old), old, strict=True)
        return tuple(ops.ensure_shape(new, each.shape) for new, each in pairs)

    return ops.while_loop(lambda *s: ops.any(s[-1]), keeping_shapes, state, _MOST_STEPS)
