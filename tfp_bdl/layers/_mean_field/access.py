"""The internals of a mean-field layer that the initialisers use.

They are functions because methods without an underscore would be public API. Inputs and outputs
have their channels last, and outputs are taken before the activation.
"""

# ruff: noqa: SLF001

import numpy as np

from tfp_bdl._base.types import Tensor
from tfp_bdl.layers._mean_field import estimators
from tfp_bdl.layers._mean_field.base import MeanFieldLayer
from tfp_bdl.layers._mean_field.factorised import Gaussian, GaussianLayer
from tfp_bdl.layers._mean_field.fresh_noise import Noise


def gaussians_of(layer: GaussianLayer) -> dict[str, Gaussian]:
    """By name: of a linear map, the `"kernel"`, and the `"bias"` if there is one."""
    return layer._gaussians()


def outputs_at_mean(layer: MeanFieldLayer, inputs: Tensor) -> Tensor:
    return estimators.affine(layer._linear, inputs, *layer._read_weights().means)


def sampled_outputs(layer: MeanFieldLayer, inputs: Tensor, key: Tensor) -> Tensor:
    """By local reparameterisation, without moving the layer's own stream of noise."""
    return estimators.local(layer._linear, inputs, layer._read_weights(), Noise(key))


def patches_of(layer: MeanFieldLayer, inputs: np.ndarray) -> np.ndarray:
    """A view `[examples, *positions, *kernel_size, channels]` of what each output reads."""
    return layer._patches(inputs)
