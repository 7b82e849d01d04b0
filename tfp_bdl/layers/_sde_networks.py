"""Ready-made networks for `SDEBNN`: two kinds of dynamics, a classifier and a regressor."""

from collections.abc import Sequence
from typing import Any

import keras

from tfp_bdl import priors
from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, checks
from tfp_bdl.layers._mean_field_linear import MeanFieldDense
from tfp_bdl.layers._sde_layer import SDEBNN
from tfp_bdl.layers._variational import Activation

# In the classifier, the prior's standard deviation of a logit, for features of unit size.
_LOGIT_SCALE = 4.0
# In the regressor, the first layer's weights are this large, and its outputs are scaled back down.
# The weights' noise then hardly changes that layer.
_FIRST_SCALE = 30.0
# How far the noise moves the regressor's state. The inputs are part of it, so this must be small.
_DISPLACEMENT = 0.07
# How far the noise would move the state through one sine unit at sigma = 1, as measured.
_UNIT_DISPLACEMENT = 0.25
# The prior shrinks the frequencies by exp(-t). This is the overall effect, as measured.
_SHRINKAGE = 0.6


def dense_dynamics(
    features: int, *, units: Sequence[int] = (64, 64), activation: Activation = "swish"
) -> keras.Model:
    """Dynamics for an `SDEBNN` on vectors: an MLP, each of whose layers also sees the time.

    Args:
        features: The state's size: the inputs' features plus the layer's `augment`.
        units: The hidden widths.
        activation: The activation of the hidden layers.

    Returns:
        A model from `(state, time)` to the state's rate of change.
    """
    state, time = keras.Input((checks.integer("features", features),)), keras.Input((1,))
    hidden = state
    for width in units:
        layer = keras.layers.Dense(checks.integer("units", width), activation)
        hidden = layer(AppendTime()(hidden, time))
    return keras.Model([state, time], keras.layers.Dense(features)(AppendTime()(hidden, time)))


def conv_dynamics(
    state_shape: Sequence[int], *, filters: int = 64, activation: Activation = "softplus"
) -> keras.Model:
    """Dynamics for an `SDEBNN` on images: four 3x3 convolutions.

    The middle two convolutions halve and restore the resolution. Each one gets the time as one more
    channel. The last one starts at zero, so a block starts near the identity.

    Args:
        state_shape: Height, width and channels, the layer's `augment` included.
        filters: The number of hidden channels.
        activation: The activation of the hidden layers.

    Returns:
        A model from `(state, time)` to the state's rate of change.
    """
    height, width, channels = _check_image("state_shape", state_shape)
    state, time = keras.Input((height, width, channels)), keras.Input((1,))
    filters = checks.integer("filters", filters)
    options = {"kernel_size": 3, "padding": "same", "data_format": "channels_last"}
    hidden, plain, transposed = state, keras.layers.Conv2D, keras.layers.Conv2DTranspose
    for kind, strides in ((plain, 1), (plain, 2), (transposed, 2)):
        # Twice Glorot's scale, because the prior shrinks every weight by exp(-t).
        start = keras.initializers.VarianceScaling(4.0, "fan_avg", "uniform")
        layer = kind(
            filters, strides=strides, activation=activation, kernel_initializer=start, **options
        )
        hidden = layer(AppendTime()(hidden, time))
    if height % 2 or width % 2:
        hidden = keras.layers.Cropping2D(_odd_edges(state), "channels_last")(hidden)
    last = keras.layers.Conv2D(channels, kernel_initializer="zeros", **options)
    return keras.Model([state, time], last(AppendTime()(hidden, time)))


def sde_classifier(
    input_shape: Sequence[int],
    num_classes: int,
    *,
    num_data: int,
    blocks: Sequence[int] = (2, 2, 2),
    filters: int = 64,
    activation: Activation = "softplus",
    augment: int = 2,
    head: str = "mean_field",
    head_activation: Activation = None,
    drift: Sequence[int] = (2, 64, 2),
    sigma: float = 0.1,
    num_steps: int = 20,
    random_steps: bool = True,
    gradient: str = "backprop",
    kl_estimator: str = "stl",
    kl_weight: float = 1.0,
    method: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    **kwargs: Any,
) -> keras.Model:
    """An image classifier: `SDEBNN` blocks at several scales, and a mean-field head.

    Between scales, each 2x2 patch is folded into channels. Each block has `conv_dynamics` and an
    SDE of its own.

    Xu, Chen, Li & Duvenaud 2022, [Infinitely Deep Bayesian Neural Networks with Stochastic
    Differential Equations](https://arxiv.org/abs/2102.06559).

    Args:
        input_shape: Height, width and channels.
        num_classes: The number of logits.
        num_data: The number of training examples.
        blocks: How many blocks each scale has, from the finest. A 0 skips a scale, so `(0, 0, 1)`
            is the cheapest with three.
        filters: The number of hidden channels in each block's dynamics.
        activation: The activation of the dynamics' hidden layers.
        augment: How many zero channels the first block appends.
        head: `"mean_field"` gives the last layer a posterior too, as in the paper. `"dense"` makes
            it a point estimate. It then learns to cancel the blocks' noise, so the draws differ
            little on unfamiliar images.
        head_activation: An activation that is applied to the last state, before the head.
        drift: The hidden widths of each block's drift network.
        sigma: The weights' diffusion. 0 gives the same network with no noise and no KL.
        num_steps: The number of fixed steps in each block.
        random_steps: Whether training takes random grids of steps. `SDEBNN` says why it should.
        gradient: `"backprop"`, `"adjoint"` or `"reversible"`. `SDEBNN` compares them.
        kl_estimator: `"standard"`, `"full"` or `"stl"`. `SDEBNN` compares them.
        kl_weight: The factor on the KL of each block, and of the head; 1 gives the ELBO.
        method: `"euler"`, `"shark"` or `"reversible_heun"`. By default Euler; ShARK if the steps
            are adaptive; and reversible Heun for `gradient="reversible"`.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive, and `num_steps` is
            not used.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; 4,096 by default. Fixed steps ignore it.
        seed: The first block's seed. Each later block's is one higher.
        **kwargs: Keywords of `keras.Layer` for every block, such as `dtype` and `trainable`.

    Returns:
        An uncompiled model from images to logits.
    """
    options: dict[str, Any] = {"sigma": sigma, "kl_estimator": kl_estimator, "kl_weight": kl_weight}
    options |= {"num_steps": num_steps, "random_steps": random_steps}
    options |= {"gradient": gradient, "method": method}
    options |= {"rtol": rtol, "atol": atol, "max_steps": max_steps} | kwargs
    counts = [checks.integer("blocks", count, minimum=0) for count in blocks]
    if not any(counts):
        raise ValueError(checks.message("blocks", "counts of which one is positive", blocks))
    head = checks.one_of("head", head, ("dense", "mean_field"))
    augment, seed = checks.integer("augment", augment, minimum=0), checks.seed(seed)
    hidden = images = keras.Input(_check_image("input_shape", input_shape))
    for scale, count in enumerate(counts):
        hidden = _space_to_depth(hidden) if scale else hidden
        for _ in range(count):
            shape = (*hidden.shape[1:3], hidden.shape[3] + augment)
            dynamics = conv_dynamics(shape, filters=filters, activation=activation)
            hidden = SDEBNN(
                dynamics, num_data=num_data, augment=augment, drift=drift, seed=seed, **options
            )(hidden)
            augment, seed = 0, (seed + 1) % 2**32
    dtype = "float64" if keras.config.dtype_policy().name == "float64" else "float32"
    classes = checks.integer("num_classes", num_classes)
    if head_activation is not None:
        hidden = keras.layers.Activation(head_activation)(hidden)
    features = keras.layers.Flatten("channels_last")(hidden)
    if head == "dense":
        return keras.Model(images, keras.layers.Dense(classes, dtype=dtype)(features))
    prior = priors.Normal(_LOGIT_SCALE / features.shape[-1] ** 0.5)
    last = MeanFieldDense(
        classes, num_data=num_data, prior=prior, kl_weight=kl_weight, seed=seed, dtype=dtype
    )
    return keras.Model(images, last(features))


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

    Its posterior is narrow at the data and wide away from them. The dynamics have one hidden layer
    of sines, so the prior is close to a Gaussian process with a squared-exponential kernel.

    Only the drift network is trained, with `standardize=True`. The outputs are the state's
    augmented features times a constant, because a learned head would shrink, and the prior with it.
    The initial weights w(0) are fixed too. Otherwise the prior's mean would fit the data at no cost
    in KL, and would be arbitrary between the data.

    Like a Gaussian process, the network suits few features. It needs some thousands of steps of
    Adam, with a learning rate that decays from about 0.01.

    Args:
        num_features: The size of an input.
        num_outputs: The size of an output.
        num_data: The number of training examples.
        units: The hidden width.
        length_scale: How far apart inputs are, in each feature, before the prior lets their outputs
            differ.
        sigma: About the prior's standard deviation of an output.
        seed: The seed of the initial weights and of the paths.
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
    return keras.Model(inputs, state[:, features:] / _DISPLACEMENT)


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class AppendTime(keras.Layer):
    """Appends the time, `[examples, 1]`, as a last feature or channel."""

    def call(self, state: Tensor, time: Tensor) -> Tensor:
        time = ops.reshape(time, [-1] + [1] * (state.ndim - 1))
        return ops.concatenate([state, time + ops.zeros_like(state[..., :1])], -1)

    def compute_output_shape(self, state_shape: Sequence[Any]) -> tuple[Any, ...]:
        return (*state_shape[:-1], state_shape[-1] + 1)


def _space_to_depth(images: keras.KerasTensor) -> keras.KerasTensor:
    if images.shape[1] % 2 or images.shape[2] % 2:
        images = keras.layers.ZeroPadding2D(_odd_edges(images), "channels_last")(images)
    height, width, channels = images.shape[1] // 2, images.shape[2] // 2, images.shape[3]
    rows = keras.layers.Reshape((height, 2, width, 2 * channels))(images)
    patches = keras.layers.Permute((1, 3, 2, 4))(rows)
    return keras.layers.Reshape((height, width, 4 * channels))(patches)


def _odd_edges(images: keras.KerasTensor) -> tuple[tuple[int, int], ...]:
    return tuple((0, size % 2) for size in images.shape[1:3])


def _check_image(name: str, shape: Any) -> tuple[int, ...]:
    if not hasattr(shape, "__len__") or len(shape) != 3:
        raise ValueError(checks.message(name, "(height, width, channels)", shape))
    return tuple(checks.integer(name, size) for size in shape)


def _sine_dynamics(size: int, units: int, frequency: float, seed: int) -> keras.Model:
    def start(offset: int, scale: float) -> keras.Initializer:
        return keras.initializers.RandomNormal(0, scale, seed=(seed + offset) % (2**31 - 1))

    kernel, phases = start(101, _FIRST_SCALE), start(102, 3 * _FIRST_SCALE / frequency)
    state = keras.Input((size,))
    angles = keras.layers.Dense(units, kernel_initializer=kernel, bias_initializer=phases)(state)
    hidden = keras.ops.sin(angles * (frequency / _FIRST_SCALE))
    rates = keras.layers.Dense(size, kernel_initializer="zeros")(hidden)
    return keras.Model(state, rates * (_DISPLACEMENT / _UNIT_DISPLACEMENT / units**0.5))
