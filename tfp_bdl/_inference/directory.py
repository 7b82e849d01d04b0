"""The `directory` of `sample`, which only the same call may carry on."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import keras

from tfp_bdl import priors
from tfp_bdl._chain import Checkpoint, Recorder, RunDirectory
from tfp_bdl._data import arrays
from tfp_bdl._inference.data import InMemory, TrainingData
from tfp_bdl._inference.models import PriorsOf, hash_frozen_weights
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._model import Blueprint, hash_users_code, outline_of, warn_of_unknown_data
from tfp_bdl._store import Chain, migrations
from tfp_bdl.likelihoods import Likelihoods

_RULE = "new, or that of the same call, but"


class SampleDirectory(RunDirectory):
    """A store of the draws so far, with a checkpoint in each chain's folder."""

    def chosen(self) -> dict[str, Any]:
        """What an earlier call drew or chose, such as the seed; empty in a new directory."""
        return self.store.read_start().get("chosen", {}) if self.store.exists() else {}

    def claim(self, call: dict[str, Any], data: TrainingData) -> None:
        """Refuses the directory of another call. `call` is this one's identity."""
        self._call = call = json.loads(json.dumps(call))
        if not self.store.exists():
            return
        if not (stored := self.store.read_start().get("call")):
            raise self.refusal(f"{_RULE} it holds another posterior")
        if "given weights" not in stored:  # Version 0.2 wrote it.
            models = [folder.blueprint.identity() for folder in self.store.folders()]
            stored = migrations.upgrade_sample_call(stored, call, models)
            digest = arrays.digest(data.rows) if isinstance(data, InMemory) else None
            call = call | {"data's hash": digest}
        self.require_same(stored, call, _RULE)
        warn_of_unknown_data(stored, call, self.store.path)

    def open_chains(
        self, chains: Sequence[Chain], likelihood: Likelihoods, chosen: dict[str, Any]
    ) -> list[tuple[Recorder, Checkpoint]]:
        """Each chain's recorder and checkpoint. The first call stores `chosen` for later ones."""
        if not self.store.exists():
            self.begin({"call": self._call, "chosen": chosen})
            self.create(chains, likelihood)
        return [
            (Recorder(folder.read_chain(chain.function), folder), Checkpoint(folder.path))
            for folder, chain in zip(self.store.folders(), chains, strict=True)
        ]


def identify_call(
    models: Sequence[keras.Model],
    priors_of: PriorsOf,
    likelihood: Likelihoods,
    data: TrainingData,
    recipe: Recipe,
    *,
    is_users_model: bool,
) -> dict[str, Any]:
    """What must be the same in two starts of one run."""

    def hash_given_weights(model: keras.Model) -> str:
        """The seed sets none of a built model's weights, and none that are frozen."""
        return arrays.digest(model.get_weights()) if is_users_model else hash_frozen_weights(model)

    return {
        "chains": len(models),
        "model": _by_chain(Blueprint.of(model).identity() for model in models),
        "code": hash_users_code(models, likelihood),
        "given weights": _by_chain(map(hash_given_weights, models)),
        "prior": _by_chain(list(map(priors.describe, priors_of(model))) for model in models),
        "likelihood": repr(likelihood),
        "likelihood's settings": outline_of(likelihood),
        "data": data.fingerprint(recipe.epochs),
        "columns": data.columns,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "num_data": recipe.num_data,
        "draws": recipe.draw_steps,
    }


def _by_chain(values: Iterable[Any]) -> dict[str, Any]:
    """Keyed, so that another number of chains is not also reported as other models."""
    return {f"chain {index}": value for index, value in enumerate(values)}
