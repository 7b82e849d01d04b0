"""Sample weights and padding masks, laid over the targets. One of weight 0 is never read.

Weights have the targets' leading axes: the examples', and then perhaps the steps' or the pixels'.
"""

import numpy as np
import tensorflow as tf
from keras import ops

from tfp_bdl._base.types import TensorLike
from tfp_bdl.likelihoods._targets import align


def combined(mask: TensorLike | None, sample_weight: TensorLike | None) -> tf.Tensor | None:
    if sample_weight is None:
        return None if mask is None else tf.convert_to_tensor(mask)
    weights = sample_weight if tf.is_tensor(sample_weight) else np.asarray(sample_weight)
    weights = tf.convert_to_tensor(weights)
    if mask is None:
        return weights
    mask = tf.convert_to_tensor(mask)
    finer = max(mask, weights, key=lambda each: each.shape.rank)
    return tf.where(align(mask, finer), align(weights, finer), tf.zeros([], weights.dtype))


def is_read(weights: TensorLike | None) -> tf.Tensor | None:
    return None if weights is None else tf.cast(weights, tf.bool)


def weighted(terms: tf.Tensor, weights: TensorLike | None) -> tf.Tensor:
    """Zero where the weight is, whatever the term."""
    if weights is None:
        return terms
    weights = spread(weights, terms)
    return tf.where(tf.cast(weights, tf.bool), terms, 0) * tf.cast(weights, terms.dtype)


def spread(weights: TensorLike, terms: tf.Tensor) -> tf.Tensor:
    """In the shape of `terms`, which are never broadcast to more weights."""
    weights = tf.convert_to_tensor(weights)
    sizes = [*terms.shape, *[1] * weights.shape.rank]
    pairs = zip(weights.shape, sizes, strict=False)
    if any(own not in (1, None, size) and size is not None for own, size in pairs):
        raise ValueError(
            "`sample_weight` must have a weight for each example, or for each of the values that "
            f"the likelihood scores apart, {terms.shape}; a one-hot row or a censored pair is one. "
            f"Received: shape {weights.shape}"
        )
    return tf.ensure_shape(tf.broadcast_to(align(weights, terms), tf.shape(terms)), terms.shape)


def with_stand_ins(y: tf.Tensor, is_read: tf.Tensor | None) -> tf.Tensor:
    """A copy of a target that is read, in place of each that is not; ones, if none is.

    Its term is dropped later, but a NaN there would still reach the gradient.
    """
    if is_read is None:
        return y
    sizes = is_read.shape.as_list()[: y.shape.rank]
    while sizes and sizes[-1] == 1:  # The axes from there on are copied whole.
        sizes.pop()
    axes = max(len(sizes), 1)
    is_read = spread(is_read, y)
    first_of_each = is_read[(..., *[0] * (y.shape.rank - axes))]
    candidates = tf.reshape(y, [tf.size(first_of_each), *ops.shape(y)[axes:]])
    ones = tf.ones([1, *ops.shape(y)[axes:]], y.dtype)
    is_eligible = tf.concat([tf.reshape(first_of_each, [-1]), [True]], 0)
    first = tf.argmax(tf.cast(is_eligible, tf.int32))
    filled = tf.where(is_read, y, tf.gather(tf.concat([candidates, ones], 0), first))
    return tf.ensure_shape(filled, y.shape)


def gated(outputs: tf.Tensor, is_read: tf.Tensor | None) -> tf.Tensor:
    """The same values. No gradient, NaN or not, reaches an example of which nothing is read."""
    if is_read is None or not is_read.shape.rank:
        return outputs
    counts = tf.reduce_any(is_read, list(range(1, is_read.shape.rank)))
    return gated_by_target(outputs, counts)


def gated_by_target(parameter: tf.Tensor, is_read: tf.Tensor) -> tf.Tensor:
    """As `gated`, for a parameter that has the targets' axes."""
    found = tf.where(spread(is_read, parameter), parameter, tf.stop_gradient(parameter))
    return tf.ensure_shape(found, parameter.shape)
