"""Fixing a model's random layers at one draw, which is called holding the draw.

A draw is one function: the same weights, mask or path for every input, whatever the batch size.
Inside `holding(layers, key)` each `RandomLayer` of a model has a key of its own, and takes all its
randomness from that key, through `noise`. So the caller need not know which kinds of random
layer the model has.
"""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tfp_bdl._backend import keras_internals
from tfp_bdl._base.types import Tensor
from tfp_bdl._numerics import noise


@dataclasses.dataclass(frozen=True)
class Hold:
    key: Tensor
    positions: dict[object, int]  # By the layer's token.
    calls: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


_hold: contextvars.ContextVar[Hold | None] = contextvars.ContextVar("hold", default=None)


class RandomLayer(keras.Layer):
    """A layer that is a random function, and can be held at one draw."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._token = object()  # Its shallow copies share it.

    def _held_key(self, *, per_call: bool = False) -> Tensor | None:
        """This layer's `noise` key in the draw being held, or None if it is to sample afresh.

        With a key, `call` must change no state, and no example's output may depend on the rest of
        its batch. A layer that one pass calls twice gets the same key, as shared weights need; with
        `per_call` it gets another, as dropout masks need.
        """
        hold = _hold.get()
        if hold is None or self._token not in hold.positions:
            return None
        position = hold.positions[self._token]
        hold.calls[position] += 1
        key = noise.fold_in(hold.key, position)
        return noise.fold_in(key, hold.calls[position]) if per_call else key


def random_layers(model: keras.Layer) -> list[RandomLayer]:
    return [layer for layer in keras_internals.all_layers(model) if isinstance(layer, RandomLayer)]


@contextlib.contextmanager
def holding(layers: Sequence[RandomLayer], key: Tensor) -> Iterator[None]:
    """Holds the draw that `key`, a `uint32[2]`, determines. Enter it for each forward pass.

    It acts when a layer's Python code runs, so enter it inside the function that is traced.
    """
    # Positions, unlike names or seeds, are distinct and survive saving.
    hold = Hold(key, {layer._token: index for index, layer in enumerate(layers)})  # noqa: SLF001
    token = _hold.set(hold)
    try:
        yield
    finally:
        _hold.reset(token)
