"""The solver's primitives in JAX. The TensorFlow twin documents each name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import keras
import numpy as np
from jax import numpy as jnp

from tfp_bdl._backend.on_jax import compiling
from tfp_bdl._backend.on_jax.ops import OPS, available, run_loop
from tfp_bdl._base import DType, Nest, Tensor, checks

_OF_TIMES = (
    "An SDE's solution has no derivative in its times or its step size. Pass them through "
    "`jax.lax.stop_gradient`; or solve up to time 1, with the drift scaled by the duration and the "
    "diffusion by its square root."
)


def as_type(value: Any, dtype: DType) -> Tensor:
    return jnp.asarray(
        value.value if isinstance(value, keras.Variable) else value, available(dtype)
    )


def is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array | keras.Variable)


def known_value(tensor: Any) -> Any:
    tensor = OPS.convert(tensor)
    return np.asarray(tensor) if OPS.has_value(tensor) else None


def as_time(tensor: Tensor) -> Tensor:
    return _without_derivative(_OF_TIMES, tensor)


def seed_words(seed: Any) -> Any:
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(seed)
    if seed is None and compiling.is_tracing():
        rule = (
            "given inside `jax.jit`, `jax.vmap`, `jax.grad` or a Keras step, since JAX would reuse "
            "one random path in every call. Pass a new key or integer in each call"
        )
        raise ValueError(checks.message("seed", rule, seed))
    return checks.seed(None) if seed is None else seed


def elementwise_draws(generate: Callable[..., Nest]) -> Callable[..., Nest]:
    compiled = jax.jit(generate, static_argnums=0)

    def draw(like: Tensor, *arguments: Any) -> Nest:
        draws = compiled(math.prod(like.shape), *arguments)
        return jax.tree.map(lambda vector: vector.reshape(like.shape), draws)

    return draw


def repeat(step: Callable[[Any, Nest], Nest], state: Nest, count: Any, most: Any = None) -> Nest:
    if most is None or isinstance(count, int):
        loop = functools.partial(jax.lax.fori_loop, 0, count, lambda i, at: step(jnp.int32(i), at))
        return run_loop(loop, state)

    def step_or_skip(index: Tensor, state: Nest) -> Nest:
        return jax.lax.cond(index < count, step, lambda _, state: state, index, state)

    return repeat(step_or_skip, state, most)  # Only a loop of known length has a gradient.


def new_buffer(like: Tensor, size: Any) -> Any:
    return jnp.zeros((size, *like.shape), like.dtype)


def write(buffer: Any, index: Any, value: Tensor) -> Any:
    return jax.lax.dynamic_update_index_in_dim(buffer, value, index, 0)


def read(buffer: Any, index: Any) -> Tensor:
    return jax.lax.dynamic_index_in_dim(buffer, index, keepdims=False)


def stack(buffer: Any) -> Tensor:
    return buffer


def with_element(vector: Tensor, index: Any, value: Tensor) -> Tensor:
    return write(vector, index, value)


def largest_magnitude(tensor: Tensor) -> Tensor:
    """Magnitudes have the order of their bits, and on a CPU XLA compares integers faster."""
    bits = OPS.bitcast(jnp.abs(tensor), f"int{8 * tensor.dtype.itemsize}")
    return OPS.bitcast(bits.max(initial=0), tensor.dtype)


def shortest_solution(matrix: Tensor, right: Tensor) -> Tensor:
    return jnp.sum(jnp.linalg.pinv(matrix, rtol=1e-5) * right[..., None, :], -1)


def checked(value: Nest, requirements: Sequence[tuple[Any, str]]) -> Nest:
    for holds, text in requirements:
        if OPS.has_value(holds) and not holds:
            raise RuntimeError(text)
    return value


def hoist_captures(
    calls: Sequence[tuple[Callable[..., Nest], Nest]],
) -> tuple[list[Any], list[Any], Callable[[Nest, Nest], list[Callable[..., Nest]]]]:
    """`jax.closure_convert` would leave out integers, such as a key, which then leak."""
    traces = [jax.make_jaxpr(function, return_shape=True)(*like) for function, like in calls]
    tracers = {id(x): x for trace, _ in traces for x in trace.consts if not OPS.has_value(x)}
    reals = {name: x for name, x in tracers.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    others = {name: x for name, x in tracers.items() if name not in reals}
    names = [*reals, *others]

    def bind(reals: Nest, others: Nest) -> list[Callable[..., Nest]]:
        given = dict(zip(names, [*reals, *others], strict=True))
        return [
            functools.partial(
                _evaluate, trace.jaxpr, [given.get(id(x), x) for x in trace.consts], o
            )
            for trace, o in traces
        ]

    return list(reals.values()), list(others.values()), bind


def without_gradient(function: Callable[[Nest], Nest], sources: Nest) -> Nest:
    return function(jax.lax.stop_gradient(sources))


def attach_gradient(
    outputs: list[Tensor],
    sources: Nest,
    residuals: Nest,
    backward: Callable[[Nest, Nest, list[Tensor]], Nest],
    refusal: str,
) -> list[Tensor]:
    def forward(outputs: Nest, sources: Nest, residuals: Nest) -> tuple[Nest, Nest]:
        return outputs, (sources, residuals)

    def gradient(kept: Nest, cotangents: Nest) -> tuple[None, Nest, None]:
        sources, cotangents = _without_derivative(refusal, (kept[0], cotangents))
        return None, backward(sources, kept[1], cotangents), None

    attach = jax.custom_vjp(lambda outputs, sources, residuals: outputs)
    attach.defvjp(forward, gradient)
    return attach(outputs, sources, residuals)


def _without_derivative(refusal: str, values: Nest) -> Nest:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(refusal)

    identity = jax.custom_jvp(lambda values: values)
    identity.defjvp(refuse)
    return identity(values)


def _evaluate(jaxpr: Any, captures: list[Any], like: Nest, *arguments: Nest) -> Nest:
    results = jax.core.eval_jaxpr(jaxpr, captures, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(like), map(jnp.asarray, results))
