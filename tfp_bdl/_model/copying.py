"""The one copier of models. A copy computes what its model does, and shares nothing with it."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from tfp_bdl._backend import keras_internals
from tfp_bdl._model import adapted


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
    parts = leaves(model) if is_taken_apart else [model]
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


def set_weights(model: keras.Layer, weights: Sequence[Any]) -> None:
    model.set_weights(weights)
    adapted.refresh_normalization(model)


def is_graph(layer: Any) -> bool:
    """Whether it is a Sequential or functional model."""
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Sequential | keras.Function)


def leaves(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that can be replaced, each once."""
    if not is_graph(layer):
        return [] if isinstance(layer, keras.layers.InputLayer) else [layer]
    return list(dict.fromkeys(leaf for inner in layer.layers for leaf in leaves(inner)))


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
    set_weights(copy, layer.get_weights())
    for source, target in zip(*map(keras_internals.all_layers, (layer, copy)), strict=False):
        if type(source) is type(target) and target.supports_masking != source.supports_masking:
            target.supports_masking = source.supports_masking
    for source, target in zip(layer.weights, copy.weights, strict=True):
        target.trainable = source.trainable
