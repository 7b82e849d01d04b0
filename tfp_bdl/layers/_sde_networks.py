"""Ready-made dynamics for `SDEBNN`, and the multi-scale image classifier of Xu et al. (2022)."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import keras
import tensorflow as tf

from tfp_bdl import priors
from tfp_bdl._base import checks
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import copy_model
from tfp_bdl.layers._mean_field import MeanFieldDense
from tfp_bdl.layers._sde_layer import SDEBNN
from tfp_bdl.layers._variational import Activation

# MERGED networks


# The prior's standard deviation of a logit, for features of unit size.
_LOGIT_SCALE = 4.0


def dense_dynamics(
    features: int, *, units: Sequence[int] = (64, 64), activation: Activation = "swish"
) -> keras.Model:
    """Dynamics for an `SDEBNN` on vectors: an MLP, each of whose layers also sees the time.

    Args:
        features: The state's size: the inputs' features plus the layer's `augment`.
        units: The hidden widths.
        activation: Of the hidden layers.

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

    The middle two halve and restore the resolution. Each sees the time as one more channel. The
    last starts at zero, so a block starts near the identity.

    Args:
        state_shape: Height, width and channels, the layer's `augment` included.
        filters: The hidden channels.
        activation: Of the hidden layers.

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
    head: str = "dense",
    head_activation: Activation = None,
    drift: Sequence[int] = (2, 64, 2),
    sigma: float = 0.1,
    num_steps: int = 20,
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
    """An image classifier: `SDEBNN` blocks at several scales, and a dense head.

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
        filters: The hidden channels of each block's dynamics.
        activation: Of the dynamics' hidden layers.
        augment: How many zero channels the first block appends.
        head: `"dense"` is a point estimate, as in the paper. Training uses it to hide the blocks'
            noise, and the draws then differ little on unfamiliar images. `"mean_field"` gives it a
            posterior too.
        head_activation: Applied to the last state, before the head.
        drift: The hidden widths of each block's drift network.
        sigma: The weights' diffusion. 0 gives the same network with no noise and no KL.
        num_steps: The number of fixed steps in each block.
        gradient: `"backprop"` is exact, in memory that grows with the steps. In constant memory,
            `"adjoint"` is approximate, and `"reversible"` is exact and uses reversible Heun.
        kl_estimator: `"standard"`, `"full"` or `"stl"`. `SDEBNN` compares them.
        kl_weight: What multiplies the KL of each block, and of the head; 1 is the ELBO.
        method: `"euler"`, `"shark"` or `"reversible_heun"`. By default Euler; ShARK if the steps
            are adaptive; and reversible Heun for `gradient="reversible"`.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive, and `num_steps` is
            not used.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; 4,096 by default. Fixed steps ignore it.
        seed: The first block's; the others count on from it.
        **kwargs: Keywords of `keras.Layer` for every block, such as `dtype` and `trainable`.

    Returns:
        An uncompiled model from images to logits.
    """
    options: dict[str, Any] = {
        "sigma": sigma,
        "kl_estimator": kl_estimator,
        "kl_weight": kl_weight,
    } | kwargs
    options |= {"num_steps": num_steps, "gradient": gradient, "method": method}
    options |= {"rtol": rtol, "atol": atol, "max_steps": max_steps}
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


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class AppendTime(keras.Layer):
    """Appends the time, `[examples, 1]`, as a last feature or channel."""

    def call(self, state: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        time = tf.reshape(time, [-1] + [1] * (state.shape.rank - 1))
        return tf.concat([state, time + tf.zeros_like(state[..., :1])], -1)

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


# MERGED regressor:
# An SDE-BNN for regression, whose posterior is narrow at the data and wide away from them.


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


# MERGED solver_change:
# Another solver for a trained model.


def with_solver(
    model: keras.Layer,
    *,
    num_steps: int | EllipsisType = ...,
    rtol: float | EllipsisType | None = ...,
    atol: float | EllipsisType | None = ...,
    max_steps: int | EllipsisType | None = ...,
    method: str | EllipsisType | None = ...,
    gradient: str | EllipsisType = ...,
) -> keras.Layer:
    """A copy of a model whose `SDEBNN` layers solve otherwise, to trade time for accuracy.

    A setting that is left at `...` stays as it is in each layer, with one exception: giving
    `num_steps`, `rtol` or `atol` drops the old tolerances. The model, and any `Posterior` drawn
    from it, do not change.

    Args:
        model: A built model or layer that Keras can rebuild from its config.
        num_steps: The number of fixed steps.
        rtol: The relative tolerance. With this or `atol` the steps are adaptive.
        atol: The absolute tolerance. Each of the two defaults to the other.
        max_steps: How many adaptive steps may be tried; None is 4,096.
        method: `"euler"`, `"shark"` or `"reversible_heun"`; None is `SDEBNN`'s default.
        gradient: `"backprop"`, `"adjoint"` or `"reversible"`.

    Returns:
        The copy, with the model's weights. If the model is compiled, so is the copy: with its loss,
            but not its optimizer or metrics.

    Raises:
        ValueError: If the model has no `SDEBNN` layer or cannot be rebuilt, or the settings
            conflict, as Euler's method and a tolerance do.
    """
    given: dict[str, Any] = {
        "num_steps": num_steps,
        "rtol": rtol,
        "atol": atol,
        "max_steps": max_steps,
    }
    given |= {"method": method, "gradient": gradient}
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not ...}
    if not isinstance(model, keras.Layer) or not model.built or not _blocks(model):
        raise ValueError(checks.message("model", "a built model with an SDEBNN layer", model))
    if settings.keys() & {"num_steps", "rtol", "atol"}:
        settings = {"rtol": None, "atol": None} | settings
    copy = _copy(model)
    for layer in _blocks(copy):
        layer._set_solver(**dict(layer._solver) | settings)  # noqa: SLF001
    if getattr(model, "compiled", False):
        weights = keras_internals.loss_weights(model)
        copy.compile(None, model.loss, loss_weights=weights, jit_compile=model.jit_compile)
    return copy


def _blocks(model: keras.Layer) -> list[SDEBNN]:
    return [layer for layer in keras_internals.all_layers(model) if isinstance(layer, SDEBNN)]


def _copy(model: keras.Layer) -> keras.Layer:
    try:
        return copy_model(model)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "`model` must be one that Keras can rebuild from its config. Otherwise build it again "
            "with the new settings, and call `new.set_weights(model.get_weights())`. "
            f"{error} "
            f"Received: model={model!r}"
        ) from error
