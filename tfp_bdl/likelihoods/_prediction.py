"""The predictive distribution: a mixture with a component per draw."""

# ruff: noqa: SLF001

import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from scipy import special
from tensorflow_probability import distributions as tfd

from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import _scoring, _targets
from tfp_bdl.likelihoods._likelihood import Likelihood

_COUNTS = (tfd.Poisson, tfd.NegativeBinomial, tfd.Binomial, tfd.Geometric, tfd.BetaBinomial)
_BISECTIONS = 40
BLOCK_BYTES = 4 * 2**20  # Of the outputs that are summarised at once, which takes many times that.


class Prediction:
    """What a posterior predicts for some inputs: a mixture with a component per draw.

    `Posterior.predict` makes one. The summaries are NumPy arrays, with a row per example.

    Two draws that disagree about one example:

    >>> import tfp_bdl as bdl
    >>> prediction = bdl.Prediction([[[1.0]], [[3.0]]], bdl.likelihoods.Normal(0.5))
    >>> prediction.mean().item(), prediction.epistemic().item(), prediction.aleatoric().item()
    (2.0, 1.0, 0.25)
    >>> [round(end.item(), 2) for end in prediction.interval(0.9)]
    [0.36, 3.64]

    Args:
        outputs: The model's raw outputs, `[draws, examples, ...]`.
        likelihood: Turns them into distributions.
        weights: Each draw's share of the mixture, not the network's weights. They are normalised,
            and equal by default.
        mask: `[examples, ...]`, False at padded steps, which no score counts.
    """

    def __init__(
        self,
        outputs: TensorLike,
        likelihood: Likelihood,
        *,
        weights: TensorLike = None,
        mask: TensorLike = None,
    ) -> None:
        if not isinstance(likelihood, Likelihood):
            rule = "a `tfp_bdl.likelihoods.Likelihood`"
            raise TypeError(checks.message("likelihood", rule, likelihood))
        self.outputs = np.asarray(outputs)
        if self.outputs.ndim < 2 or not self.outputs.size:
            rule = "[draws, examples, ...], and not empty"
            raise ValueError(checks.message("outputs.shape", rule, self.outputs.shape))
        self.likelihood = likelihood
        self.weights = normalize_weights(weights, len(self.outputs))
        self.mask = mask

    def __repr__(self) -> str:
        draws, examples = self.outputs.shape[:2]
        return f"Prediction(task={self.task!r}, draws={draws}, examples={examples})"

    @functools.cached_property
    def task(self) -> str:
        """`"categorical"`, `"binary"` (also multi-label) or `"regression"` (also counts)."""
        if self.outputs.shape[:2] != (1, 1):
            return Prediction(self.outputs[:1, :1], self.likelihood).task
        if isinstance(self._components, tfd.Categorical | tfd.OneHotCategorical):
            return "categorical"
        return "binary" if isinstance(self._components, tfd.Bernoulli) else "regression"

    @property
    def distribution(self) -> tfd.MixtureSameFamily:
        """The TFP mixture, with a batch axis of examples and all of an example's outputs joint.

        As any TFP distribution, it broadcasts targets and knows no mask; `log_prob` does neither.
        """
        outputs = _scoring.cast_outputs(self.likelihood, self.outputs.swapaxes(0, 1))
        components = self.likelihood.distribution(outputs)
        if components.batch_shape[:2] != outputs.shape[:2]:
            raise ValueError(
                "The likelihood's `distribution` must keep any leading axes, as `outputs[..., 0]` "
                f"does. Received: batch shape {components.batch_shape} from {outputs.shape}"
            )
        if components.batch_shape.rank > 2:
            components = tfd.Independent(components, components.batch_shape.rank - 2)
        mixing = tfd.Categorical(probs=tf.cast(self.weights, outputs.dtype))
        return tfd.MixtureSameFamily(mixing, components)

    def log_prob(self, y: TensorLike) -> np.ndarray:
        """The log predictive density of each example's targets, jointly over its outputs.

        Args:
            y: The targets of this head, as the likelihood takes them. Masked steps count for
                nothing.

        Returns:
            `[examples]`, in nats.

        Raises:
            ValueError: If the targets have the wrong shape, or one is invalid.
        """
        return special.logsumexp(self._log_likelihoods(y), axis=0, b=self.weights[:, np.newaxis])

    def mean(self) -> np.ndarray:
        """The mixture's mean.

        Returns:
            For regression, the predictive mean of each target. For a classifier, the class
            probabilities.
        """
        return self._by_block(lambda part: part._average(part._means))

    def stddev(self) -> np.ndarray:
        """The spread about `mean()`, in its shape.

        Returns:
            For regression, the predictive standard deviation, noise included. For a classifier,
            each probability's standard deviation across the draws.
        """
        if self.task == "regression":
            return self._by_block(lambda part: np.sqrt(part.epistemic() + part.aleatoric()))
        return self._by_block(lambda part: np.sqrt(part._variance_of_means()))

    def epistemic(self) -> np.ndarray:
        """The uncertainty that more data would remove: how far the draws disagree.

        Returns:
            For regression, the variance of the draws' means. For a classifier, the mutual
            information between each label and the draw, in nats.
        """
        if self.task == "regression":
            return self._by_block(Prediction._variance_of_means)
        return self._by_block(
            lambda part: np.maximum(part._entropy(part.mean()) - part.aleatoric(), 0)
        )

    def aleatoric(self) -> np.ndarray:
        """The uncertainty that more data would not remove: the noise in the targets.

        Returns:
            For regression, the noise's variance. For a classifier, each label's entropy in nats.
            Both are averaged over the draws.
        """
        return self._by_block(Prediction._mean_noise)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval of each output, from the mixture's own quantiles.

        For a classifier it is the interval of each probability over the draws.

        Args:
            level: The probability that it holds, in (0, 1).

        Returns:
            `(low, high)`, each in the shape of `mean()`.
        """
        level = checks.fraction("level", level, zero=False, one=False)
        return (
            self._by_block(lambda part: part._quantile((1 - level) / 2)),
            self._by_block(lambda part: part._quantile((1 + level) / 2)),
        )

    def _blocks(self) -> Iterator[tuple[slice, "Prediction"]]:
        """The prediction for a few examples at a time. A small one is its own only block."""
        size = max(BLOCK_BYTES // self.outputs[:, 0].nbytes, 1)
        if size >= self.outputs.shape[1]:
            yield slice(None), self
            return
        for start in range(0, self.outputs.shape[1], size):
            rows = slice(start, start + size)
            mask = None if self.mask is None else self.mask[rows]
            outputs = self.outputs[:, rows]
            yield rows, Prediction(outputs, self.likelihood, weights=self.weights, mask=mask)

    def _by_block(self, summary: Callable[["Prediction"], np.ndarray]) -> np.ndarray:
        return self._joined((rows, summary(part)) for rows, part in self._blocks())

    def _joined(self, parts: Iterator[tuple[slice, np.ndarray]]) -> np.ndarray:
        rows, first = next(parts)
        whole = np.empty((self.outputs.shape[1], *first.shape[1:]), first.dtype)
        whole[rows] = first
        for rows, values in parts:
            whole[rows] = values
        return whole

    def _with_targets(
        self, y: tf.Tensor, score: Callable[["Prediction", tf.Tensor], np.ndarray]
    ) -> np.ndarray:
        """`y` is from `_read_targets`."""
        return self._joined((rows, score(part, y[rows])) for rows, part in self._blocks())

    def _mean_noise(self) -> np.ndarray:
        if self.task == "regression":
            return self._average(self._per_draw(self._components.variance()))
        return self._average(self._entropy(self._means))

    @property
    def _flat_outputs(self) -> tf.Tensor:
        # Draws and examples share an axis, so the likelihood sees the rank that it trained with.
        return _scoring.cast_outputs(
            self.likelihood, self.outputs.reshape(-1, *self.outputs.shape[2:])
        )

    @functools.cached_property
    def _components(self) -> tfd.Distribution:
        distribution = self.likelihood.distribution(self._flat_outputs)
        while isinstance(distribution, tfd.Independent):
            distribution = distribution.distribution
        return distribution

    @functools.cached_property
    def _means(self) -> np.ndarray:
        if self.task == "regression":
            return self._per_draw(self._components.mean())
        return self._per_draw(self._components.probs_parameter())

    def _per_draw(self, flat: tf.Tensor) -> np.ndarray:
        return np.asarray(flat).reshape(*self.outputs.shape[:2], *flat.shape[1:])

    def _for_each_draw(self, values: TensorLike) -> tf.Tensor:
        return tf.tile(values, [len(self.outputs)] + [1] * (len(values.shape) - 1))

    def _average(self, per_draw: np.ndarray) -> np.ndarray:
        return np.einsum("s,s...->...", self.weights, per_draw)

    def _variance_of_means(self) -> np.ndarray:
        return self._average(np.square(self._means - self.mean()))

    def _entropy(self, probabilities: np.ndarray) -> np.ndarray:
        return entropy_of(probabilities, is_binary=self.task == "binary")

    def _read_targets(self, y: TensorLike) -> tf.Tensor:
        """Checked against one draw, so that an error shows the shapes that the user knows."""
        y = arrays.as_arrays("y", y)
        if not isinstance(y, np.ndarray):
            raise TypeError(checks.message("y", "the targets of one head", type(y)))
        return _scoring.read_targets(self.likelihood, y, self.outputs[0], self.mask)

    def _log_likelihoods(self, y: TensorLike) -> np.ndarray:
        """`[draws, examples]`."""
        y = self._read_targets(y)
        return self._with_targets(y, lambda part, y: part._log_densities(y).T).T

    def _log_densities(self, y: tf.Tensor) -> np.ndarray:
        mask = None if self.mask is None else self._for_each_draw(self.mask)
        log_prob = _scoring.log_probs(
            self.likelihood, self._for_each_draw(y), self._flat_outputs, mask
        )
        return self._per_draw(_targets.sum_per_example(log_prob)).astype(np.float64)

    def _cdf(self, values: TensorLike) -> np.ndarray:
        values = self._for_each_draw(tf.cast(values, self._components.dtype))
        return self._average(self._per_draw(self._components.cdf(values)))

    def _tail_probabilities(self, y: TensorLike) -> tuple[np.ndarray, np.ndarray]:
        """P(Y <= y) and P(Y < y)."""
        y = self._read_targets(y)
        at_most = self._with_targets(y, Prediction._cdf)
        if isinstance(next(self._blocks())[1]._components, _COUNTS):
            return at_most, self._with_targets(y, lambda part, y: part._cdf(y - 1))
        return at_most, at_most

    def _quantile(self, probability: float) -> np.ndarray:
        if self.task != "regression":
            order = np.argsort(self._means, axis=0)
            rank = (np.cumsum(self.weights[order], axis=0) < probability - 1e-12).sum(axis=0)
            draw = np.take_along_axis(order, rank[np.newaxis], axis=0)
            return np.take_along_axis(self._means, draw, axis=0)[0]
        centre = np.nan_to_num(self.mean(), posinf=0, neginf=0)
        width = np.nan_to_num(self.stddev(), nan=1, posinf=1) + 1e-30
        if isinstance(self._components, _COUNTS):
            return np.floor(
                _invert(lambda v: self._cdf(np.floor(v)), probability, centre, width) + 0.25
            )
        return _invert(self._cdf, probability, centre, width)


# What other rooms may ask of a prediction. As methods, these would be public API.


def draw_means(prediction: Prediction) -> np.ndarray:
    """Each draw's means or class probabilities, `[draws, examples, ...]`."""
    return prediction._by_block(lambda part: part._means.swapaxes(0, 1)).swapaxes(0, 1)


def draw_log_likelihoods(prediction: Prediction, y: TensorLike) -> np.ndarray:
    """`[draws, examples]`."""
    return prediction._log_likelihoods(y)


def tail_probabilities(prediction: Prediction, y: TensorLike) -> tuple[np.ndarray, np.ndarray]:
    """P(Y <= y) and P(Y < y) under the mixture."""
    return prediction._tail_probabilities(y)


def entropy_of(probabilities: np.ndarray, *, is_binary: bool) -> np.ndarray:
    probabilities = np.clip(probabilities, 0, 1, dtype=np.float64)
    if is_binary:
        return special.entr(probabilities) + special.entr(1 - probabilities)
    return special.entr(probabilities).sum(axis=-1)


def normalize_weights(weights: TensorLike, count: int) -> np.ndarray:
    values = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    is_usable = values.shape == (count,) and np.isfinite(values).all() and values.min() >= 0
    if not is_usable or values.sum() == 0:
        rule = f"{count} finite numbers >= 0, one per draw and not all zero"
        raise ValueError(checks.message("weights", rule, weights))
    return values / values.sum()


def _invert(
    cdf: Callable[[np.ndarray], np.ndarray], target: float, centre: np.ndarray, width: np.ndarray
) -> np.ndarray:
    """The least value where `cdf` reaches `target`, by bisection, which also suits a staircase."""
    for _ in range(200):
        is_short = (cdf(centre - width) >= target) | (cdf(centre + width) < target)
        if not is_short.any():
            break
        width = np.where(is_short, 2 * width, width)
    else:
        raise ValueError(f"`level` is too close to 1 for the outputs' precision: {target=}")
    low, high = centre - width, centre + width
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_below = cdf(middle) < target
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    return high
