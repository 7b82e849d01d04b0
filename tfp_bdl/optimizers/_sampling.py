"""All that the collector, the backup and the plots may ask of an optimizer.

`Sampler` is public, so its hooks are private. `sampling_of` is the way to them from other rooms,
and answers the same questions for a stock optimizer.
"""

# ruff: noqa: SLF001

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tfp_bdl import priors, schedules
from tfp_bdl._backend import steps_taken
from tfp_bdl._base import LearningRate, checks
from tfp_bdl._chain import KineticEnergy
from tfp_bdl._keras import keras_internals
from tfp_bdl._rules import Stages
from tfp_bdl.optimizers._rule_optimizer import unwrapped
from tfp_bdl.optimizers._sampler import Sampler
from tfp_bdl.priors import Prior

# Config keys that can differ between two starts of one script. Names, ids and a seed that was not
# given are made up at each start, and `matched_priors` exists only once the optimizer is built.
_NOT_SETTINGS = ("name", "shared_object_id", "seed", "matched_priors")


class Report(NamedTuple):
    """An optimizer after its latest step. A stock one has only a step size."""

    step_size: float
    temperature: float | None = None
    num_data: int | None = None
    kinetic: tuple[KineticEnergy, ...] = ()
    seed: int | None = None


class Sampling:
    """How an optimizer's run is to be sampled. This base class answers for a stock optimizer.

    Attributes:
        num_data: The size of the data whose posterior the weights follow; None if they follow none.
        advice: What to change if the run diverges.
    """

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer, self._outermost = unwrapped(optimizer), optimizer
        self.num_data: int | None = None
        self.advice = Sampler._advice

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return steps_taken(self.optimizer)

    @property
    def batches_per_step(self) -> int:
        return self.optimizer.gradient_accumulation_steps or 1

    @property
    def steps_at_every_batch(self) -> bool:
        """Under `mixed_float16` it skips one that overflows."""
        return self._outermost is self.optimizer and self.batches_per_step == 1

    @property
    def schedule(self) -> LearningRate | None:
        """What sets the step size; None if the optimizer finds its own."""
        return keras_internals.learning_rate_source(self.optimizer)

    @property
    def has_settable_rate(self) -> bool:
        return isinstance(self.schedule, keras.Variable)

    @property
    def batch_size(self) -> int | None:
        """The most rows that a batch of this `fit` has had, if the optimizer counts them."""
        return None

    def expect_batches_of(self, size: int | None) -> None:
        """Called as a `fit` starts, with the size of its whole batches if that is known."""

    def plan(self, count_steps: Callable[[], int | None]) -> None:
        """Tells an optimizer that needs to know how many steps the run has."""

    def carry_on(self, saved: dict[str, Any], step: int) -> None:
        """Readies the optimizer for a run's state at `step`, whose `settings` were these."""

    def begin_at(self, step: int, seed: int) -> None:
        """Makes a sampler that of another chain, but for its `states`."""
        raise NotImplementedError

    def states(self) -> list[list[keras.Variable]]:
        """For each sampled variable, the slots that hold its rule's state."""
        return []

    def stages(self) -> Stages:
        return Stages(schedules.cycles_of(self.schedule))

    def report(self) -> Report:
        if isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule):
            # `learning_rate` would be that of the next step.
            return Report(float(self.schedule(max(self.step * self.batches_per_step - 1, 0))))
        return Report(float(keras.ops.convert_to_numpy(self.optimizer.learning_rate)))

    def priors(self) -> list[tuple[keras.Variable, Prior | None]] | None:
        """Each sampled variable with its prior, if they are known."""
        return None

    def identity(self) -> dict[str, Any] | None:
        """What tells this chain from others, also after saving; None if the optimizer cannot."""
        return None

    def settings(self) -> dict[str, Any]:
        """What must be the same in two starts of one run, as JSON."""
        settings = {"optimizer": type(self.optimizer).__name__}
        try:
            settings |= self._config()
        except NotImplementedError:  # A schedule or prior of the user's own need not have a config.
            return settings
        return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))

    def describe(self) -> dict[str, Any]:
        """Its part of `Posterior.settings`."""
        return {"method": type(self.optimizer).__name__}

    def check(self) -> None:
        """Refuses settings under which the samples would not be what they seem."""
        steps = self.optimizer.gradient_accumulation_steps
        if steps and self.stages().cycles is not None:
            rule = "None with a cyclical schedule, which would count other steps than the collector"
            raise ValueError(checks.message("gradient_accumulation_steps", rule, steps))

    def check_batch_size(self, batch_size: float) -> None:
        """Warns if the settings do not suit batches of this size."""

    def _config(self) -> dict[str, Any]:
        return _only_settings(self.optimizer.get_config())


class _OfSampler(Sampling):
    def __init__(self, optimizer: keras.Optimizer) -> None:
        super().__init__(optimizer)
        self.num_data, self.advice = self.optimizer.num_data, self.optimizer._advice

    @property
    def schedule(self) -> LearningRate | None:
        return self.optimizer._schedule

    @property
    def batch_size(self) -> int | None:
        return self.optimizer._batch_share.batch_size

    def expect_batches_of(self, size: int | None) -> None:
        self.optimizer._batch_share.reset(size)

    def plan(self, count_steps: Callable[[], int | None]) -> None:
        if self.optimizer._needs_length and (steps := count_steps()):
            self.optimizer._set_length(steps)

    def carry_on(self, saved: dict[str, Any], step: int) -> None:
        if saved["optimizer"] == type(self.optimizer).__name__ and "num_data" in saved:
            self.optimizer._carry_on(saved, has_stepped=step > 0)

    def begin_at(self, step: int, seed: int) -> None:
        self.optimizer.iterations.assign(step)
        self.optimizer._seed.assign(seed)

    def states(self) -> list[list[keras.Variable]]:
        return self.optimizer._slots

    def stages(self) -> Stages:
        return self.optimizer._stages()

    def report(self) -> Report:
        energies = self.optimizer._kinetic_energies() if self.optimizer.built else []
        step_size = super().report().step_size
        temperature, seed = self.optimizer.temperature, self.optimizer.seed
        return Report(step_size, temperature, self.num_data, tuple(energies), seed)

    def priors(self) -> list[tuple[keras.Variable, Prior | None]] | None:
        return self.optimizer._variables_and_priors() if self.optimizer.built else None

    def identity(self) -> dict[str, Any]:
        return {"seed": self.optimizer.seed, "num_data": self.num_data}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "temperature": float(f"{self.optimizer.temperature:.7g}"),  # It is held in float32.
            "prior": priors.describe(self.optimizer.prior),
            "num_data": self.num_data,
        }

    def check(self) -> None:
        self.stages()  # A sampler that lacks its length refuses.
        if self._outermost is not self.optimizer and "temperature" in vars(self._outermost):
            raise ValueError(
                "`temperature` was set on the wrapper that `mixed_float16` puts around the "
                "sampler, where it has no effect. Set `model.optimizer.inner_optimizer.temperature`"
                ", and `del model.optimizer.temperature`."
            )

    def check_batch_size(self, batch_size: float) -> None:
        self.optimizer._check_batch_size(batch_size)

    def _config(self) -> dict[str, Any]:
        given = {"seed": self.optimizer.seed} if self.optimizer._has_given_seed else {}
        return super()._config() | given


def sampling_of(optimizer: keras.Optimizer) -> Sampling:
    return (_OfSampler if isinstance(unwrapped(optimizer), Sampler) else Sampling)(optimizer)


def _only_settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _only_settings(v) for k, v in config.items() if k not in _NOT_SETTINGS}
