"""Factorised Gaussians over a layer's weights, held as means and raw scales.

Unfused, the softplus, its logarithm and their gradients cost more than a dense layer's matrix
products. So on TensorFlow each has its gradient written out and, for a large kernel, is compiled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfp_bdl._backend import autodiff, compiling, fitting, ops
from tfp_bdl._base.types import Tensor
from tfp_bdl._numerics import noise
from tfp_bdl.priors._families import is_plain_normal, kl_from_normal, log_densities

# Below this, softplus(raw) is exp(raw) to 13 digits; far below, it underflows.
_LOWEST_RAW = -30.0
_SMALLEST_VARIANCE = 1e-20

Tensors = Sequence[Tensor]


def raw_scale_of(scale: Any) -> np.ndarray:
    """The inverse of the softplus."""
    return scale + np.log(-np.expm1(-np.asarray(scale)))


@autodiff.written_out
def scales(*raws: Tensor) -> Any:
    return _scales(raws), lambda *upstream: _scale_gradients(raws, upstream)


@autodiff.written_out
def variances(*raws: Tensor) -> Any:
    return _variances(raws), lambda *upstream: _variance_gradients(raws, upstream)


@autodiff.written_out
def perturb(mean: Tensor, variance: Tensor, standard: Tensor) -> Any:
    """`mean + sqrt(variance) * standard`, with a finite gradient where the variance is zero."""
    ratio = standard * ops.rsqrt(ops.maximum(variance, _SMALLEST_VARIANCE))

    def gradient(upstream: Tensor) -> Any:
        # `tf.gradients` uses no tape, so the layer could not see it coming.
        if not ops.has_value(mean) and _is_read_by_the_model(mean):
            raise ValueError(
                "The model reads gradients of a mean-field layer's outputs, which its local "
                "estimator gets wrong. Take them with a `tf.GradientTape`, or give the layers "
                "`estimator='sampling'`."
            )
        return upstream, 0.5 * upstream * ratio, None

    return mean + ops.relu(variance) * ratio, gradient


@compiling.fused
def held_draws(mean: Tensor, raw: Tensor, key: Tensor, stream: int) -> Tensor:
    """The weights that a `noise` key determines: the same on both backends, compiled or not."""
    return mean + _scale(raw) * noise.normal(mean.shape, key, stream, mean.dtype)


def kl(
    means: Tensors,
    raws: Tensors,
    their_priors: Sequence[Any],
    standard_like: Callable[[Tensor], Tensor],
) -> Tensor:
    """KL(q || prior) in nats; without a closed form, an unbiased estimate from one sample."""
    if all(map(is_plain_normal, their_priors)):
        return _kl_to_normals(means, raws, [prior.scale for prior in their_priors])
    terms = []
    for mean, raw, prior in zip(means, raws, their_priors, strict=True):
        floored = ops.maximum(raw, _LOWEST_RAW)
        scale = ops.softplus(floored)
        if (each := kl_from_normal(prior, mean, scale)) is None:
            entropy = ops.log(scale) + 0.5 * math.log(2 * math.pi * math.e)
            each = -entropy - log_densities(prior, mean + scale * standard_like(mean))
        # The KL holds -log(scale), which is -raw below the floor. This adds what flooring cut off.
        terms.append(ops.sum(each + (floored - raw)))
    return ops.add_n(terms)


def _kl_to_normals(means: Tensors, raws: Tensors, prior_scales: list[float]) -> Tensor:
    @autodiff.written_out
    def total(means: Tensors, raws: Tensors) -> Any:
        def gradient(upstream: Tensor) -> Any:
            pairs = _kl_gradients(means, raws, prior_scales, [upstream] * len(means))
            return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        return ops.add_n(_kl_values(means, raws, prior_scales)), gradient

    return total(means, raws)


def _is_read_by_the_model(mean: Tensor) -> bool:
    """Of a gradient being taken. A training step's own comes after its tape has stopped."""
    return not fitting.is_in_train_step() or bool(autodiff.count_watchers([mean]))


def _scale(raw: Tensor) -> Tensor:
    return compiling.softplus(ops.maximum(raw, _LOWEST_RAW))


def _slope(raw: Tensor) -> Tensor:
    """The softplus's derivative."""
    return 1 / (1 + ops.exp(-ops.maximum(raw, _LOWEST_RAW)))


_scales = compiling.fused(_scale)


@compiling.fused
def _scale_gradients(raw: Tensor, upstream: Tensor) -> Tensor:
    return upstream * _slope(raw)


@compiling.fused
def _variances(raw: Tensor) -> Tensor:
    return ops.square(_scale(raw))


@compiling.fused
def _variance_gradients(raw: Tensor, upstream: Tensor) -> Tensor:
    return 2 * upstream * _scale(raw) * _slope(raw)


@compiling.fused
def _kl_values(mean: Tensor, raw: Tensor, prior_scale: float) -> Tensor:
    ratio = _scale(raw) * (1 / prior_scale)
    log_ratio = ops.log(ratio) + ops.minimum(raw - _LOWEST_RAW, 0)
    spread = ops.square(mean * (1 / prior_scale)) + ops.square(ratio)
    return ops.sum(0.5 * (spread - 1) - log_ratio)


@compiling.fused
def _kl_gradients(mean: Tensor, raw: Tensor, prior_scale: float, upstream: Tensor) -> Any:
    scale, precision = _scale(raw), prior_scale**-2
    return upstream * precision * mean, upstream * (scale * precision - 1 / scale) * _slope(raw)
