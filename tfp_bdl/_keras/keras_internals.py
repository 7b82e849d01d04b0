"""Keras's private attributes and imports. The tests of this file say when one has moved.

Imports are late, so that a move breaks the feature that needs it and not `import tfp_bdl`.
"""

import contextlib
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from copy import copy as shallow
from typing import Any

import keras

from tfp_bdl._backend import compiling, late, ops
from tfp_bdl._base import LearningRate, Nest, Tensor

_CARRIED_MASK = "tfp_bdl_mask"


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    """Makes `fit` start at that epoch, if called from `on_train_begin`."""
    model._initial_epoch = epoch


@contextlib.contextmanager
def synchronous_hooks(callbacks: keras.callbacks.CallbackList) -> Iterator[None]:
    """Makes `on_train_batch_end` run on the thread of `fit`, before the next step."""
    was_async, callbacks._async_train = callbacks._async_train, False
    try:
        yield
    finally:
        callbacks._async_train |= was_async


def loss_weights(model: keras.Model) -> Nest:
    return None if model._compile_loss is None else model._compile_loss._user_loss_weights


def learning_rate_source(optimizer: keras.Optimizer) -> LearningRate:
    """The schedule, callable or variable behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def mask_of(outputs: Tensor) -> Tensor | None:
    """The tensor's Keras mask, or else the mask that `carry_mask` has left on it."""
    from keras.src.backend.common.masking import get_keras_mask

    mask = get_keras_mask(outputs)
    return note_on(outputs, _CARRIED_MASK) if mask is None else mask


def set_mask(tensor: Tensor, mask: Tensor | None) -> None:
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)


def carry_mask(tensor: Tensor, mask: Tensor) -> None:
    """As `set_mask`, but only `mask_of` sees the mask, and no layer does."""
    leave_note(tensor, _CARRIED_MASK, mask)


def leave_note(tensor: Tensor, name: str, value: Any) -> None:
    """Attaches a value to a tensor as Keras attaches a mask: some tensors refuse attributes."""
    from keras.src.backend.common.tensor_attributes import set_tensor_attr

    set_tensor_attr(tensor, name, value)


def note_on(tensor: Tensor, name: str) -> Any:
    from keras.src.backend.common.tensor_attributes import get_tensor_attr

    return get_tensor_attr(tensor, name)


def is_probability(outputs: Any) -> bool:
    """Whether a tensor came straight out of Keras's softmax or sigmoid."""
    return hasattr(outputs, "_keras_logits")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer in it, once each. Stored keys depend on this order."""
    return list(model._flatten_layers())


def sharing_objects() -> contextlib.AbstractContextManager[None]:
    """A scope in which a layer that nested models share is serialised and rebuilt as one layer."""
    from keras.src.saving import serialization_lib

    return serialization_lib.ObjectSharingScope()


def in_safe_mode(is_safe: bool | None) -> contextlib.AbstractContextManager[None]:
    """A scope in which Keras neither runs stored code nor opens a vocabulary's path."""
    from keras.src.saving import serialization_lib

    return serialization_lib.SafeModeScope(is_safe)


@contextlib.contextmanager
def loading_alone() -> Iterator[None]:
    """Within another object's `from_config`, rebuilds a model at once and shares no layers."""
    with (
        _replacing_global("serialization_deferred_build_state", None),
        _replacing_global("shared_objects/id_to_obj_map", None),
    ):
        yield


def run_graph(model: keras.Model, inputs: Any, replace: Any) -> Any:
    """The outputs of a functional model, with `replace(operation)` in place of each operation."""
    return model._run_through_graph(inputs, operation_fn=replace)


@compiling.skip_autograph
def shallow_copy(
    model: keras.Layer, replace: Callable[[keras.Layer], keras.Layer | None] = lambda _: None
) -> keras.Layer:
    """A copy of every layer, to be called but not saved. It shares the variables.

    The copy's `tf.function`s have no traces yet. Where `replace(layer)` returns a layer, that one
    is used in place of a copy.
    """
    copies: dict[int, keras.Layer] = {}

    def swap(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            return copies[id(value)] if id(value) in copies else copy_layer(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, swap(value.__self__))
        if callable(value) and (function := compiling.untraced_copy(value, swap)) is not None:
            return function
        if isinstance(value, list):
            return [swap(item) for item in value]
        if isinstance(value, set | frozenset):
            return set(map(swap, value))
        if isinstance(value, dict):
            pairs = [(swap(key), swap(item)) for key, item in value.items()]
            return value if all(map(_are_same, pairs, value.items())) else dict(pairs)
        if not isinstance(value, tuple) or _are_same(items := list(map(swap, value)), value):
            return value
        return getattr(value, "_make", tuple)(items)

    def copy_layer(layer: keras.Layer) -> keras.Layer:
        if (replacement := replace(layer)) is not None:
            return copies.setdefault(id(layer), replacement)
        if not layer.built and not layer._layers:  # Its `build` is bound to the original.
            return layer
        copy = copies[id(layer)] = object.__new__(type(layer))
        vars(copy).update({name: swap(value) for name, value in vars(layer).items()})
        make_crop_traceable(copy)
        if isinstance(layer, keras.Function):
            operation_of = layer._get_operation_for_node
            vars(copy)["_get_operation_for_node"] = lambda node: swap(operation_of(node))
        return copy

    return swap(model)


def is_image_layer(layer: keras.Layer) -> bool:
    """Keras marks `RandomZoom` and its kin as unfit for XLA, but on JAX they can be compiled."""
    return type(layer).__module__.startswith("keras.src.layers.preprocessing.image_preprocessing.")


def make_crop_traceable(layer: keras.Layer) -> None:
    """`RandomCrop` slices at random offsets, which a trace of JAX allows only a dynamic slice."""
    if type(layer) is keras.layers.RandomCrop and not late.ON_TENSORFLOW:
        for name in ("transform_images", "transform_segmentation_masks"):
            vars(layer)[name] = types.MethodType(_cropping_first(getattr(type(layer), name)), layer)


def wrap_operations(copy: keras.Layer, wrap: Callable[[Any], Any]) -> None:
    """Makes a functional model's shallow copy run `wrap(operation)` for each non-layer."""
    if isinstance(copy, keras.Function):
        operation_of = copy._get_operation_for_node

        def wrapped(node: Any) -> Any:
            operation = operation_of(node)
            return operation if isinstance(operation, keras.Layer) else wrap(operation)

        vars(copy)["_get_operation_for_node"] = wrapped


def watch_conversions(copy: keras.Layer, see: Callable[[Any, Any], None]) -> None:
    """Makes a layer's shallow copy call `see(old, new)` when Keras casts or reshapes an input."""

    def watched(convert: Callable[..., Any]) -> Callable[..., Any]:
        def run(given: Any, *settings: Any) -> Any:
            found = convert(given, *settings)
            pairs = zip(given, found, strict=True) if isinstance(given, list) else [(given, found)]
            for old, new in pairs:
                see(old, new)
            return found

        return run

    policy = vars(copy)["_dtype_policy"] = shallow(copy._dtype_policy)
    policy.convert_input = watched(policy.convert_input)
    for name in ("_convert_inputs_to_tensors", "_adjust_input_rank"):  # Of a functional model.
        if hasattr(copy, name):
            vars(copy)[name] = watched(getattr(copy, name))


def is_stateless() -> bool:
    """Whether a stateless scope takes the assignments to variables."""
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    return bool(in_stateless_scope())


def is_emptied(variable: keras.Variable) -> bool:
    """Whether the variable has no value, as in a step on JAX outside any stateless call."""
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    scope = get_stateless_scope()
    is_given = scope is not None and scope.get_current_value(variable) is not None
    return variable._value is None and variable._initializer is None and not is_given


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """The layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def created_trainable(model: keras.Layer) -> list[keras.Variable]:
    """The weights that were created trainable, whether or not they have been frozen since."""
    made = {id(v) for layer in all_layers(model) for v in layer._trainable_variables}
    return [variable for variable in model.weights if id(variable) in made]


def without_autocast() -> contextlib.AbstractContextManager[None]:
    """A scope in which a variable is read in its own dtype, even under mixed precision."""
    # Under `AutocastScope(None)`, a float64 variable would report the dtype `floatx`.
    return _replacing_global("autocast_scope", None)


def notes_of_pass() -> dict[Any, Any]:
    """A dict that is the same throughout the outermost layer call, and new in the next."""
    context = _call_context()
    return {} if context is None else vars(context).setdefault("_tfp_bdl_notes", {})


@contextlib.contextmanager
def keeping_training_mode() -> Iterator[None]:
    """Stops a call's `training` from leaking to the later layers that are not given their own."""
    context = _call_context()
    before = getattr(context, "training", None)
    try:
        yield
    finally:
        if context is not None:
            context.training = before


@contextlib.contextmanager
def in_mode(*, training: bool) -> Iterator[None]:
    """Layers called in the block inherit `training`, as they would from a layer around them."""
    from keras.src.layers.layer import CallContext

    context = CallContext(entry_layer=None)
    context.set_value("training", training)
    with _replacing_global("current_call_ctx", context):
        yield


def seeding_with(generator: Any) -> contextlib.AbstractContextManager[None]:
    """A scope in which `keras.random` calls `generator.next` where it is given no seed."""
    return _replacing_global("global_seed_generator", generator)


def take_arguments_as(wrapper: keras.Layer, layer: keras.Layer) -> None:
    """Makes Keras pass masks and `training` to the wrapper as it would to the layer."""
    names = (
        *("_call_signature", "call_signature_parameters", "_allow_non_tensor_positional_args"),
        *("_call_has_training_arg", "_call_has_mask_arg"),
        *("_call_context_args", "_call_has_context_arg", "_convert_input_args"),
    )
    vars(wrapper).update({name: shallow(vars(layer)[name]) for name in names})


def replace_dropout_masks(
    cell: keras.Layer, make: Callable[[list[Tensor], float], list[Tensor]]
) -> None:
    """Puts `make(masks, rate)` in place of each kind of mask that a cell has just drawn."""
    for kind in ("dropout", "recurrent_dropout"):
        if (rate := getattr(cell, kind)) > 0:
            old = vars(cell)[name := f"_{kind}_mask"]
            vars(cell)[name] = make([old], rate)[0] if ops.is_tensor(old) else make(list(old), rate)


def has_stock_scores(attention: keras.Layer) -> bool:
    return type(attention)._apply_scores is keras.layers.Attention._apply_scores


def drop_scores_with(
    attention: keras.Layer, drop: Callable[[keras.Layer, Tensor, Any], Tensor]
) -> None:
    """Makes a `keras.layers.Attention` use `drop(layer, scores, training)` for its dropout."""
    stock = type(attention)._apply_scores

    def apply(
        layer: keras.Layer, scores: Any, value: Any, scores_mask: Any = None, training: Any = False
    ) -> tuple[Tensor, Tensor]:
        weights = drop(layer, stock(layer, scores, value, scores_mask, False)[1], training)
        return keras.ops.matmul(weights, value), weights

    vars(attention)["_apply_scores"] = types.MethodType(apply, attention)


def is_rematerialized(layer: keras.Layer) -> bool:
    """Whether the layer was made in a `RematScope` that may cover it."""
    remat = layer._remat_mode
    return remat is not None and (remat.mode != "list_of_layers" or layer.name in remat.layer_names)


def _cropping_first(transform: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def crop(layer: Any, images: Tensor, transformation: Any, training: bool = True) -> Tensor:
        if training and keras.ops.is_tensor(transformation[0]):
            starts, shape = [0] * images.ndim, list(images.shape)
            starts[layer.height_axis], starts[layer.width_axis] = transformation
            shape[layer.height_axis], shape[layer.width_axis] = layer.height, layer.width
            starts = [keras.ops.cast(start, "int32") for start in starts]
            images, transformation = keras.ops.slice(images, starts, shape), (0, 0)
        return transform(layer, images, transformation, training)

    return crop


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(map(operator.is_, first, second))


@contextlib.contextmanager
def _replacing_global(name: str, value: Any) -> Iterator[None]:
    """Replaces one of Keras's globals, which are kept for each thread."""
    from keras.src.backend.common import global_state

    outer = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, outer)


def _call_context() -> Any:
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute("current_call_ctx")
