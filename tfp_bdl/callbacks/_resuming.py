"""What a collector must do for a run that is backed up, so that it carries on exactly."""

import hashlib
import json
import os
import uuid
import weakref
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._chain import Plan, Selection
from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._run import DataFollower, Run
from tfp_bdl.callbacks._sinks import Sink, Start
from tfp_bdl.likelihoods import Likelihoods

_RESTORED = ("learning_rate", "temperature", "seed")

_ids_of_stock_optimizers: weakref.WeakKeyDictionary[keras.Optimizer, str] = (
    weakref.WeakKeyDictionary()
)


class Resuming:
    """Made in `on_train_begin`, where a backup may or may not have been restored yet."""

    def __init__(self, run: Run, directory: Path | None) -> None:
        self._run, self._directory = run, directory
        self._first_epoch = run.fit.initial_epoch if run.fit else None
        self._data: DataFollower | None = None
        self._unchecked = _left_to_compare(run)
        if run.backup is not None:
            _check_backup(run.backup, directory)
            if not isinstance(run.backup, BackupAndRestore):  # Ours moves the data itself.
                self._data = DataFollower(run)

    def move_data_to(self, epoch: int) -> None:
        if self._data is not None:
            self._data.move_to(epoch)

    def start(self, step: int, likelihood: Likelihoods) -> Start:
        """How the sink is to recognise the run, once any backup has been restored."""
        fingerprint = None if self._run.backup is None else self._fingerprint()
        has_ended = self._run.fit.has_ended if self._run.fit else None
        describe, unchecked = self._run.describe, self._unchecked
        return Start(
            self._identity(), step, likelihood, fingerprint, has_ended, describe, unchecked
        )

    def has_missed_a_sample(self, step: int, selection: Selection, sink: Sink) -> bool:
        """Whether the sample due at the restored step was never stored.

        An epoch's end writes the backup and the sample one after the other, and the process may
        have been killed between the two.
        """
        is_latest = step > sink.first_step and step >= max(sink.steps, default=step)
        return self._run.backup is not None and is_latest and selection.is_due_at_epoch_end(step)

    def refuse_lost_samples(self, epoch: int, step: int, plan: Plan, sink: Sink) -> None:
        """`epoch` and `step` are those at which the run has started."""
        is_restored = self._first_epoch is not None and epoch > self._first_epoch
        if is_restored and sink.first_step == step and plan.between(0, step).size:
            sink.close()
            raise FileNotFoundError(
                f"The run was restored at step {step}, but {self._directory} does not hold its "
                f"samples from before. Give the collector their `directory`, or `burn_in={step}` "
                "to collect from here on."
            )

    def _identity(self) -> dict[str, Any]:
        """What tells this run's samples from another's.

        A sampler has an identity of its own. A stock optimizer has none, so the path of its backup
        is used or, without one, an id that lasts as long as the optimizer object.
        """
        sampling, backup = self._run.sampling, self._run.backup
        kind = {"optimizer": type(sampling.optimizer).__name__}
        if own := sampling.identity():
            return kind | own
        if backup is not None and self._directory is not None:
            return kind | {"backup": os.path.relpath(backup.backup_dir, self._directory)}
        return kind | {
            "id": _ids_of_stock_optimizers.setdefault(sampling.optimizer, uuid.uuid4().hex)
        }

    def _fingerprint(self) -> str:
        """Of the weights and the optimizer's settings."""
        digest = hashlib.sha256(json.dumps(self._run.sampling.settings(), sort_keys=True).encode())
        for variable in self._run.model.weights:
            digest.update(np.asarray(variable.numpy()).tobytes())
        return digest.hexdigest()


def _left_to_compare(run: Run) -> dict[str, Any]:
    """Our backup compares the whole run, and Keras's nothing.

    Without either, a later `fit` may change the rate or the temperature, and may bring the next
    part of the data, as a dataset or to a stock optimizer.
    """
    if isinstance(run.backup, BackupAndRestore):
        return {}
    if run.backup is not None:
        settings = run.sampling.settings()
        # Keras's backup may have been restored by now, and has a rate and a temperature of its own.
        fixed = {k: v for k, v in settings.items() if not (k in _RESTORED and np.isscalar(v))}
        return fixed | {"data": run.data_fingerprint()}
    is_whole = run.sampling.num_data and run.has_data_in_memory
    return {"data": run.data_fingerprint()} if is_whole else {}


def _check_backup(backup: keras.callbacks.BackupAndRestore, directory: Path | None) -> None:
    if backup.save_freq != "epoch":
        rule = "'epoch': Keras would rerun the whole epoch from its middle, and cycles would slip"
        raise ValueError(checks.message("save_freq", rule, backup.save_freq))
    if directory is None:
        rule = "given if the run is backed up, or a resumed run would lack its earlier samples"
        raise ValueError(checks.message("directory", rule, directory))
    is_inside = directory.resolve().is_relative_to(Path(backup.backup_dir).resolve())
    if is_inside and backup.delete_checkpoint:
        rule = "outside the backup's, which is deleted when training ends"
        raise ValueError(checks.message("directory", rule, str(directory)))
