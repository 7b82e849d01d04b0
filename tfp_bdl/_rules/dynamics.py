"""The rules that are given a step size.

They are SGLD (Welling & Teh 2011), pSGLD (Li et al. 2016) and SGHMC (Chen et al. 2014).
"""

import dataclasses
from typing import NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.rule import Cycles, NoState, Rule, Stages, Step

_DEFAULT_ADAPTATION_STEPS = 1000


def langevin(
    gradient: Tensor, noise: Tensor | None, *, step_size: Tensor, temperature: Tensor
) -> Tensor:
    """The displacement. An element-wise `step_size` is a diagonal preconditioner."""
    drift = -step_size * gradient
    if noise is None:
        return drift
    return drift + ops.sqrt(2 * temperature * step_size) * noise


@dataclasses.dataclass(frozen=True)
class Langevin(Rule[NoState]):
    """SGLD. At temperature 0 it is SGD."""

    can_skip_noise = True

    def update(
        self, state: NoState, weights: Tensor, gradient: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, NoState]:
        return langevin(gradient, noise, step_size=step.size, temperature=step.temperature), state


class MeanSquare(NamedTuple):
    mean_square: Tensor


@dataclasses.dataclass(frozen=True)
class PreconditionedLangevin(Rule[MeanSquare]):
    """SGLD with RMSprop's preconditioner, which stops adapting before the samples begin."""

    rho: float
    epsilon: float
    adaptation_steps: int | None

    can_skip_noise = True

    def init(self, weights: Tensor) -> MeanSquare:
        return MeanSquare(ops.zeros_like(weights))

    def stages(self, cycles: Cycles | None) -> Stages:
        if self.adaptation_steps is not None:
            return Stages(cycles, self.adaptation_steps)
        if cycles is None:
            return Stages(cycles, _DEFAULT_ADAPTATION_STEPS)
        return Stages(cycles, max(1, (cycles.steps_per_cycle - cycles.exploration_steps) // 4))

    def update(
        self,
        state: MeanSquare,
        weights: Tensor,
        gradient: Tensor,
        noise: Tensor,
        step: Step,
    ) -> tuple[Tensor, MeanSquare]:
        stages = self.stages(step.cycles)
        position = stages.steps_into_sampling(step.index)
        # Where the gradient has been zero, the preconditioner is 1 / epsilon, and the first noise
        # would throw the weight far away. So the mean square enters a sampling stage at no less
        # than the temperature, which is its stationary value at unit curvature.
        floor = step.temperature * ops.cast(ops.equal(position, 0), gradient.dtype)
        previous = ops.maximum(state.mean_square, floor)
        adapted = self.rho * previous + (1 - self.rho) * ops.square(gradient)
        mean_square = ops.where(position < stages.settling, adapted, state.mean_square)
        size = step.size * (1 / (self.epsilon + ops.sqrt(mean_square)))
        displacement = langevin(gradient, noise, step_size=size, temperature=step.temperature)
        return displacement, MeanSquare(mean_square)


class Velocity(NamedTuple):
    velocity: Tensor


@dataclasses.dataclass(frozen=True)
class Hamiltonian(Rule[Velocity]):
    """SGHMC in the paper's discretisation. At temperature 0 it is SGD with momentum."""

    momentum: float

    can_skip_noise = True

    def init(self, weights: Tensor) -> Velocity:
        return Velocity(ops.zeros_like(weights))

    def update(
        self, state: Velocity, weights: Tensor, gradient: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, Velocity]:
        friction = 1 - self.momentum
        kick = langevin(
            gradient, noise, step_size=step.size, temperature=friction * step.temperature
        )
        velocity = self.momentum * state.velocity + kick
        return velocity, Velocity(velocity)

    def after_rejection(self, state: Velocity) -> Velocity:
        """Reverses the velocity, which would otherwise lead to the same non-finite density."""
        return Velocity(-self.momentum * state.velocity)
