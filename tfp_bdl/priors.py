"""Priors on a model's weights. All are centred on zero, and can be saved.

Wherever a `prior` is taken, it is one of:

- a `Prior`, for every trainable variable;
- a dict from regular expressions to priors. A variable takes the first whose pattern is found in
  its path, such as `"dense_1/kernel"`. Every variable must match, and so must every pattern;
- None, alone or as a value in the dict, which leaves it to the model's regularizers.

Left out, it is `Normal(1.0)`, and a model with a regularizer is refused, so that two priors never
count by accident. A prior that is given counts on top of any regularizer.
"""

import abc
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._backend.variables import path_of
from tfp_bdl._base import checks, configs
from tfp_bdl._base.types import DType, TensorLike

__all__ = ["Hierarchical", "Laplace", "Normal", "Prior", "StudentT"]


class Prior(abc.ABC):
    """Base class. A new prior is a subclass with one method, `distribution`.

    To be saved, it keeps each constructor argument in an attribute of the same name.

    >>> import tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> class Cauchy(bdl.priors.Prior):
    ...     def distribution(self, dtype="float32"):
    ...         return tfp.distributions.Cauchy(tf.zeros([], dtype), 1.0)
    >>> Cauchy().score([1.0, 3.0]).numpy().round(2)
    array([-1. , -0.6], dtype=float32)
    """

    @abc.abstractmethod
    def distribution(self, dtype: DType = "float32") -> tfd.Distribution:
        """The distribution of one weight. The weights are independent under it.

        Args:
            dtype: That of the weights.

        Returns:
            A scalar TFP distribution of that dtype.
        """

    def log_prob(self, weights: TensorLike) -> tf.Tensor:
        """The joint log density of a variable's weights.

        Args:
            weights: Floating-point values, of any shape.

        Returns:
            A scalar tensor.
        """
        weights = tf.convert_to_tensor(weights)
        return tf.reduce_sum(self.distribution(weights.dtype).log_prob(weights))

    def score(self, weights: TensorLike) -> tf.Tensor:
        """The gradient of `log_prob`.

        Args:
            weights: Floating-point values, of any shape.

        Returns:
            A tensor of the same shape.
        """
        weights = tf.convert_to_tensor(weights)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            log_prob = self.log_prob(weights)
        return tape.gradient(log_prob, weights, unconnected_gradients="zero")

    def get_config(self) -> dict[str, Any]:
        """What Keras saves of the prior.

        Returns:
            The constructor's arguments, read from the attributes of the same names.

        Raises:
            NotImplementedError: If a subclass lacks one of those attributes.
        """
        return configs.from_attributes(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Makes a prior from its saved form.

        Args:
            config: The result of `get_config`.

        Returns:
            A new prior with those arguments.
        """
        return cls(**configs.revived(config))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{type(self).__name__}({arguments})"


class _ScaledPrior(Prior):
    def __init__(self, scale: float = 1.0) -> None:
        self.scale = checks.positive("scale", scale)


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Normal(_ScaledPrior):
    """N(0, scale^2). It pulls as a weight decay of `1 / (scale^2 * num_data)` does.

    Args:
        scale: The standard deviation of each weight.
    """

    def distribution(self, dtype: DType = "float32") -> tfd.Distribution:
        return tfd.Normal(tf.zeros([], dtype), self.scale)

    def score(self, weights: TensorLike) -> tf.Tensor:
        return tf.convert_to_tensor(weights) * -(self.scale**-2)


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Laplace(_ScaledPrior):
    """Density proportional to exp(-|w| / scale), which favours sparse weights.

    Args:
        scale: The mean of |w|. The standard deviation is `sqrt(2)` times it.
    """

    def distribution(self, dtype: DType = "float32") -> tfd.Distribution:
        return tfd.Laplace(tf.zeros([], dtype), self.scale)


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class StudentT(_ScaledPrior):
    """Student's t: heavy tails, which let a few weights be large.

    Args:
        scale: Positive. For `df > 2` the standard deviation is `sqrt(df / (df - 2))` times it.
        df: The degrees of freedom, positive. Fewer give heavier tails.
    """

    def __init__(self, scale: float = 1.0, *, df: float = 3.0) -> None:
        super().__init__(scale)
        self.df = checks.positive("df", df)

    def distribution(self, dtype: DType = "float32") -> tfd.Distribution:
        return tfd.StudentT(self.df, tf.zeros([], dtype), self.scale)


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Hierarchical(_ScaledPrior):
    """A normal prior whose scale is inferred, for each variable, by the sampling optimizers.

    The variable's precision has a gamma prior of shape `df / 2` and mean `1 / scale^2`, and is
    integrated out exactly, which leaves a multivariate Student's t. A sampler's `temperature`
    tempers the likelihood but not this prior: sharpening it too would pull every variable to zero.
    So it does not act at temperature 0, as in the exploration stages of a `schedules.Cyclical`.
    Mean-field layers and `mcmc.ModelTarget` refuse it.

    >>> import tfp_bdl as bdl
    >>> round(float(bdl.priors.Hierarchical().inferred_scale([0.1] * 998)), 3)
    0.109

    Args:
        scale: A guess at the weights' standard deviation.
        df: How many weights that guess counts for.
    """

    def __init__(self, scale: float = 1.0, *, df: float = 2.0) -> None:
        super().__init__(scale)
        self.df = checks.positive("df", df)

    def distribution(self, dtype: DType = "float32") -> tfd.Distribution:
        """Refuses, since a variable's weights share a scale, and so are not independent.

        Args:
            dtype: Not used.

        Returns:
            It never returns.

        Raises:
            ValueError: Always.
        """
        raise ValueError(
            "`prior` must treat each weight alone here, as `Normal` or `StudentT` do; a "
            f"hierarchical one is for optimizers. Received: prior={self!r}"
        )

    def inferred_scale(self, weights: TensorLike) -> tf.Tensor:
        """The scale that a variable's weights imply.

        Args:
            weights: All of one variable's, as in one sample.

        Returns:
            A scalar tensor: the precision's mean given those weights, to the power -1/2.
        """
        weights = tf.convert_to_tensor(weights)
        squares = self.df * self.scale**2 + tf.reduce_sum(tf.square(weights))
        return tf.sqrt(squares / (self.df + tf.cast(tf.size(weights), weights.dtype)))

    def log_prob(self, weights: TensorLike) -> tf.Tensor:
        weights = tf.convert_to_tensor(weights)
        size, spread = tf.cast(tf.size(weights), weights.dtype), self.df * self.scale**2
        constant = tf.math.lgamma((self.df + size) / 2) - math.lgamma(self.df / 2)
        constant -= size / 2 * math.log(math.pi * spread)
        squares = tf.reduce_sum(tf.square(weights))
        return constant - (self.df + size) / 2 * tf.math.log1p(squares / spread)

    def score(self, weights: TensorLike) -> tf.Tensor:
        return tf.convert_to_tensor(weights) * -(self.inferred_scale(weights) ** -2)


PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | None

# A model with regularizers already has a prior. Adding the default to it is refused, but adding an
# explicit `Normal(1.0)` is not, so the two are told apart with `is`.
DEFAULT = Normal(1.0)


def factor_beside_loss(prior: Prior, temperature: TensorLike, num_data: int) -> TensorLike:
    """Internal: what multiplies the log prior in a sampler's energy, beside the mean loss.

    The target is exp(-energy / temperature), with a `temperature` already divided by `num_data`.
    A hierarchical prior is not to be tempered, so its factor cancels the temperature.
    """
    return temperature if isinstance(prior, Hierarchical) else 1 / num_data


def check_spec(prior: Any) -> PriorSpec:
    """Internal: refuses anything but a prior, a dict of them, or None."""
    rule = "a `tfp_bdl.priors.Prior`, a dict from regular expressions to priors, or None"
    by_pattern = prior if isinstance(prior, Mapping) else {"": prior}
    for pattern, value in by_pattern.items():
        if not isinstance(pattern, str) or not isinstance(value, Prior | None):
            raise TypeError(checks.message("prior", rule, prior))
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"The keys of `prior` must be regular expressions ({error}). Received: {pattern!r}"
            ) from None
    return prior


def resolve(prior: PriorSpec, variables: Sequence[keras.Variable]) -> list[Prior | None]:
    """Internal: the prior of each variable."""
    if prior is DEFAULT:
        _refuse_second_prior(variables)
    if not isinstance(prior, Mapping):
        return [prior] * len(variables)
    paths = [path_of(variable) for variable in variables]
    unclaimed = set(paths)
    for pattern in prior:
        matched = {path for path in paths if re.search(pattern, path)}
        if not matched & unclaimed and len(matched) < len(set(paths)):
            raise ValueError(
                "Every pattern in `prior` must match a trainable variable that no earlier one "
                f"takes. Received: {pattern!r}, with the paths {paths}"
            )
        unclaimed -= matched
    return [_first_match(prior, path) for path in paths]


def by_path(variables: Sequence[keras.Variable], each: Sequence[Prior | None]) -> PriorSpec:
    """Internal: the `prior` that resolves to these priors, one for each variable."""
    spec = {f"^{re.escape(path_of(v))}$": p for v, p in zip(variables, each, strict=True)}
    if list(map(describe, resolve(spec, variables))) != list(map(describe, each)):
        raise ValueError(f"Variables with different priors need different paths. Received: {spec}")
    return spec


def serialize(prior: PriorSpec) -> Any:
    """Internal: a JSON form of `prior` that keeps the patterns' order."""
    if prior is DEFAULT:
        return "default"
    if isinstance(prior, Mapping):
        return [[pattern, serialize(value)] for pattern, value in prior.items()]
    return keras.saving.serialize_keras_object(prior)


def describe(prior: PriorSpec) -> Any:
    """Internal: `prior` as text, or a dict of texts, for `Posterior.settings`."""
    if isinstance(prior, Mapping):
        return {pattern: describe(value) for pattern, value in prior.items()}
    try:
        return None if prior is None else repr(prior)
    except NotImplementedError:  # A prior of the user's own need not have a config.
        return type(prior).__name__


def deserialize(config: Any, custom_objects: dict[str, Any] | None = None) -> Any:
    """Internal: the inverse of `serialize`."""
    if config == "default":
        return DEFAULT
    if isinstance(config, list):
        return {pattern: deserialize(value, custom_objects) for pattern, value in config}
    return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)


def _first_match(priors: Mapping[str, Prior | None], path: str) -> Prior | None:
    for pattern, prior in priors.items():
        if re.search(pattern, path):
            return prior
    raise ValueError(
        f"`prior` must have a pattern for every trainable variable, and none matches {path!r}. "
        f"A last entry '.*' covers the rest. Received: patterns {list(priors)}"
    )


def _refuse_second_prior(variables: Sequence[keras.Variable]) -> None:
    regularized = [path_of(v) for v in variables if getattr(v, "regularizer", None) is not None]
    if regularized:
        raise ValueError(
            f"`prior` was left at its default, {DEFAULT}, but {regularized} already have a "
            "regularizer or belong to a variational layer, so two priors would count. Pass "
            "`prior=None` to leave it to the model, or an explicit prior to apply both."
        )
