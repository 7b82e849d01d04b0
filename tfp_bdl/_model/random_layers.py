"""The randomness in a model, made a function of a key: random layers, dropout and its own noise.

A draw is one function: the same weights, mask or path for every input, whatever the batch size.
Fixing them is called holding the draw. Inside `holding(layers, key)` each `RandomLayer` of a model
has a key of its own, and takes all its randomness from that key, through `noise`. For Monte Carlo
dropout (Gal & Ghahramani 2016), `HeldDropout` replaces Keras's dropout in a shallow copy.

A model may also draw noise of its own in inference, as a VAE does for its latent variable. That is
not uncertainty about the weights, so a prediction averages over it. It follows from the last two
words of a draw's key.
"""

import contextlib
import contextvars
import math
import random
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import keras
import numpy as np
from keras import layers
from scipy import special

from tfp_bdl._backend import compiling, noise, ops
from tfp_bdl._base import Tensor, warn
from tfp_bdl._keras import keras_internals

# Which dropout acts in inference: none, that of Dropout layers alone (True), or also that inside
# recurrent and attention layers. Stores hold draws of all three kinds.
DropoutScope: TypeAlias = bool | Literal["all"]

_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
_STOCK_DROPOUT = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout, *_SPATIAL)
_SELU_FLOOR = -1.7580993408473766
_MOST_KEYS = 2**20  # Of an attention layer.
# Keras's seed generators fold their number into the key from here on, clear of our own layers.
_FIRST_GENERATOR = 2**31
_FEWEST_COMPONENTS = 256
_SAMPLES_PER_MEAN = 32


# The key of the draw being held, and each random layer's position, by the layer's token.
_hold: contextvars.ContextVar[tuple[Tensor, dict[object, int]]] = contextvars.ContextVar("hold")


class RandomLayer(keras.Layer):
    """A layer that is a random function, and can be held at one draw."""

    # If the layer reports a failure as NaN where it cannot raise, the text of that error.
    meaning_of_nan: str | None = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._token = object()  # Its shallow copies share it.

    def _held_key(self) -> Tensor | None:
        """This layer's `noise` key in the draw being held, or None if it is to sample afresh.

        With a key, `call` must change no state, and no example's output may depend on the rest of
        its batch. A layer that one pass calls twice gets the same key, as shared weights need.
        """
        key, positions = _hold.get((None, {}))
        return noise.fold_in(key, positions[self._token]) if self._token in positions else None


def find_random_layers(model: keras.Layer) -> list[RandomLayer]:
    return [layer for layer in keras_internals.all_layers(model) if isinstance(layer, RandomLayer)]


def is_random(model: keras.Layer) -> bool:
    """Whether the model has a variational layer, or a seed generator as Dropout does."""
    # A recurrent cell has a generator even if it drops nothing.
    cells = [each for each in keras_internals.all_layers(model) if hasattr(each, "state_size")]
    idle = sum(
        len(cell.variables) - len(cell.weights)
        for cell in cells
        if getattr(cell, "dropout", None) == getattr(cell, "recurrent_dropout", None) == 0
        if len(keras_internals.all_layers(cell)) == 1
    )
    return len(model.variables) - idle > len(model.weights) or bool(find_random_layers(model))


@contextlib.contextmanager
def holding(held: Sequence[RandomLayer], key: Tensor) -> Iterator[None]:
    """Holds the draw that `key`, a `uint32[2]`, determines. Enter it for each forward pass.

    It acts when a layer's Python code runs, so enter it inside the function that is traced.
    """
    # Positions, unlike names or seeds, are distinct and survive saving.
    positions = {layer._token: index for index, layer in enumerate(held)}  # noqa: SLF001
    token = _hold.set((key, positions))
    try:
        yield
    finally:
        _hold.reset(token)


def dropout_scope(model: keras.Layer, *, is_asked_for: bool) -> DropoutScope:
    """Which of a model's dropout `Posterior.from_model` draws from.

    It refuses a model without dropout, and one whose dropout cannot all be held, unless the user
    has asked for dropout.
    """
    found = keras_internals.all_layers(model)
    holders = list(filter(_can_hold, found))
    held = {inner for each in holders for inner in keras_internals.all_layers(each)}
    missed = [layer.name for layer in found if layer not in held and _drops_in_its_own_way(layer)]
    left_out = (
        f"The dropout of {missed} is no part of the draws: only that of Keras's own layers is, and "
        "a cell's only if a recurrent layer runs it directly."
    )
    has_inner = bool(holders) or any(map(_attends_with_dropout, found))
    if not has_inner and not any(map(_is_stock_dropout, found)):
        raise ValueError(
            "`model` must have a variational layer or Keras's dropout to draw from. For a member "
            "of an ensemble, pass `num_draws=1`. "
            + (left_out if missed else "Received: a deterministic model")
        )
    if missed and not is_asked_for:
        raise ValueError(f"{left_out} Use those layers, or pass `dropout=True` to go without it.")
    if missed:
        warn(left_out)
    return "all" if has_inner else True


def with_held_dropout(
    model: keras.Layer, scope: DropoutScope
) -> tuple[keras.Layer, list["HeldDropout"]]:
    """A copy with `HeldDropout` for each dropout layer, at any depth. It shares the variables.

    The list has those inside recurrent and attention layers, which are not among its layers.
    """
    attention = filter(_attends_with_dropout, keras_internals.all_layers(model))
    of_scores = {inner for each in attention for inner in keras_internals.all_layers(each)}

    def replacement(old: keras.Layer) -> keras.Layer | None:
        if not _is_stock_dropout(old):
            return None
        is_of_scores = scope == "all" and old in of_scores
        return _HeldScoreDropout(old) if is_of_scores else HeldDropout(old)

    copy = keras_internals.shallow_copy(model, replacement)
    if scope is True:  # Holding the inner dropout too would change the draws that stores hold.
        return copy, []
    found = keras_internals.all_layers(copy)
    return copy, [_hold_inner_dropout(each) for each in found if each.built and _can_hold(each)]


class _Calls(threading.local):
    """What a dropout layer has done in the present pass.

    Attributes:
        acted: Whether it acted, for each call so far.
        num_masks: The masks so far, used or not. Each has a key of its own.
        is_rehearsal: Whether the pass is run only to find `acted`, and so needs no masks.
    """

    def __init__(self) -> None:
        self.start([])

    def start(self, forced: Sequence[bool], *, is_rehearsal: bool = False) -> None:
        """`forced` says which calls act even in inference. Its last entry serves later calls."""
        self._forced, self.is_rehearsal = forced or [False], is_rehearsal
        self.acted, self.num_masks = list[bool](), 0

    def acts(self, *, training: bool) -> bool:
        self.acted.append(training or self._forced[min(len(self.acted), len(self._forced) - 1)])
        return self.acted[-1]


class HeldDropout(RandomLayer):
    """Does what a stock dropout layer does in training, with one mask for all examples.

    It acts where it is called with `training=True`, and where its `calls` say so.
    """

    def __init__(self, stock: keras.Layer) -> None:
        super().__init__(name=stock.name, dtype=stock.dtype_policy)
        self.rate, self._kind = stock.rate, type(stock)
        self._noise_shape = getattr(stock, "noise_shape", None)
        self._has_channels_first = getattr(stock, "data_format", None) == "channels_first"
        self.supports_masking = True
        self.built = True
        self.calls = _Calls()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A model's `call` may ask which of its layers are dropout."""
        return vars(self).get("_kind", HeldDropout)

    @compiling.without_autograph
    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        if self.calls.acts(training=bool(training)):
            return self.dropped(inputs, self.rate)
        self.calls.num_masks += 1
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def dropped(self, inputs: Tensor, rate: float) -> Tensor:
        """The inputs under the next mask of the draw."""
        if self.calls.is_rehearsal:
            return inputs
        self.calls.num_masks += 1
        normals = self._normals(inputs, noise.fold_in(self._held_key(), self.calls.num_masks))
        if self._kind is layers.GaussianDropout:
            return inputs * ops.cast(1 + math.sqrt(rate / (1 - rate)) * normals, inputs.dtype)
        is_kept = normals >= float(special.ndtri(rate))
        if self._kind is layers.AlphaDropout:
            gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
            return gain * (ops.where(is_kept, inputs, _SELU_FLOOR) - _SELU_FLOOR * rate)
        return ops.where(is_kept, inputs / (1 - rate) if rate < 1 else inputs, 0)

    def _normals(self, inputs: Tensor, key: Tensor) -> Tensor:
        return noise.normal(self._mask_shape(inputs), key)

    def _mask_shape(self, inputs: Tensor) -> list[Any]:
        """The shape for one example."""
        rank, shape = inputs.ndim, ops.shape(inputs)
        if self._kind in _SPATIAL:
            channels = 1 if self._has_channels_first else rank - 1
            return [shape[axis] if axis == channels else 1 for axis in range(1, rank)]
        given = self._noise_shape or [None] * rank
        given = [*[1] * (rank - len(given)), *given]
        return [given[axis] or shape[axis] for axis in range(1, rank)]


class _HeldScoreDropout(HeldDropout):
    """For attention scores, `[examples, ..., queries, keys]`. Padding does not shift its mask."""

    def _normals(self, inputs: Tensor, key: Tensor) -> Tensor:
        if inputs.ndim > 4:
            return super()._normals(inputs, key)
        *heads, queries, keys = map(ops.namespace(inputs).arange, ops.shape(inputs)[1:])
        places = keys + (_MOST_KEYS * heads[0][:, None, None] if heads else 0)
        return noise.normal_at(ops.cast(places, "uint32"), key, queries[:, None], "float32")


def seeds_for(generators: Sequence[keras.Variable], key: Tensor) -> list[Tensor]:
    """A state for each of a model's seed generators."""
    return [
        ops.cast(noise.fold_in(key, number) // 2, generator.dtype)
        for number, generator in enumerate(generators, _FIRST_GENERATOR)
    ]


class KeyedGenerator:
    """Takes the place of the generator that `keras.random` uses where it is given no seed."""

    def __init__(self, key: Tensor) -> None:
        self._key, self.count = key, 0

    def next(self, ordered: bool = True) -> Tensor:
        self.count += 1
        seed = noise.fold_in(self._key, _FIRST_GENERATOR - self.count)
        return ops.cast(seed // 2, compiling.KEY_DTYPE)


def keys_of_mixture(positions: Sequence[int], num_draws: int) -> np.ndarray:
    """Keys for a model's own noise, `[repeats, positions, 2]`, all different.

    A posterior with few draws runs each several times, so that its mixture has enough components.
    """
    repeats = range(math.ceil(_FEWEST_COMPONENTS / num_draws))
    return np.array(
        [[(repeat, position) for position in positions] for repeat in repeats], "uint32"
    )


def common_keys(count: int) -> np.ndarray:
    """Keys for a model's own noise, `[samples, count, 2]`, the same for all `count` draws.

    The draws' means then differ only through their weights.
    """
    samples = range(_SAMPLES_PER_MEAN)
    return np.array([[(2**31, sample)] * count for sample in samples], "uint32")


def derive_seed(seed: int, index: int) -> int:
    """A seed that is independent of those from other seeds and other indices."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


@contextlib.contextmanager
def global_seeds(seed: int) -> Iterator[None]:
    """Seeds the construction of a model, and leaves the global generators as they were.

    Keras's initializers take their default seeds from `random`, and a user's code may use NumPy.
    """
    before = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])  # noqa: NPY002


def _is_stock_dropout(layer: keras.Layer) -> bool:
    return type(layer) in _STOCK_DROPOUT and layer.rate > 0


def _drops_in_its_own_way(layer: keras.Layer) -> bool:
    is_subclass = isinstance(layer, _STOCK_DROPOUT) and type(layer) not in _STOCK_DROPOUT
    return is_subclass or _has_inner_dropout(layer)


def _has_inner_dropout(layer: keras.Layer) -> bool:
    """Whether it is a recurrent layer, a cell or an `Attention` with a rate above zero."""
    if isinstance(layer, layers.RNN):
        return any(map(_has_inner_dropout, _cells_of(layer)))
    rates = [getattr(layer, name, None) for name in ("dropout", "recurrent_dropout")]
    has_own = isinstance(layer, layers.Attention) or hasattr(layer, "state_size")
    return has_own and any(isinstance(rate, float) and rate > 0 for rate in rates)


def _can_hold(layer: keras.Layer) -> bool:
    """Whether it has inner dropout, and that is done by Keras's own code."""
    if not _has_inner_dropout(layer):
        return False
    if isinstance(layer, layers.RNN):  # In a user's cell, `training=True` might do more than drop.
        return all(type(cell).__module__.startswith("keras.") for cell in _cells_of(layer))
    return isinstance(layer, layers.Attention) and keras_internals.has_stock_scores(layer)


def _attends_with_dropout(layer: keras.Layer) -> bool:
    """Whether it is attention with a Dropout layer of its own."""
    kinds = layers.MultiHeadAttention | layers.GroupQueryAttention
    return isinstance(layer, kinds) and layer.dropout > 0


def _hold_inner_dropout(layer: keras.Layer) -> HeldDropout:
    """Gives a recurrent or attention layer's copy a `HeldDropout`, and a method that uses it."""
    if isinstance(layer, layers.RNN):
        held = HeldDropout(layers.Dropout(0.0, seed=0, name="cells", dtype=layer.dtype_policy))
        vars(layer)["inner_loop"] = types.MethodType(_inner_loop, layer)
    else:
        stock = layers.Dropout(layer.dropout, seed=0, name="scores", dtype=layer.dtype_policy)
        held = _HeldScoreDropout(stock)
        keras_internals.drop_scores_with(layer, _drop_scores)
    vars(layer)["held_dropout"] = held
    return held


def _cells_of(layer: keras.Layer) -> list[keras.Layer]:
    cell = layer.cell
    return list(cell.cells) if isinstance(cell, layers.StackedRNNCells) else [cell]


def _inner_loop(layer: keras.Layer, *args: Any, training: Any = False, **kwargs: Any) -> Any:
    """Each mask serves all the steps, as in training (Gal & Ghahramani 2016), and all examples."""
    held = layer.held_dropout

    def masks_like(stock: list[Tensor], rate: float) -> list[Tensor]:
        ones = ops.namespace(stock).ones([1, len(stock), *ops.shape(stock[0])[1:]], stock[0].dtype)
        return ops.unstack(held.dropped(ones, rate), len(stock), 1)

    if acts := held.calls.acts(training=bool(training)):
        for cell in _cells_of(layer):
            keras_internals.replace_dropout_masks(cell, masks_like)
    with keras_internals.keeping_training_mode():
        return type(layer).inner_loop(layer, *args, training=acts, **kwargs)


def _drop_scores(layer: keras.Layer, scores: Tensor, training: Any) -> Tensor:
    return layer.held_dropout.call(scores, training)
