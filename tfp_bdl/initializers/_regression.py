"""Bayesian linear regression for many units at once.

With prior precision `p` and noise precisions `w`, the posterior's precision is
P = diag(p) + X' diag(w) X and its mean P^-1 X' (w y). The factorised Gaussian closest to it in
KL(q || posterior) has that mean and the variances 1 / diag(P). Every regression here returns
those means and variances.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from tfp_bdl._backend import ops

_MOST_ELEMENTS = 2**22  # The size of the matrices that are solved at once.
_WORST_SINGLE_CONDITION = 1e5
_NOISE_ROUNDS = 10


class Fit(NamedTuple):
    """The factorised posterior of a regression. Both arrays are `[features, units]`."""

    mean: np.ndarray
    variance: np.ndarray


def on_own_batches(
    x: np.ndarray,
    rows: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    prior_precision: float,
    ridge: float = 0.0,
) -> Fit:
    """Unit `u` regresses `y[u]` on `x[rows[u]]`; `rows`, `y` and `w` are `[units, batch]`.

    For the means alone, `ridge` times the posterior's mean precision is added to the prior's.
    """
    squares = np.square(x)
    precision = prior_precision + squares.T @ _scatter(w, rows, x)
    prior_precision += ridge * float(precision.mean())
    # The trace bounds the condition number, and single precision is twice as fast.
    is_well_conditioned = precision.sum(axis=0).max() < _WORST_SINGLE_CONDITION * prior_precision
    dtype = x.dtype if is_well_conditioned else np.float64
    solve = _primal if x.shape[1] <= rows.shape[1] else _dual
    x, y, w = (array.astype(dtype, copy=False) for array in (x, y, w / prior_precision))
    return Fit(solve(x, rows, y, w), 1 / precision)


def _primal(x: np.ndarray, rows: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Solves a system in the features for each unit, under a standard normal prior."""
    means, root = [], np.sqrt(w)[..., np.newaxis]
    for units in _chunks(len(rows), rows.shape[1] * x.shape[1]):
        scaled = x[rows[units]] * root[units]
        transposed = scaled.swapaxes(1, 2)
        right = transposed @ (root[units] * y[units, :, np.newaxis])
        means.append(_solve(transposed @ scaled, 1.0, right))
    return np.concatenate(means).T


def _dual(x: np.ndarray, rows: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Solves a system in the examples for each unit: the mean is X' (X X' + diag(1 / w))^-1 y."""
    size = rows.shape[1]
    gram = x @ x.T if len(x) ** 2 < len(rows) * size**2 else None
    coefficients = []
    for units in _chunks(len(rows), size * (x.shape[1] if gram is None else size)):
        if gram is None:
            batches = x[rows[units]]
            kernels = batches @ batches.swapaxes(1, 2)
        else:
            kernels = np.stack([gram[own].take(own, axis=1) for own in rows[units]])
        coefficients.append(_solve(kernels, 1 / w[units], y[units, :, np.newaxis]))
    return x.T @ _scatter(np.concatenate(coefficients), rows, x)


def _solve(matrices: np.ndarray, diagonal: np.ndarray | float, right: np.ndarray) -> np.ndarray:
    index = np.arange(matrices.shape[-1])
    matrices[:, index, index] += diagonal
    return ops.solve_positive(matrices, right)[..., 0]


def _scatter(values: np.ndarray, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`[units, batch]` values, summed by the row of `x` that they belong to: `[rows, units]`."""
    sums = [
        np.bincount(own, v, len(x)).astype(x.dtype) for own, v in zip(rows, values, strict=True)
    ]
    return np.stack(sums).T


def _chunks(count: int, elements_each: int) -> list[slice]:
    step = max(1, _MOST_ELEMENTS // elements_each)
    return [slice(start, start + step) for start in range(0, count, step)]


class SharedRows:
    """Regressions of many targets on the same rows, in double precision.

    Args:
        x: The rows, `[rows, features]`.
        prior_scale: The prior's standard deviation for each feature.
        repeats: How many times each row counts.
    """

    def __init__(self, x: np.ndarray, prior_scale: np.ndarray, repeats: float) -> None:
        self._x, self._repeats = x * prior_scale.astype(np.float64), repeats
        self._scale = prior_scale[:, np.newaxis]
        # The dual form: with more features than rows, the mean lies in the span of the rows.
        self._basis = None
        self._z = self._x
        if x.shape[1] > len(x):
            self._basis, triangle = linalg.qr(self._x.T, mode="economic")
            self._z = triangle.T

    def with_noise(
        self, y: np.ndarray, noise: np.ndarray | None, least: np.ndarray | float = 0.0
    ) -> tuple[Fit, np.ndarray]:
        """Fits with one noise variance for each target, and returns those variances too.

        If `noise` is None, it finds the variances of at least `least` that maximise the ELBO.
        """
        values, vectors = linalg.eigh(self._z.T @ self._z)
        values, right = np.maximum(values, 0)[:, np.newaxis], vectors.T @ (self._z.T @ y)
        squares = np.einsum("rf,rf->f", self._x, self._x)[:, np.newaxis]

        def solve(noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            w = self._repeats / noise
            return vectors @ (w * right / (1 + w * values)), 1 / (1 + w * squares)

        if noise is None:
            noise = spread = np.where(y.var(axis=0) > 0, y.var(axis=0), 1.0)
            for _ in range(_NOISE_ROUNDS):
                mean, variance = solve(noise)
                errors = np.square(y - self._z @ mean).sum(axis=0)
                errors += (squares * variance).sum(axis=0)
                noise = np.maximum(errors / len(y), np.maximum(least, 1e-6 * spread))
        return self._restore(*solve(noise)), noise

    def with_two_noises(self, y: np.ndarray, is_hot: np.ndarray, cold: float, hot: float) -> Fit:
        """For one-hot targets: the noise variance is `hot` at the ones, and `cold` at the zeros.

        `hot` is the smaller. One factorisation, with `cold` everywhere, serves every target. Each
        target's solution is then corrected for the rows that are marked in `is_hot`.
        """
        base, extra = self._repeats / cold, self._repeats * (1 / hot - 1 / cold)
        precision = np.eye(self._z.shape[1]) + base * (self._z.T @ self._z)
        factor = linalg.cholesky(precision, lower=True)
        white = linalg.solve_triangular(factor, self._z.T, lower=True, check_finite=False).T
        w = base + extra * is_hot
        solution = white.T @ (w * y)
        for column, rows in enumerate(is_hot.T):
            solution[:, column] = _corrected(white[rows] * extra**0.5, solution[:, column])
        mean = linalg.solve_triangular(factor, solution, lower=True, trans="T")
        return self._restore(mean, 1 / (1 + np.square(self._x).T @ w))

    def _restore(self, mean: np.ndarray, variance: np.ndarray) -> Fit:
        """Undoes the change of basis and the scaling by the prior."""
        mean = mean if self._basis is None else self._basis @ mean
        return Fit(mean * self._scale, variance * self._scale**2)


def _corrected(z: np.ndarray, right: np.ndarray) -> np.ndarray:
    """(I + Z'Z)^-1 `right`, by Woodbury's identity where Z has the fewer rows."""
    if len(z) >= z.shape[1]:
        return np.linalg.solve(np.eye(z.shape[1]) + z.T @ z, right)
    return right - z.T @ np.linalg.solve(np.eye(len(z)) + z @ z.T, z @ right)
