"""Independent draws of a Gaussian over the weights, made anew each time that they are read."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tfp_bdl.posterior._sources.source import Chain, Record, Source, Values


class Spread(Protocol):
    """A zero-mean Gaussian over some of the weights, laid end to end."""

    @property
    def positions(self) -> Sequence[int]: ...

    def draw(self, rng: np.random.Generator) -> np.ndarray: ...


class GaussianDraws(Source):
    """About the weights in `chain.shared`.

    Attributes:
        extras: For each draw, any other weights of its own, such as BatchNorm's statistics.
    """

    def __init__(self, chain: Chain, spreads: Sequence[Spread], num_draws: int, seed: int) -> None:
        super().__init__(chain, [Record()] * num_draws, is_markov=False)
        self._spreads, self._seed = spreads, seed
        self.extras: dict[int, Values] = {}

    def read(self, index: int) -> Values:
        rng, values = np.random.default_rng([self._seed, index]), dict(self.extras.get(index, {}))
        for spread in self._spreads:
            for i, own in by_position(spread.draw(rng), spread.positions, self.chain).items():
                mean = self.chain.shared[i]
                values[i] = np.asarray(mean + own, mean.dtype)
        return values


def by_position(vector: np.ndarray, positions: Sequence[int], chain: Chain) -> Values:
    """Some of the chain's weights in their own shapes, from where they are laid end to end."""
    shapes = [tuple(chain.function.variables[i].shape) for i in positions]
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return dict(zip(positions, map(np.reshape, parts, shapes), strict=True))
