"""Tracing, compiling and vectorising functions. JAX compiles all that it traces."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.extend import core

from tfp_bdl._backend.on_jax import convolutions
from tfp_bdl._backend.on_jax.ops import available
from tfp_bdl._base import DType, Nest, Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SOME_LENGTH = 7

BAD_DATA_ERRORS: tuple[type[Exception], ...] = ()
XLA_ERRORS: tuple[type[Exception], ...] = ()
# Keras raises a `RuntimeError` in place of those that it cannot make again with its own message.
TRACING_ERRORS: tuple[type[Exception], ...] = (jax.errors.JAXTypeError, RuntimeError)
KEY_DTYPE = "uint32"
# Keras would not pass one to a compiled function, which would take it for a constant.
HAS_UNTRACKED_VARIABLES = False


def without_autograph(function: _Function) -> _Function:
    return function


def skip_autograph(function: _Function) -> _Function:
    return function


def with_autograph(function: _Function) -> _Function:
    return function


def jit(
    function: Callable[..., Any], *, xla: bool = False, autograph: bool = False, loose: bool = False
) -> Callable[..., Any]:
    return jax.jit(function)


def jit_disposable(function: Callable[..., Any], *like: Nest, xla: bool) -> Callable[..., Any]:
    return jax.jit(function)


def trace_for_specs(function: Callable[..., Any], *specs: Nest) -> Callable[..., Any]:
    return jax.jit(function)


def call_for_any_batch(function: Any, batch: Nest, *others: Nest) -> Nest:
    return function(batch, *others)


def in_float64(function: Callable[[Nest], Nest]) -> Callable[[Nest], Nest]:
    return lambda batch: function(jax.tree.map(np.asarray, batch))


def map_fused(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    return lambda *columns: [function(*row) for row in zip(*columns, strict=True)]


def for_loops(function: Callable[..., Nest]) -> Callable[..., Nest]:
    return convolutions.with_channels_last_gradient(function)


def softplus(raw: Tensor) -> Tensor:
    return jax.nn.softplus(raw)


def spec(shape: Sequence[int | None], dtype: DType) -> jax.ShapeDtypeStruct:
    lengths = [_SOME_LENGTH if length is None else length for length in shape]
    return jax.ShapeDtypeStruct(lengths, available(dtype))


def batch_specs(batch: Nest) -> Nest:
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), batch)


def key_of_specs(specs: Nest) -> Hashable:
    leaves, structure = jax.tree.flatten(specs)
    return structure, *leaves


def covering_specs(first: Nest, second: Nest) -> Nest:
    return None


def dry_run(action: Callable[[], None]) -> None:
    jax.eval_shape(action)


def outside_trace() -> contextlib.AbstractContextManager[None]:
    """Not needed: what callers make outside a trace is a NumPy array or a trace of its own."""
    return contextlib.nullcontext()


def outside_control_flow(most: int) -> contextlib.AbstractContextManager[Hashable]:
    """JAX cannot leave a loop, and raises if a value from one is used after it."""
    return contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class _Trace:
    """JAX's own state of a trace can be compared, but not hashed."""

    state: Any = dataclasses.field(hash=False)


def current_trace() -> Any:
    return _Trace(core.get_opaque_trace_state())


def is_tracing() -> bool:
    """Whether any of JAX's transformations is running."""
    with jax.core.eval_context():
        untransformed = current_trace()
    return current_trace() != untransformed


def is_in_control_flow_of(inner: Any, outer: Any) -> bool:
    """JAX itself refuses a value that has left a loop or a branch."""
    return False


def untraced_copy(function: Any, rebind: Callable[[Any], Any]) -> Any:
    return None


def untracked_variable(value: Tensor) -> Any:
    raise NotImplementedError("JAX has no variables that Keras does not track.")


def is_in_xla() -> bool:
    return True


def has_xla() -> bool:
    return True


def has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def assign_one_of(
    variables: Sequence[Any], cases: Sequence[tuple[Any, Callable[[], Sequence[Tensor]]]]
) -> None:
    chosen = jnp.argmax(jnp.stack([condition for condition, _ in cases]))
    branches = [compute for _, compute in cases]
    is_traced = isinstance(chosen, jax.core.Tracer)
    values = jax.lax.switch(chosen, branches) if is_traced else branches[chosen]()
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def waiting_for(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def scale_gradient(gradient: Any, factor: Tensor) -> Any:
    return gradient * factor.astype(gradient.dtype)


def variables_to_list(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """A step keeps only what it assigns to `optimizer.variables`, so all must be listed."""
    return list(variables)


def map_examples(function: Callable[[Any], Any], batch: Any) -> Any:
    return jax.vmap(lambda example: function(jax.tree.map(lambda row: row[None], example)))(batch)


def vectorize_draws(function: Callable[[Any], list[Tensor]], draws: Any) -> list[Tensor]:
    return jax.vmap(function)(draws)


def loop_over_draws(
    function: Callable[[Nest], list[Tensor]],
    draws: Nest,
    like: Sequence[Any],
    *,
    for_export: bool = False,
) -> list[Tensor]:
    return jax.lax.map(convolutions.with_channels_last(function), draws)


@contextlib.contextmanager
def full_precision(feature: str) -> Iterator[None]:
    """Each product keeps the precision that it was traced with, so there is nothing to warn of."""
    with jax.default_matmul_precision("highest"):
        yield
