"""Names for the ideas that recur in signatures."""

import os
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import keras

# A leaf, or lists, tuples and dicts of leaves, as `keras.tree` reads them.
Nest: TypeAlias = Any
# A tensor of Keras's backend. On JAX, NumPy arrays give NumPy arrays.
Tensor: TypeAlias = Any
# A distribution of TensorFlow Probability, which is imported only when one is asked for.
Distribution: TypeAlias = Any
# Anything that converts to one tensor: a number, a list, an array, a tensor or a variable.
TensorLike: TypeAlias = Any
# Inputs: a nest of arrays, lists, tensors or pandas objects, or a finite stream of batches.
Inputs: TypeAlias = Any
# Targets: likewise a nest, or None where the inputs' stream yields its own.
Targets: TypeAlias = Any
# A dtype, or its name.
DType: TypeAlias = Any
# A Keras shape, with None for an axis of unknown length.
Shape: TypeAlias = tuple[int | None, ...]
# What Keras passes to a callback's hooks.
Logs: TypeAlias = dict[str, Any] | None
LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], TensorLike]
)
PathLike: TypeAlias = str | os.PathLike[str]
Verbose: TypeAlias = Literal["auto", 0, 1]
