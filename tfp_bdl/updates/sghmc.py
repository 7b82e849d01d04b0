"""Stochastic gradient Hamiltonian Monte Carlo (Chen et al. 2014), in two discretisations."""

import dataclasses
from typing import NamedTuple

import tensorflow as tf

from tfp_bdl.updates.rule import Rule, Step
from tfp_bdl.updates.sgld import langevin


class Velocity(NamedTuple):
    velocity: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Hamiltonian(Rule[Velocity]):
    """The paper's discretisation, which at temperature 0 is SGD with momentum."""

    momentum: float

    can_skip_noise = True

    def init(self, weights: tf.Tensor) -> Velocity:
        return Velocity(tf.zeros_like(weights))

    def update(
        self, state: Velocity, weights: tf.Tensor, gradient: tf.Tensor, noise: tf.Tensor, step: Step
    ) -> tuple[tf.Tensor, Velocity]:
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
    momenta: tf.Tensor,
    gradient: tf.Tensor,
    noise: tf.Tensor,
    *,
    step_size: tf.Tensor,
    temperature: tf.Tensor,
    momentum: float | tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """SGHMC with friction and noise halfway through the move: the displacement and new momenta.

    With exact gradients, a Gaussian's variance is right at every stable step size. The momenta
    have variance `temperature` at every step size too, so a change of it keeps the equilibrium.
    """
    time_step = tf.sqrt(step_size)
    kicked = momenta - time_step * gradient
    refreshed = momentum * kicked + tf.sqrt((1 - momentum**2) * temperature) * noise
    return time_step / 2 * (kicked + refreshed), refreshed
