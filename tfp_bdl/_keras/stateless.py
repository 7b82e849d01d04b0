"""`apply`: the one way to call a model or a layer on other values of its variables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import autodiff, compiling, path_of
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._keras import keras_internals


class Applied(NamedTuple):
    """The result of `apply`.

    Attributes:
        outputs: What the call returned.
        state: The values of the given variables after the call.
        updates: Each variable that the call assigned, given or not, and its new value.
        added_losses: The losses of `add_loss` and of activity regularizers.
    """

    outputs: Nest
    state: list[Tensor]
    updates: list[tuple[keras.Variable, Tensor]]
    added_losses: list[Tensor]

    def changed(self, variables: Sequence[keras.Variable]) -> list[str]:
        """The paths of those among `variables` that the call assigned."""
        assigned = {id(variable) for variable, _ in self.updates}
        return [path_of(variable) for variable in variables if id(variable) in assigned]


@compiling.skip_autograph
def apply(
    layer: keras.Layer,
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor],
    call: Callable[[keras.Layer], Nest],
    *,
    watched: Sequence[keras.Variable] | None = None,
) -> Applied:
    """Runs `call` on a shallow copy of `layer`, with `values` in place of `variables`.

    The layer and its variables stay as they are, so threads may share them, and `call` may edit
    the copy. The copy traces a layer's own `tf.function` anew, so that the trace reads `values`.
    Calls nest: a variable that is not given has the value that it has around the call.

    Args:
        layer: A built model or layer.
        variables: Some or all of its variables.
        values: One for each of `variables`.
        call: A function of the copy, such as `lambda copy: copy(x)`.
        watched: The call is refused if a trace made earlier reads one of these variables, and so
            ignores its value. By default they are the trainable ones among `variables`.
    """
    if watched is None:
        watched = [variable for variable in variables if variable.trainable]
    copy, scope = keras_internals.shallow_copy(layer), Substitution(variables, values)
    with scope, autodiff.recording_reads(is_on=bool(watched)) as reads:
        refresh_normalization(copy)
        outputs = call(copy)
    if captured := positions_read(watched, reads()):
        raise captured_weights_error([watched[position] for position in captured])
    state = [scope.get_current_value(variable) for variable in variables]
    return Applied(outputs, state, list(scope.updates.values()), scope.losses)


class Substitution(keras.StatelessScope):
    """The scope of `apply`. Unlike Keras's, it reads what it lacks from the scope around it."""

    def __init__(
        self, variables: Sequence[keras.Variable] = (), values: Sequence[Tensor] = ()
    ) -> None:
        with keras_internals.without_autocast():  # Autocast would round the values to 16 bits.
            super().__init__(list(zip(variables, values, strict=True)), collect_losses=True)
        self.updates: dict[int, tuple[keras.Variable, Tensor]] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None and self.original_scope is not None:
            return self.original_scope.get_current_value(variable)
        return value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.updates[id(update[0])] = update
        super().add_update(update)


def refresh_normalization(model: keras.Layer) -> None:
    """`Normalization` computes with cached copies of its weights, which must follow new values."""
    with keras_internals.without_autocast():
        for layer in keras_internals.all_layers(model):
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                layer.finalize_state()


def positions_read(variables: Sequence[keras.Variable], reads: Sequence[Any]) -> list[int]:
    """The positions of the variables that are among `reads`, which are the backend's own."""
    read = set(map(id, reads))
    return [position for position, variable in enumerate(variables) if id(variable._value) in read]


def captured_weights_error(variables: Sequence[keras.Variable]) -> ValueError:
    return ValueError(
        f"The model reads {[path_of(v) for v in variables]} as they are now, and ignores the "
        "values that it is given for them, so every draw would be the same there. The cause is a "
        "`tf.function` or `jax.jit` outside its layers, which has captured them. Pass the weights "
        "to that function as arguments, or on TensorFlow make it a method of a layer."
    )


def is_users_layer(layer: keras.Layer) -> bool:
    """Whether its class comes from neither Keras nor this package."""
    return type(layer).__module__.partition(".")[0] not in ("keras", "tfp_bdl")


def has_users_layer(model: keras.Layer) -> bool:
    """Without one, a call inside a layer need not pay for watching its variables."""
    return any(map(is_users_layer, keras_internals.all_layers(model)))
