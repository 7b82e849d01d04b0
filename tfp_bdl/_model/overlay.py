"""Calling a layer on other values of some weights, while its other state moves as usual."""

from collections.abc import Sequence
from typing import Any

import keras

from tfp_bdl._backend import autodiff, keras_internals
from tfp_bdl._backend.variables import path_of
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._model import substitution


class _Overlay(keras.StatelessScope):
    """It reads what it lacks from the scope around it, and notes which variables are assigned."""

    def __init__(self, pairs: Sequence[tuple[keras.Variable, Tensor]]) -> None:
        super().__init__(pairs, collect_losses=True)
        self.assigned: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.assigned[id(update[0])] = update
        super().add_update(update)


def call(
    layer: keras.Layer,
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Nest, list[Tensor]]:
    """The outputs and the added losses. It may run inside another `StatelessScope`."""
    layers = keras_internals.all_layers(layer)
    may_read_live = not all(type(each).__module__.startswith("keras.") for each in layers)
    scope = _Overlay(list(zip(variables, values, strict=True)))
    with scope, autodiff.noting_reads(is_on=may_read_live) as reads:
        outputs = keras_internals.shallow_copy(layer)(*args, **kwargs)
    # In an empty scope, a variable's value is TensorFlow's own variable.
    with keras.StatelessScope(initialize_variables=False), keras_internals.without_autocast():
        live = substitution.among(variables, reads())
    if live:
        raise substitution.live_weights_error([variables[i] for i in live])
    if overwritten := [path_of(each) for each in variables if id(each) in scope.assigned]:
        raise ValueError(
            f"The layer {layer.name!r} assigns its own weights {overwritten}, as spectral "
            "normalisation does, so they cannot be sampled. Leave it deterministic."
        )
    for variable, value in scope.assigned.values():
        variable.assign(value)
    return outputs, scope.losses
