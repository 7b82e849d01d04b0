"""An SDE-BNN for regression, whose posterior is narrow at the data and wide away from them."""

from typing import Any

import keras

from tfp_bdl._base import checks
from tfp_bdl.layers._sde.layer import SDEBNN

# The first layer's weights are this large, and scaled down after. Their noise then hardly blurs it.
_FIRST_SCALE = 30.0
# How far the noise moves the state. The inputs are part of it, and must stay recognisable.
_TRAVEL = 0.07
# How far it would move it through one sine, at sigma = 1. Measured, as is the next.
_UNIT_TRAVEL = 0.25
# The prior shrinks the frequencies by exp(-t), and so in effect by this.
_SHRINKAGE = 0.6


def sde_regressor(
    num_features: int,
    num_outputs: int = 1,
    *,
    num_data: int,
    units: int = 64,
    length_scale: float = 0.6,
    sigma: float = 1.0,
    seed: int | None = None,
    **options: Any,
) -> keras.Model:
    """A regression network of one `SDEBNN` block, for standardised inputs and targets.

    The dynamics have one hidden layer of sines, so the prior is near a Gaussian process with a
    squared-exponential kernel. The outputs are padded features of the state, times a constant: a
    head that was learned would shrink, and with it the prior. w(0) is fixed too, or the prior's
    mean would fit the data at no cost in KL, and be anything between them. So only the drift is
    trained, which is standardised.

    Like such a process, it suits few features. It needs some thousands of steps of Adam, at a rate
    near 0.01 that decays.

    Args:
        num_features: The size of an input.
        num_outputs: The size of an output.
        num_data: The number of training examples.
        units: The hidden width.
        length_scale: How far apart inputs are, in each feature, before the prior lets their outputs
            differ.
        sigma: About the prior's standard deviation of an output.
        seed: Sets the first weights and the paths.
        **options: The other keywords of `SDEBNN`, such as `num_steps` and `drift`.

    Returns:
        An uncompiled model from `[examples, num_features]` to `[examples, num_outputs]`.
    """
    features = checks.integer("num_features", num_features)
    outputs, seed = checks.integer("num_outputs", num_outputs), checks.seed(seed)
    frequency = 1 / (_SHRINKAGE * checks.positive("length_scale", length_scale) * features**0.5)
    dynamics = _sine_dynamics(features + outputs, checks.integer("units", units), frequency, seed)
    dynamics.trainable = False
    options = {"standardize": True, "sigma": sigma, "seed": seed} | options
    inputs = keras.Input((features,))
    state = SDEBNN(dynamics, num_data=num_data, augment=outputs, **options)(inputs)
    return keras.Model(inputs, state[:, features:] / _TRAVEL)


def _sine_dynamics(size: int, units: int, frequency: float, seed: int) -> keras.Model:
    def start(offset: int, scale: float) -> keras.Initializer:
        return keras.initializers.RandomNormal(0, scale, seed=(seed + offset) % (2**31 - 1))

    kernel, phases = start(101, _FIRST_SCALE), start(102, 3 * _FIRST_SCALE / frequency)
    state = keras.Input((size,))
    angles = keras.layers.Dense(units, kernel_initializer=kernel, bias_initializer=phases)(state)
    hidden = keras.ops.sin(angles * (frequency / _FIRST_SCALE))
    rates = keras.layers.Dense(size, kernel_initializer="zeros")(hidden)
    return keras.Model(state, rates * (_TRAVEL / _UNIT_TRAVEL / units**0.5))
