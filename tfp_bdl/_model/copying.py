"""Copies of a model that compute what it does and share nothing, perhaps with layers replaced."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from tfp_bdl._keras import keras_internals, refresh_normalization
from tfp_bdl._model import blueprint, preprocessing


def copy_model(
    model: keras.Layer,
    replacements: Mapping[keras.Layer, keras.Layer] | None = None,
    wrappers: Mapping[keras.Layer, Callable[[keras.Layer], keras.Layer]] | None = None,
) -> keras.Layer:
    """An uncompiled copy of a built model, with its weights, adapted state and frozen parts.

    A shared layer stays shared, also between nested models, which `keras.models.clone_model` would
    untie. A trainable layer whose sharing the configs cannot express is refused.

    Args:
        model: Any layer that Keras can rebuild from its config.
        replacements: For some of `leaf_layers(model)`, the unbuilt layer to put in its place. Their
            weights are the caller's to set.
        wrappers: For other leaves, a function that wraps the finished copy in a new layer.
    """
    is_taken_apart = bool(replacements or wrappers)
    parts = leaf_layers(model) if is_taken_apart else [model]
    originals = [layer for layer in parts if layer not in (replacements or ())]
    custom = blueprint.custom_objects_of(model)
    # Linking a graph anew gives a plain `keras.Model`, without the methods of a subclass. So a
    # model is taken apart only if a layer is to be replaced.
    if is_taken_apart:
        rebuilt = _rebuild_leaves(originals, custom)
    else:  # Safe mode guards against code in files, and this config never leaves the process.
        config = blueprint.serialized(model)
        rebuilt = [blueprint.model_from_config(config, custom, safe_mode=False)]
    copies = {**dict(zip(originals, rebuilt, strict=True)), **(replacements or {})}
    for layer in originals:
        if copies[layer].trainable != layer.trainable:  # A user's config may not have it.
            copies[layer].trainable = layer.trainable
    copy = _assembled(model, copies)
    _require_same_sharing(originals, rebuilt)
    for layer in originals:
        _copy_state(layer, copies[layer])
    if wrappers:
        _require_own_weights(model, [copies[layer] for layer in wrappers])
        wrapped = {layer: wrap(copies[layer]) for layer, wrap in wrappers.items()}
        copy = _assembled(model, copies | wrapped)
    return copy


def prepend_preprocessor(task: keras.Model, network: keras.Model) -> keras.Model:
    """Puts a copy of the task's preprocessor, if any, before `network`, a copy of its graph."""
    if not preprocessing.has_preprocessor(task):
        return network
    inputs = preprocessing.inputs_of_layer(task, network.input)
    layer = preprocessing.Preprocessing.before(network, copy_model(task.preprocessor))
    outputs = network(keras.tree.pack_sequence_as(network.input, layer(inputs)))
    return keras.Model(inputs, outputs, name=f"preprocessed_{network.name}")


def copy_weights(model: keras.Layer, weights: Sequence[Any]) -> None:
    model.set_weights(weights)
    refresh_normalization(model)


def is_graph(layer: Any) -> bool:
    """Whether it is a Sequential or functional model."""
    return isinstance(layer, keras.Model) and isinstance(layer, keras.Sequential | keras.Function)


def leaf_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that can be replaced, each once."""
    if not is_graph(layer):
        return [] if isinstance(layer, keras.layers.InputLayer) else [layer]
    return list(dict.fromkeys(leaf for inner in layer.layers for leaf in leaf_layers(inner)))


def _rebuild_leaves(layers: Sequence[keras.Layer], custom: dict[str, Any]) -> list[keras.Layer]:
    """Their configs are used raw, since serialising turns an array or a function into a dict."""
    with keras_internals.sharing_objects():
        configs = [layer.get_config() for layer in layers]
    with keras_internals.sharing_objects(), keras.saving.custom_object_scope(custom):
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


def _assembled(model: keras.Layer, copies: dict[Any, Any]) -> keras.Layer:
    """The copy of a model, from those of its leaves.

    Freezing a model freezes everything in it, so the `trainable` flags are put back afterwards.
    """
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
    """The copy of an operation. A graph's copy is made here, from the copies of its layers."""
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
    blueprint.restore_state(copy, blueprint.state_of(layer))
    copy_weights(copy, layer.get_weights())
    for source, target in zip(*map(keras_internals.all_layers, (layer, copy)), strict=False):
        if type(source) is type(target) and target.supports_masking != source.supports_masking:
            target.supports_masking = source.supports_masking
    for source, target in zip(layer.weights, copy.weights, strict=True):
        target.trainable = source.trainable
