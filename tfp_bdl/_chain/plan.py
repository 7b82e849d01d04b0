"""The steps at which a chain's draws are taken. Step k is the state after k updates."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._rules import Automatic, Cycles, Stages

_DEFAULT_PER_CYCLE = 4
_MOST_PLANNED_AHEAD = 10**6
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_BYTES = 8, 100, 2**30  # The draws of a chain; the bytes of all.
_STEPS_BETWEEN_DRAWS = 20


class Executions(NamedTuple):
    """Keras's calls of `length` steps each, which start at `origin` and anew in each epoch."""

    origin: int
    steps_per_epoch: int
    length: int

    def latest_end(self, steps: np.ndarray) -> np.ndarray:
        return steps - (steps - self.origin) % self.steps_per_epoch % self.length


@dataclasses.dataclass(frozen=True)
class Plan:
    """Takes `per_cycle` samples a cycle, or else one `every` steps, where the chain is sampling.

    With `at_epoch_ends`, it plans every such step, and the caller samples those that end an epoch.
    With `calls`, a cycle's samples move back to the end of a call, unless that would lose one.
    """

    stages: Stages
    per_cycle: int | None = None
    every: int = 1
    burn_in: int = 0
    at_epoch_ends: bool = False
    calls: Executions | None = None

    @classmethod
    def of(
        cls,
        stages: Stages,
        per_cycle: int | None,
        every: int | None,
        burn_in: int,
        *,
        usual: int | None = None,
        steps_per_call: int = 1,
    ) -> Self:
        """The plan for a collector's arguments, with their defaults filled in.

        `usual` is the number of samples a cycle that the sampler suggests.
        """
        plan = cls(stages, per_cycle, every or 1, burn_in)
        if per_cycle is not None or every is not None:
            return plan
        if stages.cycles is None:
            return dataclasses.replace(plan, at_epoch_ends=True)
        most = max(plan.usable_per_cycle // steps_per_call, 1) if usual else plan.usable_per_cycle
        return dataclasses.replace(plan, per_cycle=min(usual or _DEFAULT_PER_CYCLE, most))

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


class Selection:
    """Chooses which planned steps one `fit` samples, and which it keeps under `max_samples`.

    The chain's collection began at `first_step`.

    If the run's end is known, the `max_samples` steps to keep are chosen in advance. If not, each
    sample past that number evicts the one whose loss leaves the smallest gap.

    Attributes:
        last_step: The last step to be sampled, if the run's end is known.
        next_step: No sample is due in mid-epoch before this step.
    """

    def __init__(self, plan: Plan, max_samples: int | None, first_step: int) -> None:
        self.plan = plan
        self.next_step: float = math.inf if plan.at_epoch_ends else 0
        self.last_step: int | None = None
        self._max_samples = max_samples
        self._first_step = max(first_step, plan.burn_in)
        self._chosen: set[int] | None = None

    def look_ahead(self, step: int, steps_left: float, *, has_samples: bool) -> np.ndarray:
        """The steps still to be sampled, thinned in advance if the run's end is known."""
        horizon = self.plan.spacing * _MOST_PLANNED_AHEAD
        end = step + int(min(steps_left, horizon))
        planned = self.plan.between(step, end)
        if steps_left > horizon:
            return planned
        if not planned.size and not has_samples:
            raise ValueError(
                f"This run would collect no sample: it ends at step {end}, and the first is due "
                f"{self._describe_first_sample(step)}. Train for longer, or lower `burn_in`, "
                "`every`, the schedule's `steps_per_cycle` or the sampler's `adaptation_steps`."
            )
        self.last_step = int(planned[-1]) if planned.size else None
        if self._max_samples is None:
            return planned
        chosen = thin_evenly(self.plan.between(self._first_step, end), self._max_samples)
        self._chosen = set(chosen.tolist())
        return chosen[chosen > step]

    def due(self, previous: int, step: int, held: Collection[int]) -> list[int]:
        """The steps in (previous, step] to sample."""
        if step < self.next_step:
            return []
        self.next_step = self.plan.next_after(step)
        return [
            due
            for due in self.plan.between(previous, step).tolist()
            if self._chosen is None
            or due in self._chosen
            or (due == step and self._is_worth_holding(step, held))
        ]

    def is_due_at_epoch_end(self, step: int) -> bool:
        return self.plan.at_epoch_ends and self.plan.is_usable(step)

    def surplus(self, held: Collection[int]) -> int | None:
        """The step to thin away, if too many are held."""
        if self._max_samples is None or len(held) <= self._max_samples:
            return None
        steps = sorted(held)
        gaps = _gaps_left_by(steps, self._first_step)
        is_chosen = [step in (self._chosen or ()) for step in steps]
        return min(zip(is_chosen, gaps, steps, strict=True))[2]

    def was_thinned_away(self, step: int, held: Collection[int]) -> bool:
        """Whether a resumed run is replaying a step whose sample `max_samples` has evicted."""
        is_full = self._max_samples is not None and len(held) >= self._max_samples
        return is_full and step < max(held) and step not in {*held, *(self._chosen or ())}

    def _is_worth_holding(self, step: int, held: Collection[int]) -> bool:
        """Whether to sample a step that was not chosen, in case the run stops early.

        Such a run may reach few of the chosen steps. `surplus` evicts such samples first.
        """
        spacing = (step - self._first_step) / (self._max_samples or 1)
        return step - max(held, default=self._first_step) >= spacing

    def _describe_first_sample(self, step: int) -> str:
        plan = self.plan
        start = max(step, plan.burn_in, 0 if plan.cycles else plan.settling)
        cycle = plan.cycles.steps_per_cycle if plan.cycles else 1
        upcoming = plan.between(start, start + plan.every * min(cycle, _MOST_PLANNED_AHEAD) + cycle)
        return f"at step {upcoming[0]}" if upcoming.size else "never: all fall in exploration"


def count_draws(sampler: Automatic, steps_per_epoch: float, bytes_of_a_round: int) -> int:
    """How many draws of each cycle are worth keeping. A round is one draw of every chain."""
    assert sampler.cycles is not None
    usable = Plan(sampler.rule([]).stages(None)).usable_per_cycle
    distinct = sampler.cycles * usable / max(steps_per_epoch / 2, _STEPS_BETWEEN_DRAWS)
    in_all = min(np.clip(distinct, _FEWEST_DRAWS, _MOST_DRAWS), _MOST_BYTES / bytes_of_a_round)
    return int(np.clip(in_all / sampler.cycles, 1, usable))


def thin_evenly(steps: np.ndarray, count: int) -> np.ndarray:
    """`count` of the steps, evenly spread and ending at the last."""
    if len(steps) <= count:
        return steps
    return steps[(np.arange(1, count + 1) * len(steps)) // count - 1]


def _gaps_left_by(steps: Sequence[int], start: int) -> list[float]:
    """The gap that removing each step would leave; infinite for the last, so that it is kept."""
    edges = np.array([start, *steps, np.inf])
    return (edges[2:] - edges[:-2]).tolist()
