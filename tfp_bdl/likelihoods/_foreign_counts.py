"""TFP's distributions of counts and of extra zeros, corrected where they differ from our laws.

In float32 TFP's log-probabilities of large counts are lost to cancellation, and its Poisson CDF
is wrong for large rates in any dtype.
"""

from typing import Any

import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl.likelihoods._count_laws import NegativeBinomialLaw, PoissonLaw
from tfp_bdl.likelihoods._laws import Law


class _PreciseCounts:
    """Computes in float64, and takes the tails from our law."""

    _plain: type[tfd.Distribution]
    parameters: dict[str, Any]

    def _law(self, wide: Any) -> Law:
        raise NotImplementedError

    def _in_float64(self) -> tfd.Distribution:
        numbers = self._plain.parameter_properties()
        given = {name: v for name in numbers if (v := getattr(self, name)) is not None}
        wide = {name: _wide(value) for name, value in given.items()}
        return self._plain(**{**self.parameters, **wide})

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._in_float64().log_prob(_wide(x)), x.dtype)

    def _cdf(self, x: tf.Tensor) -> tf.Tensor:
        whole, rest, _ = self._law(self._in_float64()).cdf(tf.floor(_finite(x)))
        return tf.cast(whole + rest, x.dtype)

    def _log_survival_function(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._law(self._in_float64()).log_survival(_finite(x)), x.dtype)

    def _survival_function(self, x: tf.Tensor) -> tf.Tensor:
        return tf.exp(self._log_survival_function(x))


class PrecisePoisson(_PreciseCounts, tfd.Poisson):
    _plain = tfd.Poisson

    def _law(self, wide: tfd.Poisson) -> Law:
        return PoissonLaw(wide.log_rate_parameter())


class PreciseNegativeBinomial(_PreciseCounts, tfd.NegativeBinomial):
    _plain = tfd.NegativeBinomial

    def _law(self, wide: tfd.NegativeBinomial) -> Law:
        log_size = tf.math.log(wide.total_count)
        return NegativeBinomialLaw(wide.logits_parameter() + log_size, -log_size)


class ZerosAndDensity(tfd.Mixture):
    """Its components are a point mass at 0 and a density, which adds nothing to P(Y = 0)."""

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        log_extra, log_rest = tf.unstack(tf.nn.log_softmax(self.cat.logits_parameter()), 2, -1)
        of_rest = self.components[1].log_prob(tf.where(x == 0, tf.constant(0.5, x.dtype), x))
        return tf.where(x == 0, log_extra, log_rest + of_rest)


_PRECISE = {kind._plain: kind for kind in (PrecisePoisson, PreciseNegativeBinomial)}  # noqa: SLF001


def made_precise(value: Any) -> Any:
    """A distribution with ours in place of TFP's counts, also among its parts; or else itself."""
    if type(value) in _PRECISE:
        return _PRECISE[type(value)](**value.parameters)
    if isinstance(value, list | tuple):
        parts = list(map(made_precise, value))
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not isinstance(value, tfd.Distribution) or not can_be_copied(value):
        return value
    own = value.parameters
    changed = {name: new for name in own if (new := made_precise(own[name])) is not own[name]}
    return value.copy(**changed) if changed else value


def can_be_copied(distribution: tfd.Distribution) -> bool:
    """Only TFP's classes and ours are sure to be made again from their parameters."""
    return type(distribution).__module__.startswith(("tensorflow_probability.", __name__))


def _wide(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


def _finite(x: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(_wide(x), -1.0, 1e30)
