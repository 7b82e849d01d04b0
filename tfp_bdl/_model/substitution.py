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

from tfp_bdl._backend import autodiff, keras_internals, masks
from tfp_bdl._backend.variables import path_of
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._base.warning import warn
from tfp_bdl._model import adapted, cudnn, preprocessing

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
            cudnn.turn_off(copy)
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


def among(variables: Sequence[keras.Variable], read: Sequence[Any]) -> list[int]:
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
    preprocessing.build(preprocessing.layers_of(model))
    copy = keras_internals.shallow_copy(model)
    masks.follow(copy)
    scope = _NotingScope(list(zip(variables, values, strict=True)), collect_losses=True)
    with scope, autodiff.noting_reads(is_on=bool(watched)) as reads:
        adapted.refresh_normalization(copy)
        yield copy, scope
    if live := among(watched, reads()):
        raise live_weights_error([watched[i] for i in live])
