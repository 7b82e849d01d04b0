"""What `sample` chooses for the user. docs/sample.md states these rules."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl import likelihoods, priors
from tfp_bdl._backend import keras_internals
from tfp_bdl._base import checks
from tfp_bdl._base.warning import warn
from tfp_bdl._model import one_draw
from tfp_bdl._model.automatic import Automatic
from tfp_bdl.inference._data import InMemory, TrainingData
from tfp_bdl.likelihoods._likelihood import Likelihoods

# A step's work is counted as its examples times the weights.
_MOST_WORK_IN_A_FULL_BATCH, _LARGEST_FULL_BATCH = 2e7, 2048
_WORK_OF_A_CHAIN = 2e10
_FEWEST_STEPS, _SHORT_RUN, _LONG_RUN = 40, 3000, 12_000
_FEWEST_EPOCHS = 20
_SMALLEST_BATCH = 32
_MOST_DRAWS, _MOST_BYTES = 100, 2**30  # Of a chain; of all the chains.
_PRIOR_GAIN = 4.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How each chain is run.

    Attributes:
        draw_steps: After how many steps each draw is taken.
    """

    batch_size: int
    epochs: int
    steps_per_epoch: int
    temperature: float
    sampler: Automatic
    draw_steps: tuple[int, ...]

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def at(self, temperature: float) -> Self:
        return dataclasses.replace(self, temperature=temperature)


def choose(
    models: Sequence[keras.Model],
    data: TrainingData,
    likelihood: Likelihoods,
    *,
    epochs: int | None,
    batch_size: int | None,
    temperature: float | None,
) -> Recipe:
    """Fills in what is None."""
    weights = max(_count(model.trainable_weights) for model in models)
    batch_size = _batch_size(data, weights, batch_size, epochs)
    per_epoch = data.steps_per_epoch(batch_size)
    if epochs is None:
        steps = np.clip(_WORK_OF_A_CHAIN / (batch_size * weights), _SHORT_RUN, _LONG_RUN)
        epochs = max(math.ceil(steps / per_epoch), _FEWEST_EPOCHS)
    if epochs * per_epoch < _FEWEST_STEPS:
        rule = (
            f"enough to optimise and then sample, but it gives {epochs * per_epoch} steps, where "
            f"{_FEWEST_STEPS} are the least and {_SHORT_RUN} a short run; leave it out, or raise it"
        )
        raise ValueError(checks.message("epochs", rule, epochs))
    if temperature is None:
        temperature = _temperature(data.size, weights) if classifies(likelihood) else 1.0
    is_exact = isinstance(data, InMemory) and not any(map(_is_random, models))
    sampler = _sampler(data.size, epochs, per_epoch, is_exact and batch_size == data.size)
    if problem := sampler.shortfall(batch_size, temperature):
        warn(f"Each chain {problem}, so its draws may be too far apart. Raise `epochs`.")
    draw_steps = _draw_steps(sampler, per_epoch, sum(map(_bytes_of_a_draw, models)))
    return Recipe(batch_size, epochs, per_epoch, temperature, sampler, draw_steps)


def classifies(likelihood: Likelihoods) -> bool:
    heads = [head for head in keras.tree.flatten(likelihood) if head is not None]
    return all(isinstance(head, likelihoods.Categorical | likelihoods.Bernoulli) for head in heads)


def priors_for(model: keras.Model) -> list[priors.Prior | None]:
    """A normal for each variable, narrower where a unit sums many inputs."""
    variables = model.trainable_weights
    priors.resolve(priors.DEFAULT, variables)  # It refuses to add a prior to a regularizer.
    embeddings = {
        id(variable)
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, keras.layers.Embedding)
        for variable in layer.weights
    }
    chosen: list[priors.Prior | None] = []
    for variable in variables:
        inputs = 1 if id(variable) in embeddings else math.prod(variable.shape[:-1])
        scale = min(1.0, float(f"{_PRIOR_GAIN / math.sqrt(max(inputs, 1)):.2g}"))
        chosen.append(priors.Normal(scale))
    return chosen


def _batch_size(data: TrainingData, weights: int, given: int | None, epochs: int | None) -> int:
    if data.batch_size is not None:
        if given not in (None, data.batch_size):
            rule = f"left out for a dataset, whose own batches hold {data.batch_size} examples"
            raise ValueError(checks.message("batch_size", rule, given))
        return data.batch_size
    if given is not None:
        return min(given, data.size)
    size = int(np.clip(data.size // 512, 128, 1024))
    if data.size <= _LARGEST_FULL_BATCH and data.size * weights <= _MOST_WORK_IN_A_FULL_BATCH:
        size = data.size
    if epochs is not None and epochs * data.size < _SHORT_RUN * size:
        size = max(min(epochs * data.size // _SHORT_RUN, 128), _SMALLEST_BATCH)
    return data.size // math.ceil(data.size / size)  # So that an epoch leaves few examples out.


def _temperature(examples: int, weights: int) -> float:
    """A classifier that is large for its data is underconfident at 1 (Wenzel et al. 2020)."""
    return float(f"{np.clip(examples / (5 * weights), 0.1, 1):.2g}")


def _sampler(num_data: int, epochs: int, per_epoch: int, full_batch: bool) -> Automatic:
    steps = epochs * per_epoch
    # A weight relaxes in 1 / (4 tolerance) epochs. A short run trades exactness for movement.
    tolerance = 0.1 if full_batch else float(np.clip(5 / epochs, 0.05, 0.25))
    exploration = 0.3 if epochs >= 100 else 0.6
    options: dict[str, Any] = {"tolerance": tolerance, "full_batch": full_batch}
    return Automatic(num_data, steps, cycles=1, exploration=exploration, **options).checked()


def _draw_steps(sampler: Automatic, per_epoch: int, bytes_of_a_round: int) -> tuple[int, ...]:
    assert sampler.steps is not None
    stages = sampler.rule([]).stages(None)
    usable = int(stages.steps_into_sampling(sampler.steps - 1)) + 1 - stages.settling
    wanted = int(np.clip(2 * usable / per_epoch, 8, _MOST_DRAWS))
    count = max(min(wanted, usable, _MOST_BYTES // bytes_of_a_round), 1)
    return tuple(sampler.steps - index * usable // count for index in reversed(range(count)))


def _is_random(model: keras.Model) -> bool:
    """Whether it has a seed generator, as Dropout and augmentation do, or a variational layer."""
    return len(model.variables) > len(model.weights) or bool(one_draw.random_layers(model))


def _count(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _bytes_of_a_draw(model: keras.Model) -> int:
    return sum(_count([v]) * np.dtype(v.dtype).itemsize for v in model.trainable_weights)
