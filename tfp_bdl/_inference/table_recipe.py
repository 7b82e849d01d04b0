"""What `sample` chooses for the default network of tables. docs/reference/tables.md states it."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from tfp_bdl._chain import Plan, count_weights
from tfp_bdl._inference.recipe import Cost, Planner, Recipe, fewest_epochs
from tfp_bdl._rules import Automatic

# The seconds that one core takes for a step and each of its weights, and for a row and each of the
# weights that multiply it. As in `Planner`, the work is counted and not timed.
_PER_STEP, _PER_WEIGHT, _PER_ROW, _PER_MULTIPLICATION = 5e-5, 2e-8, 5e-7, 6e-11
# The seconds of a chain, for tables of these sizes. Between them they follow a power law.
_ROWS, _SECONDS = (1000, 5000, 50_000, 1_000_000), (6.0, 9.0, 50.0, 100.0)
_FEWEST_EPOCHS, _FEWEST_STEPS, _MOST_EPOCHS = 20, 1700, 4000
_BATCH_SIZE = 1024
# With minibatches, a chain travels in proportion to its tolerance, but is too warm by as much. So
# it travels fast for a share of its sampling stage, cools, and takes its draws in the last share.
_FAST_TOLERANCE, _TOLERANCE = 0.3, 0.04
_FAST_SHARE, _SHARE_FOR_DRAWS = 0.45, 0.35
_EXPLORATION, _USUAL_TOLERANCE = 0.3, 0.1
# Most of the weights are held by their prior alone, so they do not raise the loss when they move.
_EXCESS_LOSS = 5.0


class TablePlanner(Planner):
    """The network infers all its scales, so it is sampled at temperature 1 whatever its size."""

    @functools.cached_property
    def cost(self) -> Cost:
        dense = [each for each in self.models[0].trainable_weights if each.name != "embeddings"]
        per_row = _PER_ROW + _PER_MULTIPLICATION * count_weights(dense)
        return Cost(_PER_STEP + _PER_WEIGHT * self._weights, per_row)

    def is_cooled(self, temperature: float | None) -> bool:
        return temperature is not None and super().is_cooled(temperature)

    def choose(self, **given: Any) -> Recipe:
        recipe = super().choose(**given)
        # A single chain has no other to differ from, so it must travel while it takes its draws.
        is_long = recipe.steps >= _FEWEST_STEPS and len(self.models) > 1
        if recipe.sampler.full_batch or not (is_long and self._is_compiled):
            return recipe
        sampler = recipe.sampler._replace(tolerance=_TOLERANCE, exploration=_EXPLORATION)
        rule = sampler.rule([])
        sampling = recipe.steps - rule.lengths.exploring
        stages = rule.stages(None)._replace(settling=round((1 - _SHARE_FOR_DRAWS) * sampling))
        plan = Plan(stages, per_cycle=len(recipe.draw_steps))
        return dataclasses.replace(
            recipe,
            sampler=sampler,
            draw_steps=tuple(plan.between(0, recipe.steps).tolist()),
            fast_steps=rule.lengths.exploring + round(_FAST_SHARE * sampling),
            fast_tolerance=_FAST_TOLERANCE,
        )

    @property
    def _seconds(self) -> float:
        return math.exp(np.interp(math.log(self.data.size), np.log(_ROWS), np.log(_SECONDS)))

    def _temperature(self) -> float:
        return 1.0

    def _settings(self, steps: int, epochs: int, temperature: float, full_batch: bool) -> Automatic:
        usual = super()._settings(steps, epochs, temperature, full_batch)
        return usual._replace(
            tolerance=max(usual.tolerance, _USUAL_TOLERANCE), excess_loss=_EXCESS_LOSS
        )

    def _epochs(self, batch_size: int, *, is_cooled: bool) -> int:
        steps = max(self._seconds / self.cost.of_a_step(batch_size), _FEWEST_STEPS)
        per_epoch = self.data.steps_per_epoch(batch_size)
        least = max(_FEWEST_EPOCHS, fewest_epochs(per_epoch))
        return int(np.clip(math.ceil(steps / per_epoch), least, _MOST_EPOCHS))

    def _usual_batch_size(self, *, is_cooled: bool) -> float:
        """All the rows if that leaves enough steps, since exact gradients allow less friction."""
        largest = (self._seconds / _FEWEST_STEPS - self.cost.fixed) / self.cost.per_example
        if self._is_exact and largest >= self.data.size:
            return self.data.size
        return float(np.clip(largest, _BATCH_SIZE / 4, _BATCH_SIZE))
