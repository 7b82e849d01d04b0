"""What an SDE-BNN layer remembers of the forward pass that is running.

The KL is found in `call`, along the path that the pass draws. `add_loss` would count it once per
call, even in a frozen layer, and its list is shared by the threads of a distribution strategy. So
it is stored here, per thread, until the layer's regularizer reads it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfp_bdl._backend import keras_internals
from tfp_bdl._backend.on_tensorflow.internals import current_graph, is_control_flow_in


class _Entry(NamedTuple):
    forward_pass: Any
    graph: tf.Graph | None
    key: tf.Tensor
    kl: tf.Tensor


class _Memory(threading.local):
    def __init__(self) -> None:
        self.entries: weakref.WeakKeyDictionary[keras.Layer, _Entry] = weakref.WeakKeyDictionary()


_memory = _Memory()


def remember(layer: keras.Layer, key: tf.Tensor, kl: tf.Tensor) -> None:
    _memory.entries[layer] = _Entry(keras_internals.forward_pass(), current_graph(), key, kl)


def key_of_this_pass(layer: keras.Layer) -> tf.Tensor | None:
    """The key of an earlier call in this forward pass, so that a shared layer has one path."""
    entry = _memory.entries.get(layer)
    if entry is None or entry.graph is not current_graph():
        return None
    return entry.key if entry.forward_pass is keras_internals.forward_pass() else None


def last_kl(layer: keras.Layer, last_key: Callable[[], tf.Tensor]) -> tf.Tensor | None:
    """The KL of the layer's last call, or None if that was made in another graph."""
    entry = _memory.entries.get(layer)
    if entry is None:
        return None
    if entry.graph is current_graph():
        # A function that is already traced calls the layer without storing an entry. An eager
        # entry is therefore out of date if the layer has drawn another key since.
        is_stale = entry.graph is None and tf.reduce_any(entry.key != last_key())
        return None if is_stale else entry.kl
    if is_control_flow_in(entry.graph, current_graph()):
        raise ValueError(
            f"The SDEBNN layer {layer.name!r} must not be trained inside a `tf.while_loop`, a "
            "`tf.cond` or a recurrent cell, where each call would draw other weights. Use a "
            "Python loop, `unroll=True`, or fold the loop's axis into the batch."
        )
    return None
