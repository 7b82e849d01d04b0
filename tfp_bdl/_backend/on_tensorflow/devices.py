"""This process's devices: their memory, and moving arrays from them to the host."""

import functools

import numpy as np
import tensorflow as tf

from tfp_bdl._base import Nest


def free_bytes() -> int | None:
    """The free memory of the fullest accelerator. None on a CPU, or if a device does not say."""
    free = [
        limit - tf.config.experimental.get_memory_info(name)["current"]
        for name, limit in _memory_limits().items()
    ]
    return min(free, default=None)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, tf.errors.ResourceExhaustedError)


def wait_for(tensors: Nest) -> None:
    """Returns once the tensors have been computed, and leaves them on their device."""
    if _memory_limits():  # A CPU computes before it returns.
        tf.test.experimental.sync_devices()


def to_host(tensors: Nest) -> Nest:
    """The tensors as NumPy arrays, which must not be written to."""
    return tf.nest.map_structure(lambda each: each if each is None else np.asarray(each), tensors)


@functools.cache
def _memory_limits() -> dict[str, int]:
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context

    if not tf.config.list_logical_devices("GPU"):
        return {}
    found = device_lib.list_local_devices(context.context().config)
    return {each.name: each.memory_limit for each in found if each.device_type == "GPU"}
