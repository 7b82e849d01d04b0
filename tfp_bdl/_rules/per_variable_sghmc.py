"""`AutoSGHMC` with one step size for each variable, so that the runs of version 0.1 carry on."""

import dataclasses
from typing import NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.auto_sghmc import CyclicalHamiltonian
from tfp_bdl._rules.dynamics import leapfrog_middle
from tfp_bdl._rules.rule import Step

_INITIAL_STEP_SIZE = 1e-8
_MEMORY = 50  # Roughly how many steps the running mean of d^2 spans.
_GROWTH = 1.15  # The most that a step size grows in a step.
# Adaptation can end at the edge of stability, so sampling steps are this many times smaller.
_MARGIN = 2.0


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
