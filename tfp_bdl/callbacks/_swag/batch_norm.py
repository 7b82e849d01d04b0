"""Measuring BatchNorm's statistics anew, at other weights."""

from collections.abc import Iterable

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend import keras_internals
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest
from tfp_bdl._base.warning import silenced
from tfp_bdl._data import arrays
from tfp_bdl._model import substitution
from tfp_bdl.posterior._sources.source import Values


def normalizations(model: keras.Layer) -> list[keras.Layer]:
    """A frozen one keeps its statistics, in training too."""
    found, kind = keras_internals.all_layers(model), keras.layers.BatchNormalization
    return [each for each in found if isinstance(each, kind) and each.trainable and each.built]


class Refresher:
    """Runs the model as in training, and pools the moments of its batches."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = keras_internals.shallow_copy(model)
        found = normalizations(self._model)
        for layer in found:
            vars(layer)["momentum"] = 0.0  # A pass then leaves its batch's own moments.
        statistics = [v for layer in found for v in (layer.moving_mean, layer.moving_variance)]
        self._positions = positions_of(statistics, self._model.weights)
        self._slots = positions_of(self._model.weights, self._model.variables)
        self._pass = tf.function(self._next_values, reduce_retracing=True)

    def statistics(self, weights: list[np.ndarray], batches: Iterable[Nest]) -> Values:
        # Beside the weights there are the states of Dropout's generators.
        values = [tf.constant(variable.numpy()) for variable in self._model.variables]
        for slot, weight in zip(self._slots, weights, strict=True):
            values[slot] = tf.constant(weight)
        count, sums = 0, [np.zeros(())] * len(self._positions)
        for x in batches:
            with silenced():  # What it warns a sampler of is no matter here.
                values, size = self._pass(values, arrays.as_tensors(x)), arrays.count_examples(x=x)
            found = [np.asarray(values[self._slots[i]], np.float64) for i in self._positions]
            found[1::2] = [v + m * m for m, v in zip(found[::2], found[1::2], strict=True)]
            count, sums = count + size, [s + size * f for s, f in zip(sums, found, strict=True)]
        pooled = [each / count for each in sums]
        pooled[1::2] = [(s - m * m).clip(0) for m, s in zip(pooled[::2], pooled[1::2], strict=True)]
        return {
            i: each.astype(weights[i].dtype)
            for i, each in zip(self._positions, pooled, strict=True)
        }

    def _next_values(self, values: list[tf.Tensor], x: Nest) -> list[tf.Tensor]:
        return substitution.training_pass(self._model, values, x)[2]
