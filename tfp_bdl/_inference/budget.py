"""How long the chains of `sample` will take, from a short trial, and how many epochs fit a budget.

The trial runs throwaway copies of the chains in the way that the real ones will run. So it shares
their compiled code, and meets the same competition for the cores.
"""

import bisect
import collections
import dataclasses
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._chain import BatchNormPass, Checkpoint, Recorder, Snapshot, new_chain
from tfp_bdl._data import Rows
from tfp_bdl._inference.chain import Planned, RunningChain
from tfp_bdl._inference.fitted import ThroughFit
from tfp_bdl._inference.grouped import InGroups
from tfp_bdl._inference.models import ChainStart
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._model import batch_norm_inputs

Runner: TypeAlias = InGroups | ThroughFit

clock = time.monotonic

_PLANNED_SHARE = 0.9  # Of the time that is left. The rest is for a machine's changes of speed.
_TRIAL_SHARE, _TRIAL_SECONDS = 0.03, (0.2, 3.0)  # Of the budget; and the least and the most.
_WARM_UP_STEPS = 2  # These may compile.
_TRIAL_EPOCH = 3  # Steps. A trial's epochs are short, so that it can time their ends.
_SECONDS_TO_START_A_GROUP = 0.05
_FORWARD_SHARE = 0.4  # Of a step's time.


class Stage(NamedTuple):
    """Chains that run together. Each of their draws then predicts `predicted` examples.

    `trial` is the recipe to time their steps with. It may have another length and temperature.
    """

    runner: Runner
    chains: Sequence[Planned]
    trial: Recipe
    predicted: int = 0


class _Pace(NamedTuple):
    """The seconds that a group takes for a step, an epoch and a call, and a chain for the rest."""

    step: float
    epoch: float  # Beyond its steps.
    call: float  # Beyond its steps.
    draw: float
    batch_norm: float  # For each batch of a draw's pass.


class Budget:
    """The wall time of one call of `sample`, which is counted from now. It may have no limit."""

    def __init__(self, max_seconds: float | None) -> None:
        self._began = clock()
        self.max_seconds = (
            None if max_seconds is None else checks.positive("max_seconds", max_seconds)
        )

    @property
    def left(self) -> float:
        return (self.max_seconds or math.inf) - (clock() - self._began)

    @property
    def trial_seconds(self) -> float:
        return float(np.clip(_TRIAL_SHARE * (self.max_seconds or 0), *_TRIAL_SECONDS))

    def allows(self, seconds: float) -> bool:
        return seconds / _PLANNED_SHARE <= self.left

    def most_epochs(self, seconds_for: Callable[[int], float], least: int, most: int | None) -> int:
        """The longest run that fits, from `least` epochs to `most`. A None sets no limit."""
        if (left := self.left) <= 0:  # A trial would only delay the error.
            raise self._too_small(f"setting up alone took {clock() - self._began:.1f} seconds")
        shortest = seconds_for(least) / _PLANNED_SHARE  # The first call runs the trial.
        if shortest > (left := self.left):
            needed = math.ceil(clock() - self._began + shortest)
            raise self._too_small(f"{least} epochs need about {needed} seconds")

        def is_too_long(epochs: int) -> bool:
            return seconds_for(epochs) / _PLANNED_SHARE > left

        if most is None:
            most = next(filter(is_too_long, (least * 2**i for i in itertools.count(1))))
        return least + bisect.bisect(range(least + 1, most + 1), False, key=is_too_long)

    def _too_small(self, reason: str) -> ValueError:
        rule = f"enough to optimise and then sample, but {reason}; raise it, or lower `chains`"
        return ValueError(checks.message("max_seconds", rule, self.max_seconds))


class Forecast:
    """Tells how long chains will take. It runs a trial when it is first asked.

    Args:
        inputs: The batches to measure BatchNorm's statistics on.
        directory: Where the draws will be written, if anywhere.
        seconds: For how long a trial takes steps.
    """

    def __init__(self, inputs: list[Rows], directory: Path | None, seconds: float) -> None:
        self._inputs = inputs
        self._directory, self._trial_seconds = directory, seconds
        self._paces: dict[Hashable, _Pace] = {}
        self._compiling: dict[Runner, float] = collections.defaultdict(float)

    def seconds(self, stages: Sequence[Stage]) -> float:
        total = sum(self._seconds_of(stage) for stage in stages if stage.chains)
        uncompiled = {
            (stage.runner, group.program)
            for stage in stages
            for group in stage.runner.groups_of(stage.chains)
            if not stage.runner.is_compiled(group.program)
        }
        return total + sum(self._compiling[runner] for runner, _ in uncompiled)

    def _seconds_of(self, stage: Stage) -> float:
        runner = stage.runner
        groups = [[stage.chains[i] for i in g.positions] for g in runner.groups_of(stage.chains)]
        at_once = min(runner.count_at_once(stage.chains), len(groups))
        if (key := (runner, at_once, len(groups[0]), stage.trial.batch_size)) not in self._paces:
            self._paces[key] = self._measure(stage, [group[0].start for group in groups[:at_once]])
            return self._seconds_of(stage)  # The trial may have shown that the groups do not fit.
        pace, ends = self._paces[key], [0.0] * at_once
        for group in groups:  # Each takes the thread that is free first.
            ends[ends.index(min(ends))] += self._seconds_of_group(
                group, pace, runner.seconds_to_read
            )
        if not stage.predicted:
            return max(ends)
        batches = sum(
            len(recipe.draw_steps) * stage.predicted / recipe.batch_size
            for _, recipe, _ in stage.chains
        )
        predicting = batches * pace.step / len(groups[0])
        return max(ends) + _FORWARD_SHARE * (self._compiling[runner] + predicting)

    def _seconds_of_group(self, chains: Sequence[Planned], pace: _Pace, reading: float) -> float:
        """The group steps for as long as its longest chain, but each chain keeps its own draws."""
        stepping, keeping = 0.0, 0.0
        for _, recipe, first in chains:
            draws = len(recipe.draw_steps) - bisect.bisect(recipe.draw_steps, first)
            draws += 1  # The optimised weights are kept as a draw is.
            step = pace.step + len(chains) * reading + pace.epoch / recipe.steps_per_epoch
            stepping = max(stepping, (recipe.steps - first) * step + draws * pace.call)
            batches = _count_batches(self._inputs, recipe.examples_per_draw)
            keeping += draws * (pace.draw + pace.batch_norm * batches)
        return _SECONDS_TO_START_A_GROUP + stepping + keeping

    def _measure(self, stage: Stage, starts: Sequence[ChainStart]) -> _Pace:
        """Runs a trial from each start, in place of its whole group."""
        runner, recipe = stage.runner, stage.trial
        before = {group.program for group in runner.groups_of(stage.chains)[: len(starts)]}
        count = sum(not runner.is_compiled(program) for program in before)
        if runner.has_epochs:
            recipe = dataclasses.replace(recipe, steps_per_epoch=_TRIAL_EPOCH)
        options = self._inputs, self._directory, self._trial_seconds
        trials = [_Trial(start, recipe, *options, has_epochs=runner.has_epochs) for start in starts]
        began = clock()
        runner.run_unseen(trials, stage.chains)
        if count:
            self._compiling[runner] = (max(trial.warm_at for trial in trials) - began) / count
        return _Pace(*np.max([trial.pace for trial in trials], axis=0).tolist())


class _Trial(RunningChain):
    """A chain that times its steps and one draw, and then ends. It may diverge unnoticed."""

    warm_at: float
    pace: _Pace

    def __init__(
        self,
        start: ChainStart,
        recipe: Recipe,
        inputs: list[Rows],
        directory: Path | None,
        seconds: float,
        *,
        has_epochs: bool,
    ) -> None:
        super().__init__(start, recipe, Recorder(new_chain(start.function, start.weights, {})), [])
        self._batch_norm = None  # `_time_batch_norm` times that apart.
        self._inputs, self._directory, self._seconds = inputs, directory, seconds
        self._has_epochs = has_epochs
        self._times: list[tuple[int, float]] = []  # The step and the time after each call.

    def stop_after(self, step: int) -> int:
        """One call after the warm-up takes a single step, which shows what a call costs."""
        wanted = step + 1 if step <= _WARM_UP_STEPS else 2 * step
        return min(wanted, self._last_step)

    def note(self, steps: int, loss: float, snapshot: Callable[[], Snapshot]) -> None:
        self.step += steps
        if self.step == _WARM_UP_STEPS:
            self.warm_at = clock()
        if self.step >= _WARM_UP_STEPS:
            self._times.append((self.step, clock()))
        if self.step <= (2 if self._has_epochs else 1) * _TRIAL_EPOCH:
            return
        if clock() - self.warm_at >= self._seconds or self.step >= self._last_step:
            draw = _time_warm(lambda: self._draw_and_forget(snapshot()))
            self.pace = _Pace(*self._time_steps(), draw, self._time_batch_norm())
            self.fault = "it was a trial"

    @property
    def _last_step(self) -> int:
        return self.recipe.steps - _TRIAL_EPOCH

    def _time_steps(self) -> tuple[float, float, float]:
        """The seconds of a step; and those of an epoch and of a call, beyond their steps."""
        ends, (steps, seconds) = np.array(self._times)[1:, 0], np.diff(self._times, axis=0).T
        follows_epoch = self._has_epochs & (ends % _TRIAL_EPOCH == 1)
        is_late = ends > self.step / 8  # The first calls are short, and find the caches cold.
        step = seconds[is_late & ~follows_epoch].sum() / steps[is_late & ~follows_epoch].sum()
        epochs = seconds[follows_epoch][1:]  # The first one's validation compiles.
        return step, max(np.mean(epochs) - step, 0) if epochs.size else 0, max(seconds[0] - step, 0)

    def _draw_and_forget(self, snapshot: Snapshot) -> None:
        self._steps_in_total = 1
        self._keep(snapshot)
        self.recorder.remove(self.step)
        if self._directory is not None:
            with tempfile.TemporaryDirectory(prefix=".trial-", dir=self._directory) as folder:
                Checkpoint(Path(folder)).write({}, list(snapshot.weights.values()))

    def _time_batch_norm(self) -> float:
        if self.start.refresher is None:
            return 0.0
        shortest = BatchNormPass(self.start.refresher, self._inputs, trained_on=0, seed=0)
        seconds = _time_warm(lambda: shortest.statistics(self.start.weights, 0))
        return seconds / _count_batches(self._inputs, 0)


def describe_duration(seconds: float) -> str:
    """To two figures, in the largest unit of which there are a few."""
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    name, size = next(((n, s) for n, s in units if seconds >= 2 * s), ("seconds", 1))
    return f"about {max(float(f'{seconds / size:.2g}'), 0.1):g} {name}"


def _time_warm(work: Callable[[], object]) -> float:
    """The seconds of a second call, since the first is often several times slower."""
    work()
    began = clock()
    work()
    return clock() - began


def _count_batches(inputs: list[Rows], trained_on: float) -> int:
    """The length of a draw's BatchNorm pass."""
    if not inputs:
        return 0
    return sum(1 for _ in batch_norm_inputs(inputs, trained_on=trained_on, seed=0, step=0))
