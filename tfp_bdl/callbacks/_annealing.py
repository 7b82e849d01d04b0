"""A schedule for the weight of the KL."""

import math
from collections.abc import Callable
from typing import Any

import keras

from tfp_bdl._base import checks
from tfp_bdl._base.types import Logs, TensorLike
from tfp_bdl.callbacks._pacing import Pacer
from tfp_bdl.callbacks._run import Run
from tfp_bdl.layers._variational import variational_layers


class KLAnnealing(keras.callbacks.Callback):
    """Sets every variational layer's `kl_weight` from the optimizer's step count.

    So a resumed run carries on where it was. With `steps_per_execution` the weight changes once per
    call. The weight is added to each epoch's logs, and the layers keep its last value.

    Args:
        schedule: A function from the step to the weight, such as a Keras schedule; or a number of
            steps, over which the weight rises linearly from 0 to `final`.
        final: Where that rise ends; 1 by default. It must be None with a function.
    """

    def __init__(
        self, schedule: int | Callable[[int], TensorLike], *, final: float | None = None
    ) -> None:
        super().__init__()
        if callable(schedule):
            if final is not None:
                raise ValueError(checks.message("final", "None if `schedule` is a function", final))
            self.schedule = schedule
        else:
            steps = checks.integer("schedule", schedule)
            top = checks.non_negative("final", 1.0 if final is None else final)
            self.schedule = lambda step: top * min(1.0, step / steps)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run = Run(self)
        self._pace, self._layers = Pacer(self._run), variational_layers(self.model)
        self._weight: float | None = None
        if not self._layers and self.model.built:
            raise ValueError(checks.message("model", "one with a variational layer", self.model))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._pace.read()  # A backup may have been restored.

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._update(self._pace.step_before_call())
        self._pace.begin_call(math.inf)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._update(self._pace.read())
        if logs is not None:
            logs["kl_weight"] = self._weight

    def on_train_end(self, logs: Logs = None) -> None:
        self._run.fit = None  # It holds the training data.

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_run", "_pace")}

    def _update(self, step: int) -> None:
        weight = checks.non_negative(f"schedule({step})", self.schedule(step))
        if step <= self._run.batches_per_call:  # The first step may have built more layers.
            self._layers, self._weight = variational_layers(self.model), None
        if weight != self._weight:
            self._run.sync()
            for layer in self._layers:
                layer.kl_weight = weight
        self._weight = weight
