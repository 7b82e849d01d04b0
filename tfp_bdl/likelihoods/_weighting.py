"""Sample weights and padding masks, laid over the targets. One of weight 0 is never read.

Weights have the targets' leading axes: the examples', and then perhaps the steps' or the pixels'.
"""

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base.types import Tensor, TensorLike
from tfp_bdl.likelihoods._targets import align


def combined(mask: TensorLike | None, sample_weight: TensorLike | None) -> Tensor | None:
    if sample_weight is None:
        return None if mask is None else ops.convert(mask)
    weights = sample_weight if ops.is_tensor(sample_weight) else np.asarray(sample_weight)
    weights = ops.convert(weights)
    if mask is None:
        return weights
    mask = ops.convert(mask)
    finer = max(mask, weights, key=lambda each: each.ndim)
    return ops.where(align(mask, finer), align(weights, finer), ops.zeros([], weights.dtype))


def is_read(weights: TensorLike | None) -> Tensor | None:
    return None if weights is None else ops.cast(weights, "bool")


def weighted(terms: Tensor, weights: TensorLike | None) -> Tensor:
    """Zero where the weight is, whatever the term."""
    if weights is None:
        return terms
    weights = spread(weights, terms)
    return ops.where(ops.cast(weights, "bool"), terms, 0) * ops.cast(weights, terms.dtype)


def spread(weights: TensorLike, terms: Tensor) -> Tensor:
    """In the shape of `terms`, which are never broadcast to more weights."""
    weights = ops.convert(weights)
    sizes = [*terms.shape, *[1] * weights.ndim]
    pairs = zip(weights.shape, sizes, strict=False)
    if any(own not in (1, None, size) and size is not None for own, size in pairs):
        raise ValueError(
            "`sample_weight` must have a weight for each example, or for each of the values that "
            f"the likelihood scores apart, {terms.shape}; a one-hot row or a censored pair is one. "
            f"Received: shape {weights.shape}"
        )
    return ops.ensure_shape(
        ops.broadcast_to(align(weights, terms), ops.dynamic_shape(terms)), terms.shape
    )


def with_stand_ins(y: Tensor, is_read: Tensor | None) -> Tensor:
    """A copy of a target that is read, in place of each that is not; ones, if none is.

    Its term is dropped later, but a NaN there would still reach the gradient.
    """
    if is_read is None:
        return y
    sizes = list(is_read.shape)[: y.ndim]
    while sizes and sizes[-1] == 1:  # The axes from there on are copied whole.
        sizes.pop()
    axes = max(len(sizes), 1)
    is_read = spread(is_read, y)
    first_of_each = is_read[(..., *[0] * (y.ndim - axes))]
    candidates = ops.reshape(y, [ops.size(first_of_each), *ops.shape(y)[axes:]])
    ones = ops.ones([1, *ops.shape(y)[axes:]], y.dtype)
    is_eligible = ops.concatenate([ops.reshape(first_of_each, [-1]), np.ones(1, bool)], 0)
    first = ops.argmax(ops.cast(is_eligible, "int32"))
    filled = ops.where(is_read, y, ops.take(ops.concatenate([candidates, ones], 0), first))
    return ops.ensure_shape(filled, y.shape)


def gated(outputs: Tensor, is_read: Tensor | None) -> Tensor:
    """The same values. No gradient, NaN or not, reaches an example of which nothing is read."""
    if is_read is None or not is_read.ndim:
        return outputs
    counts = ops.any(is_read, list(range(1, is_read.ndim)))
    return gated_by_target(outputs, counts)


def gated_by_target(parameter: Tensor, is_read: Tensor) -> Tensor:
    """As `gated`, for a parameter that has the targets' axes."""
    found = ops.where(spread(is_read, parameter), parameter, ops.stop_gradient(parameter))
    return ops.ensure_shape(found, parameter.shape)
