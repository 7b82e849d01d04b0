"""A backup from which a killed run carries on exactly."""

# ruff: noqa: SLF001

from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import Workers, saved_variables, steps_taken
from tfp_bdl._base import Logs, PathLike, checks
from tfp_bdl._chain import Checkpoint
from tfp_bdl._data import fingerprint_without_inputs
from tfp_bdl._keras import fitting, keras_internals, probes
from tfp_bdl._model import change_between, warn_of_unknown_data
from tfp_bdl._store import Lock, local_path, migrations
from tfp_bdl.callbacks._run import DataFollower, Paced, Run

# What a callback may change. Once the optimizer has stepped, these need not match a backup.
_SET_IN_TRAINING = {"learning_rate", "temperature", "model", "code"}


class BackedUp(keras.callbacks.Callback):
    """A callback whose state is part of the backup, whichever of the two comes first in `fit`."""

    def _catch_up(self) -> None:
        """Does the callback's work for the end of an epoch, unless that is already done."""
        raise NotImplementedError

    def _state(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The state to back up, as JSON and arrays."""
        raise NotImplementedError

    def _restore(self, header: dict[str, Any], values: list[np.ndarray] | None) -> None:
        """Only the chief is given the arrays."""
        raise NotImplementedError


class BackupAndRestore(Paced, keras.callbacks.BackupAndRestore):
    """Lets the same script, run again after a kill at any moment, replay the interrupted epoch.

    The backup holds the weights, the optimizer's state, the layers' noise, the order of `batches`
    and the moments of `SWAG`, but no other callback's state. It is one file, which the chief worker
    replaces atomically when training begins and after each epoch. By contrast, Keras's own callback
    can be killed in mid-write, forgets Dropout's state and the order of the data, and writes from
    every worker.

    Put this callback after any that changes the learning rate, and give a `SampleCollector` a
    `directory`. Raising `epochs` extends a finished run:

    >>> import tempfile
    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> def train(folder, epochs):
    ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    ...     model.compile("sgd", bdl.likelihoods.Normal(1.0))
    ...     data = bdl.batches(np.ones((8, 1)), np.ones(8), batch_size=4)
    ...     backup = bdl.callbacks.BackupAndRestore(folder)
    ...     return model.fit(data, epochs=epochs, callbacks=[backup], shuffle=False, verbose=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     train(folder, epochs=2).epoch, train(folder, epochs=5).epoch
    ([0, 1], [2, 3, 4])

    Args:
        backup_dir: A directory for this `fit` alone, on a local or mounted disk.
        delete_checkpoint: Whether to delete the backup when training ends. If it is kept, a script
            that is killed after `fit` does not train again.

    Raises:
        FileExistsError: From `fit`, if another run is writing to `backup_dir`, or its backup is of
            another model, loss, optimizer or data. The message says what differs.
    """

    def __init__(self, backup_dir: PathLike, *, delete_checkpoint: bool = False) -> None:
        directory = local_path("backup_dir", backup_dir)
        super().__init__(str(directory), delete_checkpoint=delete_checkpoint)
        self._checkpoint = Checkpoint(directory)
        self._lock: Lock | None = None
        self._has_told_the_epoch = False

    def __repr__(self) -> str:
        option = ", delete_checkpoint=True" if self.delete_checkpoint else ""
        return f"{type(self).__name__}({self.backup_dir!r}{option})"

    @property
    def initial_epoch(self) -> int:
        """The epoch at which `fit` will carry on, for a dataset of your own to start at."""
        self._has_told_the_epoch = True
        return (self._checkpoint.read_header() or {"epoch": 0})["epoch"]

    def on_train_begin(self, logs: Logs = None) -> None:
        run = Run.of(self)
        if (fit := run.fit) is None:
            raise ValueError("`BackupAndRestore` works only in `fit`, which it moves to its epoch.")
        run.share_weights()
        self._workers, self._data = Workers(self.model), DataFollower(run)
        self._others = run.callbacks_of_type(BackedUp)
        self._callbacks_arrays: dict[int, np.ndarray] | None = None
        if saved := self._workers.on_chief(self._checkpoint.read_header):
            run.sampling.carry_on(saved["run"], saved["step"])
        self._settings = run.sampling.settings()
        fitting.build(self.model, fit)  # The variables must exist before they can be restored.
        # Each worker reads its data, so that their shuffles stay in step.
        self._identity, self._has_data_in_memory = run.identity(), run.has_data_in_memory
        with fitting.assigning_alone(self._variables()):
            header = self._workers.on_chief(lambda: self._restore(fit))
        self._restored_epoch = header and header["epoch"]
        if header is None:
            self._workers.on_chief(lambda: self._save(fit.initial_epoch))
            return
        self._workers.copy_from_chief(self._variables())
        for other, (state, numbers) in zip(self._others, header.get("callbacks", []), strict=False):
            found = self._callbacks_arrays
            other._restore(state, None if found is None else [found.pop(i) for i in numbers])
        for order, seed in zip(self._data.orders, header["data_seeds"], strict=False):
            order.seed = seed
        keras_internals.set_initial_epoch(self.model, header["epoch"])
        self._data.move_to(header["epoch"])

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._restored_epoch and epoch < self._restored_epoch:
            raise probes.LostProbeError("how to start `fit` at the restored epoch")
        self._data.move_to(epoch)
        self._batches_done = 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches_done = max(self._batches_done, batch + 1)  # JAX calls it in any order.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        is_cut_short = self.model.stop_training and self._batches_done < (self.params["steps"] or 0)
        if not is_cut_short:
            for other in self._others:
                other._catch_up()
            self._workers.on_chief(lambda: self._save(epoch + 1))

    def on_train_end(self, logs: Logs = None) -> None:
        keras_internals.set_initial_epoch(self.model, None)  # Or a later `fit` would start there.
        if self._lock is not None:
            if self.delete_checkpoint:
                self._checkpoint.path.unlink()
            self._lock.release()

    def _variables(self) -> list[keras.Variable]:
        """Unlike `model.weights`, these include the states of seed generators."""
        return [*self.model.variables, *saved_variables(self.model.optimizer)]

    def _save(self, epoch: int) -> None:
        values, states = self._variables(), []
        for state, own in (other._state() for other in self._others):
            states.append([state, list(range(len(values), len(values) + len(own)))])
            values += own
        header = {
            "epoch": epoch,
            "step": steps_taken(self.model.optimizer),
            "data_seeds": [int(order.seed) for order in self._data.orders],
            "run": self._describe_run(),
            "identity": self._identity,
            "callbacks": states,
        }
        self._checkpoint.write(header, values)

    def _restore(self, fit: probes.FitCall) -> dict[str, Any] | None:
        """Restores the variables and returns the backup's header, if there is one to resume."""
        path = self._checkpoint.path
        self._lock = Lock(path.with_name(".backup.lock"), is_abandoned=fit.has_ended)
        header = self._checkpoint.read_header()
        if header is None:
            return None
        header, arrays = migrations.upgrade_backup(
            header, self._checkpoint.read_arrays(), len(self.model.trainable_weights)
        )
        if change := self._change_since(header):
            if header["step"] == 0:  # There is no work to lose.
                return None
            rule = f"new, or this run's own, but since its backup was made, {change}"
            raise FileExistsError(checks.message("backup_dir", rule, self.backup_dir))
        if header["step"]:
            warn_of_unknown_data(header.get("identity", {}), self._identity, path)
        self._settings, self._identity = header["run"], header.get("identity", self._identity)
        values = dict(enumerate(arrays))
        for index, variable in enumerate(self._variables()):
            variable.assign(values.pop(index))
        self._callbacks_arrays = values
        return header

    def _change_since(self, header: dict[str, Any]) -> str | None:
        theirs = header["run"] | header.get("identity", {})
        ours = self._describe_run() | self._identity
        if steps_taken(self.model.optimizer):  # An interrupted `fit` is being called again.
            ours = {key: value for key, value in ours.items() if key not in _SET_IN_TRAINING}
        # A dataset that starts at that epoch may augment its inputs by the epoch.
        if self._has_told_the_epoch and not self._has_data_in_memory:
            ours["data"] = fingerprint_without_inputs(ours["data"])
        return change_between(theirs, ours)

    def _describe_run(self) -> dict[str, Any]:
        return self._settings | {"shapes": [list(v.shape) for v in self._variables()]}
