"""The prior, the temperature and the sampler's settings that suit a model and its amount of data.

`sample` and `AutoSGHMC` both take their defaults from here. docs/reference/sample.md states them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import replicas
from tfp_bdl._chain.loop import has_stock_step
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import has_preprocessor, is_random
from tfp_bdl._rules import Automatic
from tfp_bdl._units import CLASSIFIERS
from tfp_bdl.likelihoods import Likelihoods

ENSEMBLE_TEMPERATURE = 1e-6  # A chain then stays where it stops optimising.

# With this many weights for each example, the data says little about a layer's scale.
_WEIGHTS_PER_EXAMPLE = 10
_VAGUE_WEIGHTS = 2.0
# A kernel's scale times the root of its fan-in. At temperature 1 a narrow prior would underfit. A
# cooled run fits more closely, and needs a narrower one.
_GAIN, _COOLED_GAIN = 5.0, 2.0
_SCALE_OF_A_TRAINED_VECTOR, _NARROWEST = 0.01, 1e-4

_AUGMENTATION = ("Rand", "AugMix", "CutMix", "MixUp")  # How the names of Keras's layers begin.
_COLDEST, _COOLING_BY_AUGMENTATION = 0.01, 0.2
_MILD_TEMPERATURE, _TEMPERATURE_WITH_DROPOUT = 0.3, 0.15


def default_priors(
    variables: Sequence[keras.Variable],
    num_data: int,
    trained: Collection[int],
    *,
    is_cooled: bool,
    classifies: bool,
) -> list[priors.Prior | None]:
    """A prior for each variable. `trained` has the `id` of those that are already trained."""
    trust = min(count_weights(variables) / (_WEIGHTS_PER_EXAMPLE * num_data), 1.0)
    matrices = [each for each in variables if len(each.shape) > 1]
    tables = [each for each in matrices if each.name == "embeddings"]
    first_kernel = [each for each in matrices if each.name != "embeddings"][:1]
    # A regression's length scale is that of its first kernel, and only the data can tell it.
    inferred = set() if is_cooled else set(map(id, tables if classifies else tables + first_kernel))
    gain = _COOLED_GAIN if is_cooled else _GAIN

    def prior_of(variable: keras.Variable) -> priors.Prior | None:
        if priors.has_regularizer(variable):
            return None
        if id(variable) in trained:
            return _around_trained(variable.numpy(), trust)
        if len(variable.shape) < 2:
            return priors.Normal()
        if id(variable) in inferred:
            return priors.Hierarchical()
        return _by_fan_in(variable.numpy(), trust, gain)

    return list(map(prior_of, variables))


def may_be_cooled(
    model: keras.Model, likelihood: Likelihoods, examples: float, targets_of_each: float
) -> bool:
    """Whether a temperature below 1 can predict better, given so much data to learn from.

    A classifier with many weights is underconfident at 1 if its labels are clean. A regression
    infers its own noise, and a model with few weights is right as it is. The targets of an example,
    such as its pixels, are far from independent, so a network overfits them as if they were one.
    """
    most = examples * targets_of_each if is_linear(model) else examples / 10
    return is_classifier(likelihood) and count_weights(model.trainable_weights) > most


def default_temperature(
    model: keras.Model, likelihood: Likelihoods, examples: float, targets_of_each: float
) -> float:
    """The temperature to use where no pilot chain can tell how noisy the labels are."""
    if not may_be_cooled(model, likelihood, examples, targets_of_each):
        return 1.0
    weights = count_weights(model.trainable_weights)
    if not reads_images(model):  # Only images can be counted on to have clean labels.
        mild = _TEMPERATURE_WITH_DROPOUT if is_random(model) else _MILD_TEMPERATURE
        return mild if weights > examples * targets_of_each else 1.0
    # An augmented image counts as several (Kapoor et al. 2022).
    cooling = _COOLING_BY_AUGMENTATION if augments(model) else 1.0
    return _rounded(
        cooling * float(np.clip(examples / (_WEIGHTS_PER_EXAMPLE * weights), _COLDEST, 1))
    )


def default_settings(
    num_data: int, steps: int, epochs: float, temperature: float, *, full_batch: bool = False
) -> Automatic:
    """One cycle, in which a short or a cold run mostly optimises."""
    # A weight relaxes in 1 / (4 tolerance) epochs, so a short run accepts more error to go further.
    tolerance = 0.1 if full_batch else float(np.clip(5 / epochs, 0.05, 0.2))
    sampling = float(np.clip(epochs * min(temperature, 1) ** 2 / 140, 0.2, 0.7))
    return Automatic(num_data, steps, 1, round(1 - sampling, 2), tolerance, full_batch=full_batch)


def has_stopped_early(settings: Mapping[str, Any]) -> bool:
    """Whether a chain with these settings is one network of an ensemble that `sample` chose."""
    return settings.get("is_cooled") is True and settings.get("temperature") == ENSEMBLE_TEMPERATURE


def is_classifier(likelihood: Likelihoods) -> bool:
    heads = [head for head in keras.tree.flatten(likelihood) if head is not None]
    return bool(heads) and all(isinstance(head, CLASSIFIERS) for head in heads)


def augments(model: keras.Model) -> bool:
    """Whether the model has one of Keras's layers that change an image at random."""
    names = (
        cls.__name__ for each in keras_internals.all_layers(model) for cls in type(each).__mro__
    )
    return reads_images(model) and any(name.startswith(_AUGMENTATION) for name in names)


def reads_images(model: keras.Model) -> bool:
    """Whether the model convolves over two axes or more, and has no embedding."""
    layers = keras_internals.all_layers(model)
    windows = [np.atleast_1d(getattr(layer, "kernel_size", 1)) for layer in layers]
    convolves = any(np.sum(window > 1) > 1 for window in windows)
    return convolves and not any(isinstance(layer, keras.layers.Embedding) for layer in layers)


def is_linear(model: keras.Model) -> bool:
    """Whether only one kernel is trained, so that the posterior is likely to have one mode."""
    return sum(len(variable.shape) > 1 for variable in model.trainable_weights) <= 1


def has_exact_gradient(model: keras.Model) -> bool:
    """Whether a step on all the data would have no noise. Each replica normalises its own rows."""
    may_be_random = is_random(model) or has_preprocessor(model) or replicas.is_mirrored(model)
    return has_stock_step(model) and not may_be_random


def bytes_of_a_draw(model: keras.Model) -> int:
    return sum(count_weights([v]) * np.dtype(v.dtype).itemsize for v in model.trainable_weights)


def count_weights(variables: Sequence[keras.Variable]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _by_fan_in(values: np.ndarray, trust: float, gain: float) -> priors.Prior:
    usual, size = _fan_in(values) ** -0.5, _root_mean_square(values)
    if size > 1.7 * usual:  # As an embedding's is. The rounding makes it the same for any seed.
        usual = 2 ** round(math.log2(size))
    return _inferred(min(gain * usual, max(usual, 1.0)), trust * values.size, 1.0)


def _around_trained(values: np.ndarray, trust: float) -> priors.Prior:
    """A wider layer may move less, since the changes of all its inputs' weights add up."""
    size = _root_mean_square(values)
    guess = size * _fan_in(values) ** -0.5 if values.ndim > 1 else _SCALE_OF_A_TRAINED_VECTOR
    vague_scale = math.sqrt(1 - trust) * max(size, 1.0)
    return _inferred(
        max(guess, _NARROWEST), trust * values.size, vague_scale, loc=np.nan_to_num(values)
    )


def _inferred(guess: float, count: float, vague_scale: float, loc: Any = 0) -> priors.Prior:
    """The `guess` at the scale counts for `count` weights, and `vague_scale` for a few more."""
    df = _VAGUE_WEIGHTS + count
    scale = math.sqrt((_VAGUE_WEIGHTS * vague_scale**2 + count * guess**2) / df)
    return priors.Hierarchical(_rounded(scale), df=_rounded(df), loc=loc)


def _fan_in(values: np.ndarray) -> int:
    return max(math.prod(values.shape[:-1]), 1)


def _root_mean_square(values: np.ndarray) -> float:
    """0 if it is not finite, which the first check of the loss reports."""
    size = float(np.sqrt(np.mean(np.square(values, dtype=float)))) if values.size else 0.0
    return size if math.isfinite(size) else 0.0


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
