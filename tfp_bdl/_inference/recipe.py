"""What `sample` chooses for the user. docs/sample.md states these rules."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._base import checks, warn
from tfp_bdl._chain import Automatic
from tfp_bdl._inference.data import InMemory, TrainingData
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import find_random_layers
from tfp_bdl._units import CLASSIFIERS
from tfp_bdl.likelihoods import Likelihoods

# A step's work is counted as its examples times the weights.
_MOST_WORK_IN_A_FULL_BATCH, _LARGEST_FULL_BATCH = 2e7, 2048
_WORK_OF_A_CHAIN = 2e10
_WORK_OF_A_CHEAP_STEP = 5e5  # Below it, most of a step's time does not depend on its batch.
_FEWEST_STEPS, _SHORT_RUN, _LONG_RUN = 40, 3000, 12_000
_FEWEST_EPOCHS = 20
_SMALLEST_BATCH = 32
_MOST_DRAWS, _MOST_BYTES = 100, 2**30  # Of a chain; of all the chains.
_PRIOR_GAIN = 4.0
_LARGE_WEIGHTS = 3.0  # A root mean square that a standard normal prior would pull down.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How each chain is run.

    Attributes:
        draw_steps: After how many steps each draw is taken.
        is_weighted: Whether the data has sample weights.
    """

    batch_size: int
    epochs: int
    steps_per_epoch: int
    temperature: float
    full_batch: bool
    num_data: int
    draw_steps: tuple[int, ...]
    is_weighted: bool = False

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def sampler(self) -> Automatic:
        # A weight relaxes in 1 / (4 tolerance) epochs, so a short run trades exactness for
        # movement. A cold one may have as much heat from its batches as a run at temperature 1.
        tolerance = np.clip(5 / self.epochs, 0.05, 0.2) / min(self.temperature, 1)
        return Automatic(
            self.num_data,
            self.steps,
            cycles=1,
            exploration=0.3 if self.epochs >= 100 else 0.6,
            tolerance=0.1 if self.full_batch else float(tolerance),
            full_batch=self.full_batch,
        )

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
        examples = data.size * data.mean_weight
        gains = classifies(likelihood) and all(map(_reads_images, models))
        temperature = _temperature(examples, weights) if gains else 1.0
    is_exact = isinstance(data, InMemory) and not any(map(_is_random, models))
    full_batch = is_exact and batch_size == data.size
    recipe = Recipe(batch_size, epochs, per_epoch, temperature, full_batch, data.size, ())
    if problem := recipe.sampler.shortfall(batch_size, temperature):
        warn(f"Each chain {problem}, so its draws may be too far apart. Raise `epochs`.")
    draw_steps = _draw_steps(recipe.sampler, per_epoch, sum(map(_bytes_of_a_draw, models)))
    is_weighted = data.some.sample_weight is not None
    return dataclasses.replace(recipe, draw_steps=draw_steps, is_weighted=is_weighted)


def classifies(likelihood: Likelihoods) -> bool:
    heads = [head for head in keras.tree.flatten(likelihood) if head is not None]
    return all(isinstance(head, CLASSIFIERS) for head in heads)


def priors_for(model: keras.Model, likelihood: Likelihoods) -> list[priors.Prior | None]:
    """Weights that were trained on data in its own units get a prior of their own size."""
    sizes = [np.sqrt(np.mean(np.square(v.numpy(), dtype=float))) for v in model.trainable_weights]
    return [
        priors.Normal(float(f"{size:.2g}")) if _LARGE_WEIGHTS < size < math.inf else prior
        for size, prior in zip(sizes, _priors_at_unit_scale(model, likelihood), strict=True)
    ]


def _priors_at_unit_scale(model: keras.Model, likelihood: Likelihoods) -> list[priors.Prior]:
    """Standard normal, but for the kernels that decide how wiggly the function is."""
    variables = model.trainable_weights
    priors.resolve(priors.DEFAULT, variables)  # It refuses to add a prior to a regularizer.
    layers = keras_internals.all_layers(model)
    tables = {
        id(v) for each in layers if isinstance(each, keras.layers.Embedding) for v in each.weights
    }
    is_kernel = [len(v.shape) > 1 and id(v) not in tables for v in variables]
    if not classifies(likelihood):
        # The first kernel's scale is a length scale in the inputs, which only the data can tell.
        first = is_kernel.index(True) if any(is_kernel) else None
        return [
            priors.Hierarchical() if i == first else priors.Normal() for i in range(len(variables))
        ]
    inputs = [math.prod(v.shape[:-1]) for v in itertools.compress(variables, is_kernel)]
    narrow = min(1.0, float(f"{_PRIOR_GAIN / math.sqrt(max([1, *inputs])):.2g}"))
    return [priors.Normal(narrow if each else 1.0) for each in is_kernel]


def _batch_size(data: TrainingData, weights: int, given: int | None, epochs: int | None) -> int:
    if data.batch_size is not None:
        if given not in (None, data.batch_size):
            rule = f"left out for a dataset, whose own batches hold {data.batch_size} examples"
            raise ValueError(checks.message("batch_size", rule, given))
        return data.batch_size
    if given is not None:
        return min(given, data.size)
    size = int(np.clip(max(data.size // 512, _WORK_OF_A_CHEAP_STEP // weights), 128, 1024))
    if data.size <= _LARGEST_FULL_BATCH and data.size * weights <= _MOST_WORK_IN_A_FULL_BATCH:
        size = data.size
    if epochs is not None and epochs * data.size < _SHORT_RUN * size:
        size = max(min(epochs * data.size // _SHORT_RUN, 128), _SMALLEST_BATCH)
    return data.size // math.ceil(data.size / size)  # So that an epoch leaves few examples out.


def _reads_images(model: keras.Model) -> bool:
    """Cooling has been measured to help there. It overfits tables, embeddings and linear models."""
    layers = keras_internals.all_layers(model)
    windows = [np.atleast_1d(getattr(layer, "kernel_size", 1)) for layer in layers]
    convolves = any(np.sum(window > 1) > 1 for window in windows)
    return convolves and not any(isinstance(layer, keras.layers.Embedding) for layer in layers)


def _temperature(examples: float, weights: int) -> float:
    """A network that is large for its images is underconfident at 1 (Wenzel et al. 2020)."""
    return float(f"{np.clip(examples / (10 * weights), 0.1, 1):.2g}")


def _draw_steps(sampler: Automatic, per_epoch: int, bytes_of_a_round: int) -> tuple[int, ...]:
    assert sampler.steps is not None
    stages = sampler.rule([]).stages(None)
    usable = int(stages.steps_into_sampling(sampler.steps - 1)) + 1 - stages.settling
    wanted = int(np.clip(2 * usable / per_epoch, 8, _MOST_DRAWS))
    count = max(min(wanted, usable, _MOST_BYTES // bytes_of_a_round), 1)
    return tuple(sampler.steps - index * usable // count for index in reversed(range(count)))


def _is_random(model: keras.Model) -> bool:
    """Whether it has a seed generator, as Dropout and augmentation do, or a variational layer."""
    return len(model.variables) > len(model.weights) or bool(find_random_layers(model))


def _count(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _bytes_of_a_draw(model: keras.Model) -> int:
    return sum(_count([v]) * np.dtype(v.dtype).itemsize for v in model.trainable_weights)
