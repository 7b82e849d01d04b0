"""One call of `fit`, or one hand-written loop, as a callback sees it and follows it."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._base import Inputs
from tfp_bdl._chain import Plan, has_exact_gradient, has_stock_step
from tfp_bdl._data import (
    Fingerprint,
    Rows,
    arrays,
    batched,
    batches_in_one_pass,
    count_fit_examples,
    fingerprint_arrays,
    fingerprint_dataset,
    fit_batch_size,
    fit_columns,
    fits_on_arrays,
    streams,
)
from tfp_bdl._keras import FitCall, Ordered, datasets, fitting, keras_internals, probes
from tfp_bdl._model import (
    BATCH_NORM_BATCH_FACTOR,
    Blueprint,
    batch_norm_layers,
    hash_users_code,
    mark_preprocessed,
    outline_of,
)
from tfp_bdl.optimizers import Sampling, Training, sampling_of

NEEDS_INPUTS = (
    "some training inputs, on which to measure BatchNorm's statistics for each draw, since those "
    "of a generator, a hand-written loop or other processes' parts of the data cannot be read"
)
_KERAS_BATCH_SIZE = 32
_BATCH_SIZE_OF_GIVEN_INPUTS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """What a callback reads from `fit`, once, in its `on_train_begin`.

    A run refers to the training data, so a callback lets go of it when training ends.

    Attributes:
        fit: The call of `fit`; None in a hand-written loop.
        callbacks: All the callbacks of `fit`.
        epochs: The epoch at which training ends; None if a hand-written loop does not say.
        initial_epoch: The one that `fit` was given; None in a hand-written loop.
        batch_size: The size of a whole batch, if the data says it.
        batches_per_epoch: None if the data does not say how long it is.
        batches_per_call: How many batches Keras trains on between two calls of a batch hook.
    """

    owner: keras.callbacks.Callback
    model: keras.Model
    fit: FitCall | None
    callbacks: list[keras.callbacks.Callback]
    epochs: int | None
    initial_epoch: int | None
    batch_size: int | None
    batches_per_epoch: int | None
    batches_per_call: int

    @classmethod
    def of(cls, callback: keras.callbacks.Callback) -> Self:
        model, params, fit = callback.model, callback.params or {}, probes.running_fit()
        per_call = model.steps_per_execution
        return cls(
            owner=callback,
            model=model,
            fit=fit,
            callbacks=fit.callbacks if fit else [],
            epochs=params.get("epochs"),
            initial_epoch=fit.initial_epoch if fit else None,
            batch_size=fit_batch_size(fit) if fit else None,
            batches_per_epoch=_count_batches(fit, per_call) if fit else params.get("steps") or None,
            batches_per_call=per_call,
        )

    @property
    def backup(self) -> keras.callbacks.BackupAndRestore | None:
        """The callback that may restore the run, which is ours or Keras's own."""
        return next(iter(self.callbacks_of_type(keras.callbacks.BackupAndRestore)), None)

    def callbacks_of_type(self, kind: type) -> list[Any]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    @functools.cached_property
    def sampling(self) -> Sampling:
        sampling = sampling_of(self.model.optimizer)
        sampling.plan(lambda: self._training(sampling))
        return sampling

    def plan(self, per_cycle: int | None, every: int | None, burn_in: int) -> Plan:
        """The steps to sample, given a collector's arguments."""
        stages, usual = self.sampling.stages(), self.sampling.samples_per_cycle()
        per_call = self.batches_per_call
        return Plan.of(stages, per_cycle, every, burn_in, usual=usual, steps_per_call=per_call)

    def symbolic_outputs(self) -> Any:
        """Tensors or specs with the shapes of the model's outputs; None if they are unknown."""
        model = self.model
        if getattr(model, "outputs", None):
            return model.outputs[0] if isinstance(model, keras.Sequential) else model.output
        return None if self.fit is None else fitting.output_specs(model, self.fit)

    def share_weights(self) -> None:
        """For a callback that stores the weights: each worker must hold all, and the same."""
        fitting.require_whole(self.model.variables)
        fitting.start_alike(self.model.variables)

    def sync(self) -> None:
        """During an epoch on JAX, the variables are empty until a callback reads its `model`."""
        _ = self.owner.model

    def describe(self) -> dict[str, Any]:
        """The run's part of `Posterior.settings`."""
        sizes = {"epochs": self.epochs, "batch_size": self.batch_size}
        columns = self.fit and fit_columns(self.fit)
        return self.sampling.describe() | sizes | ({"columns": columns} if columns else {})

    def identity(self) -> dict[str, Any]:
        """What a `fit` must have in common with one that it resumes, besides the optimizer."""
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
        passes: float = self.epochs or 0
        if steps:  # An epoch of `fit` may then be a small part of the data.
            passes *= steps * (self.batch_size or 0) / (size or math.inf)
        return fingerprint_dataset(self.fit.x, examples=size, is_finite=not steps, epochs=passes)

    @property
    def has_data_in_memory(self) -> bool:
        x = self.fit and self.fit.x
        return self._arrays() is not None or (isinstance(x, Ordered) and not x.contents.is_mapped)

    def batch_norm_batches(self, given: Inputs = None) -> list[Rows]:
        """Batches to measure BatchNorm's statistics on, from `given` or else from the run's data.

        There are none if the model needs none, or if the run's data cannot be read. A model that is
        not built yet may still make a BatchNorm.
        """
        if self.model.built and not batch_norm_layers(self.model):
            return []
        if given is None:
            # The data that reaches Keras's own `fit` has already been through any preprocessor.
            return [rows._replace(x=mark_preprocessed(rows.x)) for rows in self._some_batches()]
        if arrays.is_stream(given):
            return streams.excerpt_of_dataset(given)
        rows = streams.as_rows(given, None, None, self.describe().get("columns"))
        return streams.excerpt_of_arrays(rows, _BATCH_SIZE_OF_GIVEN_INPUTS)

    def epochs_left(self, epoch: int) -> float:
        """The count includes `epoch` itself. It is infinite if the loop does not say."""
        return math.inf if self.epochs is None else self.epochs - epoch

    def measure_batch_size(self) -> float | None:
        """The size of the batches that have been trained on so far, if it can be told."""
        if size := self.sampling.whole_batch_size():
            return size
        if type(self.model).train_step is not keras.Model.train_step or self.fit is None:
            return None
        # Keras's first metric is the mean loss, and its own step weights that by the batch size.
        seen = float(keras.Model.metrics.fget(self.model)[0].count.numpy())
        return seen / min(self.batches_per_call, self.fit.num_batches or math.inf) or None

    def _some_batches(self) -> list[Rows]:
        if (
            self.fit is None
            or isinstance(self.fit.x, Iterator)
            or batched.count_parts(self.fit) > 1
        ):
            return []
        if (rows := self._arrays()) is not None:
            size = BATCH_NORM_BATCH_FACTOR * (self.fit.local("batch_size") or _KERAS_BATCH_SIZE)
            return streams.excerpt_of_arrays(Rows(arrays.as_arrays("x", rows.x)), size)
        data = datasets.undistributed(self.fit.x)
        return streams.excerpt_of_dataset(data) if arrays.is_stream(data) else []

    def _arrays(self) -> Rows | None:
        """The arrays that `fit` trains on, without the rows of `validation_split`."""
        if self.fit is None or not fits_on_arrays(self.fit.x):
            return None
        return Rows(self.fit.x, self.fit.y, self.fit.local("sample_weight"))

    def _training(self, sampling: Sampling) -> Training:
        assert sampling.num_data is not None
        steps, per_pass = self._count_steps(sampling.step), None
        if self.fit is not None:
            fitting.build(self.model, self.fit)  # The settings depend on its variables.
            by_size = self.batch_size and math.ceil(sampling.num_data / self.batch_size)
            per_pass = by_size or batches_in_one_pass(self.fit)
        is_exact = per_pass == 1 and self._is_exact(sampling.num_data)
        return Training(self.model, steps, per_pass, self._targets_per_example(), is_exact)

    def _is_exact(self, num_data: int) -> bool:
        """Whether a step on all the data has no noise."""
        fit = self.fit
        if fit is None or not self.has_data_in_memory or count_fit_examples(fit) != num_data:
            return False
        return has_exact_gradient(self.model)

    def _targets_per_example(self) -> float:
        outputs = keras.tree.flatten(self.symbolic_outputs()) if has_stock_step(self.model) else []
        positions = tuple(outputs[0].shape)[1:-1] if len(outputs) == 1 and self.fit else ()
        if self.fit and None in positions:
            [output] = keras.tree.flatten(fitting.output_specs(self.model, self.fit))
            positions = tuple(output.shape)[1:-1]
        rows = self._arrays()
        weights = rows and arrays.example_weights(arrays.as_arrays("weights", rows.sample_weight))
        mean_weight = 1.0 if weights is None else float(np.mean(weights))
        return math.prod(length or 1 for length in positions) * mean_weight

    def _count_steps(self, steps_taken: int) -> int | None:
        """The run's last step. An optimizer that has stepped was restored, so it began at 0."""
        skipped = 0 if steps_taken else self.initial_epoch or 0
        steps = (self.batches_per_epoch or math.inf) * self.epochs_left(skipped)
        return int(steps) if math.isfinite(steps) else None


class _IsAsyncSafe:
    """True inside `fit`, unless a user's subclass has batch hooks of its own."""

    def __get__(self, callback: Any, kind: type) -> bool:
        hooks = [name for name in dir(keras.callbacks.Callback) if "_batch_" in name]
        homes = {getattr(kind, hook).__module__.partition(".")[0] for hook in hooks}
        return homes <= {"keras", "tfp_bdl"} and probes.running_fit() is not None


class Paced(keras.callbacks.Callback):
    """A callback whose `on_train_batch_end` may be called on another thread."""

    async_safe = _IsAsyncSafe()


class Pacer:
    """Follows a run's steps without making the host wait for the device at each one.

    Reading the optimizer's step waits for the device. On JAX a batch hook waits too, unless Keras
    calls it on another thread, where the model cannot be read. So a pacer counts the calls of the
    training function, and awaits only those after which its callback may have work. In a
    hand-written loop it awaits every call. It must be made on the thread of `fit`.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._thread = run, threading.get_ident()
        self._can_count = bool(run.fit) and type(run.model).train_step is keras.Model.train_step
        self._is_awaited, self._in_step = True, contextlib.ExitStack()
        self._step_bound = math.inf  # An upper bound on the step at the end of this call.

    def read(self) -> int:
        """The optimizer's step. After this call, the model's variables can be read."""
        self._run.sync()
        self._step_bound = step = self._run.sampling.step
        return step

    def step_before_call(self) -> int:
        """The step in `on_train_batch_begin`. It is read only if counting could be wrong."""
        is_counted = self._run.sampling.steps_at_every_batch and math.isfinite(self._step_bound)
        return int(self._step_bound) if is_counted else self.read()

    def begin_call(self, wanted: float) -> None:
        """The callback has no work before the step `wanted`."""
        self._step_bound += self._run.batches_per_call if self._can_count else math.inf
        self._is_awaited = self._step_bound >= wanted
        if self._run.fit is not None and self._is_awaited and math.isfinite(wanted):
            self._in_step.enter_context(
                keras_internals.synchronous_hooks(self._run.fit.callback_list)
            )

    def is_in_step(self) -> bool:
        """Whether this hook runs on the thread of `fit`, and so may read the model."""
        return self._run.fit is None or threading.get_ident() == self._thread

    def end_call(self) -> bool:
        """Whether this is the end of a call that was awaited."""
        if not self.is_in_step():
            return False
        self._in_step.close()
        is_awaited, self._is_awaited = self._is_awaited, True
        return is_awaited


class DataFollower:
    """Keeps the `tfp_bdl.batches` of a restored `fit` at the position that its epoch implies.

    Attributes:
        orders: The orders of the data's batches; none if the data is of another kind.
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


def _count_batches(fit: FitCall, per_call: int) -> int | None:
    """The number of batches in an epoch. A callback's `params` may be stale, so they go unread."""
    if not (asked := fit.steps_per_epoch):
        return fit.num_batches
    if asked % per_call == 0 or asked == fit.num_batches:
        return asked
    # The data goes on past `steps_per_epoch`, so Keras runs its last call of `steps_per_execution`
    # steps in full, and the epoch is rounded up.
    return -(-asked // per_call) * per_call
