"""`Prediction`, the mixture over a posterior's draws, and its comparison with targets."""

# ruff: noqa: SLF001

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from scipy import special

from tfp_bdl._backend import ops, randomness, tfd
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import Tensor, TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import _likelihood, _targets
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._likelihood import Likelihood, cast_outputs, distribution_at
from tfp_bdl.likelihoods._mixture import Mixture

BLOCK_BYTES = 2 * 2**20  # The outputs summarised at once. A summary takes many times that memory.
_BLOCKS_PER_CDF = 4  # A CDF takes this many times more again.
_BLOCKS_PER_COUNT_CDF = 64  # A count's CDF is a quadrature, which is fastest within the cache.
_CDFS_PER_CRPS = 2
_PANEL_BYTES = 2048  # What the integral of a score holds for each target.
_LEAST_CRPS_IN_FLOAT32 = 1e-3  # As a share of the target.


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

    `len(prediction)` counts the examples, and `prediction[rows]` is the prediction of some of them.

    Args:
        outputs: The model's raw outputs, `[draws, examples, ...]`.
        likelihood: The likelihood that turns the outputs into distributions.
        weights: Each draw's share of the mixture (not the network's weights). The shares are
            normalised, and are equal by default.
        mask: `[examples, ...]`, False at padded steps. No score counts those steps.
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
        self.weights = checks.shares(weights, len(self.outputs))
        self.mask = mask

    def __repr__(self) -> str:
        draws, examples = self.outputs.shape[:2]
        return f"Prediction(task={self.task!r}, draws={draws}, examples={examples})"

    def __len__(self) -> int:
        return int(self.outputs.shape[1])

    def __getitem__(self, rows: int | slice | TensorLike) -> Self:
        """The prediction of some examples.

        Args:
            rows: A position, a slice, a list of positions, or a boolean mask with an entry for each
                example. A pandas object is read by position. One example keeps its axis.

        Returns:
            A `Prediction` with the same draws.
        """
        index, part = _positions(rows, len(self)), copy.copy(self)
        part.outputs = self.outputs[:, index]
        part.mask = None if self.mask is None else np.asarray(self.mask)[index]
        return part

    # Unpacking must not take examples for heads, and NumPy must not take this for nested lists.
    __iter__ = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if dtype is not None and np.dtype(dtype).kind != "O":
            raise TypeError("A `Prediction` is not an array. Use a summary, such as `mean()`.")
        holder = np.empty((), object)
        holder[()] = self
        return holder

    @functools.cached_property
    def task(self) -> str:
        """`"categorical"`, `"binary"` (also multi-label) or `"regression"` (also counts)."""
        try:
            return self._first_distribution().task
        except NotImplementedError:  # A likelihood with only a `log_prob` can still be scored.
            return "regression"

    @property
    def distribution(self) -> TfpDistribution:
        """The mixture as a TFP distribution, with a batch axis of examples and joint outputs.

        Like any TFP distribution, it broadcasts targets and ignores the mask, which
        `Prediction.log_prob` does not. Its samples pick a separate draw for each example, whereas
        `Prediction.sample` uses one draw for all the examples.
        """
        outputs = ops.for_tfp(cast_outputs(self.likelihood, self.outputs.swapaxes(0, 1)))
        components = distribution_at(self.likelihood, outputs).to_tfp()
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
        per_draw = Scorer(self, y).log_likelihoods()
        return special.logsumexp(per_draw, axis=0, b=self.weights[:, np.newaxis])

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
            level: The probability that the interval contains the target, in (0, 1).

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
        """Joint samples of the targets, with their noise.

        Each sample uses one draw of the weights for all the examples, so the samples give the
        distribution of a sum or a maximum over examples.

        Args:
            num_samples: The number of samples.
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
            distribution = distribution_at(self.likelihood, _join_draws(outputs))
            key = ops.cast(rng.integers(2**31, size=2), "int32")
            flat = np.asarray(randomness.sample(distribution, key))
            parts.append(flat.reshape(*outputs.shape[:2], *flat.shape[1:]))
        return np.concatenate(parts)

    def _first_distribution(self) -> Distribution:
        with _numpy_if_possible(self.likelihood):
            return distribution_at(self.likelihood, self.outputs[0, :1])

    @property
    def _blocks_per_cdf(self) -> int:
        return _BLOCKS_PER_COUNT_CDF if self._first_distribution().is_discrete else _BLOCKS_PER_CDF

    def _by_block(self, summary: Callable[[slice], np.ndarray], finer: int = 1) -> np.ndarray:
        """Applies `summary` to one block of examples at a time, and joins the results."""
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

    def _of_rows(
        self, method: Callable[..., Tensor], rows: slice, *args: Any, dtype: str = "float64"
    ) -> np.ndarray:
        """A method of the `Mixture` of some examples, computed in `dtype`."""
        with _numpy_if_possible(self.likelihood):
            outputs = ops.convert(_join_draws(self.outputs[:, rows]))
            mixture = Mixture.of(self.likelihood, outputs, ops.cast(self.weights, dtype))
            return np.array(method(mixture, *args))

    def _quantiles(self, probabilities: list[float]) -> np.ndarray:
        """`[probabilities, examples, ...]`."""

        def of_mixture(rows: slice) -> np.ndarray:
            return self._of_rows(Mixture.quantiles, rows, probabilities)

        def over_draws(rows: slice) -> np.ndarray:
            means = self._of_rows(Mixture.draw_means, rows)
            order = np.argsort(means, axis=1)
            shares = np.cumsum(self.weights[order], axis=1)
            ranks = np.stack([(shares < each - 1e-12).sum(axis=1) for each in probabilities], 1)
            return np.take_along_axis(means, np.take_along_axis(order, ranks, axis=1), axis=1)

        summary = of_mixture if self.task == "regression" else over_draws
        return self._by_block(summary, self._blocks_per_cdf * len(probabilities)).swapaxes(0, 1)

    def _crps(self, y: np.ndarray) -> np.ndarray:
        """The score of each target. `y` is finite, and has the shape of the mean."""
        is_built_in = _likelihood.has_built_in_formulas(self.likelihood)
        if is_built_in and self.outputs.ndim > 3:  # One image could exceed a block.
            outputs = self.outputs.reshape(len(self.outputs), -1, self.outputs.shape[-1])
            flat = Prediction(outputs, self.likelihood, weights=self.weights)
            return flat._crps(y.reshape(len(flat), -1)).reshape(y.shape)
        may_round = is_built_in and self.outputs.dtype != np.float64
        may_round &= not self._first_distribution().is_discrete

        def of_rows(rows: slice) -> np.ndarray:
            if may_round:  # It is three times as fast, and exact enough unless a score is tiny.
                found = self._of_rows(Mixture.crps, rows, y[rows], dtype="float32")
                if (found > _LEAST_CRPS_IN_FLOAT32 * np.maximum(np.abs(y[rows]), 1e-9)).all():
                    return found
            return self._of_rows(Mixture.crps, rows, y[rows])

        size = self.outputs[:, 0].nbytes
        panels = -(-_PANEL_BYTES * y[0].size // size)
        return self._by_block(of_rows, max(_CDFS_PER_CRPS * self._blocks_per_cdf, panels))

    def _targets_as_arrays(self, y: TensorLike, sample_weight: TensorLike) -> tuple[Any, Any]:
        return arrays.as_targets(y, sample_weight)


class ModelPrediction(Prediction):
    """A posterior's prediction for one head, which knows what the model's targets must be like.

    Attributes:
        columns: The labels of the frame that held the targets in training, under `"y"`.
        mask_lost_in: Where the model lost its padding mask, if it did.
    """

    def __init__(
        self, *args: Any, columns: arrays.Columns, mask_lost_in: str | None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.columns, self.mask_lost_in = columns, mask_lost_in

    def _targets_as_arrays(self, y: TensorLike, sample_weight: TensorLike) -> tuple[Any, Any]:
        y, sample_weight = arrays.as_targets(y, sample_weight, self.columns)
        _targets.require_mask(self.mask_lost_in, sample_weight)
        return y, sample_weight


class Scorer:
    """A prediction together with its targets. Every score reads the targets through this class.

    Attributes:
        prediction: The prediction of one head.
        y: The targets as an array, with a data frame's columns in the order of training.
        sample_weight: The weights as an array, in that order too; or None.
    """

    def __init__(
        self, prediction: Prediction, y: TensorLike, sample_weight: TensorLike = None
    ) -> None:
        self.prediction, self._likelihood = prediction, prediction.likelihood
        self.y, self.sample_weight = prediction._targets_as_arrays(y, sample_weight)
        if not isinstance(self.y, np.ndarray):
            raise TypeError(checks.message("y", "the targets of one head", type(self.y)))
        with ops.in_numpy():
            self._weights = _targets.combine_weights(prediction.mask, self.sample_weight)
        self._first_draw = prediction.outputs[0]

    def log_likelihoods(self) -> np.ndarray:
        """`[draws, examples]`, with each target's term multiplied by its weight."""
        y, weights, outputs = self.y, self._weights, self.prediction.outputs
        draws, examples = outputs.shape[:2]

        def for_each_draw(values: np.ndarray) -> Tensor:
            return ops.tile(values, [draws] + [1] * (values.ndim - 1))

        def of_rows(rows: slice) -> np.ndarray:
            own = None if weights is None else for_each_draw(weights[rows])
            block = cast_outputs(self._likelihood, _join_draws(outputs[:, rows]))
            terms = _likelihood.log_probs(self._likelihood, for_each_draw(y[rows]), block, own)
            return np.asarray(_targets.sum_per_example(terms), np.float64).reshape(draws, -1).T

        try:
            if len(y) != examples:
                raise ValueError(checks.message("len(y)", f"the {examples} examples", len(y)))
            return self.prediction._by_block(of_rows).T
        except ValueError as error:
            fault = error
        # On one draw the same error is raised with the shapes that the user knows.
        _likelihood.log_probs(self._likelihood, y, self._first_draw, weights)
        raise fault

    def checked_targets(self) -> np.ndarray:
        """The labels, or the real targets in the shape of the mean. An invalid one raises."""
        arguments = self._likelihood, self.y, self._first_draw, self._weights
        with _numpy_if_possible(self._likelihood):
            return np.array(_likelihood.read_targets(*arguments))

    def real_targets(self) -> np.ndarray:
        """The targets in float64 and the shape of the mean. They may lie outside the support."""
        with _numpy_if_possible(self._likelihood):
            distribution = distribution_at(self._likelihood, self._first_draw)
            is_read = _targets.is_read(self._weights)
            y = self._likelihood._observed_values(self.y, "float64", distribution, is_read)
            return np.array(_targets.reshape(y, *distribution.target_shape()))

    def tail_probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """P(Y <= y) and P(Y < y) under the mixture."""
        y = self.checked_targets()

        def of_rows(rows: slice) -> np.ndarray:
            return self.prediction._of_rows(Mixture.tail_probabilities, rows, y[rows])

        tails = self.prediction._by_block(of_rows, self.prediction._blocks_per_cdf)
        return tails[:, 0], tails[:, 1]

    def crps(self) -> np.ndarray:
        """The continuous ranked probability score of each target; arbitrary for an unread one."""
        y = self.real_targets()
        with ops.in_numpy():
            is_read = _targets.is_read(self._weights)
            y = _targets.fill_unread(y, is_read)
            _targets.require(y, np.isfinite(y), "finite")
        return self.prediction._crps(y)

    def targets_are_draws(self) -> bool:
        """Whether the mean and the intervals describe these targets, judged on one draw.

        They do not if the targets are censored, or if a user's `log_prob` transforms them.
        """
        likelihood, y, weights = self._likelihood, self.y, self._weights
        if _likelihood.takes_draws(likelihood):
            return True
        outputs, is_read = cast_outputs(likelihood, self._first_draw), _targets.is_read(weights)
        try:
            plain = Likelihood._score(likelihood, y, outputs, likelihood._distribution_at, is_read)
        except (ValueError, NotImplementedError):
            return False
        plain = _targets.sum_per_example(_targets.weighted(plain, weights))
        own = _targets.sum_per_example(likelihood._weighted_log_prob(y, outputs, weights))
        return np.allclose(plain, own, rtol=1e-4, atol=1e-5)


def class_probabilities(prediction: Prediction) -> np.ndarray:
    """`[examples, ..., classes]`, for a binary label too."""
    return prediction._summary(Mixture.class_probabilities)


def draw_means(prediction: Prediction) -> np.ndarray:
    """Each draw's means or class probabilities, `[draws, examples, ...]`."""
    return prediction._summary(Mixture.draw_means).swapaxes(0, 1)


@contextlib.contextmanager
def _numpy_if_possible(likelihood: Likelihood) -> Iterator[None]:
    """Built-in formulas run in NumPy, which has float64 and needs no trace. TFP's cannot."""
    is_built_in = _likelihood.has_built_in_formulas(likelihood)
    # NumPy would warn of the branch that a `where` discards.
    with ops.in_numpy() if is_built_in else contextlib.nullcontext(), np.errstate(all="ignore"):
        yield


def _positions(rows: Any, count: int) -> slice | np.ndarray:
    """An index that keeps the examples' axis, and at least one example."""
    index = rows if isinstance(rows, slice) else np.asarray(rows)
    if isinstance(index, np.ndarray):
        is_mask = index.dtype == bool and index.ndim == 1
        is_positions = index.ndim <= 1 and (index.dtype.kind in "iu" or not index.size)
        if isinstance(rows, tuple) or not (is_mask or is_positions):
            rule = "a position, a slice, a list of positions or a boolean mask of the examples"
            raise TypeError(checks.message("rows", rule, rows))
        index = np.atleast_1d(index if is_mask else index.astype(int))
    if not np.arange(count)[index].size:
        raise ValueError(checks.message("rows", "at least one example", rows))
    return index


def _join_draws(outputs: np.ndarray) -> np.ndarray:
    """Puts draws and examples on one axis, so the likelihood sees the rank that it trained with."""
    return outputs.reshape(-1, *outputs.shape[2:])
