"""A user's own TFP distribution, behind the interface of the built-in formulas."""

import functools
from typing import Any, Self

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods import _foreign_cdf, _foreign_tail, _special, _weighting
from tfp_bdl.likelihoods._foreign_cdf import CONTINUOUS, DISCRETE, needing
from tfp_bdl.likelihoods._foreign_counts import can_be_copied, made_precise
from tfp_bdl.likelihoods._laws import Cdf, Law


class ForeignLaw(Law):
    """What the distribution cannot give raises a `NotImplementedError` that says what to add."""

    has_moments = False
    has_exact_cdf = False

    def __init__(
        self,
        distribution: tfd.Distribution,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self._joint = self._marginal = made_precise(distribution)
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

    def distribution(self) -> tfd.Distribution:
        return self._joint

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return self._joint.log_prob(y)

    def log_prob_of_part(self, y: tf.Tensor, is_read: tf.Tensor) -> tf.Tensor:
        return self._marginal.log_prob(y)

    def mean(self) -> tf.Tensor:
        if self._is_ordinal:
            return self._answer(self._marginal.categorical_probs())
        if self.task != "regression":
            return self._answer(self._marginal.probs_parameter())
        with needing(self._marginal, "mean", "_mean"):
            return self._answer(self._marginal.mean())

    def draw(self, generator: Any) -> tf.Tensor:
        return self._joint.sample(seed=tf.constant(generator.seed, tf.int32))

    def mode(self) -> tf.Tensor:
        return self._joint.mode()

    def location(self) -> tf.Tensor:
        return self._joint.loc if self.task == "regression" else self._joint.logits

    def variance(self) -> tf.Tensor:
        with needing(self._marginal, "variance", "_variance"):
            return self._answer(self._marginal.variance())

    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        joint = self._joint
        shape = tf.concat([joint.batch_shape_tensor(), joint.event_shape_tensor()], 0)
        return joint.batch_shape.concatenate(joint.event_shape), shape

    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        return type(self)(self._joint, dtype, shape)

    def cdf(self, value: tf.Tensor) -> Cdf:
        """`value` is `[values, 1, targets]`, for a law arranged as `[draws, targets]`."""
        assert self._shape
        spread = tf.tile(value, [1, self._shape[0], 1])
        own = tf.reshape(spread, tf.concat([[-1], self.target_shape()[1]], 0))
        at_most, density = (
            tf.cast(tf.reshape(each, tf.shape(spread)), value.dtype)
            for each in self._measure(tf.cast(own, self._precision))
        )
        whole = tf.cast(at_most > 0.5, value.dtype)
        return Cdf(whole, at_most - whole, density)

    def log_survival(self, value: tf.Tensor) -> tf.Tensor:
        return _foreign_tail.log_survival(self._joint, value)

    def gated(self, is_read: tf.Tensor) -> Self:
        plain = self._joint
        if self.is_joint or plain.batch_shape.rank is None or not can_be_copied(plain):
            return self
        changed = {
            name: _weighting.gated_by_target(value, is_read)
            for name, value in plain.parameters.items()
            if tf.is_tensor(value) and value.dtype.is_floating and value.shape.rank
            if value.shape.as_list() == plain.batch_shape.as_list() and _is_scalar(plain, name)
        }
        return type(self)(plain.copy(**changed)) if changed else self

    def gives_masses(self) -> bool:
        if self._kinds not in ({DISCRETE}, {CONTINUOUS}):
            what = "way to say whether it is discrete, for which that method returns None"
            with needing(self._marginal, what, "_default_event_space_bijector"):
                raise NotImplementedError
        return self._kinds == {DISCRETE}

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
        return _foreign_cdf.kinds_in(self._joint)

    @functools.cached_property
    def _measure(self) -> _foreign_cdf.Measure:
        """It holds tensors, so its first use must not be inside a traced loop."""
        return _foreign_cdf.measure_of(self._joint)

    @property
    def _precision(self) -> tf.DType:
        if self._joint.dtype.is_floating:
            return self._joint.dtype
        parameters = (each for each in self._marginal.parameters.values() if tf.is_tensor(each))
        return next((each.dtype for each in parameters if each.dtype.is_floating), tf.float32)

    def _answer(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.reshape(values, self._shape) if self._shape else values
        return tf.cast(values, self._dtype or values.dtype)


def _is_scalar(distribution: tfd.Distribution, name: str) -> bool:
    """Whether the parameter has one number for each member of the batch."""
    try:
        return bool(distribution.parameter_properties()[name].event_ndims == 0)
    except (NotImplementedError, KeyError):
        return False
