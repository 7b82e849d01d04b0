"""Normal draws as a pure function of a key, a step and the element's position.

A sampler's update costs mostly its noise. Every operation here is element-wise, so XLA
fuses the draw into the update that uses it and the noise is never written to memory. The bits are
Threefry-2x32-13 (Salmon et al. 2011, "Parallel random numbers: as easy as 1, 2, 3") of the counter
(position, step). They are the same on both backends, compiled or not, and on every replica.

No arithmetic is in int32, which TensorFlow does on the host even where it has a GPU.

A draw has at most 2**31 elements, and the noise repeats after 2**32 steps.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS = 13  # The fewest that pass TestU01's BigCrush.

# Minimax fits, highest power first. TensorFlow's own `log` and `erfinv` handle special values that
# cannot occur here, and cost more than the rest of a sampler's update.
_LOG2_1P = (-0.0264566247, 0.123449277, -0.279535955, 0.458269838, -0.718281734, 1.44255313, 0.0)
_QUANTILE_NUMERATOR = (0.279325318, 1.50169804, 1.73730218, 0.0)
_QUANTILE_DENOMINATOR = (0.236665788, 1.05672255, 1.0)


def make_key(seed: Any, purpose: str, index: Any = 0) -> Tensor:
    """A `uint32[2]` key. `purpose` keeps apart the streams of objects that share a seed."""
    library = ops.namespace(seed, index)
    stream = _word(zlib.crc32(purpose.encode()), library) + _word(index, library)
    return ops.stack([_word(seed, library), stream])


def fold_in(key: Tensor, number: Any) -> Tensor:
    """A new key, independent of `key` and of its other folds."""
    library = ops.namespace(key)
    # No draw reaches this position, so a folded key never repeats a draw's bits.
    return ops.stack(threefry(key, (_word(2**32 - 1, library), _word(number, library))))


def normal(shape: Any, key: Tensor, step: Any = 0, dtype: Any = "float32") -> Tensor:
    """Independent standard normal draws, each within 2e-5 of its exact quantile, to 6.3 sd."""
    return normal_at(_positions(shape, ops.namespace(key)), key, step, dtype)


def normal_at(positions: Tensor, key: Tensor, step: Any, dtype: Any) -> Tensor:
    """Some elements of `normal`. With a key of shape `[2, *positions.shape]`, each has its own."""
    bits, _ = threefry(key, (positions, _word(step, ops.namespace(key))))
    return ops.cast(normal_from_bits(bits), dtype)


def threefry(
    key: Tensor, counter: tuple[Tensor, Tensor], rounds: int = _ROUNDS
) -> tuple[Tensor, Tensor]:
    """Two random words for each pair of counter words."""
    first, second = ops.unstack(key, 2)
    keys = (first, second, first ^ second ^ _KEY_PARITY)
    left, right = counter[0] + first, counter[1] + second
    for done in range(1, rounds + 1):
        left = left + right
        right = _rotate(right, _ROTATIONS[(done - 1) % 8]) ^ left
        if done % 4 == 0:
            injection = done // 4
            left = left + keys[injection % 3]
            right = right + (keys[(injection + 1) % 3] + injection)
    return left, right


def normal_from_bits(bits: Tensor) -> Tensor:
    """The top bit gives the sign, and the other 31 the tail probability p in (0, 1/2)."""
    scaled_tail = _signed_value(bits & (2**31 - 1)) + 0.5
    # The quantile is nearly linear in sqrt(-log2 p).
    depth = ops.sqrt(_negative_log2(scaled_tail * 2.0**-32)) - 1.0
    # With the sign applied after the division, XLA would store the quotient and redo the bits.
    sign = ops.where(_signed_value(bits) < 0, -1.0, 1.0)
    numerator = _polynomial(_QUANTILE_NUMERATOR, depth) * sign
    return numerator / _polynomial(_QUANTILE_DENOMINATOR, depth)


def _negative_log2(x: Tensor) -> Tensor:
    bits = ops.bitcast(x, "uint32")
    negative_exponent = 127.0 - _signed_value(ops.right_shift(bits, 23))
    mantissa = _signed_value(bits & (2**23 - 1)) * 2.0**-23
    return negative_exponent - _polynomial(_LOG2_1P, mantissa)


def _signed_value(words: Tensor) -> Tensor:
    """The words as int32, in float32. A CPU converts signed integers faster than unsigned ones."""
    return ops.cast(ops.bitcast(words, "int32"), "float32")


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient if coefficient else value * x
    return value


def _positions(shape: Any, library: Any) -> Tensor:
    """Row-major positions, as rows plus columns: XLA would keep a full range as a constant."""
    sizes = ops.unstack(shape) if ops.is_tensor(shape) else list(shape)
    positions = library.cast(0, "uint32")
    for size in sizes:
        stride = ops.cast(size, "uint32") if ops.is_tensor(size) else size
        positions = positions[..., None] * stride + library.word_range(size)
    return ops.cast(positions, "uint32")


def _rotate(x: Tensor, distance: int) -> Tensor:
    return ops.left_shift(x, distance) | ops.right_shift(x, 32 - distance)


def _word(value: Any, library: Any) -> Tensor:
    return library.cast(value % 2**32 if isinstance(value, int) else value, "uint32")
