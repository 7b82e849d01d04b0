"""Reading a temperature off SGHMC's velocity.

With momentum m, a step size h and curvature c, the stationary variances of velocity and weight are

    2 h T / (N (1 + m)) * r  and  T / (N c) * r,  where r = 1 / (1 - h c / (2 (1 + m))).

Minibatch noise multiplies both by one further factor. So the velocity's variance, over its value
at T = 1 with no gradient, is the temperature that the weights are really sampled at.
"""

import math
from typing import NamedTuple

import keras
import numpy as np

from tfp_bdl import schedules
from tfp_bdl._backend import path_of
from tfp_bdl._base import LearningRate

_FORGOTTEN = 1e-5  # A step whose share of the velocity's variance is below this does not count.
_LONGEST_MEMORY = 10_000  # Steps.
_POINTS_OF_A_FOREIGN_SCHEDULE = 6  # Where another package's schedule is evaluated.


class KineticEnergy(NamedTuple):
    """`total / size` is the kinetic temperature of a variable, on the scale of `temperature`."""

    path: str
    total: float
    size: int


def kinetic_energy(
    variable: keras.Variable, velocity: np.ndarray, unit_variance: float
) -> KineticEnergy:
    """`unit_variance` is what each element's variance would be at temperature 1."""
    values = np.asarray(velocity, np.float64).ravel()
    total = float(values @ values) / unit_variance if unit_variance > 0 else math.nan
    return KineticEnergy(path_of(variable), total, values.size)


def unit_velocity_variance(
    schedule: LearningRate, steps_taken: int, momentum: float, num_data: int
) -> float:
    """The velocity's variance after the latest step, at temperature 1 and with no gradient.

    The velocity sums the noise of earlier steps, each at its own step size. At the end of a cosine
    cycle, counting the latest size alone would overstate the temperature about fifty times.
    """
    decay = momentum**2
    memory = min(math.ceil(math.log(_FORGOTTEN, decay)), _LONGEST_MEMORY) if decay else 1
    rates = _recent_rates(schedule, steps_taken, memory)
    mean_rate = np.average(rates, weights=decay ** np.arange(memory))
    return float(2 * mean_rate / ((1 + momentum) * num_data))


def _recent_rates(schedule: LearningRate, steps_taken: int, count: int) -> np.ndarray:
    """The learning rates of the latest steps, the latest first."""
    if not isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        rate = schedule() if callable(schedule) else schedule
        return np.full(count, float(keras.ops.convert_to_numpy(rate)))
    steps = np.maximum(steps_taken - 1 - np.arange(count), 0)
    ages = np.geomspace(1, count, _POINTS_OF_A_FOREIGN_SCHEDULE).round().astype(int) - 1
    return schedules.rates_at(schedule, steps, anchors=steps[ages])
