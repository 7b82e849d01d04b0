"""Calling a model on other values of its weights, and seeing what else the call does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from tfp_bdl._backend import keras_internals
from tfp_bdl._base.types import Nest


class Call(NamedTuple):
    """A forward pass. If it has neither side effect, the model is a fixed function.

    Attributes:
        changed: The paths of the variables that it assigned, such as BatchNorm's statistics or a
            random layer's counter. The model's own stay as they were.
        adds_loss: Whether a layer called `add_loss`, or has an activity regularizer.
    """

    outputs: Nest
    changed: list[str]
    adds_loss: bool


def call_with(
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    values: Sequence[tf.Tensor],
    x: Nest,
    *,
    training: bool,
) -> Call:
    state = model.non_trainable_variables
    scope = keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)
    before = [scope.get_current_value(variable) for variable in state]
    with scope, _fresh_normalization(model, scope):
        outputs = model(x, training=training)
    pairs = zip(state, before, strict=True)
    changed = [v.path for v, value in pairs if scope.get_current_value(v) is not value]
    return Call(outputs, changed, bool(scope.losses))


def training_pass(
    model: keras.Layer, values: Sequence[tf.Tensor], x: Nest
) -> tuple[Nest, list[tf.Tensor], list[tf.Tensor]]:
    """The outputs, `model.losses`, and the next `values`, which are those of `model.variables`."""
    pairs = list(zip(model.variables, values, strict=True))
    with (
        keras.StatelessScope(pairs, collect_losses=True) as scope,
        _fresh_normalization(model, scope),
    ):
        outputs, losses = model(x, training=True), model.losses
    return outputs, losses, [scope.get_current_value(variable) for variable in model.variables]


@contextlib.contextmanager
def _fresh_normalization(model: keras.Layer, scope: keras.StatelessScope) -> Iterator[None]:
    """`Normalization` computes with a cached copy of its weights, which must follow the scope."""
    cached = [
        (layer, layer.mean, layer.variance)
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, keras.layers.Normalization)
        and any(scope.get_current_value(variable) is not None for variable in layer.weights)
    ]
    try:
        for layer, _, _ in cached:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in cached:
            layer.mean, layer.variance = mean, variance
