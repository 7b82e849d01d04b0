"""Compiling a variable's update with XLA, whether or not the model is compiled.

XLA can slow a model's convolutions, but an update gains from it always: unfused, each of its
operations is a pass over memory.
"""

import functools
import platform
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf


def is_in_xla() -> bool:
    """Whether the function being traced will be compiled with XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


class FusedUpdates:
    """Runs `update(tag, variable, slots, *tensors)`, compiled once per tag, shape and device."""

    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, tag: Hashable, variable: Any, slots: Sequence[Any], *tensors: Any) -> None:
        slots = [_copy_beside(variable, slot.value) for slot in slots]
        if is_in_xla() or not has_xla():
            self._update(tag, variable, slots, *tensors)
            return
        signature = (tag, tuple(variable.shape), variable.dtype, variable.device)
        if signature not in self._compiled:
            update = functools.partial(self._update, tag)
            self._compiled[signature] = tf.function(update, jit_compile=True, autograph=False)
        self._compiled[signature](variable, slots, *tensors)


def run_if(condition: tf.Tensor, action: Callable[[], None]) -> None:
    """`tf.cond` as a loop of at most one turn: XLA runs a branch on one core, a loop on all."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [condition])


def _copy_beside(variable: Any, slot: Any) -> Any:
    """The copy of a mirrored slot that lies on the device of `variable`."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return slot
    copies = tf.distribute.get_strategy().experimental_local_results(slot)
    return next((copy for copy in copies if copy.device == variable.device), slot)


@functools.cache
def has_xla() -> bool:
    uses_metal = platform.system() == "Darwin" and tf.config.list_physical_devices("GPU")
    return not uses_metal
