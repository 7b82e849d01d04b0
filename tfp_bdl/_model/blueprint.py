"""All that it takes to make a model again, but for its weights: its config and its other state.

Stores, pickles, served models and `copy_model` all rebuild a model with the functions here.
"""

import base64
import contextlib
import copy
import dataclasses
import functools
import json
import math
import tempfile
import types
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling, is_variable, ops, replicas
from tfp_bdl._base import configs, silenced
from tfp_bdl._keras import is_users_layer, keras_internals, refresh_normalization
from tfp_bdl._model import identity, preprocessing

_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model as it was at one moment.

    Attributes:
        variables: The `path`, `shape` and `dtype` of each of `model.weights`.
        config: Keras's, as JSON; None if there is none, and then `problem` says why.
        state: From `state_of`.
        custom_objects: The user's classes and functions that `config` may name.
        trainable: The flag of each weight. Keras's config has one only for each layer.
        execution: The model's `run_eagerly` and `jit_compile`.
        outline: From `identity.model_outline`, kept where `config` and `state` cannot give it.
    """

    variables: list[dict[str, Any]]
    config: Any = None
    state: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    problem: str | None = None
    custom_objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    trainable: tuple[bool, ...] = ()
    execution: dict[str, bool] = dataclasses.field(default_factory=dict)
    outline: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: keras.Layer) -> Self:
        variables = _describe_variables(model)
        try:
            config, state = model_config(model), state_of(model)
        except Exception as error:  # A model that is never saved need not have a working config.
            problem = f"Keras cannot serialise it: {shorten_keras_error(error)}"
            of_layers = identity.model_outline(None, [], _inner_configs(model), is_live=True)
            return cls(variables, problem=problem, outline=of_layers)
        trainable = tuple(bool(variable.trainable) for variable in model.weights)
        execution = {k: bool(getattr(model, k, False)) for k in ("run_eagerly", "jit_compile")}
        inner, custom = _inner_configs(model), custom_objects_of(model)
        outline = None
        if inner or holds_code(config):
            outline = identity.model_outline(config, state, inner, is_live=True)
        return cls(variables, config, state, None, custom, trainable, execution, outline)

    def identity(self) -> dict[str, Any]:
        """For `identity.change_between`."""
        shapes = [{"shape": variable["shape"]} for variable in self.variables]
        outline = self.outline or identity.model_outline(self.config, self.state)
        return outline | {"weights": shapes}

    @property
    def size(self) -> int:
        return sum(math.prod(variable["shape"]) for variable in self.variables)

    def build(self, *, safe_mode: bool) -> keras.Model:
        """A new model, with freshly initialised weights. `safe_mode` refuses code in the config."""
        with replicas.locally():
            model = model_from_config(self.config, self.custom_objects, safe_mode=safe_mode)
            with keras_internals.in_safe_mode(safe_mode):
                restore_state(model, self.state)
        if self.execution.get("jit_compile") is False:  # Left unset, it is True on a GPU.
            model.jit_compile = False
        if _layout(_describe_variables(model)) != _layout(self.variables):
            raise ValueError(
                f"Its {len(model.weights)} weights are not the original's {len(self.variables)}. "
                "That happens where a layer is shared with a nested model, or where a subclassed "
                "model cannot build itself."
            )
        return model

    def portable(self) -> Self:
        """The blueprint itself, checked for pickling."""
        if self.problem:
            raise TypeError(f"This model cannot be pickled. {self.problem}")
        return self

    def unpickle(self) -> keras.Model:
        model = self.build(safe_mode=False)  # A pickle can run code anyway.
        for variable, trainable in zip(model.weights, self.trainable, strict=True):
            variable.trainable = trainable
        for name, value in self.execution.items():
            if value:
                setattr(model, name, value)
        return model


def serialized(value: Any) -> Any:
    """Keras's config of a model, a likelihood or a prior, without what `compile` added."""
    with silenced(), keras_internals.sharing_objects():
        return _without_compilation(keras.saving.serialize_keras_object(value))


def model_config(value: Any) -> Any:
    """`serialized(value)`, as it is when read back from JSON."""
    return json.loads(json.dumps(serialized(value)))


def model_from_config(
    config: Any, custom_objects: dict[str, Any] | None, *, safe_mode: bool
) -> Any:
    """A model, a likelihood or a prior, from its config."""
    # An empty scope would hide the scope of a `load_model` which is running.
    scope = custom_objects and keras.saving.custom_object_scope(custom_objects)
    with keras_internals.sharing_objects(), scope or contextlib.nullcontext():
        # Keras writes into the config that it reads.
        return keras.saving.deserialize_keras_object(copy.deepcopy(config), safe_mode=safe_mode)


def custom_objects_of(model: keras.Layer) -> dict[str, Any]:
    """The user's classes and functions: layers, activations, initializers, priors and the like."""
    layers, found = keras_internals.all_layers(model), {}
    for value in (*layers, *(held for layer in layers for held in vars(layer).values())):
        is_function = isinstance(value, types.FunctionType)
        if not is_function and not hasattr(type(value), "get_config"):
            continue
        named = value if is_function else type(value)
        is_library = (named.__module__ or "").partition(".")[0] in ("keras", "tfp_bdl")
        # A pickle cannot name what is local, but Keras finds it if it is registered.
        is_local = "<" in named.__qualname__
        is_registered = keras.saving.get_registered_name(named) != named.__name__
        is_named = named.__name__ not in ("<lambda>", "build")  # Keras wraps each layer's `build`.
        if is_named and not is_library and not (is_local and is_registered):
            found[keras.saving.get_registered_name(named)] = named
    return found


def outline_of(value: Any) -> Any:
    """The clean config of a loss, a likelihood, a prior or a nest of them, for comparing runs."""
    if keras.tree.is_nested(value):
        pairs = keras.tree.flatten_with_path(value)
        return [[list(path), outline_of(each)] for path, each in pairs]
    return identity.clean_config(_config_or_class(value), is_live=True)


def holds_code(config: Any) -> bool:
    return '"__lambda__"' in json.dumps(config)


def shorten_keras_error(error: Exception) -> str:
    """Keras's errors go on to print the whole config."""
    text = str(error).split("Full object config")[0].split("\n\nconfig=")[0]
    return " ".join(text.split())[:300]


def state_of(model: keras.Layer) -> list[dict[str, Any]]:
    """What a model holds in neither its config nor its weights, such as vocabularies and LoRA.

    The result is JSON, with an entry for each layer that has such state.
    """
    entries, stored = [], set(map(id, model.weights))

    def values(layer: keras.Layer) -> dict[str, Any]:
        own = [v for v in keras_internals.own_weights(layer) if id(v) not in stored]
        return {"values": [_encoded(v.numpy()) for v in own]} if own else {}

    preprocessing.build_preprocessor(model)
    for position, layer in enumerate(_layers_in(model)):
        parts = _lora, _vocabulary, _attributes, _own_store, _assets, values
        if state := {key: value for part in parts for key, value in part(layer).items()}:
            entries.append({"layer": position, "class": type(layer).__name__, **state})
    return entries


def restore_state(model: keras.Layer, entries: list[dict[str, Any]]) -> None:
    """Gives a model that was rebuilt from its config the `state_of` the original."""
    layers = dict(enumerate(_layers_in(model)))
    for entry in entries:
        if type(layers.get(entry["layer"])).__name__ != entry["class"]:
            # A preprocessor makes some layers as it is built, which needs its vocabulary first.
            preprocessing.build_without_shapes(list(layers.values()))
            layers = dict(enumerate(_layers_in(model)))
        layer = layers.get(entry["layer"])
        if layer is None or type(layer).__name__ != entry["class"]:
            raise ValueError(f"The rebuilt model has no {entry['class']} where the original had.")
        if "lora" in entry and not layer.lora_enabled:
            layer.enable_lora(*entry["lora"])
        if "vocabulary" in entry:
            _set_vocabulary(layer, entry["vocabulary"], entry.get("idf_weights"))
        for name, value in entry.get("attributes", {}).items():
            if is_users_layer(layer) and name not in _attributes_of_keras():
                vars(layer)[name] = _decoded(value)  # A property's setter might open it as a path.
        if "store" in entry:
            _load_own_store(layer, entry["store"], entry["weights"])
        if "assets" in entry:
            _load_assets(layer, entry["assets"])
        if "values" in entry:
            weights = keras_internals.own_weights(layer)
            for variable, value in zip(weights, entry["values"], strict=True):
                variable.assign(_decoded(value))
            refresh_normalization(layer)


def _describe_variables(model: keras.Layer) -> list[dict[str, Any]]:
    """It is the same on both backends, though JAX holds a layer's noise state in 32 bits."""
    return [
        {
            "path": v.path,
            "shape": list(v.shape),
            "dtype": "int64"
            if v.name == "noise_state" and v.dtype == compiling.KEY_DTYPE
            else v.dtype,
        }
        for v in model.weights
    ]


def _inner_configs(model: keras.Layer) -> list[Any]:
    """The configs of the layers that a user's own layers and models make for themselves."""
    found = []
    for owner in filter(is_users_layer, keras_internals.all_layers(model)):
        inside = keras_internals.all_layers(owner)[1:]
        deeper = {id(each) for layer in inside for each in keras_internals.all_layers(layer)[1:]}
        found += [_config_or_class(layer) for layer in inside if id(layer) not in deeper]
    return found


def _config_or_class(value: Any) -> Any:
    try:
        return model_config(value)
    except Exception:  # A user's `get_config` may raise anything.
        return {"class_name": type(value).__name__}


def _layout(variables: list[dict[str, Any]]) -> list[Any]:
    return [(variable["shape"], variable["dtype"]) for variable in variables]


def _without_compilation(config: Any) -> Any:
    """Predicting needs no optimizer, and rebuilding one would allocate its slots."""
    if isinstance(config, dict):
        return {k: _without_compilation(v) for k, v in config.items() if k != "compile_config"}
    if isinstance(config, list | tuple):
        return [_without_compilation(item) for item in config]
    return config


def _layers_in(model: keras.Layer) -> list[keras.Layer]:
    """Keras counts a keras-hub task's preprocessor among neither its layers nor its weights."""
    layers = [*keras_internals.all_layers(model), *preprocessing.preprocessor_layers(model)]
    return list(dict.fromkeys(layers))


def _lora(layer: keras.Layer) -> dict[str, Any]:
    """LoRA is in a layer's config, but a layer inside another is rebuilt without its config."""
    if not (getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_rank")):
        return {}
    return {"lora": [layer.lora_rank, layer.lora_alpha]}


def _vocabulary(layer: keras.Layer) -> dict[str, Any]:
    # Keras's own asset has one token on each line, so a token with a line break would corrupt it.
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
    if not is_users_layer(layer):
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
    """What a user's `save_own_variables` saves beside the weights, and the weights' keys."""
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
