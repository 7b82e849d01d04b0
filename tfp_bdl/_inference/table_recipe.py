"""What `sample` chooses for the default network of tables. docs/reference/tables.md states it."""

import math

from tfp_bdl._inference.recipe import Planner, fewest_epochs
from tfp_bdl._rules import Automatic

_BATCH_SIZE = 1024


class TablePlanner(Planner):
    """The network infers all its scales, so it is sampled at temperature 1 whatever its size."""

    def is_cooled(self, temperature: float | None) -> bool:
        return temperature is not None and super().is_cooled(temperature)

    def _temperature(self) -> float:
        return 1.0

    def _settings(self, steps: int, epochs: int, temperature: float, full_batch: bool) -> Automatic:
        usual = super()._settings(steps, epochs, temperature, full_batch)
        return usual._replace(tolerance=0.1, excess_loss=5.0)

    def _epochs(self, batch_size: int, *, is_cooled: bool) -> int:
        per_epoch = self.data.steps_per_epoch(batch_size)
        return max(math.ceil(3000 / per_epoch), fewest_epochs(per_epoch))

    def _usual_batch_size(self, *, is_cooled: bool) -> float:
        return _BATCH_SIZE
