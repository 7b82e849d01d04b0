"""The starts that I-BLM's paper compares it with. A bias gets mean 0 and its kernel's variance."""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import checks
from tfp_bdl._base.types import Inputs, Tensor
from tfp_bdl.initializers import _assigning, _examples, _flow
from tfp_bdl.initializers._iblm import design_rows
from tfp_bdl.layers._mean_field.access import outputs_at_mean
from tfp_bdl.layers._mean_field.base import MeanFieldLayer


def uninformative(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 1.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """
    _start(model, lambda _: (0.0, 1.0))


def heuristic(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 1 / fan_in.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """
    _start(model, lambda layer: (0.0, 1 / design_rows.fan_in(layer)))


def xavier(model: keras.Model) -> None:
    """Starts every weight at mean 0 and variance 2 / (fan_in + fan_out), with Keras's fans.

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
    """

    def start(layer: MeanFieldLayer) -> tuple[float, float]:
        *taps, inputs, outputs = layer.kernel.shape
        return 0.0, 2 / (math.prod(taps) * (inputs + outputs))

    _start(model, start)


def orthogonal(model: keras.Model, *, seed: int | None = None) -> None:
    """Starts each kernel's means at a random orthogonal matrix, with variances 2 / fan_in.

    Saxe, McClelland & Ganguli 2014, [Exact Solutions to the Nonlinear Dynamics of Learning in Deep
    Linear Neural Networks](https://arxiv.org/abs/1312.6120).

    Args:
        model: A built model. Its trainable mean-field layers are set in place.
        seed: Sets the matrices.
    """
    rng = np.random.default_rng(checks.seed(seed))

    def start(layer: MeanFieldLayer) -> tuple[np.ndarray, float]:
        draw = keras.initializers.Orthogonal(seed=int(rng.integers(2**31 - 1)))
        return np.asarray(draw(layer.kernel.shape, layer.kernel.dtype)), 2 / design_rows.fan_in(
            layer
        )

    _start(model, start)


def lsuv(model: keras.Model, x: Inputs, *, batch_size: int = 512, seed: int | None = None) -> None:
    """As `orthogonal`, with each layer's means scaled to give outputs of variance 1 on a batch.

    This is layer-sequential unit variance. The outputs are taken at the means and before the
    activation, where they are linear in the kernel, so one round is exact.

    Mishkin & Matas 2016, [All You Need Is a Good Init](https://arxiv.org/abs/1511.06422).

    Args:
        model: Its trainable mean-field layers are set in place.
        x: Training inputs, or a dataset of batches.
        batch_size: How many examples to draw from `x`, to measure the variances on.
        seed: Sets the matrices and the examples.
    """
    seed, layers = checks.seed(seed), _assigning.trainable_layers(model)
    size, rng = checks.integer("batch_size", batch_size), np.random.default_rng(seed)
    examples = _examples.read(x, None, limit=size, num_data=size, rng=rng, model=model)
    flow = _flow.Flow(model, examples)
    with _assigning.all_or_nothing(model):
        orthogonal(model, seed=seed)
        for layer in flow.in_order(layers):
            moments = [
                _moments(outputs_at_mean(layer, ops.on_device(flow.inputs_of(layer, batch))))
                for batch in flow.batches(size)
            ]
            count, total, squares = np.sum(moments, axis=0)
            if (variance := squares / count - (total / count) ** 2) > 0:
                layer.kernel.assign(layer.kernel / math.sqrt(variance))


def _moments(outputs: Tensor) -> tuple[float, float, float]:
    values = np.asarray(outputs, np.float64)
    return values.size, values.sum(), np.square(values).sum()


def _start(model: keras.Model, start: Callable[[MeanFieldLayer], tuple[Any, float]]) -> None:
    layers = _assigning.trainable_layers(model)
    if unbuilt := [layer.name for layer in layers if not layer.built]:
        raise ValueError(f"`model` must be built. Received: the unbuilt layers {unbuilt}")
    with _assigning.all_or_nothing(model):
        for layer in layers:
            mean, variance = start(layer)
            _assigning.assign(layer, "kernel", mean, variance)
            if layer.use_bias:
                _assigning.assign(layer, "bias", 0.0, variance)
