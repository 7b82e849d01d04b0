"""The callback that turns a training run into a posterior."""

import dataclasses
import math
from typing import Any

from tfp_bdl._backend import Workers
from tfp_bdl._base import Inputs, Logs, PathLike, checks, configs, warn
from tfp_bdl._chain import BatchNormPass, Executions, Selection, make_record
from tfp_bdl._data import Rows, streams
from tfp_bdl._model import (
    BatchNormRefresher,
    batch_norm_layers,
    check_likelihood,
    read_compiled_loss,
)
from tfp_bdl._posterior import Posterior
from tfp_bdl._store import local_path
from tfp_bdl.callbacks import _conflicts
from tfp_bdl.callbacks._backup import BackupAndRestore
from tfp_bdl.callbacks._collection import SampleCollection
from tfp_bdl.callbacks._run import NEEDS_INPUTS, DataFollower, Paced, Pacer, Run
from tfp_bdl.likelihoods import Likelihoods

# The collector's attributes that exist only during a `fit`. They refer to the training data.
_OF_ONE_FIT = ("_run", "_inputs", "_data")


class SampleCollector(Paced):
    """Keeps samples of the weights during `fit`; `posterior` is the result.

    The collector skips exploration stages, checks the run before it starts, and stops a run that
    diverges. With a stock optimizer it makes a snapshot ensemble. A later `fit` with the same
    collector continues the chain.

    It adds `step_size`, `stage` (0 while exploring or burning in, 1 while sampling) and `samples`
    to each epoch's logs, and `kinetic_temperature` if the sampler has momentum. Put it before any
    callback that should see these.

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> x = np.linspace(-1, 1, 160)[:, np.newaxis]
    >>> data = bdl.batches(x, 2 * x, batch_size=8)  # 20 steps an epoch.
    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    >>> schedule = bdl.schedules.Cyclical(0.2, steps_per_cycle=40)
    >>> model.compile(bdl.optimizers.SGLD(schedule, num_data=len(x)), bdl.likelihoods.Normal(0.3))
    >>> collector = bdl.callbacks.SampleCollector(samples_per_cycle=2)
    >>> history = model.fit(data, epochs=4, callbacks=[collector], shuffle=False, verbose=0)
    >>> collector.posterior.steps, collector.posterior.cycles
    ([36, 40, 76, 80], [0, 0, 1, 1])
    >>> round(collector.posterior.predict([[1.0]], verbose=0).mean().item())
    2

    Args:
        samples_per_cycle: How many samples to spread evenly over each cycle's sampling stage. The
            last is at the cycle's end. By default `AutoSGHMC` gives 8 to 100 in all, by the length
            of the run, and at most 1 GiB of them. Other optimizers give 4 a cycle, or one per epoch
            if there are no cycles. With `steps_per_execution`, each sample moves back to the end of
            a call.
        every: The number of optimizer steps between samples, as an alternative to
            `samples_per_cycle`. Exploration is still skipped.
        burn_in: No sample is taken until the optimizer has taken more steps than this.
        directory: Where to write the samples, instead of holding them in memory. `Posterior.load`
            opens it. One run writes there at a time, and of several workers only the chief does.
        max_samples: The most samples to keep. They are thinned evenly over the run.
        likelihood: What to predict with: one likelihood, or a list or dict with one per head. By
            default it is read from the compiled loss. Giving it also turns off the check that a
            sampler's loss is a mean negative log-likelihood.
        x: Training inputs, or a shuffled dataset of them, on which to measure BatchNorm's
            statistics for each sample. By default they are read from the data of `fit`, so only a
            generator or a hand-written loop needs them.

    Raises:
        ValueError: From `fit`, before the first step, if the run would collect nothing, a sampler's
            loss is not a likelihood, or calls of `steps_per_execution` steps are too long for the
            samples asked for.
        FileExistsError: From `fit`, if `directory` belongs to another run.
        FloatingPointError: From `fit`, if the chain diverges. The samples taken before are kept.
    """

    def __init__(
        self,
        *,
        samples_per_cycle: int | None = None,
        every: int | None = None,
        burn_in: int = 0,
        directory: PathLike | None = None,
        max_samples: int | None = None,
        likelihood: Likelihoods = None,
        x: Inputs = None,
    ) -> None:
        super().__init__()
        if samples_per_cycle is not None and every is not None:
            raise ValueError(checks.message("every", "None if `samples_per_cycle` is set", every))
        self.samples_per_cycle = checks.optional_integer("samples_per_cycle", samples_per_cycle)
        self.every = checks.optional_integer("every", every)
        self.burn_in = checks.integer("burn_in", burn_in, minimum=0)
        self.directory = None if directory is None else local_path("directory", directory)
        self.max_samples = checks.optional_integer("max_samples", max_samples)
        self.likelihood = check_likelihood(likelihood)
        self.x = x
        self._samples = SampleCollection(self.directory)
        self._likelihood: Likelihoods = None
        self._collecting: Collecting | None = None

    @property
    def posterior(self) -> Posterior:
        """The posterior of the samples taken so far, with equal shares.

        Raises:
            ValueError: If there is none yet.
        """
        if not self._samples.steps:
            raise ValueError(
                "No sample has been collected yet. Pass the collector to `fit` in `callbacks`, "
                "and train past `burn_in` and the first exploration stage."
            )
        return Posterior(self._samples.draws(), self._likelihood)

    def __repr__(self) -> str:
        settings = {
            "samples_per_cycle": self.samples_per_cycle,
            "every": self.every,
            "burn_in": self.burn_in or None,
            "directory": self.directory and str(self.directory),
            "max_samples": self.max_samples,
            "likelihood": self.likelihood,
            "samples": len(self._samples.steps),
        }
        shown = (f"{k}={configs.show(v)}" for k, v in settings.items() if v is not None)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the samples. `fit` gives it the rest again."""
        state = {k: v for k, v in vars(self).items() if k not in _OF_ONE_FIT}
        return state | {"_model": None, "_collecting": None, "x": None}

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run, self._collecting = (run := Run.of(self)), None
        run.share_weights()
        _conflicts.check_run(run, self.directory, trusts_loss=self.likelihood is not None)
        run.sampling.expect_batches_of(run.batch_size)
        self._inputs = run.batch_norm_batches(self.x)
        if not self._inputs and batch_norm_layers(self.model):
            raise ValueError(checks.message("x", NEEDS_INPUTS, None))
        self._samples.prepare(run)
        # Our backup moves the data to the restored epoch itself, but Keras's does not.
        has_keras_backup = run.backup is not None and not isinstance(run.backup, BackupAndRestore)
        self._data = DataFollower(run) if has_keras_backup else None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._data is not None:
            self._data.move_to(epoch)
        if self._collecting is None:
            _conflicts.idle_plateau_callbacks(self._run)
            self._start(self._run.epochs_left(epoch), epoch)
        else:
            self._collecting.begin_epoch(self._run.epochs_left(epoch))

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._collecting is not None:
            self._collecting.begin_batch()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        collecting = self._collecting or self._start(epochs_left=math.inf)
        collecting.end_batch(loss=(logs or {}).get("loss", 0.0))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        collecting = self._collecting or self._start(epochs_left=math.inf)
        collecting.end_epoch()
        if logs is not None:
            logs.update(collecting.logs())

    def on_train_end(self, logs: Logs = None) -> None:
        if self._collecting is None and self._run.backup is not None:
            self._start(epochs_left=0)  # The backup is of a finished run.
        self._samples.close()
        collecting, self._collecting = self._collecting, None
        for name in _OF_ONE_FIT:
            delattr(self, name)
        if not self._samples.steps:
            warn("Training ended before any sample was collected.")
        elif collecting is not None and not self.model.stop_training:
            collecting.warn_if_unfinished()

    def _start(self, epochs_left: float, epoch: int = 0) -> "Collecting":
        """Plans the samples, and opens the collection.

        This needs the optimizer's step. A later callback may restore that in its `on_train_begin`,
        so this waits for the first hook after that one.
        """
        run, step = self._run, self._run.sampling.step
        plan = run.plan(self.samples_per_cycle, self.every, self.burn_in)
        if plan.per_cycle and run.batches_per_epoch and run.batches_per_call > 1:
            calls = Executions(step, run.batches_per_epoch, run.batches_per_call)
            plan = dataclasses.replace(plan, calls=calls)
        likelihood = self.likelihood or read_compiled_loss(self.model)
        self._samples.open(run, likelihood)
        samples, first_step = self._samples, self._samples.first_step
        is_restored = run.initial_epoch is not None and epoch > run.initial_epoch
        if is_restored and first_step == step and plan.between(0, step).size:
            samples.close()
            raise FileNotFoundError(
                f"The run was restored at step {step}, but {self.directory} does not hold its "
                f"samples from before. Give the collector their `directory`, or `burn_in={step}` "
                "to collect from here on."
            )
        self._likelihood, selection = likelihood, Selection(plan, self.max_samples, first_step)
        # An epoch's end writes the backup and then the sample, and a kill may come between the two.
        is_latest = step > first_step and step >= max(samples.steps, default=step)
        has_missed = run.backup is not None and is_latest and selection.is_due_at_epoch_end(step)
        collecting = Collecting(run, selection, samples, self._inputs)
        collecting.look_ahead(epoch, epochs_left, has_samples=has_missed or bool(samples.steps))
        if has_missed:
            collecting.sample()
        self._collecting = collecting
        return collecting


class Collecting:
    """Follows one `fit` step by step, and takes the samples that are due.

    It is made after any backup has been restored, with a collection that is open.

    Attributes:
        step: How many steps the optimizer had taken when it was last asked.
    """

    def __init__(
        self, run: Run, selection: Selection, samples: SampleCollection, inputs: list[Rows]
    ) -> None:
        self._run, self._selection, self._plan = run, selection, selection.plan
        self._samples, self._batch_size = samples, run.batch_size
        self._pace, self._inputs = Pacer(run), inputs
        self._refresher: BatchNormRefresher | None = None
        self.step = self._epoch_start = self._pace.read()
        self._examples: tuple[int, int] | None = None  # Bounds on the size of the data.
        self._has_seen_a_batch = self._has_warned_of_delay = self._has_diverged = False
        self._has_workers = Workers(run.model).are_several

    def look_ahead(self, epoch: int, epochs_left: float, *, has_samples: bool) -> None:
        """Refuses a run that could not take its samples."""
        per_epoch, per_step = self._run.batches_per_epoch, self._run.sampling.batches_per_step
        batches = (per_epoch or math.inf) * epochs_left if epochs_left > 0 else 0
        planned = self._selection.look_ahead(self.step, batches / per_step, has_samples=has_samples)
        offsets = (planned - self.step) * per_step
        if offsets.size and not has_samples:
            _conflicts.check_early_stopping(self._run, epoch, int(offsets[0]))
        if not self._plan.at_epoch_ends:
            _conflicts.check_alignment(offsets, per_epoch, self._run.batches_per_call)

    def begin_epoch(self, epochs_left: float) -> None:
        """Called from the second epoch on, when data of unknown length has shown how long it is."""
        if self._run.batches_per_epoch is None and not self._samples.steps:
            # The length is used only to refuse a run that would collect nothing. A resumed run
            # would not know it in its first epoch, yet must thin its samples as this run does. So
            # the check is made on a throwaway selection.
            trial = Selection(self._plan, None, self._samples.first_step)
            steps_left = (self.step - self._epoch_start) * epochs_left
            trial.look_ahead(self.step, steps_left, has_samples=False)
        self._epoch_start = self.step

    def begin_batch(self) -> None:
        # Another thread sees the loss, at no fixed time, and workers must stop at the same step.
        is_urgent = (self._has_diverged and not self._has_workers) or not self._has_seen_a_batch
        self._pace.begin_call(0 if is_urgent else self._selection.next_step)

    def end_batch(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._has_diverged = True
        if not (self._pace.end_call() or (self._has_diverged and self._pace.is_in_step())):
            return
        previous = self.step
        self._catch_up()
        if not self._has_seen_a_batch:
            self._has_seen_a_batch, measured = True, self._run.measure_batch_size()
            self._examples = _conflicts.check_first_batch(self._run, measured)
            self._batch_size = round(measured) if measured else self._batch_size
        due = self._selection.due(previous, self.step, self._samples.steps)
        if due and due != [self.step] and not self._has_warned_of_delay:
            self._has_warned_of_delay = True
            warn(
                f"The sample planned for step {due[0]} fell inside a call of `steps_per_execution` "
                "steps. Such samples are taken when the call ends, if the chain is still sampling."
            )
        if due and self._plan.is_usable(self.step):
            self.sample()

    def end_epoch(self) -> None:
        self._catch_up()
        if self._selection.is_due_at_epoch_end(self.step):
            self.sample()

    def sample(self) -> None:
        if self._selection.was_thinned_away(self.step, self._samples.steps):
            return
        record = make_record(
            self.step,
            cycle=self._plan.cycle_of(self.step),
            examples=self._examples,
            weighted=bool(self._run.fit and self._run.fit.is_weighted),
            **self._run.sampling.report()._asdict(),
        )
        if not self._samples.add(self._run, record, self._batch_norm_pass(), self._describe):
            raise self._divergence("weights are")
        while (surplus := self._selection.surplus(self._samples.steps)) is not None:
            self._samples.remove(surplus)

    def logs(self) -> dict[str, float]:
        report = self._run.sampling.report()
        stage, samples = int(self._plan.is_usable(self.step)), len(self._samples.steps)
        logs = {"step_size": report.step_size, "stage": stage, "samples": samples}
        if size := sum(energy.size for energy in report.kinetic):
            logs["kinetic_temperature"] = sum(energy.total for energy in report.kinetic) / size
        return logs

    def warn_if_unfinished(self) -> None:
        if (last := self._selection.last_step) and self.step < last:
            warn(
                f"Training ended at step {self.step}, before the sample planned for step {last}. "
                "Under `mixed_float16`, steps that overflow are skipped."
            )

    def _describe(self) -> dict[str, Any]:
        return self._run.describe() | {"batch_size": self._batch_size}

    def _batch_norm_pass(self) -> BatchNormPass | None:
        model = self._run.model
        if not batch_norm_layers(model):
            return None
        if not self._inputs:
            raise ValueError(checks.message("x", NEEDS_INPUTS, None))
        self._refresher = self._refresher or BatchNormRefresher(model)
        steps = self.step - self._epoch_start if self._plan.at_epoch_ends else self._plan.spacing
        trained_on = steps * (self._batch_size or streams.excerpt_length(self._inputs[0]))
        return BatchNormPass(self._refresher, self._inputs, trained_on, seed=0)

    def _catch_up(self) -> None:
        self.step = self._pace.read()
        if self._has_diverged:
            raise self._divergence("loss is")

    def _divergence(self, subject: str) -> FloatingPointError:
        sampling = self._run.sampling
        return FloatingPointError(
            f"The {subject} not finite at step {self.step}. Most likely the step size is too "
            f"large, at {sampling.report().step_size:.3g}: {sampling.advice}. "
            "A NaN in the data, or a label out of range, has the same effect. The "
            f"{len(self._samples.steps)} samples taken before are kept."
        )
