"""At which steps to take samples. Step k is the state after k updates."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl.updates.rule import Cycles, Stages

_DEFAULT_PER_CYCLE = 4


class Executions(NamedTuple):
    """Keras runs `length` steps in a call, counted anew in each epoch. One starts at `origin`."""

    origin: int
    steps_per_epoch: int
    length: int

    def latest_end(self, steps: np.ndarray) -> np.ndarray:
        return steps - (steps - self.origin) % self.steps_per_epoch % self.length


@dataclasses.dataclass(frozen=True)
class Plan:
    """Takes `per_cycle` samples a cycle, or else one `every` steps, where the chain is sampling.

    With `at_epoch_ends`, every such step could be a sample, and those that end an epoch are. With
    `calls`, a cycle's samples move back to where a call ends, if that loses none of them.
    """

    stages: Stages
    per_cycle: int | None = None
    every: int = 1
    burn_in: int = 0
    at_epoch_ends: bool = False
    calls: Executions | None = None

    @classmethod
    def of(cls, stages: Stages, per_cycle: int | None, every: int | None, burn_in: int) -> Self:
        """From a collector's arguments, with their defaults filled in."""
        plan = cls(stages, per_cycle, every or 1, burn_in)
        if per_cycle is not None or every is not None:
            return plan
        if stages.cycles is None:
            return dataclasses.replace(plan, at_epoch_ends=True)
        return dataclasses.replace(plan, per_cycle=min(_DEFAULT_PER_CYCLE, plan.usable_per_cycle))

    def __post_init__(self) -> None:
        if self.cycles is not None and self.usable_per_cycle < 1:
            raise ValueError(
                "This run would collect no sample: the schedule's `exploration` must leave steps "
                f"to sample in. Received: {self.cycles.exploration_steps} exploring steps of "
                f"{self.cycles.steps_per_cycle}"
                + (f", and {self.settling} steps of adaptation" if self.settling else "")
            )
        if self.per_cycle is None:
            return
        if self.cycles is None:
            rule = "None unless the learning rate is a `schedules.Cyclical`; use `every`"
            raise ValueError(checks.message("samples_per_cycle", rule, self.per_cycle))
        if self.per_cycle > self.usable_per_cycle:
            rule = f"at most the {self.usable_per_cycle} steps that a cycle samples in"
            raise ValueError(checks.message("samples_per_cycle", rule, self.per_cycle))

    @property
    def cycles(self) -> Cycles | None:
        return self.stages.cycles

    @property
    def settling(self) -> int:
        """How many steps of a sampling stage the sampler adapts for, before any can be a sample."""
        return self.stages.settling

    @property
    def usable_per_cycle(self) -> int:
        assert self.cycles is not None
        return self.cycles.steps_per_cycle - self.cycles.exploration_steps - self.settling

    @property
    def spacing(self) -> float:
        """The mean number of steps from one sample to the next, or less."""
        if self.cycles is None or self.per_cycle is None:
            return self.every
        return self.cycles.steps_per_cycle / self.per_cycle

    def between(self, start: int, end: int) -> np.ndarray:
        """The planned steps in (start, end]."""
        if self.cycles is None or self.per_cycle is None:
            first = max(start, self.burn_in) + 1
            steps = np.arange(first + (self.burn_in - first) % self.every, end + 1, self.every)
        else:
            length = self.cycles.steps_per_cycle
            cycle_ends = np.arange(start // length + 1, end // length + 2) * length
            before_end = np.arange(self.per_cycle)[::-1] * self.usable_per_cycle // self.per_cycle
            steps = self._at_ends_of_calls(cycle_ends[:, np.newaxis] - before_end).ravel()
        return steps[(steps > start) & (steps <= end) & self.is_usable(steps)]

    def next_after(self, step: int) -> int:
        """A later step, before which none is planned."""
        reach = step + math.ceil(self.spacing)
        return int(self.between(step, reach).min(initial=reach))

    def is_usable(self, steps: Any) -> Any:
        """Whether the chain was sampling its target in this step, or in each of an array."""
        return (steps > self.burn_in) & (
            self.stages.steps_into_sampling(steps - 1) >= self.settling
        )

    def _at_ends_of_calls(self, steps: np.ndarray) -> np.ndarray:
        """`steps` has a row for each cycle."""
        if self.calls is None:
            return steps
        moved = self.calls.latest_end(steps)
        is_sampling = self.stages.steps_into_sampling(moved - 1) >= self.settling
        is_sound = is_sampling & (steps - moved < self.usable_per_cycle)
        keeps_all = is_sound.all(axis=1) & (np.diff(moved, axis=1) > 0).all(axis=1)
        return np.where(keeps_all[:, np.newaxis], moved, steps)

    def cycle_of(self, step: int) -> int | None:
        return None if self.cycles is None else (step - 1) // self.cycles.steps_per_cycle
