"""The replicas and workers of a `tf.distribute` strategy. On one device nothing here adds work."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.compiling import is_in_control_flow_of
from tfp_bdl._backend.team import Team
from tfp_bdl._base import Nest

# Every replica gets the same number of rows, so a TPU can compile for that number.
_STATIC_SHAPES = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)


def count() -> int:
    """How many replicas run the present step."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def loss_divisor() -> int:
    """The number of replicas by which Keras expects a loss to be divided, also outside a step."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def index() -> tf.Tensor | None:
    """The index of the replica that runs the present step; None if it is the only one."""
    return None if count() == 1 else tf.distribute.get_replica_context().replica_id_in_sync_group


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    """The scope in which to make variables for the model."""
    is_current = model.distribute_strategy is tf.distribute.get_strategy()
    return contextlib.nullcontext() if is_current else model.distribute_strategy.scope()


def is_in_scope() -> bool:
    """Whether new variables would be mirrored, and wait for the other workers to make theirs."""
    return tf.distribute.has_strategy()


def is_mirrored(model: keras.Model) -> bool:
    """Whether the model's steps must run through a strategy."""
    return is_in_scope() or model.distribute_strategy is not tf.distribute.get_strategy()


def shard_batch(strategy: Any, batch: Any) -> Any:
    """Shards the batch of a step that is not mirrored over the devices. Only JAX does so."""
    return batch


def strategy_for(model: keras.Layer) -> Any:
    """The strategy to spread predictions over, if any: the current one, or else the model's."""
    strategy = getattr(model, "distribute_strategy", None)
    if strategy is None or tf.distribute.has_strategy():
        strategy = tf.distribute.get_strategy()
    if is_tpu(strategy):  # A TPU is used only through its strategy, even with one core.
        return strategy
    if strategy.num_replicas_in_sync == 1:
        return None
    return strategy if len(strategy.extended.worker_devices) > 1 else None


def is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy)


def specs_of_one(element_spec: Nest) -> Nest:
    """The specs of a batch, or of one replica's share if the dataset is distributed."""
    return tf.nest.map_structure(lambda s: getattr(s, "_value_specs", [s])[0], element_spec)


def thread_of_step() -> threading.Thread:
    """The thread on which the present replica's step began, which is most often this one.

    Under `mixed_float16` on mirrored replicas, Keras pauses each one's thread and applies the
    gradients on a new one, in a branch of the first one's graph.
    """
    own: Any = threading.current_thread()
    if not hasattr(own, "merge_fn"):  # It is not a replica's.
        return own

    def waits_for_own(other: Any) -> bool:
        return (
            other is not own
            and getattr(other, "merge_fn", None) is not None
            and (other.distribution, other.replica_id) == (own.distribution, own.replica_id)
            and (other.graph is own.graph or is_in_control_flow_of(own.graph, other.graph))
        )

    return next(filter(waits_for_own, threading.enumerate()), own)


def copy_beside(local: Any, variable: Any) -> Any:
    """The copy of a mirrored variable that lies on the device of `local`."""
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    if isinstance(local, tf.distribute.DistributedValues):
        return variable
    copies = tf.distribute.get_strategy().experimental_local_results(variable)
    return next((copy for copy in copies if copy.device == local.device), variable)


def device_of(variable: Any) -> Hashable:
    return (variable.value if isinstance(variable, keras.Variable) else variable).device


def all_sum(values: Any) -> Any:
    """The sum over replicas of a nest of tensors."""
    return values if count() == 1 else tf.distribute.get_replica_context().all_reduce("SUM", values)


def only_on_first(value: tf.Tensor) -> tf.Tensor:
    """`value` on the first replica and zero on the others, so that their sum is exactly `value`."""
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


def locally() -> contextlib.AbstractContextManager[None]:
    """A scope for work that no other process shares. Only JAX needs one."""
    return contextlib.nullcontext()


def even_size(rows: int) -> int:
    """The nearest size of batch, downwards, that `Workers` can split. Only JAX's must be even."""
    return rows


def is_first_process() -> bool:
    """False on JAX's other processes. TensorFlow knows of processes only as `Workers`."""
    return True


class Workers(Team):
    """The processes that train a model together. The chief is the one with the first replica."""

    def __init__(self, model: keras.Layer | None) -> None:
        self._strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
        if isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy):
            extended = self._strategy.extended
            self.count = self._strategy.num_replicas_in_sync // len(extended.worker_devices)
            self.index, self.are_in_step = extended._id_in_cluster, self.are_several

    def exchange(self, content: bytes) -> list[bytes]:
        if not self.are_several:
            return [content]
        lengths = self._join(len(content).to_bytes(8), [8] * self.count)
        return self._join(content, list(map(int.from_bytes, lengths)))

    def _join(self, content: bytes, sizes: Sequence[int]) -> list[bytes]:
        """A sum over the replicas, to which each worker adds its `content` in its own place."""
        starts = [0, *itertools.accumulate(sizes)]
        own = (bytes(starts[self.index]) + content).ljust(8 * (starts[-1] // 8 + 1), b"\0")
        term = tf.constant(np.frombuffer(own, np.int64))
        local = itertools.chain([term], itertools.repeat(tf.zeros_like(term)))
        terms = self._strategy.experimental_distribute_values_from_function(lambda _: next(local))
        total = self._strategy.reduce("SUM", terms, axis=None).numpy().tobytes()
        return [total[start:end] for start, end in itertools.pairwise(starts)]


def new_team(model: keras.Layer | None) -> Team:
    """The processes that all make one call, such as `sample`. On JAX they need not be in step."""
    return Workers(model)
