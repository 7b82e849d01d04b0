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
from tfp_bdl._base.warning import warn
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import units
from tfp_bdl.inference import _compiled, _models, _outcome, _recipe
from tfp_bdl.inference._chain import RunningChain, chain_of
from tfp_bdl.inference._data import InMemory, TrainingData
from tfp_bdl.inference._directory import Directory, StoredChain
from tfp_bdl.inference._fitted import ThroughFit
from tfp_bdl.inference._models import Member, ModelSource
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior import Posterior

_TEMPERATURES_TO_TRY = (1.0, 0.3, 0.1)


@dataclasses.dataclass(frozen=True)
class Job:
    """What the chains share, and where each starts.

    Attributes:
        first_loss: That of the first chain's initial weights.
        is_borrowed: Whether the model is the user's own, which must be left as it is.
        tunes_temperature: Whether the recipe's is to give way to the best on `held_out`.
    """

    data: TrainingData
    held_out: Rows | None
    likelihood: Likelihoods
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
        *,
        likelihood: Likelihoods,
        prior: priors.PriorSpec | str,
        chains: int,
        seed: int,
        **asked: Any,
    ) -> Self:
        """`asked` is for `_recipe.choose`. Bad input raises here, before any step."""
        seeds = [seeding.derive(seed, index) for index in range(chains)]
        models = [_models.make(source, data.some.x, each) for each in seeds]
        likelihood = _models.likelihood_of(models[0], likelihood)
        recipe = _recipe.choose(models, data, likelihood, **asked)

        def priors_of(model: keras.Model) -> list[priors.Prior | None]:
            if isinstance(prior, str):
                return _recipe.priors_for(model, likelihood)
            return priors.resolve(prior, model.trainable_weights)

        first = _models.as_member(models[0], priors_of, seeds[0])
        loss = _models.score_start(first, likelihood, data.to_check())
        if held_out is not None:
            _models.score_start(first, likelihood, held_out)
        members = _models.with_others(
            first, models[1:], seeds[1:], priors_of, likelihood, data.some
        )
        for problem in units.problems(first.model, likelihood, data.some):
            warn(" ".join(problem))
        tunes = asked["temperature"] is None and bool(held_out) and _recipe.classifies(likelihood)
        is_borrowed = isinstance(source, keras.Model) or len(set(models)) < chains
        return cls(data, held_out, likelihood, members, recipe, seed, loss, is_borrowed, tunes)

    def at(self, temperature: float) -> Self:
        return dataclasses.replace(self, recipe=self.recipe.at(temperature))

    def describe(self) -> dict[str, Any]:
        """What must be the same in two starts of one run. Layers' automatic names need not be."""
        call = self._settings(self.members[0]) | {
            "chains": len(self.members),
            "prior": [list(map(priors.describe, member.priors)) for member in self.members],
            "model": [
                _models.fingerprint(each.model, is_borrowed=self.is_borrowed)
                for each in self.members
            ],
            "likelihood": repr(self.likelihood),
            "data": self.data.fingerprint(),
            "sampler": [self.recipe.sampler, self.recipe.draw_steps],
            "validation_data": self.tunes_temperature,
        }
        return json.loads(json.dumps(call))

    def best_temperature(self, verbose: Verbose) -> float:
        """Runs one chain at each, from one start and on the same batches."""
        if verbose:
            print(f"Choosing among the temperatures {_TEMPERATURES_TO_TRY} on `validation_data`.")
        first = self.members[0]
        pilots = [
            RunningChain(first, self.recipe.at(temperature), chain_of(first, {}))
            for temperature in _TEMPERATURES_TO_TRY
        ]
        self.run(pilots, [], verbose)

        def loss(pilot: RunningChain) -> float:
            assert self.held_out is not None
            x, y, weights = self.held_out
            scores = self.posterior_of([pilot]).evaluate(x, y, sample_weight=weights, verbose=0)
            return scores["nll"]

        finished = [pilot for pilot in pilots if pilot.is_finished] or _outcome.sound(pilots)
        return min(finished, key=loss).recipe.temperature

    def start(self, directory: Directory | None) -> list[RunningChain]:
        """Each chain, at its start or where the directory has it."""
        chains = [chain_of(member, self._settings(member)) for member in self.members]
        recipes = [self.recipe] * len(chains)
        if directory is None:
            return list(map(RunningChain, self.members, recipes, chains))
        chosen = {"seed": self.seed, "temperature": self.recipe.temperature}
        folders = directory.folders(chains, self.likelihood, chosen)
        return list(map(StoredChain, self.members, recipes, folders))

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
        return {
            "method": "AutoSGHMC",
            "temperature": self.recipe.temperature,
            "prior": texts[0] if len(set(texts)) == 1 else dict(zip(paths, texts, strict=True)),
            "epochs": self.recipe.epochs,
            "batch_size": self.recipe.batch_size,
            "num_data": self.recipe.num_data,
            "seed": self.seed,
        } | ({"columns": self.data.columns} if self.data.columns else {})
