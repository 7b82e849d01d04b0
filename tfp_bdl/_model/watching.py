"""A callback that an optimizer or a layer adds to a running `fit`, since they have no hooks."""

from collections.abc import Callable, Hashable
from typing import Self

import keras

from tfp_bdl._backend import compiling
from tfp_bdl._base import Logs
from tfp_bdl._data import check_num_data_after_pass, check_num_data_before_fit
from tfp_bdl._keras import FitCall, fitting


class Watcher(keras.callbacks.Callback):
    """A callback that adds itself to a `fit`, once, and runs the checks that need one.

    Attributes:
        after_first_call: Checks to run once the training function has been traced and has run.
    """

    def __init__(self, fit: FitCall) -> None:
        super().__init__()
        self._fit: FitCall | None = fit
        self._done: set[Hashable] = set()
        self._unchecked_num_data: list[int] = []
        self._batches = 1
        self._has_stepped = False
        self.after_first_call: list[Callable[[], None]] = []

    @classmethod
    def of(cls, fit: FitCall | None) -> Self | None:
        """The watcher of `fit`, added if need be. None before `fit` has made its callback list."""
        if fit is None or not isinstance(fit.callback_list, keras.callbacks.CallbackList):
            return None
        callbacks = fit.callback_list.callbacks
        for each in callbacks:
            if isinstance(each, cls) and each._fit and each._fit.is_same_call(fit):  # noqa: SLF001
                return each
        # A user's own `CallbackList` may hold the watcher of an earlier `fit`.
        new = cls(fit)
        callbacks[:] = [*(each for each in callbacks if not isinstance(each, cls)), new]
        new.set_model(fit.model)
        fitting.start_alike(fit.model.variables)
        fitting.compile_steps(fit.model)
        fitting.protect_weights(fit.model)
        return new

    def is_first(self, job: Hashable) -> bool:
        """True only the first time that this `fit` asks about `job`."""
        is_new = job not in self._done
        self._done.add(job)
        return is_new

    def check_num_data(self, num_data: int, *, is_reading: bool = False) -> None:
        """Checks `num_data` now if the data states its size, or else after the first pass.

        `is_reading` says that `fit` may be reading its data ahead, on another thread.
        """
        if self._fit is None or not self.is_first(("num_data", num_data)):
            return
        with compiling.outside_trace():
            if not check_num_data_before_fit(self._fit, num_data, may_index=not is_reading):
                self._unchecked_num_data.append(num_data)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        while self._has_stepped and self.after_first_call:
            self.after_first_call.pop()()
        self._has_stepped, self._batches = True, batch + 1

    def on_test_begin(self, logs: Logs = None) -> None:
        self._count_pass()  # Validation resets the count.

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._count_pass()

    def on_train_end(self, logs: Logs = None) -> None:
        self._fit = None  # It holds the training data.

    def _count_pass(self) -> None:
        unchecked, self._unchecked_num_data = self._unchecked_num_data, []
        if not unchecked or self._fit is None or not self._has_made_one_pass(self._fit):
            return
        # Keras's first metric is the mean loss, whose count is the number of examples seen.
        if seen := round(float(keras.Model.metrics.fget(self.model)[0].count.numpy())):
            for num_data in unchecked:
                check_num_data_after_pass(self._fit, num_data, seen, self._batches)

    def _has_made_one_pass(self, fit: FitCall) -> bool:
        is_cut = fit.steps_per_epoch or keras.config.max_steps_per_epoch()
        has_own_step = type(self.model).train_step is not keras.Model.train_step
        return not (is_cut or self.model.stop_training or has_own_step)
