"""The settings of the sampler that finds its own step sizes, whichever loop runs it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tfp_bdl import schedules
from tfp_bdl._base import checks, warn
from tfp_bdl._rules import AdaptiveHamiltonian, CyclicalHamiltonian

_STEPS_PER_CYCLE = 5000
_SHORTEST_CYCLE = 20
_FEWEST_STEPS_TO_ADAPT = 500
# A sampling stage's length, in relaxation times of the weights: 1 / (4 tolerance) epochs each.
_FEWEST_RELAXATIONS = 0.75
FIRST_STEP_SIZE = 1e-3
_LARGEST_STEP_SIZE = 1e4  # Per example.


class Automatic(NamedTuple):
    """The arguments of `optimizers.AutoSGHMC`, with its defaults."""

    num_data: int
    steps: int | None
    cycles: int | None = None
    exploration: float = 0.7
    tolerance: float = 0.05
    excess_loss: float = 0.2
    restart: float = 0.3
    momentum: float = 0.98
    full_batch: bool = False

    def checked(self) -> Self:
        """The clean values, with the number of cycles chosen if the length is known."""
        num_data = checks.integer("num_data", self.num_data)
        steps = checks.optional_integer("steps", self.steps, minimum=_SHORTEST_CYCLE)
        cycles = checks.optional_integer("cycles", self.cycles)
        if steps is not None:
            # At the sampling step sizes, the weights take some epochs to reach equilibrium. An
            # epoch has more steps on more data, so the cycles must be longer there.
            cycles = cycles or round(steps / max(_STEPS_PER_CYCLE, num_data / 2)) or 1
            if steps // cycles < _SHORTEST_CYCLE:
                rule = f"few enough to leave {_SHORTEST_CYCLE} of the {steps} steps to each"
                raise ValueError(checks.message("cycles", rule, cycles))
        return type(self)(
            num_data,
            steps,
            cycles,
            checks.fraction("exploration", self.exploration, zero=False, one=False),
            checks.positive("tolerance", self.tolerance),
            checks.positive("excess_loss", self.excess_loss),
            checks.fraction("restart", self.restart),
            checks.fraction("momentum", self.momentum, one=False),
            bool(self.full_batch),
        )

    def rule(
        self,
        sizes: Sequence[int],
        kind: type[CyclicalHamiltonian[Any]] = AdaptiveHamiltonian,
        *,
        is_summed: bool = False,
    ) -> CyclicalHamiltonian[Any]:
        """For variables of these sizes. The energy is a mean over the data, unless `is_summed`."""
        assert self.steps and self.cycles
        unit = self.num_data if is_summed else 1
        length, spare = divmod(self.steps, self.cycles)
        return kind(
            cycles=schedules.Cyclical(1, steps_per_cycle=length, exploration=self.exploration),
            spare_steps=spare,
            tolerance=self.tolerance,
            excess_loss=self.excess_loss * unit,
            restart=self.restart,
            momentum=self.momentum,
            first_step_size=FIRST_STEP_SIZE / unit,
            largest_step_size=_LARGEST_STEP_SIZE * self.num_data / unit,
            sizes=tuple(sizes),
            full_batch=self.full_batch,
        )

    def shortfall(self, batch_size: float, temperature: float) -> str | None:
        """How a cycle is too short to reach equilibrium, which matters from temperature 1 up."""
        cycles = self.rule([]).cycles
        exploring = cycles.exploration_steps
        epochs = (cycles.steps_per_cycle - exploring) * batch_size / self.num_data
        if exploring < _FEWEST_STEPS_TO_ADAPT:
            return f"explores for {exploring} steps, too few to find the step sizes"
        if temperature >= 1 and 4 * self.tolerance * epochs < _FEWEST_RELAXATIONS:
            return f"samples for {epochs:.2g} epochs, too few to cool down after exploring"
        return None

    def check_batch_size(self, batch_size: float, temperature: float) -> None:
        if self.full_batch and batch_size < self.num_data:
            rule = f"False with batches of {batch_size:.0f} of the {self.num_data} examples"
            raise ValueError(checks.message("full_batch", rule, True))
        if problem := self.shortfall(batch_size, temperature):
            warn(
                f"Each cycle of `AutoSGHMC` {problem}, so the samples may be too far apart. Raise "
                "`steps` or the batch size, or lower `cycles`."
            )
