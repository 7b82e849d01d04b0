"""Following a run's steps without stopping it at each.

Reading the optimizer's step waits for the device. On JAX a batch hook does too, unless Keras calls
it on another thread; and there the model cannot be read. So a callback counts the calls, and asks
to be in step with `fit` only for those after which it may have work.
"""

import contextlib
import math
import threading
from typing import Any

import keras

from tfp_bdl._backend import keras_internals, probes
from tfp_bdl.callbacks._run import Run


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
