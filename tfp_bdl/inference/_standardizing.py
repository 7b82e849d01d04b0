"""The units in which `sample` runs its models, and the floors under their noise scales."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras

from tfp_bdl._base.warning import warn
from tfp_bdl._data import excerpts
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import preprocessed_data, preprocessing
from tfp_bdl._model.units import choice, targets
from tfp_bdl._model.units.wrapper import Units
from tfp_bdl.likelihoods._likelihood import Likelihoods

_MOST_TO_PREPROCESS = 2048  # Examples. Tokenising is slow, and resized images are large.
_OWN_STEP = (
    "They cannot be standardised, since the model has its own `train_step` or `compute_loss`."
)


class Standardization(NamedTuple):
    """`units` has an entry for each chain."""

    units: list[Units]
    floors: choice.Floors

    @classmethod
    def choose(
        cls,
        models: Sequence[keras.Model],
        likelihood: Likelihoods,
        batches: Sequence[Rows],
        *,
        has_own_prior: bool,
    ) -> Self:
        """It refuses data that the automatic prior cannot fit, if that cannot be standardised."""
        heads, units = targets.real_heads(models[0], likelihood, _as_called(models[0], batches)), {}
        for model in dict.fromkeys(models):
            inputs = _as_called(model, batches)
            may_scale = not has_own_prior and has_stock_step(model)
            units[model], found = choice.choose(model, heads, inputs, may_scale=may_scale)
            for text, is_by_choice, cure in found:
                if not has_own_prior and not has_stock_step(model):
                    raise ValueError(f"{text} {_OWN_STEP} {cure}")
                if not is_by_choice:
                    raise ValueError(f"{text} {cure}")
                if model is models[0]:
                    warn(f"{text} The prior and the weights are used as they are.")
        return cls([units[model] for model in models], choice.floors_for(likelihood, heads))

    @classmethod
    def read(cls, chosen: Mapping[str, Any], chains: int) -> Self:
        """What an earlier call in the same directory chose."""
        units = [Units(**each) for each in chosen.get("units", [])]
        return cls([*units, *[Units()] * chains][:chains], chosen.get("floors", []))

    def as_json(self) -> dict[str, Any]:
        return {"units": list(map(dataclasses.asdict, self.units)), "floors": self.floors}


def _as_called(model: keras.Model, batches: Sequence[Rows]) -> Sequence[Rows]:
    if not preprocessing.has_preprocessor(model):
        return batches
    found = preprocessed_data.for_call(model, batches)
    return excerpts.of_batches(found, examples=_MOST_TO_PREPROCESS)


def has_stock_step(model: keras.Model) -> bool:
    return all(
        name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )
