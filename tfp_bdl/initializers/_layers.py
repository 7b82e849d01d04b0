"""Mean-field layers as the initialisers see them: which may be set, their inputs, and setting them.

A layer is a regression with a column for each unit. A row holds an example's features, or one patch
of an example. The features are in the order of the flattened kernel, and the bias comes last.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfp_bdl import priors
from tfp_bdl._backend import Workers, ops
from tfp_bdl._base import warn
from tfp_bdl._keras import fitting
from tfp_bdl._model import batch_norm_layers
from tfp_bdl.layers import MeanFieldLinear, gaussians_of, mean_field_layers, raw_scale_of


def trainable_layers(model: keras.Model) -> list[MeanFieldLinear]:
    """The mean-field layers that an initialiser may set. It warns about the wrapped ones."""
    layers = [layer for layer in mean_field_layers(model) if layer.trainable]
    linear = [layer for layer in layers if isinstance(layer, MeanFieldLinear)]
    wrapped = [layer.name for layer in layers if layer not in linear]
    linear = [layer for layer in linear if not layer.built or layer.kernel.trainable]
    priors.require_unconstrained(v for layer in linear for v in layer.trainable_weights)
    if wrapped:
        warn(
            f"The `MeanField` layers {wrapped} stay at their start: I-BLM and the other "
            "initialisers set only dense and convolutional mean-field layers."
        )
    elif not linear:
        raise ValueError("`model` must have a trainable mean-field layer. Received: all are frozen")
    return linear


def is_new(layer: MeanFieldLinear) -> bool:
    """Whether the layer has been neither trained nor initialised since it was built.

    Training and initialising both move the scales. A layer converted from a trained one has new
    scales, but its bias is no longer zero.
    """
    if not layer.built:
        return True
    starts_at_zero = layer.use_bias and isinstance(layer.bias_initializer, keras.initializers.Zeros)
    if starts_at_zero and layer.bias.numpy().any():
        return False
    start = raw_scale_of(layer.initial_scale)
    raw = layer.kernel_raw_scale.numpy()
    return bool(raw.min() == raw.max() and np.isclose(raw.max(), start, rtol=1e-6))


def untouched_norms(model: keras.Model) -> list[keras.Layer]:
    """The trainable BatchNorm layers that have seen no data yet."""
    return [
        layer
        for layer in batch_norm_layers(model)
        if layer.built
        and not layer.moving_mean.numpy().any()
        and (layer.moving_variance.numpy() == 1).all()
    ]


def fan_in(layer: MeanFieldLinear) -> int:
    return math.prod(layer.kernel.shape[:-1])


def is_convolution(layer: MeanFieldLinear) -> bool:
    return layer.kernel.ndim > 2


class Patches:
    """What each output of a layer reads, for a batch. Only the chosen patches are ever copied.

    Attributes:
        grid: The shape of an example's output positions. A dense layer's inputs may have none.
    """

    def __init__(self, layer: MeanFieldLinear, inputs: np.ndarray) -> None:
        self._view = _windows(layer, inputs) if is_convolution(layer) else inputs
        self.grid = self._view.shape[1 : self._view.ndim - layer.kernel.ndim + 1]

    def at(self, examples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """`[rows, taps, channels]`, for positions counted row-major over the grid."""
        index = np.unravel_index(positions, self.grid) if self.grid else ()
        return self._view[(examples, *index)].reshape(len(examples), -1, self._view.shape[-1])

    def pooled(self, examples: np.ndarray) -> np.ndarray:
        """As `at`, for each example's mean patch."""
        means = self._view.mean(axis=tuple(range(1, len(self.grid) + 1)))
        return means.reshape(len(means), -1, means.shape[-1])[examples]


def by_group(layer: MeanFieldLinear, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each group of a convolution, its units and its features, with a 1 for the bias."""
    units = np.split(np.arange(layer.kernel.shape[-1]), layer.groups)
    for own, channels in zip(units, np.split(rows, layer.groups, axis=-1), strict=True):
        ones = np.ones((len(rows), int(layer.use_bias)), rows.dtype)
        yield own, np.concatenate([channels.reshape(len(rows), -1), ones], axis=1)


def assign(layer: MeanFieldLinear, name: str, mean: Any, variance: Any) -> None:
    """Sets the posterior of the `"kernel"` or `"bias"`, from numbers or arrays of its size."""
    if not (np.isfinite(mean).all() and np.isfinite(variance).all() and np.min(variance) > 0):
        raise FloatingPointError(
            f"The start found for {layer.name!r} is not finite. Standardise the inputs and targets."
        )
    values = (mean, raw_scale_of(np.sqrt(variance)))
    for variable, value in zip(gaussians_of(layer)[name][:2], values, strict=True):
        shape = variable.shape
        shaped = np.reshape(value, shape) if np.ndim(value) else np.full(shape, value)
        variable.assign(shaped.astype(variable.dtype, copy=False))


@contextlib.contextmanager
def all_or_nothing(model: keras.Model) -> Iterator[None]:
    """Restores the weights after an error or interrupt. Otherwise workers copy the chief's."""
    with fitting.assigning_alone(model.weights):
        before = [(variable, ops.convert(variable.value)) for variable in model.weights]
        try:
            yield
        except BaseException:
            for variable, value in before:
                variable.assign(value)
            raise
    Workers(model).copy_from_chief(model.weights)


def _windows(layer: Any, inputs: np.ndarray) -> np.ndarray:
    """A view `[examples, *positions, *kernel_size, channels]` of a convolution's inputs."""
    rank = len(layer.kernel_size)
    spans = (np.array(layer.kernel_size) - 1) * layer.dilation_rate + 1
    axes = zip(inputs.shape[1:-1], spans, layer.strides, strict=True)
    padded = np.pad(inputs, [(0, 0), *(_margins(layer.padding, *axis) for axis in axes), (0, 0)])
    windows = sliding_window_view(padded, tuple(spans), tuple(range(1, rank + 1)))
    steps = (1, *layer.strides, *layer.dilation_rate, 1)
    return np.moveaxis(windows, rank + 1, -1)[tuple(slice(None, None, step) for step in steps)]


def _margins(padding: str, length: int, span: int, stride: int) -> tuple[int, int]:
    if padding != "same":
        return (span - 1 if padding == "causal" else 0, 0)
    total = max((length - 1) // stride * stride + span - length, 0)
    return total // 2, total - total // 2
