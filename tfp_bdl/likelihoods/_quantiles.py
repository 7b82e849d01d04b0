"""Inverting a mixture's CDF, in operations that can be exported and differentiated."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfp_bdl._backend import ops
from tfp_bdl._base.types import Tensor
from tfp_bdl.likelihoods._laws import Law

_MOST_STEPS = 200
# The next step of Newton's method squares these errors.
_CLOSE = {"float32": 2e-3, "float64": 1e-5}
# Between draws that lie far apart, the CDF can be flat at the very level sought: with 20 draws, at
# 0.05. So a level counts as reached this much sooner, and rounding does not pick the answer.
_LEEWAY = 1e-9
_LEAST_DENSITY = 1e-30
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}


class Levels(NamedTuple):
    """Probabilities, `[levels, 1]`, as `whole + rest`; and their quantiles of N(0, 1)."""

    whole: Tensor
    rest: Tensor
    normal: Tensor

    @classmethod
    def of(cls, probabilities: Sequence[float], dtype: str) -> Self:
        column = np.reshape(probabilities, (-1, 1))
        parts = column > 0.5, column - (column > 0.5), special.ndtri(column)
        return cls(*(ops.convert(part.astype(dtype)) for part in parts))


class _Miss(NamedTuple):
    """`excess` is the mixture's CDF less the level; `tails` is what to measure that against."""

    excess: Tensor
    tails: Tensor
    density: Tensor


_Measure = Callable[[Tensor], _Miss]


def solve(law: Law, weights: Tensor, levels: Levels, centre: Tensor, width: Tensor) -> Tensor:
    """The least values where the CDF reaches the levels, `[levels, targets]`.

    `law` is `[draws, targets]`, and `centre` and `width` are the mixture's mean and deviation.
    """
    mass = ops.abs(levels.rest)

    def miss(value: Tensor) -> _Miss:
        def average(per_draw: Tensor) -> Tensor:
            return ops.sum(weights * per_draw, -2)

        cdf = law.cdf(ops.expand_dims(value, 1))
        steps = average(cdf.whole - ops.expand_dims(levels.whole, 1)) - levels.rest
        steps *= ops.cast(ops.abs(steps) > _ROUNDING[mass.dtype.name] * mass, mass.dtype)
        density = None if cdf.density is None else average(cdf.density) + _LEAST_DENSITY
        return _Miss(
            steps + average(cdf.rest) + _LEEWAY * mass, average(ops.abs(cdf.rest)), density
        )

    centre, width = ops.stop_gradient(centre), ops.stop_gradient(width)
    if law.has_moments:
        reach = width / ops.sqrt(mass)  # By Chebyshev's inequality.
    else:
        centre = ops.where(ops.isfinite(centre), centre, 0.0)
        width = ops.where(ops.isfinite(width) & (width > 0), width, 1.0)
        reach = _widened(miss, centre, width + 0 * mass)
    low, high = centre - reach, centre + reach
    if law.is_discrete or law.has_atoms:
        whole = _bisected(miss, ops.floor(low) - 1, ops.floor(high) + 1)
        if law.is_discrete:
            return whole
        # Most atoms are whole numbers, which Newton's method would only creep up on.
        is_found = miss(law.just_below(whole)).excess < 0
        low = ops.where(is_found, whole, ops.maximum(low, whole - 1))
        high = ops.where(is_found, whole, ops.minimum(high, whole))
    guess = ops.clip(centre + levels.normal * width, low, high)
    root = ops.stop_gradient(_newton(miss, guess, low, high))
    excess, tails, density = miss(root)
    is_smooth = (low < high) & (density > 2 * _LEAST_DENSITY) & ~ops.isnan(excess)
    if law.has_atoms:
        # Any other atom is known only to rounding. An interval must not stop short of it.
        is_smooth &= ops.abs(excess) <= _CLOSE[root.dtype.name] * tails
        outward = (2 * levels.whole - 1) * 2 * (root - law.just_below(root))
        root += ops.where(is_smooth | (low == high), 0.0, outward)
    # This adds nothing to the value, and the gradient of the implicit function theorem.
    slope = ops.stop_gradient(ops.where(is_smooth, density, 1.0))
    return root - ops.where(is_smooth, excess - ops.stop_gradient(excess), 0.0) / slope


def is_covered(at_most: np.ndarray, below: np.ndarray, level: float) -> np.ndarray:
    """Whether y lies between the ends that `solve` finds, from P(Y <= y) and P(Y < y)."""
    mass = (1 - level) / 2
    return (at_most >= mass * (1 - _LEEWAY)) & (below < 1 - mass * (1 + _LEEWAY))


def _widened(miss: _Measure, centre: Tensor, reach: Tensor) -> Tensor:
    """`reach`, doubled until the quantile lies within it."""

    def is_short(reach: Tensor) -> Tensor:
        return (miss(centre - reach).excess >= 0) | (miss(centre + reach).excess < 0)

    def step(reach: Tensor, short: Tensor) -> tuple[Tensor, Tensor]:
        reach = ops.where(short, 2 * reach, reach)
        return reach, is_short(reach)

    return _while_any(step, reach, is_short(reach))[0]


def _bisected(miss: _Measure, low: Tensor, high: Tensor) -> Tensor:
    def middle_of(low: Tensor, high: Tensor) -> Tensor:
        return ops.floor(0.5 * (low + high))

    def step(low: Tensor, high: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        middle = middle_of(low, high)
        is_below = miss(middle).excess < 0
        low, high = ops.where(is_below, middle, low), ops.where(is_below, high, middle)
        return low, high, _is_between(low, middle_of(low, high), high)

    return ops.stop_gradient(_while_any(step, low, high, low < high)[1])


def _newton(miss: _Measure, guess: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """It bisects where a step would leave the bracket, or is not half of the one before."""

    def step(
        value: Tensor, low: Tensor, high: Tensor, last: Tensor, _: Tensor
    ) -> tuple[Tensor, ...]:
        excess, tails, density = miss(value)
        is_below = excess < 0
        low, high = ops.where(is_below, value, low), ops.where(is_below, high, value)
        change, middle = excess / density, 0.5 * (low + high)
        proposal, size = value - change, ops.abs(change)
        is_close = ops.abs(excess) <= _CLOSE[value.dtype.name] * tails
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
