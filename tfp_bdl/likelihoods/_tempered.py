"""A likelihood after temperature scaling."""

# ruff: noqa: SLF001

from typing import Any

import keras

from tfp_bdl._base import Distribution, DType, Tensor, TensorLike, checks
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._likelihood import LawOf, Likelihood, _Metric, as_numbers
from tfp_bdl.likelihoods._overrides import LogProb
from tfp_bdl.likelihoods._wrappers import Wrapper

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")


@_register
class Tempered(Wrapper):
    """A likelihood after temperature scaling, as `diagnostics.scale_temperature` fits it.

    Logits, and an ordinal's log-probabilities, are divided by the temperature. It multiplies the
    variance of a normal, a Student's t or a log-normal's logarithm, a Laplace's scale, and a
    negative binomial's dispersion. Extra zeros keep their probability. It has nothing to do with a
    sampler's temperature.

    Args:
        likelihood: One of ours but `Poisson`; one whose distribution is categorical, Bernoulli,
            normal, Laplace or Student's t; or its saved config. The outputs and targets are as it
            takes them.
        temperature: Positive. Above 1 the predictions become less sure.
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

    def _formulas(self, outputs: Tensor) -> Law:
        if (law := self._inner_law(outputs).tempered(self.temperature)) is None:
            rule = (
                "one with a noise to widen, to be tempered: any of ours but a Poisson, or one that "
                "is categorical, Bernoulli, normal, log-normal, Laplace or Student's t"
            )
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        return law

    def _users_log_prob(self) -> LogProb | None:
        has_inner = self.likelihood._users_log_prob() is not None
        return super()._users_log_prob() or (self._inner_log_prob if has_inner else None)

    def _inner_log_prob(self, y: Tensor, outputs: Tensor) -> Tensor:
        """A user's `log_prob`, in which `self.distribution` is the tempered one."""
        inner: Any = object.__new__(type(self.likelihood))  # `copy` would go through its config.
        asked = []

        def distribution(outputs: Tensor) -> Distribution:
            asked.append(True)
            return self.distribution(outputs)

        vars(inner).update(vars(self.likelihood), distribution=distribution)
        terms = inner._users_log_prob()(y, outputs)
        if not asked:
            rule = "one whose `log_prob` calls `self.distribution`, to be tempered"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        return terms

    def _takes_draws(self) -> bool:
        return super()._takes_draws() and self.likelihood._takes_draws()

    def _score(
        self, y: TensorLike, outputs: Tensor, law_of: LawOf, is_read: Tensor | None
    ) -> Tensor:
        if self.likelihood._users_log_prob() is not None:
            return self._inner_log_prob(as_numbers(y, outputs.dtype), outputs)
        return self.likelihood._score(y, outputs, law_of, is_read)

    def _draws_in(self, y: TensorLike, dtype: DType, law: Law, is_read: Tensor | None) -> Tensor:
        return self.likelihood._draws_in(y, dtype, law, is_read)

    def _check_outputs(self, outputs: TensorLike) -> None:
        self.likelihood._check_outputs(outputs)

    def _check_last_layer(self, *, is_squashed: bool) -> None:
        self.likelihood._check_last_layer(is_squashed=is_squashed)


def untempered(likelihood: Any) -> Any:
    return likelihood.likelihood if isinstance(likelihood, Tempered) else likelihood
