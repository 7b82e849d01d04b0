"""Everything random in one step of a kernel, as a function of a key and the step's number."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow import bitwise

from tfp_bdl._backend import noise
from tfp_bdl._base import checks

_ROUNDS = 3
_WORDS_PER_ORDER = 3 * _ROUNDS


def key_from(seed: Any) -> tf.Tensor:
    """A key for `noise` from any of TFP's seeds. Unlike in TFP, an integer seed is stateless."""
    if isinstance(seed, numbers.Integral):
        return noise.make_key(tf.constant(checks.seed(seed), tf.uint32), "kernel")
    return tf.bitcast(tfp.random.sanitize_seed(seed), tf.uint32)


class Permutation:
    """A random permutation of `range(size)`, computed only at the positions that are read.

    Each round is a Feistel step on the largest grid that fits in `size`, then a rotation of the
    whole range. Both are bijections, so no row comes twice.
    """

    def __init__(self, size: int, words: tf.Tensor) -> None:
        self._size = size
        self._words = tf.unstack(words, _WORDS_PER_ORDER)

    def rows(self, positions: tf.Tensor) -> tf.Tensor:
        low_bits = self._size.bit_length() // 2
        height, low_mask = self._size >> low_bits, 2**low_bits - 1
        rows = tf.cast(positions, tf.uint32)
        for start in range(0, _WORDS_PER_ORDER, 3):
            first, second, rotation = self._words[start : start + 3]
            high, low = bitwise.right_shift(rows, low_bits), bitwise.bitwise_and(rows, low_mask)
            is_on_grid = high < height
            high = (high + bitwise.right_shift(_scramble(low + first), 1)) % height
            low = bitwise.bitwise_and(low + _scramble(high + second), low_mask)
            rows = tf.where(is_on_grid, bitwise.left_shift(high, low_bits) + low, rows)
            rows = (rows + rotation % self._size) % self._size
        return tf.cast(rows, tf.int32)


class Randomness:
    """One step's independent random streams. Calling a method twice gives the same draw."""

    def __init__(self, key: tf.Tensor, step: tf.Tensor) -> None:
        words = tf.concat(_words([_WORDS_PER_ORDER + 3], key, step), 0)
        sizes = [_WORDS_PER_ORDER, _WORDS_PER_ORDER, 2, 2, 2]
        self._test, self._batch, self._normal, self._uniform, self._seed = tf.split(words, sizes)

    def normals(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Standard normal draws in the shapes of `parts`."""
        return [
            noise.normal(part.shape, self._normal, index, part.dtype)
            for index, part in enumerate(parts)
        ]

    def log_uniform(self, shape: tf.TensorShape) -> tf.Tensor:
        bits, _ = _words(shape, self._uniform, 0)
        return tf.math.log((tf.cast(bits, tf.float64) + 0.5) * 2.0**-32)

    def seed(self) -> tf.Tensor:
        """A stateless TFP seed, for the user's own draws."""
        return tf.bitcast(self._seed, tf.int32)

    def test_order(self, num_data: int) -> Permutation:
        return Permutation(num_data, self._test)

    def distinct_rows(self, num_data: int, count: int) -> tf.Tensor:
        return Permutation(num_data, self._batch).rows(tf.range(count))

    def independent_rows(self, num_data: int, count: int) -> tf.Tensor:
        # The remainder of 32 bits would favour the first rows enough to matter on sorted data.
        high, low = (tf.cast(word, tf.int64) for word in _words([count], self._uniform, 1))
        return tf.cast((high // 2 * 2**32 + low) % num_data, tf.int32)


def _words(shape: Any, key: tf.Tensor, step: Any) -> tuple[tf.Tensor, tf.Tensor]:
    positions = tf.reshape(tf.range(math.prod(shape)), list(shape))
    return noise.threefry(key, (tf.cast(positions, tf.uint32), tf.cast(step, tf.uint32)))


def _scramble(word: tf.Tensor) -> tf.Tensor:
    """The finaliser of MurmurHash3: every bit of the result depends on every bit of `word`."""
    for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = bitwise.bitwise_xor(word, bitwise.right_shift(word, distance)) * factor
    return bitwise.bitwise_xor(word, bitwise.right_shift(word, 16))
