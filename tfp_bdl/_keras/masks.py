"""Following a padding mask to a model's outputs, past the layers at which Keras drops it.

Keras 3.16 sets `supports_masking = False` on recurrent layers, `Bidirectional` and
`TimeDistributed`, and no version hands a mask on through a convolution or an operation. Here the
mask is carried on as a note on the tensor, which `keras_internals.mask_of` reads and layers do not.
So the model's outputs do not change, and its likelihood still leaves the padding out.
"""

import functools
import types
from typing import Any, NamedTuple

import keras
from keras import layers

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._keras import keras_internals, probes
from tfp_bdl._keras.stateless import apply

_LOST_IN = "tfp_bdl_mask_lost_in"
_RECURRENT = (layers.RNN, layers.Bidirectional)
# The layers and the operations of `keras.ops` that leave each step where it is.
_STEPWISE = {
    *("TimeDistributed", "Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Average"),
    *("Maximum", "Minimum", "Negative", "Power", "Square", "Sqrt", "Exp", "Log", "Clip", "Cast"),
    *("Relu", "Gelu", "Silu", "Tanh", "Sigmoid", "Softplus", "Softmax", "LogSoftmax"),
}


class _Padding(NamedTuple):
    """The mask of a tensor's steps, or where it was lost. With neither, there is no padding."""

    mask: Tensor | None = None
    lost_in: str | None = None

    @property
    def exists(self) -> bool:
        return self.mask is not None or self.lost_in is not None


@compiling.skip_autograph
def follow(copy: keras.Layer) -> None:
    """Makes the next call of a model's shallow copy carry its masks to the outputs."""
    if not _may_drop_mask(copy):
        return
    tracker, found = _MaskTracker(), keras_internals.all_layers(copy)
    parts = {
        part for e in found if _hides_sublayers(e) for part in keras_internals.all_layers(e)[1:]
    }

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Nest:
        return tracker.run(layer, layer.unfollowed_call, *args, **kwargs)

    for layer in found:
        if layer.built and layer not in parts:  # An unbuilt layer may be the model's own.
            name = "quantized_call" if layer.quantization_mode else "call"
            vars(layer)["unfollowed_call"] = getattr(layer, name)
            vars(layer)[name] = types.MethodType(call, layer)
            keras_internals.watch_conversions(layer, tracker.note_conversion)
            keras_internals.wrap_operations(
                layer, lambda op: functools.partial(tracker.run, op, op)
            )


def lost_in(head: Tensor) -> str | None:
    """Where the mask was lost, if the head has the steps of a padded input and no mask."""
    has_mask = keras_internals.mask_of(head) is not None
    return None if has_mask else keras_internals.note_on(head, _LOST_IN)


@compiling.skip_autograph
def recover(head: Tensor) -> None:
    """Inside `fit` or `evaluate`, gives a head the mask that Keras dropped on the way to it.

    The user's model has run already, so a copy runs again. Only the copy's masks are read, so a
    compiled step does none of its other work.
    """
    shape = (ops.static_shape(head) or ()) if ops.is_tensor(head) else ()
    if len(shape) < 2 or keras_internals.mask_of(head) is not None or lost_in(head):
        return
    model = probes.scored_model()
    # Keras leaves the masks out of the pass that builds a model.
    if model is None or probes.is_building() or not _may_drop_mask(model):
        return
    x, heads = _scored_batch()
    lengths = [tuple(each.shape)[1:2] for each in keras.tree.flatten(x) if ops.is_tensor(each)]
    if len(shape) == 2 and shape[1:] not in lengths:
        return  # It has no axis of steps.
    places = [i for i, each in enumerate(keras.tree.flatten(heads)) if each is head]
    if x is not None and places:
        _hand_over(keras.tree.flatten(_followed_pass(model, x))[places[0]], head)
    elif x is None and _may_give_padded_steps(model):
        _note_loss(head, "a hand-written step, whose inputs the likelihood cannot see")


class _MaskTracker:
    """Sees each layer's inputs and outputs in one pass."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Tensor, _Padding]] = {}  # The tensor keeps its id in use.
        self._latest: tuple[Tensor, str] | None = None  # The last sequence, and its layer's name.

    @compiling.skip_autograph
    def run(self, operation: Any, function: Any, /, *args: Any, **kwargs: Any) -> Nest:
        is_layer = isinstance(operation, keras.Layer)
        # As in Keras, a layer's outputs have the steps of its first argument.
        first = [*args, *kwargs.values(), None][0] if is_layer else [args, kwargs]
        sources = [(each, self._padding_of(each)) for each in _tensors_in(first)]
        sources = sources[:1] if isinstance(operation, layers.Attention) else sources
        for source in sources:  # Attention layers take the masks off their inputs.
            self._note(*source)
        if isinstance(operation, _RECURRENT) and ops.is_tensor(mask := kwargs.get("mask")):
            sources = [(sources[0][0], _Padding(mask))]
        before = self._latest
        outputs = function(*args, **kwargs)
        results, has_parts = _tensors_in(outputs), self._latest is not before
        computed = _computed_masks(operation, first, sources) if is_layer else []
        for index, result in enumerate(results):
            if index < len(computed) and computed[index] is not None:
                self._note(result, _Padding(computed[index]))
            elif id(result) in self._seen or has_parts:
                self._note(result, self._padding_of(result))
            else:
                self._note(result, _padding_after(operation, sources, result))
        if isinstance(operation, _RECURRENT) and not operation.return_sequences:
            self._latest = None
        elif results and len(_shape(results[0])) > 2:
            self._latest = results[0], operation.name
        return outputs

    @compiling.skip_autograph
    def note_conversion(self, old: Any, new: Any) -> None:
        if new is not old and ops.namespace().is_tensor(new):
            self._note(new, self._padding_of(old) if ops.namespace().is_tensor(old) else _Padding())

    def _padding_of(self, tensor: Tensor) -> _Padding:
        if (mask := keras_internals.mask_of(tensor)) is not None:
            return _Padding(mask)
        if id(tensor) in self._seen:
            return self._seen[id(tensor)][1]
        if self._latest is None:
            return _Padding()
        # Code between two layers has made it, most likely from the sequence before it.
        latest, name = self._latest
        padding = self._padding_of(latest)
        if padding.exists and _has_steps_of(latest, tensor):
            return _Padding(lost_in=padding.lost_in or f"an operation after the layer {name!r}")
        return _Padding()

    def _note(self, tensor: Tensor, padding: _Padding) -> None:
        self._seen[id(tensor)] = tensor, padding
        if padding.mask is not None:
            keras_internals.carry_mask(tensor, padding.mask)
        elif padding.lost_in:
            _note_loss(tensor, padding.lost_in)


def _may_drop_mask(model: keras.Layer) -> bool:
    """Whether the model makes a mask, or has a recurrent layer that would drop a given one."""
    found = keras_internals.all_layers(model)
    drops = (isinstance(each, _RECURRENT) and not each.supports_masking for each in found)
    return any(drops) or any(map(_makes_mask, found))


def _makes_mask(layer: keras.Layer) -> bool:
    author = type(layer).compute_mask.__module__.partition(".")[0]
    is_stock = isinstance(layer, layers.Masking) or bool(getattr(layer, "mask_zero", False))
    return is_stock or author not in ("keras", "tfp_bdl")


def _hand_over(source: Tensor, target: Tensor) -> None:
    """Gives `target` the mask of `source`, or the note of where that mask was lost."""
    if (mask := keras_internals.mask_of(source)) is not None:
        keras_internals.set_mask(target, mask)
    elif (place := lost_in(source)) is not None:
        _note_loss(target, place)


def _note_loss(tensor: Tensor, place: str) -> None:
    keras_internals.leave_note(tensor, _LOST_IN, place)


def _scored_batch() -> tuple[Nest, Nest]:
    """The inputs, or None, and the outputs. `compute_loss` itself deletes the inputs."""
    if found := probes.locals_of("_compute_loss", "x", "y_pred"):
        return found[0], found[1]
    [heads] = probes.locals_of("compute_loss", "y_pred") or [None]
    return keras.utils.unpack_x_y_sample_weight(probes.step_data())[0], heads


def _followed_pass(model: keras.Model, x: Nest) -> Nest:
    def call(copy: keras.Model) -> Nest:
        follow(copy)
        return copy(x, training=False)

    with keras_internals.without_autocast():  # TensorFlow would keep a loop that reads variables.
        values = [ops.stop_gradient(each.value) for each in model.variables]
    return apply(model, model.variables, values, call, watched=()).outputs


def _may_give_padded_steps(model: keras.Model) -> bool:
    layers = keras_internals.all_layers(model)
    keep_steps = [each.return_sequences for each in layers if isinstance(each, keras.layers.RNN)]
    return any(map(_makes_mask, layers)) and (not keep_steps or any(keep_steps))


def _computed_masks(
    layer: keras.Layer, first: Nest, sources: list[tuple[Tensor, _Padding]]
) -> list[Tensor | None]:
    """The masks that the layer would compute for its outputs, if it were given its inputs'."""
    masks = {id(tensor): padding.mask for tensor, padding in sources}
    is_asked = layer.supports_masking and not isinstance(layer, _RECURRENT)
    if not is_asked or all(mask is None for mask in masks.values()):
        return []
    given = keras.tree.map_structure(lambda each: masks.get(id(each)), first)
    return keras.tree.flatten(layer.compute_mask(first, given))


def _padding_after(
    operation: Any, sources: list[tuple[Tensor, _Padding]], result: Tensor
) -> _Padding:
    """The padding of a result for which Keras has no mask."""
    padded = [each for each in sources if each[1].exists and _has_steps_of(each[0], result)]
    if not padded:
        return _Padding()
    source, padding = padded[0]
    if isinstance(operation, _RECURRENT):  # Its other results are states.
        is_sequence = operation.return_sequences and len(_shape(result)) == len(_shape(source))
        return padding if is_sequence else _Padding()
    if _is_stepwise(operation) or padding.lost_in:
        return padding
    return _Padding(lost_in=f"{operation.name!r}")


def _hides_sublayers(layer: keras.Layer) -> bool:
    """Whether the outputs have the first input's steps or none, whatever the sublayers do."""
    attention = layers.Attention, layers.MultiHeadAttention, layers.GroupQueryAttention
    return isinstance(layer, (*_RECURRENT, layers.TimeDistributed, *attention))


def _is_stepwise(operation: Any) -> bool:
    kind = type(operation)
    if kind.__module__.startswith("keras.") and kind.__name__ in _STEPWISE:
        return True
    # A convolution, ours or Keras's, keeps the steps unless it shortens the sequence.
    keeps_length = getattr(operation, "strides", None) == (1,) and hasattr(operation, "kernel_size")
    return keeps_length and (operation.padding != "valid" or operation.kernel_size == (1,))


def _has_steps_of(source: Tensor, result: Tensor) -> bool:
    """Whether `result` is a sequence of the same length. It may have lost a last axis of size 1."""
    old, new = _shape(source), _shape(result)
    if min(len(old), len(new)) < 2 or old[1] != new[1]:
        return False
    return len(new) > 2 or old[2:] in ((), (1,))


def _tensors_in(nest: Nest) -> list[Tensor]:
    return [each for each in keras.tree.flatten(nest) if ops.namespace().is_tensor(each)]


def _shape(tensor: Tensor) -> tuple[int | None, ...]:
    return tuple(ops.static_shape(tensor) or ())
