"""This process's devices: their memory, and moving arrays from them to the host."""

import jax

from tfp_bdl._base import Nest


def free_bytes() -> int | None:
    known = filter(None, (device.memory_stats() for device in jax.local_devices()))
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in known if "bytes_limit" in each]
    return min(free, default=None)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)


def wait_for(tensors: Nest) -> None:
    jax.block_until_ready(tensors)


def to_host(tensors: Nest) -> Nest:
    return jax.device_get(tensors)
