"""What a model holds in neither its config nor its weights: vocabularies, LoRA and the like."""

import base64
import functools
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import is_variable, ops
from tfp_bdl._base import configs
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import preprocessing

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def state_of(model: keras.Layer) -> list[dict[str, Any]]:
    """JSON, with an entry for each layer that has such state."""
    entries, stored = [], set(map(id, model.weights))

    def values(layer: keras.Layer) -> dict[str, Any]:
        own = [v for v in keras_internals.own_weights(layer) if id(v) not in stored]
        return {"values": [_encoded(v.numpy()) for v in own]} if own else {}

    preprocessing.build(preprocessing.preprocessor_layers(model))
    for position, layer in enumerate(_layers_in(model)):
        parts = _lora, _vocabulary, _attributes, _own_store, _assets, values
        if state := {key: value for part in parts for key, value in part(layer).items()}:
            entries.append({"layer": position, "class": type(layer).__name__, **state})
    return entries


def restore(model: keras.Layer, entries: list[dict[str, Any]]) -> None:
    """Gives a model that was rebuilt from its config the `state_of` the original."""
    layers = dict(enumerate(_layers_in(model)))
    for entry in entries:
        if type(layers.get(entry["layer"])).__name__ != entry["class"]:
            # A preprocessor makes some layers as it is built, which needs its vocabulary first.
            preprocessing.build(list(layers.values()))
            layers = dict(enumerate(_layers_in(model)))
        layer = layers.get(entry["layer"])
        if layer is None or type(layer).__name__ != entry["class"]:
            raise ValueError(f"The rebuilt model has no {entry['class']} where the original had.")
        if "lora" in entry and not layer.lora_enabled:
            layer.enable_lora(*entry["lora"])
        if "vocabulary" in entry:
            _set_vocabulary(layer, entry["vocabulary"], entry.get("idf_weights"))
        for name, value in entry.get("attributes", {}).items():
            if is_the_users(layer) and name not in _attributes_of_keras():
                vars(layer)[name] = _decoded(value)  # A property's setter might open it as a path.
        if "store" in entry:
            _load_own_store(layer, entry["store"], entry["weights"])
        if "assets" in entry:
            _load_assets(layer, entry["assets"])
        if "values" in entry:
            for variable, value in zip(
                keras_internals.own_weights(layer), entry["values"], strict=True
            ):
                variable.assign(_decoded(value))
            refresh_normalization(layer)


def refresh_normalization(model: keras.Layer) -> None:
    """`Normalization` computes with cached copies of its weights, which must follow new values."""
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def _layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Keras counts a keras-hub task's preprocessor among neither its layers nor its weights."""
    return list(
        dict.fromkeys(
            [*keras_internals.all_layers(model), *preprocessing.preprocessor_layers(model)]
        )
    )


def _lora(layer: keras.Layer) -> dict[str, Any]:
    """It is in the layer's config, but a layer inside another is rebuilt without that."""
    if not (getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_rank")):
        return {}
    return {"lora": [layer.lora_rank, layer.lora_alpha]}


def _vocabulary(layer: keras.Layer) -> dict[str, Any]:
    # Keras's own asset is a token a line, which a token with a line break would shift.
    if not isinstance(layer, _LOOKUPS) or not layer.lookup_table.size():
        return {}
    tokens = [t.item() if isinstance(t, np.generic) else t for t in layer.get_vocabulary()]
    if layer.output_mode != "tf_idf":
        return {"vocabulary": tokens}
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return {"vocabulary": tokens, "idf_weights": store["idf_weights"][: len(tokens)].tolist()}


def _set_vocabulary(layer: keras.Layer, tokens: list[Any], weights: list[float] | None) -> None:
    if not isinstance(tokens, list):  # Keras would open a string as a path.
        raise ValueError(f"A vocabulary must be a list of tokens. Received: {tokens!r}")
    if getattr(layer, "encoding", "utf-8") != "utf-8":  # Keras would encode strings as UTF-8.
        own = [i for i, t in enumerate(tokens) if t not in (layer.mask_token, layer.oov_token)]
        tokens = [tokens[i].encode(layer.encoding) for i in own]
        weights = weights and [weights[i] for i in own]
    layer.set_vocabulary(tokens, idf_weights=weights)


def _attributes(layer: keras.Layer) -> dict[str, Any]:
    """The numbers and arrays of a user's layer, which its config may not bring back."""
    if not is_the_users(layer):
        return {}
    found = {}
    for name in sorted(vars(layer).keys() - _attributes_of_keras()):
        value = vars(layer)[name]
        is_tensor = _is_constant(value)
        is_array = is_tensor or isinstance(value, np.ndarray | np.generic)
        if type(value) in (bool, int, float, str) and not name.startswith("_"):
            found[name] = value
        elif is_array and np.asarray(value).dtype.kind in "biufc":
            found[name] = _encoded(value) | {"is_tensor": is_tensor}
    return {"attributes": found} if found else {}


def is_the_users(layer: keras.Layer) -> bool:
    return type(layer).__module__.partition(".")[0] not in ("keras", "tfp_bdl")


def _is_constant(value: Any) -> bool:
    is_tensor = ops.namespace().is_tensor(value) and not is_variable(value)
    return is_tensor and ops.is_dense(value) and ops.has_value(value)


@functools.cache
def _attributes_of_keras() -> set[str]:
    return {*vars(keras.Model(name="blank")), "stop_training", "stop_evaluating", "stop_predicting"}


def _encoded(array: Any) -> dict[str, Any]:
    return configs.packed(np.asarray(array))


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    array = configs.unpacked(value)
    return ops.on_device(array) if value.get("is_tensor") else array


def _own_store(layer: keras.Layer) -> dict[str, Any]:
    """What a layer of the user's saves beside its weights, and the keys that those have."""
    if not _is_overridden(layer, "save_own_variables"):
        return {}
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    own, keys = keras_internals.own_weights(layer), {}
    for position, weight in enumerate(own):
        unclaimed = (k for k in store if k not in keys and np.array_equal(store[k], weight.numpy()))
        if key := str(position) if str(position) in store else next(unclaimed, None):
            keys[key] = position
    others = {key: _encoded(value) for key, value in store.items() if key not in keys}
    return {"store": others, "weights": keys} if others else {}


def _load_own_store(layer: keras.Layer, others: dict[str, Any], keys: dict[str, int]) -> None:
    own = keras_internals.own_weights(layer)
    weights = {key: own[position].numpy() for key, position in keys.items()}
    layer.load_own_variables(weights | {key: _decoded(value) for key, value in others.items()})


def _assets(layer: keras.Layer) -> dict[str, Any]:
    if not _is_overridden(layer, "save_assets"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        files = {
            path.relative_to(folder).as_posix(): base64.b64encode(path.read_bytes()).decode()
            for path in sorted(Path(folder).rglob("*"))
            if path.is_file()
        }
    return {"assets": files} if files else {}


def _load_assets(layer: keras.Layer, files: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            path = Path(folder, name).resolve()
            if not path.is_relative_to(Path(folder).resolve()):
                raise ValueError(f"The asset {name!r} would lie outside its folder.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(content))
        # As in Keras's own loading: in safe mode a tokenizer would not open its file here.
        with keras_internals.in_safe_mode(None):
            layer.load_assets(folder)


def _is_overridden(layer: keras.Layer, method: str) -> bool:
    return not getattr(getattr(layer, method, None), "__module__", "keras.").startswith("keras.")
