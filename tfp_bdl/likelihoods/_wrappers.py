"""Likelihoods that wrap another: with extra zeros, or with censored targets."""

# ruff: noqa: SLF001

from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import DType, Tensor, TensorLike, checks
from tfp_bdl.likelihoods import _targets
from tfp_bdl.likelihoods._count_distributions import ZeroInflatedDistribution
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._likelihood import (
    BuiltIn,
    DistributionOf,
    Likelihood,
    as_numbers,
    deserialized,
    distribution_at,
    takes_draws,
)

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")

_CENSORING_RULE = (
    "censored where the distribution has some mass above. If that has only been rounded to 0, "
    "return a subclass that defines `_log_survival_function`"
)


class Wrapper(BuiltIn):
    """A likelihood that wraps another, and by default takes the same targets."""

    def __init__(self, likelihood: Likelihood | dict[str, Any], **kwargs: Any) -> None:
        self.likelihood = deserialized(likelihood)
        super().__init__(**{"dtype": self.likelihood.dtype, **kwargs})

    def _inner_distribution(self, outputs: Tensor) -> Distribution:
        return distribution_at(self.likelihood, outputs)

    def _with_inner_likelihoods(self) -> list[Likelihood]:
        return [self, *self.likelihood._with_inner_likelihoods()]

    def _shape_targets(self, y: Tensor, outputs: Tensor, distribution: Distribution) -> Tensor:
        return self.likelihood._shape_targets(y, outputs, distribution)

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return self.likelihood._is_valid(y, outputs)

    def _describe_targets(self, outputs: Tensor) -> str:
        return self.likelihood._describe_targets(outputs)


class _ScalarWrapper(Wrapper):
    """A wrapper whose inner likelihood must score real numbers or counts one at a time."""

    def __init__(self, likelihood: Likelihood | dict[str, Any], **kwargs: Any) -> None:
        super().__init__(likelihood, **kwargs)
        if not takes_draws(self.likelihood):
            rule = "neither censored nor one with a `log_prob` of its own"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))

    def _inner_distribution(self, outputs: Tensor) -> Distribution:
        distribution = super()._inner_distribution(outputs)
        if distribution.task != "regression" or distribution.is_joint:
            rule = f"of real numbers or counts, each scored alone, for `{type(self).__name__}`"
            raise TypeError(checks.message("likelihood", rule, self.likelihood))
        return distribution


@_register
class ZeroInflated(_ScalarWrapper):
    """Targets that are zero more often than a likelihood allows: sales, claims, rainfall.

    The last output is the logit of an extra zero, and the others are those of `likelihood`. Targets
    that share a last axis share that probability, and each is an extra zero or not by itself. Among
    real targets a 0 is always an extra one.

    >>> import math, tfp_bdl as bdl
    >>> likelihood = bdl.likelihoods.ZeroInflated(bdl.likelihoods.Poisson())
    >>> prediction = bdl.Prediction([[[math.log(8), 0.0]]], likelihood)
    >>> round(prediction.mean().item(), 2), [end.item() for end in prediction.interval(0.9)]
    (4.0, [0.0, 12.0])

    Args:
        likelihood: A likelihood of counts or of real targets, such as `Poisson` or `LogNormal`, or
            its saved config.
        **kwargs: `name`, and the `dtype` to compute in, by default that of `likelihood`.
    """

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        if outputs.shape[-1] == 1:
            raise ValueError(
                "`likelihoods.ZeroInflated` needs the outputs of its likelihood, and then the "
                f"logit of an extra zero. Received: outputs.shape={outputs.shape}"
            )
        try:
            rest = self._inner_distribution(outputs[..., :-1])
        except ValueError as error:
            error.add_note("`ZeroInflated` had taken the last output, as the logit of a zero.")
            raise
        known, shape = rest.target_shape()
        logit = outputs[..., -1:] if len(known) == outputs.ndim else outputs[..., -1]
        logit = ops.ensure_shape(logit + ops.zeros(shape, logit.dtype), known)
        return ZeroInflatedDistribution(rest, logit)

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return (y == 0) | super()._is_valid(y, outputs[..., :-1])


@_register
class Censored(_ScalarWrapper):
    """Right-censored targets: some are known only to lie above a value.

    The targets have `(value, is_observed)` on their last axis. A target with `is_observed` 0 is
    scored by P(Y > value), so a count of at least 5 has the value 4. Predictions describe the
    uncensored target.

    >>> import tfp_bdl as bdl
    >>> likelihood = bdl.likelihoods.Censored(bdl.likelihoods.LogNormal(0.5))
    >>> times = [[1.0, 1], [1.0, 0]]  # An event at time 1, and none by time 1.
    >>> likelihood.log_prob(times, [[0.0], [0.0]]).numpy().round(3).ravel()
    array([-0.226, -0.693])

    Args:
        likelihood: A likelihood of real targets or counts, or its saved config. The model's outputs
            are the ones that this likelihood reads.
        **kwargs: `name`, and the `dtype` to compute in, by default that of `likelihood`.
    """

    _metric_names = ()
    _is_censored = True

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        return self._inner_distribution(outputs)

    def _score(
        self,
        y: TensorLike,
        outputs: Tensor,
        distribution_of: DistributionOf,
        is_read: Tensor | None,
    ) -> Tensor:
        value, flag = _split(as_numbers(y, outputs.dtype), distribution_of(outputs))
        is_read = _targets.broadcast_weights(True if is_read is None else is_read, value)
        is_flag = (flag == 0) | (flag == 1) | ~is_read
        _targets.require(flag, is_flag, "`(value, is_observed)`, with `is_observed` 0 or 1")
        is_censored = is_read & (flag == 0)
        bound = _targets.fill_unread(value, is_censored)
        _targets.require(bound, is_finite := ops.isfinite(bound), "finite")
        distribution = distribution_of(
            _targets.stop_unread_examples(outputs, is_censored)
        ).without_unread_gradients(is_censored)
        beyond = distribution.log_survival(bound)
        if not distribution.has_moments:
            _targets.require(bound, ~(is_censored & (beyond == -np.inf)), _CENSORING_RULE)
        exact = self.likelihood._score(value, outputs, distribution_of, is_read & (flag == 1))
        is_valid = ops.all(is_flag & is_finite)
        return _targets.nan_unless(ops.where(is_censored, beyond, exact), is_valid)

    def _observed_values(
        self, y: TensorLike, dtype: DType, distribution: Distribution, is_read: Tensor | None
    ) -> Tensor:
        y = as_numbers(y, dtype)
        if _targets.differs_by_unit_axis(y.shape, distribution.target_shape()[0]):
            return y
        value, flag = _split(y, distribution)
        if ops.any(_targets.fill_unread(flag, is_read) != 1):
            raise ValueError(
                "Censored targets can be scored only by their log-likelihood: the observed ones "
                "alone are a biased sample. Give this score the uncensored values, if known."
            )
        return value


def _split(y: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
    known, shape = distribution.target_shape()
    if y.shape[-1] not in (2, None) or not _targets.differs_by_unit_axis(y.shape[:-1], known):
        raise ValueError(
            f"The targets `y` must have the shape {known}, and then a last axis of "
            f"`(value, is_observed)`. Received: y.shape={y.shape}"
        )
    value, flag = (_targets.reshape(each, known, shape) for each in ops.unstack(y, 2, -1))
    return value, flag
