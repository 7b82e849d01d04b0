"""The Gaussian of a Laplace approximation: its blocks, and its prior, noise and spread.

Each block holds its curvature in its eigenbasis, in units of the prior's scales. The marginal
likelihood can then choose the prior's precision and the noise without another pass over the data.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self, TypeAlias

import keras
import numpy as np
from scipy import linalg, optimize

from tfp_bdl import likelihoods
from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Progress, Tensor
from tfp_bdl._data import Rows, arrays
from tfp_bdl._inference.laplace_plan import run_model
from tfp_bdl._model import ModelFunction, Outputs, head_targets, head_weights, per_head
from tfp_bdl._posterior import Posterior, gaussian_draws
from tfp_bdl._store import Chain
from tfp_bdl.likelihoods import (
    Likelihoods,
    broadcast_weights,
    combine_weights,
    read_targets,
)

# The prior's standard deviations of the weights at some positions, laid end to end.
Scales = Callable[[Sequence[int]], np.ndarray]
Batches: TypeAlias = Iterator[Rows]

# A placeholder for a normal whose scale is still to be estimated.
UNKNOWN = likelihoods.Normal(1.0, dtype="float64")
_LOG_RANGE = 40.0  # A precision is sought this many nats either side of a rough guess.
_TOLERANCE = 0.01  # The most NLL that a spread may cost, in nats an example.
_MOST_REPEATS = 300  # Up to which the data alone narrows the Gaussian. Then the prior does too.
_LEAST_SPREAD = 1e-6
_SPREADS_TO_TRY = 2.0 ** np.arange(-7, 3)
_TRIAL_PAIRS = 16


@dataclasses.dataclass(frozen=True)
class Block:
    """The weights at `positions`, laid end to end, are `scales * (left @ z @ right.T).ravel()`.

    The curvature is diagonal in z, with the `eigenvalues`. A basis of None is the identity.
    `terms` is how many outer products were summed for the curvature, or for its left factor.
    """

    positions: Sequence[int]
    scales: np.ndarray
    eigenvalues: np.ndarray
    left: np.ndarray | None = None
    right: np.ndarray | None = None
    terms: float = math.inf

    @classmethod
    def diagonal(cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray) -> Self:
        own = scales(positions)
        return cls(positions, own, _finite(np.ravel(curvature)).clip(0) * own**2)

    @classmethod
    def full(
        cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray, terms: float
    ) -> Self:
        own = scales(positions)
        return cls(positions, own, *_eigen(own[:, np.newaxis] * curvature * own), terms=terms)

    @classmethod
    def kronecker(
        cls,
        positions: Sequence[int],
        scales: Scales,
        inputs: np.ndarray,
        outputs: np.ndarray,
        terms: float,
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
        return cls(positions, own.ravel(), np.outer(a, b), left, right, terms)


@dataclasses.dataclass(frozen=True)
class BlockPosterior:
    """A block's Gaussian, for `gaussian_draws`. `deviations` are those of its z.

    A symmetric root of the covariance gives draws that do not depend on the eigenvectors' signs, or
    on their basis where eigenvalues are equal, both of which rounding can change.
    """

    block: Block
    deviations: np.ndarray
    is_symmetric: bool = False  # A pickle of 0.2 lacks it, and keeps its draws.

    @property
    def positions(self) -> Sequence[int]:
        return self.block.positions

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        left, right, z = (
            self.block.left,
            self.block.right,
            rng.standard_normal(self.deviations.shape),
        )
        if self.is_symmetric:
            z = z if left is None else left.T @ z
            z = z if right is None else z @ right
        z = self.deviations * z
        z = z if left is None else left @ z
        z = z if right is None else z @ right.T
        return self.block.scales * z.ravel()


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Laplace's Gaussian, at any spread. At 1 it is the plain approximation.

    A spread s below 1 counts the data 1 / s^2 times. That narrows the directions that the data
    determines, and leaves the others, by which unfamiliar inputs are noticed, to the prior.

    Attributes:
        chain: The trained weights, and the function that reads a draw.
        blocks: The curvature.
        prior: The factor on the prior's precision.
        noise: The factor on the curvature.
        heads: The likelihood of each head by which the spread is chosen, and None for the others.
        positions: The weights that those heads read. A block without any keeps a spread of 1.
    """

    chain: Chain
    blocks: Sequence[Block]
    prior: float
    noise: float
    heads: list[Any]
    positions: Collection[int]

    def at(self, spread: float, *, leaves_one_out: bool = False) -> list[BlockPosterior]:
        """With `leaves_one_out`, a training example varies as it would if it were held out."""
        found = []
        for block in self.blocks:
            repeats = spread**-2 if any(i in self.positions for i in block.positions) else 1.0
            of_data = repeats * self.noise * block.eigenvalues
            precision = of_data + self.prior * max(min(repeats, 1), repeats / _MOST_REPEATS)
            if leaves_one_out:  # By the mean leverage, as in generalised cross-validation.
                leverage = np.sum(of_data / precision, axis=0) / max(block.terms, 1)
                precision = precision * np.maximum(1 - leverage, 1e-6)
            found.append(BlockPosterior(block, precision**-0.5, is_symmetric=True))
        return found

    def harmless_spread(self, network: Posterior, training: Sequence[Rows]) -> float:
        """The widest spread, up to 1, whose NLL is about the network's."""
        nll = network.with_likelihood(self.heads).evaluate(iter(training), verbose=0)["nll"]
        # Memorised rows lie further from the boundaries than new ones, and so suffer less.
        tolerance = np.clip(nll / 3, _TOLERANCE / 4, _TOLERANCE)

        def log_excess(spread: float) -> float:
            harm = self._nll(self.at(spread, leaves_one_out=True), iter(training)) - nll
            return math.log(np.clip(np.nan_to_num(harm / tolerance, nan=1e3), 0.1, 1e3))

        spreads, excesses = [1.0], [log_excess(1.0)]
        while excesses[0] > 0 and spreads[0] > _LEAST_SPREAD:
            # The harm falls as the spread or its square, so few steps are needed to pass the root.
            spreads.insert(0, spreads[0] * float(np.clip(math.exp(-0.75 * excesses[0]), 0.05, 0.7)))
            excesses.insert(0, log_excess(spreads[0]))
        return math.exp(np.interp(0, excesses[:2], np.log(spreads[:2])))

    def validated_spread(self, held_out: Callable[[], Batches]) -> float:
        """The spread nearest to 1 whose NLL is within `_TOLERANCE` of the least."""
        scores = np.array([self._nll(self.at(spread), held_out()) for spread in _SPREADS_TO_TRY])
        good = _SPREADS_TO_TRY[scores <= np.nanmin(scores) + _TOLERANCE]
        return float(good[np.argmin(np.abs(np.log(good)))])

    def _nll(self, parts: Sequence[BlockPosterior], batches: Batches) -> float:
        """From antithetic pairs, so that few draws will do. Every `seed` gets the same spread."""
        mirrored = [dataclasses.replace(each, deviations=-each.deviations) for each in parts]
        draws = [gaussian_draws(self.chain, own, _TRIAL_PAIRS, 0) for own in (parts, mirrored)]
        return Posterior(draws[0] + draws[1], self.heads).evaluate(batches, verbose=0)["nll"]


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

    def _add_all(self, weights: list[Tensor], batches: Batches, progress: Progress) -> None:
        run = compiling.jit(lambda x, weights: run_model(self._function, weights, x))
        is_unknown = [each is UNKNOWN for each in self._of_heads]
        for x, y, sample_weight in batches:
            values, masks = compiling.call_for_any_batch(run, arrays.as_tensors(x), weights)
            counts = head_weights(sample_weight, self._names)
            targets = head_targets(y, self._names, is_unknown)
            for head, total in self._sums.items():
                self._sums[head] = _add_errors(
                    total, _squared_errors(targets[head], values[head], masks[head], counts[head])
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


def _squared_errors(y: Nest, means: Tensor, mask: Tensor | None, sample_weight: Nest) -> np.ndarray:
    """Each target's squared error times its weight, and then the weights; zeros at padding."""
    means, mask = np.asarray(means).astype(np.float64), None if mask is None else np.asarray(mask)
    with ops.in_numpy():
        counts = combine_weights(mask, sample_weight)
        errors = np.asarray(read_targets(UNKNOWN, y, means, counts)) - means
        counts = np.asarray(broadcast_weights(1.0 if counts is None else counts, errors), float)
    terms = np.stack([counts * np.square(np.where(counts > 0, errors, 0)), counts])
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
    scales = np.sqrt(squares / np.where(counts > 0, counts, 1))
    return np.where(has_error, scales, scales[has_error].min())
