"""Weighting each replica's gradient by its share of the batch."""

from collections.abc import Sequence
from typing import Any

from tfp_bdl._backend import compiling, fitting, ops, replicas, updating


def weighted(gradients: Sequence[Any]) -> Sequence[Any]:
    """Gradients whose sum over replicas is that of the whole batch's mean loss.

    Keras averages the replicas' means, which is off where a batch does not split evenly. Only
    Keras's own `train_step` shows the batch; in any other the gradients are left as they are.
    """
    inputs = fitting.training_batch() if replicas.count() > 1 else None
    # A TPU runs one program, on equal shares, for all replicas.
    if inputs is None or compiling.is_in_xla():
        return gradients
    size = ops.cast(ops.dynamic_shape(inputs)[0], "float32")
    weight = size * replicas.count() / replicas.total(size)
    return [None if g is None else updating.scaled(g, weight) for g in gradients]
