"""Checking what a TFP distribution's CDF says against its own samples.

Some CDFs are wrong for some parameters, as a von Mises's is off its centre. The allowance for
chance is Bernstein's bound, which holds for any distribution and any number of samples.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._backend import ops
from tfp_bdl.likelihoods import _special
from tfp_bdl.likelihoods._foreign_cdf import CONTINUOUS, kinds_in

_SAMPLES_IN_ALL = 2**19
_SAMPLES_PER_TARGET = 2**15  # At most, over all the draws.
_NATS = 30.0  # A sound CDF fails one comparison with a chance below exp(-30), or 1e-13.
_HARMLESS_ERROR = 0.002


def is_contradicted(
    distribution: tfd.Distribution,
    weights: tf.Tensor,
    values: tf.Tensor,
    at_most: tf.Tensor,
    below: tf.Tensor,
) -> tf.Tensor:
    """By target, whether samples deny that P(Y <= value) >= `at_most` or P(Y < value) <= `below`.

    Y is the mixture of the draws, which lead the distribution's batch and have the `weights`,
    `[draws, 1]`. The other arguments broadcast to `[values, targets]`.
    """
    draws, targets = tf.shape(weights)[0], tf.shape(values)[1]
    share_of_all = _SAMPLES_IN_ALL // tf.maximum(targets, 1)
    count = (tf.minimum(share_of_all, _SAMPLES_PER_TARGET) - 1) // draws + 1
    count = tf.maximum(count, 1)
    try:
        samples = distribution.sample(count, seed=tf.constant([0, 0]))
    except NotImplementedError:  # The user's own CDF is then all that defines it.
        return tf.zeros([targets], tf.bool)
    dtype = samples.dtype if samples.dtype.is_floating else tf.float32
    samples = tf.reshape(tf.stop_gradient(tf.cast(samples, dtype)), [count, draws, targets])

    def share_where(compare: Callable[..., tf.Tensor], bounds: tf.Tensor) -> tf.Tensor:
        def of_one(bound: tf.Tensor) -> tf.Tensor:
            hits = tf.reduce_sum(tf.cast(compare(samples, bound), dtype), 0)
            return tf.reduce_sum(weights * tf.cast(hits, weights.dtype), 0)

        found = tf.map_fn(of_one, tf.cast(bounds, dtype), fn_output_signature=weights.dtype)
        return found / tf.cast(count, weights.dtype)

    # Samples and quantiles are rounded, so a sample that near a value counts in the CDF's favour.
    values, at_most, below = map(tf.stop_gradient, (values, at_most, below))
    rounding = 4 * (values - _special.just_below(values, dtype))
    if kinds_in(distribution) != {CONTINUOUS}:  # TFP matches atoms to an absolute tolerance too.
        rounding += 32 * np.finfo(dtype.name).eps
    too_low = share_where(tf.less, values - rounding)
    too_high = share_where(tf.greater, values + rounding)
    claims = tf.stack([tf.broadcast_to(each, tf.shape(values)) for each in (below, 1 - at_most)])
    errors = tf.stack([too_low, too_high]) - claims
    weight_of_one = tf.reduce_max(weights) / tf.cast(count, weights.dtype)
    is_wrong = tf.reduce_any(_is_beyond_chance(errors, claims, weight_of_one), [0, 1])

    # Where each target has few samples, an error that the others share shows in their mean.
    error, claim = tf.reduce_mean(ops.where(is_wrong, 0, errors), -1), tf.reduce_mean(claims, -1)
    vectors = tf.reduce_prod(distribution.batch_shape_tensor()) // draws  # They are independent.
    is_shared = _is_beyond_chance(error, claim, weight_of_one / tf.cast(vectors, weights.dtype))
    return is_wrong | tf.reduce_any(is_shared)


def _is_beyond_chance(error: tf.Tensor, probability: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """`weight` is the most that one sample counts for."""
    variance = weight * tf.maximum(probability * (1 - probability), 0)
    return error > _HARMLESS_ERROR + tf.sqrt(2 * _NATS * variance) + 2 / 3 * _NATS * weight
