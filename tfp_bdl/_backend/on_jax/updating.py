"""Applying an optimizer's update to one variable. The whole step is compiled already."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import keras
from jax import numpy as jnp

from tfp_bdl._base.types import Tensor

Move: TypeAlias = Callable[[], tuple[Tensor, Sequence[Tensor]]]


class FusedUpdates:
    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update

    def __call__(self, tag: Hashable, variable: Any, slots: Sequence[Any], *tensors: Any) -> None:
        self._update(tag, variable, slots, *tensors)


def write(variable: Any, slots: Sequence[Any], move: Move) -> None:
    _assign([variable, *slots], _next_values(variable, move))


def write_one_of(variable: Any, slots: Sequence[Any], cases: Sequence[tuple[Any, Move]]) -> None:
    chosen = jnp.argmax(jnp.stack([condition for condition, _ in cases]))
    branches = [functools.partial(_next_values, variable, move) for _, move in cases]
    is_traced = isinstance(chosen, jax.core.Tracer)
    _assign(
        [variable, *slots], jax.lax.switch(chosen, branches) if is_traced else branches[chosen]()
    )


def after(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def scaled(gradient: Any, factor: Tensor) -> Any:
    return gradient * factor.astype(gradient.dtype)


def to_carry(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """A step keeps only what it assigns to `optimizer.variables`."""
    return list(variables)


def scope_of(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def _next_values(variable: keras.Variable, move: Move) -> list[Tensor]:
    displacement, state = move()
    return [variable.value + displacement.astype(variable.value.dtype), *state]


def _assign(variables: Sequence[keras.Variable], values: Sequence[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
