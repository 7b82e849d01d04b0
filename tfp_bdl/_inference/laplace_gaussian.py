"""The Gaussian of a Laplace approximation: its blocks, and the prior and noise that scale it.

Each block holds its curvature in its eigenbasis, in units of the prior's scales. The marginal
likelihood can then choose the prior's precision and the noise without another pass over the data.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np
from scipy import linalg, optimize

from tfp_bdl import likelihoods
from tfp_bdl._backend import compiling
from tfp_bdl._base import Nest, Progress, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._inference.laplace_plan import run_model
from tfp_bdl._model import ModelFunction, Outputs, head_targets, per_head
from tfp_bdl.likelihoods import Likelihoods, read_targets, unpadded

# The prior's standard deviations of the weights at some positions, laid end to end.
Scales = Callable[[Sequence[int]], np.ndarray]
Batches: TypeAlias = Iterator[tuple[Nest, Nest]]

# A placeholder for a normal whose scale is still to be estimated.
UNKNOWN = likelihoods.Normal(1.0, dtype="float64")
_LOG_RANGE = 40.0  # A precision is sought this many nats either side of a rough guess.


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
        a, left = _eigen(rows * inputs * rows.T)
        b, right = _eigen(columns.T * outputs * columns)
        return cls(positions, own.ravel(), np.outer(a, b), left, right)


@dataclasses.dataclass(frozen=True)
class BlockPosterior:
    """A block's Gaussian, for `gaussian_draws`. `deviations` are those of its z."""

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


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The Laplace approximation of the marginal likelihood.

    It is a function of two factors, which multiply the precisions of the prior and of the noise.

    Attributes:
        eigenvalues: The eigenvalues of the curvature, in units of the prior's scales.
        distance: The weights' squared distance from the prior's centre, in those units.
        log_likelihood: The value at the trained weights; of normals, if the noise is estimated.
        num_targets: The number of scalar targets.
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
        """The best two factors. The evidence is concave in their logs, so each has one root."""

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


class NoiseScales:
    """The root mean squared errors of the heads whose likelihood is `UNKNOWN`.

    Args:
        likelihood: The likelihood that `laplace` read from the loss.
        names: The names of all the heads.
        function: The model as a function of its weights.
        traced: The outputs of a trace of that function.
    """

    def __init__(
        self, likelihood: Likelihoods, names: list[str], function: ModelFunction, traced: Outputs
    ) -> None:
        self._likelihood, self._names, self._function = likelihood, names, function
        self._of_heads = per_head(likelihood, names)
        declared = getattr(function.model, "outputs", None) or traced.values
        # By head, the sum of each output's squared errors, and their number.
        self._sums = {
            head: np.zeros((2, _count_noises(declared[head], traced.masks[head])))
            for head, each in enumerate(self._of_heads)
            if each is UNKNOWN
        }

    @property
    def scale_all_heads(self) -> bool:
        """Whether a common factor on the noise scales is a factor on the whole curvature."""
        return all(each is UNKNOWN or each is None for each in self._of_heads)

    @property
    def needs_a_pass(self) -> bool:
        """Whether the scales need a pass over the data. A single one is left to the evidence."""
        return sum(each.shape[1] for each in self._sums.values()) > int(self.scale_all_heads)

    def squared_error(self, log_likelihood: float, num_targets: float) -> float:
        """The sum over all targets, in units of their scales. It needs `scale_all_heads`."""
        if self.needs_a_pass or not self._sums:
            return num_targets
        [(squares, counts)] = self._sums.values()
        variance = _scales(squares, counts).item() ** 2
        return -2 * log_likelihood - num_targets * math.log(2 * math.pi * variance)

    def measure(
        self,
        weights: list[Tensor],
        batches: Batches,
        again: Callable[[], Batches] | None,
        progress: Progress,
    ) -> Batches:
        """Measures the errors, and returns the batches from the start: `again()`, or a copy."""
        if not self._sums:
            return batches
        if again is None or not self.needs_a_pass:
            ahead, batches = itertools.tee(batches)
            self._add_all(weights, ahead, progress)
            return batches
        self._add_all(weights, batches, progress)
        return again()

    def as_likelihood(self, factor: float = 1.0, dtype: str | None = None) -> Likelihoods:
        """The likelihood, with each `UNKNOWN` replaced by a normal of `factor` times its scale."""
        normals = {
            head: likelihoods.Normal(np.squeeze(factor * _scales(*each)).tolist(), dtype=dtype)
            for head, each in self._sums.items()
        }
        if not keras.tree.is_nested(self._likelihood):  # One loss serves every head.
            listed: list[Any] = list(normals.values()) or [self._likelihood]
            return listed if len(listed) > 1 else listed[0]
        found = keras.tree.flatten(self._likelihood)
        places = keras.tree.pack_sequence_as(self._likelihood, list(range(len(found))))
        for head, normal in normals.items():
            found[per_head(places, self._names)[head]] = normal
        return keras.tree.pack_sequence_as(self._likelihood, found)

    def _add_all(
        self, weights: list[Tensor], batches: Iterable[tuple[Nest, Nest]], progress: Progress
    ) -> None:
        run = compiling.jit(lambda x, weights: run_model(self._function, weights, x))
        is_unknown = [each is UNKNOWN for each in self._of_heads]
        for x, y in map(arrays.as_tensors, batches):
            values, masks = compiling.call_for_any_batch(run, x, weights)
            targets = head_targets(y, self._names, is_unknown)
            for head, total in self._sums.items():
                self._sums[head] = _add_errors(
                    total, _squared_errors(targets[head], values[head], masks[head])
                )
            if self.needs_a_pass:
                progress.advance()
            elif all(squares.any() for squares, _ in self._sums.values()):
                return  # Any scale of about the right size will do as the unit of the factor.


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = linalg.eigh(_finite(matrix), driver="evd", check_finite=False)
    return values.clip(0), vectors


def _finite(curvature: np.ndarray) -> np.ndarray:
    if not np.isfinite(curvature).all():
        raise FloatingPointError("The curvature is not finite. Check the model's outputs on `x`.")
    return curvature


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


def _count_noises(head: Tensor, mask: Tensor | None) -> int:
    """One noise for each output along the last axis, unless that axis is of examples or steps."""
    leading_axes = 1 if mask is None else len(mask.shape)
    return (head.shape[-1] or 1) if len(head.shape) > leading_axes else 1


def _squared_errors(y: Nest, means: Tensor, mask: Tensor | None) -> np.ndarray:
    """Each target's squared error, and then a 1 for each; zeros at padding."""
    means, mask = np.asarray(means).astype(np.float64), None if mask is None else np.asarray(mask)
    errors = np.asarray(read_targets(UNKNOWN, np.asarray(y), means, mask)) - means
    terms = np.stack([unpadded(each, mask) for each in (np.square(errors), np.ones_like(errors))])
    if not np.isfinite(terms).all():
        raise FloatingPointError("The model's outputs are not finite. Check it on `x`.")
    return terms


def _add_errors(total: np.ndarray, terms: np.ndarray) -> np.ndarray:
    if total.shape[1] != terms.shape[-1]:  # An axis whose length varies has one noise.
        total = total.sum(axis=1, keepdims=True)
    return total + terms.reshape(2, -1, total.shape[1]).sum(axis=1)


def _scales(squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """An output with no error, such as a constant one, gets the least noise of the others."""
    if not (has_error := squares > 0).any():
        raise ValueError(
            "The model fits its targets exactly, so their noise cannot be estimated. Give the "
            "`likelihood`, such as `likelihoods.Normal(scale)`."
        )
    scales = np.sqrt(squares / np.maximum(counts, 1))
    return np.where(has_error, scales, scales[has_error].min())
