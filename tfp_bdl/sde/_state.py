"""The state of an SDE as a flat list of tensors of one dtype, and arithmetic on such lists."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl.sde._backend import primitives

# A state's tensors. In a list of noises, None stands for a part that has no noise.
Parts: TypeAlias = list[Any]

as_type = primitives.as_type


class Structure:
    """The nested structure of the user's state, and its initial value as a flat list."""

    def __init__(self, initial_state: Nest, name: str = "initial_state") -> None:
        self.initial = _to_parts(name, initial_state)
        self.dtype = ops.dtype_of(self.initial[0])
        self.is_nested = keras.tree.is_nested(initial_state)
        numbered = keras.tree.pack_sequence_as(initial_state, range(len(self.initial)))
        self._positions = keras.tree.map_structure(_leaves(numbered).index, numbered)

    def pack(self, parts: Parts) -> Nest:
        return keras.tree.map_structure(parts.__getitem__, self._positions)

    def flatten(self, name: str, nest: Nest) -> Parts:
        if _plain(nest, lambda _: 0) != _plain(self._positions, lambda _: 0):
            shapes = self.pack([ops.static_shape(part) for part in self.initial])
            raise ValueError(checks.message(name, f"a nest like the state, {shapes}", nest))
        return _leaves(nest)


def _plain(nest: Nest, convert: Any) -> Nest:
    """The nest in plain dicts and lists, so that a drift may return a tuple for a list."""
    if isinstance(nest, Mapping):
        return {key: _plain(value, convert) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [_plain(value, convert) for value in nest]
    return convert(nest)


def _leaves(nest: Nest) -> Parts:
    return keras.tree.flatten(_plain(nest, lambda leaf: leaf))


def _to_parts(name: str, state: Nest) -> Parts:
    """Python numbers and integers take the type of the other parts, or else float32."""
    leaves = _leaves(state)
    if not leaves or not all(hasattr(x, "dtype") or np.isscalar(x) for x in leaves):
        rule = "a tensor, or tensors nested in dicts, lists and tuples"
        raise ValueError(checks.message(name, rule, state))
    types = {keras.backend.standardize_dtype(x.dtype) for x in leaves if hasattr(x, "dtype")}
    types = {dtype for dtype in types if "int" not in dtype} or {"float32"}
    if types not in ({"float32"}, {"float64"}):
        rule = "all float32 or all float64 (the drift may compute in lower precision)"
        raise TypeError(checks.message(name, rule, sorted(types)))
    (dtype,) = types
    return [as_type(leaf, dtype) for leaf in leaves]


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
    return total, [ops.stop_gradient(part) for part in minus(change, minus(total, parts))]


def largest(parts: Parts) -> Tensor:
    """The largest absolute value."""
    return ops.amax(ops.stack([primitives.largest_magnitude(part) for part in parts]))


def all_finite(parts: Parts) -> Tensor:
    return ops.all(ops.stack([ops.all(ops.isfinite(part)) for part in parts]))


def dot(first: Parts, second: Parts) -> Tensor:
    return ops.add_n([ops.sum(a * b) for a, b in zip(first, second, strict=True)])


def length(parts: Parts) -> Tensor:
    return ops.sqrt(dot(parts, parts))


def row_lengths(matrix: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(matrix), -1))


def new_buffers(parts: Parts, size: Any) -> list[Any]:
    return [primitives.new_buffer(part, size) for part in parts]


def write_parts(buffers: list[Any], index: Any, parts: Parts) -> list[Any]:
    return [primitives.write(b, index, part) for b, part in zip(buffers, parts, strict=True)]
