"""The mathematics of factorised Gaussians over weights: sampling from them, and their KL.

A weight has a mean and a raw scale, whose softplus is its standard deviation. Unfused, the
softplus, its logarithm and their gradients cost more than a dense layer's matrix products. So on
TensorFlow each has its gradient written out and, for a large kernel, is compiled.

The estimators sample `linear(inputs, kernel) + bias` for every example of a batch. Their tensors
have the channels last.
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

# Below this, softplus(raw) is exp(raw) to 13 digits; far below, it underflows.
_LOWEST_RAW = -30.0
_SMALLEST_VARIANCE = 1e-20

_fresh_normal = randomness.ScaledNormal(noise.normal)

Linear = Callable[[Tensor, Tensor], Tensor]


class Weights(NamedTuple):
    """Means and raw scales. A linear map has its kernel's, and then its bias's if it has one."""

    means: list[Tensor]
    raws: list[Tensor]


@dataclasses.dataclass(frozen=True)
class Noise:
    """A training step's noise: independent streams from a `uint32[2]` key.

    `gain` is 1, or 0 to stay at the means.
    """

    key: Tensor
    gain: Any = 1.0

    def normal(self, like: Tensor, stream: int = 0) -> Tensor:
        """Standard normal draws times the gain, with the shape and type of `like`."""
        return _fresh_normal(like, self.key, stream, self.gain)

    def signs(self, like: Tensor, stream: int) -> Tensor:
        """A random sign for each example and channel of `like`."""
        first_position = like[(slice(None), *[slice(1)] * (like.ndim - 2))]
        is_negative = self.normal(ops.stop_gradient(first_position), stream) < 0
        return ops.cast(is_negative, like.dtype) * 2 - 1


def raw_scale_of(scale: Any) -> np.ndarray:
    """The inverse of the softplus."""
    return scale + np.log(-np.expm1(-np.asarray(scale)))


def sampled_weights(weights: Weights, noise: Noise) -> list[Tensor]:
    """A sample of the weights for one training step."""
    return list(map(operator.add, weights.means, _perturbations(weights, noise)))


def weights_of_draw(weights: Weights, key: Tensor) -> list[Tensor]:
    """The weights of a `Posterior`'s draw: the same on both backends, compiled or not."""
    streams = list(range(len(weights.means)))
    return _weights_of_draw(*weights, [key] * len(streams), streams)


def affine(linear: Linear, inputs: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = linear(inputs, ops.cast(kernel, inputs.dtype))
    return outputs if bias is None else ops.add_bias(outputs, ops.cast(bias, inputs.dtype))


def local(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """Draws each output from its own Gaussian (Kingma et al. 2015)."""
    dtype = "float32" if inputs.dtype == "float16" else inputs.dtype  # Variances would underflow.
    mean = ops.cast(affine(linear, inputs, *weights.means), dtype)
    variance = affine(linear, ops.square(ops.cast(inputs, dtype)), *_variances(*weights.raws))
    return ops.cast(_perturb(mean, variance, noise.normal(mean)), inputs.dtype)


def flipout(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """Draws one perturbation for the batch, and random signs for each example (Wen et al. 2018)."""
    flipped = inputs * noise.signs(inputs, stream=2)
    change = affine(linear, flipped, *_perturbations(weights, noise))
    return affine(linear, inputs, *weights.means) + change * noise.signs(change, stream=3)


def sampling(linear: Linear, inputs: Tensor, weights: Weights, noise: Noise) -> Tensor:
    """Draws one set of weights for the whole batch (Blundell et al. 2015)."""
    return affine(linear, inputs, *sampled_weights(weights, noise))


ESTIMATORS = {"local": local, "flipout": flipout, "sampling": sampling}


def may_be_differentiated(inputs: Tensor, weights: Weights) -> bool:
    """Whether a gradient may be taken with respect to the inputs, as in a physics-informed loss.

    `local` gives the right distribution at each input, but its outputs are not those of any one
    set of weights, so their slope is wrong. A traced function cannot see the gradients that its
    caller takes, unless the function is a step of Keras's. A training step always takes one
    gradient, with respect to the weights.
    """
    is_traced = not ops.has_value(inputs)
    if is_traced and not fitting.is_in_trace_of_step(inputs):
        return True
    if not fitting.is_in_train_step():
        return autodiff.count_gradients([inputs]) > 0
    watched = weights.means, [inputs, *weights.means]
    return any(autodiff.count_gradients(tensors) != 1 for tensors in watched)


def kl(weights: Weights, priors: Sequence[Any], fresh_key: Callable[[], Tensor]) -> Tensor:
    """KL(q || prior) in nats. Without a closed form it is an unbiased estimate from one sample."""
    if all(map(is_plain_normal, priors)):
        return _kl_to_normals(weights, [prior.scale for prior in priors])
    terms = []
    for mean, raw, prior in zip(*weights, priors, strict=True):
        floored = ops.maximum(raw, _LOWEST_RAW)
        scale = ops.softplus(floored)
        if (each := kl_from_normal(prior, mean, scale)) is None:
            entropy = ops.log(scale) + 0.5 * math.log(2 * math.pi * math.e)
            each = -entropy - log_densities(prior, mean + scale * Noise(fresh_key()).normal(mean))
        # The KL holds -log(scale), which is -raw below the floor. This adds what flooring cut off.
        terms.append(ops.sum(each + (floored - raw)))
    return ops.add_n(terms)


def _kl_to_normals(weights: Weights, prior_scales: list[float]) -> Tensor:
    @autodiff.with_custom_gradient
    def total(means: list[Tensor], raws: list[Tensor]) -> Any:
        def gradient(upstream: Tensor) -> Any:
            pairs = _kl_gradients(means, raws, prior_scales, [upstream] * len(means))
            return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        return ops.add_n(_kl_values(means, raws, prior_scales)), gradient

    return total(*weights)


def _perturbations(weights: Weights, noise: Noise) -> list[Tensor]:
    scales = _scales(*weights.raws)
    return [scale * noise.normal(scale, stream) for stream, scale in enumerate(scales)]


@autodiff.with_custom_gradient
def _perturb(mean: Tensor, variance: Tensor, standard: Tensor) -> Any:
    """`mean + sqrt(variance) * standard`, with a finite gradient where the variance is zero."""
    ratio = standard * ops.rsqrt(ops.maximum(variance, _SMALLEST_VARIANCE))

    def gradient(upstream: Tensor) -> Any:
        # `tf.gradients` uses no tape, so `may_be_differentiated` could not foresee it. A training
        # step's own gradient differs: it is taken after the step's tape has stopped.
        is_traced = not ops.has_value(mean)
        if is_traced and (not fitting.is_in_train_step() or autodiff.count_gradients([mean])):
            raise ValueError(
                "The model reads gradients of a mean-field layer's outputs, which the local "
                "estimator gets wrong. Take them with a `tf.GradientTape`, or give the layers "
                "`estimator='sampling'`."
            )
        return upstream, 0.5 * upstream * ratio, None

    return mean + ops.relu(variance) * ratio, gradient


@autodiff.with_custom_gradient
def _scales(*raws: Tensor) -> Any:
    return _scale_values(raws), lambda *upstream: _scale_gradients(raws, upstream)


@autodiff.with_custom_gradient
def _variances(*raws: Tensor) -> Any:
    return _variance_values(raws), lambda *upstream: _variance_gradients(raws, upstream)


def _scale(raw: Tensor) -> Tensor:
    return compiling.softplus(ops.maximum(raw, _LOWEST_RAW))


def _slope(raw: Tensor) -> Tensor:
    """The derivative of the softplus."""
    return 1 / (1 + ops.exp(-ops.maximum(raw, _LOWEST_RAW)))


# Each function below is written for one variable. `fused` maps it over lists of variables.
_scale_values = compiling.map_fused(_scale)


@compiling.map_fused
def _scale_gradients(raw: Tensor, upstream: Tensor) -> Tensor:
    return upstream * _slope(raw)


@compiling.map_fused
def _variance_values(raw: Tensor) -> Tensor:
    return ops.square(_scale(raw))


@compiling.map_fused
def _variance_gradients(raw: Tensor, upstream: Tensor) -> Tensor:
    return 2 * upstream * _scale(raw) * _slope(raw)


@compiling.map_fused
def _kl_values(mean: Tensor, raw: Tensor, prior_scale: float) -> Tensor:
    ratio = _scale(raw) * (1 / prior_scale)
    log_ratio = ops.log(ratio) + ops.minimum(raw - _LOWEST_RAW, 0)
    spread = ops.square(mean * (1 / prior_scale)) + ops.square(ratio)
    return ops.sum(0.5 * (spread - 1) - log_ratio)


@compiling.map_fused
def _kl_gradients(mean: Tensor, raw: Tensor, prior_scale: float, upstream: Tensor) -> Any:
    scale, precision = _scale(raw), prior_scale**-2
    return upstream * precision * mean, upstream * (scale * precision - 1 / scale) * _slope(raw)


@compiling.map_fused
def _weights_of_draw(mean: Tensor, raw: Tensor, key: Tensor, stream: int) -> Tensor:
    return mean + _scale(raw) * noise.normal(mean.shape, key, stream, mean.dtype)
