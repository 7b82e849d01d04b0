"""The operations of `_backend.ops` in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.compiling import is_in_xla
from tfp_bdl._base import DType, Nest, TensorLike

abs, exp, floor, log, log1p = tf.abs, tf.exp, tf.floor, tf.math.log, tf.math.log1p
sign, sin, sqrt, rsqrt, square, tanh = tf.sign, tf.sin, tf.sqrt, tf.math.rsqrt, tf.square, tf.tanh
relu, sigmoid, softmax, softplus = tf.nn.relu, tf.sigmoid, tf.nn.softmax, tf.nn.softplus
isfinite, isnan, lgamma, clip = tf.math.is_finite, tf.math.is_nan, tf.math.lgamma, tf.clip_by_value
all, any, mean, sum = (
    tf.reduce_all,
    tf.reduce_any,
    tf.reduce_mean,
    tf.reduce_sum,
)
amax, argmax, cumsum, size, add_n = tf.reduce_max, tf.argmax, tf.cumsum, tf.size, tf.add_n
equal, not_equal, ceil, rint = tf.equal, tf.not_equal, tf.math.ceil, tf.math.rint
sort, searchsorted, tensordot = tf.sort, tf.searchsorted, tf.tensordot
zeros, ones, zeros_like, ones_like, full = tf.zeros, tf.ones, tf.zeros_like, tf.ones_like, tf.fill
reshape, expand_dims, squeeze, broadcast_to = (
    tf.reshape,
    tf.expand_dims,
    tf.squeeze,
    tf.broadcast_to,
)
stack, tile, repeat, pad = tf.stack, tf.tile, tf.repeat, tf.pad
left_shift, right_shift, bitcast = tf.bitwise.left_shift, tf.bitwise.right_shift, tf.bitcast
diag, diagonal, solve_lower = tf.linalg.diag, tf.linalg.diag_part, tf.linalg.triangular_solve
identity, stop_gradient, ensure_shape = tf.identity, tf.stop_gradient, tf.ensure_shape
is_tensor, add_bias = tf.is_tensor, tf.nn.bias_add
# `static_value` gives a Python number or None. `dynamic_shape` can be passed to `reshape`.
static_value, dynamic_shape = tf.get_static_value, tf.shape


def convert(value: TensorLike) -> tf.Tensor:
    """A dense tensor. The repeated rows of a sparse gradient are summed."""
    return tf.convert_to_tensor(value)


def cast(value: TensorLike, dtype: DType) -> tf.Tensor:
    """Converts and casts. On JAX with 64 bits off, a 64-bit dtype means the 32-bit one."""
    if isinstance(value, keras.Variable | tf.Variable):
        value = convert(value)
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    return tf.constant(np.asarray(value).astype(tf.as_dtype(dtype).as_numpy_dtype, copy=False))


def dtype_of(tensor: tf.Tensor) -> str:
    return tf.as_dtype(tensor.dtype).name


def is_dense(value: Any) -> bool:
    return not isinstance(value, tf.SparseTensor | tf.RaggedTensor)


def has_value(value: Any) -> bool:
    """False for a tensor that is being traced."""
    return not tf.is_symbolic_tensor(value)


def static_shape(tensor: tf.Tensor) -> tuple[int | None, ...] | None:
    """The lengths known while tracing; None if not even the rank is known."""
    return None if tensor.shape.rank is None else tuple(tensor.shape)


def shape(tensor: tf.Tensor) -> tuple[Any, ...]:
    """The lengths: numbers where they are known while tracing, and tensors elsewhere."""
    if tensor.shape.is_fully_defined():
        return tuple(tensor.shape)
    lengths = tf.shape(tensor)
    return tuple(lengths[axis] if n is None else n for axis, n in enumerate(tensor.shape))


def where(condition: TensorLike, first: TensorLike, second: TensorLike) -> tf.Tensor:
    return tf.where(condition, *_alike(first, second))


def maximum(first: TensorLike, second: TensorLike) -> tf.Tensor:
    return tf.maximum(*_alike(first, second))


def minimum(first: TensorLike, second: TensorLike) -> tf.Tensor:
    return tf.minimum(*_alike(first, second))


def arange(stop: TensorLike) -> tf.Tensor:
    return tf.range(stop)


def word_range(stop: TensorLike) -> tf.Tensor:
    """`arange` in uint32."""
    # A GPU counts only in int64. But a tensor's length is on the host, and casting it would send it
    # to the GPU and back.
    if tf.is_tensor(stop) or is_in_xla():
        return tf.cast(tf.range(stop), tf.uint32)
    return tf.cast(tf.range(tf.constant(stop, tf.int64)), tf.uint32)


def unstack(tensor: TensorLike, num: int | None = None, axis: int = 0) -> list[tf.Tensor]:
    if num and not axis and tf.is_tensor(tensor) and tensor.dtype == tf.uint32:
        tensor.shape[:1].assert_is_compatible_with([num])
        # A GPU can slice a uint32 tensor, but cannot unpack one.
        return [tensor[index] for index in range(num)]
    return tf.unstack(tensor, num, axis)


def eye(size: int, dtype: DType) -> tf.Tensor:
    return tf.eye(size, dtype=dtype)


def one_hot(index: TensorLike, size: int, dtype: DType) -> tf.Tensor:
    """All zeros for an index that is out of range."""
    return tf.one_hot(index, size, dtype=dtype)


def concatenate(parts: Sequence[TensorLike], axis: int = 0) -> tf.Tensor:
    return tf.concat(list(parts), axis)


def split(tensor: tf.Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[tf.Tensor]:
    """Splits into `sizes` equal parts, or into parts of the lengths `sizes`."""
    return tf.split(tensor, sizes, axis)


def take(tensor: TensorLike, indices: TensorLike, axis: int = 0) -> tf.Tensor:
    return tf.gather(tensor, indices, axis=axis)


def swapaxes(tensor: tf.Tensor, first: int, second: int) -> tf.Tensor:
    order = list(range(tensor.shape.rank))
    order[first], order[second] = order[second], order[first]
    return tf.transpose(tensor, order)


def matmul(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The product of matrices, for any leading axes. Neither may be a vector."""
    return tf.matmul(first, second)


def inner_products(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The product of each column of one matrix with each of the other, for any leading axes."""
    return tf.matmul(first, second, transpose_a=True)


def triangular_factor(matrix: tf.Tensor) -> tf.Tensor:
    """The R of the matrix's QR decomposition."""
    return tf.linalg.qr(matrix).r


def cholesky(matrices: tf.Tensor) -> tf.Tensor:
    """The lower factors. If a matrix is not positive definite they have NaN, and NumPy raises."""
    return tf.linalg.cholesky(matrices)


def cholesky_solve(factor: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Solves `matrix @ result = right`, given `cholesky(matrix)`, for any leading axes."""
    return tf.linalg.cholesky_solve(factor, right)


def solve_positive(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solves on the host, and may overwrite `matrices`. NaN where one is not positive definite."""
    with tf.device("CPU:0"):  # An accelerator may round products to half precision.
        return tf.linalg.cholesky_solve(tf.linalg.cholesky(matrices), right).numpy()


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, tf.int64), logits)


def cond(condition: tf.Tensor, if_true: Callable[[], Nest], if_false: Callable[[], Nest]) -> Nest:
    """Computes only the chosen result."""
    return tf.cond(condition, if_true, if_false)


def while_loop(
    condition: Callable[..., Any],
    body: Callable[..., Nest],
    state: Sequence[Any],
    most: int | None = None,
) -> Nest:
    """Runs one iteration at a time, so that only one iteration's tensors are held."""
    return tf.while_loop(condition, body, state, maximum_iterations=most, parallel_iterations=1)


def assert_all(is_valid: tf.Tensor, values: tf.Tensor, before: str, after: str) -> None:
    """Makes a graph raise, with an invalid value between the two texts. XLA and JAX cannot."""
    if not is_in_xla():
        if values.dtype in (tf.string, tf.bool):
            culprit = values[~is_valid]
        else:  # Cheaper than picking out every invalid value, which would be done at each step.
            culprit = tf.reduce_max(tf.where(is_valid, values.dtype.min, values))
        tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=[before, culprit, after])


def _alike(first: TensorLike, second: TensorLike) -> tuple[TensorLike, TensorLike]:
    """In a graph, a number that comes first would be taken for a float32."""
    if tf.is_tensor(second) and isinstance(first, int | float):
        return tf.constant(first, second.dtype), second
    return first, second
