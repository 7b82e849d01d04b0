"""Every private part of TensorFlow and TFP that we use. Its tests say when one has moved."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from tfp_bdl._base import Nest


class WrappedDataset(tf.data.Dataset):
    """The given dataset under another class."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(dataset._variant_tensor)

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]


def of_one_replica(element_spec: Nest) -> Nest:
    """The specs of a batch, or of one replica's share if the dataset is distributed."""
    return tf.nest.map_structure(lambda s: getattr(s, "_value_specs", [s])[0], element_spec)


def current_graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def outside_control_flow() -> Iterator[tf.Graph | None]:
    """Operations go before the loops and branches being traced, into the graph that it yields."""
    graph: Any = current_graph()
    if not getattr(graph, "is_control_flow_graph", False):
        yield graph
        return
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    with graph.as_default():
        yield graph


def is_control_flow_in(inner: Any, outer: tf.Graph | None) -> bool:
    """Whether the graph `inner` lies in a loop or branch of `outer`."""
    is_controlled = False
    while hasattr(inner, "outer_graph"):
        is_controlled |= getattr(inner, "is_control_flow_graph", False)
        inner = inner.outer_graph
        if inner is outer:
            return is_controlled
    return False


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
            and (other.graph is own.graph or is_control_flow_in(own.graph, other.graph))
        )

    return next(filter(waits_for_own, threading.enumerate()), own)


def count_tapes(tensors: list[tf.Tensor]) -> int:
    """How many watch any of the tensors: 0, 1, or 2 for several and for a persistent one."""
    from tensorflow.python.ops import gradients_util

    return gradients_util.PossibleTapeGradientTypes(tensors)


def broadcast(distribution: Any, batch_shape: tuple[int, ...]) -> Any:
    """A TFP distribution of the same class, which `Sample` and `BatchBroadcast` do not give.

    `tfd.kl_divergence` looks its formula up by class.
    """
    return distribution._broadcast_parameters_with_batch_shape(batch_shape)


def retraceable(function: Any, rebind: Callable[[Any], Any]) -> Any:
    """A `tf.function` as this one is, of `rebind(its Python function)`, but with no trace."""
    return tf.function(
        rebind(function.python_function),
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
    )


def eager_config() -> Any:
    """What `tf.config` has set, such as the number of threads, as a new `ConfigProto`."""
    from tensorflow.python.eager import context

    return context.context().config


def call_with_captures(traced: Any, inputs: list[tf.Tensor]) -> Nest:
    """Calls a concrete function on a tensor for each of its arguments, and then of its captures."""
    count = len(inputs) - len(traced.captured_inputs)
    return traced._call_flat(inputs[:count], captured_inputs=inputs[count:])


def copy_operation(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """The operation, on other inputs, in the graph that is being traced."""
    from tensorflow.python.ops import handle_data_util

    graph, settings = tf.compat.v1.get_default_graph(), dict(operation.node_def.attr)
    settings.pop("_class", None)  # It names operations of the old graph.
    if operation.type == "IdentityN":  # A custom gradient reads tensors of it.
        settings.pop("_gradient_op_type", None)
    for name in functions_named_in(settings.values()):
        graph._add_function_recursive(operation.graph._functions[name])
    dtypes = [tensor.dtype for tensor in operation.outputs]
    copy = graph._create_op_internal(operation.type, inputs, dtypes, attrs=settings)
    for old, new in zip(operation.outputs, copy.outputs, strict=True):
        new.set_shape(old.shape)
        handle_data_util.copy_handle_data(old, new)
    return copy


def functions_named_in(settings: Iterable[Any]) -> list[str]:
    """Those that an operation's attributes call, such as a loop's body."""
    return [each.name for value in settings for each in (value.func, *value.list.func) if each.name]


def is_stateful(operation: tf.Operation) -> bool:
    return operation._is_stateful


def resources_in(values: Iterable[Any]) -> list[Any]:
    """The lookup tables and the like that are among the values, or that they hold."""
    holders = [each for each in values if isinstance(each, tf.__internal__.tracking.Trackable)]
    held = (each for holder in holders for each in tf.train.TrackableView(holder).descendants())
    kind = tf.saved_model.experimental.TrackableResource
    return list({id(each): each for each in held if isinstance(each, kind)}.values())
