"""A model's configuration in a form that is the same in every start of one script.

Keras makes up names and seeds, and puts a lambda's file and line among its bytes. An outline has
none of these. It has each layer's settings, how the layers are wired, and their vocabularies.
"""

import base64
import hashlib
import json
import marshal
import re
from collections.abc import Sequence
from typing import Any

from tfp_bdl._model import bytecode

_MADE_UP = ("name", "module", "registered_name", "shared_object_id", "seed", "compile_config")
# They say how the weights were first made, or on what shapes, and not what is computed.
_OF_THE_START = ("initializer", "initial_scale", "build_config", "build_input_shape", "batch_shape")
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_OF_LOOKUPS = ("vocabulary", "vocabulary_size", "idf_weights")
_SET_BY_CALLBACKS = ("kl_weight",)
_SUFFIXES = ("_name", "_seed", "_initializer")
_OF_ANY_LAYERS_TRAINING = ("dtype", "trainable", "regularizer", "constraint")
_OF_TRAINING = ("stddev", "momentum", "estimator", "kl_estimator", "gradient", "prior", "num_data")
_OF_DROPOUT = ("rate", "dropout", "recurrent_dropout")


def of(
    config: Any, state: list[dict[str, Any]], inner: Sequence[Any] = (), *, is_live: bool = False
) -> dict[str, Any]:
    """From a `Blueprint`'s parts. `inner` has the configs of layers that `config` does not show."""
    found: dict[str, Any] = {"state": {}}
    for entry in state:
        found["state"].setdefault(entry["class"], []).append(_state(entry))
    parts = {"config": config, "inner": inner}
    return found | {key: cleaned(part, is_live=is_live) for key, part in parts.items() if part}


def cleaned(config: Any, *, is_live: bool = False) -> Any:
    """Any Keras config, as JSON, without what differs between two starts of a script.

    A lambda's code is unpacked only if the config `is_live`: made just now, and not read from disk.
    """
    if isinstance(config, list | tuple):
        return [cleaned(item, is_live=is_live) for item in config]
    if not isinstance(config, dict):
        return config
    kind, settings = config.get("class_name"), config.get("config", {})
    if kind == "__lambda__":
        parts = settings.get("value") or settings.values()  # A `Lambda` layer names them.
        return {"class_name": "lambda"} | (_lambda(*parts) if is_live else {})
    if kind == "__keras_tensor__":
        return settings["keras_history"]
    if kind == "__tuple__":
        return cleaned(settings, is_live=is_live)
    if isinstance(kind, str) and kind.endswith("DTypePolicy"):
        return settings.get("name", kind)
    if kind in _LOOKUPS:  # Whether it was given or adapted, the vocabulary is in the state.
        config = config | {"config": {k: v for k, v in settings.items() if k not in _OF_LOOKUPS}}
    if isinstance(config.get("layers"), list):
        config = _with_positions(config)
    found = {k: cleaned(v, is_live=is_live) for k, v in config.items() if not _is_incidental(k)}
    return found | ({"own": True} if "module" in config and not _is_of_a_library(config) else {})


def in_inference(outline: Any, *, has_dropout: bool, is_own: bool = False) -> Any:
    """Without the settings that act only in training. Those of a user's layer might act always."""
    if isinstance(outline, list):
        return [in_inference(each, has_dropout=has_dropout, is_own=is_own) for each in outline]
    if not isinstance(outline, dict):
        return outline
    is_own = outline.get("own", False) if "class_name" in outline else is_own
    skipped = () if is_own else (*_OF_TRAINING, *(() if has_dropout else _OF_DROPOUT))
    return {
        key: in_inference(value, has_dropout=has_dropout, is_own=is_own or key == "state")
        for key, value in outline.items()
        if key not in skipped and not key.endswith(_OF_ANY_LAYERS_TRAINING)
    }


def _is_incidental(key: str) -> bool:
    is_named = key in (*_MADE_UP, *_OF_THE_START, *_SET_BY_CALLBACKS)
    return key != "class_name" and (is_named or key.endswith(_SUFFIXES))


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
    """The name that a user gives an input decides which of a dict's arrays it takes."""
    is_named_input = layer["class_name"] == "InputLayer" and not re.fullmatch(
        r"(input_layer|keras_tensor)(_\d+)?", layer["name"]
    )
    return f"input {layer['name']!r}" if is_named_input else f"layer {index}"


def _unwrapped(ends: Any) -> Any:
    return ends[0] if isinstance(ends, list) and len(ends) == 1 else ends


def _lambda(code: str, defaults: Any, closure: Any) -> dict[str, Any]:
    digest = bytecode.digest(marshal.loads(base64.decodebytes(code.encode())))
    return {f"code in {bytecode.PYTHON}": digest, "defaults": defaults, "closure": closure}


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
