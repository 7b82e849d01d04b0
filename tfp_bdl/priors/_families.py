"""The prior distributions of one variable's weights."""

import abc
import contextlib
import math
import zlib
from typing import Any, Self

import keras
import numpy as np
from scipy import stats

from tfp_bdl._backend import autodiff, ops, path_of, tfd
from tfp_bdl._base import Distribution, DType, Tensor, TensorLike, checks, configs


class Prior(abc.ABC):
    """The base class. To make a new prior, subclass it and define `distribution`.

    To be saved, a subclass must keep each constructor argument in an attribute of the same name.

    >>> import tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> class Cauchy(bdl.priors.Prior):
    ...     def distribution(self, dtype="float32"):
    ...         return tfp.distributions.Cauchy(tf.zeros([], dtype), 1.0)
    >>> Cauchy().score([1.0, 3.0]).numpy().round(2)
    array([-1. , -0.6], dtype=float32)
    """

    @abc.abstractmethod
    def distribution(self, dtype: DType = "float32") -> Distribution:
        """The distribution of one weight. The weights are independent.

        Args:
            dtype: The dtype of the weights.

        Returns:
            A TFP distribution of that dtype: a scalar one, or a batch that broadcasts to the
                variable. Its support must be all the real numbers.
        """

    def log_prob(self, weights: TensorLike) -> Tensor:
        """The joint log density of a variable's weights.

        Args:
            weights: Floating-point values, of any shape.

        Returns:
            A scalar tensor.
        """
        return ops.sum(self._log_densities(ops.convert(weights)))

    def score(self, weights: TensorLike) -> Tensor:
        """The gradient of `log_prob`.

        Args:
            weights: Floating-point values, of any shape.

        Returns:
            A tensor of the same shape.
        """
        return autodiff.gradient(self.log_prob, ops.convert(weights))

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
        # A run's stored settings contain this text, so its form must not change.
        try:
            arguments = self._shown_arguments()
        except NotImplementedError:  # A prior of the user's own need not have a config.
            return type(self).__name__
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _shown_arguments(self) -> list[str]:
        return [f"{name}={value!r}" for name, value in self.get_config().items()]

    def _log_densities(self, weights: Tensor) -> Tensor:
        weights = ops.for_tfp(weights)
        return self.distribution(weights.dtype).log_prob(weights)


class _ScaledPrior(Prior):
    """A prior with a centre and a scale."""

    def __init__(self, scale: TensorLike = 1.0, *, loc: TensorLike = 0) -> None:
        self.scale = _number_or_array("scale", scale, is_positive=True)
        self.loc = _number_or_array("loc", loc, is_positive=False)

    def get_config(self) -> dict[str, Any]:
        return {name: configs.packed(value) for name, value in self._arguments().items()}

    def _shown_arguments(self) -> list[str]:
        return [f"{name}={_shown(value)}" for name, value in self._arguments().items()]

    def _arguments(self) -> dict[str, Any]:
        """A centre of zero is left out, so that a run's stored settings still match."""
        arguments = super().get_config()
        if isinstance(arguments.get("loc"), float) and not arguments["loc"]:
            del arguments["loc"]
        return arguments

    def _parameters(self, dtype: DType) -> tuple[Tensor, Tensor]:
        return ops.for_tfp(ops.cast(self.loc, dtype)), ops.for_tfp(ops.cast(self.scale, dtype))

    def _centred(self, weights: TensorLike) -> Tensor:
        weights = ops.convert(weights)
        return weights - ops.cast(self.loc, weights.dtype) if np.any(self.loc) else weights


class _Standardised(_ScaledPrior):
    """A prior with formulas in `(w - loc) / scale`, so that it needs no TFP."""

    def score(self, weights: TensorLike) -> Tensor:
        if self._has_own_density():
            return super().score(weights)
        centred = self._centred(weights)
        scale = ops.cast(self.scale, centred.dtype)
        return self._standard_score(centred / scale) / scale

    def _has_own_density(self) -> bool:
        """Whether a user's subclass has replaced the formulas."""
        return not has_formulas(self) or type(self).log_prob is not Prior.log_prob

    def _log_densities(self, weights: Tensor) -> Tensor:
        if not has_formulas(self):
            return super()._log_densities(weights)
        scale = ops.cast(self.scale, weights.dtype)
        return self._standard_log_density(self._centred(weights) / scale) - ops.log(scale)

    @abc.abstractmethod
    def _standard_log_density(self, z: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _standard_score(self, z: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _standard_variance(self) -> float: ...


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Normal(_Standardised):
    """N(loc, scale^2), which acts like a weight decay of `1 / (scale^2 * num_data)`.

    Args:
        scale: The standard deviation of each weight.
        loc: The centre. Both `loc` and `scale` may be arrays that broadcast to the variable.
    """

    def distribution(self, dtype: DType = "float32") -> Distribution:
        return tfd.Normal(*self._parameters(dtype))

    def score(self, weights: TensorLike) -> Tensor:
        if self._has_own_density():
            return super().score(weights)
        centred = self._centred(weights)
        return centred * ops.cast(-(self.scale**-2), centred.dtype)

    def _standard_log_density(self, z: Tensor) -> Tensor:
        return -0.5 * (ops.square(z) + math.log(2 * math.pi))

    def _standard_score(self, z: Tensor) -> Tensor:
        return -z

    def _standard_variance(self) -> float:
        return 1.0


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Laplace(_Standardised):
    """Density proportional to exp(-|w - loc| / scale), which favours sparse weights.

    Args:
        scale: The mean of |w - loc|. The standard deviation is `sqrt(2)` times it.
        loc: The centre. Both `loc` and `scale` may be arrays that broadcast to the variable.
    """

    def distribution(self, dtype: DType = "float32") -> Distribution:
        return tfd.Laplace(*self._parameters(dtype))

    def _standard_log_density(self, z: Tensor) -> Tensor:
        return -ops.abs(z) - math.log(2)

    def _standard_score(self, z: Tensor) -> Tensor:
        return -ops.sign(z)

    def _standard_variance(self) -> float:
        return 2.0


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class StudentT(_Standardised):
    """Student's t: heavy tails, which let a few weights be large.

    Args:
        scale: Positive. For `df > 2` the standard deviation is `sqrt(df / (df - 2))` times it.
        df: The degrees of freedom, positive. Fewer give heavier tails.
        loc: The centre. Both `loc` and `scale` may be arrays that broadcast to the variable.
    """

    def __init__(self, scale: TensorLike = 1.0, *, df: float = 3.0, loc: TensorLike = 0) -> None:
        super().__init__(scale, loc=loc)
        self.df = checks.positive("df", df)

    def distribution(self, dtype: DType = "float32") -> Distribution:
        return tfd.StudentT(self.df, *self._parameters(dtype))

    def _standard_log_density(self, z: Tensor) -> Tensor:
        peak = float(stats.t.logpdf(0, self.df))
        return peak - (self.df + 1) / 2 * ops.log1p(ops.square(z) / self.df)

    def _standard_score(self, z: Tensor) -> Tensor:
        return -(self.df + 1) * z / (self.df + ops.square(z))

    def _standard_variance(self) -> float:
        return self.df / (self.df - 2) if self.df > 2 else math.inf


@keras.saving.register_keras_serializable("tfp_bdl.priors")
class Hierarchical(_ScaledPrior):
    """A normal prior whose scale is inferred, for each variable, by the sampling optimizers.

    The variable's precision has a gamma prior of shape `df / 2` and mean `1 / scale^2`, and is
    integrated out exactly, which leaves a multivariate Student's t. A sampler's `temperature`
    tempers the likelihood but not this prior: sharpening it too would pull every variable to `loc`.
    So the prior has no effect at temperature 0, as in the exploration stages of a
    `schedules.Cyclical`. Mean-field layers and `mcmc.ModelTarget` refuse it.

    >>> import tfp_bdl as bdl
    >>> round(float(bdl.priors.Hierarchical().inferred_scale([0.1] * 998)), 3)
    0.109

    Args:
        scale: A guess at the weights' standard deviation.
        df: How many weights that guess counts for.
        loc: The centre. Both `loc` and `scale` may be arrays that broadcast to the variable.
    """

    def __init__(self, scale: TensorLike = 1.0, *, df: float = 2.0, loc: TensorLike = 0) -> None:
        super().__init__(scale, loc=loc)
        self.df = checks.positive("df", df)

    def distribution(self, dtype: DType = "float32") -> Distribution:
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

    def inferred_scale(self, weights: TensorLike) -> Tensor:
        """The scale that a variable's weights imply.

        Args:
            weights: All the weights of one variable, as in one sample.

        Returns:
            The precision's mean given those weights, to the power -1/2, in the shape of `scale`.
        """
        size, squares, scale = self._standardized(weights)
        return scale * ops.sqrt((self.df + squares) / (self.df + size))

    def log_prob(self, weights: TensorLike) -> Tensor:
        size, squares, _ = self._standardized(weights)
        constant = ops.lgamma((self.df + size) / 2) - math.lgamma(self.df / 2)
        constant -= size * float(np.mean(np.log(self.scale)) + math.log(math.pi * self.df) / 2)
        return constant - (self.df + size) / 2 * ops.log1p(squares / self.df)

    def score(self, weights: TensorLike) -> Tensor:
        return self._centred(weights) * -(self.inferred_scale(weights) ** -2)

    def _standardized(self, weights: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
        """The number of weights, their sum of squares in units of `scale`, and `scale`."""
        centred = self._centred(weights)
        scale = ops.cast(self.scale, centred.dtype)
        squares = ops.sum(ops.square(centred / scale))
        return ops.cast(ops.size(centred), centred.dtype), squares, scale


def check_fit(prior: Prior | None, variable: keras.Variable) -> None:
    """Refuses an array that would not broadcast to the variable, or would enlarge it."""
    for name in ("loc", "scale") if isinstance(prior, _ScaledPrior) else ():
        shape, own = np.shape(getattr(prior, name)), tuple(variable.shape)
        if not checks.broadcasts_to(shape, own):
            raise ValueError(
                f"The prior's `{name}` must broadcast to {path_of(variable)}, of shape {own}; a "
                f"dict gives each variable a prior of its own. Received: {name}.shape={shape}"
            )


def has_formulas(prior: Prior) -> bool:
    """Whether it is a built-in prior of independent weights, with `distribution` unchanged."""
    return isinstance(prior, _Standardised) and prior.distribution.__module__ == __name__


def require_independent(prior: Prior) -> None:
    """Raises for a prior that does not factorise, such as `Hierarchical`."""
    if not has_formulas(prior):
        prior.distribution()


def log_densities(prior: Prior, weights: Tensor) -> Tensor:
    """The log density of each weight, for a prior of independent weights."""
    return prior._log_densities(weights)  # noqa: SLF001


def nearest_normal(prior: Prior) -> tuple[Any, Any]:
    """The prior's mean and standard deviation; its `loc` and `scale` where those do not exist."""
    loc, scale = getattr(prior, "loc", 0.0), getattr(prior, "scale", 1.0)
    mean: Any = math.nan
    stddev: Any = math.nan
    if isinstance(prior, _Standardised) and has_formulas(prior):
        stddev = scale * prior._standard_variance() ** 0.5  # noqa: SLF001
    else:
        with contextlib.suppress(NotImplementedError):
            mean = np.asarray(prior.distribution("float64").mean())
        with contextlib.suppress(NotImplementedError):
            stddev = np.asarray(prior.distribution("float64").stddev())
    return np.where(np.isfinite(mean), mean, loc), np.where(np.isfinite(stddev), stddev, scale)


def typical_scale(prior: Prior | None) -> float:
    """One number for the width of a built-in prior, and infinity for any other."""
    return float(np.mean(prior.scale)) if isinstance(prior, _ScaledPrior) else math.inf


def from_centre(prior: Prior, weights: Tensor) -> Tensor:
    """The weights minus the centre of a built-in prior."""
    return prior._centred(weights) if isinstance(prior, _ScaledPrior) else weights  # noqa: SLF001


def kl_from_normal(prior: Prior, mean: Tensor, scale: Tensor) -> Tensor | None:
    """KL(N(mean, scale^2) || prior) for each weight; None if it has no closed form."""
    if not has_formulas(prior):
        posterior = tfd.Normal(ops.for_tfp(mean), ops.for_tfp(scale))
        with contextlib.suppress(NotImplementedError):
            return tfd.kl_divergence(posterior, prior.distribution(posterior.dtype))
    elif isinstance(prior, Normal):
        loc, width = ops.cast(prior.loc, mean.dtype), ops.cast(prior.scale, mean.dtype)
        spread = ops.square((mean - loc) / width) + ops.square(scale / width)
        return 0.5 * (spread - 1) - ops.log(scale / width)
    return None


def is_plain_normal(prior: Prior | None) -> bool:
    """Whether it is a normal centred on zero, with one scale for all the weights."""
    return type(prior) is Normal and not np.ndim(prior.scale) and not np.any(prior.loc)


def _number_or_array(name: str, value: TensorLike, *, is_positive: bool) -> Any:
    if not np.ndim(value):
        return (checks.positive if is_positive else checks.number)(name, value)
    array = np.array(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(checks.message(name, "a number, or an array of them", value))
    if not (array.size and np.isfinite(array).all()) or (is_positive and array.min() <= 0):
        rule = "positive and finite" if is_positive else "finite"
        raise ValueError(checks.message(name, rule, value))
    array = array if array.dtype == np.float32 else array.astype(np.float64)
    array.flags.writeable = False
    return array


def _shown(value: Any) -> str:
    """An array by its shape and checksum, which tells two runs' priors apart."""
    if not isinstance(value, np.ndarray):
        return repr(value)
    return f"<array {value.shape} {zlib.crc32(value.tobytes()):08x}>"
