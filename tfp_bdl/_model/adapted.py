"""What a model holds in neither its config nor its weights: vocabularies, LoRA and assets."""

import base64
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import keras_internals

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


def state_of(model: keras.Layer) -> list[dict[str, Any]]:
    """JSON, with an entry for each layer that has such state."""
    entries = []
    for position, layer in enumerate(keras_internals.all_layers(model)):
        if state := _lora(layer) | _vocabulary(layer) | _own_store(layer) | _assets(layer):
            entries.append({"layer": position, "class": type(layer).__name__, **state})
    return entries


def restore(model: keras.Layer, entries: list[dict[str, Any]]) -> None:
    """Gives a model that was rebuilt from its config the `state_of` the original."""
    layers = dict(enumerate(keras_internals.all_layers(model)))
    for entry in entries:
        layer = layers.get(entry["layer"])
        if layer is None or type(layer).__name__ != entry["class"]:
            raise ValueError(f"The rebuilt model has no {entry['class']} where the original had.")
        if "lora" in entry and not layer.lora_enabled:
            layer.enable_lora(*entry["lora"])
        if "vocabulary" in entry:
            layer.set_vocabulary(entry["vocabulary"], idf_weights=entry.get("idf_weights"))
        if "store" in entry:
            _load_own_store(layer, entry["store"])
        if "assets" in entry:
            _load_assets(layer, entry["assets"])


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


def _own_store(layer: keras.Layer) -> dict[str, Any]:
    """What a layer of the user's saves beside its weights, which Keras keeps under numbers."""
    store: dict[str, Any] = {}
    if _is_overridden(layer, "save_own_variables"):
        layer.save_own_variables(store)
    others = {name: np.asarray(value) for name, value in store.items() if not name.isdigit()}
    return {"store": keras.saving.serialize_keras_object(others)} if others else {}


def _load_own_store(layer: keras.Layer, others: dict[str, Any]) -> None:
    weights = {str(i): v.numpy() for i, v in enumerate(keras_internals.own_weights(layer))}
    arrays = {k: np.asarray(v) for k, v in keras.saving.deserialize_keras_object(others).items()}
    layer.load_own_variables(weights | arrays)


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
        layer.load_assets(folder)


def _is_overridden(layer: keras.Layer, method: str) -> bool:
    return not getattr(getattr(layer, method, None), "__module__", "keras.").startswith("keras.")
