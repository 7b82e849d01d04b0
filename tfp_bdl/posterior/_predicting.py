"""Turning the outputs of draws into a `Prediction` for each head."""

from collections.abc import Callable

import keras
import numpy as np

from tfp_bdl._model.function import Outputs
from tfp_bdl._model.heads import per_head
from tfp_bdl.likelihoods import _scoring, _targets
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.likelihoods._prediction import Prediction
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
        return [
            likelihood and Prediction(values, likelihood, weights=weights, mask=mask)
            for likelihood, values, mask in zip(likelihoods, *outputs, strict=True)
        ]

    check_last_layers()
    return predict
