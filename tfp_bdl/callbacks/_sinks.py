"""Where a collector's samples go. Memory, a store and another worker's store are alike to it."""

import abc
import dataclasses
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import Workers
from tfp_bdl._base import checks
from tfp_bdl._data import check_column_order
from tfp_bdl._model import (
    Blueprint,
    Identity,
    ModelFunction,
    change_between,
    clean_config,
    warn_of_unknown_data,
)
from tfp_bdl._store import (
    Chain,
    ChainFolder,
    Draw,
    Lock,
    Record,
    Store,
    Values,
    header_for,
    in_memory,
    serialize_for_store,
)
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.optimizers import Report, sampling_of
from tfp_bdl.priors import Prior

# MERGED records:
# What the collector notes of a sampler: in the logs, and with each draw for the diagnostics.


def of_draw(
    step: int,
    cycle: int | None,
    report: Report,
    examples: tuple[int, int] | None,
    *,
    is_weighted: bool,
) -> Record:
    """`examples` bounds the size of the data that `fit` was given."""
    kinetic = [each for each in report.kinetic if each.size and math.isfinite(each.total)]
    return Record(
        step,
        cycle,
        report.step_size,
        report.temperature,
        report.num_data,
        examples,
        kinetic or None,
        report.seed,
        is_weighted,
    )


def kinetic_logs(report: Report) -> dict[str, float]:
    if not (size := sum(each.size for each in report.kinetic)):
        return {}
    return {"kinetic_temperature": sum(each.total for each in report.kinetic) / size}


def priors_of(
    model: keras.Model, pairs: list[tuple[keras.Variable, Prior | None]] | None
) -> list[Any] | None:
    """For each sampled weight, its position and its prior's config; None if they are not known."""
    if pairs is None:
        return None
    position_of = {id(variable): position for position, variable in enumerate(model.weights)}
    entries = []
    for variable, prior in pairs:
        config = serialize_for_store(prior)
        if id(variable) not in position_of or (config is None and prior is not None):
            return None
        entries.append([position_of[id(variable)], config])
    return entries


# MERGED sinks


# Some of a model's weights, by their position in `model.weights`.
Variables = dict[int, keras.Variable | np.ndarray]
# Gives the BatchNorm statistics that go with the model's present weights.
Measure = Callable[[], Values]


@dataclasses.dataclass(frozen=True)
class Start:
    """What a sink needs to tell whether a `fit` continues the chain that it holds.

    Attributes:
        identity: What tells the chain from others, as JSON.
        step: How many steps the optimizer has taken already.
        likelihood: What the samples are to predict with.
        fingerprint: A hash of the weights and settings at this step, if the fit is backed up.
        has_ended: Whether the fit is over, also if it raised; None if that cannot be told.
        describe: Gives the chain's `settings`, some of which only the first batch shows.
        unchecked: The part of the run's identity that no backup of ours has compared.
    """

    identity: dict[str, Any]
    step: int
    likelihood: Likelihoods
    fingerprint: str | None
    has_ended: Callable[[], bool] | None
    describe: Callable[[], dict[str, Any]]
    unchecked: dict[str, Any]


class Sink(abc.ABC):
    """Holds the samples of one chain, over any number of fits.

    Attributes:
        first_step: The step at which the chain's collection began.
    """

    first_step = 0

    @property
    @abc.abstractmethod
    def steps(self) -> Collection[int]:
        """Those of the samples that it holds."""

    @abc.abstractmethod
    def open(self, model: keras.Model, start: Start) -> None:
        """Starts or resumes a chain, and refuses to mix it with another."""

    @abc.abstractmethod
    def add(self, model: keras.Model, step: int, record: Record, measure: Measure) -> bool:
        """Takes a sample of the model's weights, unless they are not finite."""

    @abc.abstractmethod
    def remove(self, step: int) -> None: ...

    @abc.abstractmethod
    def draws(self) -> list[Draw]:
        """In the order of their steps."""

    def close(self) -> None:  # noqa: B027
        """The fit has ended."""


class SnapshotSink(Sink):
    """Keeps each sample as a draw. A subclass says where."""

    def __init__(self) -> None:
        self._draws: dict[int, Draw] = {}
        self._chain: Chain | None = None
        self._describe: Callable[[], dict[str, Any]] = dict
        self._is_backed_up = False

    @property
    def steps(self) -> Collection[int]:
        return self._draws.keys()

    def add(self, model: keras.Model, step: int, record: Record, measure: Measure) -> bool:
        chain = self._chain or self._new_chain(model)
        weights = chain.changed(model)  # Variables, so that a store can copy one at a time.
        if not all(np.isfinite(weight.numpy()).all() for weight in weights.values()):
            return False
        if step not in self._draws:
            self._draws[step] = self._keep(chain, step, record, weights | measure())
            self._chain = chain
        elif not _are_close(weights, self._draws[step]):
            # A resumed run repeats the steps since its backup, whose samples are already held.
            self._on_other_path(step)
        return True

    def remove(self, step: int) -> None:
        del self._draws[step]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_describe": dict}  # It is bound to a fit, and so to its data.

    def draws(self) -> list[Draw]:
        return [draw for _, draw in sorted(self._draws.items())]

    @abc.abstractmethod
    def _keep(self, chain: Chain, step: int, record: Record, weights: Variables) -> Draw: ...

    def _new_chain(self, model: keras.Model) -> Chain:
        priors = priors_of(model, sampling_of(model.optimizer).priors())
        return Chain.starting_at(model, priors, self._describe())

    def _on_other_path(self, step: int) -> None:
        """Called when a replayed step gives other weights than the sample held for it.

        A GPU's rounding does that. A backed-up run is known to have the same model, data and
        settings, so the sample that is held is of the same posterior, and stands.
        """
        if not self._is_backed_up:
            raise ValueError(
                f"The collector holds another sample of step {step}, so this run has gone back to "
                "an earlier state, and has other data or settings, or another order of batches. "
                "Give it a collector and a `directory` of its own."
            )


class MemorySink(SnapshotSink):
    _identity: dict[str, Any] | None = None

    def open(self, model: keras.Model, start: Start) -> None:
        if self._chain is None:
            self.first_step = start.step
        elif start.identity != self._identity or start.step <= self.first_step:
            raise ValueError(
                "This collector holds the samples of another run. Make a new collector, and "
                "pool the results with `Posterior.merge`."
            )
        elif change := change_of_target(self._target, self._chain.settings, model, start):
            raise ValueError(
                f"This collector holds samples of another posterior: {change}. Make a new one."
            )
        self._identity, self._describe = start.identity, start.describe
        self._target: dict[str, Any] = _target_of(model, start)

    def _keep(self, chain: Chain, step: int, record: Record, weights: Variables) -> Draw:
        values = {i: w if isinstance(w, np.ndarray) else w.numpy() for i, w in weights.items()}
        return in_memory(chain, record, values)


def change_of_target(
    old: Identity, settings: dict[str, Any], model: keras.Model, start: Start
) -> str | None:
    """How a fit differs from the one that had this identity and these settings."""
    check_column_order(start.describe().get("columns", {}), settings.get("columns", {}))
    return change_between(old, _target_of(model, start))


def _target_of(model: keras.Model, start: Start) -> dict[str, Any]:
    likelihood = clean_config(serialize_for_store(start.likelihood))
    return {"likelihood": likelihood, "model": Blueprint.of(model).identity()} | start.unchecked


def _are_close(weights: Variables, draw: Draw) -> bool:
    """In what is trained. A draw's statistics are not the model's moving averages."""
    held = draw.read()
    trained = {i: w for i, w in weights.items() if i in held and getattr(w, "trainable", False)}
    return all(np.allclose(np.array(w), held[i], 1e-3, 1e-5) for i, w in trained.items())


# MERGED store_sinks:
# Samples streamed to a store, which a later process can carry on.


class StoreSink(SnapshotSink):
    """It locks the store while it is open, and creates it with the first sample."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._store = Store(directory)
        self._folder: ChainFolder | None = None
        self._lock: Lock | None = None
        self._identity: dict[str, Any] = {}
        self._likelihood: Likelihoods = None
        self._has_started_over = False

    def open(self, model: keras.Model, start: Start) -> None:
        self.close()
        self._lock = self._store.lock(is_abandoned=start.has_ended)
        try:
            if self._store.exists():
                self._resume(model, start)
            else:
                self._begin_anew(model, start)
        except Exception:
            self.close()
            raise
        self._identity, self._likelihood = start.identity, start.likelihood
        self._describe, self._is_backed_up = start.describe, start.fingerprint is not None

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lock": None}

    def remove(self, step: int) -> None:
        super().remove(step)
        if self._folder is not None:
            self._folder.remove(step)

    def _keep(self, chain: Chain, step: int, record: Record, weights: Variables) -> Draw:
        self._folder = self._folder or self._create(chain)
        return self._folder.write(step, chain, header_for(record), weights)

    def _on_other_path(self, step: int) -> None:
        # A run that began at the stored run's first step was taken for a replay of it. Other
        # weights show that it is another run.
        if self._has_started_over:
            raise self._occupied()
        super()._on_other_path(step)

    def _create(self, chain: Chain) -> ChainFolder:
        if self._store.exists():
            raise self._occupied()
        folder = self._store.new_folder()
        folder.describe(chain, is_markov=True, run=self._identity | {"first_step": self.first_step})
        self._store.commit([folder], self._likelihood)
        self._chain = chain
        return folder

    def _begin_anew(self, model: keras.Model, start: Start) -> None:
        """Opens a directory that holds no sample, and notes the step at which the run began.

        A run that was killed before its first sample reads that step back when it resumes.
        """
        self._draws, self._chain, self._folder = {}, None, None
        self._store.remove_empty_folders()
        note = self._store.read_start()
        if start.fingerprint and note.get("run") == start.identity and note["step"] < start.step:
            self._refuse_change(note.get("identity", {}), {}, model, start)
            self.first_step = note["step"]
            return
        self.first_step = start.step
        note = {"run": start.identity, "step": start.step, "fingerprint": start.fingerprint}
        self._store.write_start(note | {"identity": start.unchecked})

    def _resume(self, model: keras.Model, start: Start) -> None:
        folder = self._store.folders()[0]
        stored_run = dict(folder.description["run"] or {})
        first_step = stored_run.pop("first_step", 0)
        # A run that starts at the stored run's first step is accepted only if it is backed up
        # and has the same fingerprint, as after a kill in its first epoch.
        # Any other is the script run a second time, and must not add to these samples.
        is_same_start = start.fingerprint == (self._store.read_start().get("fingerprint") or "")
        self._has_started_over = start.step == first_step and is_same_start
        if stored_run != start.identity or not (start.step > first_step or self._has_started_over):
            raise self._occupied()
        target = self._store.read_start().get("identity", {}) | {
            "likelihood": clean_config(self._store.likelihood_config()),
            "model": folder.blueprint.identity(),
        }
        self._refuse_change(target, folder.description.get("settings", {}), model, start)
        chain = self._chain
        if chain is None or chain.id != folder.description["id"]:
            chain = folder.read_chain(ModelFunction(model))
        self._draws = {int(draw.record.step or 0): draw for draw in folder.read_draws(chain)}
        self._chain, self._folder, self.first_step = chain, folder, first_step

    def _refuse_change(
        self, old: Identity, settings: dict[str, Any], model: keras.Model, start: Start
    ) -> None:
        if change := change_of_target(old, settings, model, start):
            rule = f"new, since it holds samples of another posterior: {change}"
            raise FileExistsError(checks.message("directory", rule, str(self._store.path)))
        if "data" in start.unchecked:
            warn_of_unknown_data(old, start.unchecked, self._store.path)

    def _occupied(self) -> FileExistsError:
        return FileExistsError(
            "`directory` already holds the samples of another run. Choose a new one, or restore "
            "that run's model and optimizer to carry it on, as "
            "`tfp_bdl.callbacks.BackupAndRestore` does. "
            f"Received: directory={str(self._store.path)!r}"
        )


class ChiefSink(Sink):
    """A store that only the chief of several workers writes. All learn its steps and its errors."""

    def __init__(self, directory: Path, model: keras.Model) -> None:
        self._directory, self._model, self._workers = directory, model, Workers(model)
        self._chiefs = StoreSink(directory)
        self._steps: list[int] = []

    @property
    def steps(self) -> Collection[int]:
        return self._steps

    def open(self, model: keras.Model, start: Start) -> None:
        self._on_chief(lambda: self._chiefs.open(model, start))

    def add(self, model: keras.Model, step: int, record: Record, measure: Measure) -> bool:
        return self._on_chief(lambda: self._chiefs.add(model, step, record, measure))

    def remove(self, step: int) -> None:
        self._on_chief(lambda: self._chiefs.remove(step))

    def draws(self) -> list[Draw]:
        if self._workers.is_chief:
            return self._chiefs.draws()
        return Store(self._directory).read_draws(self._model, None, skip_damaged=False)

    def close(self) -> None:
        self._chiefs.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the samples, but not the workers."""
        draws = dict(zip(sorted(self._steps), self.draws() if self._steps else [], strict=True))
        return StoreSink, (self._directory,), {"_draws": draws}

    def _on_chief(self, action: Callable[[], Any]) -> Any:
        result, self._steps, self.first_step = self._workers.on_chief(
            lambda: (action(), list(self._chiefs.steps), self._chiefs.first_step)
        )
        return result
