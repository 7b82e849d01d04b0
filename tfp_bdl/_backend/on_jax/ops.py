"""The operations of `_backend.ops` in JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.experimental import sparse
from jax.scipy import linalg, special

from tfp_bdl._backend.numpy_ops import ArrayOps
from tfp_bdl._backend.on_jax import convolutions
from tfp_bdl._base import DType, Nest, Tensor, TensorLike


class JaxOps(ArrayOps):
    _numpy, _special = jnp, special

    def convert(self, value: TensorLike) -> Tensor:
        if isinstance(value, keras.Variable):
            return value.value
        if isinstance(value, jax.Array):
            return value
        array = np.asarray(value)
        if array.dtype.kind in "OSU":  # A lookup layer reads those for itself, outside JAX.
            return array
        require_in_range(array)
        dtype = available(array.dtype)
        is_wanted = keras.config.floatx() == "float64" or jax.config.jax_enable_x64
        return jnp.asarray(array, "float32" if dtype == "float64" and not is_wanted else dtype)

    def cast(self, value: TensorLike, dtype: DType) -> Tensor:
        if isinstance(value, jax.Array | keras.Variable):
            return self.convert(value).astype(available(dtype))
        return jnp.asarray(np.asarray(value).astype(available(dtype)), available(dtype))

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def is_dense(self, value: Any) -> bool:
        return not isinstance(value, sparse.JAXSparse)

    def has_value(self, value: Any) -> bool:
        return not isinstance(value, jax.core.Tracer)

    def stop_gradient(self, tensor: Tensor) -> Tensor:
        return jax.lax.stop_gradient(tensor)

    def rsqrt(self, tensor: Tensor) -> Tensor:
        return jax.lax.rsqrt(tensor)

    def softmax(self, tensor: Tensor) -> Tensor:
        return special.softmax(tensor, axis=-1)

    def softplus(self, tensor: Tensor) -> Tensor:
        return jnp.logaddexp(tensor, 0)

    def bitcast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return jax.lax.bitcast_convert_type(tensor, np.dtype(dtype))

    def cholesky_solve(self, factor: Tensor, right: Tensor) -> Tensor:
        factor = jnp.broadcast_to(factor, (*right.shape[:-2], *factor.shape[-2:]))
        return linalg.cho_solve((factor, True), right)

    def solve_lower(self, matrix: Tensor, right: Tensor) -> Tensor:
        matrix = jnp.broadcast_to(matrix, (*right.shape[:-2], *matrix.shape[-2:]))
        return linalg.solve_triangular(matrix, right, lower=True)

    def cond(
        self, condition: Tensor, if_true: Callable[[], Nest], if_false: Callable[[], Nest]
    ) -> Nest:
        if self.has_value(condition):  # `lax.cond` would compile both branches at every call.
            return if_true() if condition else if_false()
        return jax.lax.cond(condition, if_true, if_false)

    def while_loop(
        self,
        condition: Callable[..., Any],
        body: Callable[..., Nest],
        state: Sequence[Any],
        most: int | None = None,
    ) -> Nest:
        body = convolutions.with_channels_last(body)
        return run_loop(lambda at: keras.ops.while_loop(condition, body, at, most), tuple(state))


def run_loop(loop: Callable[[Nest], Nest], state: Nest) -> Nest:
    """Runs it in a `jit` that is freed with its code. JAX would keep that of every eager loop."""
    return jax.jit(loop)(state)


def available(dtype: DType) -> np.dtype:
    """The dtype, or its 32-bit counterpart if JAX has 64 bits off."""
    explicit = getattr(jax.config, "jax_explicit_x64_dtypes", None)
    allows_64 = getattr(explicit, "name", None) == "ALLOW"
    return np.dtype(dtype) if allows_64 else jax.dtypes.canonicalize_dtype(np.dtype(dtype))


def require_in_range(array: np.ndarray) -> None:
    if array.dtype.kind in "iu" and array.size and (dtype := available(array.dtype)) != array.dtype:
        ends = np.array([array.min(), array.max()])
        if (ends.astype(dtype) != ends).any():
            raise ValueError(
                "JAX has 64 bits off, and would wrap these integers around. Renumber them, or turn "
                f"on `jax_enable_x64`. Received: values from {ends[0]} to {ends[1]}"
            )


OPS = JaxOps()
