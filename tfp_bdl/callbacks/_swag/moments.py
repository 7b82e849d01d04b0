"""The running moments of a vector of weights, and the Gaussian that they define."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    """An update makes new ones, so a posterior does not follow later training.

    Attributes:
        positions: Of the weights in the model. Here they are laid end to end.
        squares: The sum of the squared distances from the mean.
        deviations: The latest iterates, each less the mean as it was with that one in it.
    """

    positions: Sequence[int]
    count: int
    mean: np.ndarray
    squares: np.ndarray
    deviations: tuple[np.ndarray, ...] = ()

    @classmethod
    def empty(cls, positions: Sequence[int]) -> Self:
        return cls(positions, 0, np.zeros(()), np.zeros(()))

    def including(self, iterate: np.ndarray, rank: int) -> Self:
        """By Welford's update: the mean square less the squared mean would lose the variance."""
        before = iterate.astype(np.float64) - self.mean
        mean = self.mean + before / (self.count + 1)
        after = iterate - mean
        deviations = (*self.deviations, after.astype(iterate.dtype))[-rank:]
        return type(self)(
            self.positions, self.count + 1, mean, self.squares + before * after, deviations
        )

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Less the mean. The covariance is half the diagonal one, plus half the low-rank one."""
        total = np.sqrt(self.squares / self.count) * rng.standard_normal(self.mean.shape)
        factors = rng.standard_normal(len(self.deviations)) / np.sqrt(len(self.deviations) - 1)
        for factor, deviation in zip(factors.tolist(), self.deviations, strict=True):
            total += factor * deviation
        return total / np.sqrt(2)
