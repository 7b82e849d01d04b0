"""The operations of `_backend.ops` in NumPy. `jax.numpy` has the same names, and so reuses them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import linalg, special

from tfp_bdl._base import DType, Nest, Tensor, TensorLike

_OF_NUMPY = {
    *("abs", "exp", "floor", "log", "log1p", "sign", "sin", "sqrt", "square", "tanh", "isfinite"),
    *("isnan", "clip", "cumsum", "not_equal", "size", "maximum", "minimum", "where", "zeros_like"),
    *("ones_like", "full", "reshape", "expand_dims", "squeeze", "broadcast_to", "stack", "tile"),
    *("repeat", "pad", "left_shift", "right_shift", "swapaxes", "argmax", "concatenate", "arange"),
    *("equal", "matmul", "tensordot", "ceil", "rint", "sort", "searchsorted"),
}
_REDUCTIONS = {"all", "amax", "any", "mean", "sum"}
_LONGEST_SHORT_AXIS = 16


class ArrayOps:
    """`on_tensorflow/ops.py` says what each does."""

    _numpy: Any = np
    _special: Any = special

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _OF_NUMPY | _REDUCTIONS:
            raise AttributeError(name)
        function = getattr(self._numpy, name)

        def reduce(tensor: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
            axes = tuple(axis) if isinstance(axis, list) else axis
            return function(self.convert(tensor), axes, keepdims=keepdims)

        return reduce if name in _REDUCTIONS else function

    def convert(self, value: TensorLike) -> Tensor:
        return np.asarray(value)

    def cast(self, value: TensorLike, dtype: DType) -> Tensor:
        return np.asarray(value).astype(dtype, copy=False)

    def dtype_of(self, tensor: Tensor) -> str:
        return np.dtype(tensor.dtype).name

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def is_dense(self, value: Any) -> bool:
        return True

    def has_value(self, value: Any) -> bool:
        return True

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        return tuple(tensor.shape)

    static_shape = dynamic_shape = shape

    def static_value(self, value: Any) -> Any:
        return value

    def identity(self, tensor: Tensor) -> Tensor:
        return tensor

    stop_gradient = identity

    def ensure_shape(self, tensor: Tensor, shape: Any) -> Tensor:
        return tensor

    def zeros(self, shape: Sequence[int], dtype: DType = "float32") -> Tensor:
        return self.cast(self._numpy.zeros(shape), dtype)

    def ones(self, shape: Sequence[int], dtype: DType = "float32") -> Tensor:
        return self.cast(self._numpy.ones(shape), dtype)

    def eye(self, size: int, dtype: DType) -> Tensor:
        return self.cast(self._numpy.eye(size), dtype)

    def word_range(self, stop: TensorLike) -> Tensor:
        return self._numpy.arange(stop, dtype="uint32")

    def one_hot(self, index: TensorLike, size: int, dtype: DType) -> Tensor:
        return self.cast(self._numpy.arange(size) == index, dtype)

    def rsqrt(self, tensor: Tensor) -> Tensor:
        return 1 / self.sqrt(tensor)

    def relu(self, tensor: Tensor) -> Tensor:
        return self.where(tensor > 0, tensor, 0)

    def sigmoid(self, tensor: Tensor) -> Tensor:
        return self._special.expit(tensor)

    def softmax(self, tensor: Tensor) -> Tensor:
        # NumPy's `max` and `sum` are slow along a short axis.
        if tensor.shape[-1] <= _LONGEST_SHORT_AXIS:
            largest = functools.reduce(np.maximum, np.moveaxis(tensor, -1, 0))
        else:
            largest = tensor.max(-1)
        powers = np.exp(tensor - largest[..., None])
        powers /= np.einsum("...i->...", powers)[..., None]
        return powers

    def softplus(self, tensor: Tensor) -> Tensor:
        # `np.logaddexp` is not vectorised, and several times slower.
        return np.maximum(tensor, 0) + np.log1p(np.exp(-np.abs(tensor)))

    def lgamma(self, tensor: Tensor) -> Tensor:
        return self._special.gammaln(tensor)

    def add_n(self, terms: Sequence[Tensor]) -> Tensor:
        return functools.reduce(operator.add, terms)

    def add_bias(self, tensor: Tensor, bias: Tensor) -> Tensor:
        return tensor + bias

    def bitcast(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(dtype)

    def unstack(self, tensor: Tensor, count: int | None = None, axis: int = 0) -> list[Tensor]:
        return list(self._numpy.moveaxis(tensor, axis, 0))

    def split(self, tensor: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
        cuts = sizes if isinstance(sizes, int) else np.cumsum(sizes)[:-1].tolist()
        return self._numpy.split(tensor, cuts, axis)

    def take(self, tensor: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
        return self._numpy.take(self.convert(tensor), self.convert(indices), axis, mode="clip")

    def diag(self, diagonals: Tensor) -> Tensor:
        return diagonals[..., None] * self.eye(diagonals.shape[-1], diagonals.dtype)

    def diagonal(self, matrices: Tensor) -> Tensor:
        return self._numpy.diagonal(matrices, axis1=-2, axis2=-1)

    def inner_products(self, first: Tensor, second: Tensor) -> Tensor:
        return self.swapaxes(first, -1, -2) @ second

    def triangular_factor(self, matrix: Tensor) -> Tensor:
        return self._numpy.linalg.qr(matrix)[1]

    def cholesky(self, matrices: Tensor) -> Tensor:
        return self._numpy.linalg.cholesky(matrices)

    def cholesky_solve(self, factor: Tensor, right: Tensor) -> Tensor:
        return np.linalg.solve(np.swapaxes(factor, -1, -2), self.solve_lower(factor, right))

    def solve_lower(self, matrix: Tensor, right: Tensor) -> Tensor:
        return np.linalg.solve(matrix, right)  # SciPy's takes no leading axes before version 1.16.

    def solve_positive(self, matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
        [solve] = linalg.get_lapack_funcs(["posv"], [matrices])
        # A symmetric matrix is its own transpose, which LAPACK can overwrite without a copy.
        found = [solve(a.T, b, overwrite_a=True)[1:] for a, b in zip(matrices, right, strict=True)]
        return np.stack([np.where(fault, np.nan, solution) for solution, fault in found])

    def cross_entropy(self, labels: Tensor, logits: Tensor) -> Tensor:
        log_shares, rows = self._special.log_softmax(logits, axis=-1), self.cast(labels, "int32")
        return -self._numpy.take_along_axis(log_shares, rows[..., None], -1)[..., 0]

    def cond(
        self, condition: Tensor, if_true: Callable[[], Nest], if_false: Callable[[], Nest]
    ) -> Nest:
        return if_true() if condition else if_false()

    def while_loop(
        self,
        condition: Callable[..., Any],
        body: Callable[..., Nest],
        state: Sequence[Any],
        most: int | None = None,
    ) -> Nest:
        turns = 0
        while turns != most and condition(*state):
            state, turns = body(*state), turns + 1
        return state

    def assert_all(self, is_valid: Tensor, values: Tensor, before: str, after: str) -> None:
        """Does nothing: only a graph of TensorFlow's can raise."""


OPS = ArrayOps()
