"""A likelihood after temperature scaling."""

# ruff: noqa: SLF001

from typing import Any

import keras
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl.likelihoods._families import Poisson
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._likelihood import Likelihood, _Metric, deserialized

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")


@_register
class Tempered(Likelihood):
    """A likelihood after temperature scaling, as `diagnostics.scale_temperature` fits it.

    Logits are divided by the temperature. The variance of a normal or a Student's t is multiplied
    by it, as is a Laplace's scale. It has nothing to do with a sampler's temperature.

    Args:
        likelihood: One whose distribution is categorical, Bernoulli or one of those three; or its
            saved config. The outputs and targets are as it takes them.
        temperature: Positive. Above 1 the predictions become less sure.
        **kwargs: `name`, and the `dtype` to compute in, by default that of `likelihood`.
    """

    def __init__(
        self, likelihood: Likelihood | dict[str, Any], temperature: float, **kwargs: Any
    ) -> None:
        self.likelihood = deserialized(likelihood)
        super().__init__(**{"dtype": self.likelihood.dtype, **kwargs})
        self.temperature = checks.positive("temperature", temperature)

    @property
    def from_logits(self) -> bool:
        """Whether the likelihood inside is a classifier that takes logits."""
        return getattr(self.likelihood, "from_logits", False)

    def distribution(self, outputs: tf.Tensor) -> tfd.Distribution:
        plain = self.likelihood.distribution(self._cast(outputs))
        kind = type(plain)
        if kind in (tfd.Categorical, tfd.Bernoulli):
            return kind(logits=plain.logits_parameter() / self.temperature)
        if kind in (tfd.Normal, tfd.Laplace):
            power = 0.5 if kind is tfd.Normal else 1
            return kind(plain.loc, plain.scale * self.temperature**power)
        if kind is tfd.StudentT:
            return kind(plain.df, plain.loc, plain.scale * self.temperature**0.5)
        rule = "categorical, Bernoulli, normal, Laplace or Student's t to be tempered"
        raise TypeError(checks.message("likelihood", rule, self.likelihood))

    def metrics(self) -> list[keras.Metric]:
        return [_Metric(self, name=name) for name in self.likelihood._metric_names]

    def _formulas(self, outputs: tf.Tensor) -> Law:
        return self.likelihood._formulas(self.likelihood._cast(outputs)).tempered(self.temperature)

    def _has_formulas(self) -> bool:
        inner = self.likelihood
        return super()._has_formulas() and inner._has_formulas() and not isinstance(inner, Poisson)

    def _settings_of_formulas(self) -> str | None:
        inner = self.likelihood._settings_of_formulas()
        return inner and (own := super()._settings_of_formulas()) and f"{own} of {inner}"

    def _check_outputs(self, outputs: TensorLike) -> None:
        self.likelihood._check_outputs(outputs)

    def _read_targets(
        self, y: TensorLike, outputs: tf.Tensor, law: Law, mask: TensorLike = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.likelihood._read_targets(y, outputs, law, mask)

    def _check_last_layer(self, *, is_squashed: bool) -> None:
        self.likelihood._check_last_layer(is_squashed=is_squashed)
