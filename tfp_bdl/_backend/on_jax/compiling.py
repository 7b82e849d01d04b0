"""Tracing and compiling functions. JAX has no AutoGraph, and compiles all that it traces."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import keras
import numpy as np
from jax.extend import core

from tfp_bdl._backend import keras_internals
from tfp_bdl._backend.on_jax.ops import available
from tfp_bdl._base.types import DType, Nest, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SOME_LENGTH = 7

BAD_DATA: tuple[type[Exception], ...] = ()
UNSUPPORTED: tuple[type[Exception], ...] = ()
# Keras raises a `RuntimeError` in place of those that it cannot make again with its own message.
UNTRACEABLE: tuple[type[Exception], ...] = (jax.errors.JAXTypeError, RuntimeError)
WORDS = "uint32"


def as_written(function: _Function) -> _Function:
    return function


def with_autograph(function: _Function) -> _Function:
    return function


def jit(
    function: Callable[..., Any], *, xla: bool = False, autograph: bool = False, loose: bool = False
) -> Callable[..., Any]:
    return jax.jit(function)


def disposable(function: Callable[..., Any], *like: Nest, xla: bool) -> Callable[..., Any]:
    return jax.jit(function)


def for_specs(function: Callable[..., Any], *specs: Nest) -> Callable[..., Any]:
    return jax.jit(function)


def for_any_batch(function: Any, batch: Nest, *others: Nest) -> Nest:
    return function(batch, *others)


def for_any_length(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    return function


def in_double(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    return lambda batch: function(jax.tree.map(np.asarray, batch))


def fused(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda *columns: [function(*row) for row in zip(*columns, strict=True)]


def softplus(raw: Tensor) -> Tensor:
    return jax.nn.softplus(raw)


def spec(shape: Sequence[int | None], dtype: DType) -> jax.ShapeDtypeStruct:
    lengths = [_SOME_LENGTH if length is None else length for length in shape]
    return jax.ShapeDtypeStruct(lengths, available(dtype))


def batch_specs(batch: Nest) -> Nest:
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), batch)


def key_of(specs: Nest) -> Hashable:
    leaves, structure = jax.tree.flatten(specs)
    return structure, *leaves


def widened(first: Nest, second: Nest) -> Nest:
    return None


def rehearse(action: Callable[[], None]) -> None:
    jax.eval_shape(action)


def outside_trace() -> contextlib.AbstractContextManager[None]:
    """What is made outside a trace here is NumPy's, or a trace of its own."""
    return contextlib.nullcontext()


def outside_control_flow() -> contextlib.AbstractContextManager[Hashable]:
    """JAX cannot leave a loop, and raises if a value from one is used after it."""
    return contextlib.nullcontext()


def current_trace() -> Any:
    return core.get_opaque_trace_state()


def untraced(value: Any, rebind: Callable[[Any], Any]) -> Any:
    return None


def must_run_eagerly(model: keras.Layer) -> bool:
    """As Keras does for a layer that JAX cannot trace, such as one that reads strings."""
    layers = keras_internals.all_layers(model)
    return bool(getattr(model, "run_eagerly", False)) or not all(e.supports_jit for e in layers)


def is_in_xla() -> bool:
    return True


def has_xla() -> bool:
    return True


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"
