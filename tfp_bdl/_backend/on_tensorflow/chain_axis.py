"""Running a function of one chain on many chains at once."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest


def count_devices() -> int:
    """Over how many devices this process can spread chains. TensorFlow uses its default one."""
    return 1


def can_vectorize(layer: keras.Layer) -> bool:
    """TensorFlow would convolve for one chain after another, and fails on a loop's gradient."""
    loops = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    return not (loops or hasattr(layer, "kernel_size"))


class ChainAxis:
    """The leading axis of stacked chains: `per_device` chains on each of so many `devices`."""

    def __init__(self, devices: int, per_device: int) -> None:
        self._size = devices * per_device

    def split(self, stacked: Nest) -> Nest:
        """Puts each chain's part of some stacked arrays on its device."""
        return _map(tf.convert_to_tensor, stacked)

    def share(self, arrays: Nest) -> Nest:
        """Puts some arrays on every device."""
        return _map(tf.convert_to_tensor, arrays)

    def compile(
        self, function: Callable[[Nest, Nest], Nest], own: Nest, shared: Nest, *, xla: bool
    ) -> Callable[[Nest, Nest], Nest]:
        """Maps `function(own, shared)` over the chains, for arguments like these.

        `own` and the result are stacked. An operation that TensorFlow cannot vectorise, such as
        Dropout's draw, runs for one chain after another inside the same program.
        """

        @compiling.without_autograph
        def mapped(own: Nest, shared: Nest) -> Nest:
            flat = tf.nest.flatten(own)

            @compiling.without_autograph
            def of_chain(index: Any) -> Nest:
                parts = _map(lambda each: _row(each, index), flat)
                return function(tf.nest.pack_sequence_as(own, parts), shared)

            if self._size == 1:
                return _map(lambda each: tf.expand_dims(each, 0), of_chain(None))
            _teach_bitcast()
            return tf.vectorized_map(of_chain, tf.range(self._size), warn=False)

        return compiling.jit_disposable(mapped, own, shared, xla=xla)


def _row(stacked: tf.Tensor, index: tf.Tensor | None) -> tf.Tensor:
    return tf.squeeze(stacked, 0) if index is None else tf.gather(stacked, index)


def _map(function: Callable[[Any], Any], nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda each: each if each is None else function(each), nest)


@functools.cache
def _teach_bitcast() -> None:
    """The sampler's noise needs `Bitcast`, for which `vectorized_map` has no rule."""
    from tensorflow.python.ops.parallel_for import pfor

    def convert(inputs: Any) -> Any:
        return pfor.wrap(tf.bitcast(inputs.stacked_input(0), inputs.get_attr("type")), True)

    pfor._pfor_converter_registry.setdefault("Bitcast", convert)
