"""The base of the dense and convolutional layers: everything but the linear map itself."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Distribution, Shape, Tensor, arguments_in, checks
from tfp_bdl.layers import _gaussian
from tfp_bdl.layers._factorised import Gaussian, GaussianLayer
from tfp_bdl.layers._gaussian import Noise
from tfp_bdl.layers._variational import Activation, Constraint, Initializer

# MERGED base


DEFAULT_SCALE = 0.001**0.5
_CONSTRAINTS = ("kernel_constraint", "bias_constraint")

# Given a layer and its inputs, it returns what goes into the activation; both with channels last.
Interceptor = Callable[["MeanFieldLayer", Tensor], Tensor]

_interceptor: contextvars.ContextVar[Interceptor | None] = contextvars.ContextVar(
    "interceptor", default=None
)


class MeanFieldLayer(GaussianLayer):
    """A linear map whose weights are independent Gaussians. See `MeanFieldDense`."""

    data_format = "channels_last"
    groups = 1
    bias: Any
    bias_raw_scale: Any

    def __init__(
        self,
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
        for name in ("kernel_regularizer", "bias_regularizer"):
            if (regularizer := kwargs.pop(name, None)) is not None:
                raise ValueError(checks.message(name, "None: `prior` takes its place", regularizer))
        for name, given in zip(_CONSTRAINTS, (kernel_constraint, bias_constraint), strict=True):
            if given is not None:
                rule = "None: it would hold for the means, but not for the Gaussian draws"
                raise ValueError(checks.message(name, rule, given))
        super().__init__(
            num_data=num_data,
            prior=prior,
            kl_weight=kl_weight,
            use_mean=use_mean,
            initial_scale=initial_scale,
            seed=seed,
            **kwargs,
        )
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.estimator = checks.one_of("estimator", estimator, _gaussian.BY_NAME)
        he = keras.initializers.HeNormal(seed=self.seed % (2**31 - 1))
        self.kernel_initializer = keras.initializers.get(kernel_initializer) or he
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_constraint = self.bias_constraint = None

    @property
    def kernel_posterior(self) -> Distribution:
        """The kernel's posterior at the current weights, as TFP's `Independent(Normal)`."""
        return self._posterior("kernel")

    @property
    def bias_posterior(self) -> Distribution | None:
        """The bias's posterior, as TFP's `Independent(Normal)`; None without a bias."""
        return self._posterior("bias") if self.use_bias else None

    @property
    def kernel_prior(self) -> Distribution:
        """The kernel's prior, as a TFP distribution whose events have the kernel's shape."""
        return self._prior("kernel")

    @property
    def bias_prior(self) -> Distribution | None:
        """The bias's prior, as a TFP distribution over the whole bias; None without a bias."""
        return self._prior("bias") if self.use_bias else None

    @compiling.as_written
    def call(self, inputs: Tensor) -> Tensor:
        if not ops.is_dense(inputs):
            raise TypeError(f"`inputs` must be dense. Received: {type(inputs).__name__}")
        inputs, moves = ops.cast(inputs, self.compute_dtype), self.data_format == "channels_first"
        inputs = keras.ops.moveaxis(inputs, 1, -1) if moves else inputs
        outputs = (_interceptor.get() or MeanFieldLayer._sample)(self, inputs)
        return self.activation(keras.ops.moveaxis(outputs, -1, 1) if moves else outputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "estimator": self.estimator,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """A layer that was saved with constraints opens and predicts. Training refuses it."""
        layer = super().from_config(config | dict.fromkeys(_CONSTRAINTS))
        for name in _CONSTRAINTS:
            setattr(layer, name, keras.constraints.get(config.get(name)))
        return layer

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def _patches(self, inputs: np.ndarray) -> np.ndarray:
        """A view `[examples, *positions, *kernel_size, channels]` of what each output reads."""
        return inputs

    def _build_weights(self, kernel_shape: tuple[int, ...]) -> None:
        self.kernel, self.kernel_raw_scale = self._add_gaussian("kernel", kernel_shape)
        self.bias, self.bias_raw_scale = (
            self._add_gaussian("bias", kernel_shape[-1:]) if self.use_bias else (None, None)
        )
        means = [self.kernel, self.bias] if self.use_bias else [self.kernel]
        self._priors = priors.resolve(self.prior, means)
        self._finish_building(self.weights)

    def _add_gaussian(self, name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
        mean = self.add_weight(
            name=name,
            shape=shape,
            initializer=getattr(self, f"{name}_initializer"),
            constraint=getattr(self, f"{name}_constraint"),
            autocast=False,
        )
        return mean, self._add_raw_scale(name, mean)

    def _sample(self, inputs: Tensor) -> Tensor:
        if (key := self._held_key()) is not None:
            return _gaussian.held(self._linear, inputs, self._read_weights(), key)
        noise = Noise(self._fresh_key(), self._noise_gain.value)
        weights, name = self._read_weights(), self.estimator
        if name == "local" and _gaussian.may_be_differentiated(inputs, weights):
            name = "sampling"
        return _gaussian.BY_NAME[name](self._linear, inputs, weights, noise)

    def _built_gaussians(self) -> dict[str, Gaussian]:
        found = {"kernel": Gaussian(self.kernel, self.kernel_raw_scale, self._priors[0])}
        if self.use_bias:
            found["bias"] = Gaussian(self.bias, self.bias_raw_scale, self._priors[1])
        return found


def is_intercepted() -> bool:
    return _interceptor.get() is not None


@contextlib.contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    """Inside it, `interceptor` computes every mean-field layer's outputs in place of the layer.

    So the initialisers can read and replace activations in any model, subclassed ones too.
    """
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


# MERGED dense:
# The mean-field dense layer.


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class MeanFieldDense(MeanFieldLayer):
    """`keras.layers.Dense` with an independent Gaussian posterior on each weight.

    It samples in every call, whatever `training` is, so predict with `Posterior.from_model`. It
    adds `kl_weight * KL / num_data` to the loss, once, so that with a likelihood as the loss `fit`
    maximises the ELBO.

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
        num_data: The number of training examples. `fit` refuses one that it sees to be wrong.
        activation: A name or function, applied to the sampled outputs.
        use_bias: Whether to add a bias, which is random too.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict such as
            `{"bias": ..., "kernel": ...}`. Neither None nor `Hierarchical` will do.
        kl_weight: What multiplies the KL; 1 is the Bayesian posterior. It can be set at any time,
            or driven by `callbacks.KLAnnealing`.
        estimator: What a training step samples. `"local"` reparameterisation draws each output from
            its own Gaussian, and has the least gradient noise. `"sampling"` draws one set of
            weights for the batch, and has the most. `"flipout"` draws one perturbation, with random
            signs for each example, and lies between them. In a trace of your own, or where a slope
            in the inputs may be taken, `"local"` gives way to `"sampling"`.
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

    Attributes:
        kernel: The kernel's means.
        bias: The bias's means, or None.
        kernel_raw_scale: Its softplus is the kernel's standard deviations.
        bias_raw_scale: Its softplus is the bias's.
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
        return keras.ops.matmul(inputs, kernel)


# MERGED access:
# The internals of a mean-field layer that the initialisers use.
#
# They are functions because methods without an underscore would be public API. Inputs and outputs
# have their channels last, and outputs are taken before the activation.

# ruff: noqa: SLF001


def gaussians_of(layer: GaussianLayer) -> dict[str, Gaussian]:
    """By name: of a linear map, the `"kernel"`, and the `"bias"` if there is one."""
    return layer._gaussians()


def outputs_at_mean(layer: MeanFieldLayer, inputs: Tensor) -> Tensor:
    return _gaussian.affine(layer._linear, inputs, *layer._read_weights().means)


def sampled_outputs(layer: MeanFieldLayer, inputs: Tensor, key: Tensor) -> Tensor:
    """By local reparameterisation, without moving the layer's own stream of noise."""
    return _gaussian.local(layer._linear, inputs, layer._read_weights(), Noise(key))


def patches_of(layer: MeanFieldLayer, inputs: np.ndarray) -> np.ndarray:
    """A view `[examples, *positions, *kernel_size, channels]` of what each output reads."""
    return layer._patches(inputs)
