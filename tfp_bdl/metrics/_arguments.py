"""What the scores and their plots are given: a `Prediction`, or an array of probabilities."""

from typing import TypeAlias

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl._data import arrays, weighting
from tfp_bdl.likelihoods._prediction import Prediction, entropy_of
from tfp_bdl.metrics import _scores

# Probabilities are `[examples, ..., classes]`; for two classes, `[examples]` or `[examples, 1]`.
PredictionOrProbabilities: TypeAlias = Prediction | TensorLike


def total_entropy(prediction: PredictionOrProbabilities) -> np.ndarray:
    probabilities, is_binary = class_probabilities(prediction)
    return entropy_of(probabilities, is_binary=is_binary)


def choose_score(prediction: PredictionOrProbabilities, score: str | None) -> str:
    if score is None:
        return "epistemic" if getattr(prediction, "task", None) == "regression" else "entropy"
    return checks.one_of("score", score, ("entropy", "epistemic"))


def uncertainty(prediction: PredictionOrProbabilities, score: str) -> np.ndarray:
    if score == "epistemic":
        require_task(prediction, "a `Prediction`", "categorical", "binary", "regression")
    values = total_entropy(prediction) if score == "entropy" else prediction.epistemic()
    counts = _scores.unmasked(
        prediction.mask if isinstance(prediction, Prediction) else None, values.shape
    )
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


def classified(
    prediction: PredictionOrProbabilities, y: TensorLike, sample_weight: TensorLike = None
) -> _scores.Classified:
    probabilities, is_binary = class_probabilities(prediction)
    mask = prediction.mask if isinstance(prediction, Prediction) else None
    rows = _scores.classify(probabilities, y, mask, sample_weight, is_binary=is_binary)
    require_some(rows.weights)
    return rows


def average(
    values: np.ndarray, prediction: Prediction, y: TensorLike, sample_weight: TensorLike
) -> float:
    """Of a value for each target."""
    sample_weight = weighting.as_targets(y, sample_weight)[1]
    weights = _scores.of_targets(prediction.mask, sample_weight, values.shape)
    return _scores.weighted_sum(values, require_some(weights)) / float(weights.sum())


def require_some(weights: np.ndarray) -> np.ndarray:
    if not weights.any():
        raise ValueError(_scores.NOTHING_TO_SCORE)
    return weights
