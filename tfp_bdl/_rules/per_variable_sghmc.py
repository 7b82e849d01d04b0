"""`AutoSGHMC` with one step size for each variable, so that the runs of version 0.1 carry on."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.auto_sghmc import _leapfrog_middle as leapfrog_middle
from tfp_bdl._rules.rule import Cycles, Rule, Stages, State, Step

_INITIAL_STEP_SIZE = 1e-8
_MEMORY = 50  # Roughly how many steps the running mean of d^2 spans.
_GROWTH = 1.15  # The most that a step size grows in a step.
# Adaptation can end at the edge of stability, so sampling steps are this many times smaller.
_MARGIN = 2.0


@dataclasses.dataclass(frozen=True)
class CyclicalHamiltonian(Rule[State]):
    """The settings of `optimizers.AutoSGHMC`, which describes most of them, and its cycles.

    Attributes:
        spare_steps: By how many steps the run is longer than its whole cycles.
        excess_loss: On the energy's scale.
        first_step_size: The most that a cycle begins with. A large gradient lowers it at once.
        largest_step_size: A cap, for a weight whose gradient never changes, so that d is 0.
        sizes: The number of weights in each variable of the model.
    """

    cycles: Cycles
    spare_steps: int
    tolerance: float
    excess_loss: float
    restart: float
    momentum: float
    first_step_size: float
    largest_step_size: float
    sizes: tuple[int, ...] = ()
    full_batch: bool = False

    # The most excess temperature that sampling may have, as a share of the exploration's first.
    # Where weights far outnumber examples, `tolerance` alone would allow more than exploration has.
    _largest_share: ClassVar[float] = 0.5

    def stages(self, cycles: Cycles | None) -> Stages:
        """Its own cycles. After exploring, the temperature takes a while to settle."""
        sampling_steps = self.cycles.steps_per_cycle - self.cycles.exploration_steps
        return Stages(self.cycles, sampling_steps // 5)

    def actual_temperature(self, state: Any, step: Step) -> Tensor:
        # Exploring steps make the chain hotter than asked, as the momenta's variance shows. If
        # `priors.Hierarchical` were weighted for the colder temperature, it would be too weak to
        # hold the weights, and its inferred scale would grow without bound.
        measured = ops.maximum(step.mean(ops.square(state.momenta)), step.temperature)
        return ops.where(self.cycles.is_sampling(step.index), step.temperature, measured)

    def step_size(self, state: State, step: Step) -> Tensor:
        """That of `step`, from the state after it: the geometric mean over the variable."""
        raise NotImplementedError

    def _excess_temperatures(self, step: Step, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The most that this variable may have as a cycle begins, and while it samples."""
        # By equipartition, a weight at the temperature t raises the energy by t / 2. So K weights
        # may have 2 excess_loss / K each. Half of that budget is split evenly among all weights,
        # and half among the variables (kernels, biases), or small ones would hardly learn.
        size = step.by_shape(lambda shape: max(self._count(shape), 1), weights)
        first = self.excess_loss * (1 / sum(self.sizes) + 1 / (len(self.sizes) * size))
        return first, ops.minimum(self.tolerance * step.temperature, self._largest_share * first)

    def _count(self, shape: Sequence[int]) -> int:
        """Among how many weights a variable's own part of the budget is split."""
        return math.prod(shape)

    def _anneal(self, first: Tensor, last: Tensor, step: Step, length: int) -> Tensor:
        """Falls along a cosine over the first `length` steps of each cycle."""
        remaining = ops.maximum(length - step.index % self.cycles.steps_per_cycle, 0)
        angle = ops.cast(remaining, last.dtype) * (math.pi / 2 / length)
        return last + ops.square(ops.sin(angle)) * (first - last)

    def _restart(self, origin: Tensor, weights: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The move back towards the weights of step 0, which is mostly zero; and those weights."""
        # The spare steps at the end of a run spill into a further cycle. If that began with a
        # restart, the run would end with the weights thrown back. So restarts come after them.
        length = self.cycles.steps_per_cycle
        delay = min(self.spare_steps, self.cycles.exploration_steps // 2)
        is_due = ops.equal(step.index % length, delay) & (step.index >= length)
        origin = ops.where(ops.equal(step.index, 0), weights, origin)
        return self.restart * ops.cast(is_due, weights.dtype) * (origin - weights), origin


class PerVariableState(NamedTuple):
    momenta: Tensor
    last_gradient: Tensor
    origin: Tensor
    roughness: Tensor  # The running mean of d^2, over the variable.
    step_size: Tensor  # As adapted. Sampling steps are `_MARGIN` times smaller.


@dataclasses.dataclass(frozen=True)
class PerVariableHamiltonian(CyclicalHamiltonian[PerVariableState]):
    """Its step sizes adapt until the exploration ends."""

    _largest_share = 0.25

    def init(self, weights: Tensor) -> PerVariableState:
        zeros, zero = ops.zeros_like(weights), ops.zeros([], weights.dtype)
        return PerVariableState(zeros, zeros, zeros, zero, zero + _INITIAL_STEP_SIZE)

    def update(
        self,
        state: PerVariableState,
        weights: Tensor,
        gradient: Tensor,
        noise: Tensor,
        step: Step,
    ) -> tuple[Tensor, PerVariableState]:
        share = 1 / ops.cast(ops.minimum(step.index + 1, _MEMORY), weights.dtype)
        squared_change = step.mean(ops.square(gradient - state.last_gradient))
        roughness = state.roughness + share * (squared_change - state.roughness)

        first, last = self._excess_temperatures(step, weights)
        excess = self._anneal(first, _MARGIN * last, step, self.cycles.exploration_steps)
        wanted = 2 * (1 - self.momentum**2) * excess / (roughness + 1e-30)
        adapted = ops.minimum(wanted, _GROWTH * state.step_size)
        adapted = ops.clip(adapted, 1e-30, self.largest_step_size)
        size = ops.where(self.cycles.is_sampling(step.index), state.step_size, adapted)
        state = state._replace(last_gradient=gradient, roughness=roughness, step_size=size)

        displacement, momenta = leapfrog_middle(
            state.momenta,
            gradient,
            noise,
            step_size=self.step_size(state, step),
            temperature=step.temperature,
            momentum=self.momentum,
        )
        restart, origin = self._restart(state.origin, weights, step)
        return displacement + restart, state._replace(momenta=momenta, origin=origin)

    def step_size(self, state: PerVariableState, step: Step) -> Tensor:
        is_sampling = self.cycles.is_sampling(step.index)
        return ops.where(is_sampling, state.step_size / _MARGIN, state.step_size)
