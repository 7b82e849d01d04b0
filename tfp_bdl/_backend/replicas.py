"""Arithmetic across the replicas of a `tf.distribute` strategy. On one device it adds nothing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

# Every replica gets the same number of rows, so a TPU can compile for that number.
_STATIC_SHAPES = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


def count() -> int:
    """How many replicas run the present step."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def total(values: Any) -> Any:
    """The sum over replicas of a nest of tensors."""
    return values if count() == 1 else tf.distribute.get_replica_context().all_reduce("SUM", values)


def on_first(value: tf.Tensor) -> tf.Tensor:
    """Zero on the other replicas, so that a sum over them all gives `value` exactly."""
    if count() == 1:
        return value
    is_first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
    return tf.where(is_first, value, tf.zeros_like(value))


def map_rows(
    strategy: tf.distribute.Strategy, function: Callable[..., Any], x: Any, *others: Sequence[Any]
) -> Any:
    """`function(x, *others)`, with the rows of `x` dealt out among this worker's replicas.

    No other worker takes part. The last row is repeated until the shares are equal.
    """
    size = tf.shape(next(leaf for leaf in tf.nest.flatten(x) if leaf is not None))[0]
    share, numbers = -(-size // len(strategy.extended.worker_devices)), itertools.count()

    def rows_of_replica(_: Any) -> Any:
        rows = tf.minimum(next(numbers) * share + tf.range(share), size - 1)
        return tf.nest.map_structure(lambda t: t if t is None else tf.gather(t, rows), x)

    def join(*parts: tf.Tensor | None) -> tf.Tensor | None:
        return None if parts[0] is None else tf.concat(parts, axis=0)[:size]

    shares = strategy.experimental_distribute_values_from_function(rows_of_replica)
    results = strategy.run(function, (shares, *others), options=_STATIC_SHAPES)
    return tf.nest.map_structure(join, *strategy.experimental_local_results(results))
