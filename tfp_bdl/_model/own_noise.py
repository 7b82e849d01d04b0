"""Noise that a model draws for itself in inference, as a VAE does for its latent variable.

It is no doubt about the weights, so a prediction averages over it. It follows from a key of its
own, which is the last two words of a draw's key.
"""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, vectorizing
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._numerics import noise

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
        found = vectorizing.map_examples(of_one, parts)
    return _refilled(layout[0], found)


def _refilled(nest: Nest, leaves: Sequence[Tensor]) -> Nest:
    remaining = iter(leaves)
    return keras.tree.map_structure(lambda old: None if old is None else next(remaining), nest)
