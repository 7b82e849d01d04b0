"""The base class of the likelihoods, and the metrics that read one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, replicas
from tfp_bdl._base import Distribution, DType, Tensor, TensorLike, checks, configs
from tfp_bdl._keras import fitting, keras_internals, masks
from tfp_bdl.likelihoods import _overrides, _targets
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._overrides import LogProb

# MERGED _likelihood

# ruff: noqa: SLF001


_register = keras.saving.register_keras_serializable("tfp_bdl.likelihoods")

LawOf: TypeAlias = Callable[[Tensor], Law]


class Likelihood(keras.losses.Loss):
    """Base class. A new likelihood is a subclass with one method, `distribution`.

    To be saved, it keeps each constructor argument in an attribute of the same name. Targets may
    differ from the distribution's shape by a last axis of length 1, and are never broadcast. An
    invalid target raises an error; under XLA, which cannot raise, it makes the loss NaN. A target
    of weight 0 is never read.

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

    def distribution(self, outputs: Tensor) -> Distribution:
        """The distribution of the targets, given a model's outputs.

        Args:
            outputs: Those of one head. They can have more leading axes than the examples', so index
                from the end: `outputs[..., 0]`.

        Returns:
            A TFP distribution whose batch shape starts with those leading axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `distribution(outputs)`.")

    def log_prob(self, y: TensorLike, outputs: TensorLike) -> Tensor:
        """The log-likelihood of each target. Override it if they are not draws of `distribution`.

        The loss, the scores, the kernels and the diagnostics all call it, on batches of any size.
        So an example's value must not depend on the other examples.

        Args:
            y: The targets, in the dtype of `outputs`. They are shaped as given, but gain or lose a
                last axis of length 1 if they would otherwise be broadcast. In place of one that is
                padding or has weight 0, there is a copy of another.
            outputs: Those of one head, `[examples, ...]`.

        Returns:
            `[examples, ...]`, in nats. An example's values are added up. Masks and sample weights
                can leave out only what has a value of its own.
        """
        with _quietly():
            return self._score(y, self._cast(outputs), self._law, None)

    def metrics(self) -> list[keras.Metric]:
        """Metrics for `compile`. Keras's own would misread logits and raw scales.

        They pass over an invalid target, such as a missing one: it is the loss that refuses those.

        Returns:
            New metrics: accuracy for a classifier, and otherwise the RMSE and MAE of the mean.
        """
        return [_Metric(self, name=name) for name in self._metric_names]

    @compiling.as_written
    def call(self, y_true: TensorLike, y_pred: TensorLike) -> Tensor:
        """Each example's negative log-likelihood. An override takes the place of `log_prob`."""
        self._check_source(y_pred)
        return _overrides.as_losses(self.log_prob(_as_tensor(y_true), _as_tensor(y_pred)))

    @compiling.as_written
    def __call__(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> Tensor:
        _targets.recover_mask(y_pred)
        _targets.require_mask(masks.lost_in(y_pred), sample_weight)
        # Keras would average over masked or weighted steps, where a likelihood must add them up.
        weights = _targets.combine_weights(keras_internals.mask_of(y_pred), sample_weight)
        log_prob = self._weighted_log_prob(y_true, y_pred, weights)
        mean = ops.mean(_targets.sum_per_example(log_prob))
        if (
            count := replicas.in_sync()
        ) > 1:  # A short last batch can leave a replica with no example.
            mean = ops.where(ops.size(log_prob) > 0, mean, 0)
        return -mean / count

    def get_config(self) -> dict[str, Any]:
        return configs.from_attributes(self, name=self.name, dtype=self.dtype)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**configs.revived(config))

    def __repr__(self) -> str:
        hidden = ("name", "reduction")
        shown = {k: v for k, v in vars(self).items() if k[0] != "_" and k not in hidden}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"

    def _law(self, outputs: Tensor) -> Law:
        """The formulas that go with `distribution`, for outputs that have been cast."""
        is_defined = self._replaces("distribution", Likelihood)
        distribution = self.distribution(ops.for_tfp(outputs) if is_defined else outputs)
        from tfp_bdl.likelihoods._foreign_law import ForeignLaw  # It imports TFP.

        return ForeignLaw(distribution)

    def _settings_of_formulas(self) -> str | None:
        """Equal where two compute the same; None if it has a user's code or tensors."""
        return None

    def _users_log_prob(self) -> LogProb | None:
        """An override of `call` or of `log_prob`, if there is one."""
        if self._replaces("call", Likelihood):
            return lambda y, outputs: _overrides.as_terms(_as_tensor(self.call(y, outputs)))
        return self.log_prob if self._replaces("log_prob", Likelihood) else None

    def _replaces(self, name: str, base: type) -> bool:
        return name in vars(self) or getattr(type(self), name) is not getattr(base, name)

    def _takes_draws(self) -> bool:
        """Whether the targets are plain draws of `distribution`."""
        return self._users_log_prob() is None

    def _check_outputs(self, outputs: TensorLike) -> None:
        """Refuses values that the likelihood cannot read. A traced function cannot do that."""

    def _weighted_log_prob(
        self, y: TensorLike, outputs: TensorLike, weights: TensorLike | None
    ) -> Tensor:
        """Each target's log density times its weight; NaN where one that is read is invalid."""
        self._check_source(outputs)
        outputs, is_read = self._cast(outputs), _targets.is_read(weights)
        if (users := self._users_log_prob()) is None:
            with _quietly():
                terms = self._score(y, outputs, self._law, is_read)
        else:
            y = as_numbers(y, outputs.dtype)
            y = _targets.with_stand_ins(self._reshaping(users, y, outputs)(y), is_read)
            terms = _as_tensor(users(y, _targets.gated(outputs, is_read)))
            terms = _overrides.checked(ops.cast(terms, outputs.dtype), y, outputs)
        return _targets.weighted(terms, weights)

    def _reshaping(self, users: LogProb, y: Tensor, outputs: Tensor) -> _overrides.Reshaping:
        known = self.__dict__.setdefault("_reshapings", {})
        key = str((y.shape[1:], outputs.shape[1:]))
        if key not in known:
            known[key] = _overrides.reshaping_for(users, y, outputs)
        return known[key]

    def _score(
        self, y: TensorLike, outputs: Tensor, law_of: LawOf, is_read: Tensor | None
    ) -> Tensor:
        """The log density of each target; any number where it is not read."""
        law = law_of(_targets.gated(outputs, is_read))
        y, is_valid = self._read_targets(y, outputs, law, is_read)
        if is_read is None:
            return _targets.poisoned(law.log_prob(y), is_valid)
        return _targets.poisoned(law.gated(is_read).log_prob_of_part(y, is_read), is_valid)

    def _read_targets(
        self, y: TensorLike, outputs: Tensor, law: Law, is_read: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The targets as `law` takes them, and whether all that are read are valid."""
        y = self._shape_targets(self._draws_in(y, outputs.dtype, law, is_read), outputs, law)
        y = _targets.with_stand_ins(y, is_read)
        is_valid = self._is_valid(y, outputs)
        _targets.require(y, is_valid, self._describe_targets(outputs))
        return ops.where(is_valid, y, ops.ones_like(y)), ops.all(is_valid)

    def _draws_in(self, y: TensorLike, dtype: DType, law: Law, is_read: Tensor | None) -> Tensor:
        """The values of `law`'s variable that the targets state."""
        return as_numbers(y, dtype)

    def _shape_targets(self, y: Tensor, outputs: Tensor, law: Law) -> Tensor:
        return _targets.reshape(y, *law.target_shape())

    def _is_valid(self, y: Tensor, outputs: Tensor) -> Tensor:
        return ops.isfinite(y)

    def _describe_targets(self, outputs: Tensor) -> str:
        return self._target_rule

    def _check_last_layer(self, *, is_squashed: bool) -> None:
        """Refuses a model whose last layer does not suit this likelihood."""

    def _check_source(self, outputs: TensorLike) -> None:
        """Asks where the outputs came from only if that matters: on JAX it takes a trace."""
        try:
            self._check_last_layer(is_squashed=True)
        except ValueError:
            if fitting.is_squashed(outputs):
                raise

    def _cast(self, outputs: TensorLike) -> Tensor:
        outputs = _as_tensor(outputs)
        return outputs if outputs.dtype == "float64" else ops.cast(outputs, self.dtype)


class BuiltIn(Likelihood):
    """A likelihood with formulas of its own, unless a subclass has another `distribution`."""

    def distribution(self, outputs: Tensor) -> Distribution:
        return self._formulas(ops.for_tfp(self._cast(outputs))).distribution()

    def _formulas(self, outputs: Tensor) -> Law:
        raise NotImplementedError

    def _law(self, outputs: Tensor) -> Law:
        is_foreign = self._replaces("distribution", BuiltIn)
        return super()._law(outputs) if is_foreign else self._formulas(outputs)

    def _settings_of_formulas(self) -> str | None:
        if self._replaces("distribution", BuiltIn) or not self.__module__.startswith("tfp_bdl."):
            return None
        settings = [v for name, v in vars(self).items() if name[0] != "_" and name != "name"]
        kinds = str | float | int | Likelihood | None
        is_plain = all(isinstance(v, kinds) for v in keras.tree.flatten(settings))
        return f"{self!r} in {self.dtype}" if is_plain else None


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

    @compiling.as_written
    def update_state(
        self, y_true: TensorLike, y_pred: TensorLike, sample_weight: TensorLike = None
    ) -> None:
        likelihood, outputs = self.likelihood, self.likelihood._cast(y_pred)
        law = likelihood._law(outputs)
        y = likelihood._shape_targets(as_numbers(y_true, outputs.dtype), outputs, law)
        if self._kind == "accuracy":
            values = ops.cast(ops.equal(y, ops.cast(law.mode(), y.dtype)), y.dtype)
        else:
            mean = law.mean() if law.task == "regression" else law.distribution().mean()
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


def _quietly() -> contextlib.AbstractContextManager[Any]:
    """NumPy would warn of the branch that a `where` leaves out."""
    return np.errstate(all="ignore")


def _as_tensor(values: TensorLike) -> Tensor:
    return ops.convert(values if ops.is_tensor(values) else np.asarray(values))


# MERGED _scoring:
# What other rooms may ask of a likelihood. As methods, these would be public API.

# ruff: noqa: SLF001


def log_probs(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """Each target's log density times its weight, which may be a padding mask."""
    _refuse_own_call(likelihood)
    _targets.require_mask(masks.lost_in(outputs), weights)
    return likelihood._weighted_log_prob(y, outputs, weights)


def scores_as_draws(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None
) -> bool:
    """Whether these targets count as they would if they were plain draws of its distribution."""
    outputs, is_read = likelihood._cast(outputs), _targets.is_read(weights)
    try:
        plain = Likelihood._score(likelihood, y, outputs, likelihood._law, is_read)
    except (ValueError, NotImplementedError):
        return False
    plain = _targets.sum_per_example(_targets.weighted(plain, weights))
    own = _targets.sum_per_example(likelihood._weighted_log_prob(y, outputs, weights))
    return np.allclose(plain, own, rtol=1e-4, atol=1e-5)


def read_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The targets, checked, and as the likelihood's distribution takes them."""
    outputs, is_read = likelihood._cast(outputs), _targets.is_read(weights)
    return likelihood._read_targets(y, outputs, likelihood._law(outputs), is_read)[0]


def real_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """In float64 and the shape of the mean. They need not be ones that the likelihood can give."""
    law = law_at(likelihood, outputs)
    y = likelihood._draws_in(y, "float64", law, _targets.is_read(weights))
    return _targets.reshape(y, *law.target_shape())


def takes_draws(likelihood: Likelihood) -> bool:
    """Whether its targets are plain draws of its distribution, as censored ones are not."""
    return likelihood._takes_draws()


def law_at(likelihood: Likelihood, outputs: TensorLike) -> Law:
    return likelihood._law(likelihood._cast(outputs))


def cast_outputs(likelihood: Likelihood, outputs: TensorLike) -> Tensor:
    """In the dtype that the likelihood computes in."""
    return likelihood._cast(outputs)


def check_last_layer(likelihood: Likelihood, *, is_squashed: bool) -> None:
    """Refuses a model that ends in a softmax or sigmoid, if the likelihood takes logits."""
    likelihood._check_last_layer(is_squashed=is_squashed)


def _refuse_own_call(likelihood: Likelihood) -> None:
    """Also that of a likelihood inside it, as in `Tempered`."""
    if likelihood._replaces("__call__", Likelihood):
        raise ValueError(
            f"{type(likelihood).__name__} overrides `__call__`, which gives one loss for a whole "
            "batch, so it cannot score an example. Override `log_prob` instead."
        )
    for inner in vars(likelihood).values():
        if isinstance(inner, Likelihood):
            _refuse_own_call(inner)
