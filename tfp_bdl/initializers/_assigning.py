"""Which of a model's weights an initialiser may set, and setting them safely."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import Workers, ops
from tfp_bdl._base import warn
from tfp_bdl._keras import keras_internals
from tfp_bdl.layers import MeanFieldLayer, gaussians_of, mean_field_layers, raw_scale_of


def trainable_layers(model: keras.Model) -> list[MeanFieldLayer]:
    """The mean-field layers that an initialiser may set. It warns of those that it cannot."""
    layers = [layer for layer in mean_field_layers(model) if layer.trainable]
    linear = [layer for layer in layers if isinstance(layer, MeanFieldLayer)]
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


def is_new(layer: MeanFieldLayer) -> bool:
    """Whether the layer has been neither trained nor initialised since it was built.

    Both move its scales. A layer converted from a trained one has new scales, but a bias that is no
    longer zero.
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
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and layer.built
        and not layer.moving_mean.numpy().any()
        and (layer.moving_variance.numpy() == 1).all()
    ]


def assign(layer: MeanFieldLayer, name: str, mean: Any, variance: Any) -> None:
    """Sets the posterior of the `"kernel"` or `"bias"`."""
    if not (np.isfinite(mean).all() and np.isfinite(variance).all() and np.min(variance) > 0):
        raise FloatingPointError(
            f"The start found for {layer.name!r} is not finite. Standardise the inputs and targets."
        )
    values = (mean, raw_scale_of(np.sqrt(variance)))
    for variable, value in zip(gaussians_of(layer)[name][:2], values, strict=True):
        shaped = (
            np.reshape(value, variable.shape) if np.ndim(value) else np.full(variable.shape, value)
        )
        variable.assign(shaped.astype(variable.dtype, copy=False))


@contextlib.contextmanager
def all_or_nothing(model: keras.Model) -> Iterator[None]:
    """Restores the weights after an error or interrupt. On success, all workers get the chief's."""
    before = [(variable, ops.convert(variable.value)) for variable in model.weights]
    try:
        yield
    except BaseException:
        for variable, value in before:
            variable.assign(value)
        raise
    Workers(model).copy_from_chief(model.weights)
