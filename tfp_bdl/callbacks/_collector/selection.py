"""Which of a plan's steps one `fit` samples, and which it keeps under `max_samples`."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from tfp_bdl.callbacks._collector.plan import Plan

_MOST_PLANNED_AHEAD = 10**6


class Selection:
    """Follows a plan for a chain whose collection began at `first_step`.

    If the run's end is known, the `max_samples` steps to keep are chosen in advance. If not, each
    sample past that number evicts the one whose loss leaves the smallest gap.

    Attributes:
        last_step: The last step to be sampled, if the run's end is known.
        next_step: Nothing is due in mid-epoch before it.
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
        gaps = gaps_left_by(steps, self._first_step)
        is_chosen = [step in (self._chosen or ()) for step in steps]
        return min(zip(is_chosen, gaps, steps, strict=True))[2]

    def was_thinned_away(self, step: int, held: Collection[int]) -> bool:
        """Whether a resumed run is replaying a step whose sample `max_samples` has evicted."""
        is_full = self._max_samples is not None and len(held) >= self._max_samples
        return is_full and step < max(held) and step not in {*held, *(self._chosen or ())}

    def _is_worth_holding(self, step: int, held: Collection[int]) -> bool:
        """Whether to sample a step that was not chosen, in case the run stops early.

        It might then have reached few of the chosen steps. `surplus` evicts such samples first.
        """
        spacing = (step - self._first_step) / (self._max_samples or 1)
        return step - max(held, default=self._first_step) >= spacing

    def _describe_first_sample(self, step: int) -> str:
        plan = self.plan
        start = max(step, plan.burn_in, 0 if plan.cycles else plan.settling)
        cycle = plan.cycles.steps_per_cycle if plan.cycles else 1
        upcoming = plan.between(start, start + plan.every * min(cycle, _MOST_PLANNED_AHEAD) + cycle)
        return f"at step {upcoming[0]}" if upcoming.size else "never: all fall in exploration"


def thin_evenly(steps: np.ndarray, count: int) -> np.ndarray:
    """`count` of the steps, evenly spread and ending at the last."""
    if len(steps) <= count:
        return steps
    return steps[(np.arange(1, count + 1) * len(steps)) // count - 1]


def gaps_left_by(steps: Sequence[int], start: int) -> list[float]:
    """The gap that removing each step would leave; infinite for the last, so that it is kept."""
    edges = np.array([start, *steps, np.inf])
    return (edges[2:] - edges[:-2]).tolist()
