"""The backend's own generators, for noise that need not be the same on both backends.

A seed is a pair of integers. Noise that a store or a backup must reproduce is in `noise.py`.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling

# `noise.normal`: a function from a shape, a `uint32[2]` key and a stream to float32 draws.
Portable = Callable[[Any, tf.Tensor, Any], tf.Tensor]

_PHILOX = 1
_FEWEST_TO_FUSE = 64  # With fewer elements per example, TensorFlow's own generator is used.
_SIZES_PER_OCTAVE = 8
_ROW = 256  # Draws are made as rows of this length: XLA enumerates their positions faster so.


def fold_in(seed: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    return tf.random.fold_in(seed, number)


def signs(shape: Any, seed: Any) -> tf.Tensor:
    """Random signs, -1 or 1, in float32."""
    return 2 * tf.cast(tf.random.stateless_uniform(shape, seed) < 0.5, tf.float32) - 1


def sample(distribution: Any, seed: tf.Tensor) -> tf.Tensor:
    """A draw of each target from a likelihood's distribution."""
    return distribution.to_tfp().sample(seed=seed)


class ScaledNormal:
    """Normal draws for tensors whose shapes vary from call to call, by the fastest generator."""

    def __init__(self, portable: Portable) -> None:
        def in_rows(rows: Any, key: tf.Tensor, stream: Any, gain: tf.Tensor) -> tf.Tensor:
            return tf.reshape(gain * portable([rows, _ROW], key, stream), [-1])

        scalars = (tf.TensorSpec([], dtype) for dtype in (tf.int32, tf.float32))
        specs = [tf.TensorSpec([], tf.int32), tf.TensorSpec([2], tf.uint32), *scalars]
        # Several times as fast as TensorFlow's generators, but compiled again for each size.
        self._compiled = tf.function(in_rows, specs, autograph=False, jit_compile=True)
        self._portable = portable

    def __call__(self, like: tf.Tensor, key: tf.Tensor, stream: int, gain: Any) -> tf.Tensor:
        """Standard normal draws times the gain, with the shape and type of `like`."""
        if math.prod(size or 1 for size in like.shape[1:]) < _FEWEST_TO_FUSE:
            return _philox(tf.shape(like), like.dtype, key, stream) * tf.cast(gain, like.dtype)
        gain, size = tf.cast(gain, tf.float32), tf.size(like)
        if compiling.is_in_xla():
            return tf.cast(gain * self._portable(tf.shape(like), key, stream), like.dtype)
        draws = self._compiled(_rounded_up(size // _ROW + 1), key, stream, gain)
        return tf.cast(tf.reshape(tf.slice(draws, [0], [size]), tf.shape(like)), like.dtype)


def _philox(shape: tf.Tensor, dtype: tf.DType, key: tf.Tensor, stream: int) -> tf.Tensor:
    # `tf.random.stateless_normal` would first scramble the key, at more than the draw's cost.
    return tf.raw_ops.StatelessRandomNormalV2(
        shape=shape,
        key=tf.bitcast(key[tf.newaxis], tf.uint64),
        counter=tf.constant([0, stream], tf.uint64),
        alg=_PHILOX,
        dtype=dtype,
    )


def _rounded_up(size: tf.Tensor) -> tf.Tensor:
    """Rounds up to a geometric grid, so that varying batches and lengths need few compilations."""
    step = math.log(2) / _SIZES_PER_OCTAVE
    rounded = tf.exp(tf.math.ceil(tf.math.log(tf.cast(size, tf.float32)) / step) * step)
    return tf.maximum(size, tf.cast(rounded, tf.int32))
