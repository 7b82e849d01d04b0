"""Samples streamed to a store, which a later process can carry on."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras

from tfp_bdl._backend import Workers
from tfp_bdl._base import checks
from tfp_bdl._model import identity, outline
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._storage.lock import Lock
from tfp_bdl.callbacks._collector.sinks import (
    Measure,
    Sink,
    SnapshotSink,
    Start,
    Variables,
    change_of_target,
)
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior._sources import stored
from tfp_bdl.posterior._sources.source import Chain, Draw, Record
from tfp_bdl.posterior._store.chain_folder import ChainFolder
from tfp_bdl.posterior._store.directory import Store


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
        return self._folder.write(step, chain, stored.header_for(record), weights)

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
            "likelihood": outline.cleaned(self._store.likelihood_config()),
            "model": folder.blueprint.identity(),
        }
        self._refuse_change(target, folder.description.get("settings", {}), model, start)
        chain = self._chain
        if chain is None or chain.id != folder.description["id"]:
            chain = folder.read_chain(ModelFunction(model))
        self._draws = {int(draw.record.step or 0): draw for draw in folder.read_draws(chain)}
        self._chain, self._folder, self.first_step = chain, folder, first_step

    def _refuse_change(
        self, old: identity.Identity, settings: dict[str, Any], model: keras.Model, start: Start
    ) -> None:
        if change := change_of_target(old, settings, model, start):
            rule = f"new, since it holds samples of another posterior: {change}"
            raise FileExistsError(checks.message("directory", rule, str(self._store.path)))
        if "data" in start.unchecked:
            identity.warn_of_unknown_data(old, start.unchecked, self._store.path)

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
