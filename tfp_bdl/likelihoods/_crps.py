"""The continuous ranked probability score of each target, in NumPy.

The score of a CDF F at a target y is the integral of (F(t) - [t >= y])^2 over t. It also equals
E|X - y| - E|X - X'| / 2, for independent draws X and X' of F (Gneiting and Raftery 2007).
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from tfp_bdl._base import Tensor

_TOLERANCE = 1e-3  # Of the integral's estimated error, relative to the score.
_MOST_ROUNDS = 160
_ROUNDS_PER_GROWTH = 8  # A CDF that needs many rounds has many steps, so more panels are split.
_SIDES = np.array([[-1.0], [1.0]])
_MIDPOINTS, _BEYOND = np.arange(0.5, 4).reshape(4, 1, 1), np.arange(1.0, 5).reshape(4, 1, 1)


def of_normals(
    shares: np.ndarray, means: np.ndarray, scales: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """The closed form for mixtures of normals, `[components, targets]`. It visits every pair."""
    score = np.sum(shares * _mean_distance(means - y, scales), 0)
    score -= np.sum(np.square(shares) * scales, 0) / math.sqrt(math.pi)
    variances = np.square(scales)
    for i in range(1, len(means)):
        distances = _mean_distance(means[:i] - means[i], np.sqrt(variances[:i] + variances[i]))
        score -= shares[i] * np.sum(shares[:i] * distances, 0)
    return score


def _mean_distance(mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """E|X| for a normal X."""
    z = mean / (math.sqrt(2) * np.maximum(scale, 1e-300))
    return mean * special.erf(z) + math.sqrt(2 / math.pi) * scale * np.exp(-np.square(z))


class _Panels(NamedTuple):
    """Stretches of the distance from a target, on one side of it. Each part is `[panels, targets]`.

    A panel has five nodes, `step` apart, and `masses` holds the probability beyond each, on a first
    axis. The last panel on a side has no end, and only its first mass is known.
    """

    side: np.ndarray
    start: np.ndarray
    step: np.ndarray
    is_last: np.ndarray
    masses: np.ndarray
    area: np.ndarray
    error: np.ndarray

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(each[..., chosen, np.arange(chosen.shape[1])] for each in self))

    def joined(self, *others: Self) -> Self:
        return type(self)(*(np.concatenate(parts, -2) for parts in zip(self, *others, strict=True)))


class Integral:
    """The score of any CDF, by adaptive Romberg quadrature outwards from the target.

    On each side the integrand is the square of the mass beyond a distance. It only falls, so no
    narrow component can hide between two nodes. For counts the nodes are whole, and the rule is
    extrapolated to a step of 1 instead of 0, which gives the sum.

    Args:
        tail: Given points, `[points, targets]`, and whether each is on the upper side, it returns
            P(Y > point) there and P(Y <= point) elsewhere; and the density, or None for counts.
        y: The targets, which are whole if `is_discrete`.
        reach: The root mean square of the distance from each target, or any positive guess at it.
        precision: The dtype that `tail` computes in.
    """

    def __init__(
        self,
        tail: Callable[[np.ndarray, np.ndarray], tuple[Tensor, Tensor]],
        y: np.ndarray,
        reach: np.ndarray,
        precision: str,
        *,
        is_discrete: bool,
    ) -> None:
        self._tail, self._y, self._reach, self._unit = tail, y, reach, float(is_discrete)
        self._eps = float(np.finfo(precision).eps)

    def of(self, below: np.ndarray, above: np.ndarray) -> np.ndarray:
        """The scores, given P(Y < y) and P(Y > y); NaN where the integral does not converge."""
        step = self._reach / 2
        if self._unit:
            step = 2 ** np.maximum(np.round(np.log2(step)), 0)
        masses = np.stack([below, above])
        panels = self._last(_SIDES + 0 * step, np.zeros_like(masses), np.stack([step] * 2), masses)
        for done in range(_MOST_ROUNDS):
            area = panels.area.sum(0)
            is_open = np.sqrt(np.square(panels.error).sum(0)) > _TOLERANCE * area
            if not is_open.any():
                break
            count = 2 + done // _ROUNDS_PER_GROWTH
            worst = np.argpartition(-panels.error, count - 1, axis=0)[:count]
            panels = self._refined(panels, worst, is_open)
        return np.where(is_open | np.isnan(masses).any(0), np.nan, area)

    def _refined(self, panels: _Panels, chosen: np.ndarray, is_open: np.ndarray) -> _Panels:
        """Halves each chosen panel; or, if it is a last one, cuts a finite panel from its start."""
        side, start, step, is_last, old, area, error = panels.take(chosen)
        new, density = self._beyond(side, start + step * np.where(is_last, _BEYOND, _MIDPOINTS))
        halves = np.insert(old, [1, 2, 3, 4], new, axis=0)
        masses = np.where(is_last, np.concatenate([old[:1], new]), halves[:5])
        near = far = None
        if density is not None:
            near, far = density[0] + np.where(is_last, density[2], density[1]), density[2:].sum(0)
        first = self._finite(side, start, np.where(is_last, step, step / 2), masses, near)
        second = self._finite(side, start + 2 * step, step / 2, halves[4:], far)
        last = self._last(side, start + 4 * step, start / 4 + step, new[-1])
        second = _Panels(*(np.where(is_last, *pair) for pair in zip(last, second, strict=True)))
        # A target that is done keeps its score, whichever others share its block.
        is_split = is_open & (error > 0)
        for whole, part in ((panels.area, area), (panels.error, error)):
            np.put_along_axis(whole, chosen, np.where(is_split, 0, part), 0)
        for part in (first.area, first.error, second.area, second.error):
            part[~is_split] = 0
        return panels.joined(first, second)

    def _beyond(self, side: np.ndarray, distance: np.ndarray) -> list[Tensor]:
        """The mass beyond each distance, and the density there or None."""
        points = self._y + side * distance - self._unit * (side < 0)
        is_upper = np.broadcast_to(side > 0, points.shape)
        found = self._tail(*(each.reshape(-1, len(self._y)) for each in (points, is_upper)))
        return [
            None if e is None else np.asarray(e, np.float64).reshape(points.shape) for e in found
        ]

    def _finite(
        self,
        side: np.ndarray,
        start: np.ndarray,
        step: np.ndarray,
        masses: np.ndarray,
        densities: np.ndarray | None,
    ) -> _Panels:
        """`densities` is the sum of those at the second and the fourth node."""
        heights, goal = np.square(masses), np.square(self._unit / step)
        coarse = 2 * step * (heights[0] + heights[4])
        middling = coarse / 2 + 2 * step * heights[2]
        fine = middling / 2 + step * (heights[1] + heights[3])
        simpson = fine + (fine - middling) * (1 - goal) / 3
        change = (simpson - middling - (middling - coarse) * (4 - goal) / 12) * (1 - goal)
        area = simpson + change / 15 + self._unit * (heights[0] - heights[4]) / 2
        error = np.abs(change)
        if densities is not None:
            # Evenly spaced jumps look smooth at the nodes, but the density does not explain them.
            drop = np.abs(masses[0] - masses[4])
            error += step * masses[0] * np.fmin(np.abs(drop - 2 * step * densities), drop) / 3
        error[step <= self._eps * np.abs(self._y + side * start)] = 0  # The nodes cannot be closer.
        return _Panels(side, start, step, np.zeros(step.shape, bool), masses, area, error)

    def _last(
        self, side: np.ndarray, start: np.ndarray, step: np.ndarray, mass: np.ndarray
    ) -> _Panels:
        # The first term is a Cauchy tail's area. The second bounds any tail that has a variance.
        error = np.square(mass) * 4 * step + mass**1.5 * self._reach
        is_last, masses = np.ones(step.shape, bool), np.stack([mass] * 5)
        return _Panels(side, start, step, is_last, masses, np.zeros_like(mass), error)
