"""Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), in two discretisations."""

import dataclasses
from typing import NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base.types import Tensor
from tfp_bdl.updates.rule import Rule, Step
from tfp_bdl.updates.sgld import langevin


class Velocity(NamedTuple):
    velocity: Tensor


@dataclasses.dataclass(frozen=True)
class Hamiltonian(Rule[Velocity]):
    """The paper's discretisation, which at temperature 0 is SGD with momentum."""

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


def leapfrog_middle(
    momenta: Tensor,
    gradient: Tensor,
    noise: Tensor,
    *,
    step_size: Tensor,
    temperature: Tensor,
    momentum: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """SGHMC with friction and noise halfway through the move: the displacement and new momenta.

    With exact gradients, a Gaussian's variance is right at every stable step size. The momenta
    have variance `temperature` at every step size too, so a change of it keeps the equilibrium.
    """
    time_step = ops.sqrt(step_size)
    kicked = momenta - time_step * gradient
    refreshed = momentum * kicked + ops.sqrt((1 - momentum**2) * temperature) * noise
    return time_step / 2 * (kicked + refreshed), refreshed
