"""A collector's samples across calls of `fit`, and the check that each call continues one chain."""

import hashlib
import json
import os
import uuid
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import Workers
from tfp_bdl._chain import (
    BatchNormPass,
    Recorder,
    RunDirectory,
    are_finite,
    changed_weights,
    new_chain,
)
from tfp_bdl._data import check_column_order
from tfp_bdl._model import (
    Blueprint,
    Identity,
    ModelFunction,
    change_between,
    clean_config,
    warn_of_unknown_data,
)
from tfp_bdl._store import Draw, Record, Store, serialize_for_store
from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._run import Run
from tfp_bdl.likelihoods import Likelihoods

# Keras's backup restores these settings, so they may already differ from the script's.
_RESTORED = ("learning_rate", "temperature", "seed")

_ids_of_stock_optimizers: weakref.WeakKeyDictionary[keras.Optimizer, str] = (
    weakref.WeakKeyDictionary()
)


class _Start(NamedTuple):
    """A `fit` as it starts, after any backup has been restored.

    Attributes:
        run: What tells this chain from others, as JSON.
        step: How many steps the optimizer has taken.
        fingerprint: A hash of the weights and settings at this step, if the `fit` is backed up.
        target: What defines the posterior: the likelihood, the model, and what no backup compares.
        columns: The labels of the data frames.
    """

    run: dict[str, Any]
    step: int
    fingerprint: str | None
    likelihood: Likelihoods
    target: dict[str, Any]
    columns: dict[str, Any]


class SampleCollection:
    """The samples of one chain, in memory or in a directory.

    A directory is locked during `fit`, and becomes a store with the first sample. Of several
    workers only the chief writes to it, and the others learn its steps and its errors.

    Attributes:
        first_step: The step at which the chain's collection began.
    """

    def __init__(self, path: Path | None) -> None:
        self.first_step = 0
        self._path = path
        self._recorder: Recorder | None = None
        self._directory: RunDirectory | None = None
        self._workers: Workers | None = None
        self._model: keras.Model | None = None  # On a worker that reads the chief's store.
        self._chiefs_steps: list[int] = []
        self._has_started_over = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the samples, but neither the lock nor the workers."""
        state = vars(self) | {"_recorder": self._readable_recorder()}
        return state | {"_directory": None, "_workers": None, "_model": None}

    @property
    def steps(self) -> Collection[int]:
        """The steps of the samples."""
        return self._chiefs_steps if self._workers else self._own_steps()

    def draws(self) -> list[Draw]:
        recorder = self._readable_recorder()
        return recorder.in_order() if recorder else []

    def prepare(self, run: Run) -> None:
        """Called from `on_train_begin`, before `fit` starts to read its data."""
        self._unchecked = _data_to_compare(run)
        if self._path is not None and (workers := Workers(run.model)).are_several:
            self._workers, self._model = workers, None if workers.is_chief else run.model

    def open(self, run: Run, likelihood: Likelihoods) -> None:
        """Starts or continues the chain, and refuses to mix it with another."""
        self._unchecked = _settings_to_compare(run) | self._unchecked
        target = {
            "likelihood": clean_config(serialize_for_store(likelihood)),
            "model": Blueprint.of(run.model).identity(),
        }
        start = _Start(
            _identify_run(run, self._path),
            run.sampling.step,
            None if run.backup is None else _fingerprint(run),
            likelihood,
            target | self._unchecked,
            run.describe().get("columns", {}),
        )
        if self._path is None:
            self._open_in_memory(start)
        else:
            self._on_chief(lambda: self._open_directory(run, start))
        self._start = start

    def add(
        self,
        run: Run,
        record: Record,
        batch_norm: BatchNormPass | None,
        describe: Callable[[], dict[str, Any]],
    ) -> bool:
        """Takes a sample, unless the weights are not finite. `describe` gives the settings."""
        return self._on_chief(lambda: self._add(run, record, batch_norm, describe))

    def remove(self, step: int) -> None:
        self._on_chief(lambda: self._recorder.remove(step) if self._recorder else None)

    def close(self) -> None:
        if self._directory is not None:
            self._directory.close()

    def _add(
        self,
        run: Run,
        record: Record,
        batch_norm: BatchNormPass | None,
        describe: Callable[[], dict[str, Any]],
    ) -> bool:
        step, weights = record.step or 0, run.model.weights
        if self._recorder is None:
            chain = new_chain(ModelFunction(run.model), weights, describe(), run.sampling.priors())
            # A store without a sample would block the directory, so whatever can fail comes first.
            if batch_norm is not None:
                measured, batch_norm = batch_norm.statistics(weights, step), None
                weights = [measured.get(i, weight) for i, weight in enumerate(weights)]
            if not are_finite(changed_weights(chain, weights).values()):
                return False
            folder = None
            if self._directory is not None:
                if self._directory.store.exists():
                    raise self._occupied()
                stored_run = self._start.run | {"first_step": self.first_step}
                [folder] = self._directory.create([chain], self._start.likelihood, stored_run)
            self._recorder = Recorder(chain, folder)
        # A resumed run repeats the steps since its backup, and their samples are already held.
        held = self._recorder.draws.get(step)
        if not self._recorder.add(step, weights, record, batch_norm):
            return False
        if held is not None and not _has_trained_weights(held, weights):
            self._check_other_path(step)
        return True

    def _check_other_path(self, step: int) -> None:
        """Called when a repeated step gives other weights than the sample that is held for it.

        A GPU's rounding does that. A backed-up run is known to have the same model, data and
        settings, so the sample that is held is of the same posterior, and is kept.
        """
        if self._has_started_over:  # It only looked like a repeat of the stored run.
            raise self._occupied()
        if self._start.fingerprint is None:
            raise ValueError(
                f"The collector holds another sample of step {step}, so this run has gone back to "
                "an earlier state, and has other data or settings, or another order of batches. "
                "Give it a collector and a `directory` of its own."
            )

    def _open_in_memory(self, start: _Start) -> None:
        if self._recorder is None:
            self.first_step = start.step
            return
        if start.run != self._start.run or start.step <= self.first_step:
            raise ValueError(
                "This collector holds the samples of another run. Make a new collector, and "
                "pool the results with `Posterior.merge`."
            )
        check_column_order(start.columns, self._recorder.chain.settings.get("columns", {}))
        if change := change_between(self._start.target, start.target):
            raise ValueError(
                f"This collector holds samples of another posterior: {change}. Make a new one."
            )

    def _open_directory(self, run: Run, start: _Start) -> None:
        assert self._path is not None
        self.close()
        directory = RunDirectory(self._path, has_ended=run.fit.has_ended if run.fit else None)
        self._directory = directory
        try:
            if directory.store.exists():
                self._resume(directory, run.model, start)
            else:
                self._begin(directory, start)
        except Exception:
            self.close()
            raise

    def _begin(self, directory: RunDirectory, start: _Start) -> None:
        """Opens a directory that holds no sample, and notes the step at which the run began.

        A run that was killed before its first sample reads that step back when it resumes.
        """
        self._recorder, note = None, directory.store.read_start()
        if start.fingerprint and note.get("run") == start.run and note["step"] < start.step:
            self._require_same_target(directory, note.get("identity", {}), start)
        else:
            note = {"run": start.run, "step": start.step, "fingerprint": start.fingerprint}
            note["identity"] = self._unchecked
        directory.begin(note)
        self.first_step = note["step"]

    def _resume(self, directory: RunDirectory, model: keras.Model, start: _Start) -> None:
        folder, note = directory.store.folders()[0], directory.store.read_start()
        stored_run = dict(folder.description["run"] or {})
        first_step = stored_run.pop("first_step", 0)
        # A run that starts at the stored run's first step is accepted only if it is backed up and
        # has the same fingerprint, as after a kill in its first epoch. Any other such run is the
        # script being run a second time, and must not add to these samples.
        is_same_start = start.fingerprint == (note.get("fingerprint") or "")
        self._has_started_over = start.step == first_step and is_same_start
        if stored_run != start.run or not (start.step > first_step or self._has_started_over):
            raise self._occupied()
        check_column_order(start.columns, folder.description["settings"].get("columns", {}))
        target = note.get("identity", {}) | {
            "likelihood": clean_config(directory.store.likelihood_config()),
            "model": folder.blueprint.identity(),
        }
        self._require_same_target(directory, target, start)
        if self._recorder and self._recorder.chain.id == folder.description["id"]:
            chain = self._recorder.chain  # Its function has been traced already.
        else:
            chain = folder.read_chain(ModelFunction(model))
        recorder = Recorder(chain, folder)
        recorder.load()
        self._recorder, self.first_step = recorder, first_step

    def _require_same_target(
        self, directory: RunDirectory, stored: Identity, start: _Start
    ) -> None:
        rule = "new, since it holds samples of another posterior:"
        directory.require_same(stored, start.target, rule)
        if "data" in start.target:
            warn_of_unknown_data(stored, start.target, self._path)

    def _occupied(self) -> FileExistsError:
        return FileExistsError(
            "`directory` already holds the samples of another run. Choose a new one, or restore "
            "that run's model and optimizer to carry it on, as "
            "`tfp_bdl.callbacks.BackupAndRestore` does. "
            f"Received: directory={str(self._path)!r}"
        )

    def _own_steps(self) -> Collection[int]:
        return self._recorder.draws.keys() if self._recorder else ()

    def _on_chief(self, action: Callable[[], Any]) -> Any:
        if self._workers is None:
            return action()
        result, self._chiefs_steps, self.first_step = self._workers.on_chief(
            lambda: (action(), list(self._own_steps()), self.first_step)
        )
        return result

    def _readable_recorder(self) -> Recorder | None:
        """A worker other than the chief has no recorder, so it reads the chief's store."""
        if self._model is None or self._path is None or not self._chiefs_steps:
            return self._recorder
        [folder] = Store(self._path).folders()
        recorder = Recorder(folder.read_chain(ModelFunction(self._model)), folder)
        recorder.load()
        return recorder


def _identify_run(run: Run, directory: Path | None) -> dict[str, Any]:
    """What tells this run's samples from another's.

    A sampler has an identity of its own. A stock optimizer has none, so the path of its backup is
    used or, without a backup, an id that lasts as long as the optimizer object.
    """
    optimizer = run.sampling.optimizer
    kind = {"optimizer": type(optimizer).__name__}
    if own := run.sampling.identity():
        return kind | own
    if run.backup is not None and directory is not None:
        return kind | {"backup": os.path.relpath(run.backup.backup_dir, directory)}
    return kind | {"id": _ids_of_stock_optimizers.setdefault(optimizer, uuid.uuid4().hex)}


def _fingerprint(run: Run) -> str:
    """A hash of the optimizer's settings and of the weights."""
    digest = hashlib.sha256(json.dumps(run.sampling.settings(), sort_keys=True).encode())
    for variable in run.model.weights:
        digest.update(np.asarray(variable.numpy()).tobytes())
    return digest.hexdigest()


def _settings_to_compare(run: Run) -> dict[str, Any]:
    """Our backup compares the whole run, and Keras's backup compares nothing.

    Without a backup, a later `fit` may change the rate or the temperature.
    """
    if run.backup is None or isinstance(run.backup, BackupAndRestore):
        return {}
    settings = run.sampling.settings()
    return {k: v for k, v in settings.items() if not (k in _RESTORED and np.isscalar(v))}


def _data_to_compare(run: Run) -> dict[str, Any]:
    """As `_settings_to_compare`.

    Without a backup, a later `fit` may bring the next part of the data, if that is a dataset or the
    optimizer is a stock one.
    """
    if isinstance(run.backup, BackupAndRestore):
        return {}
    if run.backup is not None:
        return {"data": run.data_fingerprint()}
    has_all_the_data = run.sampling.num_data and run.has_data_in_memory
    return {"data": run.data_fingerprint()} if has_all_the_data else {}


def _has_trained_weights(draw: Draw, weights: list[keras.Variable]) -> bool:
    """Only trained weights are compared, since a draw has its own BatchNorm statistics."""
    return all(
        np.allclose(weights[i].numpy(), value, 1e-3, 1e-5)
        for i, value in draw.read().items()
        if weights[i].trainable
    )
