"""Following one run step by step, and giving a sink the samples that are due."""

import math

from tfp_bdl._base import checks
from tfp_bdl._base.warning import warn
from tfp_bdl._data import excerpts
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm
from tfp_bdl.callbacks._collector import habits, preflight, records
from tfp_bdl.callbacks._collector.selection import Selection
from tfp_bdl.callbacks._collector.sinks import Sink
from tfp_bdl.callbacks._inputs import NEEDS_INPUTS
from tfp_bdl.callbacks._pacing import Pacer
from tfp_bdl.callbacks._run import Run
from tfp_bdl.posterior._sources.source import Values


class Collecting:
    """The collection during one `fit`. It is made after any restore, with a sink that is open.

    Attributes:
        step: How many steps the optimizer had taken when it was last asked.
    """

    def __init__(self, run: Run, selection: Selection, sink: Sink, inputs: list[Rows]) -> None:
        self._run, self._selection, self._plan, self._sink = run, selection, selection.plan, sink
        self._pace, self._inputs = Pacer(run), inputs
        self._refresher: batch_norm.Refresher | None = None
        self.step = self._epoch_start = self._pace.read()
        self._examples: tuple[int, int] | None = None
        self._has_seen_a_batch = self._has_warned_of_delay = self._has_diverged = False

    def look_ahead(self, epoch: int, epochs_left: float, *, has_samples: bool) -> None:
        """Refuses a run that could not take its samples."""
        per_epoch, per_step = self._run.batches_per_epoch, self._run.sampling.batches_per_step
        batches = (per_epoch or math.inf) * epochs_left if epochs_left > 0 else 0
        planned = self._selection.look_ahead(self.step, batches / per_step, has_samples=has_samples)
        offsets = (planned - self.step) * per_step
        if offsets.size and not has_samples:
            habits.check_early_stopping(self._run, epoch, int(offsets[0]))
        if not self._plan.at_epoch_ends:
            preflight.check_alignment(offsets, per_epoch, self._run.batches_per_call)

    def begin_epoch(self, epochs_left: float) -> None:
        """Called from the second epoch on, when data of unknown length has shown how long it is."""
        if self._run.batches_per_epoch is None and not self._sink.steps:
            # The length is used only to refuse a run that would collect nothing. A resumed run
            # would not know it in its first epoch, yet must thin its samples as this run does. So
            # the check is made on a throwaway selection.
            trial = Selection(self._plan, None, self._sink.first_step)
            steps_left = (self.step - self._epoch_start) * epochs_left
            trial.look_ahead(self.step, steps_left, has_samples=False)
        self._epoch_start = self.step

    def begin_batch(self) -> None:
        is_urgent = self._has_diverged or not self._has_seen_a_batch
        self._pace.begin_call(0 if is_urgent else self._selection.next_step)

    def end_batch(self, loss: float) -> None:
        if not math.isfinite(loss):
            self._has_diverged = True
        if not (self._pace.end_call() or (self._has_diverged and self._pace.is_in_step())):
            return
        previous = self.step
        self._catch_up()
        if not self._has_seen_a_batch:
            self._has_seen_a_batch, self._examples = True, preflight.check_first_batch(self._run)
        due = self._selection.due(previous, self.step, self._sink.steps)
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
        if self._selection.was_thinned_away(self.step, self._sink.steps):
            return
        cycle, report = self._plan.cycle_of(self.step), self._run.sampling.report()
        is_weighted = bool(self._run.fit and self._run.fit.is_weighted)
        record = records.of_draw(self.step, cycle, report, self._examples, is_weighted=is_weighted)
        if not self._sink.add(self._run.model, self.step, record, self._statistics):
            raise self._divergence("weights are")
        while (surplus := self._selection.surplus(self._sink.steps)) is not None:
            self._sink.remove(surplus)

    def logs(self) -> dict[str, float]:
        report = self._run.sampling.report()
        stage, samples = int(self._plan.is_usable(self.step)), len(self._sink.steps)
        own = {"step_size": report.step_size, "stage": stage, "samples": samples}
        return own | records.kinetic_logs(report)

    def warn_if_unfinished(self) -> None:
        if (last := self._selection.last_step) and self.step < last:
            warn(
                f"Training ended at step {self.step}, before the sample planned for step {last}. "
                "Under `mixed_float16`, steps that overflow are skipped."
            )

    def _statistics(self) -> Values:
        model = self._run.model
        if not batch_norm.normalizations(model):
            return {}
        if not self._inputs:
            raise ValueError(checks.message("x", NEEDS_INPUTS, None))
        self._refresher = self._refresher or batch_norm.Refresher(model)
        steps = self.step - self._epoch_start if self._plan.at_epoch_ends else self._plan.spacing
        trained_on = steps * (self._run.batch_size or excerpts.length(self._inputs[0]))
        batches = batch_norm.some_of(self._inputs, trained_on=trained_on, seed=0, step=self.step)
        return self._refresher.statistics(model.get_weights(), batches)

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
            f"{len(self._sink.steps)} samples taken before are kept."
        )
