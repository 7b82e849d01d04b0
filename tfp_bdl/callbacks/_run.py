"""One call of `fit`, or one hand-written loop, as a callback sees it."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import keras

from tfp_bdl._backend import datasets, keras_internals, probes
from tfp_bdl._backend.ordering import Ordered
from tfp_bdl._data import arrays, excerpts, fingerprint, fitted
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm, bytecode, preprocessing
from tfp_bdl._model.blueprint import Blueprint, outline_of
from tfp_bdl.optimizers._sampling import Sampling, sampling_of

_KERAS_BATCH_SIZE = 32


class Run:
    """Made in `on_train_begin`.

    Attributes:
        fit: The call of `fit`; None in a hand-written loop. It holds the training data.
        backup: A callback that may restore the run, ours or Keras's own.
        batch_size: That of a whole batch, if the data says it or a callback has measured it.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self.model: keras.Model = callback.model
        self._callback = callback
        self.fit = probes.running_fit()
        self._params = callback.params or {}
        others = self.fit.callbacks if self.fit else []
        backups = (each for each in others if isinstance(each, keras.callbacks.BackupAndRestore))
        self.backup = next(backups, None)
        self.batch_size = fitted.batch_size(self.fit) if self.fit else None

    @functools.cached_property
    def sampling(self) -> Sampling:
        sampling = sampling_of(self.model.optimizer)
        sampling.plan(lambda: self._count_steps(sampling.step))
        return sampling

    def sync(self) -> None:
        """In an epoch on JAX the variables are empty, until a callback asks for its model."""
        self.model = self._callback.model

    def describe(self) -> dict[str, Any]:
        """For `Posterior.settings`."""
        sizes = {"epochs": self._params.get("epochs"), "batch_size": self.batch_size}
        columns = self.fit and fitted.columns(self.fit)
        return self.sampling.describe() | sizes | ({"columns": columns} if columns else {})

    def identity(self) -> dict[str, Any]:
        """What a `fit` must have in common with one that it carries on, but for its optimizer."""
        return {
            "model": Blueprint.of(self.model).identity(),
            "code": bytecode.of_run([self.model], self.model.loss),
            "loss": outline_of(self.model.loss),
            "loss_weights": outline_of(keras_internals.loss_weights(self.model)),
            "class_weight": str(sorted(((self.fit and self.fit.class_weight) or {}).items())),
            "batches an epoch": self.batches_per_epoch,
            "data": self.data_fingerprint(),
        }

    def data_fingerprint(self) -> fingerprint.Fingerprint:
        """Empty in a hand-written loop, and for a generator, whose batches are all for `fit`."""
        if self.fit is None or isinstance(self.fit.x, Iterator):
            return {}
        if (rows := self._arrays()) is not None:
            return fingerprint.of_arrays(rows)
        size, steps = self.sampling.num_data, self.fit.steps_per_epoch
        passes = self._params.get("epochs") or 0
        if steps:  # An epoch of `fit` may then be a small part of the data.
            passes *= steps * (self.batch_size or 0) / (size or math.inf)
        return fingerprint.of_dataset(self.fit.x, examples=size, is_finite=not steps, epochs=passes)

    @property
    def has_data_in_memory(self) -> bool:
        x = self.fit and self.fit.x
        return self._arrays() is not None or (isinstance(x, Ordered) and not x.contents.is_mapped)

    def excerpt(self) -> list[Rows]:
        """Some training batches to measure BatchNorm on; none if they cannot be read."""
        # What reaches Keras's own `fit` has been through a task's preprocessor already.
        return [rows._replace(x=preprocessing.marked(rows.x)) for rows in self._some_batches()]

    def _some_batches(self) -> list[Rows]:
        if self.fit is None or isinstance(self.fit.x, Iterator):
            return []
        if (rows := self._arrays()) is not None:
            size = batch_norm.BATCH_FACTOR * (self.fit.local("batch_size") or _KERAS_BATCH_SIZE)
            return excerpts.of_arrays(Rows(arrays.as_arrays("x", rows.x)), size)
        data = datasets.undistributed(self.fit.x)
        return excerpts.of_dataset(data) if arrays.is_stream(data) else []

    def _arrays(self) -> Rows | None:
        """Without the rows of `validation_split`."""
        if self.fit is None or not fitted.are_arrays(self.fit.x):
            return None
        return Rows(self.fit.x, self.fit.y, self.fit.local("sample_weight"))

    @property
    def batches_per_call(self) -> int:
        """How many batches Keras trains on between two calls of a batch hook."""
        return self.model.steps_per_execution

    @functools.cached_property
    def batches_per_epoch(self) -> int | None:
        """None if the data does not say how long it is."""
        if self.fit is None:
            return self._params.get("steps") or None
        # `params` comes last: a `CallbackList` of the user's own keeps whatever it was told.
        if not (asked := self.fit.steps_per_epoch):
            try:
                return self.fit.num_batches
            except probes.LostProbeError:
                if not self._params.get("steps"):
                    raise
                return self._params["steps"]
        if asked % self.batches_per_call == 0 or asked == self.fit.num_batches:
            return asked
        # The data goes on past `steps_per_epoch`, so Keras runs its last call of
        # `steps_per_execution` steps in full, and the epoch is rounded up.
        return -(-asked // self.batches_per_call) * self.batches_per_call

    def epochs_left(self, epoch: int) -> float:
        """Counting `epoch` itself; infinite if the loop does not say."""
        return self._params.get("epochs", math.inf) - epoch

    def measure_batch_size(self) -> float | None:
        """Called after the first batches."""
        if size := self.sampling.batch_size:
            return size
        if type(self.model).train_step is not keras.Model.train_step or self.fit is None:
            return None
        # Keras's own list of metrics starts with the mean loss, which its step gives the examples.
        seen = float(keras.Model.metrics.fget(self.model)[0].count.numpy())
        return seen / min(self.batches_per_call, self.fit.num_batches or math.inf) or None

    def _count_steps(self, steps_taken: int) -> int | None:
        """The optimizer's last step. One that has stepped already was restored, from epoch 0."""
        skipped = self.fit.initial_epoch if self.fit and not steps_taken else 0
        steps = (self.batches_per_epoch or math.inf) * self.epochs_left(skipped)
        return int(steps) if math.isfinite(steps) else None
