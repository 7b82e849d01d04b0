"""log P(Y > value) of any TFP distribution. Most have only 1 - CDF, which is soon rounded to 0."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods import _foreign_cdf
from tfp_bdl.likelihoods._foreign_cdf import CONTINUOUS, needing

_FAR = -5.0  # From this log mass down, the density is integrated.
_NATS = 30.0
_SPACING = 0.125
_TIMES = np.arange(-3, 3.01, _SPACING)
# Double-exponential quadrature over (0, inf), which suits light and heavy tails alike.
_LOG_NODES = np.pi / 2 * np.sinh(_TIMES)
_LOG_WEIGHTS = _LOG_NODES + np.log(_SPACING * np.pi / 2 * np.cosh(_TIMES))


def log_survival(distribution: tfd.Distribution, value: tf.Tensor) -> tf.Tensor:
    with needing(distribution, "CDF", "_cdf"):
        if _foreign_cdf.kinds_in(distribution) == {CONTINUOUS}:
            return _of_continuous(distribution, value)
        if isinstance(distribution, _foreign_cdf.COMPOSITES):
            return tf.math.log1p(-_foreign_cdf.measure_of(distribution)(value)[0])
        is_whole = _foreign_cdf.is_whole(distribution)
        return distribution.log_survival_function(tf.where(is_whole, tf.floor(value), value))


def _of_continuous(distribution: tfd.Distribution, value: tf.Tensor) -> tf.Tensor:
    if (onto := _foreign_cdf.map_onto(distribution)) is None:  # A mixture has none.
        return distribution.log_survival_function(value)
    inside = tf.stop_gradient(onto.forward(tf.zeros_like(value)))
    is_inside = tf.math.is_finite(onto.inverse(value))
    safe = tf.where(is_inside, value, inside)
    start = onto.inverse(safe)
    rises = onto.forward(tf.ones_like(value)) > inside
    is_far = is_inside & rises & (distribution.log_survival_function(safe) < _FAR)
    # Each branch is given a value at which its gradient is finite, where it is not the one used.
    low = tf.stop_gradient(onto.forward(tf.minimum(start, 0) - 10))
    near = distribution.log_survival_function(tf.where(is_far, low, safe))

    def log_density(free: tf.Tensor) -> tf.Tensor:
        return distribution.log_prob(onto.forward(free)) + onto.forward_log_det_jacobian(free, 0)

    found = tf.where(is_far, _log_area(log_density, start), near)
    return tf.where(is_inside, found, tf.math.log(tf.cast(value <= inside, value.dtype)))


def _log_area(log_density: Callable[[tf.Tensor], tf.Tensor], start: tf.Tensor) -> tf.Tensor:
    """Under a density that falls from `start` on."""
    with tf.GradientTape() as tape:
        tape.watch(point := tf.identity(start))
        height = log_density(point)
    slope = tf.abs(tape.gradient(height, point, unconnected_gradients="zero"))
    log_scale = -tf.math.log(tf.stop_gradient(tf.maximum(slope, 1e-12)))
    log_nodes, log_weights = (
        tf.constant(each.reshape(-1, *[1] * start.shape.rank), start.dtype)
        for each in (_LOG_NODES, _LOG_WEIGHTS)
    )
    points = start + tf.exp(log_scale + log_nodes)
    counts = log_density(points) > height - _NATS  # Farther out it may overflow.
    terms = log_density(tf.where(counts, points, start)) + log_weights
    return log_scale + tf.reduce_logsumexp(tf.where(counts, terms, terms.dtype.min), 0)
