"""Variables of Keras and of TensorFlow, read alike."""

from collections.abc import Sequence

import keras
import tensorflow as tf


def path_of(variable: keras.Variable | tf.Variable) -> str:
    """A plain TensorFlow variable has only a name."""
    return getattr(variable, "path", variable.name)


def positions_of(some: Sequence[keras.Variable], among: Sequence[keras.Variable]) -> list[int]:
    position_of = {id(variable): position for position, variable in enumerate(among)}
    return [position_of[id(variable)] for variable in some]
