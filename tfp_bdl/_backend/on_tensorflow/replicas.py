"""The replicas and workers of a `tf.distribute` strategy. On one device nothing here adds work."""

import builtins
import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.compiling import is_in_control_flow_of
from tfp_bdl._base import Nest

# Every replica gets the same number of rows, so a TPU can compile for that number.
_STATIC_SHAPES = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
_Result = TypeVar("_Result")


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


class Workers:
    """The processes that train a model together. The chief is the one with the first replica.

    Every worker must make the same calls, in the same order.
    """

    def __init__(self, model: keras.Layer | None) -> None:
        self._strategy = getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()
        extended = self._strategy.extended
        self.are_several = (
            isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy)
            and len(extended.worker_devices) < self._strategy.num_replicas_in_sync
        )
        self.is_chief = not self.are_several or bool(extended.should_checkpoint)

    def on_chief(self, function: Callable[[], _Result]) -> _Result:
        """Runs `function` on the chief. Every worker gets its result, as JSON, or its error."""
        if not self.are_several:
            return function()
        try:
            result = function() if self.is_chief else None
        except Exception as error:
            self._share_json({"error": type(error).__name__, "message": str(error)})
            raise
        outcome = self._share_json({"result": result})
        if "error" in outcome:
            kind = getattr(builtins, outcome["error"], RuntimeError)
            raise kind(f"On the chief: {outcome['message']}")
        return outcome["result"]

    def copy_from_chief(self, variables: Iterable[keras.Variable]) -> None:
        """Gives every worker the chief's values. Outside a step, `assign` changes only its own."""
        if not self.are_several:
            return
        for variable in variables:
            value = np.asarray(variable.numpy())
            shared = self._share_bytes(value.tobytes(), value.nbytes)
            variable.assign(np.frombuffer(shared, value.dtype).reshape(value.shape))

    def _share_json(self, content: Any) -> Any:
        text = json.dumps(content).encode()
        size = int.from_bytes(self._share_bytes(len(text).to_bytes(8), 8))
        return json.loads(self._share_bytes(text, size))

    def _share_bytes(self, content: bytes, size: int) -> bytes:
        """The chief's `content`, as a sum over replicas to which the others add zeros."""
        words = size // 8 + 1

        def term(context: Any) -> tf.Tensor:
            own = content if context.replica_id_in_sync_group == 0 else b""
            return tf.constant(np.frombuffer(own.ljust(8 * words, b"\0"), np.int64))

        terms = self._strategy.experimental_distribute_values_from_function(term)
        return self._strategy.reduce("SUM", terms, axis=None).numpy().tobytes()[:size]
