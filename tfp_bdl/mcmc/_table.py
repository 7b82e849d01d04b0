"""The data as tensors, read by row."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays, weighting

_MOST_ROWS = 2**30


class Table:
    """A nest of equally long tensors. A graph takes them as inputs, never as constants."""

    def __init__(self, data: Nest) -> None:
        if data is None or arrays.is_stream(data):
            raise TypeError(
                "`data` must be an array or a nest of arrays, which a kernel reads by row. "
                f"Received: data of type {type(data).__name__}"
            )
        if any(np.isscalar(leaf) for leaf in tf.nest.flatten(data)):
            data = arrays.as_arrays("data", data)  # Lists of numbers are arrays, not structure.
        self.tensors = _as_columns(data)
        lengths = [column.shape[0] for column in tf.nest.flatten(self.tensors)]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"The arrays in `data` must have equally many examples. Received: lengths {lengths}"
            )
        if not lengths or not 0 < lengths[0] <= _MOST_ROWS:
            raise ValueError(
                "`data` must not be empty, nor have more than 2**30 examples. "
                f"Received: lengths {lengths}"
            )
        self.size: int = lengths[0]

    def check_batch_size(self, batch_size: Any, *, minimum: int = 1) -> int:
        if checks.integer("batch_size", batch_size, minimum=minimum) > self.size:
            rule = f"at most the {self.size} examples in `data`"
            raise ValueError(checks.message("batch_size", rule, batch_size))
        return int(batch_size)

    def take(self, rows: tf.Tensor) -> Nest:
        return tf.nest.map_structure(lambda column: tf.gather(column, rows), self.tensors)

    def window(self, start: tf.Tensor, count: int, stride: Any = 1) -> tuple[tf.Tensor, tf.Tensor]:
        """`count` row numbers, and which are real: past the end the last row stands in."""
        positions = (start + tf.range(count)) * stride
        return tf.minimum(positions, self.size - 1), positions < self.size


def _as_columns(data: Nest) -> Nest:
    """In `(x, y, sample_weight)`, the targets of weight 0 need not be finite."""
    try:
        return tf.nest.map_structure(_as_column, data)
    except ValueError:
        with contextlib.suppress(ValueError, TypeError), tf.init_scope():
            if isinstance(data, tuple | list) and len(data) == 3:
                targets = arrays.as_tensors(weighting.as_targets(data[1], data[2]))
                return tf.nest.map_structure(_as_column, data[0]), *targets
        raise


def _as_column(values: Any) -> tf.Tensor:
    if tf.is_symbolic_tensor(values):
        if not values.shape.rank or values.shape[0] is None:
            raise ValueError(
                "The tensors in `data` must have a leading axis of known length. "
                f"Received: shape {values.shape}"
            )
        return values
    with tf.init_scope():
        # Keras would read a pandas Series as a column, which then broadcasts against a vector.
        array = arrays.as_arrays("data", values.to_numpy() if hasattr(values, "iloc") else values)
        if array is None:
            raise TypeError("`data` must hold only arrays. Received: None among them")
        return values if isinstance(values, tf.Tensor) else tf.convert_to_tensor(array)
