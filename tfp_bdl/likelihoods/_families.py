"""The built-in likelihoods."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from tensorflow_probability import distributions as tfd

from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl.likelihoods import _laws, _special
from tfp_bdl.likelihoods._likelihood import Likelihood

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")


class _Classifier(Likelihood):
    _metric_names = ("accuracy",)

    def __init__(self, *, from_logits: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = bool(from_logits)

    def _check_last_layer(self, *, is_squashed: bool) -> None:
        if self.from_logits and is_squashed:
            raise ValueError(
                f"`likelihoods.{type(self).__name__}` takes logits, but the model ends in a "
                "softmax or sigmoid. Remove that activation, or pass `from_logits=False`."
            )

    def _check_outputs(self, outputs: TensorLike) -> None:
        if not self.from_logits and np.any(np.abs(np.asarray(outputs) - 0.5) > 0.51):
            raise ValueError(
                "With `from_logits=False` the model's outputs must be probabilities. Received: "
                f"outputs from {np.min(outputs)} to {np.max(outputs)}"
            )

    def _logits(self, outputs: tf.Tensor) -> tf.Tensor:
        if self.from_logits:
            return outputs
        if tf.executing_eagerly():
            self._check_outputs(outputs)
        return self._link(outputs)

    def _link(self, probabilities: tf.Tensor) -> tf.Tensor:
        """Finite logits, also where a probability has rounded to zero."""
        return ops.log(ops.maximum(probabilities, 1e-30))


@_register
class Categorical(_Classifier):
    """One of K classes. The outputs are logits, `[examples, ..., K]`.

    The targets are labels, `[examples, ...]` or `[examples, ..., 1]`, or one-hot rows.

    Args:
        from_logits: False for a model that ends in a softmax.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Categorical(logits=self._logits(self._cast(outputs)))

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.CategoricalLaw(self._logits(outputs))

    def _logits(self, outputs: tf.Tensor) -> tf.Tensor:
        if outputs.shape[-1] == 1:
            raise ValueError(
                "`likelihoods.Categorical` needs an output per class, at least 2; for one logit "
                f"use `likelihoods.Bernoulli`. Received: outputs.shape={outputs.shape}"
            )
        return super()._logits(outputs)

    def _check_outputs(self, outputs: TensorLike) -> None:
        super()._check_outputs(outputs)
        if not self.from_logits and not np.allclose(sums := np.sum(outputs, -1), 1, atol=0.02):
            raise ValueError(
                "With `from_logits=False` the model's outputs must sum to 1, as a softmax's do. "
                f"Received: sums from {sums.min()} to {sums.max()}"
            )

    def _shape_targets(self, y: tf.Tensor, outputs: tf.Tensor, law: _laws.Law) -> tf.Tensor:
        if y.shape.rank == outputs.shape.rank and y.shape[-1] == outputs.shape[-1]:
            is_binary = tf.reduce_all(tf.equal(y, 0) | tf.equal(y, 1), -1)
            is_one_hot = is_binary & tf.equal(tf.reduce_sum(y, -1), 1)
            y = tf.where(is_one_hot, tf.cast(tf.argmax(y, -1), y.dtype), np.nan)
        return super()._shape_targets(y, outputs, law)

    def _is_valid(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return _is_count(y) & (y < tf.cast(tf.shape(outputs)[-1], y.dtype))

    def _describe_targets(self, outputs: tf.Tensor) -> str:
        return f"integer labels in the range [0, {outputs.shape[-1]}), or one-hot rows"


@_register
class Bernoulli(_Classifier):
    """Binary or multi-label targets. Outputs are a logit per label; targets are 0 or 1.

    Args:
        from_logits: False for a model that ends in a sigmoid. Prefer logits: a sigmoid rounds to 1
            from a logit of about 17, which caps the loss of a confident mistake there.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    _target_rule = "labels 0 or 1"

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Bernoulli(logits=self._logits(self._cast(outputs)))

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.BernoulliLaw(self._logits(outputs))

    def _link(self, probabilities: tf.Tensor) -> tf.Tensor:
        # In float32 a sigmoid rounds to 1 from a logit of about 17. The floor gives back that
        # logit, where there would be an infinite one.
        return super()._link(probabilities) - ops.log(ops.maximum(1 - probabilities, 2.0**-25))

    def _is_valid(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.equal(y, 0) | tf.equal(y, 1)


class _LocationScale(Likelihood):
    def __init__(self, scale: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale = None if scale is None else checks.positive("scale", scale)

    def _location_and_scale(self, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self._cast(outputs)
        if self.scale is not None:
            return outputs, tf.convert_to_tensor(ops.convert_to_tensor(self.scale, outputs.dtype))
        if outputs.shape[-1] is not None and outputs.shape[-1] % 2:
            raise ValueError(
                "With `scale=None` the outputs' last axis must hold the means and then as many "
                "raw scales. End the model in `layers.LearnedScale()`, or pass a `scale`. "
                f"Received: outputs.shape={outputs.shape}"
            )
        location, raw_scale = ops.split(outputs, 2, axis=-1)
        return location, _special.softplus(raw_scale)


@_register
class Normal(_LocationScale):
    """Real targets with Gaussian noise.

    Args:
        scale: The noise's standard deviation; the outputs are then the means. With None their last
            axis holds the means and then as many raw scales, whose softplus is the scale, as
            `layers.LearnedScale` appends them.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Normal(*self._location_and_scale(outputs))

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.NormalLaw(*self._location_and_scale(outputs))


@_register
class Laplace(_LocationScale):
    """Real targets with Laplace noise, which outliers sway less.

    Args:
        scale: The noise's mean absolute value; the outputs are then the means. With None their last
            axis holds the means and then as many raw scales, whose softplus is the scale, as
            `layers.LearnedScale` appends them.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Laplace(*self._location_and_scale(outputs))

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.LaplaceLaw(*self._location_and_scale(outputs))


@_register
class StudentT(_LocationScale):
    """Real targets with noise that is nearly normal, but for rare outliers.

    Args:
        scale: The noise's standard deviation is `sqrt(df / (df - 2))` times it; the outputs are
            then the means. With None their last axis holds the means and then as many raw scales,
            whose softplus is the scale, as `layers.LearnedScale` appends them.
        df: The degrees of freedom, above 2. Fewer give heavier tails.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(self, scale: float | None = None, *, df: float = 8.0, **kwargs: Any) -> None:
        super().__init__(scale, **kwargs)
        if checks.number("df", df) <= 2:
            raise ValueError(checks.message("df", "above 2, for a finite variance", df))
        self.df = float(df)

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.StudentT(self.df, *self._location_and_scale(outputs))

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.StudentLaw(*self._location_and_scale(outputs), self.df)


@_register
class Poisson(Likelihood):
    """Counts. The outputs are the logarithms of the rates; the targets, integers from 0 up.

    Args:
        name: The loss's name in Keras.
        dtype: To compute in; by default Keras's `floatx`. float64 outputs stay float64.
    """

    _target_rule = "counts: integers >= 0"

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        return tfd.Poisson(log_rate=self._cast(outputs), force_probs_to_zero_outside_support=True)

    def _formulas(self, outputs: tf.Tensor) -> _laws.Law:
        return _laws.PoissonLaw(outputs)

    def _is_valid(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return _is_count(y)


def _is_count(y: tf.Tensor) -> tf.Tensor:
    return tf.math.is_finite(y) & (y >= 0) & tf.equal(y, tf.floor(y))
