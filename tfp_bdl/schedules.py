"""Learning-rate schedules for samplers. Steps count from 0, as everywhere in Keras."""

import math
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike, checks, configs
from tfp_bdl._rules import Cycles

__all__ = ["Cyclical", "Polynomial"]


@keras.saving.register_keras_serializable("tfp_bdl.schedules")
class Cyclical(keras.optimizers.schedules.LearningRateSchedule):
    """Cosine cycles, each an exploration stage and then a sampling stage.

    At the fraction r of a cycle the rate is `peak * (cos(pi * r) + 1) / 2`. While
    `r < exploration` a sampler adds no noise, and nothing is collected. With one of Keras's own
    optimizers and a collector, it makes a snapshot ensemble. It can also be a kernel's `step_size`.

    Zhang et al. 2020, [Cyclical Stochastic Gradient MCMC for Bayesian Deep
    Learning](https://arxiv.org/abs/1902.03932).

    >>> import tfp_bdl as bdl
    >>> schedule = bdl.schedules.Cyclical(0.5, steps_per_cycle=10)
    >>> [round(float(schedule(step)), 2) for step in (0, 5, 9, 10)]
    [0.5, 0.25, 0.01, 0.5]
    >>> [step for step in range(20) if schedule.is_sampling(step)]
    [8, 9, 18, 19]

    Args:
        peak: The learning rate at the start of each cycle. For `SGHMC`, first try one that works
            for SGD with momentum.
        steps_per_cycle: The length of a cycle in optimizer steps.
        exploration: The share of each cycle that explores, in [0, 1].
    """

    def __init__(self, peak: float, *, steps_per_cycle: int, exploration: float = 0.8) -> None:
        self.peak = checks.positive("peak", peak)
        self.steps_per_cycle = checks.integer("steps_per_cycle", steps_per_cycle)
        self.exploration = checks.fraction("exploration", exploration)

    @property
    def exploration_steps(self) -> int:
        """How many steps of each cycle explore."""
        return self._cycles.exploration_steps

    def __call__(self, step: TensorLike) -> Tensor:
        position = self._cycles.position(step)
        remaining = ops.cast(self.steps_per_cycle - position, keras.config.floatx())
        # Equal to the cosine form, which cancels to zero at the end of a long cycle in float32.
        return self.peak * ops.square(ops.sin(remaining * (math.pi / 2 / self.steps_per_cycle)))

    def is_sampling(self, step: TensorLike) -> Tensor:
        """Whether a step lies in a sampling stage.

        Args:
            step: Its index, from 0; or an array of them.

        Returns:
            A boolean tensor of the same shape.
        """
        return self._cycles.is_sampling(step)

    def get_config(self) -> dict[str, Any]:
        return {
            "peak": self.peak,
            "steps_per_cycle": self.steps_per_cycle,
            "exploration": self.exploration,
        }

    def __repr__(self) -> str:
        return configs.describe(self)

    @property
    def _cycles(self) -> Cycles:
        return Cycles(self.steps_per_cycle, self.exploration)


@keras.saving.register_keras_serializable("tfp_bdl.schedules")
class Polynomial(keras.optimizers.schedules.LearningRateSchedule):
    """A decay towards zero: `initial * (1 + step / offset) ** -power`.

    Weight its samples by step size, with `posterior.reweight("step_size")`. It also serves as a
    kernel's `step_size` or `tolerance`.

    Welling & Teh 2011, [Bayesian Learning via Stochastic Gradient Langevin
    Dynamics](https://mlanthology.org/icml/2011/welling2011icml-bayesian/).

    Args:
        initial: The learning rate of the first step.
        offset: Roughly how many steps pass before the decay sets in.
        power: In (0, 1]. Above 0.5 the chain's weighted averages converge.
    """

    def __init__(self, initial: float, *, offset: float = 1.0, power: float = 0.55) -> None:
        self.initial = checks.positive("initial", initial)
        self.offset = checks.positive("offset", offset)
        self.power = checks.fraction("power", power, zero=False)

    def __call__(self, step: TensorLike) -> Tensor:
        step = ops.cast(step, keras.config.floatx())
        return self.initial * (1 + step / self.offset) ** -self.power

    def get_config(self) -> dict[str, Any]:
        return {"initial": self.initial, "offset": self.offset, "power": self.power}

    def __repr__(self) -> str:
        return configs.describe(self)


def cycles_of(step_size: object) -> Cycles | None:
    """Internal: the cycles that a learning rate or a kernel's step size has, if any."""
    return step_size._cycles if isinstance(step_size, Cyclical) else None  # noqa: SLF001


def rates_at(
    schedule: keras.optimizers.schedules.LearningRateSchedule,
    steps: np.ndarray,
    *,
    anchors: np.ndarray,
) -> np.ndarray:
    """Internal: a schedule's rates at many steps.

    Another package's schedule may accept only one step at a time, which is slow. So it is evaluated
    at the steps `anchors` alone, and interpolated between them.
    """
    if isinstance(schedule, Cyclical | Polynomial):
        return np.asarray(schedule(steps), np.float64)
    anchors = np.unique(anchors)
    return np.interp(steps, anchors, [float(schedule(ops.on_device(step))) for step in anchors])
