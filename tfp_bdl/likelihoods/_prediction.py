"""The predictive distribution: a mixture with a component per draw."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from tfp_bdl._backend import ops, randomness, tfd
from tfp_bdl._base import Distribution, Nest, Tensor, TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import _likelihood, _mixture, _targets
from tfp_bdl.likelihoods._likelihood import Likelihood
from tfp_bdl.likelihoods._mixture import Levels, Mixture

# MERGED _prediction

# ruff: noqa: SLF001


BLOCK_BYTES = 2 * 2**20  # Of the outputs that are summarised at once, which takes many times that.
_BLOCKS_PER_CDF = 16  # A CDF takes that many times more again.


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
        try:
            return _likelihood.law_at(self.likelihood, self.outputs[0, :1]).task
        except NotImplementedError:  # A likelihood with only a `log_prob` can still be scored.
            return "regression"

    @property
    def distribution(self) -> Distribution:
        """The TFP mixture, with a batch axis of examples and all of an example's outputs joint.

        As any TFP distribution, it broadcasts targets and knows no mask; `log_prob` does neither.
        Its samples pick a draw for each example; those of `sample` are joint.
        """
        outputs = _likelihood.cast_outputs(self.likelihood, self.outputs.swapaxes(0, 1))
        components = _likelihood.law_at(
            self.likelihood, outputs := ops.for_tfp(outputs)
        ).distribution()
        if components.batch_shape[:2] != outputs.shape[:2]:
            raise ValueError(
                "The likelihood's `distribution` must keep any leading axes, as `outputs[..., 0]` "
                f"does. Received: batch shape {components.batch_shape} from {outputs.shape}"
            )
        if len(components.batch_shape) > 2:
            components = tfd.Independent(components, len(components.batch_shape) - 2)
        mixing = tfd.Categorical(probs=ops.cast(self.weights, outputs.dtype))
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
        return self._summary(Mixture.mean)

    def stddev(self) -> np.ndarray:
        """The spread about `mean()`, in its shape.

        Returns:
            For regression, the predictive standard deviation, noise included. For a classifier,
            each probability's standard deviation across the draws.
        """
        return self._summary(Mixture.stddev)

    def epistemic(self) -> np.ndarray:
        """The uncertainty that more data would remove: how far the draws disagree.

        Returns:
            For regression, the variance of the draws' means. For a classifier, the mutual
            information between each label and the draw, in nats.
        """
        return self._summary(Mixture.epistemic)

    def aleatoric(self) -> np.ndarray:
        """The uncertainty that more data would not remove: the noise in the targets.

        Returns:
            For regression, the noise's variance. For a classifier, each label's entropy in nats.
            Both are averaged over the draws.
        """
        return self._summary(Mixture.aleatoric)

    def interval(self, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval of each output, from the mixture's own quantiles.

        For a classifier it is the interval of each probability over the draws.

        Args:
            level: The probability that it holds, in (0, 1).

        Returns:
            `(low, high)`, each in the shape of `mean()`.

        Raises:
            NotImplementedError: If the distribution of a likelihood of your own has no CDF, or one
                that disagrees with its samples.
        """
        level = checks.fraction("level", level, zero=False, one=False)
        low, high = self._quantiles([(1 - level) / 2, (1 + level) / 2])
        return low, high

    def quantile(self, q: TensorLike) -> np.ndarray:
        """The least value of each output at which the mixture's CDF reaches `q`.

        For a classifier it is the quantile of each probability over the draws.

        Args:
            q: A probability in (0, 1), or an array of them.

        Returns:
            An array with the axes of `q`, and then those of `mean()`.
        """
        levels = [checks.fraction("q", each, zero=False, one=False) for each in np.ravel(q)]
        if not levels:
            raise ValueError(checks.message("q", "at least one probability", q))
        found = self._quantiles(levels)
        return found.reshape(*np.shape(q), *found.shape[1:])

    def sample(self, num_samples: int, *, seed: int | None = None) -> np.ndarray:
        """Joint samples of the targets, noise included: one draw serves all of a sample's examples.

        So they give the distribution of a sum or a maximum over examples.

        Args:
            num_samples: How many.
            seed: Sets the choice of draws, and the noise.

        Returns:
            `[samples, examples, ...]`. For a classifier they are labels.
        """
        rng, parts = np.random.default_rng(checks.seed(seed)), []
        count = checks.integer("num_samples", num_samples)
        draws = rng.choice(len(self.outputs), count, p=self.weights)
        size = max(BLOCK_BYTES // self.outputs[0].nbytes, 1)
        for start in range(0, count, size):
            outputs = self.outputs[draws[start : start + size]]
            law = _likelihood.law_at(self.likelihood, self._flattened(outputs))
            flat = np.asarray(
                randomness.sample(law, ops.cast(rng.integers(2**31, size=2), "int32"))
            )
            parts.append(flat.reshape(*outputs.shape[:2], *flat.shape[1:]))
        return np.concatenate(parts)

    def _by_block(self, summary: Callable[[slice], np.ndarray], finer: int = 1) -> np.ndarray:
        """A summary of some rows, for all of them, a few at a time."""
        examples = self.outputs.shape[1]
        size = max(BLOCK_BYTES // (finer * self.outputs[:, 0].nbytes), 1)
        first = summary(slice(size))
        if size >= examples:
            return first
        whole = np.empty((examples, *first.shape[1:]), first.dtype)
        whole[:size] = first
        for start in range(size, examples, size):
            whole[start : start + size] = summary(slice(start, start + size))
        return whole

    def _summary(self, method: Callable[..., Tensor]) -> np.ndarray:
        return self._by_block(lambda rows: self._of_rows(method, rows))

    def _of_rows(self, method: Callable[..., Tensor], rows: slice, *args: Nest) -> np.ndarray:
        outputs = self.outputs[:, rows]
        return _mixture.summarise(method, self.likelihood, outputs, self.weights, *args)

    def _flattened(self, outputs: np.ndarray) -> Tensor:
        # Draws and examples share an axis, so the likelihood sees the rank that it trained with.
        return _likelihood.cast_outputs(self.likelihood, outputs.reshape(-1, *outputs.shape[2:]))

    def _weigh(self, y: TensorLike, sample_weight: TensorLike) -> tuple[np.ndarray, Any]:
        """One head's targets, and their weights with the padding's among them, or None."""
        y, sample_weight = arrays.as_targets(y, sample_weight)
        if not isinstance(y, np.ndarray):
            raise TypeError(checks.message("y", "the targets of one head", type(y)))
        return y, _targets.combine_weights(self.mask, sample_weight)

    def _read_targets(self, y: TensorLike, sample_weight: TensorLike = None) -> Tensor:
        y, weights = self._weigh(y, sample_weight)
        return _likelihood.read_targets(self.likelihood, y, self.outputs[0], weights)

    def _log_likelihoods(self, y: TensorLike, sample_weight: TensorLike = None) -> np.ndarray:
        """`[draws, examples]`."""
        (y, weights), (draws, examples) = self._weigh(y, sample_weight), self.outputs.shape[:2]

        def for_each_draw(values: TensorLike) -> Tensor:
            return ops.tile(values, [draws] + [1] * (len(values.shape) - 1))

        def of_rows(rows: slice) -> np.ndarray:
            own = None if weights is None else for_each_draw(weights[rows])
            outputs = self._flattened(self.outputs[:, rows])
            log_prob = _likelihood.log_probs(self.likelihood, for_each_draw(y[rows]), outputs, own)
            return np.asarray(_targets.sum_per_example(log_prob), np.float64).reshape(draws, -1).T

        try:
            if len(y) != examples:
                raise ValueError(checks.message("len(y)", f"the {examples} examples", len(y)))
            return self._by_block(of_rows).T
        except ValueError as error:
            fault = error
        # For one draw, the same fault shows in the shapes that the user knows.
        _likelihood.log_probs(self.likelihood, y, self.outputs[0], weights)
        raise fault

    def _tail_probabilities(
        self, y: TensorLike, sample_weight: TensorLike = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """P(Y <= y) and P(Y < y)."""
        y = self._read_targets(y, sample_weight)
        tails = self._by_block(
            lambda rows: self._of_rows(Mixture.tail_probabilities, rows, y[rows]), _BLOCKS_PER_CDF
        )
        return tails[:, 0], tails[:, 1]

    def _quantiles(self, probabilities: list[float]) -> np.ndarray:
        """`[probabilities, examples, ...]`."""
        levels = Levels.of(probabilities, "float64")

        def of_mixture(rows: slice) -> np.ndarray:
            return self._of_rows(Mixture.quantiles, rows, levels)

        def over_draws(rows: slice) -> np.ndarray:
            means = self._of_rows(Mixture.draw_means, rows)
            order = np.argsort(means, axis=1)
            shares = np.cumsum(self.weights[order], axis=1)
            ranks = np.stack([(shares < each - 1e-12).sum(axis=1) for each in probabilities], 1)
            return np.take_along_axis(means, np.take_along_axis(order, ranks, axis=1), axis=1)

        summary = of_mixture if self.task == "regression" else over_draws
        return self._by_block(summary, _BLOCKS_PER_CDF * len(probabilities)).swapaxes(0, 1)


# What other rooms may ask of a prediction. As methods, these would be public API.


def draw_means(prediction: Prediction) -> np.ndarray:
    """Each draw's means or class probabilities, `[draws, examples, ...]`."""
    return prediction._summary(Mixture.draw_means).swapaxes(0, 1)


def draw_log_likelihoods(
    prediction: Prediction, y: TensorLike, sample_weight: TensorLike = None
) -> np.ndarray:
    """`[draws, examples]`, with each target's times its weight."""
    return prediction._log_likelihoods(y, sample_weight)


def tail_probabilities(
    prediction: Prediction, y: TensorLike, sample_weight: TensorLike = None
) -> tuple[np.ndarray, np.ndarray]:
    """P(Y <= y) and P(Y < y) under the mixture."""
    return prediction._tail_probabilities(y, sample_weight)


def checked_targets(
    prediction: Prediction, y: TensorLike, sample_weight: TensorLike = None
) -> np.ndarray:
    """Labels, or real targets in the shape of the mean."""
    return np.array(prediction._read_targets(y, sample_weight))


def real_targets(
    prediction: Prediction, y: TensorLike, sample_weight: TensorLike = None
) -> np.ndarray:
    """To measure the mean against: in its shape, and in float64."""
    y, weights = prediction._weigh(y, sample_weight)
    return np.array(
        _likelihood.real_targets(prediction.likelihood, y, prediction.outputs[0], weights)
    )


def scores_as_draws(prediction: Prediction, y: TensorLike, sample_weight: TensorLike) -> bool:
    """Whether the mean and the intervals are of these targets, as far as one draw shows."""
    if _likelihood.takes_draws(prediction.likelihood):
        return True
    y, weights = prediction._weigh(y, sample_weight)
    return _likelihood.scores_as_draws(prediction.likelihood, y, prediction.outputs[0], weights)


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


# MERGED _model_prediction:
# A prediction that knows what its model's targets must be like.


class ModelPrediction(Prediction):
    """What a posterior gives for one head.

    Attributes:
        columns: The labels of the frame that held its targets in training, under `"y"`.
        mask_lost_in: Where the model lost its padding mask, if it did.
    """

    def __init__(
        self, *args: Any, columns: arrays.Columns, mask_lost_in: str | None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.columns, self.mask_lost_in = columns, mask_lost_in

    def _weigh(self, y: TensorLike, sample_weight: TensorLike) -> tuple[np.ndarray, Any]:
        return super()._weigh(*targets_for(self, y, sample_weight))


def targets_for(prediction: Any, y: TensorLike, sample_weight: TensorLike) -> tuple[Any, Any]:
    """Targets and weights as arrays, to score a prediction or an array of probabilities with."""
    if not isinstance(prediction, ModelPrediction):
        return arrays.as_targets(y, sample_weight)
    y, sample_weight = arrays.as_targets(y, sample_weight, prediction.columns)
    _targets.require_mask(prediction.mask_lost_in, sample_weight)
    return y, sample_weight
