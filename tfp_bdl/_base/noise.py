"""Internal: normal draws as a pure function of a key, a step and the element's position.

Noise, not the gradient, is what a sampler pays for. Every operation here is element-wise, so XLA
fuses the draw into the update that uses it and the noise is never written to memory. The bits are
Threefry-2x32-13 (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3") of the counter
(position, step). They are the same in eager, graph and XLA execution, and on every replica.

Limits: 2**31 elements a draw; steps repeat after 2**32.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow import bitwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS = 13  # The fewest that pass TestU01's BigCrush.

# Minimax fits, highest power first. TensorFlow's own `log` and `erfinv` handle special values that
# cannot occur here, and cost more than the rest of a sampler's update.
_LOG2_1P = (-0.0264566247, 0.123449277, -0.279535955, 0.458269838, -0.718281734, 1.44255313, 0.0)
_QUANTILE_NUMERATOR = (0.279325318, 1.50169804, 1.73730218, 0.0)
_QUANTILE_DENOMINATOR = (0.236665788, 1.05672255, 1.0)


def make_key(seed: Any, purpose: str, index: Any = 0) -> tf.Tensor:
    """A `uint32[2]` key. `purpose` keeps apart the streams of objects that share a seed."""
    stream = _word(zlib.crc32(purpose.encode())) + _word(index)
    return tf.stack([_word(seed), stream])


def fold_in(key: tf.Tensor, number: Any) -> tf.Tensor:
    """A new key, independent of `key` and of its other folds."""
    # No draw reaches this position, so a folded key never repeats a draw's bits.
    return tf.stack(threefry(key, (_word(2**32 - 1), _word(number))))


def normal(shape: Any, key: tf.Tensor, step: Any = 0, dtype: Any = tf.float32) -> tf.Tensor:
    """Independent standard normal draws, each within 2e-5 of its exact quantile, to 6.3 sd."""
    return normal_at(_positions(shape), key, step, dtype)


def normal_at(positions: tf.Tensor, key: tf.Tensor, step: Any, dtype: Any) -> tf.Tensor:
    """Some elements of `normal`. With a key of shape `[2, *positions.shape]`, each has its own."""
    bits, _ = threefry(key, (positions, _word(step)))
    return tf.cast(normal_from_bits(bits), dtype)


def threefry(
    key: tf.Tensor, counter: tuple[tf.Tensor, tf.Tensor], rounds: int = _ROUNDS
) -> tuple[tf.Tensor, tf.Tensor]:
    """Two random words for each pair of counter words."""
    first, second = tf.unstack(key, 2)
    keys = (first, second, bitwise.bitwise_xor(bitwise.bitwise_xor(first, second), _KEY_PARITY))
    left, right = counter[0] + first, counter[1] + second
    for done in range(1, rounds + 1):
        left = left + right
        right = bitwise.bitwise_xor(_rotate(right, _ROTATIONS[(done - 1) % 8]), left)
        if done % 4 == 0:
            injection = done // 4
            left = left + keys[injection % 3]
            right = right + (keys[(injection + 1) % 3] + injection)
    return left, right


def normal_from_bits(bits: tf.Tensor) -> tf.Tensor:
    """The top bit gives the sign, and the other 31 the tail probability p in (0, 1/2)."""
    signed = tf.bitcast(bits, tf.int32)
    scaled_tail = tf.cast(bitwise.bitwise_and(signed, 2**31 - 1), tf.float32) + 0.5
    # The quantile is nearly linear in sqrt(-log2 p).
    depth = tf.sqrt(_negative_log2(scaled_tail * 2.0**-32)) - 1.0
    # Signed after the division, XLA would store the quotient and compute the bits a second time.
    numerator = _polynomial(_QUANTILE_NUMERATOR, depth) * tf.where(signed < 0, -1.0, 1.0)
    return numerator / _polynomial(_QUANTILE_DENOMINATOR, depth)


def _negative_log2(x: tf.Tensor) -> tf.Tensor:
    bits = tf.bitcast(x, tf.int32)
    negative_exponent = tf.cast(127 - bitwise.right_shift(bits, 23), tf.float32)
    mantissa = tf.cast(bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) * 2.0**-23
    return negative_exponent - _polynomial(_LOG2_1P, mantissa)


def _polynomial(coefficients: Sequence[float], x: tf.Tensor) -> tf.Tensor:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient if coefficient else value * x
    return value


def _positions(shape: Any) -> tf.Tensor:
    """Row-major positions, as rows plus columns: XLA would keep a full range as a constant."""
    sizes = tf.unstack(shape) if tf.is_tensor(shape) else list(shape)
    positions = tf.constant(0)
    for size in sizes:
        size = tf.cast(size, tf.int32)
        positions = positions[..., tf.newaxis] * size + tf.range(size)
    return tf.cast(positions, tf.uint32)


def _rotate(x: tf.Tensor, distance: int) -> tf.Tensor:
    return bitwise.bitwise_or(
        bitwise.left_shift(x, distance), bitwise.right_shift(x, 32 - distance)
    )


def _word(value: Any) -> tf.Tensor:
    if isinstance(value, int):
        return tf.constant(value % 2**32, tf.uint32)
    return tf.cast(value, tf.uint32)
