"""Hashes of the user's own code, which no config shows. Comments and layout do not change them."""

import hashlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tfp_bdl._backend import keras_internals

# Each version of Python has other instructions, so only equal versions compare them.
PYTHON = "Python {}.{}".format(*sys.version_info)

_COMPUTE_NOTHING = ("get_config", "from_config", "__repr__", "__str__")


def of_run(models: Iterable[keras.Layer], loss: Any) -> dict[str, str]:
    """By name, the methods of the user's layers and losses, and the functions that they hold."""
    owners = [layer for model in models for layer in keras_internals.all_layers(model)]
    owners += keras.tree.flatten(loss)
    held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    found: dict[str, set[str]] = {}
    for function in (each for value in (*owners, *held) for each in _functions_of(value)):
        name = f"{function.__qualname__} in {PYTHON}"
        found.setdefault(name, set()).add(digest(function.__code__, function.__doc__))
    return {name: " ".join(sorted(hashes)) for name, hashes in found.items()}


def digest(code: types.CodeType, docstring: str | None = None) -> str:
    return hashlib.sha256(repr(_instructions(code, docstring)).encode()).hexdigest()[:12]


def _functions_of(value: Any) -> Iterator[types.FunctionType]:
    """Not those of an installed library, which change as it is upgraded."""
    is_keras_object = hasattr(type(value), "get_config")
    classes = type(value).__mro__ if is_keras_object else ()
    methods = [v for cls in classes for k, v in vars(cls).items() if k not in _COMPUTE_NOTHING]
    for each in map(inspect.unwrap, filter(inspect.isfunction, methods or [value])):
        if inspect.isfunction(each) and not _is_installed(each):
            yield each


def _is_installed(function: types.FunctionType) -> bool:
    package = (function.__module__ or "").partition(".")[0]
    is_known = package in ("keras", "tfp_bdl", *sys.stdlib_module_names)
    return is_known or "-packages" in function.__code__.co_filename


def _instructions(value: Any, docstring: str | None = None) -> Any:
    if isinstance(value, types.CodeType):
        constants = [None if docstring and c == docstring else c for c in value.co_consts]
        return value.co_code, value.co_names, list(map(_instructions, constants))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
