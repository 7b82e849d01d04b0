"""Models, likelihoods and priors as a store holds them: configs that are free of code."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import keras

from tfp_bdl._backend import replicas
from tfp_bdl._base.warning import silenced, warn
from tfp_bdl._model import blueprint, identity, outline
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl.likelihoods._likelihood import Likelihoods

_MOST_WEIGHTS_TO_TRY = 2**24  # A trial allocates them all again.


def serialize(value: Any) -> Any:
    """The config of a likelihood or a prior, or None if there is none that is free of code."""
    try:
        config = blueprint.config_of(value)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return None if blueprint.holds_code(config) else config


def storable_model(model: Blueprint) -> Any:
    """Its config, unless that holds code. It warns if the config alone will not bring it back."""
    if problem := model.problem or _problem_with(model):
        warn(f"The weights are stored, but `Posterior.load` will need `model=`. {problem}")
    return None if blueprint.holds_code(model.config) else model.config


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


def check_fit(model: Blueprint, stored: Blueprint, *, has_dropout: bool) -> None:
    """Refuses a model that would compute something else with the stored weights."""
    if len(model.variables) != len(stored.variables):
        raise ValueError(
            f"`model` must be built, with the {len(stored.variables)} weights that were stored. "
            f"Received: a model with {len(model.variables)}"
        )
    for given, wanted in zip(model.variables, stored.variables, strict=True):
        if (given["shape"], given["dtype"]) != (wanted["shape"], wanted["dtype"]):
            raise ValueError(
                f"`model` must have the weights that were stored, such as {wanted}. "
                f"Received: {given} in its place"
            )
    ours, theirs = (
        {"model": outline.in_inference(each.identity(), has_dropout=has_dropout)}
        for each in (model, stored)
    )
    if change := identity.change_between(theirs, ours):
        raise ValueError(
            f"`model` must be the one that the stored weights were fitted in, but {change}."
        )


def _problem_with(model: Blueprint) -> str | None:
    if blueprint.holds_code(model.config):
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
