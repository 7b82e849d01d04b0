"""A prediction that knows what its model's targets must be like."""

from typing import Any

import numpy as np

from tfp_bdl._base.types import TensorLike
from tfp_bdl._data import frames, weighting
from tfp_bdl.likelihoods import _padding
from tfp_bdl.likelihoods._prediction import Prediction


class ModelPrediction(Prediction):
    """What a posterior gives for one head.

    Attributes:
        columns: The labels of the frame that held its targets in training, under `"y"`.
        mask_lost_in: Where the model lost its padding mask, if it did.
    """

    def __init__(
        self, *args: Any, columns: frames.Columns, mask_lost_in: str | None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.columns, self.mask_lost_in = columns, mask_lost_in

    def _weigh(self, y: TensorLike, sample_weight: TensorLike) -> tuple[np.ndarray, Any]:
        return super()._weigh(*targets_for(self, y, sample_weight))


def targets_for(prediction: Any, y: TensorLike, sample_weight: TensorLike) -> tuple[Any, Any]:
    """Targets and weights as arrays, to score a prediction or an array of probabilities with."""
    if not isinstance(prediction, ModelPrediction):
        return weighting.as_targets(y, sample_weight)
    y, sample_weight = weighting.as_targets(y, sample_weight, prediction.columns)
    _padding.require_mask(prediction.mask_lost_in, sample_weight)
    return y, sample_weight
