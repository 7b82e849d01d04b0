"""Finding out, by running a model, where it reads its inputs and how it makes its outputs.

Standardising a column that only affine layers read can change what their weights mean, and not
which functions the model computes. Any other reader, such as an embedding, a logarithm or a
`Rescaling`, relies on the column's units.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from scipy import stats

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import Rows, arrays, as_batch, streams
from tfp_bdl._keras import apply, is_users_layer, keras_internals

NUDGE = 20.0  # Added to a layer's result, to see how the outputs follow it.
_ROWS_AT_A_TIME = 256
_MOST_ROWS, _MOST_NUMBERS = 64, 2**16  # Of real inputs, in one pass.
_AFFINE = (keras.layers.RNN, keras.layers.BatchNormalization, keras.layers.LayerNormalization)

# An affine layer, and the position in its input that has weights of its own.
Channel: TypeAlias = tuple[keras.Layer, int]
# Given a layer of the model and its shallow copy, it may change the copy.
_Edit: TypeAlias = Callable[[keras.Layer, keras.Layer], None]


class ColumnUse(NamedTuple):
    """What reads one column of an input.

    Attributes:
        channels: The channels that get its values unchanged.
        has_other_uses: Whether it also reaches the outputs in any other way.
    """

    channels: set[Channel]
    has_other_uses: bool


class LayerInputs(NamedTuple):
    """What the layers get from two versions of some inputs, with all trainable weights at zero.

    Attributes:
        of_affine: For each affine layer, `[entries, channels]` of each version, over all its calls.
        differ_elsewhere: Whether the versions also differ at another layer, or at the outputs.
    """

    of_affine: dict[keras.Layer, tuple[np.ndarray, np.ndarray]]
    differ_elsewhere: bool


class Response(NamedTuple):
    """The heads after `NUDGE` was added to one layer's result, and after it was subtracted."""

    layer: keras.Layer
    raised: list[np.ndarray]
    lowered: list[np.ndarray]


class Work(NamedTuple):
    """What a forward pass computes for one example. It has `predictions` for so many targets."""

    activations: float
    multiplications: float
    predictions: int = 1


def outputs(
    model: keras.Layer, x: Nest, *, zeroed: Sequence[keras.Variable] = (), edit: _Edit | None = None
) -> Nest:
    """From an eager pass on a copy of the model, with zeros in place of some variables."""

    def call(copy: keras.Layer) -> Nest:
        if edit is not None:
            originals, copies = map(keras_internals.all_layers, (model, copy))
            for original, layer in zip(originals, copies, strict=True):
                if layer is not original:  # An unbuilt layer is not copied.
                    edit(original, layer)
        return copy(as_batch(x), training=False)

    zeros = [np.zeros(variable.shape, variable.dtype) for variable in zeroed]
    return apply(model, zeroed, zeros, call, watched=()).outputs


def heads(model: keras.Layer, x: Nest, **options: Any) -> list[np.ndarray]:
    """`outputs`, as a list of float64 arrays."""
    return list(map(_as_numbers, keras.tree.flatten(outputs(model, x, **options))))


def work_of_an_example(model: keras.Layer, batch: Rows) -> Work:
    """Counts the outputs of the innermost layers, and their products with kernels.

    If the model cannot run eagerly on `batch`, each weight is taken to be used once.
    """
    counts = np.zeros(2)

    def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Nest:
        results = type(layer).call(layer, *arguments, **options)
        shapes = [each.shape for each in keras.tree.flatten(results) if ops.is_tensor(each)]
        kernels = [variable.shape for variable in layer.weights if len(variable.shape) > 1]
        if isinstance(layer, keras.layers.RNN):  # Each time step computes all the gates.
            times = (arguments[0] if arguments else options["sequences"]).shape[:2]
            shapes = [(*times, shape[-1]) for shape in kernels]
        if shapes and all(None not in shape for shape in shapes):
            positions = (
                0 if isinstance(layer, keras.layers.Embedding) else math.prod(shapes[0][:-1])
            )
            counts[:] += sum(map(math.prod, shapes)), positions * sum(map(math.prod, kernels))
        return results

    recurrent = [e for e in keras_internals.all_layers(model) if isinstance(e, keras.layers.RNN)]
    cells = {cell for each in recurrent for cell in keras_internals.all_layers(each)[1:]}

    def edit(original: keras.Layer, copy: keras.Layer) -> None:
        is_innermost = len(keras_internals.all_layers(original)) == 1
        if original in recurrent or (is_innermost and original not in cells):
            vars(copy)["call"] = types.MethodType(call, copy)

    try:
        first, *others = keras.tree.flatten(outputs(model, batch.x, edit=edit))
    except Exception:  # It may need a graph or a full batch, and an estimate must refuse no model.
        return Work(0, model.count_params())
    activations, multiplications = (counts / streams.count_examples(batch)).tolist()
    return Work(activations, multiplications, 1 if others else math.prod(first.shape[1:-1]))


def first_reader(model: keras.Layer, x: Nest) -> tuple[keras.Layer, np.ndarray] | None:
    """The first layer with trainable weights that is called, and its input."""
    calls, _ = _record_calls(model, x)
    return next(((layer, inputs) for layer, inputs in calls if layer.trainable_weights), None)


def example_of(batch: Rows) -> Nest:
    """A batch's first example, or all of it if its arrays differ in length, as in joined graphs."""
    return streams.first_examples(batch, 1).x


def first_rows(batches: Sequence[Rows]) -> Nest:
    """The inputs of the first few examples, or of the first batch if that must stay whole."""
    if streams.is_joined(batches[0]):
        return batches[0].x
    one = example_of(batches[0])
    count = np.clip(_MOST_NUMBERS // sum(each.size for each in arrays.leaves(one)), 2, _MOST_ROWS)
    alike = itertools.takewhile(lambda each: _shapes(example_of(each)) == _shapes(one), batches)
    parts = [arrays.take(each.x, slice(count)) for each in itertools.islice(alike, count)]
    return arrays.take(keras.tree.map_structure(arrays.join, *parts), slice(count))


def layer_inputs(model: keras.Layer, before: Nest, after: Nest) -> LayerInputs:
    """Zero weights leave out what a residual branch adds, which those weights can scale."""
    calls: dict[keras.Layer, list[np.ndarray]] = {}
    differs: list[bool] = []

    def undo(layer: keras.Layer, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if old.shape != new.shape or not is_affine(layer):
            differs.append(_differ(old, new))
            return new
        pair = np.stack([_by_channel(layer, each) for each in (old, new)])
        calls.setdefault(layer, []).append(pair)
        return old

    differs += map(_differ, *_run_both(model, before, after, undo, model.trainable_weights))
    stacked = {layer: np.concatenate(pairs, axis=1) for layer, pairs in calls.items()}
    return LayerInputs({layer: (old, new) for layer, (old, new) in stacked.items()}, any(differs))


def column_uses(
    model: keras.Layer, example: Nest, leaf: int, low: np.ndarray, high: np.ndarray, columns: Any
) -> list[ColumnUse]:
    """What reads each of `columns` in the input at position `leaf`.

    Each column is moved from its `low` value to its `high` one, in a row of its own.
    """
    found, count = [], _ROWS_AT_A_TIME if _is_one_row(example) else 1
    for start in range(0, len(columns), count):
        some = columns[start : start + count]
        moved = np.where(np.arange(len(low)) == some[:, np.newaxis], high, low)
        before, after = (_filled(example, leaf, each, len(some)) for each in (low, moved))
        size = np.maximum(np.abs(low), np.abs(high))[some]
        found += _follow_moves(model, before, after, (high - low)[some], size)
    return found


def responses(model: keras.Layer, x: Nest) -> Iterator[Response]:
    """For each layer with weights, from the last that is called to the first."""
    calls, _ = _record_calls(model, x)
    for layer in filter(_computes_outputs, reversed(dict(calls))):
        raised, lowered = (heads(model, x, edit=_nudging(layer, n)) for n in (NUDGE, -NUDGE))
        yield Response(layer, raised, lowered)


def is_affine(layer: keras.Layer) -> bool:
    """A user's own layer, or a subclass, may do anything with its inputs."""
    if isinstance(layer, keras.layers.TimeDistributed):
        return is_affine(layer.layer)
    return not is_users_layer(layer) and (isinstance(layer, _AFFINE) or _has_kernel(layer))


def has_bias(layer: keras.Layer) -> bool:
    return bool(getattr(getattr(layer, "layer", layer), "use_bias", True))


def rounding_of(layer: keras.Layer) -> float:
    """The relative rounding error of the layer's inputs."""
    return 2.0**-7 if "16" in layer.compute_dtype else 2.0**-22


def is_untrained(layer: keras.Layer) -> bool:
    """Whether the layer's weights are as its initializers made them, where that can be checked."""
    return all(
        np.allclose(made, variable.numpy(), 1e-5, 1e-7)
        for owner in keras_internals.all_layers(layer)
        for variable in keras_internals.own_weights(owner)
        if (made := _initial_value(owner, variable)) is not None
    )


def trained_weights(model: keras.Layer) -> set[int]:
    """The `id` of each trainable weight that has clearly been trained.

    `is_untrained` asks for exactly the initial values, which a saved and loaded model lacks.
    """
    layers, shows_training = keras_internals.all_layers(model), functools.cache(_shows_training)

    def is_trained(layer: keras.Layer) -> bool:
        if (shows := shows_training(layer)) is not None:
            return shows
        return not is_untrained(layer) and any(map(shows_training, layers))

    found, sampled = set(), set(map(id, model.trainable_weights))
    for layer in layers:
        own = [each for each in keras_internals.own_weights(layer) if id(each) in sampled]
        if own and is_trained(layer):
            # A trained layer may have new parts, such as LoRA's adapters, of which one is zero.
            zero = [each.name for each in own if not np.any(each.numpy())]
            new = (*zero, "lora_") if any(name.startswith("lora_") for name in zero) else (*zero,)
            found |= {id(each) for each in own if not each.name.startswith(new)}
    return found


def _shows_training(layer: keras.Layer) -> bool | None:
    """Whether no seed could have given these weights. None if only a constant could tell."""
    signs = []
    for variable in keras_internals.own_weights(layer):
        # Any pass in training mode changes BatchNorm's moving statistics.
        if variable.name.startswith("moving_") or (made := _initial_value(layer, variable)) is None:
            continue
        made, values = (_as_numbers(each).ravel() for each in (made, variable.numpy()))
        is_same = np.allclose(made, values, 1e-5, 1e-7)
        if not hasattr(getattr(layer, f"{variable.name}_initializer"), "seed"):
            is_pretrained_table = len(variable.shape) > 1 and len(np.unique(made)) > 2
            signs.append(is_pretrained_table or not is_same)
        elif is_same:
            return False  # Even if its bias was set by hand, as for rare classes.
        elif _is_no_other_draw(made, values):
            return True
    return any(signs) if signs else None


def _is_no_other_draw(made: np.ndarray, values: np.ndarray) -> bool:
    """Whether `values` have another distribution than `made`, or are still correlated with it."""
    stride = max(len(made) // _MOST_NUMBERS, 1)
    made, values = made[::stride], values[::stride]
    if len(made) < 3 or not np.isfinite(values).all() or not (np.ptp(made) and np.ptp(values)):
        return False
    tests = stats.ks_2samp(made, values, method="asymp"), stats.pearsonr(made, values)
    return any(test.pvalue < 1e-6 for test in tests)


def _initial_value(layer: keras.Layer, variable: keras.Variable) -> Tensor | None:
    """A random initializer of Keras fixes its seed when it is made, and so repeats itself."""
    initializer = getattr(layer, f"{variable.name}_initializer", None)
    is_stock = type(initializer).__module__.startswith("keras.")
    repeats = isinstance(getattr(initializer, "seed", 0), int)
    # These layers do more to the result, or pass their initializer more than a shape.
    is_adjusted = isinstance(layer, keras.layers.EinsumDense) and variable.name == "kernel"
    is_adjusted |= getattr(layer, "unit_forget_bias", False) and variable.name == "bias"
    is_adjusted |= "float" not in variable.dtype  # It was quantised.
    if initializer is None or not (is_stock and repeats) or is_adjusted:
        return None
    return initializer(tuple(variable.shape), dtype=variable.dtype)


def _follow_moves(
    model: keras.Layer, before: Nest, after: Nest, moves: np.ndarray, sizes: np.ndarray
) -> list[ColumnUse]:
    """A move that arrives whole at an affine layer is undone there, to see what else it does."""
    channels: list[set[Channel]] = [set() for _ in moves]
    has_other_uses = np.zeros(len(moves), bool)

    def has_rows(values: np.ndarray) -> bool:
        return len(moves) == 1 or values.shape[:1] == moves.shape

    def undo(layer: keras.Layer, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if old.shape != new.shape or not has_rows(old):
            return new
        tolerances = 1e-3 * moves + rounding_of(layer) * sizes
        change = (new - old).reshape(len(moves), -1)
        is_whole = np.abs(change - moves[:, None]) <= tolerances[:, None]
        is_whole &= is_affine(layer) & (change != 0)
        for row in np.flatnonzero(is_whole.any(axis=1)):
            reached = _by_channel(layer, is_whole[row].reshape(-1, *old.shape[1:])).any(axis=0)
            channels[row] |= {(layer, index) for index in np.flatnonzero(reached).tolist()}
        new = np.where(is_whole.reshape(old.shape), old, new)
        has_other_uses[:] |= _rows_that_differ(old, new, len(moves))
        return new

    for old, new in zip(*_run_both(model, before, after, undo), strict=True):
        if has_rows(old):
            has_other_uses |= _rows_that_differ(old, new, len(moves))
    return list(map(ColumnUse, channels, has_other_uses.tolist()))


def _record_calls(
    model: keras.Layer, x: Nest, zeroed: Sequence[keras.Variable] = ()
) -> tuple[list[tuple[keras.Layer, np.ndarray]], list[np.ndarray]]:
    """Each watched layer and its input, in the order of the calls, and the heads."""
    calls = []

    def record(layer: keras.Layer, inputs: np.ndarray) -> np.ndarray:
        calls.append((layer, inputs))
        return inputs

    return calls, heads(model, x, zeroed=zeroed, edit=_watching(record))


def _run_both(
    model: keras.Layer,
    before: Nest,
    after: Nest,
    choose: Callable[[keras.Layer, np.ndarray, np.ndarray], np.ndarray],
    zeroed: Sequence[keras.Variable] = (),
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The heads for two inputs. In the second pass a layer gets `choose(layer, old, new)`."""
    calls, first = _record_calls(model, before, zeroed)

    def replay(layer: keras.Layer, new: np.ndarray) -> np.ndarray:
        return choose(layer, calls.pop(0)[1] if calls else new, new)

    return first, heads(model, after, zeroed=zeroed, edit=_watching(replay))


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


def _shapes(nest: Nest) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in arrays.leaves(nest)]


def _is_one_row(example: Nest) -> bool:
    return all(len(leaf) == 1 for leaf in arrays.leaves(example))


def _watching(watch: Callable[[keras.Layer, np.ndarray], np.ndarray]) -> _Edit:
    """Each layer that might rely on the units of its first input gets `watch(layer, input)`."""

    def edit(original: keras.Layer, copy: keras.Layer) -> None:
        def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Nest:
            first: Any = arguments[0] if arguments else None
            if ops.is_tensor(first) and ops.has_value(first) and _is_numeric(first):
                values = _as_numbers(first)
                if (changed := watch(original, values)) is not values:
                    arguments = ops.namespace().cast(changed, first.dtype), *arguments[1:]
            return type(layer).call(layer, *arguments, **options)

        # Augmentation acts only in training, where it needs to know the range of the pixels.
        augments = hasattr(copy, "value_range") or isinstance(copy, keras.layers.GaussianNoise)
        if augments or is_affine(copy) or keras_internals.own_weights(copy):
            vars(copy)["call"] = types.MethodType(call, copy)

    return edit


def _nudging(target: keras.Layer, nudge: float) -> _Edit:
    """The layer `target` adds `nudge` to its result, before any activation."""
    target = target.layer if isinstance(target, keras.layers.TimeDistributed) else target

    def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Nest:
        results = type(layer).call(layer, *arguments, **options)
        return keras.tree.map_structure(lambda each: each + ops.cast(nudge, each.dtype), results)

    def edit(original: keras.Layer, copy: keras.Layer) -> None:
        if original is target and _has_kernel(copy):
            activation = copy.activation or (lambda values: values)
            vars(copy)["activation"] = lambda values: activation(values + nudge)
        elif original is target:
            vars(copy)["call"] = types.MethodType(call, copy)

    return edit


def _has_kernel(layer: keras.Layer) -> bool:
    """Dense and convolutional layers end with their activation; recurrent ones do not."""
    is_recurrent = isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")
    has_parts = hasattr(layer, "activation") and hasattr(layer, "bias")
    return has_parts and not is_recurrent


def _computes_outputs(layer: keras.Layer) -> bool:
    """`LearnedScale` and `LearnedOutputs` do not: they only append columns."""
    appends = type(layer).__module__.startswith("tfp_bdl.") and not _has_kernel(layer)
    return bool(layer.trainable_weights) and not appends and not isinstance(layer, keras.Model)


def _is_numeric(tensor: Tensor) -> bool:
    return "float" in ops.dtype_of(tensor) or "int" in ops.dtype_of(tensor)


def _as_numbers(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor).astype(np.float64)
