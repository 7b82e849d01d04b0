"""The old names for `apply`, until their callers have moved."""

from typing import Any, NamedTuple

from tfp_bdl._keras import apply, has_users_layer
from tfp_bdl._model.function import forward_pass, training_pass

__all__ = ["call_overlaid", "call_with", "training_pass"]


class _Call(NamedTuple):
    outputs: Any
    changed: list[str]


def call_with(model: Any, variables: Any, values: Any, x: Any, **options: bool) -> _Call:
    result = apply(model, variables, values, forward_pass(x, **options))
    return _Call(result.outputs, result.changed(model.non_trainable_variables))


def call_overlaid(layer: Any, means: Any, values: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    watched = means if has_users_layer(layer) else ()
    result = apply(layer, means, values, lambda copy: copy(*args, **kwargs), watched=watched)
    if overwritten := result.changed(means):
        raise ValueError(
            f"The layer {layer.name!r} assigns its own weights {overwritten}, as spectral "
            "normalisation does, so they cannot be sampled. Leave it deterministic."
        )
    for variable, value in result.updates:
        variable.assign(value)
    return result.outputs, result.added_losses
