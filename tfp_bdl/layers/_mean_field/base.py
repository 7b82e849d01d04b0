"""The base of the mean-field layers: everything but the linear map itself."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl import priors
from tfp_bdl._backend import tensorflow_internals
from tfp_bdl._base import checks
from tfp_bdl.layers._elbo_log import ElboLog
from tfp_bdl.layers._mean_field import estimators, gaussian
from tfp_bdl.layers._mean_field.fresh_noise import Noise
from tfp_bdl.layers._types import Activation, Constraint, Initializer
from tfp_bdl.layers._variational import VariationalLayer, variational_layers

DEFAULT_SCALE = 0.001**0.5

# Given a layer and its inputs, it returns what goes into the activation; both with channels last.
Interceptor = Callable[["MeanFieldLayer", tf.Tensor], tf.Tensor]

_interceptor: contextvars.ContextVar[Interceptor | None] = contextvars.ContextVar(
    "interceptor", default=None
)


class Gaussian(NamedTuple):
    """The posterior of a kernel or a bias, and its prior."""

    mean: keras.Variable
    raw_scale: keras.Variable  # Its softplus is the standard deviation.
    prior: priors.Prior


class MeanFieldLayer(VariationalLayer):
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
        super().__init__(num_data=num_data, kl_weight=kl_weight, seed=seed, **kwargs)
        self.activation = keras.activations.get(activation)
        self.use_bias = bool(use_bias)
        self.prior = check_prior(prior)
        self.estimator = checks.one_of("estimator", estimator, estimators.BY_NAME)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        he = keras.initializers.HeNormal(seed=self.seed % (2**31 - 1))
        self.kernel_initializer = keras.initializers.get(kernel_initializer) or he
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self._first_use_mean = bool(use_mean)
        self._log = ElboLog(self.num_data)

    @property
    def kernel_posterior(self) -> tfd.Distribution:
        """The kernel's posterior at the current weights, as TFP's `Independent(Normal)`."""
        return self._posterior("kernel")

    @property
    def bias_posterior(self) -> tfd.Distribution | None:
        """The bias's posterior, as TFP's `Independent(Normal)`; None without a bias."""
        return self._posterior("bias") if self.use_bias else None

    @property
    def kernel_prior(self) -> tfd.Distribution:
        """The kernel's prior, as a TFP distribution whose events have the kernel's shape."""
        return self._prior("kernel")

    @property
    def bias_prior(self) -> tfd.Distribution | None:
        """The bias's prior, as a TFP distribution over the whole bias; None without a bias."""
        return self._prior("bias") if self.use_bias else None

    @property
    def use_mean(self) -> bool:
        """Whether the layer uses its means instead of sampling. Setting it needs no recompiling."""
        return not self._noise_gain.numpy() if self.built else self._first_use_mean

    @use_mean.setter
    def use_mean(self, value: bool) -> None:
        self._first_use_mean = bool(value)
        if self.built:
            self._noise_gain.assign(float(not value))

    def kl(self) -> tf.Tensor:
        """KL(posterior || prior): in closed form where TFP has one, or else a one-sample estimate.

        Returns:
            A scalar in nats, neither divided by `num_data` nor multiplied by `kl_weight`.
        """
        self._log.note_kl()
        weights = self._read_weights()
        their_priors = list(self._priors)
        return gaussian.kl(*weights, their_priors, lambda t: Noise(self._fresh_key()).normal(t))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if isinstance(inputs, tf.SparseTensor | tf.RaggedTensor):
            raise TypeError(f"`inputs` must be dense. Received: {type(inputs).__name__}")
        inputs, moves = tf.cast(inputs, self.compute_dtype), self.data_format == "channels_first"
        inputs = keras.ops.moveaxis(inputs, 1, -1) if moves else inputs
        outputs = (_interceptor.get() or MeanFieldLayer._sample)(self, inputs)
        return self.activation(keras.ops.moveaxis(outputs, -1, 1) if moves else outputs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "prior": priors.serialize(self.prior),
            "estimator": self.estimator,
            "use_mean": self._first_use_mean,
            "initial_scale": self.initial_scale,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
            "kernel_constraint": keras.constraints.serialize(self.kernel_constraint),
            "bias_constraint": keras.constraints.serialize(self.bias_constraint),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "prior": priors.deserialize(config["prior"])})

    def _linear(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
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
        self._priors: list[Any] = priors.resolve(self.prior, means)
        self._carry_kl(self.weights)
        self._build_state()
        self._noise_gain = self._add_setting("noise_gain", float(not self._first_use_mean))

    def _add_gaussian(self, name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
        mean = self.add_weight(
            name=name,
            shape=shape,
            initializer=getattr(self, f"{name}_initializer"),
            constraint=getattr(self, f"{name}_constraint"),
            autocast=False,
        )
        start = keras.initializers.Constant(float(gaussian.raw_scale_of(self.initial_scale)))
        return mean, self.add_weight(
            name=f"{name}_raw_scale", shape=shape, initializer=start, autocast=False
        )

    def _kl_of_step(self) -> tf.Tensor:
        return self.kl()

    def _sample(self, inputs: tf.Tensor) -> tf.Tensor:
        if (key := self._held_key()) is not None:
            return estimators.held(self._linear, inputs, self._read_weights(), key)
        noise = Noise(self._fresh_key(), self._noise_gain.value)
        weights, name = self._read_weights(), self.estimator
        if name == "local" and estimators.may_be_differentiated(inputs, weights):
            name = "sampling"
        return estimators.BY_NAME[name](self._linear, inputs, weights, noise)

    def _read_weights(self) -> estimators.Weights:
        means, raws, _ = zip(*self._gaussians().values(), strict=True)
        return estimators.Weights(*([tf.convert_to_tensor(v) for v in vs] for vs in (means, raws)))

    def _gaussians(self) -> dict[str, Gaussian]:
        if not self.built:
            raise ValueError(f"The layer {self.name!r} must be built first: call it on some data.")
        found = {"kernel": Gaussian(self.kernel, self.kernel_raw_scale, self._priors[0])}
        if self.use_bias:
            found["bias"] = Gaussian(self.bias, self.bias_raw_scale, self._priors[1])
        return found

    def _posterior(self, name: str) -> tfd.Distribution:
        mean, raw = map(tf.convert_to_tensor, self._gaussians()[name][:2])
        return tfd.Independent(tfd.Normal(mean, tf.nn.softplus(raw)), mean.shape.rank)

    def _prior(self, name: str) -> tfd.Distribution:
        mean, _, prior = self._gaussians()[name]
        one = prior.distribution(mean.dtype)
        return tfd.Independent(tensorflow_internals.broadcast(one, mean.shape), mean.ndim)


def check_prior(prior: Any) -> priors.PriorSpec:
    priors.check_spec(prior)
    if prior is None or (not isinstance(prior, priors.Prior) and None in prior.values()):
        raise ValueError(checks.message("prior", "given, since the KL is measured from it", prior))
    for each in [prior] if isinstance(prior, priors.Prior) else prior.values():
        each.distribution()  # Raises for a prior that does not factorise, such as `Hierarchical`.
    return prior


def mean_field_layers(model: keras.Layer) -> list[MeanFieldLayer]:
    layers = [layer for layer in variational_layers(model) if isinstance(layer, MeanFieldLayer)]
    if not layers:
        raise ValueError(
            "`model` must hold a mean-field layer; `tfp_bdl.to_mean_field` converts stock ones. "
            f"Received: model={model!r}"
        )
    return layers


@contextlib.contextmanager
def posterior_mean(model: keras.Layer) -> Iterator[None]:
    """A context in which the model's mean-field layers use their means instead of sampling.

    It also acts on functions that were traced before. The draws of a `Posterior` are not affected.

    Args:
        model: A model or layer that holds a mean-field layer, at any depth.

    Yields:
        Nothing. On leaving, each layer's `use_mean` is as it was.
    """
    before = {layer: layer.use_mean for layer in mean_field_layers(model)}
    try:
        for layer in before:
            layer.use_mean = True
        yield
    finally:
        for layer, use_mean in before.items():
            layer.use_mean = use_mean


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
