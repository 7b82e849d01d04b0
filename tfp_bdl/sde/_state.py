"""The state of an SDE as a flat list of tensors of one dtype, and arithmetic on such lists."""

from typing import Any, TypeAlias

import tensorflow as tf

from tfp_bdl._base import checks

# A state's tensors. In a list of noises, None stands for a part that has no noise.
Parts: TypeAlias = list[Any]


class Structure:
    """The nested structure of the user's state, and its initial value as a flat list."""

    def __init__(self, initial_state: Any) -> None:
        self.initial = to_parts("initial_state", initial_state)
        self.dtype = self.initial[0].dtype
        self.is_nested = tf.nest.is_nested(initial_state)
        self._nest = tf.nest.map_structure(lambda _: 0, initial_state)

    def pack(self, parts: Parts) -> Any:
        return tf.nest.pack_sequence_as(self._nest, parts)

    def flatten(self, name: str, nest: Any) -> Parts:
        try:
            tf.nest.assert_same_structure(self._nest, nest, check_types=False)
        except (TypeError, ValueError):
            rule = f"a nest like the state, {self.pack([part.shape for part in self.initial])}"
            raise ValueError(checks.message(name, rule, nest)) from None
        return tf.nest.flatten(nest)


def to_parts(name: str, state: Any) -> Parts:
    """Python numbers and integers take the type of the other parts, or else float32."""
    leaves = tf.nest.flatten(state)
    if not leaves or any(leaf is None for leaf in leaves):
        raise ValueError(checks.message(name, "a tensor or a nest of tensors", state))
    types = {tf.as_dtype(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype")}
    types = {dtype for dtype in types if not dtype.is_integer} or {tf.float32}
    if types not in ({tf.float32}, {tf.float64}):
        rule = "all float32 or all float64 (the drift may compute in lower precision)"
        raise TypeError(checks.message(name, rule, sorted(dtype.name for dtype in types)))
    (dtype,) = types
    return [as_type(leaf, dtype) for leaf in leaves]


def as_type(value: Any, dtype: tf.DType) -> tf.Tensor:
    """Unlike `tf.cast`, it does not round a Python number to float32 on its way to float64."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def scaled(factor: Any, parts: Parts) -> Parts:
    return [part if part is None else factor * part for part in parts]


def plus(parts: Parts, *terms: tuple[Any, Parts]) -> Parts:
    """`parts` plus each `(factor, parts)`."""
    for factor, others in terms:
        parts = add(parts, scaled(factor, others))
    return parts


def add(first: Parts, second: Parts) -> Parts:
    return [a if b is None else a + b for a, b in zip(first, second, strict=True)]


def minus(first: Parts, second: Parts) -> Parts:
    return [a if b is None else a - b for a, b in zip(first, second, strict=True)]


def compensated_sum(parts: Parts, change: Parts, compensation: Parts) -> tuple[Parts, Parts]:
    """Kahan's summation: `parts + change + compensation`, and the rounding error of that sum."""
    change = add(change, compensation)
    total = add(parts, change)
    return total, [tf.stop_gradient(part) for part in minus(change, minus(total, parts))]


def largest(parts: Parts) -> tf.Tensor:
    """The largest absolute value."""
    return tf.reduce_max([tf.reduce_max(tf.abs(part)) for part in parts])


def all_finite(parts: Parts) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in parts])


def new_buffers(parts: Parts, size: Any) -> list[tf.TensorArray]:
    """A `TensorArray` of `size` per part. The first entry is filled, which tells XLA its shape."""
    buffers = [
        tf.TensorArray(part.dtype, size, element_shape=part.shape, clear_after_read=False)
        for part in parts
    ]
    return write_parts(buffers, 0, parts)


def write_parts(buffers: list[tf.TensorArray], index: Any, parts: Parts) -> list[tf.TensorArray]:
    return [buffer.write(index, part) for buffer, part in zip(buffers, parts, strict=True)]
