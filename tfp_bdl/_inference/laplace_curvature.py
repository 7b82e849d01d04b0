"""The curvature, block by block, in its eigenbasis and in units of the prior's scales."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from scipy import linalg, optimize

from tfp_bdl._backend import autodiff, ops, randomness
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._model import Outputs, head_targets
from tfp_bdl.likelihoods import Law, Likelihood, count_elements, law_at, log_probs, unpadded

# MERGED blocks


# The prior's standard deviations of the weights at some positions, laid end to end.
Scales = Callable[[Sequence[int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Block:
    """The weights at `positions`, laid end to end, are `scales * (left @ z @ right.T).ravel()`.

    The curvature is diagonal in z, with the `eigenvalues`. A basis of None is the identity.
    """

    positions: Sequence[int]
    scales: np.ndarray
    eigenvalues: np.ndarray
    left: np.ndarray | None = None
    right: np.ndarray | None = None

    @classmethod
    def diagonal(cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray) -> Self:
        own = scales(positions)
        return cls(positions, own, _finite(np.ravel(curvature)).clip(0) * own**2)

    @classmethod
    def full(cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray) -> Self:
        own = scales(positions)
        return cls(positions, own, *_eigen(own[:, np.newaxis] * curvature * own))

    @classmethod
    def kronecker(
        cls, positions: Sequence[int], scales: Scales, inputs: np.ndarray, outputs: np.ndarray
    ) -> Self:
        own = scales(positions).reshape(len(inputs), len(outputs))
        rows, columns = own[:, :1], own[:1] / own[0, 0]
        if not np.allclose(own, rows * columns, rtol=1e-6, atol=0):
            raise ValueError(
                "Under a Kronecker curvature the prior's scale may vary by a layer's input and by "
                'its output, but not by weight. Use `curvature="full"` or `"diagonal"`.'
            )
        (a, left), (b, right) = (
            _eigen(rows * inputs * rows.T),
            _eigen(columns.T * outputs * columns),
        )
        return cls(positions, own.ravel(), np.outer(a, b), left, right)


@dataclasses.dataclass(frozen=True)
class BlockPosterior:
    """A block's Gaussian, for `GaussianDraws`. `deviations` are those of its z."""

    block: Block
    deviations: np.ndarray

    @property
    def positions(self) -> Sequence[int]:
        return self.block.positions

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        z = self.deviations * rng.standard_normal(self.deviations.shape)
        z = z if self.block.left is None else self.block.left @ z
        z = z if self.block.right is None else z @ self.block.right.T
        return self.block.scales * z.ravel()


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = linalg.eigh(_finite(matrix), driver="evd", check_finite=False)
    return values.clip(0), vectors


def _finite(curvature: np.ndarray) -> np.ndarray:
    if not np.isfinite(curvature).all():
        raise FloatingPointError("The curvature is not finite. Check the model's outputs on `x`.")
    return curvature


# MERGED evidence:
# The Laplace approximation of the marginal likelihood, and the settings that maximise it.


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


# MERGED fisher:
# The likelihood's Fisher matrix in the model's outputs, as a sum of outer products of probes.


MOST_EXACT = 128  # Outputs of an example. Each takes a backward pass.
RANDOM_PROBES = 32


@dataclasses.dataclass(frozen=True)
class Fisher:
    """Its methods take the outputs of a pass."""

    likelihoods: list[Any]  # One per head, or None.
    names: list[str]

    def fit(self, outputs: Outputs, y: Nest) -> Tensor:
        """The log-likelihood, and the number of targets, as `float64[2]`."""
        targets = head_targets(y, self.names, [each is not None for each in self.likelihoods])
        total = ops.zeros([2], "float64")
        for head, likelihood, values, mask in self._scored(outputs):
            each = ops.cast(log_probs(likelihood, targets[head], values, mask), "float64")
            total += ops.stack([ops.sum(each), ops.sum(unpadded(ops.ones_like(each), mask))])
        return total

    def exact_count(self, outputs: Outputs) -> int | None:
        """How many probes give the matrix exactly; None if they are to be random."""
        laws = [law_at(each, values) for _, each, values, _ in self._scored(outputs)]
        sizes: list[Any] = [
            count_elements(p.shape[1:]) for law in laws for p, _ in law.information()
        ]
        is_known = all(law.information() for law in laws) and None not in sizes
        return sum(sizes) if is_known and sum(sizes) <= MOST_EXACT else None

    def probe(self, outputs: Outputs, index: Tensor, seed: Tensor) -> list[Tensor]:
        """A cotangent for each head. `seed` is an `int32[2]`."""
        is_exact, start = self.exact_count(outputs) is not None, 0
        cotangents = [ops.zeros_like(values) for values in outputs.values]
        seed = randomness.fold_in(seed, index)

        def noise_like(parameter: Tensor) -> Tensor:
            nonlocal start
            if is_exact:
                size = math.prod(shape := parameter.shape[1:])
                start += size
                return ops.reshape(ops.one_hot(index + size - start, size, parameter.dtype), shape)
            start += 1
            signs = randomness.signs(ops.dynamic_shape(parameter), seed + start)
            return ops.cast(signs, parameter.dtype)

        def probed(head: int, likelihood: Likelihood, mask: Tensor, values: Tensor) -> Tensor:
            law = law_at(likelihood, values)
            terms = [
                parameter * ops.stop_gradient(_root_times(law, each, noise_like(parameter)))
                for parameter, each in law.information()
            ] or [_score_of_a_sample(law, seed - head)]
            return ops.add_n([ops.sum(unpadded(term, mask)) for term in terms])

        gain = 1.0 if is_exact else RANDOM_PROBES**-0.5
        for head, likelihood, values, mask in self._scored(outputs):
            total = functools.partial(probed, head, likelihood, mask)
            cotangents[head] = gain * autodiff.gradient(total, ops.identity(values))
        return cotangents

    def _scored(self, outputs: Outputs) -> Iterator[tuple[int, Likelihood, Tensor, Tensor]]:
        for head, likelihood in enumerate(self.likelihoods):
            if likelihood is not None:
                yield head, likelihood, outputs.values[head], outputs.masks[head]

    @functools.cached_property
    def heads(self) -> list[int]:
        """Those that are scored."""
        return [head for head, each in enumerate(self.likelihoods) if each is not None]


def _root_times(law: Law, information: Tensor, noise: Tensor) -> Tensor:
    """R times the noise, where R R' is the Fisher matrix."""
    scaled = ops.sqrt(information) * noise
    if law.task != "categorical":
        return scaled
    return scaled - information * ops.sum(scaled, -1, keepdims=True)


def _score_of_a_sample(law: Law, seed: Tensor) -> Tensor:
    """Where the Fisher matrix has no formula: it is the covariance of this one's gradient."""
    return law.log_prob(ops.stop_gradient(randomness.sample(law, seed)))
