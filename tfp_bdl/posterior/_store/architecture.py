"""Models, likelihoods and priors as a store holds them: configs that are free of code."""

import contextlib
import dataclasses
import json
import random
from collections.abc import Iterator
from typing import Any

import keras

from tfp_bdl._backend import replicas
from tfp_bdl._base.warning import silenced, warn
from tfp_bdl._model import blueprint
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl.likelihoods._likelihood import Likelihoods

_MOST_WEIGHTS_TO_TRY = 2**24  # A trial allocates them all again.
# What can differ between two starts of one script, or be changed in a run without changing a draw.
_INCIDENTAL = (
    *("name", "module", "shared_object_id", "inbound_nodes", "input_layers", "output_layers"),
    *("build_config", "build_input_shape", "batch_shape", "dtype", "trainable"),
    *("seed", "initializer", "kl_weight", "estimator", "kl_estimator", "gradient"),
    *("rate", "dropout", "recurrent_dropout", "stddev", "momentum"),  # They act only in training.
)


def serialize(value: Any) -> Any:
    """The config of a likelihood or a prior, or None if there is none that is free of code."""
    try:
        config = blueprint.config_of(value)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return None if _holds_code(config) else config


def storable_model(model: Blueprint) -> Any:
    """Its config, unless that holds code. It warns if the config alone will not bring it back."""
    if problem := model.problem or _problem_with(model):
        warn(f"The weights are stored, but `Posterior.load` will need `model=`. {problem}")
    return None if _holds_code(model.config) else model.config


def storable_likelihood(likelihood: Likelihoods) -> Any:
    config = serialize(likelihood)
    if config is None and likelihood is not None:
        warn(
            "`Posterior.load` will need `likelihood=`. This one holds a Python lambda, or does not "
            "keep its arguments in attributes of the same names."
        )
    return config


def read_likelihood(config: Any, custom_objects: dict[str, Any] | None) -> Likelihoods:
    with _rebuilding("likelihood", config):
        return blueprint.from_config(config, custom_objects, safe_mode=True)


def read_model(stored: Blueprint, custom_objects: dict[str, Any] | None) -> keras.Model:
    with _rebuilding("model", stored.config):
        return dataclasses.replace(stored, custom_objects=custom_objects or {}).build(
            safe_mode=True
        )


def check_fit(model: Blueprint, stored: Blueprint) -> None:
    """Refuses a model that the stored weights do not fit."""
    if len(model.variables) != len(stored.variables):
        raise ValueError(
            f"`model` must be built, with the {len(stored.variables)} weights that were stored. "
            f"Received: a model with {len(model.variables)}"
        )
    for ours, theirs in zip(model.variables, stored.variables, strict=True):
        if (ours["shape"], ours["dtype"]) != (theirs["shape"], theirs["dtype"]):
            raise ValueError(
                f"`model` must have the weights that were stored, such as {theirs}. "
                f"Received: {ours} in its place"
            )
    if vocabularies(stored) and not model.problem and vocabularies(model) != vocabularies(stored):
        warn(
            "`model` has another vocabulary than the stored one, which the weights were fitted to."
        )


def change_between(old: Any, new: Any, key: str = "") -> str | None:
    """The first setting in which two configs differ. What only one of them has is passed over."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [k for k in old if k in new and (k == "class_name" or not _is_incidental(k))]
        changes = (change_between(old[k], new[k], k) for k in keys)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            return f"{len(old)} {key or 'entries'} became {len(new)}"
        changes = (change_between(*pair, key) for pair in zip(old, new, strict=True))
    else:
        is_scalar = not isinstance(old, dict | list) and not isinstance(new, dict | list)
        differ = old != new and repr(old) != repr(new)  # NaN is not equal to itself.
        return f"{key}={old!r} became {new!r}" if is_scalar and differ else None
    return next(filter(None, changes), None)


def _is_incidental(key: str) -> bool:
    return key in _INCIDENTAL or key.endswith(("_name", "_seed", "_initializer"))


def vocabularies(model: Blueprint) -> list[Any]:
    return [entry["vocabulary"] for entry in model.state if "vocabulary" in entry]


def _holds_code(config: Any) -> bool:
    return '"__lambda__"' in json.dumps(config)


def _problem_with(model: Blueprint) -> str | None:
    if _holds_code(model.config):
        return "The model holds a Python lambda, and a store holds no code."
    # In a strategy's scope, new variables would wait for the other workers to make theirs.
    if model.size > _MOST_WEIGHTS_TO_TRY or replicas.is_in_scope():
        return None
    state = random.getstate()  # Initializers draw their seeds from it.
    try:
        with silenced():
            model.build(safe_mode=True)
    except Exception as error:  # It is the user's code, and must not end their run.
        return f"Or `custom_objects=` may do. Keras cannot rebuild it: {blueprint.shortened(error)}"
    finally:
        random.setstate(state)
    return None


@contextlib.contextmanager
def _rebuilding(argument: str, config: Any) -> Iterator[None]:
    """Explains why `Posterior.load` needs `argument`."""
    if config is None:
        raise ValueError(
            f"`{argument}` must be given: Keras could not serialise this store's. "
            f"Received: {argument}=None"
        )
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{argument}` must be given, or else `custom_objects`: Keras could not rebuild this "
            f"store's {argument}. {blueprint.shortened(error)}"
        ) from error
