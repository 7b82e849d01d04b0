"""Measuring BatchNorm's statistics for a draw's own weights.

The moving averages that training leaves are of the last hundred or so steps. A sampler's weights
keep moving, so those averages can belong to another function than the draw's.
"""

import collections
import itertools
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, positions_of
from tfp_bdl._base import Nest, Tensor, silenced
from tfp_bdl._data import Rows, as_batch, streams
from tfp_bdl._keras import fitting, keras_internals
from tfp_bdl._model.function import batch_norm_layers, training_pass
from tfp_bdl._model.preprocessing import preprocessor_of, preprocessor_seeds
from tfp_bdl._model.random_layers import derive_seed

# A pass without gradients needs less memory than a step, so its batch can be larger by this factor.
BATCH_NORM_BATCH_FACTOR = 4
# Examples to measure on, for each that was trained on since the last draw. A forward pass costs a
# third of a step, so measuring takes a tenth of the time of training.
_SHARE, _FEWEST_EXAMPLES = 0.3, 512

# By the positions of a layer's two statistics, their values in each of its calls.
_Moments: TypeAlias = dict[tuple[int, ...], list[list[Tensor]]]


def batch_norm_inputs(
    batches: Sequence[Rows], *, trained_on: float, seed: int, step: int
) -> Iterator[Rows]:
    """The batches to measure one draw on. Draws get different ones, so that their errors cancel."""
    wanted = max(_SHARE * trained_on, _FEWEST_EXAMPLES)
    first = derive_seed(seed, step) % len(batches)
    for batch in itertools.chain(batches[first:], batches[:first]):
        yield batch
        if (wanted := wanted - streams.excerpt_length(batch)) <= 0:
            return


class BatchNormRefresher:
    """Runs the model as in training, and pools the moments of its batches. Threads may share it."""

    def __init__(self, model: keras.Layer) -> None:
        self._model = keras_internals.shallow_copy(model)
        for layer in (each for each in batch_norm_layers(self._model) if each.built):
            # A call then leaves its batch's own moments, and waits for no other replica.
            vars(layer).update(momentum=0.0, synchronized=False)
            vars(layer)["call"] = types.MethodType(self._recording(layer), layer)
        self._slots = positions_of(self._model.weights, self._model.variables)
        self._moments: _Moments = {}
        self._pass, self._lock = self._one_pass, threading.Lock()
        if not fitting.must_run_eagerly(model):
            self._pass = compiling.jit(self._one_pass, autograph=True, loose=True)

    def statistics(self, weights: Sequence[Any], batches: Iterable[Rows]) -> dict[int, np.ndarray]:
        """`weights` are all of `model.weights`, and the result is by position among them."""
        given = dict(zip(self._slots, weights, strict=True))
        # The other variables are the states of Dropout's generators.
        values = [
            ops.namespace().cast(given[i] if i in given else np.full(v.shape, i), v.dtype)
            for i, v in enumerate(self._model.variables)
        ]
        sums: dict[tuple[int, ...], Any] = collections.defaultdict(int)
        seeds = preprocessor_seeds(0)
        preprocess = preprocessor_of(self._model, dict(enumerate(weights)), seeds)
        for batch in map(preprocess, batches):
            with self._lock:  # Tracing writes to `_moments`.
                values, by_layer = self._pass(values, as_batch(batch.x))
            for positions, calls in by_layer.items():
                for mean, variance in np.array(calls, np.float64):
                    moments = np.stack([np.ones_like(mean), mean, variance + mean**2])
                    sums[positions] += streams.excerpt_length(batch) * moments
        found = {}
        for (of_mean, of_variance), (count, first, second) in sums.items():
            found[of_mean] = first / count
            found[of_variance] = (second / count - found[of_mean] ** 2).clip(0)
        return {i: value.astype(self._model.weights[i].dtype) for i, value in found.items()}

    @compiling.skip_autograph
    def _one_pass(self, values: list[Tensor], x: Nest) -> tuple[list[Tensor], _Moments]:
        self._moments = {}
        with silenced():  # The warning about an added loss concerns only sampling.
            return training_pass(self._model, values, x)[2], self._moments

    def _recording(self, layer: keras.Layer) -> Callable[..., Tensor]:
        """A `call` for the layer that records its batch's moments.

        A shared layer has moments for each of its calls. One that runs in inference has none.
        """
        statistics = layer.moving_mean, layer.moving_variance
        positions = tuple(positions_of(statistics, self._model.weights))

        @compiling.without_autograph
        def call(copy: keras.Layer, *args: Any, **kwargs: Any) -> Tensor:
            before = statistics[0].value
            outputs = type(layer).call(copy, *args, **kwargs)
            if statistics[0].value is not before:
                self._moments.setdefault(positions, []).append([each.value for each in statistics])
            return outputs

        return call
