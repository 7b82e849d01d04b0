"""The mean-field convolutions."""

from typing import Any, ClassVar

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import ops
from tfp_bdl._base import Shape, Tensor, arguments_in, checks
from tfp_bdl.layers._mean_field import DEFAULT_SCALE, MeanFieldLayer
from tfp_bdl.layers._variational import Activation, Constraint, Initializer, PerAxis

GEOMETRY = (
    "filters",
    "kernel_size",
    "strides",
    "padding",
    "data_format",
    "dilation_rate",
    "groups",
)

_register = keras.saving.register_keras_serializable("tfp_bdl.layers")


class MeanFieldConv(MeanFieldLayer):
    """The base of the convolutions, which differ only in the stock class that they mirror."""

    _stock_class: ClassVar[Any]
    # As the stock layer normalises them: an entry for each spatial axis.
    kernel_size: Any
    strides: Any
    dilation_rate: Any

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: PerAxis = 1,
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
        self.compute_output_shape(input_shape)  # It refuses inputs smaller than the kernel.
        self._build_weights((*self.kernel_size, channels // self.groups, self.filters))
        self.input_spec = keras.InputSpec(ndim=len(input_shape), axes={axis: channels})

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return self._stock_layer().compute_output_shape(input_shape)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {name: getattr(self, name) for name in GEOMETRY}

    def _stock_layer(self) -> keras.Layer:
        """Never built: it checks the arguments and knows the output's shape."""
        geometry = {name: getattr(self, name) for name in GEOMETRY}
        return self._stock_class(**geometry, kernel_initializer="zeros", name=self.name)

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        padding = self.padding
        if padding == "causal":
            inputs, padding = ops.pad(inputs, [(0, 0), (self._spans()[0] - 1, 0), (0, 0)]), "valid"
        strides, dilation_rate = list(self.strides), list(self.dilation_rate)
        return keras.ops.conv(inputs, kernel, strides, padding, "channels_last", dilation_rate)

    def _patches(self, inputs: np.ndarray) -> np.ndarray:
        spans, rank = self._spans(), len(self.kernel_size)
        margins = map(self._margin, inputs.shape[1:-1], spans, self.strides)
        padded = np.pad(inputs, [(0, 0), *margins, (0, 0)])
        axes = tuple(range(1, rank + 1))
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axes)
        steps = (1, *self.strides, *self.dilation_rate, 1)
        return np.moveaxis(windows, rank + 1, -1)[tuple(slice(None, None, s) for s in steps)]

    def _spans(self) -> tuple[int, ...]:
        pairs = zip(self.kernel_size, self.dilation_rate, strict=True)
        return tuple((size - 1) * rate + 1 for size, rate in pairs)

    def _margin(self, length: int, span: int, stride: int) -> tuple[int, int]:
        if self.padding != "same":
            return (span - 1 if self.padding == "causal" else 0, 0)
        total = max((length - 1) // stride * stride + span - length, 0)
        return total // 2, total - total // 2


@_register
class MeanFieldConv1D(MeanFieldConv):
    """`keras.layers.Conv1D` with an independent Gaussian posterior on each weight.

    It samples and adds its KL to the loss as `MeanFieldDense` does, which cites the papers. Input
    shape `[examples, steps, channels]`; the output's is the stock layer's.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window.
        strides: How far the window moves.
        padding: `"valid"`, `"same"` or `"causal"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses one that it sees to be wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. Neither None nor `Hierarchical` will do.
        kl_weight: What multiplies the KL; 1 is the Bayesian posterior. It can be set at any time,
            or driven by `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses it, since the data would leave the scales at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: For the kernel's means; He's normal by default.
        bias_initializer: For the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: Sets the default means and the noise.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv1D


@_register
class MeanFieldConv2D(MeanFieldConv):
    """`keras.layers.Conv2D` with an independent Gaussian posterior on each weight.

    It samples and adds its KL to the loss as `MeanFieldDense` does, which cites the papers. Input
    shape `[examples, height, width, channels]`; the output's is the stock layer's.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window: one number, or two.
        strides: How far the window moves: one number, or two.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps: one number, or two.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses one that it sees to be wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. Neither None nor `Hierarchical` will do.
        kl_weight: What multiplies the KL; 1 is the Bayesian posterior. It can be set at any time,
            or driven by `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses it, since the data would leave the scales at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: For the kernel's means; He's normal by default.
        bias_initializer: For the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: Sets the default means and the noise.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv2D


@_register
class MeanFieldConv3D(MeanFieldConv):
    """`keras.layers.Conv3D` with an independent Gaussian posterior on each weight.

    It samples and adds its KL to the loss as `MeanFieldDense` does, which cites the papers. Input
    shape `[examples, depth, height, width, channels]`; the output's is the stock layer's.

    Args:
        filters: The number of output channels.
        kernel_size: The size of the window: one number, or three.
        strides: How far the window moves: one number, or three.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`; by default Keras's setting.
        dilation_rate: The spacing of the kernel's taps: one number, or three.
        groups: How many groups the channels are split into, each with filters of its own.
        num_data: The number of training examples. `fit` refuses one that it sees to be wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. Neither None nor `Hierarchical` will do.
        kl_weight: What multiplies the KL; 1 is the Bayesian posterior. It can be set at any time,
            or driven by `callbacks.KLAnnealing`.
        estimator: `"local"` has the least gradient noise, but gives each position noise of its own.
            `"flipout"` and `"sampling"` keep the correlation that comes from sharing one kernel.
        use_mean: Whether to use the means instead of sampling. It can be set at any time, and is
            saved. `fit` refuses it, since the data would leave the scales at the prior's.
        initial_scale: Every weight's standard deviation at the start; about 0.032 by default.
        kernel_initializer: For the kernel's means; He's normal by default.
        bias_initializer: For the bias's means.
        kernel_constraint: It must be None, since a Gaussian's draws would not obey it.
        bias_constraint: It must be None too.
        seed: Sets the default means and the noise.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype`, `trainable` and
            `activity_regularizer`. `prior` replaces the kernel and bias regularizers.
    """

    _stock_class = keras.layers.Conv3D
