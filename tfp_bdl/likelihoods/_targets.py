"""Fitting targets to a model's outputs: no broadcasting, and no invalid value goes unnoticed."""

import numpy as np
import tensorflow as tf

from tfp_bdl._backend import compiling, keras_internals
from tfp_bdl._base.types import TensorLike

# Ops that only rearrange values, so that probabilities stay probabilities.
_TRANSPARENT_OPS = {
    "Cast",
    "Identity",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Transpose",
    "StridedSlice",
    "Pack",
}
_SQUASHING_OPS = ("Softmax", "Sigmoid")
_LINKS = (*_SQUASHING_OPS, "Exp", "Softplus")


def reshape(y: tf.Tensor, static_shape: tf.TensorShape, shape: tf.Tensor) -> tf.Tensor:
    """`y` in the given shape, from which it may differ only by a last axis of length 1."""
    if y.shape.rank is not None and not differs_by_unit_axis(y.shape, static_shape):
        raise ValueError(
            f"The targets `y` must have the shape {static_shape} that the likelihood reads from "
            f"the model's outputs. Received: y.shape={y.shape}"
        )
    return tf.ensure_shape(tf.reshape(y, shape), static_shape)


def require(y: tf.Tensor, is_valid: tf.Tensor, rule: str) -> None:
    """Raises on an invalid target. XLA cannot raise: there the caller has the loss `poisoned`."""
    message = f"The targets `y` must be {rule}. Received:"
    hint = "(One that is missing needs a sample weight of 0.)"
    if tf.executing_eagerly():
        if not tf.reduce_all(is_valid):
            raise ValueError(f"{message} {y[~is_valid][0].numpy()} {hint}")
    elif not compiling.is_in_xla():
        # Cheaper than picking out every invalid value, which would be done at each step.
        culprit = tf.reduce_max(tf.where(is_valid, y.dtype.min, y))
        tf.raw_ops.Assert(condition=tf.reduce_all(is_valid), data=[message, culprit, hint])


def poisoned(terms: tf.Tensor, is_valid: tf.Tensor) -> tf.Tensor:
    return terms + tf.where(is_valid, tf.zeros([], terms.dtype), np.nan)


def align(values: TensorLike, reference: tf.Tensor) -> tf.Tensor:
    """Per-example or per-step `values`, with axes added or dropped to broadcast to `reference`."""
    values = tf.convert_to_tensor(values)
    while values.shape.rank > reference.shape.rank:
        values = tf.squeeze(values, -1)
    while values.shape.rank < reference.shape.rank:
        values = values[..., tf.newaxis]
    return values


def unpadded(values: tf.Tensor, mask: TensorLike | None) -> tf.Tensor:
    """Zero at masked steps."""
    return values if mask is None else tf.where(align(mask, values), values, 0)


def sum_per_example(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, axis=list(range(1, values.shape.rank)))


def are_probabilities(outputs: TensorLike) -> bool:
    """Whether `outputs` came from a softmax or a sigmoid, as far as the tensor shows."""
    while not keras_internals.is_squashed(outputs):
        if not tf.is_symbolic_tensor(outputs) or outputs.op.type not in _TRANSPARENT_OPS:
            return tf.is_symbolic_tensor(outputs) and outputs.op.type in _SQUASHING_OPS
        outputs = outputs.op.inputs[0]
    return True


def ending_of(outputs: tf.Tensor) -> list[tf.Operation]:
    """The activation that keeps a traced head in its range, and what follows it; or nothing.

    Where steps are stacked there is one for each. They are in an order in which they can run.
    """
    operation = outputs.op
    if operation.type in _LINKS:
        return [operation]
    if operation.type not in _TRANSPARENT_OPS:
        return []
    parts = list(map(ending_of, operation.inputs[: None if operation.type == "Pack" else 1]))
    return [*(each for part in parts for each in part), operation] if all(parts) else []


def is_link(operation: tf.Operation) -> bool:
    return operation.type in _LINKS


def look_like_probabilities(outputs: np.ndarray) -> bool:
    """For a softmax that the tensor does not show: distinct rows that all lie on the simplex."""
    if outputs.min() < 0 or outputs.shape[-1] < 2:
        return False
    rows = outputs.reshape(-1, outputs.shape[-1])
    is_soft = ((rows > 0) & (rows < 1)).any()
    return bool(is_soft and np.allclose(rows.sum(axis=1), 1, atol=1e-3) and (rows != rows[0]).any())


def differs_by_unit_axis(given: tf.TensorShape, wanted: tf.TensorShape) -> bool:
    return (
        given.is_compatible_with(wanted)
        or given.is_compatible_with(wanted.concatenate([1]))
        or given.concatenate([1]).is_compatible_with(wanted)
    )
