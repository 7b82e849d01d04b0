"""An object's constructor arguments, as a config to save and as a `repr` to read."""

import base64
import contextlib
import inspect
import io
import math
import re
import sys
from typing import Any

import keras
import numpy as np

_MOST_VALUES_SHOWN = 6
_MISSING = inspect.Parameter.empty


def from_attributes(instance: Any, **optional: Any) -> dict[str, Any]:
    """A config of the constructor's arguments, each read from the attribute of its name.

    So a user's subclass is saved with all its arguments. The entries of `optional` are added if the
    constructor accepts them.
    """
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
    """An array as short and exact JSON, unlike Keras's lists of numbers. Other values stay."""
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


def describe(instance: Any, **replaced: Any) -> str:
    """A `repr` of the form `Name(argument=value, ...)`, without the arguments at their defaults.

    Each value comes from `replaced`, or else from `get_config`, or else from the attribute of
    the argument's name. An argument that none of them has is left out.
    """
    config: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # A user's subclass may have no config, or a broken one.
        config = dict(instance.get_config())
    for name in _defaults(type(instance), inherited=False).keys() - config.keys():
        with contextlib.suppress(Exception):
            config[name] = getattr(instance, name)
    return _call_text(type(instance).__name__, _defaults(type(instance)), config | replaced)


def show(value: Any) -> str:
    """A value on one short line. A serialised object is shown as a call of its constructor."""
    if isinstance(value, dict) and value.keys() == {"npy"}:
        return show(unpacked(value))
    if isinstance(value, dict) and {"class_name", "config"} <= value.keys():
        return _show_serialized(value)
    if isinstance(value, dict):
        return "{" + _listed([f"{key!r}: {show(entry)}" for key, entry in value.items()]) + "}"
    if type(value) is list:
        return f"[{_listed([show(entry) for entry in value])}]"
    if type(value) is tuple:
        entries = _listed([show(entry) for entry in value])
        return f"({entries},)" if len(value) == 1 else f"({entries})"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return describe(value)
    if isinstance(value, float | np.floating):
        return repr(float(f"{value:.7g}"))  # Keras keeps rates in float32, whose digits end there.
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(value.__name__)
    if hasattr(value, "__array__") and hasattr(value, "shape"):
        return _show_array(value)
    text = repr(value)
    if text.startswith("<") and hasattr(value, "get_config"):  # Keras's own, or an address.
        return describe(value)
    return f"{type(value).__name__}(...)" if " at 0x" in text or "\n" in text else text


def _listed(entries: list[str]) -> str:
    if len(entries) > _MOST_VALUES_SHOWN:
        entries = [*entries[: _MOST_VALUES_SHOWN // 2], f"... {len(entries)} in all"]
    return ", ".join(entries)


def _show_array(array: Any) -> str:
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # It may be traced.
        if math.prod(array.shape) <= _MOST_VALUES_SHOWN:
            return show(np.asarray(array).tolist())
    return f"<array of shape {array.shape}>"


def _show_serialized(serialized: dict[str, Any]) -> str:
    """Reads the config without building the object, which could be slow or draw a seed."""
    name, config = serialized["class_name"], serialized["config"]
    if not isinstance(config, dict):  # A function is saved as its name.
        return str(config).rpartition(">")[2]
    if name in ("__numpy__", "__tensor__"):
        return show(np.asarray(config["value"]))
    if name == "__tuple__":
        return show(tuple(config["value"]))
    if name == "__lambda__":
        return "<lambda>"
    if name.endswith("DTypePolicy"):
        return repr(config["name"])
    cls = keras.saving.get_registered_object(serialized.get("registered_name") or name)
    cls = cls or getattr(sys.modules.get(serialized.get("module") or ""), name, None)
    if not inspect.isclass(cls) or issubclass(cls, keras.Model):
        return f"{name.rpartition('>')[2]}(...)"
    return _call_text(cls.__name__, _defaults(cls), config)


def _defaults(cls: type, *, inherited: bool = True) -> dict[str, Any]:
    """The constructor's parameters in order, then those that it may pass on to a base."""
    if issubclass(cls, tuple):  # A named tuple is a record, all of whose fields are shown.
        return dict.fromkeys(getattr(cls, "_fields", ()), _MISSING)
    defaults: dict[str, Any] = {}
    for base in cls.__mro__[:-1]:
        constructor = vars(base).get("__init__")
        if constructor is None:
            continue
        _, *parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                defaults.setdefault(parameter.name, parameter.default)
        is_users = not base.__module__.startswith(("tfp_bdl.", "keras."))
        passes_on = is_users or any(p.kind is p.VAR_KEYWORD for p in parameters)
        if not (inherited and passes_on):
            break
    return defaults


def _call_text(class_name: str, defaults: dict[str, Any], config: dict[str, Any]) -> str:
    arguments = []
    for name, default in defaults.items():
        if name in config:
            text = show(config[name])
            if not _is_default(config[name], text, default, name, class_name):
                arguments.append(f"{name}={text}")
    return f"{class_name}({', '.join(arguments)})"


def _is_default(value: Any, text: str, default: Any, name: str, class_name: str) -> bool:
    """Whether a value is its parameter's default, as given or in the form that Keras stores."""
    if default is _MISSING:
        return False
    if text == show(default) or _are_equal_numbers(value, default):
        return True
    if name == "name":  # Keras makes one of the class's name and a number.
        return bool(re.fullmatch(rf"{_squashed(class_name)}\d*", _squashed(text)))
    if isinstance(default, str) and text.endswith("()"):  # "he_normal" is `HeNormal()`.
        return _squashed(text) == _squashed(default)
    if isinstance(default, int | tuple) and isinstance(value, tuple | list):  # Strides per axis.
        return show(tuple(value)) in (show(default), show((default,) * max(len(value), 1)))
    chosen_by_keras = {
        "activation": "linear",
        "data_format": keras.config.image_data_format(),
        "dtype": keras.config.dtype_policy().name,
    }
    return default is None and name in chosen_by_keras and text == repr(chosen_by_keras[name])


def _squashed(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def _are_equal_numbers(first: Any, second: Any) -> bool:
    return isinstance(first, int | float) and isinstance(second, int | float) and first == second
