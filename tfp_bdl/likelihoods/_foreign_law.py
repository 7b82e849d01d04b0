"""A user's own TFP distribution, behind the interface of the built-in formulas."""

from typing import Self

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods._laws import Cdf, Law

_COUNTS = (tfd.Poisson, tfd.NegativeBinomial, tfd.Binomial, tfd.Geometric, tfd.BetaBinomial)


class ForeignLaw(Law):
    """What the distribution cannot give raises TFP's `NotImplementedError`."""

    has_moments = False

    def __init__(
        self,
        distribution: tfd.Distribution,
        dtype: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self._joint = self._marginal = distribution
        while isinstance(self._marginal, tfd.Independent):
            self._marginal = self._marginal.distribution
        if isinstance(self._marginal, tfd.Categorical | tfd.OneHotCategorical):
            self.task = "categorical"
        elif isinstance(self._marginal, tfd.Bernoulli):
            self.task = "binary"
        self.is_discrete = isinstance(self._marginal, _COUNTS)
        self._dtype, self._shape = dtype, shape

    def log_prob(self, y: tf.Tensor) -> tf.Tensor:
        return self._joint.log_prob(y)

    def mean(self) -> tf.Tensor:
        is_real = self.task == "regression"
        return self._answer(self._marginal.mean() if is_real else self._marginal.probs_parameter())

    def variance(self) -> tf.Tensor:
        return self._answer(self._marginal.variance())

    def target_shape(self) -> tuple[tf.TensorShape, tf.Tensor]:
        joint = self._joint
        shape = tf.concat([joint.batch_shape_tensor(), joint.event_shape_tensor()], 0)
        return joint.batch_shape.concatenate(joint.event_shape), shape

    def arranged(self, dtype: str, shape: tuple[int, ...] | None = None) -> Self:
        return type(self)(self._joint, dtype, shape)

    def cdf(self, value: tf.Tensor) -> Cdf:
        """`value` is `[values, 1, targets]`, for a law arranged as `[draws, targets]`."""
        if self._marginal.event_shape.rank:
            raise NotImplementedError(f"{self._marginal.name} has no CDF for each target alone.")
        assert self._shape
        spread = tf.tile(value, [1, self._shape[0], 1])
        own = tf.reshape(spread, tf.concat([[-1], self.target_shape()[1]], 0))
        own = tf.cast(own, self._marginal.dtype)

        def at_value(result: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.reshape(result, tf.shape(spread)), value.dtype)

        is_inside, inside = self._support(own)
        # Beyond its support a distribution of TFP gives NaN or any number, in gradients too.
        safe = tf.where(is_inside, own, inside)
        at_most = at_value(
            tf.where(is_inside, self._marginal.cdf(safe), tf.cast(own > inside, own.dtype))
        )
        density = (
            None
            if self.is_discrete
            else at_value(tf.where(is_inside, self._marginal.prob(safe), 0))
        )
        whole = tf.cast(at_most > 0.5, value.dtype)
        return Cdf(whole, at_most - whole, density)

    def _support(self, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Whether each value lies in it, as far as TFP says; and values that do."""
        try:
            onto = self._marginal.experimental_default_event_space_bijector()
        except NotImplementedError:
            onto = None
        if onto is None or self.is_discrete:
            return tf.ones_like(values, tf.bool), values
        inside = tf.stop_gradient(onto.forward(tf.zeros_like(values)))
        return tf.math.is_finite(onto.inverse(values)), inside

    def _answer(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.reshape(values, self._shape) if self._shape else values
        return tf.cast(values, self._dtype or values.dtype)
