"""Ways to sample `linear(inputs, kernel) + bias` under a factorised Gaussian.

Tensors have their channels last. Each estimator returns a sample for every example of the batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfp_bdl._backend import keras_internals, probes, tensorflow_internals
from tfp_bdl.layers._mean_field import gaussian
from tfp_bdl.layers._mean_field.fresh_noise import Noise

Linear = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Weights(NamedTuple):
    """Means and raw scales. A linear map has the kernel's, and then perhaps the bias's."""

    means: list[tf.Tensor]
    raws: list[tf.Tensor]


def affine(
    linear: Linear, inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor | None = None
) -> tf.Tensor:
    outputs = linear(inputs, tf.cast(kernel, inputs.dtype))
    return outputs if bias is None else tf.nn.bias_add(outputs, tf.cast(bias, inputs.dtype))


def local(linear: Linear, inputs: tf.Tensor, weights: Weights, noise: Noise) -> tf.Tensor:
    """Each output from its own Gaussian (Kingma et al. 2015)."""
    wide = tf.float32 if inputs.dtype == tf.float16 else inputs.dtype  # Variances would underflow.
    mean = tf.cast(affine(linear, inputs, *weights.means), wide)
    variance = affine(linear, tf.square(tf.cast(inputs, wide)), *gaussian.variances(*weights.raws))
    return tf.cast(gaussian.perturb(mean, variance, noise.normal(mean)), inputs.dtype)


def flipout(linear: Linear, inputs: tf.Tensor, weights: Weights, noise: Noise) -> tf.Tensor:
    """One perturbation for the batch, its signs flipped for each example (Wen et al. 2018)."""
    flipped = inputs * noise.signs(inputs, stream=2)
    change = affine(linear, flipped, *_perturbations(weights, noise))
    return affine(linear, inputs, *weights.means) + change * noise.signs(change, stream=3)


def sampling(linear: Linear, inputs: tf.Tensor, weights: Weights, noise: Noise) -> tf.Tensor:
    """One sample of the weights for the whole batch (Blundell et al. 2015)."""
    return affine(linear, inputs, *sampled_weights(weights, noise))


def held(linear: Linear, inputs: tf.Tensor, weights: Weights, key: tf.Tensor) -> tf.Tensor:
    """With the weights that `key` determines, for every example: one draw of a `Posterior`."""
    return affine(linear, inputs, *held_weights(weights, key))


def sampled_weights(weights: Weights, noise: Noise) -> list[tf.Tensor]:
    return list(map(tf.add, weights.means, _perturbations(weights, noise)))


def held_weights(weights: Weights, key: tf.Tensor) -> list[tf.Tensor]:
    streams = list(range(len(weights.means)))
    return gaussian.held_draws(*weights, [key] * len(streams), streams)


BY_NAME = {"local": local, "flipout": flipout, "sampling": sampling}


def may_be_differentiated(inputs: tf.Tensor, weights: Weights) -> bool:
    """Whether a tape may take gradients in the inputs, as in a physics-informed loss.

    `local` has the right distribution at each input, but is no function of it that any weights
    give, so its slope is wrong. Training has one tape of its own.
    """
    if keras_internals.is_training() or probes.is_in_train_step():
        return tensorflow_internals.count_tapes([inputs, *weights.means]) > 1
    return tensorflow_internals.count_tapes([inputs]) > 0


def _perturbations(weights: Weights, noise: Noise) -> list[tf.Tensor]:
    scales = gaussian.scales(*weights.raws)
    return [scale * noise.normal(scale, stream) for stream, scale in enumerate(scales)]
