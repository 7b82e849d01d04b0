"""The arithmetic of the scores, per target, shared by `metrics` and `Posterior.evaluate`."""

from typing import NamedTuple, TypeAlias

import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import ops
from tfp_bdl._base import TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import (
    Prediction,
    broadcast_weights,
    combine_weights,
    entropy_of,
    read_targets,
)

# MERGED _scores


NUM_BINS = 15
NOTHING_TO_SCORE = "There is nothing to score: every target is padding, or has a weight of 0."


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


def classify(
    probabilities: np.ndarray,
    y: TensorLike,
    mask: TensorLike | None,
    sample_weight: TensorLike | None,
    *,
    is_binary: bool,
) -> Classified:
    reader = (likelihoods.Bernoulli if is_binary else likelihoods.Categorical)(from_logits=False)
    outputs = ops.cast(probabilities, "float64")
    y, sample_weight = arrays.as_targets(y, sample_weight)
    labels = read_targets(reader, y, outputs, combine_weights(mask, sample_weight))
    if is_binary:
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    weights = per_target_scores(mask, sample_weight, labels.shape)
    counts = weights > 0
    return Classified(
        probabilities[counts], np.asarray(labels)[counts].astype(int), weights[counts], is_binary
    )


def per_target_scores(
    mask: TensorLike | None, sample_weight: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """The weight of each entry of an array of this shape; 0 at padding."""
    if (weights := combine_weights(mask, sample_weight)) is None:
        return np.ones(shape)
    return np.array(broadcast_weights(ops.cast(weights, "float64"), ops.zeros(shape, "bool")))


def unmasked(mask: TensorLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an array of this shape are not padding."""
    return per_target_scores(mask, None, shape) > 0


def weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    """A value of weight 0 may be NaN."""
    return float(np.sum(np.where(weights > 0, values, 0) * weights))


def per_unit_weight(log_likelihoods: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """`[draws, examples]`. An example of weight 2 is two examples, and not one twice as sure.

    So its weight stands outside the mixture over the draws.
    """
    return log_likelihoods if counts is None else log_likelihoods / np.where(counts > 0, counts, 1)


# MERGED _arguments:
# What the scores and their plots are given: a `Prediction`, or an array of probabilities.


# Probabilities are `[examples, ..., classes]`; for two classes, `[examples]` or `[examples, 1]`.
PredictionOrProbabilities: TypeAlias = Prediction | TensorLike


def total_entropy(prediction: PredictionOrProbabilities) -> np.ndarray:
    probabilities, is_binary = class_probabilities(prediction)
    return entropy_of(probabilities, is_binary=is_binary)


def choose_score(prediction: PredictionOrProbabilities, score: str | None) -> str:
    if score is None:
        return "epistemic" if getattr(prediction, "task", None) == "regression" else "entropy"
    return checks.one_of("score", score, ("entropy", "epistemic"))


def uncertainty_scores(prediction: PredictionOrProbabilities, score: str) -> np.ndarray:
    if score == "epistemic":
        require_task(prediction, "a `Prediction`", "categorical", "binary", "regression")
    values = total_entropy(prediction) if score == "entropy" else prediction.epistemic()
    counts = unmasked(prediction.mask if isinstance(prediction, Prediction) else None, values.shape)
    return values.mean(axis=tuple(range(1, values.ndim)), where=counts)


def require_task(prediction: PredictionOrProbabilities, rule: str, *tasks: str) -> None:
    if not isinstance(prediction, Prediction) or prediction.task not in tasks:
        found = prediction if isinstance(prediction, Prediction) else type(prediction)
        raise TypeError(checks.message("prediction", f"{rule} for this score", found))


def require_regression(prediction: PredictionOrProbabilities) -> Prediction:
    require_task(prediction, "a regression model's `Prediction`", "regression")
    return prediction


def class_probabilities(prediction: PredictionOrProbabilities) -> tuple[np.ndarray, bool]:
    if isinstance(prediction, Prediction):
        require_task(prediction, "a classifier's", "categorical", "binary")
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


def as_classified(
    prediction: PredictionOrProbabilities, y: TensorLike, sample_weight: TensorLike = None
) -> Classified:
    probabilities, is_binary = class_probabilities(prediction)
    mask = prediction.mask if isinstance(prediction, Prediction) else None
    rows = classify(probabilities, y, mask, sample_weight, is_binary=is_binary)
    require_some(rows.weights)
    return rows


def average(
    values: np.ndarray, prediction: Prediction, y: TensorLike, sample_weight: TensorLike
) -> float:
    """Of a value for each target."""
    sample_weight = arrays.as_targets(y, sample_weight)[1]
    weights = per_target_scores(prediction.mask, sample_weight, values.shape)
    return weighted_sum(values, require_some(weights)) / float(weights.sum())


def require_some(weights: np.ndarray) -> np.ndarray:
    if not weights.any():
        raise ValueError(NOTHING_TO_SCORE)
    return weights
