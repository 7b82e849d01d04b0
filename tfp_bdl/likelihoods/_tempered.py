"""A likelihood after temperature scaling."""

# ruff: noqa: SLF001

import copy
from typing import Any

import keras

from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import DType, Tensor, TensorLike, checks
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._families import Bernoulli, Categorical
from tfp_bdl.likelihoods._likelihood import DistributionOf, Likelihood, _Metric, as_numbers
from tfp_bdl.likelihoods._targets import LogProb
from tfp_bdl.likelihoods._wrappers import Wrapper

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")


@_register
class Tempered(Wrapper):
    """A likelihood after temperature scaling, as `diagnostics.scale_temperature` fits it.

    Logits, and an ordinal's log-probabilities, are divided by the temperature. The temperature
    multiplies the variance of a normal, a Student's t, a log-normal's logarithm or each component
    of a mixture, the scale of a Laplace, and the dispersion of a negative binomial. Extra zeros
    keep their probability. This temperature is unrelated to a sampler's.

    Args:
        likelihood: Any built-in likelihood except `Poisson`; or your own, if its distribution is
            categorical, Bernoulli, normal, Laplace or Student's t; or a saved config. The outputs
            and targets are the ones that this likelihood takes.
        temperature: A positive number. Above 1 the predictions become less confident.
        **kwargs: `name`, and the `dtype` to compute in, by default that of `likelihood`.
    """

    def __init__(
        self, likelihood: Likelihood | dict[str, Any], temperature: float, **kwargs: Any
    ) -> None:
        super().__init__(likelihood, **kwargs)
        self.temperature = checks.positive("temperature", temperature)

    @property
    def from_logits(self) -> bool:
        """Whether the likelihood inside is a classifier that takes logits."""
        return getattr(self.likelihood, "from_logits", False)

    def metrics(self) -> list[keras.Metric]:
        return [_Metric(self, name=name) for name in self.likelihood._metric_names]

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        if (distribution := self._inner_distribution(outputs).tempered(self.temperature)) is None:
            rule = (
                "one with a noise to widen, to be tempered: any of ours but a Poisson, or one that "
                "is categorical, Bernoulli, normal, log-normal, Laplace or Student's t"
            )
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        return distribution

    def _users_log_prob(self) -> LogProb | None:
        has_inner = self.likelihood._users_log_prob() is not None
        return super()._users_log_prob() or (self._inner_log_prob if has_inner else None)

    def _inner_log_prob(self, y: Tensor, outputs: Tensor) -> Tensor:
        """A user's `log_prob`, in which `self.distribution` is the tempered one."""
        inner: Any = object.__new__(type(self.likelihood))  # `copy` would go through its config.
        asked = []

        def distribution(outputs: Tensor) -> TfpDistribution:
            asked.append(True)
            return self.distribution(outputs)

        vars(inner).update(vars(self.likelihood), distribution=distribution)
        terms = inner._users_log_prob()(y, outputs)
        if not asked:
            rule = "one whose `log_prob` calls `self.distribution`, to be tempered"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        return terms

    def _score(
        self,
        y: TensorLike,
        outputs: Tensor,
        distribution_of: DistributionOf,
        is_read: Tensor | None,
    ) -> Tensor:
        if self.likelihood._users_log_prob() is not None:
            return self._inner_log_prob(as_numbers(y, outputs.dtype), outputs)
        return self.likelihood._score(y, outputs, distribution_of, is_read)

    def _observed_values(
        self, y: TensorLike, dtype: DType, distribution: Distribution, is_read: Tensor | None
    ) -> Tensor:
        return self.likelihood._observed_values(y, dtype, distribution, is_read)

    def _probabilities_error(self) -> str | None:
        return self.likelihood._probabilities_error()


def untempered(likelihood: Any) -> Any:
    """The likelihood inside a `Tempered`; any other value is returned as it is."""
    return likelihood.likelihood if isinstance(likelihood, Tempered) else likelihood


def of_probabilities(likelihood: Any) -> Any:
    """A copy of a classifier's likelihood that takes probabilities; any other is as it is."""
    if (
        not isinstance(untempered(likelihood), Bernoulli | Categorical)
        or not likelihood.from_logits
    ):
        return likelihood
    changed = copy.copy(likelihood)
    if isinstance(likelihood, Tempered):
        changed.likelihood = of_probabilities(likelihood.likelihood)
    else:
        changed.from_logits = False
    return changed
