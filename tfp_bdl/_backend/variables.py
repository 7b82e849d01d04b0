"""Variables of Keras and of TensorFlow, read alike."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor

# MERGED variables


def is_variable(value: Any) -> bool:
    return isinstance(
        value, (keras.Variable, getattr(sys.modules.get("tensorflow"), "Variable", ()))
    )


def path_of(variable: keras.Variable) -> str:
    """A plain TensorFlow variable has only a name."""
    return getattr(variable, "path", variable.name)


def steps_taken(optimizer: keras.Optimizer) -> int:
    return int(keras.ops.convert_to_numpy(optimizer.iterations))


def saved_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Its variables, without those that it lists only so that a step on JAX keeps them."""
    return [each for each in optimizer.variables if not getattr(each, "is_transient", False)]


def positions_of(some: Sequence[keras.Variable], among: Sequence[keras.Variable]) -> list[int]:
    position_of = {id(variable): position for position, variable in enumerate(among)}
    return [position_of[id(variable)] for variable in some]


# MERGED flattening:
# A list of tensors as one vector, for the methods that need a matrix over all of them.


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
