"""Applying an optimizer's update to one variable, compiled whether or not the model is.

XLA can slow a model's convolutions, but an update gains from it always: unfused, each of its
operations is a pass over memory.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling

# It gives what to add to the variable, and the slots' next values.
Move: TypeAlias = Callable[[], tuple[tf.Tensor, Sequence[tf.Tensor]]]


class FusedUpdates:
    """Runs `update(tag, variable, slots, *tensors)`, compiled once per tag, shape and device."""

    def __init__(self, update: Callable[..., None]) -> None:
        self._update = update
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, tag: Hashable, variable: Any, slots: Sequence[Any], *tensors: Any) -> None:
        slots = [_copy_beside(variable, slot.value) for slot in slots]
        if compiling.is_in_xla() or not compiling.has_xla():
            self._update(tag, variable, slots, *tensors)
            return
        signature = (tag, tuple(variable.shape), variable.dtype, variable.device)
        if signature not in self._compiled:
            update = functools.partial(self._update, tag)
            self._compiled[signature] = compiling.jit(update, xla=True)
        self._compiled[signature](variable, slots, *tensors)


def write(variable: Any, slots: Sequence[Any], move: Move) -> None:
    displacement, state = move()
    for slot, value in zip(slots, state, strict=True):
        slot.assign(value)
    variable.assign_add(tf.cast(displacement, variable.dtype))


def write_one_of(variable: Any, slots: Sequence[Any], cases: Sequence[tuple[Any, Move]]) -> None:
    """Computes only the move whose condition holds. Exactly one must."""
    for condition, move in cases:
        run_if(condition, functools.partial(write, variable, slots, move))


def run_if(condition: tf.Tensor, action: Callable[[], None]) -> None:
    """`tf.cond` as a loop of at most one turn: XLA runs a branch on one core, a loop on all."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda pending: pending, body, [condition])


def after(gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """What is done inside it waits for the batch.

    Keras 3.13 reads the batch inside the step's graph. Where data of unknown length ends, that
    fails, but whatever does not wait for it runs, such as counting the step. The last layer's
    gradient is the first to be ready, so waiting for it delays nothing.
    """
    return tf.control_dependencies([g for g in gradients if tf.is_symbolic_tensor(g)][-1:])


def scaled(gradient: Any, factor: tf.Tensor) -> Any:
    """A sparse one stays sparse."""
    return tf.scalar_mul(tf.cast(factor, gradient.dtype), gradient)


def to_carry(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Of those that a step assigns and no file holds, the ones that an optimizer must list."""
    return []


def scope_of(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[Any]:
    """In which to add variables to an optimizer that has been built."""
    return optimizer._distribution_strategy.scope()


def _copy_beside(variable: Any, slot: Any) -> Any:
    """The copy of a mirrored slot that lies on the device of `variable`."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return slot
    copies = tf.distribute.get_strategy().experimental_local_results(slot)
    return next((copy for copy in copies if copy.device == variable.device), slot)
