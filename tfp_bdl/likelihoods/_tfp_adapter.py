"""A user's own TFP distribution, behind the interface of the built-in formulas."""

import functools
from typing import Any, Self

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods import _special, _targets, _tfp_cdf
from tfp_bdl.likelihoods._count_distributions import (
    NegativeBinomialDistribution,
    PoissonDistribution,
)
from tfp_bdl.likelihoods._distributions import Cdf, Distribution
from tfp_bdl.likelihoods._tfp_cdf import CONTINUOUS, DISCRETE, requiring


class TfpAdapter(Distribution):
    """A method that the TFP distribution lacks raises an error that says what to define."""

    has_moments = False
    has_exact_cdf = False

    def __init__(
        self,
        distribution: tfd.Distribution,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self._joint = self._marginal = _with_precise_counts(distribution)
        while isinstance(self._marginal, tfd.Independent):
            self._marginal = self._marginal.distribution
        is_categorical = isinstance(self._marginal, tfd.Categorical | tfd.OneHotCategorical)
        self._is_ordinal = hasattr(self._marginal, "categorical_probs")
        if is_categorical or self._is_ordinal:
            self.task = "categorical"
        elif isinstance(self._marginal, tfd.Bernoulli | tfd.ProbitBernoulli):
            self.task = "binary"
        self.is_joint = bool(distribution.event_shape.rank)
        self._dtype, self._shape = dtype, shape

    @property
    def has_atoms(self) -> bool:  # type: ignore[override]
        return self._kinds != {CONTINUOUS}

    def to_tfp(self) -> tfd.Distribution:
        return self._joint

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return self._joint.log_prob(y)

    def marginal_log_prob(self, y: tf.Tensor, is_read: tf.Tensor) -> tf.Tensor:
        return self._marginal.log_prob(y)

    def mean(self) -> tf.Tensor:
        if self._is_ordinal:
            return self._reshape_and_cast(self._marginal.categorical_probs())
        if self.task != "regression":
            return self._reshape_and_cast(self._marginal.probs_parameter())
        with requiring(self._marginal, "mean", "_mean"):
            return self._reshape_and_cast(self._marginal.mean())

    def complement(self) -> tf.Tensor:
        return self._reshape_and_cast(self._marginal.prob(0))

    def draw(self, generator: Any) -> tf.Tensor:
        return self._joint.sample(seed=tf.constant(generator.seed, tf.int32))

    def mode(self) -> tf.Tensor:
        return self._joint.mode()

    def location(self) -> tf.Tensor:
        return self._joint.loc if self.task == "regression" else self._joint.logits

    def variance(self) -> tf.Tensor:
        with requiring(self._marginal, "variance", "_variance"):
            return self._reshape_and_cast(self._marginal.variance())

    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        joint = self._joint
        shape = tf.concat([joint.batch_shape_tensor(), joint.event_shape_tensor()], 0)
        return joint.batch_shape.concatenate(joint.event_shape), shape

    def marginals(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        return type(self)(self._joint, dtype, shape)

    def cdf(self, value: tf.Tensor) -> Cdf:
        """`value` is `[values, 1, targets]`, for marginals of shape `[draws, targets]`."""
        assert self._shape
        spread = tf.tile(value, [1, self._shape[0], 1])
        own = tf.reshape(spread, tf.concat([[-1], self._target_shape], 0))
        at_most, density = (
            tf.cast(tf.reshape(each, tf.shape(spread)), value.dtype)
            for each in self._marginal_cdf(tf.cast(own, self._precision))
        )
        whole = tf.cast(at_most > 0.5, value.dtype)
        return Cdf(whole, at_most - whole, density)

    def log_survival(self, value: tf.Tensor) -> tf.Tensor:
        return _tfp_cdf.log_survival(self._joint, value)

    def without_unread_gradients(self, is_read: tf.Tensor) -> Self:
        plain = self._joint
        if self.is_joint or plain.batch_shape.rank is None or not _can_be_copied(plain):
            return self
        changed = {
            name: _targets.stop_unread_gradients(value, is_read)
            for name, value in plain.parameters.items()
            if tf.is_tensor(value) and value.dtype.is_floating and value.shape.rank
            if value.shape.as_list() == plain.batch_shape.as_list() and _is_scalar(plain, name)
        }
        return type(self)(plain.copy(**changed)) if changed else self

    def has_probability_mass(self) -> bool:
        if self._kinds not in ({DISCRETE}, {CONTINUOUS}):
            what = "way to say whether it is discrete, for which that method returns None"
            with requiring(self._marginal, what, "_default_event_space_bijector"):
                raise NotImplementedError
        return self._kinds == {DISCRETE}

    def has_integer_values(self) -> bool:
        return self._kinds == {DISCRETE} and bool(_tfp_cdf.has_integer_values(self._joint))

    def precision(self, dtype: str) -> str:
        return dtype if self._precision == tf.float64 else "float32"

    def just_below(self, value: tf.Tensor) -> tf.Tensor:
        return _special.just_below(value, self._precision)

    def tempered(self, temperature: float) -> Self | None:
        plain, kind = self._joint, type(self._joint)
        if kind in (tfd.Categorical, tfd.Bernoulli):
            return type(self)(kind(logits=plain.logits_parameter() / temperature))
        if self._is_ordinal:
            return type(self)(tfd.Categorical(logits=plain.categorical_log_probs() / temperature))
        if kind in (tfd.Normal, tfd.LogNormal, tfd.Laplace):
            power = 1 if kind is tfd.Laplace else 0.5
            return type(self)(kind(plain.loc, plain.scale * temperature**power))
        if kind is tfd.StudentT:
            return type(self)(kind(plain.df, plain.loc, plain.scale * temperature**0.5))
        return None

    @functools.cached_property
    def _kinds(self) -> set[str]:
        return _tfp_cdf.kinds_in(self._joint)

    @functools.cached_property
    def _marginal_cdf(self) -> _tfp_cdf.CdfAndDensity:
        """The function holds tensors, so its first use must not be inside a traced loop."""
        return _tfp_cdf.marginal_cdf(self._joint)

    @functools.cached_property
    def _target_shape(self) -> tf.Tensor:
        """TFP is slow to work it out. As for `_marginal_cdf`, its first use is outside any loop."""
        return self.target_shape()[1]

    @property
    def _precision(self) -> tf.DType:
        if self._joint.dtype.is_floating:
            return self._joint.dtype
        parameters = (each for each in self._marginal.parameters.values() if tf.is_tensor(each))
        return next((each.dtype for each in parameters if each.dtype.is_floating), tf.float32)

    def _reshape_and_cast(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.reshape(values, self._shape) if self._shape else values
        return tf.cast(values, self._dtype or values.dtype)


def _is_scalar(distribution: tfd.Distribution, name: str) -> bool:
    """Whether the parameter has one number for each member of the batch."""
    try:
        return bool(distribution.parameter_properties()[name].event_ndims == 0)
    except (NotImplementedError, KeyError):
        return False


class _PreciseCounts:
    """A mixin that computes in float64, and takes the tails from the built-in formulas.

    In float32 TFP's log-probabilities of large counts are lost to cancellation, and its Poisson CDF
    is wrong for large rates in any dtype.
    """

    _plain: type[tfd.Distribution]
    parameters: dict[str, Any]

    def _built_in(self, wide: Any) -> Distribution:
        raise NotImplementedError

    def _in_float64(self) -> tfd.Distribution:
        numbers = self._plain.parameter_properties()
        given = {name: v for name in numbers if (v := getattr(self, name)) is not None}
        wide = {name: _to_float64(value) for name, value in given.items()}
        return self._plain(**{**self.parameters, **wide})

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._in_float64().log_prob(_to_float64(x)), x.dtype)

    def _cdf(self, x: tf.Tensor) -> tf.Tensor:
        whole, rest, _ = self._built_in(self._in_float64()).cdf(tf.floor(_finite(x)))
        return tf.cast(whole + rest, x.dtype)

    def _log_survival_function(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._built_in(self._in_float64()).log_survival(_finite(x)), x.dtype)

    def _survival_function(self, x: tf.Tensor) -> tf.Tensor:
        return tf.exp(self._log_survival_function(x))


class PrecisePoisson(_PreciseCounts, tfd.Poisson):
    _plain = tfd.Poisson

    def _built_in(self, wide: tfd.Poisson) -> Distribution:
        return PoissonDistribution(wide.log_rate_parameter())


class PreciseNegativeBinomial(_PreciseCounts, tfd.NegativeBinomial):
    _plain = tfd.NegativeBinomial

    def _built_in(self, wide: tfd.NegativeBinomial) -> Distribution:
        log_size = tf.math.log(wide.total_count)
        return NegativeBinomialDistribution(wide.logits_parameter() + log_size, -log_size)


class ZerosAndDensity(tfd.Mixture):
    """Its components are a point mass at 0 and a density, which adds nothing to P(Y = 0)."""

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        log_extra, log_rest = tf.unstack(tf.nn.log_softmax(self.cat.logits_parameter()), 2, -1)
        of_rest = self.components[1].log_prob(tf.where(x == 0, tf.constant(0.5, x.dtype), x))
        return tf.where(x == 0, log_extra, log_rest + of_rest)


_PRECISE = {kind._plain: kind for kind in (PrecisePoisson, PreciseNegativeBinomial)}  # noqa: SLF001


def _with_precise_counts(value: Any) -> Any:
    """Replaces TFP's Poisson and negative binomial by the precise ones, at any depth."""
    if type(value) in _PRECISE:
        return _PRECISE[type(value)](**value.parameters)
    if isinstance(value, list | tuple):
        parts = list(map(_with_precise_counts, value))
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not isinstance(value, tfd.Distribution) or not _can_be_copied(value):
        return value
    own = value.parameters
    changed = {
        name: new for name in own if (new := _with_precise_counts(own[name])) is not own[name]
    }
    return value.copy(**changed) if changed else value


def _can_be_copied(distribution: tfd.Distribution) -> bool:
    """Only TFP's classes and ours are sure to be made again from their parameters."""
    return type(distribution).__module__.startswith(("tensorflow_probability.", __name__))


def _to_float64(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


def _finite(x: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(_to_float64(x), -1.0, 1e30)
