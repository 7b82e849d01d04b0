"""The summaries of a mixture with a component per draw, for `Prediction` and `as_model`.

Everything here but `crps`, the search for quantiles included, can be exported and differentiated.
"""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike
from tfp_bdl.likelihoods import _crps
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._likelihood import Likelihood, distribution_at
from tfp_bdl.likelihoods._quantiles import Levels, invert_cdf
from tfp_bdl.likelihoods._special import tiny

_MOST_PAIRED_NORMALS = 64  # Beyond this, integrating is cheaper than the closed form.


class Mixture:
    """Each summary has a row per example. `Prediction`'s methods of the same names define them.

    Args:
        distribution: Its first axis joins the draws and the examples, so that a likelihood sees
            outputs of the rank that it trained with.
        weights: The draws' shares, in the dtype to compute in.
    """

    def __init__(self, distribution: Distribution, weights: Tensor) -> None:
        self._distribution, self._weights = distribution, ops.expand_dims(weights, -1)
        self.dtype, self._num_draws = weights.dtype.name, ops.shape(weights)[0]
        self.task, self.is_regression = distribution.task, distribution.task == "regression"

    @classmethod
    def of(cls, likelihood: Likelihood, outputs: TensorLike, weights: Tensor) -> Self:
        """`outputs` holds the examples of the first draw, then those of the second, and so on."""
        if outputs.ndim == 1:  # A likelihood that needs a last axis must not use the examples'.
            distribution_at(likelihood, ops.reshape(outputs[0], [1]))
        return cls(distribution_at(likelihood, outputs), weights)

    @property
    def is_discrete(self) -> bool:
        return self._distribution.is_discrete

    @property
    def has_jumps(self) -> bool:
        """Whether single values may have a positive probability."""
        return self._distribution.is_discrete or self._distribution.has_atoms

    def zeros(self) -> Tensor:
        """One for each target of a regression, which need not have a mean."""
        return self._by_example(self._zeros)

    def mean(self) -> Tensor:
        return self._by_example(self._mean)

    def class_probabilities(self) -> Tensor:
        """A classifier's, on a last axis, for a binary label too."""
        if self.task != "binary":
            return self.mean()
        of_zero = self._distribution.marginals(self.dtype).complement()
        of_zero = self._by_example(self._average(ops.reshape(of_zero, (self._num_draws, -1))))
        return ops.stack([of_zero, self.mean()], -1)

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
        y = ops.reshape(ops.cast(y, self.dtype), (1, 1, -1))
        points = ops.concatenate([y, self._columns.just_below(y)]) if self.has_jumps else y
        cdf = self._columns.cdf(points)
        tails = self._average(cdf.whole + cdf.rest)
        tails = tails if self.has_jumps else ops.tile(tails, (2, 1))
        return self._each_by_example(self._checked_by_sampling(tails, y[0], tails[:1], tails[1:]))

    def quantiles(self, probabilities: Sequence[float]) -> Tensor:
        """The quantiles of a regression, `[examples, probabilities, ...]`."""
        return self.quantiles_at(Levels.of(probabilities, self.dtype))

    def of_logarithms(self) -> "Mixture | None":
        logarithms = self._distribution.of_logarithms()
        return None if logarithms is None else Mixture(logarithms, self._weights[:, 0])

    def quantiles_at(self, levels: Levels) -> Tensor:
        """As `quantiles`, for levels that may differ between the targets."""
        if logarithms := self.of_logarithms():
            return ops.exp(logarithms.quantiles_at(levels))
        try:
            centre, width = self._mean, self._stddev
        except NotImplementedError:
            centre = width = self._zeros
        centre, width = ops.cast(centre, self.dtype), ops.cast(width, self.dtype)
        found = invert_cdf(self._columns, self._weights, levels, centre, width)
        level = levels.whole + levels.rest
        return self._each_by_example(self._checked_by_sampling(found, found, level, level))

    def crps(self, y: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score of each target. It cannot be traced."""
        y = np.ravel(y)
        normals = self._columns.as_normals()
        if normals is None or np.size(normals[0]) > _MOST_PAIRED_NORMALS * len(y):
            return self._by_example(self._integrated_crps(y))
        shares, means, scales = (np.reshape(e, (-1, len(y))).astype(np.float64) for e in normals)
        shares *= np.tile(self._weights, (len(normals[0]), 1))
        return self._by_example(_crps.of_normals(shares, means, scales, y))

    # From here on every target has a column: tensors are `[draws, targets]` or `[targets]`.

    @functools.cached_property
    def _columns(self) -> Distribution:
        return self._distribution.marginals(self.dtype, (self._num_draws, -1))

    @functools.cached_property
    def _probabilities(self) -> Tensor:
        return self._distribution.marginals(self.dtype).mean()

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        """The shape of one example's mean."""
        if not self.is_regression:
            return tuple(ops.shape(self._probabilities))[1:]
        known, shape = self._distribution.target_shape()
        return tuple(size or shape[axis] for axis, size in enumerate(known))[1:]

    @property
    def _zeros(self) -> Tensor:
        zeros = ops.zeros(self._distribution.target_shape()[1], self.dtype)
        return ops.reshape(zeros, (self._num_draws, -1))[0]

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

    def _integrated_crps(self, y: np.ndarray) -> np.ndarray:
        is_discrete = self._distribution.has_integer_values()
        start = np.floor(y) if is_discrete else y
        tails = np.asarray(self.tail_probabilities(start), np.float64)
        at_most, below = tails.swapaxes(0, 1).reshape(2, -1)
        try:
            reach = np.hypot(np.asarray(self._mean) - y, np.asarray(self._stddev))
        except NotImplementedError:
            reach = np.zeros_like(y)
        reach = np.where(np.isfinite(reach) & (reach > 0), reach, 1 + np.abs(y))

        def tail(points: np.ndarray, is_upper: np.ndarray) -> tuple[Tensor, Tensor]:
            at, top = (ops.cast(each[:, np.newaxis], self.dtype) for each in (points, is_upper))
            whole, rest, density = self._columns.cdf(at)
            mass = ops.abs(self._average(whole - top + rest))
            return mass, None if is_discrete else self._average(density)

        precision = self._distribution.precision(self.dtype)
        integral = _crps.Integral(tail, start, reach, precision, is_discrete=is_discrete)
        # Between two counts, the score is linear in the target.
        return integral.of(below, np.maximum(1 - at_most, 0)) + (y - start) * (2 * at_most - 1)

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
