"""Turning the outputs of draws into a `Prediction` for each head."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import per_head
from tfp_bdl.likelihoods import _scoring, _targets
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.likelihoods._model_prediction import ModelPrediction
from tfp_bdl.likelihoods._prediction import Prediction
from tfp_bdl.posterior._noisy import NoisyPrediction, Reruns
from tfp_bdl.posterior._passes import Passes

# Turns outputs and the draws' weights into a prediction per head, or None where it is not scored.
Predict = Callable[[Outputs, np.ndarray], list[Prediction | None]]


def require_likelihood(likelihood: Likelihoods) -> None:
    if not any(leaf is not None for leaf in keras.tree.flatten(likelihood)):
        raise ValueError(
            "This posterior needs a `likelihood`, since the model's loss was not one. Use "
            "`posterior.with_likelihood(tfp_bdl.likelihoods.Normal(scale))`, say, or "
            "`predict_draws` for the raw outputs."
        )


def predictor(likelihood: Likelihoods, passes: Passes) -> Predict:
    likelihoods = per_head(likelihood, passes.head_names)

    def check_last_layers() -> None:
        for function in passes.lineup.functions:
            for likelihood, is_squashed in zip(likelihoods, function.is_squashed, strict=False):
                if likelihood is not None:
                    _scoring.check_last_layer(likelihood, is_squashed=is_squashed)

    def predict(outputs: Outputs, weights: np.ndarray) -> list[Prediction | None]:
        check_last_layers()  # Again, for the chains that had not been traced.
        for likelihood, values in zip(likelihoods, outputs.values, strict=True):
            if getattr(likelihood, "from_logits", False):
                _scoring.check_last_layer(
                    likelihood, is_squashed=_targets.look_like_probabilities(values[0])
                )
        heads = enumerate(zip(likelihoods, *outputs, strict=True))
        return [
            likelihood
            and ModelPrediction(values, likelihood, weights=weights, mask=mask, **_of(passes, head))
            for head, (likelihood, values, mask) in heads
        ]

    check_last_layers()
    return predict


def predict_all(
    likelihood: Likelihoods, passes: Passes, weights: np.ndarray
) -> tuple[Outputs, list[Prediction | None], Reruns | None]:
    """Runs all the data. There are reruns only for a model with noise of its own."""
    predict, repeats = predictor(likelihood, passes), len(passes.noises)
    outputs = passes.run_all()
    predictions = predict(outputs, np.tile(weights, repeats))
    if not passes.has_noise:
        return outputs, predictions, None
    heads = per_head(likelihood, passes.head_names)
    reruns = Reruns(passes.lineup, passes.batches, heads, weights)

    def noisy(head: int, plain: Prediction) -> Prediction:
        options = {"weights": plain.weights, "mask": plain.mask, **_of(passes, head)}
        return NoisyPrediction(plain.outputs, plain.likelihood, reruns=reruns, head=head, **options)

    return outputs, [each and noisy(head, each) for head, each in enumerate(predictions)], reruns


def _of(passes: Passes, head: int) -> dict[str, Any]:
    """What a `ModelPrediction` knows of a head."""
    places = "y", f"y[{passes.head_names[head]!r}]", f"y[{head}]"
    labels = next(filter(None, map(passes.columns.get, places)), None)
    lost = (each.masks_lost_in[head] for each in passes.lineup.functions if each.masks_lost_in)
    return {
        "columns": {"y": labels} if labels else {},
        "mask_lost_in": next(filter(None, lost), None),
    }
