"""The bases of the mean-field layers, which give each weight an independent Gaussian posterior."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras

from tfp_bdl import priors
from tfp_bdl._backend import compiling, late, ops, tfd
from tfp_bdl._base import Distribution, Tensor, checks, configs
from tfp_bdl.layers import _gaussian
from tfp_bdl.layers._variational import (
    Activation,
    Constraint,
    Initializer,
    VariationalLayer,
    variational_layers,
)

DEFAULT_SCALE = 0.001**0.5
_CONSTRAINTS = ("kernel_constraint", "bias_constraint")

# From a layer and its inputs to its outputs before the activation, both with the channels last.
_Interceptor = Callable[["MeanFieldLinear", Tensor], Tensor]

_interceptor: contextvars.ContextVar[_Interceptor | None] = contextvars.ContextVar(
    "interceptor", default=None
)


class Gaussian(NamedTuple):
    """The posterior of one variable, and its prior."""

    mean: keras.Variable
    raw_scale: keras.Variable  # Its softplus is the standard deviation.
    prior: priors.Prior


class MeanFieldLayer(VariationalLayer):
    """The base of all mean-field layers. A subclass defines `_gaussians`."""

    _priors: list[Any]

    def __init__(
        self, *, prior: priors.PriorSpec, use_mean: bool, initial_scale: float, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.prior = check_prior(prior)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        self._configured_use_mean = bool(use_mean)

    @property
    def use_mean(self) -> bool:
        """Whether the layer uses its means instead of sampling. Setting it needs no recompiling."""
        return not self._noise_gain.numpy() if self.built else self._configured_use_mean

    @use_mean.setter
    def use_mean(self, value: bool) -> None:
        self._configured_use_mean = bool(value)
        if self.built:
            self._noise_gain.assign(float(not value))

    def kl(self) -> Tensor:
        """KL(posterior || prior): in closed form where there is one, or else a one-sample estimate.

        Returns:
            A scalar in nats, neither divided by `num_data` nor multiplied by `kl_weight`.
        """
        kl = _gaussian.kl(self._read_weights(), list(self._priors), self._fresh_key)
        return self._log.watch_use(kl)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "prior": priors.serialize(self.prior),
            "use_mean": self._configured_use_mean,
            "initial_scale": self.initial_scale,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"prior": priors.deserialize(config["prior"])})

    def _gaussians(self) -> dict[str, Gaussian]:
        """Each weight's Gaussian, by the weight's name. It raises if the layer is not built."""
        raise NotImplementedError

    def _shown_arguments(self) -> dict[str, Any]:
        return {"prior": self.prior}

    def _random_weights(self) -> list[keras.Variable]:
        return [each.mean for each in self._gaussians().values()] if self.built else []

    def _kl_of_step(self) -> Tensor:
        return self.kl()

    def _add_raw_scale(self, name: str, mean: keras.Variable) -> keras.Variable:
        start = keras.initializers.Constant(float(_gaussian.raw_scale_of(self.initial_scale)))
        options = {"shape": mean.shape, "dtype": mean.dtype, "autocast": False}
        return self.add_weight(name=f"{name}_raw_scale", initializer=start, **options)

    def _build_state(self, kl_carriers: Sequence[keras.Variable]) -> None:
        super()._build_state(kl_carriers)
        self._noise_gain = self._add_setting("noise_gain", float(not self._configured_use_mean))

    def _read_weights(self) -> _gaussian.Weights:
        gaussians = self._gaussians().values()
        return _gaussian.Weights(
            means=[ops.convert(each.mean) for each in gaussians],
            raws=[ops.convert(each.raw_scale) for each in gaussians],
        )

    def _posterior(self, name: str) -> Distribution:
        mean, raw = (ops.for_tfp(ops.convert(v)) for v in self._gaussians()[name][:2])
        raw = self._log.watch_use(raw)  # A user's loss may compute the KL from this distribution.
        return tfd.Independent(tfd.Normal(mean, ops.softplus(raw)), mean.ndim)

    def _prior(self, name: str) -> Distribution:
        mean, _, prior = self._gaussians()[name]
        each = late.broadcast_distribution(prior.distribution(mean.dtype), mean.shape)
        return tfd.Independent(each, mean.ndim)


class MeanFieldLinear(MeanFieldLayer):
    """The base of the dense and convolutional layers, which add only their linear map."""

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
        self.estimator = checks.one_of("estimator", estimator, _gaussian.ESTIMATORS)
        self.kernel_initializer = keras.initializers.get(kernel_initializer) or self._he_normal()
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

    @compiling.without_autograph
    def call(self, inputs: Tensor) -> Tensor:
        if not ops.is_dense(inputs):
            raise TypeError(f"`inputs` must be dense. Received: {type(inputs).__name__}")
        inputs = ops.cast(inputs, self.compute_dtype)
        if self.data_format == "channels_first":
            inputs = keras.ops.moveaxis(inputs, 1, -1)
        interceptor = _interceptor.get()
        outputs = interceptor(self, inputs) if interceptor else self._sample(inputs)
        if self.data_format == "channels_first":
            outputs = keras.ops.moveaxis(outputs, -1, 1)
        return self.activation(outputs)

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
        """A layer that was saved with constraints still opens and predicts, but cannot train."""
        layer = super().from_config(config | dict.fromkeys(_CONSTRAINTS))
        for name in _CONSTRAINTS:
            setattr(layer, name, keras.constraints.get(config.get(name)))
        return layer

    def _linear(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def _gaussians(self) -> dict[str, Gaussian]:
        self._require_built()
        found = {"kernel": Gaussian(self.kernel, self.kernel_raw_scale, self._priors[0])}
        if self.use_bias:
            found["bias"] = Gaussian(self.bias, self.bias_raw_scale, self._priors[1])
        return found

    def _shown_arguments(self) -> dict[str, Any]:
        shown = super()._shown_arguments()
        if configs.show(self.kernel_initializer) == configs.show(self._he_normal()):
            shown["kernel_initializer"] = None
        return shown

    def _he_normal(self) -> keras.Initializer:
        return keras.initializers.HeNormal(seed=self.seed % (2**31 - 1))

    def _build_weights(self, kernel_shape: tuple[int, ...]) -> None:
        self.kernel, self.kernel_raw_scale = self._add_gaussian("kernel", kernel_shape)
        self.bias, self.bias_raw_scale = (
            self._add_gaussian("bias", kernel_shape[-1:]) if self.use_bias else (None, None)
        )
        means = [self.kernel, self.bias] if self.use_bias else [self.kernel]
        self._priors = priors.resolve(self.prior, means)
        self._build_state(self.weights)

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
        weights = self._read_weights()
        if (key := self._held_key()) is not None:
            return _gaussian.affine(self._linear, inputs, *_gaussian.weights_of_draw(weights, key))
        noise = _gaussian.Noise(self._fresh_key(), self._noise_gain.value)
        if self.estimator == "local" and _gaussian.may_be_differentiated(inputs, weights):
            return _gaussian.sampling(self._linear, inputs, weights, noise)
        return _gaussian.ESTIMATORS[self.estimator](self._linear, inputs, weights, noise)


@contextlib.contextmanager
def posterior_mean(model: keras.Layer) -> Iterator[None]:
    """A context in which the model's mean-field layers use their means instead of sampling.

    It also applies to functions that have already been traced, such as the model's `predict`. It
    does not affect the draws of a `Posterior`.

    Args:
        model: A model or layer that holds a mean-field layer, at any depth.

    Yields:
        Nothing. When the context ends, each layer's `use_mean` gets its earlier value back.
    """
    before = {layer: layer.use_mean for layer in mean_field_layers(model)}
    try:
        for layer in before:
            layer.use_mean = True
        yield
    finally:
        for layer, use_mean in before.items():
            layer.use_mean = use_mean


def check_prior(prior: Any) -> priors.PriorSpec:
    priors.check_spec(prior)
    if prior is None or (not isinstance(prior, priors.Prior) and None in prior.values()):
        raise ValueError(checks.message("prior", "given, since the KL is measured from it", prior))
    for each in [prior] if isinstance(prior, priors.Prior) else prior.values():
        priors.require_independent(each)
    return prior


def mean_field_layers(model: keras.Layer) -> list[MeanFieldLayer]:
    layers = [layer for layer in variational_layers(model) if isinstance(layer, MeanFieldLayer)]
    if not layers:
        raise ValueError(
            "`model` must hold a mean-field layer; `tfp_bdl.to_mean_field` converts stock ones. "
            f"Received: model={model!r}"
        )
    return layers


# The rest is for the initialisers. As methods, these functions would be public API.
# ruff: noqa: SLF001


@contextlib.contextmanager
def intercepting(interceptor: _Interceptor) -> Iterator[None]:
    """A context in which `interceptor` computes the outputs of every `MeanFieldLinear`.

    With it the initialisers read and replace activations in any model, subclassed ones too.
    """
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def is_intercepted() -> bool:
    return _interceptor.get() is not None


def gaussians_of(layer: MeanFieldLayer) -> dict[str, Gaussian]:
    """For a `MeanFieldLinear` the keys are `"kernel"`, and `"bias"` if it has one."""
    return layer._gaussians()


def outputs_at_mean(layer: MeanFieldLinear, inputs: Tensor) -> Tensor:
    """An interceptor that uses the layer's means."""
    return _gaussian.affine(layer._linear, inputs, *layer._read_weights().means)


def sampled_outputs(layer: MeanFieldLinear, inputs: Tensor, key: Tensor) -> Tensor:
    """As `outputs_at_mean`, but sampled with `key`. The layer's own noise does not advance."""
    return _gaussian.local(layer._linear, inputs, layer._read_weights(), _gaussian.Noise(key))
