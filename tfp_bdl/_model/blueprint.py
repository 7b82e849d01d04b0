"""All that it takes to make a model again, but for its weights."""

import collections
import contextlib
import dataclasses
import json
import math
import random
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling
from tfp_bdl._base import silenced
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import adapted, identity

# MERGED blueprint


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model as it was at one moment.

    Attributes:
        variables: The `path`, `shape` and `dtype` of each of `model.weights`.
        config: Keras's, as JSON; None if there is none, and then `problem` says why.
        state: From `adapted.state_of`.
        custom_objects: The user's classes and functions that `config` may name.
        trainable: For each weight; Keras's config has it only for each layer.
        execution: The model's `run_eagerly` and `jit_compile`.
        outline: What tells it from other models, where `config` and `state` do not say it all.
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
        variables = describe_variables(model)
        try:
            config, state = model_config(model), adapted.state_of(model)
        except Exception as error:  # A model that is never saved need not have a working config.
            problem = f"Keras cannot serialise it: {shorten_keras_error(error)}"
            of_layers = identity.of(None, [], _inner(model), is_live=True)
            return cls(variables, problem=problem, outline=of_layers)
        trainable = tuple(bool(variable.trainable) for variable in model.weights)
        execution = {k: bool(getattr(model, k, False)) for k in ("run_eagerly", "jit_compile")}
        inner, custom = _inner(model), _custom_objects(model)
        says_more = inner or holds_code(config)
        fuller = identity.of(config, state, inner, is_live=True) if says_more else None
        return cls(variables, config, state, None, custom, trainable, execution, fuller)

    def identity(self) -> dict[str, Any]:
        """For `identity.change_between`."""
        shapes = [{"shape": variable["shape"]} for variable in self.variables]
        return (self.outline or identity.of(self.config, self.state)) | {"weights": shapes}

    @property
    def size(self) -> int:
        return sum(math.prod(variable["shape"]) for variable in self.variables)

    def build(self, *, safe_mode: bool) -> keras.Model:
        """A new model, with weights as initialised. `safe_mode` refuses code in the config."""
        model = model_from_config(self.config, self.custom_objects, safe_mode=safe_mode)
        with keras_internals.in_safe_mode(safe_mode):
            adapted.restore(model, self.state)
        if self.execution.get("jit_compile") is False:  # Left unset, it is True on a GPU.
            model.jit_compile = False
        if _layout(describe_variables(model)) != _layout(self.variables):
            raise ValueError(
                f"Its {len(model.weights)} weights are not the original's {len(self.variables)}. "
                "That happens where a layer is shared with a nested model, or where a subclassed "
                "model cannot build itself."
            )
        return model

    def portable(self) -> Self:
        """Itself, to be pickled."""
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


def describe_variables(model: keras.Layer) -> list[dict[str, Any]]:
    """The same on both backends, though JAX holds a layer's noise state in 32 bits."""
    return [
        {
            "path": v.path,
            "shape": list(v.shape),
            "dtype": "int64" if v.name == "noise_state" and v.dtype == compiling.WORDS else v.dtype,
        }
        for v in model.weights
    ]


def model_config(value: Any) -> Any:
    """That of a model, a likelihood or a prior, as JSON."""
    with silenced(), keras_internals.sharing_objects():
        config = keras.saving.serialize_keras_object(value)
    return json.loads(json.dumps(_without_compilation(config)))


def outline_of(value: Any) -> Any:
    """That of a loss, a likelihood or a prior, or of a nest of them, for comparing runs."""
    if keras.tree.is_nested(value):
        pairs = keras.tree.flatten_with_path(value)
        return [[list(path), outline_of(each)] for path, each in pairs]
    return identity.clean_config(_config_or_class(value), is_live=True)


def holds_code(config: Any) -> bool:
    return '"__lambda__"' in json.dumps(config)


def model_from_config(
    config: Any, custom_objects: dict[str, Any] | None, *, safe_mode: bool
) -> Any:
    # An empty scope would hide that of a `load_model` which is running.
    scope = custom_objects and keras.saving.custom_object_scope(custom_objects)
    with keras_internals.sharing_objects(), scope or contextlib.nullcontext():
        # Keras writes into the config that it reads.
        return keras.saving.deserialize_keras_object(
            json.loads(json.dumps(config)), safe_mode=safe_mode
        )


def shorten_keras_error(error: Exception) -> str:
    """Keras's errors go on to print the whole config."""
    text = str(error).split("Full object config")[0].split("\n\nconfig=")[0]
    return " ".join(text.split())[:300]


def _inner(model: keras.Layer) -> list[Any]:
    """The configs of the layers that a user's own layers and models make for themselves."""
    found = []
    for owner in filter(adapted.is_the_users, keras_internals.all_layers(model)):
        inside = keras_internals.all_layers(owner)[1:]
        deeper = {id(each) for layer in inside for each in keras_internals.all_layers(layer)[1:]}
        found += [_config_or_class(layer) for layer in inside if id(layer) not in deeper]
    return found


def _config_or_class(value: Any) -> Any:
    try:
        return model_config(value)
    except Exception:  # It is the user's code.
        return {"class_name": type(value).__name__}


def _layout(variables: list[dict[str, Any]]) -> list[Any]:
    return [(variable["shape"], variable["dtype"]) for variable in variables]


def _custom_objects(model: keras.Layer) -> dict[str, Any]:
    """The layers' classes, and what they hold: activations, initializers, priors and the like."""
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


def _without_compilation(config: Any) -> Any:
    """Predicting needs no optimizer, and rebuilding one would allocate its slots."""
    if isinstance(config, dict):
        return {k: _without_compilation(v) for k, v in config.items() if k != "compile_config"}
    if isinstance(config, list | tuple):
        return [_without_compilation(item) for item in config]
    return config


# MERGED copying:
# The one copier of models. A copy computes what its model does, and shares nothing with it.


def copy_model(
    model: keras.Layer,
    replacements: Mapping[keras.Layer, keras.Layer] | None = None,
    wrappers: Mapping[keras.Layer, Callable[[keras.Layer], keras.Layer]] | None = None,
) -> keras.Layer:
    """An uncompiled copy of a built model, with its weights, adapted state and frozen parts.

    A shared layer stays shared, also between nested models, which `keras.models.clone_model` would
    untie. Where a layer's config makes that impossible, and the layer trains, it is refused.

    Args:
        model: Any layer that Keras can rebuild from its config.
        replacements: For some of `leaves(model)`, the unbuilt layer to put in its place. Their
            weights are the caller's to set.
        wrappers: For others of them, what makes a layer to put around the finished copy.
    """
    is_taken_apart = bool(replacements or wrappers)
    parts = leaf_layers(model) if is_taken_apart else [model]
    originals = [layer for layer in parts if layer not in (replacements or ())]
    classes = {type(layer).__name__: type(layer) for layer in keras_internals.all_layers(model)}
    custom = {name: c for name, c in classes.items() if not c.__module__.startswith("keras.")}
    with keras.saving.custom_object_scope(custom):
        # Linking a graph anew gives a plain `keras.Model`, without the methods of a subclass. So
        # a model is taken apart only if a layer is to be replaced.
        rebuilt = _rebuild_leaves(originals) if is_taken_apart else [_rebuild_whole(model)]
    copies = {**dict(zip(originals, rebuilt, strict=True)), **(replacements or {})}
    for layer in originals:
        if copies[layer].trainable != layer.trainable:  # A user's config may not have it.
            copies[layer].trainable = layer.trainable
    copy = _linked_as(model, copies)
    _require_same_sharing(originals, rebuilt)
    for layer in originals:
        _copy_state(layer, copies[layer])
    if wrappers:
        _require_own_weights(model, [copies[layer] for layer in wrappers])
        copy = _linked_as(
            model, copies | {old: wrap(copies[old]) for old, wrap in wrappers.items()}
        )
    return copy


def copy_weights(model: keras.Layer, weights: Sequence[Any]) -> None:
    model.set_weights(weights)
    adapted.refresh_normalization(model)


def is_graph(layer: Any) -> bool:
    """Whether it is a Sequential or functional model."""
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Sequential | keras.Function)


def leaf_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that can be replaced, each once."""
    if not is_graph(layer):
        return [] if isinstance(layer, keras.layers.InputLayer) else [layer]
    return list(dict.fromkeys(leaf for inner in layer.layers for leaf in leaf_layers(inner)))


def _rebuild_whole(model: keras.Layer) -> keras.Layer:
    with keras_internals.sharing_objects():
        config = keras.saving.serialize_keras_object(model)
    config.pop("compile_config", None)
    with keras_internals.sharing_objects():
        # Safe mode guards against code in files; this config never left the process.
        return keras.saving.deserialize_keras_object(config, safe_mode=False)


def _rebuild_leaves(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """The configs are not serialised, which would turn an array or a function into a dict."""
    with keras_internals.sharing_objects():
        configs = [layer.get_config() for layer in layers]
    with keras_internals.sharing_objects():
        return [
            keras.layers.Lambda.from_config(config, safe_mode=False)  # It holds bytecode.
            if isinstance(layer, keras.layers.Lambda)
            else type(layer).from_config(config)
            for layer, config in zip(layers, configs, strict=True)
        ]


def _require_same_sharing(layers: Sequence[keras.Layer], copies: Sequence[keras.Layer]) -> None:
    copies_of = collections.defaultdict(set)
    for pair in zip(layers, copies, strict=True):
        for source, target in zip(*map(keras_internals.all_layers, pair), strict=False):
            if source.trainable_weights:
                copies_of[source].add(target)
    if untied := [layer.name for layer, found in copies_of.items() if len(found) > 1]:
        raise ValueError(
            f"The layers {untied} are shared in the model, but in a copy each use would train "
            "alone. Put all their uses inside one layer, or freeze them."
        )
    if reused := [layer.name for layer, found in copies_of.items() if layer in found]:
        raise ValueError(
            f"A copy would use the model's own layers {reused}, so training it would change the "
            "model. The `get_config` of the layer that holds them must serialise them."
        )


def _require_own_weights(model: keras.Layer, copies: Sequence[keras.Layer]) -> None:
    """A wrapper changes the variables that it is given, even frozen ones."""
    originals = set(map(id, model.weights))
    if names := [each.name for each in copies if not originals.isdisjoint(map(id, each.weights))]:
        raise ValueError(
            f"The copies of {names} use the model's own layers, so converting them would change "
            "the model. Their `get_config` must serialise the layers that they hold."
        )


def _linked_as(model: keras.Layer, copies: dict[Any, Any]) -> keras.Layer:
    """Freezing the copy of a model freezes all that is in it, so what was not is unfrozen again."""
    layers = [each for copy in copies.values() for each in keras_internals.all_layers(copy)]
    states = [(layer, layer.trainable) for layer in layers]
    flags = [(v, v.trainable) for copy in copies.values() for v in copy.weights]
    copy = _link(model, dict(copies))
    for layer, trainable in states:
        if layer.trainable != trainable:
            layer.trainable = trainable
    for variable, trainable in flags:
        variable.trainable = trainable
    return copy


def _link(operation: Any, copies: dict[Any, Any]) -> Any:
    """The copy of an operation. That of a graph is made here, from the copies of its layers."""
    if not isinstance(operation, keras.Layer):
        return type(operation).from_config(operation.get_config())
    if operation not in copies:
        if is_graph(operation):
            copies[operation] = _link_graph(operation, copies)
        else:  # An input.
            copies[operation] = type(operation).from_config(operation.get_config())
    return copies[operation]


def _link_graph(model: keras.Model, copies: dict[Any, Any]) -> keras.Model:
    def like(tensor: keras.KerasTensor) -> keras.KerasTensor:
        return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)

    if isinstance(model, keras.Sequential):
        inputs = [like(tensor) for tensor in getattr(model, "inputs", [])]
        layers = [_link(layer, copies) for layer in model.layers]
        return keras.Sequential([*inputs, *layers], trainable=model.trainable, name=model.name)
    inputs = keras.tree.map_structure(like, model.input)
    outputs = keras_internals.run_graph(model, inputs, lambda operation: _link(operation, copies))
    copy = keras.Model(inputs, outputs, name=model.name)
    if not model.trainable:
        copy.trainable = False
    return copy


def _copy_state(layer: keras.Layer, copy: keras.Layer) -> None:
    adapted.restore(copy, adapted.state_of(layer))
    copy_weights(copy, layer.get_weights())
    for source, target in zip(*map(keras_internals.all_layers, (layer, copy)), strict=False):
        if type(source) is type(target) and target.supports_masking != source.supports_masking:
            target.supports_masking = source.supports_masking
    for source, target in zip(layer.weights, copy.weights, strict=True):
        target.trainable = source.trainable


# MERGED seeding:
# Seeding the construction of a model, and leaving the user's own generators as they were.

# ruff: noqa: NPY002


def derive_seed(seed: int, index: int) -> int:
    """A seed that is independent of those from other seeds and other indices."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


@contextlib.contextmanager
def global_seeds(seed: int) -> Iterator[None]:
    """Keras's initializers take their default seeds from `random`. A user's code may use NumPy."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
