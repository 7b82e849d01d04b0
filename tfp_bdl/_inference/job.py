"""One call of `sample`, from its checked arguments to chains that are ready to run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend import Team
from tfp_bdl._base import Progress, Verbose
from tfp_bdl._chain import Recorder, can_compile_loop, default_priors, is_classifier, new_chain
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference import pilots as piloting
from tfp_bdl._inference import recipe as recipes
from tfp_bdl._inference.budget import Budget, Runner, Stage
from tfp_bdl._inference.chain import Planned, RunningChain
from tfp_bdl._inference.closing import MOST_ROWS_IN_CLOSING
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._inference.directory import SampleDirectory, identify_call
from tfp_bdl._inference.fitted import ThroughFit
from tfp_bdl._inference.grouped import InGroups
from tfp_bdl._inference.models import (
    ChainStart,
    Likeness,
    Standardization,
    initial_loss,
    likelihood_of,
    refusing_untraceable,
    start_chains,
)
from tfp_bdl._inference.origins import Asked, CarriedOn, FromScratch
from tfp_bdl._inference.shares import are_alike, require_same_call
from tfp_bdl._inference.table_recipe import TablePlanner
from tfp_bdl._model import BATCH_NORM_BATCH_FACTOR, for_last_activations, preprocessor_of
from tfp_bdl._posterior import BATCH_SIZE, Posterior
from tfp_bdl._store import Chain
from tfp_bdl._tables import TableNetwork
from tfp_bdl._units import Units, network_of, trained_weights, units_of, with_floors, wrap_in_units
from tfp_bdl.likelihoods import Likelihoods

_BATCHES_TO_CHECK, _MOST_ROWS_AT_A_TIME = 256, 4096  # For the first pass over the data.
_FEWEST_STEPS_TO_TUNE = 400  # Pilot chains for a shorter run would say little.
_SHARE_OF_A_SECOND_TRIAL = 0.2  # The most of a budget that timing a smaller batch may take.


@dataclasses.dataclass
class Job:
    """A call of `sample` that has been checked: what its chains share, and where each starts.

    Attributes:
        inputs: The batches to measure BatchNorm's statistics on, if a model has BatchNorm.
        first_loss: The loss of the first chain's model, as it was made.
        is_users_model: Whether the model is the user's own, which must not be changed.
        is_resumed: Whether `recipe` is a directory's, and so cannot change.
        is_by_budget: Whether `max_seconds` set the length.
        pilots: Any chains that choose the temperature.
        are_pilots_chiefs: Whether the chief runs all of them.
        team: The processes that make the call.
        pilot_epochs: The epochs that those chains have taken, in all.
    """

    asked: Asked
    data: TrainingData
    held_out: Rows | None
    callbacks: Sequence[keras.callbacks.Callback]
    inputs: list[Rows]
    likelihood: Likelihoods
    standardization: Standardization
    starts: list[ChainStart]
    recipe: recipes.Recipe
    planner: recipes.Planner
    seed: int
    first_loss: float
    is_users_model: bool
    is_resumed: bool
    pilots: piloting.Pilots | None
    are_pilots_chiefs: bool
    has_noise_floor: bool
    is_by_budget: bool
    pilot_epochs: int
    team: Team

    @classmethod
    def prepare(
        cls,
        origin: FromScratch | CarriedOn,
        asked: Asked,
        data: TrainingData,
        held_out: Rows | None,
        callbacks: Sequence[keras.callbacks.Callback],
        directory: SampleDirectory | None,
        seed: int,
        team: Team,
    ) -> Self:
        """Bad input raises here, before any step. What `directory` chose earlier is kept."""
        stored = directory if directory and directory.has_run else None
        count = asked.chains or (stored and len(stored.store.folders()))
        seeds = origin.seeds(seed, count or origin.chains)
        models = origin.models(seeds, data.some)
        as_given = likelihood_of(models[0], asked.likelihood)
        pilot_epochs = stored.settings.get("pilot_epochs", 0) if stored else 0
        plan = TablePlanner if isinstance(network_of(models[0]), TableNetwork) else recipes.Planner
        planner = plan(models, data, as_given, bool(callbacks))
        kind = {
            "is_cooled": planner.is_cooled(asked.temperature),
            "classifies": is_classifier(as_given),
        }

        def claim(epochs: int) -> None:
            if directory is None and not team.are_several:
                return
            given = origin.hash_given_weights(models)
            call = identify_call(models, given, as_given, asked, data, held_out, epochs)
            require_same_call(team, call | {"chains": len(models)})
            if directory is not None:
                directory.claim(call | {"seed": seed})

        def priors_of(model: keras.Model) -> list[priors.Prior | None]:
            if not isinstance(asked.prior, str):
                return priors.resolve(asked.prior, model.trainable_weights)
            index = list(map(network_of, models)).index(network_of(model))
            known = origin.priors(index, model) or (stored and stored.priors(index, model))
            return known or default_priors(
                model.trainable_weights, data.size, trained_weights(model), **kind
            )

        if stored:  # Its priors are read only if the call is the same.
            # Its data was fingerprinted before any pilots shortened the run.
            claim(stored.recipe.epochs + pilot_epochs)
        at_a_time = min(max(data.size // _BATCHES_TO_CHECK, BATCH_SIZE), _MOST_ROWS_AT_A_TIME)
        score = functools.partial(initial_loss, batch_size=at_a_time)
        first = ChainStart.of(models[0], priors_of, seeds[0])
        inputs_of_some = preprocessor_of(first.model)(data.some).x
        with refusing_untraceable():
            likelihood = for_last_activations(as_given, first.function, inputs_of_some)
        loss = score(first, likelihood, data.to_check())
        if held_out is not None:
            score(first, likelihood, held_out)

        if not count and isinstance(origin, FromScratch):
            suited = planner.count_chains(planner.choose(**asked.for_recipe()), team)
            seeds = origin.seeds(seed, team.from_chief(suited))
            models += origin.models(seeds[len(models) :], data.some)  # The planner's list too.
        recipe = stored.recipe if stored else planner.choose(**asked.for_recipe())
        if not stored:
            claim(recipe.epochs)
        recipe = recipes.Recipe.from_json(team.from_chief(recipe.as_json()))
        batches = data.excerpt(BATCH_NORM_BATCH_FACTOR * recipe.batch_size)
        likeness = Likeness(models, data.some)
        standardize = functools.partial(
            origin.standardization,
            likelihood=likelihood,
            batches=batches,
            has_own_prior=not isinstance(asked.prior, str),
            likeness=likeness,
        )
        found = stored.standardization(models, standardize) if stored else standardize(models)
        # They are measured on an excerpt, which a dataset may shuffle otherwise on each process.
        chiefs, floors = team.from_chief((list(map(dataclasses.asdict, found.units)), found.floors))
        found = Standardization([Units(**each) for each in chiefs], floors)
        units = dict(zip(models, found.units, strict=True))
        wrapped = {model: wrap_in_units(model, each) for model, each in units.items()}
        likelihood = with_floors(likelihood, found.floors)
        if wrapped[first.model] is not first.model:
            first = ChainStart.of(wrapped[first.model], priors_of, seeds[0])
            loss = score(first, likelihood, data.to_check())

        starts = start_chains(first, [wrapped[m] for m in models], seeds, priors_of, likeness)
        if team.are_several and isinstance(asked.prior, str):
            distinct = {id(prior): prior for start in starts for prior in start.priors}
            centres = [getattr(prior, "loc", 0) for prior in distinct.values()]
            require_same_call(team, {"hash of the trained weights": arrays.digest(centres)})
        unfitted, starts = origin.unfitted(starts), origin.moved(starts)
        pilot_starts = unfitted if held_out is None else starts
        inputs = batches if any(start.refresher for start in starts) else []
        for start in {start.refresher: start for start in starts}.values():
            if start.refresher:  # This traces the pass on the main thread, and fails early.
                start.refresher.statistics(start.model.get_weights(), inputs[:1])

        tunes = asked.temperature is None and not stored and bool(pilot_starts)
        tunes &= held_out is not None or asked.has_budget or recipe.steps >= _FEWEST_STEPS_TO_TUNE
        pilots = None
        if tunes:
            is_free = isinstance(origin, FromScratch) and (asked.has_budget or not asked.epochs)
            pilots = piloting.Pilots.of(planner, held_out, pilot_starts, may_stop_early=is_free)
        # Pilots would train on the rows that score them, if the processes held out different ones.
        has_one_split = held_out is not None or are_alike(team, pilots.held_out if pilots else [])
        return cls(
            *(asked, data, held_out, callbacks, inputs, likelihood, found, starts, recipe, planner),
            seed=seed,
            first_loss=team.from_chief(loss),
            team=team,
            are_pilots_chiefs=not has_one_split,
            is_users_model=origin.is_users(models),
            is_resumed=bool(stored),
            is_by_budget=bool(stored and stored.settings.get("is_by_budget")),
            pilot_epochs=pilot_epochs,
            pilots=pilots if has_one_split or not team.are_in_step else None,
            has_noise_floor=any(found.floors) or origin.has_floor(asked.likelihood),
        )

    @functools.cached_property
    def runner(self) -> Runner:
        return self._new_runner(self.data, self.callbacks)

    @functools.cached_property
    def pilots_runner(self) -> Runner:
        """It has no callbacks."""
        assert self.pilots is not None
        data = self.pilots.planner.data
        return (
            self.runner if data is self.data and not self.callbacks else self._new_runner(data, [])
        )

    def recipe_with(self, **changes: Any) -> recipes.Recipe:
        """The recipe of the call that also gave the current batch size and epochs, and these."""
        kept = {"batch_size": self.recipe.batch_size, "epochs": self.recipe.epochs}
        return self.planner.choose(**self.asked.for_recipe() | kept | changes)

    def stages(self, epochs: int, verbose: Verbose) -> list[Stage]:
        """The chief's share of any pilot chains, and then of the chains, of this length."""
        recipe = self.recipe_with(epochs=epochs)
        own = self.team.own_share(self.starts)
        last = self.last_stage([Planned(start, recipe) for start in own], verbose)
        if self.pilots is None:
            return [last]
        trial, predicted = self.pilots.recipes(self.recipe)[0], self._count(self.pilots.held_out)
        predicted *= piloting.MOST_SCORINGS if self.starts[1:] else 1
        planned = self.pilots.plan(recipe)
        pilots = planned if self.are_pilots_chiefs else self.team.own_share(planned)
        predicted = predicted * len(planned) // len(pilots)  # It predicts with every share.
        return [Stage(self.pilots_runner, pilots, trial, predicted), last]

    def last_stage(self, chains: Sequence[Planned], verbose: Verbose) -> Stage:
        """With the predictions that the closing line makes."""
        rows = self._count(self.held_out) or streams.count_examples(self.data.some)
        predicted = min(rows, MOST_ROWS_IN_CLOSING) if verbose else 0
        predicted = predicted * len(self.starts) // len(self.team.own_share(self.starts))
        return Stage(self.runner, chains, self.recipe, predicted)

    def fit_into(self, budget: Budget, seconds_for: Callable[[int], float]) -> None:
        """Sets the length. A short run gets smaller batches, and no pilots on its own rows."""

        def most_epochs() -> int:
            least = recipes.fewest_epochs(self.recipe.steps_per_epoch)
            return budget.most_epochs(seconds_for, least, self.asked.epochs)

        pilots, self.pilots = self.pilots, self.pilots if self.held_out else None
        before, epochs = budget.left, most_epochs()
        smaller = self.recipe_with(epochs=epochs, batch_size=self.asked.batch_size)
        can_time_again = before - budget.left < _SHARE_OF_A_SECOND_TRIAL * budget.left
        if can_time_again and 2 * smaller.batch_size <= self.recipe.batch_size:
            self.recipe = smaller
            epochs = most_epochs()
        enough = math.ceil(_FEWEST_STEPS_TO_TUNE / self.recipe.steps_per_epoch)
        if pilots and not self.pilots and epochs >= enough:
            self.pilots = pilots
            if not budget.allows(seconds_for(enough)):
                self.pilots = None
            epochs = most_epochs()
        self.recipe = self.recipe_with(epochs=epochs)
        self.is_by_budget = epochs != self.asked.epochs

    def follow_chiefs_plan(self) -> None:
        """After the chief alone has called `fit_into`."""
        own = self.recipe.as_json(), self.pilots is not None, self.is_by_budget
        plan, has_pilots, self.is_by_budget = self.team.from_chief(own)
        self.recipe = recipes.Recipe.from_json(plan)
        self.pilots = self.pilots if has_pilots else None

    def pilot_chains(self) -> list[RunningChain]:
        assert self.pilots is not None
        return [
            RunningChain(start, recipe, Recorder(self._new_chain(start)), self.inputs)
            for start, recipe, _ in self.pilots.plan(self.recipe)
        ]

    def follow_best_pilots(self, pilots: Sequence[RunningChain]) -> None:
        assert self.pilots is not None
        choose = functools.partial(
            piloting.choose,
            [pilot.recipe for pilot in pilots],
            lambda group: self.posterior_of([pilots[i] for i in group]),
            self.pilots.held_out,
            for_several_chains=len(self.starts) > 1,
        )
        temperature, epochs = self.team.from_chief(choose())
        self.recipe = self.recipe_with(temperature=temperature, epochs=epochs or self.recipe.epochs)
        self.is_by_budget &= epochs is None
        self.pilot_epochs = sum(pilot.recipe.epochs for pilot in pilots)

    def make_chains(self, directory: SampleDirectory | None) -> list[RunningChain]:
        """Each chain, at its start or at its checkpoint in `directory`."""
        chains = list(map(self._new_chain, self.starts))
        if directory is None:
            return [
                RunningChain(start, self.recipe, Recorder(chain), self.inputs)
                for start, chain in zip(self.starts, chains, strict=True)
            ]
        chosen = {"seed": self.seed, "plan": self.recipe.as_json()}
        chosen |= {"floors": self.standardization.floors}
        running, stored = [], directory.open_chains(chains, self.likelihood, chosen)
        for start, (recorder, checkpoint) in zip(self.starts, stored, strict=True):
            running.append(RunningChain(start, self.recipe, recorder, self.inputs))
            if checkpoint is not None:
                running[-1].resume_from(checkpoint)
        return running

    def posterior_of(self, chains: Sequence[RunningChain]) -> Posterior:
        draws = [draw for chain in chains for draw in chain.recorder.in_order()]
        return Posterior(draws, self.likelihood)

    def _new_runner(
        self, data: TrainingData, callbacks: Sequence[keras.callbacks.Callback]
    ) -> Runner:
        """The compiled loop, unless the callbacks, the data or a model need `fit`."""
        can_compile = not callbacks and all(can_compile_loop(each.model) for each in self.starts)
        if can_compile and data.is_regular:
            return InGroups(data, self.likelihood)
        held_out = self.held_out and keras.utils.pack_x_y_sample_weight(*self.held_out)
        return ThroughFit(data, self.likelihood, callbacks, held_out, copies=self.is_users_model)

    def _count(self, held_out: Rows | None) -> int:
        """Roughly, for a dataset: its batches are taken to be like those of the training data."""
        if held_out is None:
            return 0
        size = self.recipe.batch_size if arrays.is_stream(held_out.x) else 1
        return size * (arrays.count_batches(held_out.x, 1) or self.recipe.steps_per_epoch)

    def _new_chain(self, start: ChainStart) -> Chain:
        pairs = zip(start.model.trainable_weights, start.priors, strict=True)
        return new_chain(start.function, start.weights, self._settings(start), pairs)

    def _settings(self, start: ChainStart) -> dict[str, Any]:
        """The chain's part of `Posterior.settings`."""
        units = units_of(start.model)
        scalings = {"x": units.inputs, "y": units.outputs}
        optional = {
            "columns": arrays.only_labels(self.data.columns),
            "standardized": [name for name, scaling in scalings.items() if scaling],
            "is_cooled": not self.asked.is_users_temperature and self.recipe.temperature < 1,
            "has_noise_floor": self.has_noise_floor,
            "is_by_budget": self.is_by_budget,
            "pilot_epochs": self.pilot_epochs,
        }
        return {
            "method": "AutoSGHMC",
            "temperature": self.recipe.temperature,
            "prior": priors.describe_each(start.model.trainable_weights, start.priors),
            "epochs": self.recipe.epochs,
            "batch_size": self.recipe.batch_size,
            "num_data": self.recipe.num_data,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}


def run_chains(
    runner: Runner,
    chains: Sequence[RunningChain],
    now_and_then: Callable[[], None] = lambda: None,
    *,
    verbose: Verbose,
) -> None:
    """Runs the chains that have not ended, with a progress bar."""
    progress = Progress(verbose, sum(chain.recipe.steps for chain in chains), unit="step")

    def report() -> None:
        progress.move_to(sum(c.steps_done for c in chains))
        now_and_then()

    try:
        runner.run([chain for chain in chains if not chain.has_ended], report)
    finally:
        progress.finish()
