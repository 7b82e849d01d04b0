"""A list of tensors as one vector, for the methods that need a matrix over all of them."""

import math
from collections.abc import Sequence
from typing import Any

from tfp_bdl._backend import ops
from tfp_bdl._base.types import Tensor


class Layout:
    """Where each of `parts` lies in the vector. Their first `batch_rank` axes stay out of it."""

    def __init__(self, parts: Sequence[Any], batch_rank: int = 0) -> None:
        self.shapes = [list(part.shape[batch_rank:]) for part in parts]
        self._sizes = [math.prod(shape) for shape in self.shapes]
        self.size = sum(self._sizes)

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """`[..., size]`, from parts with any leading axes."""
        columns = []
        for part, shape, size in zip(parts, self.shapes, self._sizes, strict=True):
            part = ops.convert(part)
            leading = part.shape[: part.ndim - len(shape)]
            columns.append(ops.reshape(part, [*(-1 if n is None else n for n in leading), size]))
        return ops.concatenate(columns, -1)

    def split(self, vector: Tensor) -> list[Tensor]:
        columns = ops.split(vector, self._sizes, -1)
        return [
            ops.reshape(column, [*vector.shape[:-1], *shape])
            for column, shape in zip(columns, self.shapes, strict=True)
        ]
