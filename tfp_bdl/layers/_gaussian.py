"""Factorised Gaussians over a layer's weights, held as means and raw scales.

Unfused, the softplus, its logarithm and their gradients cost more than a dense layer's matrix
products. So on TensorFlow each has its gradient written out and, for a large kernel, is compiled.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfp_bdl._backend import autodiff, compiling, noise, ops, randomness
from tfp_bdl._base import Tensor
from tfp_bdl._keras import fitting
from tfp_bdl.priors import is_plain_normal, kl_from_normal, log_densities

# MERGED gaussian


# Below this, softplus(raw) is exp(raw) to 13 digits; far below, it underflows.
_LOWEST_RAW = -30.0
_SMALLEST_VARIANCE = 1e-20

Tensors = Sequence[Tensor]


def raw_scale_of(scale: Any) -> np.ndarray:
    """The inverse of the softplus."""
    return scale + np.log(-np.expm1(-np.asarray(scale)))


@autodiff.written_out
def scales_from_raw(*raws: Tensor) -> Any:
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


# MERGED fresh_noise:
# The noise of a training step, for tensors whose shapes vary from call to call.


_fresh = randomness.Fresh(noise.normal)


@dataclasses.dataclass(frozen=True)
class Noise:
    """Independent streams from a `uint32[2]` key. `gain` is 1, or 0 to stay at the means."""

    key: Tensor
    gain: Any = 1.0

    def normal(self, like: Tensor, stream: int = 0) -> Tensor:
        """Standard normal draws times the gain, with the shape and type of `like`."""
        return _fresh(like, self.key, stream, self.gain)

    def signs(self, like: Tensor, stream: int) -> Tensor:
        """One for each example and channel of `like`."""
        first_position = like[(slice(None), *[slice(1)] * (like.ndim - 2))]
        return (
            ops.cast(self.normal(ops.stop_gradient(first_position), stream) < 0, like.dtype) * 2 - 1
        )


# MERGED estimators:
# Ways to sample `linear(inputs, kernel) + bias` under a factorised Gaussian.
#
# Tensors have their channels last. Each estimator returns a sample for every example of the batch.


Linear = Callable[[Tensor, Tensor], Tensor]


class Weights(NamedTuple):
    """Means and raw scales. A linear map has the kernel's, and then perhaps the bias's."""

    means: list[Tensor]
    raws: list[Tensor]


def affine(linear: Linear, inputs: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = linear(inputs, ops.cast(kernel, inputs.dtype))
    return outputs if bias is None else ops.add_bias(outputs, ops.cast(bias, inputs.dtype))


def local(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """Each output from its own Gaussian (Kingma et al. 2015)."""
    wide = "float32" if inputs.dtype == "float16" else inputs.dtype  # Variances would underflow.
    mean = ops.cast(affine(linear, inputs, *weights.means), wide)
    variance = affine(linear, ops.square(ops.cast(inputs, wide)), *variances(*weights.raws))
    return ops.cast(perturb(mean, variance, noise.normal(mean)), inputs.dtype)


def flipout(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """One perturbation for the batch, its signs flipped for each example (Wen et al. 2018)."""
    flipped = inputs * noise.signs(inputs, stream=2)
    change = affine(linear, flipped, *_perturbations(weights, noise))
    return affine(linear, inputs, *weights.means) + change * noise.signs(change, stream=3)


def sampling(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """One sample of the weights for the whole batch (Blundell et al. 2015)."""
    return affine(linear, inputs, *sampled_weights(weights, noise))


def held(linear: Linear, inputs: Tensor, weights: Weights, key: Tensor) -> Tensor:
    """With the weights that `key` determines, for every example: one draw of a `Posterior`."""
    return affine(linear, inputs, *held_weights(weights, key))


def sampled_weights(weights: Weights, noise: Noise) -> list[Tensor]:
    return list(map(operator.add, weights.means, _perturbations(weights, noise)))


def held_weights(weights: Weights, key: Tensor) -> list[Tensor]:
    streams = list(range(len(weights.means)))
    return held_draws(*weights, [key] * len(streams), streams)


BY_NAME = {"local": local, "flipout": flipout, "sampling": sampling}


def may_be_differentiated(inputs: Tensor, weights: Weights) -> bool:
    """Whether a gradient may be taken in the inputs, as in a physics-informed loss.

    `local` has the right distribution at each input, but is no function of it that any weights
    give, so its slope is wrong. A traced function cannot see the gradients that its caller takes,
    unless it is a step of Keras's. A training step takes one of its own, in the weights.
    """
    is_traced = not ops.has_value(inputs)
    if is_traced and not fitting.is_in_trace_of_step(inputs):
        return True
    if not fitting.is_in_train_step():
        return autodiff.count_watchers([inputs]) > 0
    watched = weights.means, [inputs, *weights.means]
    return any(autodiff.count_watchers(tensors) != 1 for tensors in watched)


def _perturbations(weights: Weights, noise: Noise) -> list[Tensor]:
    scales = scales_from_raw(*weights.raws)
    return [scale * noise.normal(scale, stream) for stream, scale in enumerate(scales)]
