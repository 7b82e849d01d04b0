"""Ways to sample `linear(inputs, kernel) + bias` under a factorised Gaussian.

Tensors have their channels last. Each estimator returns a sample for every example of the batch.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from tfp_bdl._backend import autodiff, fitting, ops
from tfp_bdl._base.types import Tensor
from tfp_bdl.layers._mean_field import gaussian
from tfp_bdl.layers._mean_field.fresh_noise import Noise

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
    variance = affine(
        linear, ops.square(ops.cast(inputs, wide)), *gaussian.variances(*weights.raws)
    )
    return ops.cast(gaussian.perturb(mean, variance, noise.normal(mean)), inputs.dtype)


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
    return gaussian.held_draws(*weights, [key] * len(streams), streams)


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
    scales = gaussian.scales(*weights.raws)
    return [scale * noise.normal(scale, stream) for stream, scale in enumerate(scales)]
