"""The base class of the likelihoods, its Keras metrics, and the functions that apply a likelihood.

Other rooms call those functions. They are not methods, because a method would be public API.
"""

# ruff: noqa: SLF001

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, replicas
from tfp_bdl._base import Distribution as TfpDistribution
from tfp_bdl._base import DType, Tensor, TensorLike, checks, configs
from tfp_bdl._keras import fitting, keras_internals, masks
from tfp_bdl.likelihoods import _targets
from tfp_bdl.likelihoods._distributions import Distribution
from tfp_bdl.likelihoods._targets import LogProb, Reshaping

_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")

_TERMS = "tfp_bdl_terms"

DistributionOf: TypeAlias = Callable[[Tensor], Distribution]


class Likelihood(keras.losses.Loss):
    """The base class. To make a new likelihood, subclass it and define `distribution`.

    To be saved, a subclass must keep each constructor argument in an attribute of the same name.

    Targets may differ from the distribution's shape by a last axis of length 1, and are never
    broadcast. An invalid target raises an error. XLA cannot raise, so there it makes the loss NaN.
    A target of weight 0 is never read.

    >>> import tensorflow_probability as tfp, tfp_bdl as bdl
    >>> class Robust(bdl.likelihoods.Likelihood):
    ...     def distribution(self, outputs):
    ...         return tfp.distributions.StudentT(4.0, outputs, 0.1)
    >>> round(float(Robust()([0.0], [[0.0]])), 3)
    -1.322

    Args:
        name: The loss's name in Keras.
        dtype: The dtype to compute in; by default Keras's `floatx`. float64 outputs stay float64.
    """

    _target_rule: ClassVar[str] = "finite"
    _metric_names: ClassVar[tuple[str, ...]] = ("rmse", "mae")
    _is_censored: ClassVar[bool] = False

    def __init__(self, *, name: str | None = None, dtype: DType = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def distribution(self, outputs: Tensor) -> TfpDistribution:
        """The distribution of the targets, given a model's outputs.

        Args:
            outputs: The outputs of one head. They can have extra leading axes, so index them from
                the end, as in `outputs[..., 0]`.

        Returns:
            A TFP distribution whose batch shape starts with those leading axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `distribution(outputs)`.")

    def log_prob(self, y: TensorLike, outputs: TensorLike) -> Tensor:
        """The log-likelihood of each target.

        Override this method if the targets are not plain draws from `distribution`. The loss, the
        scores, the kernels and the diagnostics all call it, on batches of any size, so an
        example's value must not depend on the other examples.

        Args:
            y: The targets, in the dtype of `outputs`. They are shaped as given, but gain or lose a
                last axis of length 1 if they would otherwise be broadcast. A target that is
                padding or has weight 0 is replaced by a copy of another.
            outputs: The outputs of one head, `[examples, ...]`.

        Returns:
            `[examples, ...]`, in nats. An example's values are added up. A mask or a sample weight
                can leave out a target only if that target has a value of its own.
        """
        with np.errstate(all="ignore"):  # NumPy warns of the branch that a `where` discards.
            return self._score(y, cast_outputs(self, outputs), self._distribution_at, None)

    def metrics(self) -> list[keras.Metric]:
        """Metrics for `compile`. Keras's own would misread logits and raw scales.

        The metrics skip an invalid target, such as a missing one. Only the loss refuses it.

        Returns:
            New metrics: accuracy for a classifier, and otherwise the RMSE and MAE of the mean.
        """
        return [_Metric(self, name=name) for name in self._metric_names]

    @compiling.without_autograph
    def call(self, y_true: TensorLike, y_pred: TensorLike) -> Tensor:
        """Each example's negative log-likelihood. You may override this in place of `log_prob`."""
        self._check_source(y_pred)
        terms = self.log_prob(_as_tensor(y_true), _as_tensor(y_pred))
        losses = -_targets.sum_per_example(terms)
        # If an override returns these losses unchanged, a mask can still apply to their terms.
        keras_internals.leave_note(losses, _TERMS, terms)
        return losses

    @compiling.without_autograph
    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> Tensor:
        masks.recover(y_pred)
        _targets.require_mask(masks.lost_in(y_pred), sample_weight)
        # Keras would average over masked or weighted steps, where a likelihood must add them up.
        weights = _targets.combine_weights(keras_internals.mask_of(y_pred), sample_weight)
        log_prob = self._weighted_log_prob(y_true, y_pred, weights)
        mean = ops.mean(_targets.sum_per_example(log_prob))
        count = replicas.loss_divisor()
        if count > 1:  # A short last batch can leave a replica with no example.
            mean = ops.where(ops.size(log_prob) > 0, mean, 0)
        return -mean / count

    def get_config(self) -> dict[str, Any]:
        return configs.from_attributes(self, name=self.name, dtype=self.dtype)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**configs.revived(config))

    def __repr__(self) -> str:
        # A run's stored settings contain this text, so its form must not change.
        hidden = ("name", "reduction")
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k not in hidden}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def _distribution_at(self, outputs: Tensor) -> Distribution:
        """The formulas of `distribution`, for outputs that `cast_outputs` has cast."""
        is_defined = self._replaces("distribution", Likelihood)
        distribution = self.distribution(ops.for_tfp(outputs) if is_defined else outputs)
        from tfp_bdl.likelihoods._tfp_adapter import TfpAdapter  # It imports TFP.

        return TfpAdapter(distribution)

    def _with_inner_likelihoods(self) -> list["Likelihood"]:
        """This likelihood, and then each one that it wraps."""
        return [self]

    def _users_log_prob(self) -> LogProb | None:
        """An override of `call` or of `log_prob`, if there is one."""
        if self._replaces("call", Likelihood):
            return self._log_prob_from_call
        return self.log_prob if self._replaces("log_prob", Likelihood) else None

    def _log_prob_from_call(self, y: Tensor, outputs: Tensor) -> Tensor:
        losses = _as_tensor(self.call(y, outputs))
        terms = keras_internals.note_on(losses, _TERMS)
        return -losses if terms is None else terms

    def _replaces(self, name: str, base: type) -> bool:
        return name in vars(self) or getattr(type(self), name) is not getattr(base, name)

    def _weighted_log_prob(
        self, y: TensorLike, outputs: TensorLike, weights: TensorLike | None
    ) -> Tensor:
        """Each target's log density times its weight; NaN where one that is read is invalid."""
        self._check_source(outputs)
        outputs, is_read = cast_outputs(self, outputs), _targets.is_read(weights)
        if (users := self._users_log_prob()) is None:
            with np.errstate(all="ignore"):
                terms = self._score(y, outputs, self._distribution_at, is_read)
        else:
            y = as_numbers(y, outputs.dtype)
            y = _targets.fill_unread(self._reshaping(users, y, outputs)(y), is_read)
            terms = _as_tensor(users(y, _targets.stop_unread_examples(outputs, is_read)))
            terms = ops.cast(terms, outputs.dtype)
            _targets.check_not_broadcast(terms, y, outputs)
        return _targets.weighted(terms, weights)

    def _reshaping(self, users: LogProb, y: Tensor, outputs: Tensor) -> Reshaping:
        known = self.__dict__.setdefault("_reshapings", {})
        key = str((y.shape[1:], outputs.shape[1:]))
        if key not in known:
            known[key] = _targets.reshaping_for(users, y, outputs)
        return known[key]

    def _score(
        self,
        y: TensorLike,
        outputs: Tensor,
        distribution_of: DistributionOf,
        is_read: Tensor | None,
    ) -> Tensor:
        """The log density of each target, and an arbitrary number for an unread one."""
        distribution = distribution_of(_targets.stop_unread_examples(outputs, is_read))
        y, is_valid = self._read_targets(y, outputs, distribution, is_read)
        if is_read is None:
            return _targets.nan_unless(distribution.log_prob(y), is_valid)
        return _targets.nan_unless(
            distribution.without_unread_gradients(is_read).marginal_log_prob(y, is_read), is_valid
        )

    def _read_targets(
        self, y: TensorLike, outputs: Tensor, distribution: Distribution, is_read: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The targets as `distribution` takes them, and whether all that are read are valid."""
        y = self._shape_targets(
            self._observed_values(y, outputs.dtype, distribution, is_read), outputs, distribution
        )
        y = _targets.fill_unread(y, is_read)
        is_valid = self._is_valid(y, outputs)
        _targets.require(y, is_valid, self._describe_targets(outputs))
        return ops.where(is_valid, y, ops.ones_like(y)), ops.all(is_valid)

    def _observed_values(
        self, y: TensorLike, dtype: DType, distribution: Distribution, is_read: Tensor | None
    ) -> Tensor:
        """The observed values that the targets hold, without any censoring flags."""
        return as_numbers(y, dtype)

    def _shape_targets(self, y: Tensor, outputs: Tensor, distribution: Distribution) -> Tensor:
        return _targets.reshape(y, *distribution.target_shape())

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.isfinite(y)

    def _describe_targets(self, outputs: Tensor) -> str:
        return self._target_rule

    def _probabilities_error(self) -> str | None:
        """The error for a model that ends in a softmax or sigmoid; None if such a model is fine."""
        return None

    def _check_source(self, outputs: TensorLike) -> None:
        # Finding the last operation takes a trace on JAX, so it is done only where it matters.
        if (error := self._probabilities_error()) and fitting.is_probability(outputs):
            raise ValueError(error)


class BuiltIn(Likelihood):
    """A likelihood that computes with our formulas, unless a subclass overrides `distribution`."""

    def distribution(self, outputs: Tensor) -> TfpDistribution:
        return self._built_in_distribution(ops.for_tfp(cast_outputs(self, outputs))).to_tfp()

    def _built_in_distribution(self, outputs: Tensor) -> Distribution:
        raise NotImplementedError

    def _distribution_at(self, outputs: Tensor) -> Distribution:
        if self._replaces("distribution", BuiltIn):
            return super()._distribution_at(outputs)
        return self._built_in_distribution(outputs)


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

    @compiling.without_autograph
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> None:
        likelihood, outputs = self.likelihood, cast_outputs(self.likelihood, y_pred)
        distribution = likelihood._distribution_at(outputs)
        y = likelihood._shape_targets(as_numbers(y_true, outputs.dtype), outputs, distribution)
        if self._kind == "accuracy":
            values = ops.cast(ops.equal(y, ops.cast(distribution.mode(), y.dtype)), y.dtype)
        else:
            mean = (
                distribution.mean()
                if distribution.task == "regression"
                else distribution.to_tfp().mean()
            )
            values = ops.abs(y - mean) ** (2 if self._kind == "rmse" else 1)
        is_valid = likelihood._is_valid(y, outputs)
        weights = _targets.combine_weights(fitting.mask_in_metric(y_pred), sample_weight)
        weights = _targets.weighted(ops.cast(is_valid, values.dtype), weights)
        values = ops.where(weights == 0, ops.zeros_like(values), values)
        super().update_state(ops.reshape(values, [-1]), ops.reshape(weights, [-1]))

    def result(self) -> Tensor:
        return ops.sqrt(super().result()) if self._kind == "rmse" else super().result()

    def get_config(self) -> dict[str, Any]:
        likelihood = keras.saving.serialize_keras_object(self.likelihood)
        return {"likelihood": likelihood, "name": self._kind, "dtype": self.dtype}


def distribution_at(likelihood: Likelihood, outputs: TensorLike) -> Distribution:
    """The distribution of the targets, given a head's outputs."""
    return likelihood._distribution_at(cast_outputs(likelihood, outputs))


def cast_outputs(likelihood: Likelihood, outputs: TensorLike) -> Tensor:
    """The outputs in the dtype that the likelihood computes in."""
    outputs = _as_tensor(outputs)
    return outputs if outputs.dtype == "float64" else ops.cast(outputs, likelihood.dtype)


def log_probs(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """Each target's log density times its weight, which may be a padding mask."""
    _refuse_own_call(likelihood)
    _targets.require_mask(masks.lost_in(outputs), weights)
    return likelihood._weighted_log_prob(y, outputs, weights)


def read_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The targets, checked, in the shape and dtype that the likelihood's distribution takes."""
    outputs, is_read = cast_outputs(likelihood, outputs), _targets.is_read(weights)
    return likelihood._read_targets(y, outputs, likelihood._distribution_at(outputs), is_read)[0]


def takes_draws(likelihood: Likelihood) -> bool:
    """Whether the targets are plain draws of the distribution: not censored, no own `log_prob`."""
    nested = likelihood._with_inner_likelihoods()
    return not any(each._is_censored or each._users_log_prob() for each in nested)


def has_built_in_formulas(likelihood: Likelihood) -> bool:
    """Whether the distribution runs none of the user's code, and so needs no TFP."""
    nested = likelihood._with_inner_likelihoods()
    return not any(each._replaces("distribution", BuiltIn) for each in nested)


def check_last_layer(likelihood: Likelihood, *, is_probability: bool) -> None:
    """Refuses a model that ends in a softmax or sigmoid, if the likelihood takes logits."""
    if is_probability and (error := likelihood._probabilities_error()):
        raise ValueError(error)


def look_like_probabilities(outputs: np.ndarray) -> bool:
    """Detects a softmax that the graph does not show: distinct rows that all lie on the simplex."""
    if outputs.min() < 0 or outputs.shape[-1] < 2:
        return False
    rows = outputs.reshape(-1, outputs.shape[-1])
    is_soft = ((rows > 0) & (rows < 1)).any()
    return bool(is_soft and np.allclose(rows.sum(axis=1), 1, atol=1e-3) and (rows != rows[0]).any())


def deserialized(value: Any) -> Likelihood:
    """`value` as a likelihood, whether it is one already or its saved config."""
    if isinstance(value, dict) and "class_name" in value:
        value = keras.saving.deserialize_keras_object(value)
    if not isinstance(value, Likelihood):
        raise TypeError(checks.message("likelihood", "a `tfp_bdl.likelihoods.Likelihood`", value))
    return value


def as_numbers(y: TensorLike, dtype: DType) -> Tensor:
    y = _as_tensor(y)
    if ops.dtype_of(y).startswith(("str", "bytes", "object")):
        raise TypeError("The targets `y` must be numbers; encode the labels. Received: strings")
    return ops.cast(y, dtype)


def _as_tensor(values: TensorLike) -> Tensor:
    return ops.convert(values if ops.is_tensor(values) else np.asarray(values))


def _refuse_own_call(likelihood: Likelihood) -> None:
    """Refuses an override of `__call__`, also in any likelihood that this one holds."""
    if likelihood._replaces("__call__", Likelihood):
        raise ValueError(
            f"{type(likelihood).__name__} overrides `__call__`, which gives one loss for a whole "
            "batch, so it cannot score an example. Override `log_prob` instead."
        )
    for inner in vars(likelihood).values():
        if isinstance(inner, Likelihood):
            _refuse_own_call(inner)
