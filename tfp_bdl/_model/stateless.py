"""Calling a model on other values of its weights, and seeing what else the call does.

Each call runs on a shallow copy, so it leaves nothing behind in the model, whatever other threads
do; and a layer's own `tf.function` is traced anew, with the values in place of the variables.
The copy is called as `model.predict` calls it, after any preprocessor, and its outputs have the
masks that Keras dropped on the way.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import autodiff, path_of
from tfp_bdl._base import Nest, Tensor, warn
from tfp_bdl._keras import keras_internals, masks
from tfp_bdl._model import adapted, preprocessing

# MERGED cudnn:
# Keeping recurrent layers off cuDNN, whose LSTM and GRU have a first derivative and no more.


def cudnn_layers(model: keras.Layer) -> list[keras.Layer]:
    """Those that would take cuDNN on a GPU, if their settings suit it."""
    kinds = keras.layers.LSTM, keras.layers.GRU
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, kinds) and layer.use_cudnn]


def turn_off(copy: keras.Layer) -> None:
    """In a shallow copy of a model, which then runs the loop that it runs on a CPU."""
    for layer in cudnn_layers(copy):
        vars(layer)["use_cudnn"] = False


# MERGED substitution


ADDED_LOSS = (
    "The model has an activity regularizer, or calls `add_loss`. A sampler counts that term once "
    "for each example, as a part of the likelihood, so the draws are not of the posterior that the "
    "likelihood and the prior define. Remove it, unless that is what you mean."
)


class Call(NamedTuple):
    """A forward pass. If it has neither side effect, the model is a fixed function.

    Attributes:
        changed: The paths of the variables that it assigned, such as BatchNorm's statistics or a
            random layer's counter. The model's own stay as they were.
        adds_loss: Whether a layer called `add_loss`, or has an activity regularizer.
        assigned: All the variables that it assigned, also those that are not the model's.
    """

    outputs: Nest
    changed: list[str]
    adds_loss: bool
    assigned: list[keras.Variable]


class _NotingScope(keras.StatelessScope):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.assigned: dict[int, keras.Variable] = {}

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.assigned[id(update[0])] = update[0]
        super().add_update(update)


def call_with(
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor],
    x: Nest,
    *,
    training: bool,
    may_read_live: bool = False,
    use_cudnn: bool = True,
) -> Call:
    """With `may_read_live`, it is the caller who checks that the values were used."""
    watched = () if may_read_live else variables
    with _substituted(model, variables, values, watched) as (copy, scope):
        if not use_cudnn:
            turn_off(copy)
        outputs = copy(preprocessing.inputs_for(copy, x, training=training), training=training)
    changed = [each.path for each in model.non_trainable_variables if id(each) in scope.assigned]
    return Call(outputs, changed, bool(scope.losses), list(scope.assigned.values()))


def training_pass(
    model: keras.Layer, values: Sequence[Tensor], x: Nest
) -> tuple[Nest, list[Tensor], list[Tensor]]:
    """The outputs, `model.losses`, and the next `values`, which are those of `model.variables`."""
    with _substituted(model, model.variables, values, model.variables) as (copy, scope):
        x = preprocessing.inputs_for(copy, x, training=True)
        outputs, losses = copy(x, training=True), copy.losses
    if scope.losses:
        warn(ADDED_LOSS)
    return outputs, losses, [scope.get_current_value(variable) for variable in model.variables]


def variables_among(variables: Sequence[keras.Variable], read: Sequence[Any]) -> list[int]:
    """The positions of the variables whose own values were read."""
    identities = set(map(id, read))
    return [i for i, variable in enumerate(variables) if read and id(variable.value) in identities]


def live_weights_error(variables: Sequence[keras.Variable]) -> ValueError:
    return ValueError(
        f"The model reads {[path_of(v) for v in variables]} as they are now, whatever values it is "
        "to run on, so every draw would be the same there. A `tf.function` or `jax.jit` outside "
        "its layers does that, once it is traced: pass it the weights as arguments, or on "
        "TensorFlow make it a layer's method."
    )


@contextlib.contextmanager
def _substituted(
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor],
    watched: Sequence[keras.Variable],
) -> Iterator[tuple[keras.Layer, _NotingScope]]:
    watched = [variable for variable in watched if variable.trainable]  # A frozen one is as it is.
    preprocessing.build(preprocessing.preprocessor_layers(model))
    copy = keras_internals.shallow_copy(model)
    masks.follow(copy)
    scope = _NotingScope(list(zip(variables, values, strict=True)), collect_losses=True)
    with scope, autodiff.noting_reads(is_on=bool(watched)) as reads:
        adapted.refresh_normalization(copy)
        yield copy, scope
    if live := variables_among(watched, reads()):
        raise live_weights_error([watched[i] for i in live])


# MERGED overlay:
# Calling a layer on other values of some weights, while its other state moves as usual.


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


def call_overlaid(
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
        live = variables_among(variables, reads())
    if live:
        raise live_weights_error([variables[i] for i in live])
    if overwritten := [path_of(each) for each in variables if id(each) in scope.assigned]:
        raise ValueError(
            f"The layer {layer.name!r} assigns its own weights {overwritten}, as spectral "
            "normalisation does, so they cannot be sampled. Leave it deterministic."
        )
    for variable, value in scope.assigned.values():
        variable.assign(value)
    return outputs, scope.losses
