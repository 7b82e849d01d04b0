"""The old names for `apply`, until their callers have moved."""

from typing import Any, NamedTuple

from tfp_bdl._keras import apply
from tfp_bdl._model.function import forward_pass

__all__ = ["call_with"]


class _Call(NamedTuple):
    outputs: Any
    changed: list[str]


def call_with(model: Any, variables: Any, values: Any, x: Any, **options: bool) -> _Call:
    result = apply(model, variables, values, forward_pass(x, **options))
    return _Call(result.outputs, result.changed(model.non_trainable_variables))
