"""Fitting targets to a model's outputs: no broadcasting, and no invalid value goes unnoticed."""

import math
from typing import Any

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base.types import Shape, Tensor, TensorLike


def reshape(y: Tensor, static_shape: Shape, shape: Any) -> Tensor:
    """`y` in the given shape, from which it may differ only by a last axis of length 1."""
    if not differs_by_unit_axis(y.shape, static_shape):
        raise ValueError(
            f"The targets `y` must have the shape {static_shape} that the likelihood reads from "
            f"the model's outputs. Received: y.shape={y.shape}"
        )
    return ops.ensure_shape(ops.reshape(y, shape), static_shape)


def require(y: Tensor, is_valid: Tensor, rule: str) -> None:
    """Raises on an invalid target. XLA cannot raise: there the caller has the loss `poisoned`."""
    message = f"The targets `y` must be {rule}. Received:"
    hint = "(One that is missing needs a sample weight of 0.)"
    if not ops.has_value(is_valid):
        ops.assert_all(is_valid, y, message, hint)
    elif not np.all(is_valid := np.asarray(is_valid)):
        culprit = np.asarray(ops.stop_gradient(y))[~is_valid][0]
        raise ValueError(f"{message} {culprit} {hint}")


def poisoned(terms: Tensor, is_valid: Tensor) -> Tensor:
    return terms + ops.where(is_valid, ops.zeros([], terms.dtype), np.nan)


def align(values: TensorLike, reference: Tensor) -> Tensor:
    """Per-example or per-step `values`, with axes added or dropped to broadcast to `reference`."""
    values = ops.convert(values)
    while values.ndim > reference.ndim:
        values = ops.squeeze(values, -1)
    while values.ndim < reference.ndim:
        values = values[..., None]
    return values


def unpadded(values: Tensor, mask: TensorLike | None) -> Tensor:
    """Zero at masked steps."""
    return values if mask is None else ops.where(align(mask, values), values, 0)


def sum_per_example(values: Tensor) -> Tensor:
    return ops.sum(values, list(range(1, values.ndim)))


def look_like_probabilities(outputs: np.ndarray) -> bool:
    """For a softmax that the tensor does not show: distinct rows that all lie on the simplex."""
    if outputs.min() < 0 or outputs.shape[-1] < 2:
        return False
    rows = outputs.reshape(-1, outputs.shape[-1])
    is_soft = ((rows > 0) & (rows < 1)).any()
    return bool(is_soft and np.allclose(rows.sum(axis=1), 1, atol=1e-3) and (rows != rows[0]).any())


def differs_by_unit_axis(given: Shape, wanted: Shape) -> bool:
    return (
        are_compatible(given, wanted)
        or are_compatible(given, (*wanted, 1))
        or are_compatible((*given, 1), wanted)
    )


def are_compatible(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal as far as they are known while tracing."""
    if None in (getattr(first, "rank", 0), getattr(second, "rank", 0)):
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def count_elements(shape: Shape) -> int | None:
    """None if that is not known while tracing."""
    is_known = getattr(shape, "rank", 0) is not None and all(size is not None for size in shape)
    return math.prod(size or 0 for size in shape) if is_known else None
