"""Everything random in one step of a kernel, as a function of a key and the step's number.

The generators have hundreds of operations each. They are traced once in a process, for any shape,
instead of once for each part of the state in every trace of a chain.
"""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow import bitwise

from tfp_bdl._backend import noise
from tfp_bdl._base import checks

_ROUNDS = 3
_WORDS_PER_ORDER = 3 * _ROUNDS
_KEY = tf.TensorSpec([2], tf.uint32)
_WORD = tf.TensorSpec([], tf.uint32)
_WORDS = tf.TensorSpec(None, tf.uint32)


def key_from(seed: Any) -> tf.Tensor:
    """A key for `noise` from any of TFP's seeds. Unlike in TFP, an integer seed is stateless."""
    if isinstance(seed, numbers.Integral):
        return noise.make_key(tf.constant(checks.seed(seed), tf.uint32), "kernel")
    return tf.bitcast(tfp.random.sanitize_seed(seed), tf.uint32)


class Randomness:
    """One step's independent random streams. Calling a method twice gives the same draw."""

    def __init__(self, key: tf.Tensor, step: tf.Tensor) -> None:
        words = tf.concat(_words([_WORDS_PER_ORDER + 3], key, step), 0)
        sizes = [_WORDS_PER_ORDER, _WORDS_PER_ORDER, 2, 2, 2]
        self._test, self._batch, self._normal, self._uniform, self._seed = tf.split(words, sizes)

    def normals(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Standard normal draws in the shapes of `parts`."""
        return [_normal(part, self._normal, np.uint32(index)) for index, part in enumerate(parts)]

    def repeated_normals(self, part: tf.Tensor, count: int) -> list[tf.Tensor]:
        """`normals([part] * count)` in one call of the generator, which compiles sooner."""
        indices = np.arange(count, dtype=np.uint32).reshape([count] + [1] * part.shape.rank)
        return tf.unstack(_normal(part, self._normal, indices))

    def log_uniform(self, shape: tf.TensorShape) -> tf.Tensor:
        bits, _ = _words(shape, self._uniform, 0)
        return tf.math.log((tf.cast(bits, tf.float64) + 0.5) * 2.0**-32)

    def seed(self) -> tf.Tensor:
        """A stateless TFP seed, for the user's own draws."""
        return tf.bitcast(self._seed, tf.int32)

    def test_rows(self, num_data: int, positions: tf.Tensor) -> tf.Tensor:
        """The rows at these positions in the order in which the austerity test reads them."""
        return _permuted(positions, num_data, self._test)

    def distinct_rows(self, num_data: int, count: int) -> tf.Tensor:
        return _permuted(tf.range(count), num_data, self._batch)

    def independent_rows(self, num_data: int, count: int) -> tf.Tensor:
        # The remainder of 32 bits would favour the first rows enough to matter on sorted data.
        high, low = (tf.cast(word, tf.int64) for word in _words([count], self._uniform, 1))
        return tf.cast((high // 2 * 2**32 + low) % num_data, tf.int32)


def _normal(like: tf.Tensor, key: tf.Tensor, indices: Any) -> tf.Tensor:
    """A draw in the shape of `like` for each of the streams `indices`, which broadcast to it."""
    sizes = [tf.constant(size) for size in like.shape]
    draws = _traced_normal(like.shape.rank)(sizes, key, tf.constant(indices))
    shape = np.broadcast_shapes(indices.shape, tuple(like.shape))
    return tf.cast(tf.ensure_shape(draws, shape), like.dtype)


@functools.cache
def _traced_normal(rank: int) -> Any:
    sizes = [tf.TensorSpec([], tf.int32)] * rank
    normal = tf.function(lambda *arguments: noise.normal(*arguments), autograph=False)
    return normal.get_concrete_function(sizes, _KEY, _WORDS)


def _words(shape: Any, key: tf.Tensor, step: Any) -> list[tf.Tensor]:
    """Two arrays of random 32-bit words."""
    positions = tf.cast(tf.reshape(tf.range(math.prod(shape)), list(shape)), tf.uint32)
    words = _threefry(key, positions, tf.cast(step, tf.uint32))
    return [tf.ensure_shape(each, shape) for each in words]


@tf.function(autograph=False, input_signature=[_KEY, _WORDS, _WORD])
def _threefry(key: tf.Tensor, positions: tf.Tensor, step: tf.Tensor) -> Any:
    return noise.threefry(key, (positions, step))


def _permuted(positions: tf.Tensor, size: int, words: tf.Tensor) -> tf.Tensor:
    """A random permutation of `range(size)`, computed only at `positions`."""
    count, low_bits = (tf.constant(n, tf.uint32) for n in (size, size.bit_length() // 2))
    rows = _feistel(tf.cast(positions, tf.uint32), count, low_bits, words)
    return tf.cast(tf.ensure_shape(rows, positions.shape), tf.int32)


@tf.function(autograph=False, input_signature=[_WORDS, _WORD, _WORD, _WORDS])
def _feistel(rows: tf.Tensor, size: Any, low_bits: Any, words: tf.Tensor) -> tf.Tensor:
    """Each round is a Feistel step on the largest grid that fits in `size`, then a rotation.

    Both are bijections of `range(size)`, so no row comes twice.
    """
    height = bitwise.right_shift(size, low_bits)
    low_mask = bitwise.left_shift(tf.ones_like(size), low_bits) - 1
    keys = tf.unstack(tf.ensure_shape(words, [_WORDS_PER_ORDER]))
    for start in range(0, _WORDS_PER_ORDER, 3):
        first, second, rotation = keys[start : start + 3]
        high, low = bitwise.right_shift(rows, low_bits), bitwise.bitwise_and(rows, low_mask)
        is_on_grid = high < height
        high = (high + bitwise.right_shift(_scramble(low + first), 1)) % height
        low = bitwise.bitwise_and(low + _scramble(high + second), low_mask)
        rows = tf.where(is_on_grid, bitwise.left_shift(high, low_bits) + low, rows)
        rows = (rows + rotation % size) % size
    return rows


def _scramble(word: tf.Tensor) -> tf.Tensor:
    """The finaliser of MurmurHash3: every bit of the result depends on every bit of `word`."""
    for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = bitwise.bitwise_xor(word, bitwise.right_shift(word, distance)) * factor
    return bitwise.bitwise_xor(word, bitwise.right_shift(word, 16))
