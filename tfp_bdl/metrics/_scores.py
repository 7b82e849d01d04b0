"""The arithmetic of the scores, per target, shared by `metrics` and `Posterior.evaluate`."""

from typing import NamedTuple

import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import ops
from tfp_bdl._base.types import TensorLike
from tfp_bdl._data import weighting
from tfp_bdl.likelihoods import _scoring, _weighting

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
    y, sample_weight = weighting.as_targets(y, sample_weight)
    labels = _scoring.read_targets(reader, y, outputs, _weighting.combined(mask, sample_weight))
    if is_binary:
        probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
    weights = of_targets(mask, sample_weight, labels.shape)
    counts = weights > 0
    return Classified(
        probabilities[counts], np.asarray(labels)[counts].astype(int), weights[counts], is_binary
    )


def of_targets(
    mask: TensorLike | None, sample_weight: np.ndarray | None, shape: tuple[int, ...]
) -> np.ndarray:
    """The weight of each entry of an array of this shape; 0 at padding."""
    if (weights := _weighting.combined(mask, sample_weight)) is None:
        return np.ones(shape)
    return np.array(_weighting.spread(ops.cast(weights, "float64"), ops.zeros(shape, "bool")))


def unmasked(mask: TensorLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """Which entries of an array of this shape are not padding."""
    return of_targets(mask, None, shape) > 0


def weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    """A value of weight 0 may be NaN."""
    return float(np.sum(np.where(weights > 0, values, 0) * weights))


def per_unit_weight(log_likelihoods: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    """`[draws, examples]`. An example of weight 2 is two examples, and not one twice as sure.

    So its weight stands outside the mixture over the draws.
    """
    return log_likelihoods if counts is None else log_likelihoods / np.where(counts > 0, counts, 1)
