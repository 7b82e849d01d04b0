"""One call of `fit`, or one hand-written loop, as a callback sees it."""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import keras

from tfp_bdl._base import Inputs
from tfp_bdl._data import (
    Fingerprint,
    Rows,
    arrays,
    fingerprint_arrays,
    fingerprint_dataset,
    fit_batch_size,
    fit_columns,
    fits_on_arrays,
    streams,
)
from tfp_bdl._keras import Ordered, datasets, keras_internals, probes
from tfp_bdl._model import (
    BATCH_NORM_BATCH_FACTOR,
    Blueprint,
    batch_norm_layers,
    hash_users_code,
    mark_preprocessed,
    outline_of,
)
from tfp_bdl.optimizers import Sampling, sampling_of

# MERGED _run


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
        self.batch_size = fit_batch_size(self.fit) if self.fit else None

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
        columns = self.fit and fit_columns(self.fit)
        return self.sampling.describe() | sizes | ({"columns": columns} if columns else {})

    def identity(self) -> dict[str, Any]:
        """What a `fit` must have in common with one that it carries on, but for its optimizer."""
        return {
            "model": Blueprint.of(self.model).identity(),
            "code": hash_users_code([self.model], self.model.loss),
            "loss": outline_of(self.model.loss),
            "loss_weights": outline_of(keras_internals.loss_weights(self.model)),
            "class_weight": str(sorted(((self.fit and self.fit.class_weight) or {}).items())),
            "batches an epoch": self.batches_per_epoch,
            "data": self.data_fingerprint(),
        }

    def data_fingerprint(self) -> Fingerprint:
        """Empty in a hand-written loop, and for a generator, whose batches are all for `fit`."""
        if self.fit is None or isinstance(self.fit.x, Iterator):
            return {}
        if (rows := self._arrays()) is not None:
            return fingerprint_arrays(rows)
        size, steps = self.sampling.num_data, self.fit.steps_per_epoch
        passes = self._params.get("epochs") or 0
        if steps:  # An epoch of `fit` may then be a small part of the data.
            passes *= steps * (self.batch_size or 0) / (size or math.inf)
        return fingerprint_dataset(self.fit.x, examples=size, is_finite=not steps, epochs=passes)

    @property
    def has_data_in_memory(self) -> bool:
        x = self.fit and self.fit.x
        return self._arrays() is not None or (isinstance(x, Ordered) and not x.contents.is_mapped)

    def excerpt(self) -> list[Rows]:
        """Some training batches to measure BatchNorm on; none if they cannot be read."""
        # What reaches Keras's own `fit` has been through a task's preprocessor already.
        return [rows._replace(x=mark_preprocessed(rows.x)) for rows in self._some_batches()]

    def _some_batches(self) -> list[Rows]:
        if self.fit is None or isinstance(self.fit.x, Iterator):
            return []
        if (rows := self._arrays()) is not None:
            size = BATCH_NORM_BATCH_FACTOR * (self.fit.local("batch_size") or _KERAS_BATCH_SIZE)
            return streams.excerpt_of_arrays(Rows(arrays.as_arrays("x", rows.x)), size)
        data = datasets.undistributed(self.fit.x)
        return streams.excerpt_of_dataset(data) if arrays.is_stream(data) else []

    def _arrays(self) -> Rows | None:
        """Without the rows of `validation_split`."""
        if self.fit is None or not fits_on_arrays(self.fit.x):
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


# MERGED _pacing:
# Following a run's steps without stopping it at each.
#
# Reading the optimizer's step waits for the device. On JAX a batch hook does too, unless Keras calls
# it on another thread; and there the model cannot be read. So a callback counts the calls, and asks
# to be in step with `fit` only for those after which it may have work.


class _InFit:
    """True inside `fit`, unless a user's subclass has batch hooks of its own."""

    def __get__(self, callback: Any, kind: type) -> bool:
        hooks = [name for name in dir(keras.callbacks.Callback) if "_batch_" in name]
        homes = {getattr(kind, hook).__module__.partition(".")[0] for hook in hooks}
        return homes <= {"keras", "tfp_bdl"} and probes.running_fit() is not None


class Paced(keras.callbacks.Callback):
    """A callback whose `on_train_batch_end` may be called on another thread."""

    async_safe = _InFit()


class Pacer:
    """Made on the thread of `fit`. In a loop of the user's own, every call is awaited.

    Attributes:
        at_most: How many steps the optimizer will have taken when the present call ends, or more.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._thread = run, threading.get_ident()
        self._can_count = bool(run.fit) and type(run.model).train_step is keras.Model.train_step
        self._is_awaited, self._in_step = True, contextlib.ExitStack()
        self.at_most = math.inf

    def read(self) -> int:
        """The optimizer's step. The model's variables can be read after it."""
        self._run.sync()
        self.at_most = step = self._run.sampling.step
        return step

    def step_before_call(self) -> int:
        """From `on_train_batch_begin`. It is counted, unless the optimizer may skip a batch."""
        is_counted = self._run.sampling.steps_at_every_batch and math.isfinite(self.at_most)
        return int(self.at_most) if is_counted else self.read()

    def begin_call(self, wanted: float) -> None:
        """The callback has no work before the step `wanted`."""
        self.at_most += self._run.batches_per_call if self._can_count else math.inf
        self._is_awaited = self.at_most >= wanted
        if self._run.fit is not None and self._is_awaited and math.isfinite(wanted):
            self._in_step.enter_context(keras_internals.in_step_with(self._run.fit.callback_list))

    def is_in_step(self) -> bool:
        return self._run.fit is None or threading.get_ident() == self._thread

    def end_call(self) -> bool:
        """Whether this is the end of a call that was awaited."""
        if not self.is_in_step():
            return False
        self._in_step.close()
        is_awaited, self._is_awaited = self._is_awaited, True
        return is_awaited


# MERGED _inputs:
# The training inputs on which a callback measures BatchNorm's statistics for its draws.


NEEDS_INPUTS = (
    "some training inputs, on which to measure BatchNorm's statistics for each draw, since those "
    "of a generator or a hand-written loop cannot be read"
)
_BATCH_SIZE = 128


def normalization_inputs(run: Run, given: Inputs = None) -> list[Rows]:
    """No batches if the model needs none. One that is not built may yet make a BatchNorm."""
    if run.model.built and not batch_norm_layers(run.model):
        return []
    if given is None:
        return run.excerpt()
    if arrays.is_stream(given):
        return streams.excerpt_of_dataset(given)
    rows = streams.as_rows(given, None, None, run.describe().get("columns"))
    return streams.excerpt_of_arrays(rows, _BATCH_SIZE)


# MERGED _data_follower:
# Putting the data of a restored run back where it was.


class DataFollower:
    """Keeps a fit's `tfp_bdl.batches` at the place that its epoch implies.

    Attributes:
        orders: Those of the fit's data; none if it is of another kind.
    """

    def __init__(self, run: Run) -> None:
        assert run.fit is not None
        self.orders = datasets.orders_of(run.fit.x)
        self._starts = [int(order.position) for order in self.orders]
        self._first_epoch = run.fit.initial_epoch
        self._num_batches = run.fit.num_batches if self.orders else None
        self._steps = run.batches_per_epoch if self.orders and run.fit.steps_per_epoch else None
        self._is_running = False

    def move_to(self, epoch: int) -> None:
        if self._is_running and self._steps:
            return  # One iterator runs on through the epochs.
        for index, order in enumerate(self.orders):
            stride, start = self._stride(order), self._starts[index]
            if not self._is_running and start == order.first_position == epoch * stride:
                # The script has given `batches` the restored epoch itself.
                start = self._starts[index] = self._first_epoch * stride
            order.position = start + (epoch - self._first_epoch) * stride
        self._is_running = True

    def _stride(self, order: datasets.Order) -> int:
        """How many batches of this order one epoch of `fit` takes."""
        passes, rest = divmod(self._num_batches or 0, order.batches_per_epoch)
        return self._steps or order.batches_per_epoch * (passes if passes and not rest else 1)
