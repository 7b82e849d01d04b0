"""Holding the dropout that recurrent and attention layers do for themselves.

The layers are those of a shallow copy. Each gets a `HeldDropout`, and a method that uses it.
"""

import types
from typing import Any

import keras
from keras import layers

from tfp_bdl._backend import keras_internals, ops
from tfp_bdl._base.types import Tensor
from tfp_bdl._model.held_dropout import HeldDropout
from tfp_bdl._numerics import noise

_RATES = ("dropout", "recurrent_dropout")
_MOST_KEYS = 2**20


class _HeldScoreDropout(HeldDropout):
    """For attention scores, `[examples, ..., queries, keys]`. Padding does not shift its mask."""

    def _standard(self, inputs: Tensor, key: Tensor) -> Tensor:
        if inputs.ndim > 4:
            return super()._standard(inputs, key)
        *heads, queries, keys = (ops.beside(inputs).arange(size) for size in ops.shape(inputs)[1:])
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
        ones = ops.beside(stock).ones([1, len(stock), *ops.shape(stock[0])[1:]], stock[0].dtype)
        return ops.unstack(held.dropped(ones, rate), len(stock), 1)

    if acts := held.calls.acts(training=bool(training)):
        for cell in cells_of(layer):
            keras_internals.replace_dropout_masks(cell, masks_like)
    with keras_internals.keeping_training_mode():
        return type(layer).inner_loop(layer, *args, training=acts, **kwargs)


def _drop_scores(layer: keras.Layer, scores: Tensor, training: Any) -> Tensor:
    return layer.held_dropout.call(scores, training)
