"""Running a function of one chain on many chains at once, over this process's devices."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfp_bdl._backend.on_jax.ops import OPS
from tfp_bdl._base import Nest

_OWN, _SHARED = PartitionSpec("chains"), PartitionSpec()


def count_devices() -> int:
    return len(_devices())


def can_vectorize(layer: keras.Layer) -> bool:
    return True


class ChainAxis:
    def __init__(self, devices: int, per_device: int) -> None:
        self._per_device = per_device
        self._mesh = Mesh(np.array(_devices()[:devices]), "chains")
        # A Keras distribution has the devices split each batch, and places the arrays itself.
        self._is_placed = keras.distribution.distribution() is None

    def split(self, stacked: Nest) -> Nest:
        return self._put(stacked, _OWN)

    def share(self, arrays: Nest) -> Nest:
        return self._put(arrays, _SHARED)

    def compile(
        self, function: Callable[[Nest, Nest], Nest], own: Nest, shared: Nest, *, xla: bool
    ) -> Callable[[Nest, Nest], Nest]:
        def alone(own: Nest, shared: Nest) -> Nest:
            """Under `vmap`, a branch that depends on the chain would compute both its sides."""
            result = function(jax.tree.map(lambda each: each[0], own), shared)
            return jax.tree.map(lambda each: each[None], result)

        mapped: Any = alone if self._per_device == 1 else jax.vmap(function, (0, None))
        if self._mesh.size > 1:  # Each device gets its own program, so none can wait for another.
            specs = {"in_specs": (_OWN, _SHARED), "out_specs": _OWN}
            mapped = jax.shard_map(mapped, mesh=self._mesh, check_vma=False, **specs)
        return jax.jit(mapped)

    def _put(self, arrays: Nest, spec: PartitionSpec) -> Nest:
        if not self._is_placed:
            return jax.tree.map(OPS.convert, arrays)
        # Only `convert` knows which 64-bit arrays to keep, to narrow and to refuse.
        arrays = jax.tree.map(lambda a: OPS.convert(a) if a.itemsize == 8 else a, arrays)
        place = NamedSharding(self._mesh, spec) if self._mesh.size > 1 else self._mesh.devices[0]
        return jax.device_put(arrays, place)


def _devices() -> list[Any]:
    """The process's own, unless the user has chosen one with `jax.default_device`."""
    chosen = jax.config.jax_default_device
    if chosen is None or isinstance(chosen, str):
        return list(jax.local_devices(backend=chosen))
    return [chosen]
