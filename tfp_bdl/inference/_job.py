"""A call of `sample`, checked and with all its choices made."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend.variables import path_of
from tfp_bdl._base import seeding
from tfp_bdl._base.progress import Progress
from tfp_bdl._base.types import Verbose
from tfp_bdl._data import arrays
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm, bytecode
from tfp_bdl._model.blueprint import Blueprint, outline_of
from tfp_bdl._model.units import choice, wrapper
from tfp_bdl.inference import _compiled, _data, _models, _outcome, _recipe, _temperature
from tfp_bdl.inference._chain import RunningChain, chain_of
from tfp_bdl.inference._data import InMemory, TrainingData
from tfp_bdl.inference._directory import Directory, StoredChain, by_chain
from tfp_bdl.inference._fitted import ThroughFit
from tfp_bdl.inference._models import Member, ModelSource
from tfp_bdl.inference._standardizing import Standardization
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior import Posterior


@dataclasses.dataclass(frozen=True)
class Job:
    """What the chains share, and where each starts.

    Attributes:
        inputs: Those to measure BatchNorm's statistics on, if a model has any.
        first_loss: That of the first chain's initial weights.
        is_borrowed: Whether the model is the user's own, which must be left as it is.
        tunes_temperature: Whether the recipe's is to give way to the best on `held_out`.
    """

    data: TrainingData
    held_out: Rows | None
    inputs: list[Rows]
    likelihood: Likelihoods
    standardization: Standardization
    members: list[Member]
    recipe: _recipe.Recipe
    seed: int
    first_loss: float
    is_borrowed: bool
    tunes_temperature: bool

    @classmethod
    def prepare(
        cls,
        source: ModelSource,
        data: TrainingData,
        held_out: Rows | None,
        directory: Directory | None,
        *,
        likelihood: Likelihoods,
        prior: priors.PriorSpec | str,
        chains: int,
        seed: int,
        **asked: Any,
    ) -> Self:
        """`asked` is for `_recipe.choose`. Bad input raises here, before any step.

        What an earlier call in `directory` chose stands.
        """
        seeds = [seeding.derive(seed, index) for index in range(chains)]
        models = [_models.make(source, data.some, each) for each in seeds]
        likelihood = _models.likelihood_of(models[0], likelihood)
        recipe = _recipe.choose(models, data, likelihood, **asked)
        is_borrowed = isinstance(source, keras.Model) or len(set(models)) < chains
        tunes = asked["temperature"] is None and bool(held_out) and _recipe.classifies(likelihood)

        def priors_of(model: keras.Model) -> list[priors.Prior | None]:
            if isinstance(prior, str):
                return _recipe.priors_for(model, likelihood)
            return priors.resolve(prior, model.trainable_weights)

        first = _models.as_member(models[0], priors_of, seeds[0])
        loss = _models.score_start(first, likelihood, data.to_check())
        if held_out is not None:
            _models.score_start(first, likelihood, held_out)
        if directory is not None:
            call = _identity(models, priors_of, likelihood, data, recipe, is_borrowed=is_borrowed)
            call |= {"seed": seed, "temperature": asked["temperature"] or "auto"}
            call["validation_data"] = _data.fingerprint_of(held_out) if held_out and tunes else None
            directory.claim(json.loads(json.dumps(call)), lambda: _hash_rows(data))
        batches = data.excerpt(batch_norm.BATCH_FACTOR * recipe.batch_size)
        if directory is not None and directory.chosen:
            standardization = Standardization.read(directory.chosen, chains)
            recipe, tunes = recipe.at(directory.chosen["temperature"]), False
            if "units" not in directory.chosen:  # Version 0.2 began it, so it can only be warned.
                Standardization.choose(models[:1], likelihood, batches, has_own_prior=True)
        else:
            has_own_prior = not isinstance(prior, str)
            standardization = Standardization.choose(
                models, likelihood, batches, has_own_prior=has_own_prior
            )
        pairs = dict(zip(models, standardization.units, strict=True))
        wrapped = {model: wrapper.wrapped(model, units) for model, units in pairs.items()}
        models = [wrapped[model] for model in models]
        likelihood = choice.with_floors(likelihood, standardization.floors)
        if models[0] is not first.model:
            first = _models.as_member(models[0], priors_of, seeds[0])
            loss = _models.score_start(first, likelihood, data.to_check())
        members = _models.with_others(
            first, models[1:], seeds[1:], priors_of, likelihood, data.some
        )
        inputs = batches if any(member.refresher for member in members) else []
        for member in members:
            if member.refresher:  # So that it is traced on this thread, and fails early if at all.
                member.refresher.statistics(member.model.get_weights(), inputs[:1])
        made = data, held_out, inputs, likelihood, standardization, members, recipe
        return cls(*made, seed, loss, is_borrowed, tunes)

    def at(self, temperature: float) -> Self:
        return dataclasses.replace(self, recipe=self.recipe.at(temperature))

    def best_temperature(self, verbose: Verbose) -> float:
        """Runs one chain at each, from one start and on the same batches."""
        if verbose:
            print(
                f"Choosing among the temperatures {_temperature.CANDIDATES} on `validation_data`."
            )
        first = self.members[0]
        pilots = [
            RunningChain(first, self.recipe.at(temperature), self.inputs, chain_of(first, {}))
            for temperature in _temperature.CANDIDATES
        ]
        self.run(pilots, [], verbose)
        finished = [pilot for pilot in pilots if pilot.is_finished] or _outcome.sound(pilots)
        assert self.held_out is not None
        posteriors = {pilot.recipe.temperature: self.posterior_of([pilot]) for pilot in finished}
        return _temperature.choose(posteriors, self.held_out)

    def start(self, directory: Directory | None) -> list[RunningChain]:
        """Each chain, at its start or where the directory has it."""
        chains = [chain_of(member, self._settings(member)) for member in self.members]
        shared = [self.recipe] * len(chains), [self.inputs] * len(chains)
        if directory is None:
            return list(map(RunningChain, self.members, *shared, chains))
        chosen = {"seed": self.seed, "temperature": self.recipe.temperature}
        folders = directory.folders(
            chains, self.likelihood, chosen | self.standardization.as_json()
        )
        return list(map(StoredChain, self.members, *shared, folders))

    def run(
        self,
        chains: list[RunningChain],
        callbacks: list[keras.callbacks.Callback],
        verbose: Verbose,
    ) -> None:
        length = self.recipe.steps
        progress = Progress(verbose, length * len(chains), unit="step")

        def report() -> None:
            progress.move_to(sum(length if chain.has_ended else chain.step for chain in chains))

        try:
            self._loop(callbacks).run([chain for chain in chains if not chain.has_ended], report)
        finally:
            progress.finish()

    def posterior_of(self, chains: Sequence[RunningChain]) -> Posterior:
        return Posterior([draw for chain in chains for draw in chain.draws], self.likelihood)

    def _loop(self, callbacks: list[keras.callbacks.Callback]) -> _compiled.SideBySide | ThroughFit:
        can_compile = not callbacks and all(_compiled.can_run(each.model) for each in self.members)
        if can_compile and isinstance(self.data, InMemory):
            return _compiled.SideBySide(self.data, self.likelihood)
        held_out = self.held_out and keras.utils.pack_x_y_sample_weight(*self.held_out)
        return ThroughFit(self.data, self.likelihood, callbacks, held_out, copies=self.is_borrowed)

    def _settings(self, member: Member) -> dict[str, Any]:
        texts = list(map(priors.describe, member.priors))
        paths = map(path_of, member.model.trainable_weights)
        units = wrapper.units_of(member.model)
        standardized = ["x"] * bool(units.inputs) + ["y"] * bool(units.outputs)
        optional: dict[str, Any] = {"columns": self.data.columns, "standardized": standardized}
        optional["has_noise_floor"] = any(self.standardization.floors)
        return {
            "method": "AutoSGHMC",
            "temperature": self.recipe.temperature,
            "prior": texts[0] if len(set(texts)) == 1 else dict(zip(paths, texts, strict=True)),
            "epochs": self.recipe.epochs,
            "batch_size": self.recipe.batch_size,
            "num_data": self.recipe.num_data,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}


def _identity(
    models: Sequence[keras.Model],
    priors_of: _models.PriorsOf,
    likelihood: Likelihoods,
    data: TrainingData,
    recipe: _recipe.Recipe,
    *,
    is_borrowed: bool,
) -> dict[str, Any]:
    """What must be the same in two starts of one run."""
    return {
        "chains": len(models),
        "model": by_chain(Blueprint.of(model).identity() for model in models),
        "code": bytecode.of_run(models, likelihood),
        "given weights": by_chain(
            _models.hash_given_weights(model, is_borrowed=is_borrowed) for model in models
        ),
        "prior": by_chain(list(map(priors.describe, priors_of(model))) for model in models),
        "likelihood": repr(likelihood),
        "likelihood's settings": outline_of(likelihood),
        "data": data.fingerprint(recipe.epochs),
        "columns": data.columns,
        "epochs": recipe.epochs,
        "batch_size": recipe.batch_size,
        "num_data": recipe.num_data,
        "draws": recipe.draw_steps,
    }


def _hash_rows(data: TrainingData) -> str | None:
    return arrays.digest(data.rows) if isinstance(data, InMemory) else None
