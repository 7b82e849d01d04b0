"""The base class of the likelihoods, and the metrics that read one."""

# ruff: noqa: SLF001

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._backend import keras_internals, probes
from tfp_bdl._base import checks, configs
from tfp_bdl._base.types import DType, TensorLike
from tfp_bdl.likelihoods import _padding, _targets
from tfp_bdl.likelihoods._foreign_law import ForeignLaw
from tfp_bdl.likelihoods._laws import Law

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")


class Likelihood(keras.losses.Loss):
    """Base class. A new likelihood is a subclass with one method, `distribution`.

    To be saved, it keeps each constructor argument in an attribute of the same name. Targets may
    differ from the distribution's shape by a last axis of length 1, and are never broadcast. An
    invalid target raises an error; under XLA, which cannot raise, it makes the loss NaN.

    >>> import tensorflow_probability as tfp, tfp_bdl as bdl
    >>> class Robust(bdl.likelihoods.Likelihood):
    ...     def distribution(self, outputs):
    ...         return tfp.distributions.StudentT(4.0, outputs, 0.1)
    >>> round(float(Robust()([0.0], [[0.0]])), 3)
    -1.322

    Args:
        name: The loss's name in Keras.
        dtype: To compute in; by default Keras's `floatx`. float64 outputs stay float64.
    """

    _target_rule: ClassVar[str] = "finite"
    _metric_names: ClassVar[tuple[str, ...]] = ("rmse", "mae")

    def __init__(self, *, name: str | None = None, dtype: DType = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        """The distribution of the targets, given a model's outputs.

        Args:
            outputs: Those of one head. They can have more leading axes than the examples', so index
                from the end: `outputs[..., 0]`.

        Returns:
            A TFP distribution whose batch shape starts with those leading axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `distribution(outputs)`.")

    def metrics(self) -> list[keras.Metric]:
        """Metrics for `compile`. Keras's own would misread logits and raw scales.

        Returns:
            New metrics: accuracy for a classifier, and otherwise the RMSE and MAE of the mean.
        """
        return [_Metric(self, name=name) for name in self._metric_names]

    @tf.autograph.experimental.do_not_convert
    def call(self, y_true: TensorLike, y_pred: TensorLike) -> tf.Tensor:
        """Each example's negative log-likelihood."""
        return -_targets.sum_per_example(self._log_prob(y_true, y_pred))

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> tf.Tensor:
        # Keras would average over masked or weighted steps, where a likelihood must add them up.
        log_prob = self._log_prob(y_true, y_pred, keras_internals.mask_of(y_pred))
        if sample_weight is not None:
            log_prob *= tf.cast(_targets.align(sample_weight, log_prob), log_prob.dtype)
        elif _padding.lacks_mask(y_pred) and (model := probes.scored_model()) is not None:
            _padding.warn_of_lost_mask(model, y_pred)
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        mean = tf.reduce_mean(_targets.sum_per_example(log_prob))
        if replicas > 1:  # A short last batch can leave a replica with no example.
            mean = tf.where(tf.size(log_prob) > 0, mean, 0)
        return -mean / replicas

    def get_config(self) -> dict[str, Any]:
        return configs.from_attributes(self, name=self.name, dtype=self.dtype)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**configs.revived(config))

    def __repr__(self) -> str:
        hidden = ("name", "reduction")
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k not in hidden}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def _law(self, outputs: tf.Tensor) -> Law:
        """The formulas that go with `distribution`, for outputs that have been cast."""
        if self._has_formulas():
            return self._formulas(outputs)
        return ForeignLaw(self.distribution(outputs))

    def _formulas(self, outputs: tf.Tensor) -> Law:
        raise NotImplementedError

    def _has_formulas(self) -> bool:
        """Not if a subclass, or the object itself, has a `distribution` of its own."""
        owner = next(kind for kind in type(self).__mro__ if "distribution" in vars(kind))
        is_ours = owner is not Likelihood and "_formulas" in vars(owner)
        return is_ours and "distribution" not in vars(self)

    def _settings_of_formulas(self) -> str | None:
        """Equal where two compute the same; None if it has a user's code or tensors."""
        if not (self._has_formulas() and type(self).__module__.startswith("tfp_bdl.")):
            return None
        settings = [v for name, v in vars(self).items() if name[0] != "_" and name != "name"]
        is_plain = all(isinstance(v, str | float | int | Likelihood | None) for v in settings)
        return f"{self!r} in {self.dtype}" if is_plain else None

    def _check_outputs(self, outputs: TensorLike) -> None:
        """Refuses values that the likelihood cannot read. A traced function cannot do that."""

    def _log_prob(self, y: TensorLike, outputs: TensorLike, mask: TensorLike = None) -> tf.Tensor:
        """The log density of each output; zero where masked, NaN where the target is invalid."""
        self._check_last_layer(is_squashed=_targets.are_probabilities(outputs))
        outputs = self._cast(outputs)
        law = self._law(outputs)
        y, is_valid = self._read_targets(y, outputs, law, mask)
        log_prob = _targets.unpadded(law.log_prob(y), mask)
        return log_prob + tf.where(is_valid, tf.zeros([], log_prob.dtype), np.nan)

    def _read_targets(
        self, y: TensorLike, outputs: tf.Tensor, law: Law, mask: TensorLike = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The targets as `law` takes them, and whether all are valid."""
        y = _as_tensor(y)
        if y.dtype == tf.string:
            raise TypeError("The targets `y` must be numbers; encode the labels. Received: strings")
        y = self._shape_targets(tf.cast(y, outputs.dtype), outputs, law)
        is_valid = self._is_valid(y, outputs)
        is_acceptable = is_valid if mask is None else is_valid | ~_targets.align(mask, y)
        _targets.require(y, is_acceptable, self._describe_targets(outputs))
        return tf.where(is_valid, y, tf.zeros_like(y)), tf.reduce_all(is_acceptable)

    def _shape_targets(self, y: tf.Tensor, outputs: tf.Tensor, law: Law) -> tf.Tensor:
        return _targets.reshape(y, *law.target_shape())

    def _is_valid(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.math.is_finite(y)

    def _describe_targets(self, outputs: tf.Tensor) -> str:
        return self._target_rule

    def _check_last_layer(self, *, is_squashed: bool) -> None:
        """Refuses a model whose last layer does not suit this likelihood."""

    def _cast(self, outputs: TensorLike) -> tf.Tensor:
        outputs = _as_tensor(outputs)
        return outputs if outputs.dtype == tf.float64 else tf.cast(outputs, self.dtype)


# One likelihood for every head, or a list or dict with one per head. None leaves a head unscored.
Likelihoods: TypeAlias = Likelihood | Sequence[Any] | Mapping[str, Any] | None


@_register
class _Metric(keras.metrics.Mean):
    """Accuracy, RMSE or MAE, by `name`, of the distribution that a likelihood reads."""

    def __init__(
        self, likelihood: Likelihood | dict[str, Any], *, name: str, dtype: DType = None
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.likelihood = deserialized(likelihood)
        self._kind = name  # Keras prefixes `name` with the head's.
        self._direction = "up" if name == "accuracy" else "down"

    @tf.autograph.experimental.do_not_convert
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> None:
        mask = keras_internals.mask_of(y_pred)
        outputs = self.likelihood._cast(y_pred)
        distribution = self.likelihood.distribution(outputs)
        y, _ = self.likelihood._read_targets(y_true, outputs, ForeignLaw(distribution), mask)
        if self._kind == "accuracy":
            values = tf.cast(tf.equal(y, tf.cast(distribution.mode(), y.dtype)), y.dtype)
        else:
            values = tf.abs(y - distribution.mean()) ** (2 if self._kind == "rmse" else 1)
        weights = tf.ones_like(values)
        for factor in (mask, sample_weight):
            if factor is not None:
                weights *= tf.cast(_targets.align(factor, values), values.dtype)
        super().update_state(tf.reshape(values, [-1]), tf.reshape(weights, [-1]))

    def result(self) -> tf.Tensor:
        return tf.sqrt(super().result()) if self._kind == "rmse" else super().result()

    def get_config(self) -> dict[str, Any]:
        likelihood = keras.saving.serialize_keras_object(self.likelihood)
        return {"likelihood": likelihood, "name": self._kind, "dtype": self.dtype}


def deserialized(value: Any) -> Likelihood:
    """`value` as a likelihood, whether it is one already or its saved config."""
    if isinstance(value, dict) and "class_name" in value:
        value = keras.saving.deserialize_keras_object(value)
    if not isinstance(value, Likelihood):
        raise TypeError(checks.message("likelihood", "a `tfp_bdl.likelihoods.Likelihood`", value))
    return value


def _as_tensor(values: TensorLike) -> tf.Tensor:
    return tf.convert_to_tensor(values if tf.is_tensor(values) else np.asarray(values))
