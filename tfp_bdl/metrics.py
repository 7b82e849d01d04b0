"""Scores of a `Prediction`.

The scores of classifiers also take an array of probabilities, so that you can compare any model.
Its shape is `[examples, ..., classes]`; for two classes it may be `[examples]` or `[examples, 1]`.
Per-pixel, per-step and multi-label targets count one by one, except in `nll`. Masked steps do not
count.

>>> import tfp_bdl as bdl
>>> probabilities, y = [[0.9, 0.1], [0.3, 0.7]], [0, 0]
>>> bdl.metrics.accuracy(probabilities, y), round(bdl.metrics.nll(probabilities, y), 3)
(0.5, 0.655)
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import special, stats

from tfp_bdl import likelihoods
from tfp_bdl._backend import ops
from tfp_bdl._base import TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import Prediction, Scorer

__all__ = [
    "accuracy",
    "brier_score",
    "calibration_error",
    "crps",
    "entropy",
    "interval_coverage",
    "mutual_information",
    "nll",
    "ood_auroc",
    "rmse",
    "top_k_accuracy",
]

NUM_BINS = 15
NOTHING_TO_SCORE = "There is nothing to score: every target is padding, or has a weight of 0."

PredictionOrProbabilities: TypeAlias = Prediction | TensorLike


def nll(
    prediction: PredictionOrProbabilities, y: TensorLike, *, sample_weight: TensorLike = None
) -> float:
    """The mean over examples of the negative log predictive density, in nats.

    Args:
        prediction: Any `Prediction`, or class probabilities.
        y: The targets or labels.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The score, in which an example's outputs count jointly. Lower is better.
    """
    if not isinstance(prediction, Prediction):
        rows = as_classified(prediction, y, sample_weight)
        counts = arrays.example_weights(arrays.as_targets(y, sample_weight)[1])
        with np.errstate(divide="ignore"):
            total = float(rows.weights @ np.log(rows.of_label()))
        return -total / (len(prediction) if counts is None else float(counts.sum()))
    scorer = Scorer(prediction, y, sample_weight)
    counts = arrays.example_weights(scorer.sample_weight)
    per_draw = per_unit_weight(scorer.log_likelihoods(), counts)
    log_probs = special.logsumexp(per_draw, axis=0, b=prediction.weights[:, np.newaxis])
    weights = None if counts is None else _require_some(counts)
    return -float(np.average(log_probs, weights=weights))


def accuracy(
    prediction: PredictionOrProbabilities, y: TensorLike, *, sample_weight: TensorLike = None
) -> float:
    """How often the most probable class is the label.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.
        y: The labels, as integers or one-hot rows; for binary outputs, 0 or 1.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        A share from 0 to 1. Ties go to the lower class.
    """
    return top_k_accuracy(prediction, y, k=1, sample_weight=sample_weight)


def top_k_accuracy(
    prediction: PredictionOrProbabilities,
    y: TensorLike,
    k: int = 5,
    *,
    sample_weight: TensorLike = None,
) -> float:
    """How often the label is among the `k` most probable classes.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.
        y: The labels, as integers or one-hot rows; for binary outputs, 0 or 1.
        k: How many classes count as a hit.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        A share from 0 to 1. Ties go to the lower class.
    """
    rows = as_classified(prediction, y, sample_weight)
    return rows.average(rows.hits(checks.integer("k", k)))


def calibration_error(
    prediction: PredictionOrProbabilities,
    y: TensorLike,
    num_bins: int = NUM_BINS,
    *,
    sample_weight: TensorLike = None,
) -> float:
    """The expected gap between confidence and accuracy (ECE), in bins of equal width.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.
        y: The labels, as integers or one-hot rows; for binary outputs, 0 or 1.
        num_bins: The number of bins of confidence, which is the likeliest class's probability.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The mean of the bins' absolute gaps, each weighted by its size: from 0, the best, to 1.
    """
    rows = as_classified(prediction, y, sample_weight)
    gaps = rows.calibration_gaps(checks.integer("num_bins", num_bins))
    return float(np.abs(gaps).sum() / rows.weights.sum())


def brier_score(
    prediction: PredictionOrProbabilities, y: TensorLike, *, sample_weight: TensorLike = None
) -> float:
    """The squared error of the probabilities, summed over classes; `(p - y)^2` for one logit.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.
        y: The labels, as integers or one-hot rows; for binary outputs, 0 or 1.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The mean over labels: from 0, the best, to 2, or to 1 for one logit.
    """
    rows = as_classified(prediction, y, sample_weight)
    return rows.average(rows.squared_errors())


def rmse(prediction: Prediction, y: TensorLike, *, sample_weight: TensorLike = None) -> float:
    """The root mean squared error of the predictive mean.

    Args:
        prediction: A regression model's `Prediction`.
        y: The targets, shaped as `prediction.mean()` up to a last axis of length 1.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The error over all examples and outputs, in the targets' units.
    """
    scorer = Scorer(require_regression(prediction), y, sample_weight)
    return _average(np.square(prediction.mean() - scorer.real_targets()), scorer) ** 0.5


def crps(prediction: Prediction, y: TensorLike, *, sample_weight: TensorLike = None) -> float:
    """The mean continuous ranked probability score: an absolute error for whole distributions.

    It is the integral of `(F(t) - [t >= y])^2` over `t`, where `F` is the predictive CDF. It
    rewards accuracy and honest spread, and an outlier sways it less than it does `nll`. Up to 64
    normals, over all draws and components, have a closed form. Any other mixture is integrated, or
    summed for counts, to within about 0.1% for each target.

    >>> import tfp_bdl as bdl
    >>> prediction = bdl.Prediction([[[0.0]]], bdl.likelihoods.Normal(1.0))
    >>> round(bdl.metrics.crps(prediction, [0.0]), 3), round(bdl.metrics.crps(prediction, [9.0]), 3)
    (0.234, 8.436)

    Args:
        prediction: A regression model's `Prediction`, of real targets or of counts.
        y: The targets, shaped as `prediction.mean()` up to a last axis of length 1. They may lie
            outside the likelihood's support, but must not be censored.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The mean over all examples and outputs, in the targets' units. Lower is better. It is NaN if
            the integral does not converge, as with tails that are far heavier than a Cauchy's.
    """
    scorer = Scorer(require_regression(prediction), y, sample_weight)
    return _average(scorer.crps(), scorer)


def interval_coverage(
    prediction: Prediction, y: TensorLike, level: float = 0.9, *, sample_weight: TensorLike = None
) -> float:
    """The share of targets inside `prediction.interval(level)`.

    Args:
        prediction: A regression model's `Prediction`.
        y: The targets, shaped as `prediction.mean()` up to a last axis of length 1.
        level: The probability of the central interval, strictly between 0 and 1.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        A share that is near `level` if the model is calibrated.
    """
    scorer = Scorer(require_regression(prediction), y, sample_weight)
    level = checks.fraction("level", level, zero=False, one=False)
    return _average(likelihoods.interval_covers(*scorer.tail_probabilities(), level), scorer)


def entropy(prediction: PredictionOrProbabilities) -> np.ndarray:
    """The entropy of each prediction's class probabilities in nats: its total uncertainty.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.

    Returns:
        `[examples, ...]`: the probabilities' shape without the classes' axis. Binary outputs have
            no such axis, and keep their shape.
    """
    probabilities, is_binary = _class_probabilities(prediction)
    probabilities = np.clip(probabilities, 0, 1)
    if is_binary:
        return special.entr(probabilities) + special.entr(1 - probabilities)
    return special.entr(probabilities).sum(axis=-1)


def mutual_information(prediction: Prediction) -> np.ndarray:
    """The part of `entropy` that comes from the draws' disagreement, in nats.

    Args:
        prediction: A classifier's `Prediction`. Probabilities alone are not enough.

    Returns:
        `prediction.epistemic()`, shaped as `entropy` is.
    """
    _require_task(prediction, "a classifier's `Prediction`", "categorical", "binary")
    return prediction.epistemic()


def ood_auroc(
    familiar: PredictionOrProbabilities,
    unfamiliar: PredictionOrProbabilities,
    score: str | None = None,
) -> float:
    """The chance that an out-of-distribution example looks more uncertain than a familiar one.

    Args:
        familiar: The `Prediction`, or class probabilities, on data like the training data.
        unfamiliar: The same on data from elsewhere.
        score: `"entropy"` or `"epistemic"`, averaged over each example's outputs. By default the
            first for classifiers and the second for regression. The second needs a `Prediction`.

    Returns:
        The area under the ROC curve: 0.5 is chance, and 1 a perfect separation.
    """
    score = choose_score(familiar, score)
    inside, outside = (
        uncertainty_scores(prediction, score) for prediction in (familiar, unfamiliar)
    )
    wins = stats.mannwhitneyu(outside, inside, method="asymptotic").statistic
    return float(wins / (len(inside) * len(outside)))


# The rest is not public API. `Posterior.evaluate` and `plots` share it with the scores above.


class Classified(NamedTuple):
    """Class probabilities and labels, with a row for each label that has a weight."""

    probabilities: np.ndarray  # [rows, classes]
    labels: np.ndarray  # [rows]
    weights: np.ndarray  # [rows]
    is_binary: bool

    def average(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def hits(self, k: int = 1) -> np.ndarray:
        """Whether the label is among the top k. Ties go to the lower class, as in `argmax`."""
        own = self.of_label()[:, np.newaxis]
        is_lower = np.arange(self.probabilities.shape[1]) < self.labels[:, np.newaxis]
        is_ahead = (self.probabilities > own) | ((self.probabilities == own) & is_lower)
        return is_ahead.sum(axis=1) < k

    def of_label(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.labels)), self.labels]

    def squared_errors(self) -> np.ndarray:
        errors = np.square(self.probabilities).sum(axis=1) - 2 * self.of_label() + 1
        return errors / 2 if self.is_binary else errors

    def bins(self, num_bins: int) -> np.ndarray:
        """Each row's bin of confidence."""
        confidence = self.probabilities.max(axis=1)
        return np.clip(np.ceil(confidence * num_bins).astype(int) - 1, 0, num_bins - 1)

    def calibration_gaps(self, num_bins: int = NUM_BINS) -> np.ndarray:
        """Per bin of confidence, the weighted sum of confidence minus correctness."""
        gaps = self.weights * (self.probabilities.max(axis=1) - self.hits())
        return np.bincount(self.bins(num_bins), gaps, minlength=num_bins)


def as_classified(
    prediction: PredictionOrProbabilities, y: TensorLike, sample_weight: TensorLike = None
) -> Classified:
    """Checks a score's arguments, and pairs each label with its class probabilities."""
    probabilities, is_binary = _class_probabilities(prediction)
    if isinstance(prediction, Prediction):
        scorer = Scorer(prediction, y, sample_weight)
        y, sample_weight, mask = scorer.y, scorer.sample_weight, prediction.mask
    else:
        (y, sample_weight), mask = arrays.as_targets(y, sample_weight), None
    rows = classify(probabilities, y, mask, sample_weight, is_binary=is_binary)
    _require_some(rows.weights)
    return rows


def classify(
    probabilities: np.ndarray,
    y: np.ndarray,
    mask: TensorLike | None,
    sample_weight: np.ndarray | None,
    *,
    is_binary: bool,
) -> Classified:
    reader = (likelihoods.Bernoulli if is_binary else likelihoods.Categorical)(from_logits=False)
    with ops.in_numpy():
        weights = likelihoods.combine_weights(mask, sample_weight)
        labels = likelihoods.read_targets(reader, y, probabilities.astype(np.float64), weights)
    if is_binary:
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    weights = target_weights(mask, sample_weight, labels.shape)
    kept = weights > 0
    return Classified(probabilities[kept], labels[kept].astype(int), weights[kept], is_binary)


def target_weights(
    mask: TensorLike | None, sample_weight: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """The weight of each entry of an array of this shape; 0 at padding."""
    with ops.in_numpy():
        if (weights := likelihoods.combine_weights(mask, sample_weight)) is None:
            return np.ones(shape)
        return np.array(likelihoods.broadcast_weights(weights, np.empty(shape, bool)), np.float64)


def unmasked(mask: TensorLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an array of this shape are not padding."""
    return target_weights(mask, None, shape) > 0


def weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    """The sum of each value times its weight. A value of weight 0 may be NaN."""
    return float(np.sum(np.where(weights > 0, values, 0) * weights))


def per_unit_weight(log_likelihoods: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """Divides `[draws, examples]` by the examples' weights.

    An example of weight 2 counts as two examples, so its weight must be applied after the mixture
    over the draws, and not inside it.
    """
    return log_likelihoods if counts is None else log_likelihoods / np.where(counts > 0, counts, 1)


def choose_score(prediction: PredictionOrProbabilities, score: str | None) -> str:
    """The name of the uncertainty score to use: the given one, or the task's default."""
    if score is None:
        return "epistemic" if getattr(prediction, "task", None) == "regression" else "entropy"
    return checks.one_of("score", score, ("entropy", "epistemic"))


def uncertainty_scores(prediction: PredictionOrProbabilities, score: str) -> np.ndarray:
    """That score for each example, averaged over its unmasked outputs."""
    if score == "epistemic":
        _require_task(prediction, "a `Prediction`", "categorical", "binary", "regression")
    values = entropy(prediction) if score == "entropy" else prediction.epistemic()
    counts = unmasked(prediction.mask if isinstance(prediction, Prediction) else None, values.shape)
    return values.mean(axis=tuple(range(1, values.ndim)), where=counts)


def require_regression(prediction: PredictionOrProbabilities) -> Prediction:
    _require_task(prediction, "a regression model's `Prediction`", "regression")
    return prediction


def _require_task(prediction: PredictionOrProbabilities, rule: str, *tasks: str) -> None:
    if not isinstance(prediction, Prediction) or prediction.task not in tasks:
        found = prediction if isinstance(prediction, Prediction) else type(prediction)
        raise TypeError(checks.message("prediction", f"{rule} for this score", found))


def _class_probabilities(prediction: PredictionOrProbabilities) -> tuple[np.ndarray, bool]:
    """The probabilities in float64, and whether each is that of a binary label."""
    if isinstance(prediction, Prediction):
        _require_task(prediction, "a classifier's", "categorical", "binary")
        return prediction.mean(), prediction.task == "binary"
    values = arrays.as_arrays("prediction", prediction)
    if not isinstance(values, np.ndarray):
        raise TypeError(checks.message("prediction", "of one head", type(prediction)))
    arrays.count_examples(prediction=values)
    is_binary = values.ndim == 1 or values.shape[-1] == 1
    sums_to_one = is_binary or np.allclose(values.sum(axis=-1), 1, atol=1e-2)
    if values.min() < 0 or values.max() > 1 or not sums_to_one:
        raise ValueError(
            "`prediction` must be a `Prediction`, or probabilities that sum to 1 over the last "
            f"axis. Received: values from {values.min()} to {values.max()}"
        )
    return values.astype(np.float64), is_binary


def _average(values: np.ndarray, scorer: Scorer) -> float:
    """The weighted mean of a value for each target."""
    weights = target_weights(scorer.prediction.mask, scorer.sample_weight, values.shape)
    return weighted_sum(values, _require_some(weights)) / float(weights.sum())


def _require_some(weights: np.ndarray) -> np.ndarray:
    if not weights.any():
        raise ValueError(NOTHING_TO_SCORE)
    return weights
