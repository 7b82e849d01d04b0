"""Whether two runs are the same run: the one comparison behind resuming, backups and loading.

A run's identity is a dict of JSON. Its `data` and `validation_data` are fingerprints, and its
`code` has hashes of the user's own functions. Its `model` is an outline: each layer's settings, the
wiring and the vocabularies, without the names, seeds and line numbers that differ between two
starts of one script. A key that only one of two identities has is ignored, since releases of this
library and of Keras add settings.
"""

import base64
import hashlib
import inspect
import json
import marshal
import re
import reprlib
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from tfp_bdl._base import warn
from tfp_bdl._data import are_comparable, fingerprint_differences
from tfp_bdl._keras import keras_internals

Identity: TypeAlias = Mapping[str, Any]

_DATA = ("data", "validation_data")
_MOST_TO_NAME = 4
# Each version of Python has other instructions, so only equal versions compare their hashes.
_PYTHON = "Python {}.{}".format(*sys.version_info)
_IGNORED_METHODS = ("get_config", "from_config", "__repr__", "__str__")

# The keys of a config that an outline leaves out.
_GENERATED = ("name", "module", "registered_name", "shared_object_id", "seed", "compile_config")
_INITIALIZATION = (
    *("initializer", "initial_scale"),
    *("build_config", "build_input_shape", "batch_shape"),
)
_SET_BY_CALLBACKS = ("kl_weight",)
_IGNORED_SUFFIXES = ("_name", "_seed", "_initializer")
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_VOCABULARY = ("vocabulary", "vocabulary_size", "idf_weights")

# The keys that matter only in training: in any layer, in a library's layers, and for dropout.
_TRAINING_SUFFIXES = ("dtype", "trainable", "regularizer", "constraint")
_TRAINING = ("stddev", "momentum", "estimator", "kl_estimator", "gradient", "prior", "num_data")
_DROPOUT = ("rate", "dropout", "recurrent_dropout")


def change_between(old: Identity, new: Identity) -> str | None:
    """What differs, in words; None if nothing does."""
    changes = []
    for name in (name for name in new if name in old):
        if name in _DATA and old[name] is not None and new[name] is not None:
            if parts := fingerprint_differences(old[name], new[name]):
                changes.append(f"`{name}` differs in the {' and the '.join(parts)}")
        elif name in _DATA:
            if old[name] != new[name]:
                changes.append(f"only one has `{name}`")
        elif isinstance(old[name], dict | list) and isinstance(new[name], dict | list):
            changes += [f"in `{name}`, {each}" for each in _changes(old[name], new[name], "")][:2]
        else:
            changes += _changes(old[name], new[name], name)
    return "; ".join(list(dict.fromkeys(changes))[:_MOST_TO_NAME]) or None


def warn_of_unknown_data(old: Identity, new: Identity, place: Any) -> None:
    """Warns, as a run resumes, if its data cannot be compared with the earlier data."""
    if "data" in old and not are_comparable(old["data"], new["data"]):
        warn(
            f"The run in {place} carries on, but its data cannot be compared with this data, which "
            "is a generator, or is too large to read for so short a run. If the data is new, use a "
            "new directory."
        )


def hash_users_code(models: Iterable[keras.Layer], loss: Any) -> dict[str, str]:
    """Hashes, by name, of the user's methods in layers and losses, and of functions they hold.

    No config shows such code. Comments and layout do not change a hash.
    """
    owners = [layer for model in models for layer in keras_internals.all_layers(model)]
    owners += keras.tree.flatten(loss)
    held = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    found: dict[str, set[str]] = {}
    for function in (each for value in (*owners, *held) for each in _functions_of(value)):
        name = f"{function.__qualname__} in {_PYTHON}"
        found.setdefault(name, set()).add(_hash_code(function.__code__, function.__doc__))
    return {name: " ".join(sorted(hashes)) for name, hashes in found.items()}


def model_outline(
    config: Any, state: list[dict[str, Any]], inner: Sequence[Any] = (), *, is_live: bool = False
) -> dict[str, Any]:
    """The outline of a `Blueprint`. `inner` has the configs of layers that `config` lacks."""
    found: dict[str, Any] = {"state": {}}
    for entry in state:
        found["state"].setdefault(entry["class"], []).append(_state(entry))
    parts = {"config": config, "inner": inner}
    return found | {key: clean_config(part, is_live=is_live) for key, part in parts.items() if part}


def clean_config(config: Any, *, is_live: bool = False) -> Any:
    """Any Keras config, as JSON, without what differs between two starts of a script.

    A lambda's code is unpacked only if the config `is_live`, which means that it was made in this
    process and not read from disk.
    """
    if isinstance(config, list | tuple):
        return [clean_config(item, is_live=is_live) for item in config]
    if not isinstance(config, dict):
        return config
    kind, settings = config.get("class_name"), config.get("config", {})
    if kind == "__lambda__":
        parts = settings.get("value") or settings.values()  # A `Lambda` layer names them.
        return {"class_name": "lambda"} | (_lambda(*parts) if is_live else {})
    if kind == "__keras_tensor__":
        return settings["keras_history"]
    if kind == "__tuple__":
        return clean_config(settings, is_live=is_live)
    if isinstance(kind, str) and kind.endswith("DTypePolicy"):
        return settings.get("name", kind)
    if kind in _LOOKUPS:  # Whether it was given or adapted, the vocabulary is in the state.
        config = config | {"config": {k: v for k, v in settings.items() if k not in _VOCABULARY}}
    if isinstance(config.get("layers"), list):
        config = _with_positions(config)
    found = {
        k: clean_config(v, is_live=is_live) for k, v in config.items() if not _is_incidental(k)
    }
    if "module" in config and not _is_of_a_library(config):
        found["own"] = True
    return found


def outline_in_inference(outline: Any, *, has_dropout: bool, is_own: bool = False) -> Any:
    """Drops the settings that act only in training. A user's own settings may always act."""
    if isinstance(outline, list):
        return [
            outline_in_inference(each, has_dropout=has_dropout, is_own=is_own) for each in outline
        ]
    if not isinstance(outline, dict):
        return outline
    is_own = outline.get("own", False) if "class_name" in outline else is_own
    skipped = () if is_own else (*_TRAINING, *(() if has_dropout else _DROPOUT))
    return {
        key: outline_in_inference(value, has_dropout=has_dropout, is_own=is_own or key == "state")
        for key, value in outline.items()
        if key not in skipped and not key.endswith(_TRAINING_SUFFIXES)
    }


def _changes(old: Any, new: Any, key: str, owner: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("class_name") != new.get("class_name"):
            yield f"{owner}{_shown(old)} became {_shown(new)}"
            return
        owner = f"{old['class_name']}'s " if "class_name" in old else owner
        # Keras finds a class by its registered name, so the class may move to another module.
        ignored = ("module",) if "class_name" in old else ()
        for name in (name for name in old if name in new and name not in ignored):
            yield from _changes(old[name], new[name], key if name == "config" else name, owner)
    elif isinstance(old, list) and isinstance(new, list) and _are_nests(old + new):
        if len(old) != len(new):
            yield f"{owner}{len(old)} {key or 'entries'} became {len(new)}"
            return
        for pair in zip(old, new, strict=True):
            yield from _changes(*pair, key, owner)
    elif old != new and repr(old) != repr(new):  # NaN is not equal to itself.
        setting = f"{key}=" if key else ""
        yield f"{owner}{setting}{_shown(old)} became {_shown(new)}"


def _are_nests(items: list[Any]) -> bool:
    return any(isinstance(item, dict | list) for item in items)


def _shown(value: Any) -> str:
    if isinstance(value, dict) and "class_name" in value:
        return str(value["class_name"])
    return repr(value) if isinstance(value, str) and len(value) < 80 else reprlib.repr(value)


def _hash_code(code: types.CodeType, docstring: str | None = None) -> str:
    return _digest(repr(_instructions(code, docstring)))


def _functions_of(value: Any) -> Iterator[types.FunctionType]:
    """An object's methods, or a function. Installed code is left out, since upgrades change it."""
    is_keras_object = hasattr(type(value), "get_config")
    classes = type(value).__mro__ if is_keras_object else ()
    methods = [v for cls in classes for k, v in vars(cls).items() if k not in _IGNORED_METHODS]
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


def _is_incidental(key: str) -> bool:
    is_named = key in (*_GENERATED, *_INITIALIZATION, *_SET_BY_CALLBACKS)
    return key != "class_name" and (is_named or key.endswith(_IGNORED_SUFFIXES))


def _is_of_a_library(config: dict[str, Any]) -> bool:
    return (config["module"] or "").partition(".")[0] in ("keras", "tfp_bdl", "builtins")


def _with_positions(config: dict[str, Any]) -> dict[str, Any]:
    """A model's config, whose wiring names each layer by its position."""
    layers = config["layers"]
    if not all(isinstance(layer, dict) and "class_name" in layer for layer in layers):
        return config
    if "input_layers" not in config:  # A Sequential, which has an input only once it is built.
        return config | {"layers": [each for each in layers if each["class_name"] != "InputLayer"]}
    positions = {layer["name"]: _position(layer, index) for index, layer in enumerate(layers)}

    def wired(value: Any) -> Any:
        if isinstance(value, list):
            is_reference = len(value) == 3 and isinstance(value[0], str) and value[0] in positions
            if is_reference:
                return f"{positions[value[0]]}, call {value[1]}, output {value[2]}"
            return list(map(wired, value))
        if not isinstance(value, dict):
            return value
        found = {key: wired(item) for key, item in value.items()}
        if isinstance(found.get("kwargs"), dict):  # Versions of Keras write different defaults.
            given = found["kwargs"].items()
            found["kwargs"] = [[k, v] for k, v in sorted(given) if v not in (None, False)]
        return found

    layers = [layer | {"inbound_nodes": wired(layer["inbound_nodes"])} for layer in layers]
    ends = {key: wired(config[key]) for key in ("input_layers", "output_layers")}
    return config | {"layers": layers} | {key: _unwrapped(value) for key, value in ends.items()}


def _position(layer: dict[str, Any], index: int) -> str:
    """A named input keeps its name, which decides the array that it takes from a dict."""
    is_named_input = layer["class_name"] == "InputLayer" and not re.fullmatch(
        r"(input_layer|keras_tensor)(_\d+)?", layer["name"]
    )
    return f"input {layer['name']!r}" if is_named_input else f"layer {index}"


def _unwrapped(ends: Any) -> Any:
    return ends[0] if isinstance(ends, list) and len(ends) == 1 else ends


def _lambda(code: str, defaults: Any, closure: Any) -> dict[str, Any]:
    digest = _hash_code(marshal.loads(base64.decodebytes(code.encode())))
    return {f"code in {_PYTHON}": digest, "defaults": defaults, "closure": closure}


def _state(entry: dict[str, Any]) -> dict[str, Any]:
    """Vocabularies and arrays can be long, so only their hashes are kept."""
    parts = {k: v for k, v in entry.items() if k not in ("layer", "class", "weights")}
    parts |= parts.pop("attributes", {})
    return {
        key: f"hash {_digest(json.dumps(value))}" if isinstance(value, dict | list) else value
        for key, value in parts.items()
        if not _is_incidental(key)
    }


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
