"""What `sample` chooses for the user. docs/reference/sample.md states these rules."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import Team, chain_axis, compiling, replicas
from tfp_bdl._base import checks
from tfp_bdl._chain import (
    Plan,
    augments,
    bytes_of_a_draw,
    can_compile_loop,
    count_draws,
    count_weights,
    default_settings,
    default_temperature,
    has_exact_gradient,
    is_classifier,
    is_linear,
    may_be_cooled,
    suits_vectorizing,
)
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.data import InMemory, TrainingData
from tfp_bdl._model import batch_norm_layers, preprocess_call
from tfp_bdl._rules import Automatic
from tfp_bdl._units import Work, work_of_an_example
from tfp_bdl.likelihoods import Likelihoods

# The seconds that one core takes for a step, and for each weight, activation and multiplication in
# it. The work is counted, and not timed, so that a seed gives the same run on any machine.
_PER_STEP, _PER_WEIGHT, _PER_ACTIVATION, _PER_MULTIPLICATION = 3e-5, 1e-8, 5e-9, 5e-11
# A cooled chain mostly optimises, so it gains little from length, and pilots may come before it.
_SECONDS_OF_A_CHAIN, _SECONDS_OF_A_COOLED_CHAIN = 18.0, 2.0

USUAL_CHAINS, _MOST_FREE_CHAINS, _MOST_CHAINS = 4, 16, 32  # More would slow every prediction.
# One core's seconds for the work that an accelerator does while it launches a step's kernels.
_FREE_SECONDS = 0.02

_FEWEST_STEPS, _SHORT_RUN, _LONG_RUN, _LONGEST_RUN = 40, 1700, 12_000, 40_000
_LONGEST_COOLED_RUN = 6000  # Below that, it takes a step for each weight.
_STEPS_PER_WEIGHT = 40  # A larger network has more to explore.
_FEWEST_EPOCHS, _FEWEST_AUGMENTED_EPOCHS = 20, 40
_SMALLEST_BATCH, _USUAL_BATCH, _LARGEST_BATCH = 32, 128, 1024
_FEWEST_ROWS_FOR_CONTROL_VARIATES = 5000
_TOLERANCE_OF_CONTROL_VARIATES = 0.02  # The noise that is left all falls in the stiffest direction.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How each chain is run. A `directory` stores every field, and resumes from them alone.

    Attributes:
        draw_steps: After how many steps each draw is taken.
        is_weighted: Whether the data has sample weights.
        has_control_variates: Whether the compiled loop removes most of the gradient's noise.
        fast_steps: For how many steps the compiled loop has `fast_tolerance` in place of the
            sampler's. No draw is taken in them.
    """

    batch_size: int
    epochs: int
    steps_per_epoch: int
    temperature: float
    sampler: Automatic
    draw_steps: tuple[int, ...]
    is_weighted: bool
    has_control_variates: bool = False
    fast_steps: int = 0
    fast_tolerance: float = 0.0

    def sampler_at(self, step: int) -> tuple[Automatic, int]:
        """The settings for the steps after `step`, and the last step that they are for."""
        if step < self.fast_steps:
            return self.sampler._replace(tolerance=self.fast_tolerance), self.fast_steps
        return self.sampler, self.steps

    @property
    def steps(self) -> int:
        assert self.sampler.steps is not None
        return self.sampler.steps

    @property
    def num_data(self) -> int:
        return self.sampler.num_data

    @property
    def examples_per_draw(self) -> float:
        return self.steps * self.batch_size / len(self.draw_steps)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"sampler": self.sampler._asdict()}

    @classmethod
    def from_json(cls, plan: Mapping[str, Any]) -> Self:
        parts = {"sampler": Automatic(**plan["sampler"]), "draw_steps": tuple(plan["draw_steps"])}
        return cls(**{**plan, **parts})


class Cost(NamedTuple):
    """The seconds that one core would take for a step: a fixed part, and one for each example."""

    fixed: float
    per_example: float

    def of_a_step(self, batch_size: float) -> float:
        return self.fixed + batch_size * self.per_example


@dataclasses.dataclass(frozen=True)
class Planner:
    """Chooses recipes for some models and their data.

    Attributes:
        models: One for each chain. The first stands for all, but for the size of their draws.
    """

    models: Sequence[keras.Model]
    data: TrainingData
    likelihood: Likelihoods
    has_callbacks: bool = False

    @functools.cached_property
    def cost(self) -> Cost:
        inputs = sum(each.size for each in arrays.leaves(self._few.x))
        activations = self._work.activations + inputs / streams.count_examples(self._few)
        return Cost(
            _PER_STEP + _PER_WEIGHT * self._weights,
            _PER_ACTIVATION * activations + _PER_MULTIPLICATION * self._work.multiplications,
        )

    def is_cooled(self, temperature: float | None) -> bool:
        """Whether this is a classifier whose temperature is below 1, or may be chosen so."""
        if temperature is not None:
            return temperature < 1 and is_classifier(self.likelihood)
        return may_be_cooled(self.models[0], self.likelihood, *self._amount)

    def choose(
        self,
        *,
        epochs: int | None,
        batch_size: int | None,
        temperature: float | None,
        most_draws: float = math.inf,
    ) -> Recipe:
        """Chooses each setting that is None.

        It is quick and silent, since a time budget tries it with many numbers of epochs.
        """
        data, model = self.data, self.models[0]
        is_cooled = self.is_cooled(temperature)
        batch_size = replicas.even_size(self._batch_size(batch_size, epochs, is_cooled=is_cooled))
        per_epoch = data.steps_per_epoch(batch_size)
        epochs = epochs or self._epochs(batch_size, is_cooled=is_cooled)
        if epochs < fewest_epochs(per_epoch):
            rule = (
                f"enough to optimise and then sample, but it gives {epochs * per_epoch} steps, "
                f"where {_FEWEST_STEPS} are the least and {_SHORT_RUN} a short run; leave it out, "
                "or raise it"
            )
            raise ValueError(checks.message("epochs", rule, epochs))
        temperature = temperature or self._temperature()
        full_batch = self._is_exact and batch_size == data.size
        sampler = self._settings(epochs * per_epoch, epochs, temperature, full_batch)
        # An anchor stays near the weights only if the posterior has one mode, and is narrow.
        is_tall = data.size >= max(_FEWEST_ROWS_FOR_CONTROL_VARIATES, 10 * self._weights)
        is_simple = self._is_exact and is_linear(model) and not batch_norm_layers(model)
        if has_control_variates := is_tall and is_simple and self._is_compiled and not full_batch:
            sampler = sampler._replace(exploration=0.3, tolerance=_TOLERANCE_OF_CONTROL_VARIATES)
        relaxing = 1 if has_control_variates else per_epoch
        return Recipe(
            *(batch_size, epochs, per_epoch, temperature, sampler),
            draw_steps=_draw_steps(
                sampler, relaxing, sum(map(bytes_of_a_draw, self.models)), most_draws
            ),
            is_weighted=data.some.sample_weight is not None,
            has_control_variates=has_control_variates,
        )

    def count_chains(self, recipe: Recipe, team: Team) -> int:
        """How many chains to run by default.

        No process or accelerator is left without one, and an idle accelerator gets several.
        """
        model, places, free = self.models[0], 1 if team.are_in_step else team.count, 0.0
        is_compiled = can_compile_loop(model) and self.data.is_regular and not self.has_callbacks
        is_dealt = is_compiled and not (replicas.strategy_for(model) or self.data.is_used_up)
        if is_dealt and compiling.has_accelerator():
            places *= chain_axis.count_devices()
        if is_dealt and suits_vectorizing(model) and self.data.rows is not None:
            free = _FREE_SECONDS // self.cost.of_a_step(recipe.batch_size)
        wanted = np.clip(free * places, USUAL_CHAINS, _MOST_FREE_CHAINS)
        return min(places * math.ceil(wanted / places), _MOST_CHAINS)

    @property
    def _weights(self) -> int:
        return count_weights(self.models[0].trainable_weights)

    @property
    def _amount(self) -> tuple[float, float]:
        """The examples, each counted by its weight, and the targets of each."""
        return self.data.size * self.data.mean_weight, self._work.predictions

    @functools.cached_property
    def _few(self) -> Rows:
        """Two examples, since a model may squeeze the batch's axis away if there is one."""
        [few] = preprocess_call(self.models[0], [streams.first_examples(self.data.some, 2)])
        return few

    @functools.cached_property
    def _work(self) -> Work:
        return work_of_an_example(self.models[0], self._few)

    @property
    def _is_exact(self) -> bool:
        return isinstance(self.data, InMemory) and all(map(has_exact_gradient, self.models))

    @property
    def _is_compiled(self) -> bool:
        in_memory = isinstance(self.data, InMemory)
        return in_memory and can_compile_loop(self.models[0]) and not self.has_callbacks

    def _temperature(self) -> float:
        return default_temperature(self.models[0], self.likelihood, *self._amount)

    def _settings(self, steps: int, epochs: int, temperature: float, full_batch: bool) -> Automatic:
        return default_settings(self.data.size, steps, epochs, temperature, full_batch=full_batch)

    def _epochs(self, batch_size: int, *, is_cooled: bool) -> int:
        longest = np.clip(_STEPS_PER_WEIGHT * self._weights, _LONG_RUN, _LONGEST_RUN)
        seconds = _SECONDS_OF_A_CHAIN
        if is_cooled:
            longest = np.clip(self._weights, _SHORT_RUN, _LONGEST_COOLED_RUN)
            seconds = _SECONDS_OF_A_COOLED_CHAIN
        steps = min(seconds / self.cost.of_a_step(batch_size), longest)
        per_epoch = self.data.steps_per_epoch(batch_size)
        least = _FEWEST_AUGMENTED_EPOCHS if augments(self.models[0]) else _FEWEST_EPOCHS
        return max(math.ceil(steps / per_epoch), least, fewest_epochs(per_epoch))

    def _batch_size(self, given: int | None, epochs: int | None, *, is_cooled: bool) -> int:
        data, cost = self.data, self.cost
        if data.batch_size is not None:
            if given not in (None, data.batch_size):
                rule = f"left out for a dataset, whose own batches hold {data.batch_size} examples"
                raise ValueError(checks.message("batch_size", rule, given))
            return data.batch_size
        if given is not None:
            return min(given, data.size)
        size = self._usual_batch_size(is_cooled=is_cooled)
        epochs = epochs or self._epochs(int(min(size, data.size)), is_cooled=is_cooled)
        if epochs * data.size < _SHORT_RUN * size:  # Smaller batches give more steps.
            # A batch of a few examples would spend its time on updating the weights.
            updating = _PER_WEIGHT * self._weights / cost.per_example
            least = np.clip(updating, _SMALLEST_BATCH, _USUAL_BATCH)
            size = max(min(epochs * data.size / _SHORT_RUN, _USUAL_BATCH), least)
        return data.size // math.ceil(data.size / size)  # So that an epoch leaves few examples out.

    def _usual_batch_size(self, *, is_cooled: bool) -> float:
        data, cost = self.data, self.cost
        size = np.clip(data.size / 512, _USUAL_BATCH, _LARGEST_BATCH)
        if is_cooled:  # Optimising gains from more steps, and sampling from exact gradients.
            return size
        if self._is_exact and _LONG_RUN * cost.of_a_step(data.size) <= _SECONDS_OF_A_CHAIN:
            return data.size
        efficient = 4 * cost.fixed / cost.per_example  # A fifth of such a step's time is fixed.
        return np.clip(efficient, size, _LARGEST_BATCH)


def fewest_epochs(steps_per_epoch: int) -> int:
    """The length of the shortest run that can optimise and then sample."""
    return math.ceil(_FEWEST_STEPS / steps_per_epoch)


def _draw_steps(
    sampler: Automatic, relaxing: int, bytes_of_a_round: int, most: float
) -> tuple[int, ...]:
    """`relaxing` is the fewest steps in which the weights can move far, as noise allows."""
    assert sampler.steps is not None
    count = int(min(count_draws(sampler, relaxing, bytes_of_a_round), most))
    plan = Plan(sampler.rule([]).stages(None), per_cycle=count)
    return tuple(plan.between(0, sampler.steps).tolist())
