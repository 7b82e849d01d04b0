"""What `sample` chooses for the user. docs/reference/sample.md states these rules."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._base import checks
from tfp_bdl._chain import Plan
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.data import InMemory, TrainingData
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import find_random_layers
from tfp_bdl._posterior import Posterior
from tfp_bdl._rules import Automatic
from tfp_bdl._units import CLASSIFIERS
from tfp_bdl.likelihoods import Likelihoods

# A step's work is counted as its examples times the weights.
_MOST_WORK_IN_A_FULL_BATCH, _LARGEST_FULL_BATCH = 2e7, 2048
_WORK_OF_A_CHAIN = 2e10
_WORK_OF_A_CHEAP_STEP = 5e5  # Below this, most of a step's time does not depend on its batch.
_FEWEST_STEPS, _SHORT_RUN, _LONG_RUN = 40, 3000, 12_000
_FEWEST_EPOCHS = 20
_SMALLEST_BATCH = 32
_MOST_DRAWS, _MOST_BYTES = 100, 2**30  # The draws of one chain, and the bytes of all.
_PRIOR_GAIN = 4.0
_LARGE_WEIGHTS = 3.0  # A root mean square that a standard normal prior would pull down.

PILOT_TEMPERATURES = (1.0, 0.3, 0.1)
# A colder pilot must win by this many standard errors, and by this share of the loss. The standard
# error covers only the choice of examples, and two chains at one temperature differ by that share.
_STANDARD_ERRORS, _LEAST_RELATIVE_GAIN = 3.0, 0.01
_BLOCKS, _ROWS_AT_A_TIME = 32, 2**15  # The standard error is estimated from blocks of examples.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How each chain is run. A `directory` stores every field, and resumes from them alone.

    Attributes:
        draw_steps: After how many steps each draw is taken.
        is_weighted: Whether the data has sample weights.
    """

    batch_size: int
    epochs: int
    steps_per_epoch: int
    temperature: float
    sampler: Automatic
    draw_steps: tuple[int, ...]
    is_weighted: bool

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


def choose(
    models: Sequence[keras.Model],
    data: TrainingData,
    likelihood: Likelihoods,
    *,
    epochs: int | None,
    batch_size: int | None,
    temperature: float | None,
) -> Recipe:
    """The recipe for these models and data. It chooses each setting that is None.

    It must be quick and silent, since a time budget tries it with many numbers of epochs.
    """
    weights = max(_count(model.trainable_weights) for model in models)
    batch_size = _batch_size(data, weights, batch_size, epochs)
    per_epoch = data.steps_per_epoch(batch_size)
    if epochs is None:
        steps = np.clip(_WORK_OF_A_CHAIN / (batch_size * weights), _SHORT_RUN, _LONG_RUN)
        epochs = max(math.ceil(steps / per_epoch), _FEWEST_EPOCHS)
    if epochs < fewest_epochs(per_epoch):
        rule = (
            f"enough to optimise and then sample, but it gives {epochs * per_epoch} steps, where "
            f"{_FEWEST_STEPS} are the least and {_SHORT_RUN} a short run; leave it out, or raise it"
        )
        raise ValueError(checks.message("epochs", rule, epochs))
    if temperature is None:
        examples = data.size * data.mean_weight
        classifies_images = classifies(likelihood) and all(map(_reads_images, models))
        temperature = _cold_temperature(examples, weights) if classifies_images else 1.0
    is_exact = isinstance(data, InMemory) and not any(map(_is_random, models))
    full_batch = is_exact and batch_size == data.size
    sampler = _sampler(data.size, epochs, per_epoch, temperature, full_batch=full_batch)
    draw_steps = _draw_steps(sampler, per_epoch, sum(map(_bytes_of_a_draw, models)))
    is_weighted = data.some.sample_weight is not None
    return Recipe(batch_size, epochs, per_epoch, temperature, sampler, draw_steps, is_weighted)


def fewest_epochs(steps_per_epoch: int) -> int:
    """The length of the shortest run that can optimise and then sample."""
    return math.ceil(_FEWEST_STEPS / steps_per_epoch)


def choose_temperature(pilots: Mapping[float, Posterior], held_out: Rows) -> float:
    """The warmest pilot's temperature, unless a colder pilot is clearly better on `held_out`."""
    totals, sizes = [], []
    for block in _blocks(held_out):
        counts = arrays.example_weights(block.sample_weight)
        if size := streams.count_examples(block) if counts is None else counts.sum():
            totals.append([size * _nll(pilot, block) for pilot in pilots.values()])
            sizes.append(size)
    losses = dict(zip(pilots, np.transpose(totals), strict=True))
    warmest = max(pilots)
    better = [t for t in pilots if _is_clearly_lower(losses[t], losses[warmest], np.array(sizes))]
    return min(better, key=lambda t: losses[t].sum(), default=warmest)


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
    priors.resolve(priors.DEFAULT, variables)  # This refuses a model with a regularizer.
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


def _sampler(
    num_data: int, epochs: int, per_epoch: int, temperature: float, *, full_batch: bool
) -> Automatic:
    # A weight relaxes in 1 / (4 tolerance) epochs, so a short run accepts more error to move
    # further. A cold run may get as much noise from its batches as a run at temperature 1.
    tolerance = np.clip(5 / epochs, 0.05, 0.2) / min(temperature, 1)
    return Automatic(
        num_data,
        epochs * per_epoch,
        cycles=1,
        exploration=0.3 if epochs >= 100 else 0.6,
        tolerance=0.1 if full_batch else float(tolerance),
        full_batch=full_batch,
    )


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
    """A cold posterior helps on images. It overfits tables, embeddings and linear models."""
    layers = keras_internals.all_layers(model)
    windows = [np.atleast_1d(getattr(layer, "kernel_size", 1)) for layer in layers]
    convolves = any(np.sum(window > 1) > 1 for window in windows)
    return convolves and not any(isinstance(layer, keras.layers.Embedding) for layer in layers)


def _cold_temperature(examples: float, weights: int) -> float:
    """A network that is large for its images is underconfident at 1 (Wenzel et al. 2020)."""
    return float(f"{np.clip(examples / (10 * weights), 0.1, 1):.2g}")


def _draw_steps(sampler: Automatic, per_epoch: int, bytes_of_a_round: int) -> tuple[int, ...]:
    assert sampler.steps is not None
    stages = sampler.rule([]).stages(None)
    usable = Plan(stages).usable_per_cycle
    wanted = int(np.clip(2 * usable / per_epoch, 8, _MOST_DRAWS))
    count = max(min(wanted, usable, _MOST_BYTES // bytes_of_a_round), 1)
    return tuple(Plan(stages, per_cycle=count).between(0, sampler.steps).tolist())


def _is_random(model: keras.Model) -> bool:
    """Whether the model has a variational layer, or a seed generator as Dropout does."""
    return len(model.variables) > len(model.weights) or bool(find_random_layers(model))


def _count(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _bytes_of_a_draw(model: keras.Model) -> int:
    return sum(_count([v]) * np.dtype(v.dtype).itemsize for v in model.trainable_weights)


def _nll(posterior: Posterior, block: Rows) -> float:
    x, y, weights = Rows(iter([tuple(block)])) if streams.is_joined(block) else block
    return posterior.evaluate(x, y, sample_weight=weights, verbose=0)["nll"]


def _is_clearly_lower(losses: np.ndarray, baseline: np.ndarray, sizes: np.ndarray) -> bool:
    """Each argument has a total for each block of examples."""
    gains, count = baseline - losses, len(sizes)
    if count < _BLOCKS // 4:
        return False
    error = np.std(gains - gains.sum() * sizes / sizes.sum(), ddof=1) * np.sqrt(count)
    return bool(gains.sum() > max(_STANDARD_ERRORS * error, _LEAST_RELATIVE_GAIN * baseline.sum()))


def _blocks(held_out: Rows) -> Iterator[Rows]:
    """The blocks are strided, so that they are alike even if the examples are sorted."""
    num_batches = arrays.count_batches(held_out.x, _ROWS_AT_A_TIME) or _BLOCKS
    for batch in streams.weighted(*held_out, _ROWS_AT_A_TIME):
        lengths = {len(leaf) for leaf in arrays.leaves(batch)}
        count = min(-(-_BLOCKS // num_batches), *lengths) if len(lengths) == 1 else 1
        yield from (arrays.take(batch, slice(start, None, count)) for start in range(count))
