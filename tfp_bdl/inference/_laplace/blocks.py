"""The curvature, block by block, in its eigenbasis and in units of the prior's scales."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from scipy import linalg

# The prior's standard deviations of the weights at some positions, laid end to end.
Scales = Callable[[Sequence[int]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Block:
    """The weights at `positions`, laid end to end, are `scales * (left @ z @ right.T).ravel()`.

    The curvature is diagonal in z, with the `eigenvalues`. A basis of None is the identity.
    """

    positions: Sequence[int]
    scales: np.ndarray
    eigenvalues: np.ndarray
    left: np.ndarray | None = None
    right: np.ndarray | None = None

    @classmethod
    def diagonal(cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray) -> Self:
        own = scales(positions)
        return cls(positions, own, _finite(np.ravel(curvature)).clip(0) * own**2)

    @classmethod
    def full(cls, positions: Sequence[int], scales: Scales, curvature: np.ndarray) -> Self:
        own = scales(positions)
        return cls(positions, own, *_eigen(own[:, np.newaxis] * curvature * own))

    @classmethod
    def kronecker(
        cls, positions: Sequence[int], scales: Scales, inputs: np.ndarray, outputs: np.ndarray
    ) -> Self:
        own = scales(positions).reshape(len(inputs), len(outputs))
        rows, columns = own[:, :1], own[:1] / own[0, 0]
        if not np.allclose(own, rows * columns, rtol=1e-6, atol=0):
            raise ValueError(
                "Under a Kronecker curvature the prior's scale may vary by a layer's input and by "
                'its output, but not by weight. Use `curvature="full"` or `"diagonal"`.'
            )
        (a, left), (b, right) = (
            _eigen(rows * inputs * rows.T),
            _eigen(columns.T * outputs * columns),
        )
        return cls(positions, own.ravel(), np.outer(a, b), left, right)


@dataclasses.dataclass(frozen=True)
class BlockPosterior:
    """A block's Gaussian, for `GaussianDraws`. `deviations` are those of its z."""

    block: Block
    deviations: np.ndarray

    @property
    def positions(self) -> Sequence[int]:
        return self.block.positions

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        z = self.deviations * rng.standard_normal(self.deviations.shape)
        z = z if self.block.left is None else self.block.left @ z
        z = z if self.block.right is None else z @ self.block.right.T
        return self.block.scales * z.ravel()


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = linalg.eigh(_finite(matrix), driver="evd", check_finite=False)
    return values.clip(0), vectors


def _finite(curvature: np.ndarray) -> np.ndarray:
    if not np.isfinite(curvature).all():
        raise FloatingPointError("The curvature is not finite. Check the model's outputs on `x`.")
    return curvature
