"""Finding out, by running a model, where it reads its inputs and how it makes its outputs.

Standardising a column that only affine layers read can change what their weights mean, and not
which functions the model computes. Any other reader, such as an embedding, a logarithm or a
`Rescaling`, relies on the column's units.
"""

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import Rows, arrays, as_batch
from tfp_bdl._keras import keras_internals

NUDGE = 20.0
_ROWS_AT_A_TIME = 256
_MOST_ROWS, _MOST_NUMBERS = 64, 2**16  # Of real inputs, in one pass.
_AFFINE = (keras.layers.RNN, keras.layers.BatchNormalization, keras.layers.LayerNormalization)

# It is given a layer and its input, and returns the input to go on with.
_Watcher = Callable[[keras.Layer, np.ndarray], np.ndarray]
# An affine layer, and the position in its input that has weights of its own.
Channel = tuple[keras.Layer, int]


class ColumnUse(NamedTuple):
    """What reads one column of an input.

    Attributes:
        channels: Those that get its values unchanged.
        has_others: Whether it also reaches the outputs in any other way.
    """

    channels: set[Channel]
    has_others: bool


class Arrivals(NamedTuple):
    """How two versions of some inputs arrive, in a model whose trainable weights are all zero.

    Attributes:
        inputs: For each affine layer, `[entries, channels]` of each version, over all its calls.
        has_others: Whether the versions also differ at another layer, or at the outputs.
    """

    inputs: dict[keras.Layer, tuple[np.ndarray, np.ndarray]]
    has_others: bool


class Response(NamedTuple):
    """The heads after `NUDGE` was added to what one layer computes, and after it was taken away."""

    layer: keras.Layer
    raised: list[np.ndarray]
    lowered: list[np.ndarray]


def outputs(model: keras.Layer, x: Nest, *, zeroed: Sequence[keras.Variable] = ()) -> list[Tensor]:
    """The heads, from an eager pass that leaves the model as it is."""
    return keras.tree.flatten(nested_outputs(model, x, zeroed=zeroed))


def nested_outputs(model: keras.Layer, x: Nest, *, zeroed: Sequence[keras.Variable] = ()) -> Nest:
    with keras.StatelessScope([(each, np.zeros(each.shape, each.dtype)) for each in zeroed]):
        return keras_internals.shallow_copy(model)(as_batch(x), training=False)


def first_reader(model: keras.Layer, x: Nest) -> tuple[keras.Layer, np.ndarray] | None:
    """The first layer with weights that is called, and its input."""
    calls: list[tuple[keras.Layer, np.ndarray]] = []

    def note(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        calls.extend([(layer, inputs)] * bool(layer.trainable_weights and not calls))
        return inputs

    outputs(_watched(model, note), x)
    return calls[0] if calls else None


def example_of(batch: Rows) -> Nest:
    """Its first inputs; or all of them, if its parts differ in length, as joined graphs do."""
    return arrays.take(batch.x, slice(1)) if _has_one_length(batch) else batch.x


def first_rows(batches: Sequence[Rows]) -> Nest:
    """The first few inputs, in their order; or all the first batch's, if it must stay whole."""
    if not _has_one_length(batches[0]):
        return batches[0].x
    one = example_of(batches[0])
    count = np.clip(_MOST_NUMBERS // sum(each.size for each in arrays.leaves(one)), 2, _MOST_ROWS)
    alike = itertools.takewhile(lambda each: _shapes(example_of(each)) == _shapes(one), batches)
    parts = [arrays.take(each.x, slice(count)) for each in itertools.islice(alike, count)]
    joined = keras.tree.map_structure(
        lambda *each: None if each[0] is None else np.concatenate(each), *parts
    )
    return arrays.take(joined, slice(count))


def arrivals(model: keras.Layer, before: Nest, after: Nest) -> Arrivals:
    """Zero weights leave out what a residual branch adds, which those weights can scale."""
    received: list[np.ndarray] = []
    calls: dict[keras.Layer, list[np.ndarray]] = {}
    differs: list[bool] = []

    def note(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        received.append(inputs)
        return inputs

    def undo(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        old = received.pop(0) if received else inputs
        if old.shape != inputs.shape or not is_affine(layer):
            differs.append(_differ(old, inputs))
            return inputs
        pair = np.stack([_by_channel(layer, each) for each in (old, inputs)])
        calls.setdefault(layer, []).append(pair)
        return old

    zeroed = model.trainable_weights
    first = outputs(_watched(model, note), before, zeroed=zeroed)
    second = outputs(_watched(model, undo), after, zeroed=zeroed)
    differs += map(_differ, map(_as_numbers, first), map(_as_numbers, second))
    stacked = {layer: np.concatenate(pairs, axis=1) for layer, pairs in calls.items()}
    return Arrivals({layer: (old, new) for layer, (old, new) in stacked.items()}, any(differs))


def uses(
    model: keras.Layer, example: Nest, leaf: int, low: np.ndarray, high: np.ndarray, columns: Any
) -> list[ColumnUse]:
    """Moves each of some columns of one input from its `low` to its `high`, in a row of its own."""
    found, count = [], _ROWS_AT_A_TIME if _is_one_row(example) else 1
    for start in range(0, len(columns), count):
        some = columns[start : start + count]
        moved = np.where(np.arange(len(low)) == some[:, np.newaxis], high, low)
        before, after = (_filled(example, leaf, each, len(some)) for each in (low, moved))
        size = np.maximum(np.abs(low), np.abs(high))[some]
        found += _compare(model, before, after, (high - low)[some], size)
    return found


def responses(model: keras.Layer, x: Nest) -> Iterator[Response]:
    """For each layer with weights, from the last that is called to the first."""
    called: dict[keras.Layer, None] = {}
    outputs(_watched(model, lambda layer, inputs: called.setdefault(layer) or inputs), x)
    for layer in filter(_computes_outputs, reversed(called)):
        passes = (outputs(_nudged(model, layer, sign * NUDGE), x) for sign in (1, -1))
        yield Response(layer, *([_as_numbers(head) for head in heads] for heads in passes))


def has_bias(layer: keras.Layer) -> bool:
    return bool(getattr(getattr(layer, "layer", layer), "use_bias", True))


def rounding_of(layer: keras.Layer) -> float:
    return 2.0**-7 if "16" in layer.compute_dtype else 2.0**-22


def is_untrained(layer: keras.Layer) -> bool:
    """Whether all its weights are as its initializers made them, as far as they can be asked."""
    return all(
        np.allclose(made, variable.numpy(), 1e-5, 1e-7)
        for owner in keras_internals.all_layers(layer)
        for variable in keras_internals.own_weights(owner)
        if (made := _initial_value(owner, variable)) is not None
    )


def _initial_value(layer: keras.Layer, variable: keras.Variable) -> Tensor | None:
    """A random initializer of Keras fixes its seed when it is made, and so repeats itself."""
    initializer = getattr(layer, f"{variable.name}_initializer", None)
    is_stock = type(initializer).__module__.startswith("keras.")
    repeats = isinstance(getattr(initializer, "seed", 0), int)
    # These layers do more to the result, or pass their initializer more than a shape.
    is_adjusted = isinstance(layer, keras.layers.EinsumDense) and variable.name == "kernel"
    is_adjusted |= getattr(layer, "unit_forget_bias", False) and variable.name == "bias"
    if initializer is None or not (is_stock and repeats) or is_adjusted:
        return None
    return initializer(tuple(variable.shape), dtype=variable.dtype)


def _compare(
    model: keras.Layer, before: Nest, after: Nest, moves: np.ndarray, sizes: np.ndarray
) -> list[ColumnUse]:
    """A move that arrives whole at an affine layer is undone there, to see what else it does."""
    received: list[np.ndarray] = []
    channels: list[set[Channel]] = [set() for _ in moves]
    has_others = np.zeros(len(moves), bool)

    def has_rows(values: np.ndarray) -> bool:
        return len(moves) == 1 or values.shape[:1] == moves.shape

    def note(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        received.append(inputs)
        return inputs

    def undo(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        old = received.pop(0) if received else inputs
        if old.shape != inputs.shape or not has_rows(old):
            return inputs
        tolerances = 1e-3 * moves + rounding_of(layer) * sizes
        change = (inputs - old).reshape(len(moves), -1)
        is_whole = np.abs(change - moves[:, None]) <= tolerances[:, None]
        is_whole &= is_affine(layer) & (change != 0)
        for row in np.flatnonzero(is_whole.any(axis=1)):
            reached = _by_channel(layer, is_whole[row].reshape(-1, *old.shape[1:])).any(axis=0)
            channels[row] |= {(layer, index) for index in np.flatnonzero(reached).tolist()}
        inputs = np.where(is_whole.reshape(old.shape), old, inputs)
        has_others[:] |= _rows_that_differ(old, inputs, len(moves))
        return inputs

    heads = outputs(_watched(model, note), before), outputs(_watched(model, undo), after)
    for old, new in zip(*(map(_as_numbers, each) for each in heads), strict=True):
        if has_rows(old):
            has_others |= _rows_that_differ(old, new, len(moves))
    return list(map(ColumnUse, channels, has_others.tolist()))


def _by_channel(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
    """`[entries, channels]`. A layer normalisation compares its channels, so it has one."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return _by_channel(layer.layer, inputs.reshape(-1, *inputs.shape[2:]))
    if isinstance(layer, keras.layers.LayerNormalization):
        return inputs.reshape(-1, 1)
    is_first = getattr(layer, "data_format", None) == "channels_first"
    axis = getattr(layer, "axis", 1 if is_first else -1)
    return np.moveaxis(inputs, axis, -1).reshape(-1, inputs.shape[axis])


def _differ(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape != new.shape or bool(_rows_that_differ(old, new, 1)[0])


def _rows_that_differ(old: np.ndarray, new: np.ndarray, count: int) -> np.ndarray:
    return ~np.isclose(old, new, 1e-5, 0, equal_nan=True).reshape(count, -1).all(axis=1)


def _filled(example: Nest, leaf: int, values: np.ndarray, count: int) -> Nest:
    """`count` copies of an example, in which one input has these values at every position."""
    copies = arrays.take(example, np.zeros(count, int)) if _is_one_row(example) else example
    leaves = keras.tree.flatten(copies)
    like, rows = leaves[leaf], np.atleast_2d(values)
    rows = rows.reshape((len(rows), *[1] * (like.ndim - 2), -1)[: like.ndim])
    leaves[leaf] = np.broadcast_to(rows, like.shape).astype(like.dtype)
    return keras.tree.pack_sequence_as(example, leaves)


def _has_one_length(nest: Nest) -> bool:
    return len({len(leaf) for leaf in arrays.leaves(nest)}) == 1


def _shapes(nest: Nest) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in arrays.leaves(nest)]


def _is_one_row(example: Nest) -> bool:
    return all(len(leaf) == 1 for leaf in arrays.leaves(example))


def _watched(model: keras.Layer, watch: _Watcher) -> keras.Layer:
    """A copy that shows `watch` the first input of each layer that might rely on its units."""

    def watching(original: keras.Layer) -> Callable[..., Nest]:
        def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Nest:
            first: Any = arguments[0] if arguments else None
            if ops.is_tensor(first) and ops.has_value(first) and _is_numeric(first):
                values = _as_numbers(first)
                if (changed := watch(original, values)) is not values:
                    arguments = ops.namespace().cast(changed, first.dtype), *arguments[1:]
            return type(layer).call(layer, *arguments, **options)

        return call

    copy = keras_internals.shallow_copy(model)
    for original, layer in zip(*map(keras_internals.all_layers, (model, copy)), strict=True):
        # Augmentation acts only in training, where it needs to know the range of the pixels.
        augments = hasattr(layer, "value_range") or isinstance(layer, keras.layers.GaussianNoise)
        if layer is not original and (
            augments or is_affine(layer) or keras_internals.own_weights(layer)
        ):
            vars(layer)["call"] = types.MethodType(watching(original), layer)
    return copy


def _nudged(model: keras.Layer, original: keras.Layer, nudge: float) -> keras.Layer:
    """A copy in which a layer adds `nudge` to its result, before any activation."""
    copy = keras_internals.shallow_copy(model)
    position = keras_internals.all_layers(model).index(original)
    layer = keras_internals.all_layers(copy)[position]
    layer = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer

    def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Nest:
        results = type(layer).call(layer, *arguments, **options)
        return keras.tree.map_structure(lambda each: each + ops.cast(nudge, each.dtype), results)

    if _has_kernel(layer):
        activation = layer.activation or (lambda values: values)
        vars(layer)["activation"] = lambda values: activation(values + nudge)
    else:
        vars(layer)["call"] = types.MethodType(call, layer)
    return copy


def is_affine(layer: keras.Layer) -> bool:
    """A user's own layer, or a subclass, may do anything with its inputs."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return is_affine(layer.layer)
    is_stock = type(layer).__module__.partition(".")[0] in ("keras", "tfp_bdl")
    return is_stock and (isinstance(layer, _AFFINE) or _has_kernel(layer))


def _has_kernel(layer: keras.Layer) -> bool:
    """Dense and convolutional layers end with their activation; recurrent ones do not."""
    is_recurrent = isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")
    has_parts = hasattr(layer, "activation") and hasattr(layer, "bias")
    return has_parts and not is_recurrent


def _computes_outputs(layer: keras.Layer) -> bool:
    """`LearnedScale` and `LearnedOutputs` only append to them."""
    appends = type(layer).__module__.startswith("tfp_bdl.") and not _has_kernel(layer)
    return bool(layer.trainable_weights) and not appends and not isinstance(layer, keras.Model)


def _is_numeric(tensor: Tensor) -> bool:
    return "float" in ops.dtype_of(tensor) or "int" in ops.dtype_of(tensor)


def _as_numbers(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor).astype(np.float64)
