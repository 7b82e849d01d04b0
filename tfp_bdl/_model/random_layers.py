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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, noise, ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._keras import keras_internals

# MERGED one_draw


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


def find_random_layers(model: keras.Layer) -> list[RandomLayer]:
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


# MERGED own_noise:
# Noise that a model draws for itself in inference, as a VAE does for its latent variable.
#
# It is no doubt about the weights, so a prediction averages over it. It follows from a key of its
# own, which is the last two words of a draw's key.


# Keras's seed generators fold their number into the key from here on, clear of our own layers.
_FIRST_GENERATOR = 2**31
_FEWEST_COMPONENTS = 256
_SAMPLES_PER_MEAN = 32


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
        return ops.cast(seed // 2, compiling.WORDS)


def keys_of_mixture(positions: Sequence[int], num_draws: int) -> np.ndarray:
    """`[repeats, positions, 2]`, all different. Few draws are repeated, to fill the mixture."""
    repeats = range(-(-_FEWEST_COMPONENTS // num_draws))
    return np.array(
        [[(repeat, position) for position in positions] for repeat in repeats], "uint32"
    )


def common_keys(count: int) -> np.ndarray:
    """`[samples, count, 2]`. All draws get the same noise, so their means differ only by them."""
    samples = range(_SAMPLES_PER_MEAN)
    return np.array([[(2**31, sample)] * count for sample in samples], "uint32")


def by_example(run: Callable[[Nest], Nest], x: Nest) -> Nest:
    """As `run(x)`, but each example is a batch of its own, and so gets the same noise."""
    layout: list[Nest] = []

    def of_one(parts: list[Tensor]) -> list[Tensor]:
        layout[:] = [run(_refilled(x, parts))]
        return [ops.squeeze(each, 0) for each in arrays.leaves(layout[0])]

    parts = arrays.leaves(x)
    if all(map(ops.has_value, parts)):  # The model may not be traceable.
        rows = [of_one([part[i : i + 1] for part in parts]) for i in range(len(parts[0]))]
        found = list(map(ops.stack, zip(*rows, strict=True)))
    else:
        found = compiling.map_examples(of_one, parts)
    return _refilled(layout[0], found)


def _refilled(nest: Nest, leaves: Sequence[Tensor]) -> Nest:
    remaining = iter(leaves)
    return keras.tree.map_structure(lambda old: None if old is None else next(remaining), nest)
