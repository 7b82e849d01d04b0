"""The built-in likelihoods of single labels, real numbers and counts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike, checks
from tfp_bdl.likelihoods import _count_distributions, _distributions, _special
from tfp_bdl.likelihoods._likelihood import BuiltIn

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")

# One for all the outputs, or one for each along their last axis.
Scales: TypeAlias = float | Sequence[float]

_LEAST_DISPERSION = 1e-12  # Below this it equals a Poisson, and the gradient would overflow.


class _Classifier(BuiltIn):
    _metric_names = ("accuracy",)

    def __init__(self, *, from_logits: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = bool(from_logits)

    def _probabilities_error(self) -> str | None:
        if not self.from_logits:
            return None
        return (
            f"`likelihoods.{type(self).__name__}` takes logits, but the model ends in a "
            "softmax or sigmoid. Remove that activation, or pass `from_logits=False`."
        )

    def _check_probabilities(self, outputs: TensorLike) -> None:
        if np.any(np.abs(np.asarray(outputs) - 0.5) > 0.51):
            raise ValueError(
                "With `from_logits=False` the model's outputs must be probabilities. Received: "
                f"outputs from {np.min(outputs)} to {np.max(outputs)}"
            )

    def _logits(self, outputs: Tensor) -> Tensor:
        if self.from_logits:
            return outputs
        if ops.has_value(outputs):
            self._check_probabilities(outputs)
        return self._link(outputs)

    def _link(self, probabilities: Tensor) -> Tensor:
        """Finite logits, also where a probability has rounded to zero."""
        return ops.log(ops.maximum(probabilities, 1e-30))


class OneOfClasses(BuiltIn):
    """A likelihood whose targets are integer labels or one-hot rows."""

    _metric_names = ("accuracy",)

    def _count_classes(self, outputs: Tensor) -> Any:
        return ops.shape(outputs)[-1]

    def _shape_targets(
        self, y: Tensor, outputs: Tensor, distribution: _distributions.Distribution
    ) -> Tensor:
        classes = ops.static_value(self._count_classes(outputs))
        if y.ndim == outputs.ndim and y.shape[-1] == classes:
            is_binary = ops.all(ops.equal(y, 0) | ops.equal(y, 1), -1)
            is_one_hot = is_binary & ops.equal(ops.sum(y, -1), 1)
            y = ops.where(is_one_hot, ops.cast(ops.argmax(y, -1), y.dtype), np.nan)
        return super()._shape_targets(y, outputs, distribution)

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return _is_count(y) & (y < ops.cast(self._count_classes(outputs), y.dtype))

    def _describe_targets(self, outputs: Tensor) -> str:
        classes = ops.static_value(self._count_classes(outputs))
        return f"integer labels in the range [0, {classes}), or one-hot rows"


@_register
class Categorical(_Classifier, OneOfClasses):
    """One of K classes. The outputs are logits, `[examples, ..., K]`.

    The targets are labels, `[examples, ...]` or `[examples, ..., 1]`, or one-hot rows.

    Args:
        from_logits: False for a model that ends in a softmax. `sample` and `laplace` see Keras's
            own softmax, and set this themselves.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.CategoricalDistribution(self._logits(outputs))

    def _logits(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] == 1:
            raise ValueError(
                "`likelihoods.Categorical` needs an output per class, at least 2; for one logit "
                f"use `likelihoods.Bernoulli`. Received: outputs.shape={outputs.shape}"
            )
        return super()._logits(outputs)

    def _check_probabilities(self, outputs: TensorLike) -> None:
        super()._check_probabilities(outputs)
        if not np.allclose(sums := np.sum(outputs, -1), 1, atol=0.02):
            raise ValueError(
                "With `from_logits=False` the model's outputs must sum to 1, as a softmax's do. "
                f"Received: sums from {sums.min()} to {sums.max()}"
            )


@_register
class Bernoulli(_Classifier):
    """Binary or multi-label targets. Outputs are a logit per label; targets are 0 or 1.

    Args:
        from_logits: False for a model that ends in a sigmoid. Prefer logits: a sigmoid rounds to 1
            from a logit of about 17, which caps the loss of a confident mistake there. `sample` and
            `laplace` see Keras's own sigmoid, and set this themselves.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    _target_rule = "labels 0 or 1"

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.BernoulliDistribution(self._logits(outputs))

    def _link(self, probabilities: Tensor) -> Tensor:
        # In float32 a sigmoid rounds to 1 from a logit of about 17. The floor gives back that
        # logit, where there would be an infinite one.
        return super()._link(probabilities) - ops.log(ops.maximum(1 - probabilities, 2.0**-25))

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.equal(y, 0) | ops.equal(y, 1)


class WithMinScale(BuiltIn):
    """A likelihood whose learned scales may have a floor."""

    min_scale: Scales = 0.0  # Not an instance attribute when 0, so that stored reprs match.

    def _set_min_scale(self, min_scale: Scales) -> None:
        if np.any(floor := _one_or_each(checks.non_negative, "min_scale", min_scale)):
            self.min_scale = floor

    def _plus_min_scale(self, scale: Tensor) -> Tensor:
        if not np.any(self.min_scale):
            return scale
        return scale + _as_tensor_like(self.min_scale, scale, "min_scale")


class _LocationScale(WithMinScale):
    def __init__(
        self, scale: Scales | None = None, *, min_scale: Scales = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.scale = None if scale is None else _one_or_each(checks.positive, "scale", scale)
        self._set_min_scale(min_scale)
        if scale is not None and np.any(self.min_scale):
            raise ValueError(checks.message("min_scale", "0 if `scale` is given", min_scale))

    def _location_and_scale(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        location, scale = _split_outputs(outputs, self.scale, "scale")
        return location, self._plus_min_scale(scale)


@_register
class Normal(_LocationScale):
    """Real targets with Gaussian noise.

    Args:
        scale: The noise's standard deviation; the outputs are then the means. With None their last
            axis holds the means and then as many raw scales, whose softplus is the scale, as
            `layers.LearnedScale` appends them.
        min_scale: Added to a learned scale, which would otherwise shrink to zero where the
            targets are constant. Like `scale`, it is one number, or one for each target.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.NormalDistribution(*self._location_and_scale(outputs))


@_register
class Laplace(_LocationScale):
    """Real targets with Laplace noise, which is less sensitive to outliers than normal noise.

    Args:
        scale: The noise's mean absolute value; the outputs are then the means. With None their last
            axis holds the means and then as many raw scales, whose softplus is the scale, as
            `layers.LearnedScale` appends them.
        min_scale: Added to a learned scale, which would otherwise shrink to zero where the
            targets are constant. Like `scale`, it is one number, or one for each target.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.LaplaceDistribution(*self._location_and_scale(outputs))


@_register
class StudentT(_LocationScale):
    """Real targets with noise that is nearly normal, except for rare outliers.

    Args:
        scale: The noise's standard deviation is `sqrt(df / (df - 2))` times it; the outputs are
            then the means. With None their last axis holds the means and then as many raw scales,
            whose softplus is the scale, as `layers.LearnedScale` appends them.
        df: The degrees of freedom, above 2. Fewer give heavier tails.
        min_scale: Added to a learned scale, which would otherwise shrink to zero where the
            targets are constant. Like `scale`, it is one number, or one for each target.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(
        self,
        scale: Scales | None = None,
        *,
        df: float = 8.0,
        min_scale: Scales = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(scale, min_scale=min_scale, **kwargs)
        if checks.number("df", df) <= 2:
            raise ValueError(checks.message("df", "above 2, for a finite variance", df))
        self.df = float(df)

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.StudentTDistribution(*self._location_and_scale(outputs), self.df)


@_register
class LogNormal(_LocationScale):
    """Positive targets whose logarithms have Gaussian noise: prices, durations, concentrations.

    Give the targets as they are. Densities, means and intervals are all in their units.

    >>> import tfp_bdl as bdl
    >>> prediction = bdl.Prediction([[[2.0]]], bdl.likelihoods.LogNormal(0.5))
    >>> round(prediction.quantile(0.5).item(), 2), round(prediction.mean().item(), 2)
    (7.39, 8.37)

    Args:
        scale: The standard deviation of the logarithms; the outputs are then their means. With None
            their last axis holds those means and then as many raw scales, whose softplus is the
            scale, as `layers.LearnedScale` appends them.
        min_scale: Added to a learned scale, which would otherwise shrink to zero where the
            targets are constant. Like `scale`, it is one number, or one for each target.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    _target_rule = "positive; `ZeroInflated` admits zeros"

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _distributions.LogNormalDistribution(*self._location_and_scale(outputs))

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.isfinite(y) & (y > 0)


class _Counts(BuiltIn):
    _target_rule = "counts: integers >= 0"

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return _is_count(y)


@_register
class Poisson(_Counts):
    """Counts. The outputs are the logarithms of the rates, and the targets are integers >= 0.

    Args:
        name: The loss's name in Keras.
        dtype: The dtype to compute in; by default Keras's `floatx`. float64 outputs stay float64.
    """

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        return _count_distributions.PoissonDistribution(outputs)


@_register
class NegativeBinomial(_Counts):
    """Counts that vary more than a Poisson's: the variance is `mean + dispersion * mean**2`.

    >>> import math, tfp_bdl as bdl
    >>> prediction = bdl.Prediction([[[math.log(10)]]], bdl.likelihoods.NegativeBinomial(0.5))
    >>> round(prediction.aleatoric().item()), [end.item() for end in prediction.interval(0.9)]
    (60, [1.0, 25.0])

    Args:
        dispersion: A positive number; near 0 this likelihood is a Poisson. The outputs are then the
            logarithms of the means. With None their last axis holds those and then as many raw
            dispersions, whose softplus is the dispersion, as `layers.LearnedScale` appends them.
        **kwargs: `name`, and the `dtype` to compute in, as for `Likelihood`.
    """

    def __init__(self, dispersion: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dispersion = None if dispersion is None else checks.positive("dispersion", dispersion)

    def _built_in_distribution(self, outputs: Tensor) -> _distributions.Distribution:
        log_mean, dispersion = _split_outputs(outputs, self.dispersion, "dispersion")
        log_dispersion = ops.log(ops.maximum(dispersion, _LEAST_DISPERSION))
        return _count_distributions.NegativeBinomialDistribution(log_mean, log_dispersion)


def learns_spread(likelihood: BuiltIn) -> bool:
    """Whether half of its outputs are raw scales or dispersions."""
    return getattr(likelihood, "scale", getattr(likelihood, "dispersion", 1)) is None


def _split_outputs(outputs: Tensor, fixed: Scales | None, name: str) -> tuple[Tensor, Tensor]:
    """The locations, and the scales or dispersions."""
    if fixed is not None:
        return outputs, _as_tensor_like(fixed, outputs, name)
    if outputs.shape[-1] is not None and outputs.shape[-1] % 2:
        raise ValueError(
            f"With `{name}=None` the outputs' last axis must hold the means and then as many "
            f"raw {name}s. End the model in `layers.LearnedScale()`, or pass a `{name}`. "
            f"Received: outputs.shape={outputs.shape}"
        )
    location, raw = ops.split(outputs, 2, -1)
    return location, _special.softplus(raw)


def _one_or_each(check: Callable[[str, Any], float], name: str, values: Any) -> Scales:
    """One checked number or a list of them, as Python floats, which a config can hold."""
    if np.ndim(values) == 0:
        return check(name, values)
    if np.ndim(values) > 1 or not len(values):
        raise ValueError(checks.message(name, "a number, or one for each target", values))
    return [check(name, value) for value in np.asarray(values).tolist()]


def _as_tensor_like(values: Scales, locations: Tensor, name: str) -> Tensor:
    if np.ndim(values) and locations.shape[-1] not in (None, np.size(values)):
        rule = f"a number, or one for each of the {locations.shape[-1]} targets"
        raise ValueError(checks.message(name, rule, values))
    return ops.cast(np.array(values), locations.dtype)


def _is_count(y: Tensor) -> Tensor:
    return ops.isfinite(y) & (y >= 0) & ops.equal(y, ops.floor(y))
