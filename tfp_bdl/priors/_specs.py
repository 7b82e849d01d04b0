"""What a `prior=` argument may be, and the prior that it gives each variable."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras

from tfp_bdl._backend.variables import path_of
from tfp_bdl._base import checks
from tfp_bdl._base.types import TensorLike
from tfp_bdl.priors._by_variable import ByVariable
from tfp_bdl.priors._families import Hierarchical, Normal, Prior, check_fit
from tfp_bdl.priors._support import require_unbounded

PriorSpec: TypeAlias = Prior | Mapping[str, Prior | None] | None

# A model with regularizers already has a prior. Adding the default to it is refused, but adding an
# explicit `Normal(1.0)` is not, so the two are told apart with `is`.
DEFAULT = Normal(1.0)


def around(model: keras.Layer, scale: float | Mapping[str, Any]) -> PriorSpec:
    """A `prior=` that is normal about the model's trainable weights, as they are now.

    It also suits a copy of the model, and `to_mean_field`. Freeze and unfreeze layers first.

    >>> import keras
    >>> import tfp_bdl as bdl
    >>> layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(2, name="head")]
    >>> model = keras.Sequential([keras.Input((3,)), *layers])
    >>> prior = bdl.priors.around(model, {"head": bdl.priors.Normal(1.0), ".*": 0.01})
    >>> sampler = bdl.optimizers.AutoSGHMC(num_data=1000, prior=prior)

    Args:
        model: A built model or layer. Its weights are copied.
        scale: How far a weight may stray: a standard deviation, or a dict from regular expressions
            on the variables' paths to such. A value there may be an array, or a prior to use as it
            is.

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
    return ByVariable.of_variables(variables, each, sorted(frozen))


class _Width(Normal):
    """A normal prior that is still to be centred."""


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
        require_unbounded(each, variable)
    return found


def _matched(prior: PriorSpec, variables: Sequence[keras.Variable]) -> list[Prior | None]:
    if prior is DEFAULT:
        _refuse_second_prior(variables)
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


def by_path(variables: Sequence[keras.Variable], each: Sequence[Prior | None]) -> PriorSpec:
    """The `prior` that resolves to these priors, one for each variable."""
    return ByVariable.of_variables(variables, each)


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
        config["module"] = __package__  # A backup compares it, so it must be the public one.
    return config


def describe(prior: PriorSpec) -> Any:
    """`prior` as text, or a dict of texts, for `Posterior.settings`."""
    if isinstance(prior, Mapping):
        return {pattern: describe(value) for pattern, value in prior.items()}
    try:
        return None if prior is None else repr(prior)
    except NotImplementedError:  # A prior of the user's own need not have a config.
        return type(prior).__name__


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


def _first_match(priors: Mapping[str, Prior | None], path: str) -> Prior | None:
    for pattern, prior in priors.items():
        if re.search(pattern, path):
            return prior
    raise ValueError(
        f"`prior` must have a pattern for every trainable variable, and none matches {path!r}. "
        f"A last entry '.*' covers the rest. Received: patterns {list(priors)}"
    )


def _refuse_second_prior(variables: Sequence[keras.Variable]) -> None:
    regularized = [path_of(v) for v in variables if getattr(v, "regularizer", None) is not None]
    if regularized:
        raise ValueError(
            f"`prior` was left at its default, {DEFAULT}, but {regularized} already have a "
            "regularizer or belong to a variational layer, so two priors would count. Pass "
            "`prior=None` to leave it to the model, or an explicit prior to apply both."
        )
