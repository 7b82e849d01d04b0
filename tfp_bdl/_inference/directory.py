"""The `directory` of `sample`, which only the same call may carry on, perhaps with more chains.

Its `start.json` holds the `call`, which is what the user gave, and what `sample` then had `chosen`.
A later call must match the first and takes over the second, so that no default can change a run.
"""

import contextlib
import functools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend import Team
from tfp_bdl._base import PathLike, checks
from tfp_bdl._chain import Checkpoint, Recorder, RunStore
from tfp_bdl._data import Rows, arrays
from tfp_bdl._inference.data import InMemory, TrainingData, fingerprint_of
from tfp_bdl._inference.models import Standardization, read_priors
from tfp_bdl._inference.origins import Asked
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._model import (
    Blueprint,
    change_between,
    hash_users_code,
    outline_of,
    warn_of_unknown_data,
)
from tfp_bdl._store import Chain, ChainFolder, Place, migrations, place_of
from tfp_bdl._units import Units
from tfp_bdl.likelihoods import Likelihoods

_RULE = "new, or that of the same call, but"
_BY_CHAIN = ("model", "given weights", "prior")
_AUTO = "auto"


class SampleDirectory(RunStore):
    """A store of the draws so far, with a checkpoint in each chain's folder.

    The chief writes what the chains share, and each process the folders of its own chains. Every
    process must make the same calls.
    """

    def __init__(self, place: Place, data: TrainingData, team: Team) -> None:
        super().__init__(place.store)
        self._place, self._data, self._team = place, data, team
        self._own: Sequence[ChainFolder] = []  # Those that this process writes.

    @classmethod
    @contextlib.contextmanager
    def opened(cls, directory: PathLike, data: TrainingData, team: Team) -> Iterator[Self]:
        """It is locked in the block."""
        with place_of(directory) as place, contextlib.ExitStack() as stack:

            def lock() -> None:
                stack.callback(place.store.lock(team.index).release)

            team.on_chief(lock)
            if team.are_several:
                _require_shared(place, team)
                team.on_each(lambda: None if team.is_chief else lock())
            team.on_each(place.fetch_outline)
            yield cls(place, data, team)

    @property
    def has_run(self) -> bool:
        """Whether an earlier call began here. The other properties are what that call chose."""
        return self.store.exists()

    @property
    def seed(self) -> int:
        return self._start["chosen"]["seed"]

    @property
    def recipe(self) -> Recipe:
        return Recipe.from_json(self._start["chosen"]["plan"])

    @property
    def settings(self) -> dict[str, Any]:
        """The first chain's part of `Posterior.settings`."""
        return self._folders[0].description["settings"]

    @property
    def earlier_chains(self) -> int:
        """How many chains there were before the latest were added; 0 if none were added."""
        return self._start["chosen"].get("earlier_chains", 0)

    def claim(self, call: dict[str, Any]) -> None:
        """Refuses the directory of another call. `call` is this one's identity."""
        self._call = json.loads(json.dumps(call))
        if self.has_run:
            self._require_stored(self._call)
        name = self._team.from_chief(uuid.uuid4().hex)
        self._team.on_each(lambda: self._place.take_over(name, is_chief=self._team.is_chief))

    def _require_stored(self, call: dict[str, Any]) -> None:
        stored, recipe, data = self._start["call"], self.recipe, self._data
        stored = stored | {"chains": max(len(self._folders), len(call["model"]))}
        current = call | {"chains": len(call["model"])}
        for name in ("epochs", "batch_size", "temperature"):
            chosen = getattr(recipe, name)
            if call[name] == chosen:  # It is no change to give what was chosen.
                del current[name]
            elif call[name] != _AUTO and stored.get(name, _AUTO) == _AUTO:
                stored[name] = chosen
        if "floors" not in self._start["chosen"] and call["prior"] == _AUTO:
            del current["prior"]  # Version 0.2 did not store whether it had chosen the prior.
        if "data's hash" in stored:
            current["data's hash"] = (
                arrays.digest(data.rows) if isinstance(data, InMemory) else None
            )
        self.require_same(stored, current, _RULE)
        name, steps = "steps in an epoch", data.steps_per_epoch(recipe.batch_size)
        self.require_same({name: recipe.steps_per_epoch}, {name: steps}, _RULE)
        warn_of_unknown_data(stored, current, self._place.name)

    def priors(self, index: int, model: keras.Model) -> list[priors.Prior | None] | None:
        """Those that were chosen for this chain, or for one like it. `claim` comes first."""
        folder = self._folder_like(index)
        return None if folder is None else read_priors(folder.description["priors"], model)

    def standardization(
        self, models: Sequence[keras.Model], choose: Callable[..., Standardization]
    ) -> Standardization:
        """As `priors`. Only an added chain with a new architecture gets its units from `choose`."""
        if "floors" not in self._start["chosen"]:  # Version 0.2 had no units, so this only warns.
            choose(models[:1], has_own_prior=True)
        folders = map(self._folder_like, range(len(models)))
        units = [
            Units(**folder.description["units"]) if folder else choose([model]).units[0]
            for model, folder in zip(models, folders, strict=True)
        ]
        return Standardization(units, self._start["chosen"].get("floors", []))

    def open_chains(
        self, chains: Sequence[Chain], likelihood: Likelihoods, chosen: dict[str, Any]
    ) -> list[tuple[Recorder, Checkpoint | None]]:
        """Each chain's recorder and, if this process runs it, its checkpoint.

        The first call stores `chosen` for later ones.
        """
        team, place = self._team, self._place
        team.on_chief(lambda: self._add_chains(chains, likelihood, chosen))
        if not team.is_chief:
            place.fetch_outline()
        for stale in ("_start", "_folders"):
            vars(self).pop(stale, None)
        folders = self._folders
        place.fetch_chains(own := team.own_share(folders))
        if team.are_in_step and not team.is_chief:  # It takes the chief's steps, in a copy.
            own = folders = self.store.copy().folders()
        else:
            self._own = own
        if team.are_in_step:
            team.wait()  # The chief is about to change what the others copy.
        return [
            (
                Recorder(folder.read_chain(chain.function), folder),
                self._checkpoint(folder) if folder in own else None,
            )
            for folder, chain in zip(folders, chains, strict=True)
        ]

    def flush(self) -> None:
        """Returns once what this process has written would survive its end."""
        self._place.flush(self._own)

    def load_draws(self, recorders: dict[int, Recorder]) -> None:
        """Reads what other processes have written, for the chains at these positions."""
        self._place.fetch_chains([self._folders[index] for index in recorders])
        for index, recorder in recorders.items():
            recorder.chain.optimized = self._folders[index].read_optimized()
            recorder.load()

    def _checkpoint(self, folder: ChainFolder) -> Checkpoint:
        if folder not in self._own:
            return Checkpoint(folder.path)
        return Checkpoint(folder.path, after_write=lambda: self._place.publish_soon(folder))

    def _add_chains(
        self, chains: Sequence[Chain], likelihood: Likelihoods, chosen: dict[str, Any]
    ) -> None:
        if not self.has_run:
            self.begin({"call": self._call, "chosen": chosen})
            self._place.publish_outline(self.create(chains, likelihood))
        elif added := chains[len(self._folders) :]:
            call = self._start["call"] | {
                key: self._call[key] for key in _BY_CHAIN if self._call[key] != _AUTO
            }
            self._start["chosen"]["earlier_chains"] = len(self._folders)
            self.store.write_start({"call": call, "chosen": self._start["chosen"]})
            self._place.publish_outline(self.create(added, likelihood, after=self._folders))

    @functools.cached_property
    def _folders(self) -> list[ChainFolder]:
        return self.store.folders()

    @functools.cached_property
    def _start(self) -> dict[str, Any]:
        start = self.store.read_start()
        if "sampler" in start.get("call", {}):  # Version 0.2 wrote it.
            models = [folder.blueprint.identity() for folder in self._folders]
            is_weighted = self._data.some.sample_weight is not None
            return migrations.upgrade_sample_start(start, models, is_weighted=is_weighted)
        if "plan" not in start.get("chosen", {}):
            raise self.refusal(f"{_RULE} it holds another posterior")
        return start

    def _folder_like(self, index: int) -> ChainFolder | None:
        """A chain's own folder or, for an added chain, that of one with the same architecture."""
        if index < len(self._folders):
            return self._folders[index]
        models = [{"model": each} for each in self._call["model"].values()]
        pairs = zip(self._folders, models, strict=False)
        return next((f for f, model in pairs if not change_between(model, models[index])), None)


def _require_shared(place: Place, team: Team) -> None:
    mark = team.from_chief(f".shared-{uuid.uuid4().hex[:12]}")
    team.on_chief(lambda: place.add_mark(mark))
    sees = team.on_each(lambda: place.has_mark(mark))
    team.on_chief(lambda: place.remove_mark(mark))
    if not all(sees):
        rule = (
            "on a disk that all the processes share, or a bucket's address, but process "
            f"{sees.index(False)} does not see what process 0 writes there"
        )
        raise ValueError(checks.message("directory", rule, place.name))


def identify_call(
    models: Sequence[keras.Model],
    given_weights: Sequence[str],
    likelihood: Likelihoods,
    asked: Asked,
    data: TrainingData,
    held_out: Rows | None,
    epochs: int,
) -> dict[str, Any]:
    """What must be the same in two starts of one run, which has about so many `epochs`."""

    def describe_priors(model: keras.Model) -> list[Any]:
        assert not isinstance(asked.prior, str)
        return list(map(priors.describe, priors.resolve(asked.prior, model.trainable_weights)))

    may_tune = held_out is not None and asked.temperature is None
    return {
        "model": _by_chain(Blueprint.of(model).identity() for model in models),
        "code": hash_users_code(models, likelihood),
        "given weights": _by_chain(given_weights),
        "prior": _AUTO if isinstance(asked.prior, str) else _by_chain(map(describe_priors, models)),
        "likelihood": repr(likelihood),
        "likelihood's settings": outline_of(likelihood),
        "data": data.fingerprint(epochs),
        "validation_data": fingerprint_of(held_out) if held_out and may_tune else None,
        "columns": arrays.only_labels(data.columns),
        "num_data": data.size,
        "epochs": asked.epochs or _AUTO,
        "batch_size": data.batch_size or min(asked.batch_size or 0, data.size) or _AUTO,
        "temperature": asked.temperature or _AUTO,
    }


def _by_chain(values: Iterable[Any]) -> dict[str, Any]:
    """Keyed, so that another number of chains is not also reported as other models."""
    return {f"chain {index}": value for index, value in enumerate(values)}
