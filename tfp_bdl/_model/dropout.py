"""A model's copy with fixed dropout masks, as for Monte Carlo dropout (Gal & Ghahramani 2016)."""

import math
import threading
import types
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import keras
from keras import layers
from scipy import special

from tfp_bdl._backend import compiling, noise, ops
from tfp_bdl._base import Tensor, warn
from tfp_bdl._keras import keras_internals
from tfp_bdl._model.random_layers import RandomLayer

# MERGED held_dropout:
# A dropout layer whose mask is that of the draw being held.


_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
KNOWN = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout, *_SPATIAL)
_SELU_FLOOR = -1.7580993408473766


class _Calls(threading.local):
    """Counts a layer's calls in one pass, and notes in which of them it acted."""

    def __init__(self) -> None:
        self.start([])

    def start(self, forced: Sequence[bool]) -> None:
        """`forced` has the calls that act even in inference; the last stands for any more."""
        self._forced, self.acted = forced or [False], list[bool]()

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

    @compiling.as_written
    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        key = self._held_key(per_call=True)
        acts = self.calls.acts(training=bool(training))
        return self._dropped(inputs, self.rate, key) if acts else inputs

    def dropped(self, inputs: Tensor, rate: float) -> Tensor:
        """With a mask of its own, whether or not the layer acts."""
        return self._dropped(inputs, rate, self._held_key(per_call=True))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _dropped(self, inputs: Tensor, rate: float, key: Tensor) -> Tensor:
        standard = self._standard(inputs, key)
        if self._kind is layers.GaussianDropout:
            return inputs * ops.cast(1 + math.sqrt(rate / (1 - rate)) * standard, inputs.dtype)
        is_kept = standard >= float(special.ndtri(rate))
        if self._kind is layers.AlphaDropout:
            gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
            return gain * (ops.where(is_kept, inputs, _SELU_FLOOR) - _SELU_FLOOR * rate)
        return ops.where(is_kept, inputs / (1 - rate) if rate < 1 else inputs, 0)

    def _standard(self, inputs: Tensor, key: Tensor) -> Tensor:
        return noise.normal(self._mask_shape(inputs), key)

    def _mask_shape(self, inputs: Tensor) -> list[Any]:
        """Without the examples' axis."""
        rank, shape = inputs.ndim, ops.shape(inputs)
        if self._kind in _SPATIAL:
            channels = 1 if self._has_channels_first else rank - 1
            return [shape[axis] if axis == channels else 1 for axis in range(1, rank)]
        given = self._noise_shape or [None] * rank
        given = [*[1] * (rank - len(given)), *given]
        return [given[axis] or shape[axis] for axis in range(1, rank)]


# MERGED inner_dropout:
# Holding the dropout that recurrent and attention layers do for themselves.
#
# The layers are those of a shallow copy. Each gets a `HeldDropout`, and a method that uses it.


_RATES = ("dropout", "recurrent_dropout")
_MOST_KEYS = 2**20


class _HeldScoreDropout(HeldDropout):
    """For attention scores, `[examples, ..., queries, keys]`. Padding does not shift its mask."""

    def _standard(self, inputs: Tensor, key: Tensor) -> Tensor:
        if inputs.ndim > 4:
            return super()._standard(inputs, key)
        *heads, queries, keys = (
            ops.namespace(inputs).arange(size) for size in ops.shape(inputs)[1:]
        )
        places = keys + (_MOST_KEYS * heads[0][:, None, None] if heads else 0)
        return noise.normal_at(ops.cast(places, "uint32"), key, queries[:, None], "float32")


def can_hold(layer: keras.Layer) -> bool:
    """Whether it drops something out, in a way that is known."""
    if isinstance(layer, layers.RNN):
        return drops(layer) and all(map(_is_stock, cells_of(layer)))
    return (
        isinstance(layer, layers.Attention)
        and drops(layer)
        and keras_internals.has_stock_scores(layer)
    )


def drops(layer: keras.Layer) -> bool:
    """Whether it is a recurrent layer, a cell or an `Attention` with a rate above zero."""
    if isinstance(layer, layers.RNN):
        return any(map(drops, cells_of(layer)))
    rates = [getattr(layer, name, None) for name in _RATES]
    has_own = isinstance(layer, layers.Attention) or hasattr(layer, "state_size")
    return has_own and any(isinstance(rate, float) and rate > 0 for rate in rates)


def attends_with_dropout(layer: keras.Layer) -> bool:
    """Whether it is attention with a Dropout layer of its own."""
    kinds = layers.MultiHeadAttention | layers.GroupQueryAttention
    return isinstance(layer, kinds) and layer.dropout > 0


def held_for_scores(stock: keras.Layer) -> HeldDropout:
    return _HeldScoreDropout(stock)


def hold(layer: keras.Layer) -> HeldDropout:
    if isinstance(layer, layers.RNN):
        held = HeldDropout(layers.Dropout(0.0, seed=0, name="cells", dtype=layer.dtype_policy))
        vars(layer)["inner_loop"] = types.MethodType(_inner_loop, layer)
    else:
        stock = layers.Dropout(layer.dropout, seed=0, name="scores", dtype=layer.dtype_policy)
        held = _HeldScoreDropout(stock)
        keras_internals.drop_scores_with(layer, _drop_scores)
    vars(layer)["held_dropout"] = held
    return held


def cells_of(layer: keras.Layer) -> list[keras.Layer]:
    cell = layer.cell
    return list(cell.cells) if isinstance(cell, layers.StackedRNNCells) else [cell]


def _is_stock(cell: keras.Layer) -> bool:
    """In another, `training=True` might do more than drop."""
    return type(cell).__module__.startswith("keras.")


def _inner_loop(layer: keras.Layer, *args: Any, training: Any = False, **kwargs: Any) -> Any:
    """Each mask serves all the steps, as in training (Gal & Ghahramani 2016), and all examples."""
    held = layer.held_dropout

    def masks_like(stock: list[Tensor], rate: float) -> list[Tensor]:
        ones = ops.namespace(stock).ones([1, len(stock), *ops.shape(stock[0])[1:]], stock[0].dtype)
        return ops.unstack(held.dropped(ones, rate), len(stock), 1)

    if acts := held.calls.acts(training=bool(training)):
        for cell in cells_of(layer):
            keras_internals.replace_dropout_masks(cell, masks_like)
    with keras_internals.keeping_training_mode():
        return type(layer).inner_loop(layer, *args, training=acts, **kwargs)


def _drop_scores(layer: keras.Layer, scores: Tensor, training: Any) -> Tensor:
    return layer.held_dropout.call(scores, training)


# MERGED mc_dropout


# Which dropout acts in inference. True is that of Dropout layers alone; stores hold such draws.
Scope: TypeAlias = bool | Literal["all"]


def substituted(model: keras.Layer, scope: Scope) -> tuple[keras.Layer, list[HeldDropout]]:
    """A copy with `HeldDropout` for each dropout layer, at any depth. It shares the variables.

    The list has those inside recurrent and attention layers, which are not among its layers.
    """
    attention = filter(attends_with_dropout, keras_internals.all_layers(model))
    of_scores = {inner for each in attention for inner in keras_internals.all_layers(each)}

    def replacement(old: keras.Layer) -> keras.Layer | None:
        if not _drops(old):
            return None
        is_of_scores = scope == "all" and old in of_scores
        return held_for_scores(old) if is_of_scores else HeldDropout(old)

    copy = keras_internals.shallow_copy(model, replacement)
    layers = [e for e in keras_internals.all_layers(copy) if e.built and can_hold(e)]
    # Under the scope True, holding these would change the draws that stores hold.
    return copy, [] if scope is True else list(map(hold, layers))


def dropout_scope(model: keras.Layer, *, is_asked_for: bool) -> Scope:
    """Refuses a model with nothing to substitute. Dropout that is left out must be asked for."""
    found = keras_internals.all_layers(model)
    holders = list(filter(can_hold, found))
    held = {inner for each in holders for inner in keras_internals.all_layers(each)}
    missed = [layer.name for layer in found if layer not in held and _drops_in_its_own_way(layer)]
    left_out = (
        f"The dropout of {missed} is no part of the draws: only that of Keras's own layers is, and "
        "a cell's only if a recurrent layer runs it directly."
    )
    has_inner = bool(holders) or any(map(attends_with_dropout, found))
    if not has_inner and not any(map(_drops, found)):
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


def _drops(layer: keras.Layer) -> bool:
    return type(layer) in KNOWN and layer.rate > 0


def _drops_in_its_own_way(layer: keras.Layer) -> bool:
    is_subclass = isinstance(layer, KNOWN) and type(layer) not in KNOWN
    return is_subclass or drops(layer)
