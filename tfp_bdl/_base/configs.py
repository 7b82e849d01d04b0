"""Configs read off an object, so that a user's subclass is saved with all its arguments."""

import base64
import inspect
import io
from typing import Any

import keras
import numpy as np


def from_attributes(instance: Any, **optional: Any) -> dict[str, Any]:
    """Each constructor argument from the attribute of its name; `optional` ones if accepted."""
    parameters = inspect.signature(type(instance)).parameters.values()
    takes_anything = any(p.kind is p.VAR_KEYWORD for p in parameters)
    names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    missing = [name for name in names if name not in optional and not hasattr(instance, name)]
    if missing:
        raise NotImplementedError(
            f"To be saved, {type(instance).__name__} must keep its arguments {missing} in "
            "attributes of the same names, or define `get_config`."
        )
    config = {name: getattr(instance, name) for name in names if name not in optional}
    return config | {name: v for name, v in optional.items() if takes_anything or name in names}


def revived(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments in a saved config, where Keras has turned arrays and objects into dicts."""

    def revive(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"npy"}:
            return unpacked(value)
        if isinstance(value, dict) and {"class_name", "config"} <= value.keys():
            return keras.saving.deserialize_keras_object(value)
        if isinstance(value, dict):
            return revived(value)
        return type(value)(map(revive, value)) if type(value) in (list, tuple) else value

    return {name: revive(value) for name, value in config.items()}


def packed(value: Any) -> Any:
    """An array as JSON that is short and exact, as Keras's lists of numbers are not."""
    if not isinstance(value, np.ndarray):
        return value
    np.save(file := io.BytesIO(), value, allow_pickle=False)
    return {"npy": base64.b64encode(file.getvalue()).decode()}


def unpacked(value: dict[str, Any]) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(value["npy"])), allow_pickle=False)


def arguments_in(scope: dict[str, Any]) -> dict[str, Any]:
    """A method's arguments, from the `locals()` at its top, with its `**kwargs` among them."""
    named = {k: v for k, v in scope.items() if k not in ("self", "__class__", "kwargs")}
    return named | scope.get("kwargs", {})
