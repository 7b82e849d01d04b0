"""Gradients, and what can be seen of those that a user takes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import keras
import numpy as np
from jax import numpy as jnp

from tfp_bdl._backend.on_jax import tracers
from tfp_bdl._backend.on_jax.ops import OPS
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._base.types import Nest, Tensor

Mark: TypeAlias = Callable[[Tensor], Tensor]
PullBack: TypeAlias = Callable[[Sequence[Tensor | None]], list[Tensor | None]]


def gradient(function: Callable[[Nest], Nest], at: Nest, cotangents: Nest = None) -> Nest:
    return with_extra(lambda at: (function(at), None), at, cotangents)[0]


def with_extra(
    function: Callable[[Nest], tuple[Nest, Nest]], at: Nest, cotangents: Nest = None
) -> tuple[Nest, Nest]:
    value, pull_back, extra = jax.vjp(function, jax.tree.map(OPS.convert, at), has_aux=True)
    given = jax.tree.map(jnp.ones_like, value) if cotangents is None else cotangents
    return pull_back(jax.tree.map(_cotangent, value, given))[0], extra


def to_marks(run: Callable[[Mark], tuple[list[Tensor], Nest]]) -> tuple[Nest, PullBack]:
    """The gradient in a marked tensor is that in zeros which are added to it."""
    specs = []

    def measure(tensor: Tensor) -> Tensor:
        specs.append((tensor.shape, tensor.dtype))
        return tensor

    def nudged(zeros: list[Tensor]) -> Nest:
        remaining = iter(zeros)
        return run(lambda tensor: tensor + next(remaining))

    jax.eval_shape(lambda: run(measure))
    values, back, extra = jax.vjp(nudged, [jnp.zeros(*each) for each in specs], has_aux=True)
    return extra, lambda cotangents: back(list(map(_cotangent, values, cotangents)))[0]


def minimizer(
    loss: Callable[..., Tensor],
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
) -> Callable[..., None]:
    everything, trained = model.variables, positions_of(variables, model.variables)

    def replaced(values: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        by_position = dict(zip(trained, weights, strict=True))
        return [by_position.get(i, value) for i, value in enumerate(values)]

    def scored(weights: list[Tensor], values: list[Tensor], batch: Nest) -> Nest:
        pairs = zip(everything, replaced(values, weights), strict=True)
        with keras.StatelessScope(list(pairs)) as scope:
            return loss(*batch), list(map(scope.get_current_value, everything))

    @jax.jit
    def move(values: list[Tensor], slots: list[Tensor], batch: Nest) -> list[Tensor]:
        weights = [values[i] for i in trained]
        gradients, values = jax.grad(scored, has_aux=True)(weights, values, batch)
        weights, slots = optimizer.stateless_apply(slots, gradients, weights)
        return [*replaced(values, weights), *slots]

    def step(*batch: Nest) -> None:
        values, slots = ([v.value for v in each] for each in (everything, optimizer.variables))
        moved = move(values, slots, batch)
        for variable, value in zip([*everything, *optimizer.variables], moved, strict=True):
            variable.assign(value)

    return step


def written_out(function: Callable[..., tuple[Nest, Callable[..., Nest]]]) -> Callable[..., Nest]:
    return lambda *arguments: function(*arguments)[0]


def noting_use(value: Tensor, note: Callable[[], None]) -> Tensor:
    def backward(_: None, cotangent: Tensor) -> tuple[Tensor]:
        note()
        return (cotangent,)

    noted = jax.custom_vjp(lambda value: value)
    noted.defvjp(lambda value: (value, None), backward)
    return noted(value)


def count_watchers(tensors: list[Tensor]) -> int:
    traces = {id(trace) for tensor in tensors for trace in tracers.gradient_traces(tensor)}
    return min(len(traces), 2)


@contextlib.contextmanager
def noting_reads(*, is_on: bool = True) -> Iterator[Callable[[], Sequence[Any]]]:
    """Such a read is a constant of the trace here, where `Program.variables` has it."""
    yield list


def _cotangent(value: Tensor, given: Tensor | None) -> Tensor:
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return np.zeros(value.shape, jax.dtypes.float0)
    return jnp.zeros_like(value) if given is None else jnp.asarray(given, value.dtype)
