"""One record of all that the callbacks, `sample` and the plots may ask of an optimizer.

A `Sampler` fills the record in. Its defaults are the answers for Keras's own optimizers.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import steps_taken
from tfp_bdl._base import LearningRate, checks
from tfp_bdl._chain import ChainState, KineticEnergy
from tfp_bdl._keras import keras_internals
from tfp_bdl._rules import Stages
from tfp_bdl.priors import Prior, describe

LOWER_THE_RATE = "lower `learning_rate` (the schedule's `peak`)"
# Config keys that can differ between two starts of one script. Names, ids and a seed that was not
# given are made up at each start, `matched_priors` exists only once the optimizer is built, and
# `left_out` only until its first step.
_NOT_SETTINGS = ("name", "shared_object_id", "seed", "matched_priors", "left_out")


class Report(NamedTuple):
    """An optimizer after its latest step. One that is no sampler has only a step size."""

    step_size: float
    temperature: float | None = None
    num_data: int | None = None
    kinetic: tuple[KineticEnergy, ...] = ()
    seed: int | None = None


class Training(NamedTuple):
    """What a callback tells a sampler that chooses its own settings.

    Attributes:
        steps: The length of the run, if it is known.
        steps_per_pass: How many steps one pass over the data takes, if that is known.
        targets_per_example: Each pixel of a segmentation counts, and each example by its weight.
        is_exact: Whether the gradient is known to have no noise.
    """

    model: keras.Model
    steps: int | None
    steps_per_pass: float | None
    targets_per_example: float
    is_exact: bool


def _nothing(*arguments: Any) -> Any:
    return None


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How an optimizer's run is to be sampled. What changes during a run is a function here.

    Attributes:
        optimizer: The optimizer itself, without its wrapper.
        stages: Which steps give samples. It raises if the sampler does not know its run's length.
        wrapper: The `LossScaleOptimizer` that `mixed_float16` puts around the optimizer, if any.
        num_data: The size of the data whose posterior the weights sample; None for no sampler.
        advice: What to change if the run diverges.
        priors: Each sampled variable with its prior, once the sampler is built.
        chain: A built sampler's variables, with a rule's state for each sampled variable.
        whole_batch_size: The rows of a whole batch in this `fit`, if the optimizer counts them.
        expect_batches_of: Called as a `fit` starts, with the size of a whole batch if it is known.
        plan: Given a function that describes this `fit`, for a sampler that chooses its settings.
        samples_per_cycle: How many samples such a sampler suggests.
        chosen: What such a sampler adds to `describe`.
        carry_on: Given the `settings` and the step of a backup, before that is restored.
        check_batch_size: Warns if the settings do not suit batches of this size.
    """

    optimizer: keras.Optimizer
    stages: Callable[[], Stages]
    wrapper: keras.Optimizer | None = None
    num_data: int | None = None
    advice: str = LOWER_THE_RATE
    finds_step_sizes: bool = False
    has_given_seed: bool = False
    priors: Callable[[], list[tuple[keras.Variable, Prior | None]] | None] = _nothing
    chain: Callable[[], ChainState] = _nothing
    kinetic_energies: Callable[[], list[KineticEnergy]] = list
    whole_batch_size: Callable[[], int | None] = _nothing
    expect_batches_of: Callable[[int | None], None] = _nothing
    plan: Callable[[Callable[[], Training]], None] = _nothing
    samples_per_cycle: Callable[[], int | None] = _nothing
    chosen: Callable[[], dict[str, Any]] = dict
    carry_on: Callable[[dict[str, Any], int], None] = _nothing
    check_batch_size: Callable[[float], None] = _nothing

    @property
    def step(self) -> int:
        """How many updates have been made."""
        return steps_taken(self.optimizer)

    @property
    def batches_per_step(self) -> int:
        return self.optimizer.gradient_accumulation_steps or 1

    @property
    def steps_at_every_batch(self) -> bool:
        """The wrapper of `mixed_float16` skips a batch whose gradients overflow."""
        return self.wrapper is None and self.batches_per_step == 1

    @property
    def schedule(self) -> LearningRate | None:
        """What sets the step size; None if the optimizer finds its own."""
        return (
            None if self.finds_step_sizes else keras_internals.learning_rate_source(self.optimizer)
        )

    @property
    def has_settable_rate(self) -> bool:
        return isinstance(self.schedule, keras.Variable)

    def report(self) -> Report:
        if isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule):
            # `learning_rate` would be that of the next step.
            step_size = float(self.schedule(max(self.step * self.batches_per_step - 1, 0)))
        else:
            step_size = float(keras.ops.convert_to_numpy(self.optimizer.learning_rate))
        if self.num_data is None:
            return Report(step_size)
        sampler, kinetic = self.optimizer, tuple(self.kinetic_energies())
        return Report(step_size, sampler.temperature, self.num_data, kinetic, sampler.seed)

    def identity(self) -> dict[str, Any] | None:
        """What tells a sampler's chain from others, also after saving."""
        if self.num_data is None:
            return None
        return {"seed": self.optimizer.seed, "num_data": self.num_data}

    def settings(self) -> dict[str, Any]:
        """What must be the same in two starts of one run, as JSON. Stores hold a hash of it."""
        settings: dict[str, Any] = {"optimizer": type(self.optimizer).__name__}
        try:
            settings |= _only_settings(self.optimizer.get_config())
        except NotImplementedError:  # A schedule or prior of the user's own need not have a config.
            return settings
        if self.has_given_seed:
            settings["seed"] = self.optimizer.seed
        return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))

    def describe(self) -> dict[str, Any]:
        """The optimizer's part of `Posterior.settings`."""
        description: dict[str, Any] = {"method": type(self.optimizer).__name__}
        if self.num_data is None:
            return description
        return description | {
            "temperature": float(f"{self.optimizer.temperature:.7g}"),  # It is held in float32.
            "prior": describe(self.optimizer.prior),
            "num_data": self.num_data,
            **self.chosen(),
        }

    def check(self) -> None:
        """Refuses settings under which the samples would not be what they seem."""
        cycles, steps = self.stages().cycles, self.optimizer.gradient_accumulation_steps
        if steps and cycles is not None:
            rule = "None with a cyclical schedule, which would count other steps than the collector"
            raise ValueError(checks.message("gradient_accumulation_steps", rule, steps))
        if self.num_data and self.wrapper is not None and "temperature" in vars(self.wrapper):
            raise ValueError(
                "`temperature` was set on the wrapper that `mixed_float16` puts around the "
                "sampler, where it has no effect. Set `model.optimizer.inner_optimizer.temperature`"
                ", and `del model.optimizer.temperature`."
            )


def _only_settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _only_settings(v) for k, v in config.items() if k not in _NOT_SETTINGS}
