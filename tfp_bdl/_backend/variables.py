"""Variables of Keras and of TensorFlow, read alike."""

import sys
from collections.abc import Sequence
from typing import Any

import keras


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
