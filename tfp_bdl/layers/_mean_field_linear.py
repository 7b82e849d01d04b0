"""The dense and convolutional mean-field layers."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import keras

from tfp_bdl import priors
from tfp_bdl._backend import ops
from tfp_bdl._base import Shape, Tensor, arguments_in, checks
from tfp_bdl.layers._mean_field import DEFAULT_SCALE, MeanFieldLinear
from tfp_bdl.layers._variational import Activation, Constraint, Initializer

GEOMETRY = (
    "filters",
    "kernel_size",
    "strides",
    "padding",
    "data_format",
    "dilation_rate",
    "groups",
)

# One number for all the spatial axes of a convolution, or one for each.
_PerAxis: TypeAlias = int | Sequence[int]

_register = keras.saving.register_keras_serializable("tfp_bdl.layers")


@_register
class MeanFieldDense(MeanFieldLinear):
    """`keras.layers.Dense` with an independent Gaussian posterior on each weight.

    The layer samples in every call, whatever `training` is, so predict with `Posterior.from_model`.
    It adds `kl_weight * KL / num_data` to the loss, once per step however often it is called. With
    a likelihood as the loss, `fit` then maximises the evidence lower bound (ELBO).

    Input shape `[examples, ..., inputs]`, output shape `[examples, ..., units]`.

    The method is that of Blundell et al. 2015, [Weight Uncertainty in Neural
    Networks](https://arxiv.org/abs/1505.05424). The other two estimators are from Kingma, Salimans
    & Welling 2015, [Variational Dropout and the Local Reparameterization
    Trick](https://arxiv.org/abs/1506.02557), and Wen et al. 2018, [Flipout: Efficient
    Pseudo-Independent Weight Perturbations on Mini-Batches](https://arxiv.org/abs/1803.04386).

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> x = np.linspace(-1, 1, 256)[:, np.newaxis]
    >>> layer = bdl.layers.MeanFieldDense(1, num_data=len(x))
    >>> model = keras.Sequential([keras.Input((1,)), layer])
    >>> model.compile(keras.optimizers.SGD(0.1), bdl.likelihoods.Normal(0.5))
    >>> history = model.fit(x, 2 * x, epochs=8, verbose=0)
    >>> sorted(history.history), round(layer.kernel_posterior.mean().numpy().item())
    (['kl', 'loss', 'nll'], 2)

    Args:
        units: The number of outputs.
        num_data: The number of training examples. `fit` refuses a number that it can see is wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. It must not be None or `Hierarchical`.
        kl_weight: The factor on the KL; 1 gives the Bayesian posterior. It can be set at any time,
            or scheduled with `callbacks.KLAnnealing`.
        estimator: What a training step samples. `"local"` reparameterisation draws each output from
            its own Gaussian, and has the least gradient noise. `"sampling"` draws one set of
            weights for the batch, and has the most. `"flipout"` draws one perturbation, with random
            signs for each example, and lies between them. The layer switches from `"local"` to
            `"sampling"` inside your own traced functions, and wherever a gradient may be taken with
            respect to its inputs.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses to train with it, since the scales would stay at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: The initializer of the kernel's means; He's normal by default.
        bias_initializer: The initializer of the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: The seed of the noise and of the default kernel initializer.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.

    Attributes:
        kernel: The kernel's means.
        bias: The bias's means, or None.
        kernel_raw_scale: The variable whose softplus gives the kernel's standard deviations.
        bias_raw_scale: The same for the bias, or None.
    """

    def __init__(
        self,
        units: int,
        *,
        num_data: int,
        activation: Activation = None,
        use_bias: bool = True,
        prior: priors.PriorSpec = priors.DEFAULT,
        kl_weight: float = 1.0,
        estimator: str = "local",
        use_mean: bool = False,
        initial_scale: float = DEFAULT_SCALE,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = "zeros",
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        shared = arguments_in(locals())
        del shared["units"]
        super().__init__(**shared)
        self.units = checks.integer("units", units)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self._build_weights((input_shape[-1], self.units))
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"units": self.units}

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return inputs @ kernel


class _MeanFieldConv(MeanFieldLinear):
    """The base of the convolutions, which differ only in the stock class that they mirror."""

    _stock_class: ClassVar[Any]
    # Each has an entry for each spatial axis, as in the stock layer.
    kernel_size: Any
    strides: Any
    dilation_rate: Any

    def __init__(
        self,
        filters: int,
        kernel_size: _PerAxis,
        strides: _PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: _PerAxis = 1,
        groups: int = 1,
        *,
        num_data: int,
        activation: Activation = None,
        use_bias: bool = True,
        prior: priors.PriorSpec = priors.DEFAULT,
        kl_weight: float = 1.0,
        estimator: str = "local",
        use_mean: bool = False,
        initial_scale: float = DEFAULT_SCALE,
        kernel_initializer: Initializer | None = None,
        bias_initializer: Initializer = "zeros",
        kernel_constraint: Constraint | None = None,
        bias_constraint: Constraint | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = arguments_in(locals())
        super().__init__(**{k: v for k, v in arguments.items() if k not in GEOMETRY})
        self.filters = checks.integer("filters", filters)
        self.groups = checks.integer("groups", groups)
        self.kernel_size, self.strides, self.dilation_rate = kernel_size, strides, dilation_rate
        self.padding, self.data_format = padding, data_format or keras.config.image_data_format()
        stock = self._stock_layer()
        for name in GEOMETRY:
            setattr(self, name, getattr(stock, name))
        self.input_spec = keras.InputSpec(ndim=len(self.kernel_size) + 2)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        axis = 1 if self.data_format == "channels_first" else -1
        channels = input_shape[axis]
        if channels is None or channels % self.groups:
            rule = f"a divisor of the inputs' {channels} channels"
            raise ValueError(checks.message("groups", rule, self.groups))
        self.compute_output_shape(input_shape)  # This refuses inputs smaller than the kernel.
        self._build_weights((*self.kernel_size, channels // self.groups, self.filters))
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={axis: channels})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self._stock_layer().compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in GEOMETRY}

    def _stock_layer(self) -> keras.Layer:
        """An unbuilt stock layer, which checks the arguments and knows the output's shape."""
        geometry = {name: getattr(self, name) for name in GEOMETRY}
        return self._stock_class(**geometry, kernel_initializer="zeros", name=self.name)

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        padding = self.padding
        if padding == "causal":
            margin = (self.kernel_size[0] - 1) * self.dilation_rate[0]
            inputs, padding = ops.pad(inputs, [(0, 0), (margin, 0), (0, 0)]), "valid"
        strides, dilation_rate = list(self.strides), list(self.dilation_rate)
        return keras.ops.conv(inputs, kernel, strides, padding, "channels_last", dilation_rate)


@_register
class MeanFieldConv1D(_MeanFieldConv):
    """`keras.layers.Conv1D` with an independent Gaussian posterior on each weight.

    The layer samples, and adds its KL to the loss, as `MeanFieldDense` does; see there for papers.
    Its inputs have the shape `[examples, steps, channels]`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window.
        strides: How far the window moves.
        padding: `"valid"`, `"same"` or `"causal"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses a number that it can see is wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. It must not be None or `Hierarchical`.
        kl_weight: The factor on the KL; 1 gives the Bayesian posterior. It can be set at any time,
            or scheduled with `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses to train with it, since the scales would stay at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: The initializer of the kernel's means; He's normal by default.
        bias_initializer: The initializer of the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: The seed of the noise and of the default kernel initializer.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv1D


@_register
class MeanFieldConv2D(_MeanFieldConv):
    """`keras.layers.Conv2D` with an independent Gaussian posterior on each weight.

    The layer samples, and adds its KL to the loss, as `MeanFieldDense` does; see there for papers.
    Its inputs have the shape `[examples, height, width, channels]`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window: one number, or two.
        strides: How far the window moves: one number, or two.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps: one number, or two.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses a number that it can see is wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. It must not be None or `Hierarchical`.
        kl_weight: The factor on the KL; 1 gives the Bayesian posterior. It can be set at any time,
            or scheduled with `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses to train with it, since the scales would stay at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: The initializer of the kernel's means; He's normal by default.
        bias_initializer: The initializer of the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: The seed of the noise and of the default kernel initializer.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv2D


@_register
class MeanFieldConv3D(_MeanFieldConv):
    """`keras.layers.Conv3D` with an independent Gaussian posterior on each weight.

    The layer samples, and adds its KL to the loss, as `MeanFieldDense` does; see there for papers.
    Its inputs have the shape `[examples, depth, height, width, channels]`.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window: one number, or three.
        strides: How far the window moves: one number, or three.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps: one number, or three.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses a number that it can see is wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. It must not be None or `Hierarchical`.
        kl_weight: The factor on the KL; 1 gives the Bayesian posterior. It can be set at any time,
            or scheduled with `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses to train with it, since the scales would stay at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: The initializer of the kernel's means; He's normal by default.
        bias_initializer: The initializer of the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: The seed of the noise and of the default kernel initializer.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv3D
