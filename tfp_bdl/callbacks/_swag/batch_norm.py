"""Measuring BatchNorm's statistics anew, at other weights."""

import collections
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, keras_internals, ops
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._base.warning import silenced
from tfp_bdl._data import arrays
from tfp_bdl._model import substitution
from tfp_bdl.posterior._sources.source import Values

# By the positions of a layer's two statistics, their values in each of its calls.
_Noted: TypeAlias = dict[tuple[int, ...], list[list[Tensor]]]


def normalizations(model: keras.Layer) -> list[keras.Layer]:
    """A frozen one keeps its statistics, in training too."""
    found, kind = keras_internals.all_layers(model), keras.layers.BatchNormalization
    return [each for each in found if isinstance(each, kind) and each.trainable and each.built]


class Refresher:
    """Runs the model as in training, and pools the moments of its batches."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = keras_internals.shallow_copy(model)
        for layer in normalizations(self._model):
            vars(layer)["momentum"] = 0.0  # A call then leaves its batch's own moments.
            vars(layer)["call"] = types.MethodType(self._noting(layer), layer)
        self._slots = positions_of(self._model.weights, self._model.variables)
        self._noted: _Noted = {}
        self._pass = compiling.jit(self._one_pass, autograph=True, loose=True)

    def statistics(self, weights: list[np.ndarray], batches: Iterable[Nest]) -> Values:
        # Beside the weights there are the states of Dropout's generators.
        values = [ops.on_device(variable.numpy()) for variable in self._model.variables]
        for slot, weight in zip(self._slots, weights, strict=True):
            values[slot] = ops.on_device(weight)
        sums: dict[tuple[int, ...], Any] = collections.defaultdict(int)
        for x in batches:
            with silenced():  # What it warns a sampler of is no matter here.
                values, noted = self._pass(values, arrays.as_tensors(x))
            for positions, calls in noted.items():
                for mean, variance in np.array(calls, np.float64):
                    moments = np.stack([np.ones_like(mean), mean, variance + mean**2])
                    sums[positions] += arrays.count_examples(x=x) * moments
        found = {}
        for (of_mean, of_variance), (count, first, second) in sums.items():
            found[of_mean] = first / count
            found[of_variance] = (second / count - found[of_mean] ** 2).clip(0)
        return {i: value.astype(weights[i].dtype) for i, value in found.items()}

    def _one_pass(self, values: list[Tensor], x: Nest) -> tuple[list[Tensor], _Noted]:
        self._noted = {}
        return substitution.training_pass(self._model, values, x)[2], self._noted

    def _noting(self, layer: keras.Layer) -> Callable[..., Tensor]:
        """A shared layer has moments for each of its calls. One that runs in inference has none."""
        statistics = layer.moving_mean, layer.moving_variance
        positions = tuple(positions_of(statistics, self._model.weights))

        @compiling.as_written
        def call(copy: keras.Layer, *args: Any, **kwargs: Any) -> Tensor:
            before = statistics[0].value
            outputs = type(layer).call(copy, *args, **kwargs)
            if statistics[0].value is not before:
                self._noted.setdefault(positions, []).append([each.value for each in statistics])
            return outputs

        return call
