"""Checking a `prior=` argument, finding the prior that it gives each variable, and saving it."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, path_of, tfd
from tfp_bdl._base import Distribution, TensorLike, checks
from tfp_bdl.priors._by_variable import ByVariable
from tfp_bdl.priors._families import Hierarchical, Normal, Prior, check_fit, has_formulas

PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | None

# A variable with a regularizer already has a prior. The default is not added to that, but an
# explicit `Normal(1.0)` is, so the two are told apart with `is`.
DEFAULT = Normal(1.0)

_ADVICE = "To bound a weight, pass it through a function in the model, such as a softplus."
_SIZES = 2.0 ** np.arange(-16, 11)  # The sizes of the weights at which a density is evaluated.
_NEGLIGIBLE_NATS = 8.0  # Past such a fall, a density that is not finite may only have underflowed.


class _Width(Normal):
    """Holds a scale for `around`, until the variable that gives the centre is known."""


def around(model: keras.Layer, scale: float | Mapping[str, Any]) -> PriorSpec:
    """A `prior=` that is normal, and centred on the current values of the trainable weights.

    The result also works for a copy of the model, and in `to_mean_field`. Freeze and unfreeze
    layers before you call this function.

    >>> import keras
    >>> import tfp_bdl as bdl
    >>> layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(2, name="head")]
    >>> model = keras.Sequential([keras.Input((3,)), *layers])
    >>> prior = bdl.priors.around(model, {"head": bdl.priors.Normal(1.0), ".*": 0.01})
    >>> sampler = bdl.optimizers.AutoSGHMC(num_data=1000, prior=prior)

    Args:
        model: A built model or layer. Its weights are copied.
        scale: The standard deviation about the current weights, or a dict from regular expressions
            on the variables' paths to standard deviations. A value in the dict may also be an
            array, or a prior to use unchanged.

    Returns:
        A mapping with a prior for each trainable variable.

    Raises:
        ValueError: If the model has no trainable weights.
    """
    if not isinstance(model, keras.Layer) or not model.trainable_weights:
        raise ValueError(checks.message("model", "built, with some trainable weights", model))
    variables = model.trainable_weights
    given = scale.items() if isinstance(scale, Mapping) else [("", scale)]
    spec = {key: each if isinstance(each, Prior | None) else _Width(each) for key, each in given}
    if not isinstance(scale, Mapping) and not isinstance(spec[""], _Width):
        raise TypeError(checks.message("scale", "a number, or a dict", scale))
    pairs = zip(variables, resolve(check_spec(spec), variables), strict=True)
    each = [Normal(p.scale, loc=v.numpy()) if isinstance(p, _Width) else p for v, p in pairs]
    frozen = set(map(path_of, model.non_trainable_weights)) - set(map(path_of, variables))
    return by_path(variables, each, sorted(frozen))


def factor_beside_loss(prior: Prior, temperature: TensorLike, num_data: int) -> TensorLike:
    """What multiplies the log prior in a sampler's energy, beside the mean loss.

    The target is exp(-energy / temperature), with a `temperature` already divided by `num_data`.
    A hierarchical prior is not to be tempered, so its factor cancels the temperature.
    """
    return temperature if isinstance(prior, Hierarchical) else 1 / num_data


def check_spec(prior: Any) -> PriorSpec:
    """Refuses anything but a prior, a dict of them, or None."""
    rule = "a `tfp_bdl.priors.Prior`, a dict from regular expressions to priors, or None"
    by_pattern = prior if isinstance(prior, Mapping) else {"": prior}
    for pattern, value in by_pattern.items():
        if not isinstance(pattern, str) or not isinstance(value, Prior | None):
            raise TypeError(checks.message("prior", rule, prior))
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"The keys of `prior` must be regular expressions ({error}). Received: {pattern!r}"
            ) from None
    return prior


def resolve(prior: PriorSpec, variables: Sequence[keras.Variable]) -> list[Prior | None]:
    """The prior of each variable."""
    found = _matched(prior, variables)
    for each, variable in zip(found, variables, strict=True):
        check_fit(each, variable)
    by_size = sorted(zip(found, variables, strict=True), key=lambda pair: -math.prod(pair[1].shape))
    smallest_of_each = {id(each): (each, v) for each, v in by_size if each is not None}
    for each, variable in smallest_of_each.values():
        _require_unbounded(each, variable)
    return found


def require_unconstrained(variables: Iterable[keras.Variable]) -> None:
    """Refuses Keras constraints: a Gaussian posterior, for one, has mass everywhere."""
    if paths := [path_of(v) for v in variables if getattr(v, "constraint", None) is not None]:
        raise ValueError(
            "A weight with a posterior must have no constraint, which the posterior would not "
            f"respect. Remove it, or freeze that layer. {_ADVICE} Received: one on {paths}"
        )


def has_regularizer(variable: keras.Variable) -> bool:
    """Whether the loss already has the variable's prior. A KL divergence is no prior to sample."""
    regularizer = getattr(variable, "regularizer", None)
    if type(regularizer).__module__.startswith("tfp_bdl."):
        raise ValueError(
            f"{path_of(variable)!r} belongs to a variational layer, which learns its own "
            "posterior. Train it with an optimizer such as Adam and call `Posterior.from_model`, "
            "or sample a model with plain layers."
        )
    return regularizer is not None


def by_path(
    variables: Sequence[keras.Variable], each: Sequence[Prior | None], frozen: Sequence[str] = ()
) -> PriorSpec:
    """The `prior` that resolves to these priors, one for each variable."""
    return ByVariable([(path_of(v), v.shape) for v in variables], each, frozen, variables)


def serialize(prior: PriorSpec) -> Any:
    """A JSON form of `prior` that keeps the patterns' order."""
    if prior is DEFAULT:
        return "default"
    if isinstance(prior, ByVariable):
        return {
            "variables": prior.layout,
            "priors": list(map(serialize, prior.values())),
            "frozen": prior.frozen,
        }
    if isinstance(prior, Mapping):
        return [[pattern, serialize(value)] for pattern, value in prior.items()]
    config = keras.saving.serialize_keras_object(prior)
    if type(prior).__module__ == Prior.__module__:
        # The `start.json` of a sample store holds a hash of this config, with the public module.
        config["module"] = __package__
    return config


def describe(prior: PriorSpec) -> Any:
    """`prior` as text, or a dict of texts, for `Posterior.settings`."""
    if isinstance(prior, Mapping):
        return {pattern: describe(value) for pattern, value in prior.items()}
    return None if prior is None else repr(prior)


def describe_each(variables: Sequence[keras.Variable], each: Sequence[Prior | None]) -> Any:
    """One text if the variables all have the same prior, and otherwise a dict by their paths."""
    texts = list(map(describe, each))
    by_variable = dict(zip(map(path_of, variables), texts, strict=True))
    return texts[0] if len(set(texts)) == 1 else by_variable


def deserialize(config: Any, custom_objects: dict[str, Any] | None = None) -> Any:
    """The inverse of `serialize`."""
    if config == "default":
        return DEFAULT
    if isinstance(config, dict) and "variables" in config:
        each = [deserialize(value, custom_objects) for value in config["priors"]]
        return ByVariable(config["variables"], each, config["frozen"])
    if isinstance(config, list):
        return {pattern: deserialize(value, custom_objects) for pattern, value in config}
    return keras.saving.deserialize_keras_object(config, custom_objects=custom_objects)


def _matched(prior: PriorSpec, variables: Sequence[keras.Variable]) -> list[Prior | None]:
    if prior is DEFAULT:
        return [None if has_regularizer(variable) else prior for variable in variables]
    if isinstance(prior, ByVariable):
        return prior.of(variables)
    if not isinstance(prior, Mapping):
        return [prior] * len(variables)
    paths = [path_of(variable) for variable in variables]
    unclaimed = set(paths)
    for pattern in prior:
        matched = {path for path in paths if re.search(pattern, path)}
        if not matched & unclaimed and len(matched) < len(set(paths)):
            raise ValueError(
                "Every pattern in `prior` must match a trainable variable that no earlier one "
                f"takes. Received: {pattern!r}, with the paths {paths}"
            )
        unclaimed -= matched
    return [_first_match(prior, path) for path in paths]


def _first_match(priors: Mapping[str, Prior | None], path: str) -> Prior | None:
    for pattern, prior in priors.items():
        if re.search(pattern, path):
            return prior
    raise ValueError(
        f"`prior` must have a pattern for every trainable variable, and none matches {path!r}. "
        f"A last entry '.*' covers the rest. Received: patterns {list(priors)}"
    )


def _require_unbounded(prior: Prior, variable: keras.Variable) -> None:
    """Refuses a prior with bounded support, since a gradient does not show where a density ends.

    A prior that has only a `score` cannot be checked.
    """
    with compiling.outside_trace(), contextlib.suppress(NotImplementedError):
        if _is_bounded(prior, variable):
            raise ValueError(
                "`prior` must have a density on all the real numbers, or the weights would leave "
                f"its support. {_ADVICE} Received: a {type(prior).__name__} that is bounded or "
                f"discrete, for {path_of(variable)!r}"
            )


def _is_bounded(prior: Prior, variable: keras.Variable) -> bool:
    log_prob = type(prior).log_prob
    if log_prob is Hierarchical.log_prob or (log_prob is Prior.log_prob and has_formulas(prior)):
        return False
    if log_prob is Prior.log_prob:
        # Some of TFP's own distributions fail to declare their support with the last two.
        with contextlib.suppress(NotImplementedError, TypeError, AttributeError):
            return _declares_bounds(prior.distribution(ops.dtype_of(variable)))
    return any(_is_cut_off(prior, variable, sign) for sign in (-1, 1))


def _declares_bounds(distribution: Distribution) -> bool:
    """Reads the support's bijector, since TFP's exponential has a finite density below 0."""
    if hasattr(distribution, "components_distribution"):
        return _declares_bounds(distribution.components_distribution)
    if hasattr(distribution, "components"):
        return any(map(_declares_bounds, distribution.components))
    if isinstance(distribution, tfd.Deterministic):
        return True
    onto: Any = distribution.experimental_default_event_space_bijector()
    if onto is None:  # It is discrete.
        return True

    def levels_off(sign: int) -> bool:
        far, farther = (
            np.asarray(onto.forward(ops.for_tfp(np.array(sign * size, distribution.dtype.name))))
            for size in (1e15, 1e30)
        )
        return bool(np.any(np.isfinite(farther) & np.isclose(far, farther)))

    return levels_off(-1) or levels_off(1)


def _is_cut_off(prior: Prior, variable: keras.Variable, sign: int) -> bool:
    """Whether on that side of 0 the density ends before it has become negligible."""
    pattern, peak = np.random.default_rng(0).uniform(0.5, 1, variable.shape), -math.inf
    for size in _SIZES:
        total = prior.log_prob(ops.on_device((sign * size * pattern).astype(variable.dtype)))
        if not ops.has_value(total):  # JAX is tracing.
            return False
        log_density = float(np.sum(total)) / max(pattern.size, 1)
        if not log_density > -math.inf:
            return True
        if log_density < (peak := max(peak, log_density)) - _NEGLIGIBLE_NATS:
            return False
    return False
