"""Callbacks for variational layers: annealing the KL's weight, and starting with I-BLM."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from tfp_bdl._backend import steps_taken
from tfp_bdl._base import Inputs, Logs, Targets, TensorLike, Verbose, checks, configs
from tfp_bdl.callbacks._run import Pacer, Run
from tfp_bdl.initializers import (
    DEFAULT_ALPHA,
    DEFAULT_NOISE_VARIANCE,
    IBLMSettings,
    iblm_on_new_layers,
)
from tfp_bdl.layers import variational_layers
from tfp_bdl.likelihoods import Likelihoods


class KLAnnealing(keras.callbacks.Callback):
    """Sets every variational layer's `kl_weight` from the optimizer's step count.

    A resumed run therefore continues the schedule. With `steps_per_execution` the weight changes
    once per call. The weight is added to each epoch's logs, and the layers keep its last value.

    Args:
        schedule: A function from the step to the weight, such as a Keras schedule; or a number of
            steps, over which the weight rises linearly from 0 to `final`.
        final: The weight at which that rise ends, which is 1 by default. It must be None if
            `schedule` is a function.
    """

    def __init__(
        self, schedule: int | Callable[[int], TensorLike], *, final: float | None = None
    ) -> None:
        super().__init__()
        self._shown = configs.show(schedule) + ("" if final is None else f", final={final!r}")
        if callable(schedule):
            if final is not None:
                raise ValueError(checks.message("final", "None if `schedule` is a function", final))
            self.schedule = schedule
        else:
            steps = checks.integer("schedule", schedule)
            top = checks.non_negative("final", 1.0 if final is None else final)
            self.schedule = lambda step: top * min(1.0, step / steps)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run = Run.of(self)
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
        del self._run, self._pace  # They refer to the training data.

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


class IBLM(keras.callbacks.Callback):
    """Starts the model's mean-field layers with `initializers.iblm` when training begins.

    It does nothing if the run is being resumed or the optimizer has already taken a step. It leaves
    alone, with a warning, any layer that was trained or initialised before; a layer from
    `to_mean_field` counts as trained if its bias is not zero.

    Rossi, Michiardi & Filippone 2019, [Good Initializations of Variational Bayes for Deep
    Models](https://arxiv.org/abs/1810.08083).

    Args:
        x: The training inputs; or a dataset of `(x, y)` batches of one shape, which may repeat. It
            is read for one epoch, and sampled evenly to at most 0.5 GB.
        y: Their targets; None with a dataset.
        likelihood: What the targets are: `Normal`, `Laplace`, `Categorical` or `Bernoulli`, or a
            list or dict with one per head. By default it is read from the compiled loss. For any
            other loss, give the nearest of these.
        batch_size: The rows, examples or patches, in each hidden unit's regression.
        pool_size: The rows that are propagated to each hidden layer, to draw those batches from.
        max_examples: The size of the random sample of the data that is used. Output layers use all
            of it, weighted to count as `num_data`. By default 8,192, or all the data if there is
            only one layer to start.
        alpha: The Dirichlet transform's pseudo-count; e^-4 by default.
        noise_variance: Of the hidden units' regressions on real targets, once standardised; e^-2 by
            default.
        rescale_filters: Whether a hidden convolution's means are scaled to give outputs of variance
            1, which deep stacks of them need.
        literal: Whether to follow the paper to the letter, which leaves deep ReLU classifiers at
            chance: hidden targets as they are, and an output layer fitted like a hidden one.
        seed: Sets the batches, and the targets' columns and signs.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` follows `fit`'s `verbose`.
    """

    def __init__(
        self,
        x: Inputs,
        y: Targets = None,
        *,
        likelihood: Likelihoods = None,
        batch_size: int = 512,
        pool_size: int = 2048,
        max_examples: int | None = None,
        alpha: float = DEFAULT_ALPHA,
        noise_variance: float = DEFAULT_NOISE_VARIANCE,
        rescale_filters: bool = True,
        literal: bool = False,
        seed: int | None = None,
        verbose: Verbose = "auto",
    ) -> None:
        super().__init__()
        self._x, self._y, self._settings = x, y, IBLMSettings.among(locals())
        self._is_due = False

    def __repr__(self) -> str:
        return configs.describe(self, **vars(self._settings))

    def on_train_begin(self, logs: Logs = None) -> None:
        self._is_due = True
        # A backup's callback may restore the run after this hook, so then wait for the first epoch.
        if Run.of(self).backup is None:
            self._start()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._is_due:
            self._start()

    def _start(self) -> None:
        self._is_due = False
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is None or steps_taken(optimizer) == 0:
            iblm_on_new_layers(self.model, self._x, self._y, self._following_fit())

    def _following_fit(self) -> IBLMSettings:
        if self._settings.verbose != "auto":
            return self._settings
        is_verbose = bool((self.params or {}).get("verbose"))
        return dataclasses.replace(self._settings, verbose=1 if is_verbose else 0)
