"""A classifier's sets and doubts, from its probabilities. A served model runs the same functions.

A class's score is minus the logarithm of its *support*, and a set holds the classes whose score is
within a threshold. Supports and doubts are sums of small probabilities, and never one minus a large
one, so that float32 keeps their precision.
"""

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor

# An input that was held out may tie with a threshold, and float32 must decide as float64 does.
LEEWAY = 1e-4
_LEAST_SUPPORT = 1e-30


def scores_of_labels(
    probabilities: np.ndarray, labels: np.ndarray, *, for_each_class: bool = False
) -> np.ndarray:
    """The support is the probability of the label, and of all the classes that are no likelier.

    `for_each_class`, it is the label's alone, which gives the smallest sets.
    """
    support = np.take_along_axis(probabilities, labels[..., np.newaxis], -1)
    if not for_each_class:
        support = np.sum(probabilities * (probabilities <= support), -1, keepdims=True)
    return np.maximum(-np.log(np.maximum(support[..., 0], _LEAST_SUPPORT)), 0)


def sets(probabilities: Tensor, thresholds: Tensor) -> Tensor:
    """`thresholds` has a last axis for each class, or else of length 1. No set is empty."""
    least = ops.exp(-thresholds - LEEWAY) - _LEAST_SUPPORT
    likeliest = ops.amax(probabilities, -1, keepdims=True)
    if thresholds.shape[-1] == 1:
        ascending = ops.sort(probabilities)
        within = ops.where(ops.cumsum(ascending, -1) >= least, ascending, likeliest)
        return probabilities >= -ops.amax(-within, -1, keepdims=True)
    chosen = probabilities >= least
    return chosen | (~ops.any(chosen, -1, keepdims=True) & (probabilities >= likeliest))


def answers_and_doubts(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest class, and the probability of all the others."""
    answers = ops.cast(ops.argmax(probabilities, -1), "int32")
    positions = np.arange(probabilities.shape[-1], dtype="int32")
    is_other = ops.not_equal(ops.expand_dims(answers, -1), positions)
    return answers, ops.sum(ops.where(is_other, probabilities, 0.0), -1)
