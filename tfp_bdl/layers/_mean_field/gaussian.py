"""Factorised Gaussians over a layer's weights, held as means and raw scales.

Unfused, the softplus, its logarithm and their gradients cost more than a dense layer's matrix
products. So each has its gradient written out and, for a large kernel, is compiled with XLA.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._backend import compiling, tensorflow_internals
from tfp_bdl._base import noise
from tfp_bdl._base.warning import warn
from tfp_bdl.priors._families import is_plain_normal

# Below this, softplus(raw) is exp(raw) to 13 digits; far below, it underflows.
_LOWEST_RAW = -30.0
_SMALLEST_VARIANCE = 1e-20
_FEWEST_TO_FUSE = 1000

Tensors = Sequence[tf.Tensor]


def _fused(function: Callable[..., tf.Tensor]) -> Callable[..., list[Any]]:
    """Maps `function` over lists with an entry per variable, in one XLA call where that pays."""

    def mapped(*columns: Sequence[Any]) -> list[Any]:
        return [function(*row) for row in zip(*columns, strict=True)]

    @functools.cache
    def compiled(*signature: Any) -> Any:
        return tf.function(mapped, jit_compile=True, autograph=False)

    def run(firsts: Tensors, *others: Sequence[Any]) -> list[Any]:
        if firsts[0].shape.num_elements() < _FEWEST_TO_FUSE or tf.executing_eagerly():
            return mapped(firsts, *others)
        return compiled(firsts[0].dtype, *(tuple(t.shape) for t in firsts))(firsts, *others)

    return run


def raw_scale_of(scale: Any) -> np.ndarray:
    """The inverse of the softplus."""
    return scale + np.log(-np.expm1(-np.asarray(scale)))


@tf.custom_gradient
def scales(*raws: tf.Tensor) -> Any:
    return _scales(raws), lambda *upstream: _scale_gradients(raws, upstream)


@tf.custom_gradient
def variances(*raws: tf.Tensor) -> Any:
    return _variances(raws), lambda *upstream: _variance_gradients(raws, upstream)


@tf.custom_gradient
def perturb(mean: tf.Tensor, variance: tf.Tensor, standard: tf.Tensor) -> Any:
    """`mean + sqrt(variance) * standard`, with a finite gradient where the variance is zero."""
    ratio = standard * tf.math.rsqrt(tf.maximum(variance, _SMALLEST_VARIANCE))

    def gradient(upstream: tf.Tensor) -> Any:
        if not tf.executing_eagerly() and tensorflow_internals.count_tapes([mean]):
            warn(
                "The loss reads gradients of a mean-field layer's outputs, which its local "
                "estimator gets wrong. Give the layers `estimator='sampling'`."
            )
        return upstream, 0.5 * upstream * ratio, None

    return mean + tf.nn.relu(variance) * ratio, gradient


@_fused
def held_draws(mean: tf.Tensor, raw: tf.Tensor, key: tf.Tensor, stream: int) -> tf.Tensor:
    """The weights that a `noise` key determines: the same in eager, graph and XLA execution."""
    return mean + _scale(raw) * noise.normal(mean.shape, key, stream, mean.dtype)


def kl(
    means: Tensors,
    raws: Tensors,
    their_priors: Sequence[Any],
    standard_like: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """KL(q || prior) in nats; without a closed form, an unbiased estimate from one sample."""
    if all(map(is_plain_normal, their_priors)):
        return _kl_to_normals(means, raws, [prior.scale for prior in their_priors])
    terms = []
    for mean, raw, prior in zip(means, raws, their_priors, strict=True):
        floored = tf.maximum(raw, _LOWEST_RAW)
        q, p = tfd.Normal(mean, tf.nn.softplus(floored)), prior.distribution(mean.dtype)
        try:
            each = tfd.kl_divergence(q, p)
        except NotImplementedError:
            each = -q.entropy() - p.log_prob(mean + q.scale * standard_like(mean))
        # The KL holds -log(scale), which is -raw below the floor. This adds what flooring cut off.
        terms.append(tf.reduce_sum(each + (floored - raw)))
    return tf.add_n(terms)


def _kl_to_normals(means: Tensors, raws: Tensors, prior_scales: list[float]) -> tf.Tensor:
    @tf.custom_gradient
    def total(means: Tensors, raws: Tensors) -> Any:
        def gradient(upstream: tf.Tensor) -> Any:
            pairs = _kl_gradients(means, raws, prior_scales, [upstream] * len(means))
            return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        return tf.add_n(_kl_values(means, raws, prior_scales)), gradient

    return total(means, raws)


def _scale(raw: tf.Tensor) -> tf.Tensor:
    raw = tf.maximum(raw, _LOWEST_RAW)
    if raw.dtype != tf.float32 or not compiling.is_in_xla():
        return tf.nn.softplus(raw)
    # XLA's log1p is slow. log1p(e) = 2 atanh(z) with z <= 1/3, where seven terms are exact.
    small = tf.exp(-tf.abs(raw))
    z = small / (2 + small)
    return tf.nn.relu(raw) + z * tf.math.polyval([2 / n for n in range(13, 0, -2)], z * z)


def _slope(raw: tf.Tensor) -> tf.Tensor:
    """The softplus's derivative."""
    return 1 / (1 + tf.exp(-tf.maximum(raw, _LOWEST_RAW)))


_scales = _fused(_scale)


@_fused
def _scale_gradients(raw: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    return upstream * _slope(raw)


@_fused
def _variances(raw: tf.Tensor) -> tf.Tensor:
    return tf.square(_scale(raw))


@_fused
def _variance_gradients(raw: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    return 2 * upstream * _scale(raw) * _slope(raw)


@_fused
def _kl_values(mean: tf.Tensor, raw: tf.Tensor, prior_scale: float) -> tf.Tensor:
    ratio = _scale(raw) * (1 / prior_scale)
    log_ratio = tf.math.log(ratio) + tf.minimum(raw - _LOWEST_RAW, 0)
    spread = tf.square(mean * (1 / prior_scale)) + tf.square(ratio)
    return tf.reduce_sum(0.5 * (spread - 1) - log_ratio)


@_fused
def _kl_gradients(mean: tf.Tensor, raw: tf.Tensor, prior_scale: float, upstream: tf.Tensor) -> Any:
    scale, precision = _scale(raw), prior_scale**-2
    return upstream * precision * mean, upstream * (scale * precision - 1 / scale) * _slope(raw)
