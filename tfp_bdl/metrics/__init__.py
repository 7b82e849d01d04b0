"""Scores of a `Prediction`.

The scores of classifiers also take an array of probabilities, `[examples, ..., classes]`, or
`[examples]` or `[examples, 1]` for two classes, so that any model can be compared. Per-pixel,
per-step and multi-label targets count one by one, except in `nll`. Masked steps do not count.

>>> import tfp_bdl as bdl
>>> probabilities, y = [[0.9, 0.1], [0.3, 0.7]], [0, 0]
>>> bdl.metrics.accuracy(probabilities, y), round(bdl.metrics.nll(probabilities, y), 3)
(0.5, 0.655)
"""

import numpy as np
from scipy import special, stats

from tfp_bdl._base import TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import Prediction, checked_targets, draw_log_likelihoods, real_targets
from tfp_bdl.metrics import _scores
from tfp_bdl.metrics._scores import NOTHING_TO_SCORE as NOTHING_TO_SCORE
from tfp_bdl.metrics._scores import NUM_BINS as NUM_BINS
from tfp_bdl.metrics._scores import Classified as Classified
from tfp_bdl.metrics._scores import PredictionOrProbabilities
from tfp_bdl.metrics._scores import as_classified as as_classified
from tfp_bdl.metrics._scores import choose_score as choose_score
from tfp_bdl.metrics._scores import classify as classify
from tfp_bdl.metrics._scores import per_target_scores as per_target_scores
from tfp_bdl.metrics._scores import per_unit_weight as per_unit_weight
from tfp_bdl.metrics._scores import require_regression as require_regression
from tfp_bdl.metrics._scores import uncertainty_scores as uncertainty_scores
from tfp_bdl.metrics._scores import unmasked as unmasked
from tfp_bdl.metrics._scores import weighted_sum as weighted_sum

__all__ = [
    "accuracy",
    "brier_score",
    "calibration_error",
    "entropy",
    "interval_coverage",
    "mutual_information",
    "nll",
    "ood_auroc",
    "rmse",
    "top_k_accuracy",
]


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
    y, sample_weight = arrays.as_targets(y, sample_weight)
    counts = arrays.example_weights(sample_weight)
    if not isinstance(prediction, Prediction):
        rows = _scores.as_classified(prediction, y, sample_weight)
        with np.errstate(divide="ignore"):
            total = float(rows.weights @ np.log(rows.of_label()))
        return -total / (len(prediction) if counts is None else float(counts.sum()))
    each = _scores.per_unit_weight(draw_log_likelihoods(prediction, y, sample_weight), counts)
    log_probs = special.logsumexp(each, axis=0, b=prediction.weights[:, np.newaxis])
    weights = None if counts is None else _scores.require_some(counts)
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
    rows = _scores.as_classified(prediction, y, sample_weight)
    return rows.average(rows.hits(checks.integer("k", k)))


def calibration_error(
    prediction: PredictionOrProbabilities,
    y: TensorLike,
    num_bins: int = _scores.NUM_BINS,
    *,
    sample_weight: TensorLike = None,
) -> float:
    """The expected gap between confidence and accuracy (ECE), in bins of equal width.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.
        y: The labels, as integers or one-hot rows; for binary outputs, 0 or 1.
        num_bins: The bins of confidence, which is the probability of the likeliest class.
        sample_weight: How many times each example or target counts; 0 for one that is missing.

    Returns:
        The mean of the bins' absolute gaps, each weighted by its size: from 0, the best, to 1.
    """
    rows = _scores.as_classified(prediction, y, sample_weight)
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
    rows = _scores.as_classified(prediction, y, sample_weight)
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
    mean = _scores.require_regression(prediction).mean()
    errors = mean - real_targets(prediction, y, sample_weight)
    return _scores.average(np.square(errors), prediction, y, sample_weight) ** 0.5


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
    targets = checked_targets(_scores.require_regression(prediction), y, sample_weight)
    low, high = prediction.interval(level)
    return _scores.average((low <= targets) & (targets <= high), prediction, y, sample_weight)


def entropy(prediction: PredictionOrProbabilities) -> np.ndarray:
    """The entropy of each prediction's class probabilities in nats: its total uncertainty.

    Args:
        prediction: A classifier's `Prediction`, or its class probabilities.

    Returns:
        `[examples, ...]`: the probabilities' shape without the classes' axis. Binary outputs have
            no such axis, and keep their shape.
    """
    return _scores.total_entropy(prediction)


def mutual_information(prediction: Prediction) -> np.ndarray:
    """The part of `entropy` that comes from the draws' disagreement, in nats.

    Args:
        prediction: A classifier's `Prediction`. Probabilities will not do: it takes the draws.

    Returns:
        `prediction.epistemic()`, shaped as `entropy` is.
    """
    _scores.require_task(prediction, "a classifier's `Prediction`", "categorical", "binary")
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
    score = _scores.choose_score(familiar, score)
    inside, outside = (
        _scores.uncertainty_scores(prediction, score) for prediction in (familiar, unfamiliar)
    )
    wins = stats.mannwhitneyu(outside, inside, method="asymptotic").statistic
    return float(wins / (len(inside) * len(outside)))
