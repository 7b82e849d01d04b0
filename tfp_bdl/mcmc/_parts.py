"""States as lists of tensors, called parts, whose leading axes index the chains."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow_probability import bijectors as tfb

from tfp_bdl import schedules
from tfp_bdl._backend.on_tensorflow import autodiff, ops
from tfp_bdl._base import Nest, TensorLike, checks

Parts: TypeAlias = list[tf.Tensor]
# A tensor or a list of them, whose leading axes are chains.
ChainState: TypeAlias = Nest
# A kernel's named tuple. Each starts with the same five fields, from `step` on.
KernelResults: TypeAlias = Any
# `(*state_parts) -> [*chains]`.
LogPriorFn: TypeAlias = Callable[..., TensorLike]
# `(*state_parts, batch) -> [*chains, examples]`.
LogLikelihoodFn: TypeAlias = Callable[..., TensorLike]
# One for all the parts of the state, or one for each.
Bijectors: TypeAlias = tfb.Bijector | Sequence[tfb.Bijector] | None
# From the step's index to a value.
Schedule: TypeAlias = Callable[[tf.Tensor], TensorLike]
StepSizeSpec: TypeAlias = TensorLike | Sequence[TensorLike] | Schedule
# `(state_parts, seed) -> state_parts`.
NewStateFn: TypeAlias = Callable[[Parts, tf.Tensor], Parts]
# `(state_parts, seed) -> (state_parts, log q(old | new) - log q(new | old))`.
ProposalFn: TypeAlias = Callable[[Parts, tf.Tensor], tuple[Parts, TensorLike]]


class StepSize:
    """A number, a tensor, a list with one of those per state part, or a function of the step."""

    def __init__(self, value: StepSizeSpec) -> None:
        self._value = value if callable(value) else tf.nest.map_structure(_check_step_size, value)
        self.cycles = schedules.cycles_of(value)

    def at(self, step: tf.Tensor, dtype: tf.DType) -> Any:
        value = self._value(step) if callable(self._value) else self._value
        if not tf.nest.is_nested(value):
            return ops.cast(value, dtype)
        return [ops.cast(size, dtype) for size in tf.nest.flatten(value)]

    def per_part(self, step: tf.Tensor, parts: Parts) -> Parts:
        sizes = self.at(step, parts[0].dtype)
        sizes = sizes if isinstance(sizes, list) else [sizes] * len(parts)
        if len(sizes) != len(parts) or not all(
            size.shape.is_fully_defined() and checks.broadcasts_to(size.shape, part.shape)
            for size, part in zip(sizes, parts, strict=True)
        ):
            raise ValueError(
                "`step_size` must broadcast to every part of the state, or be a list with an entry "
                f"for each. Received: shapes {shapes(sizes)}, for a state of shapes {shapes(parts)}"
            )
        return sizes


def from_state(state: Any, name: str = "current_state") -> Parts:
    # One tensor given as two parts must become two, or each would get both gradients.
    parts = [tf.identity(tf.convert_to_tensor(part)) for part in tf.nest.flatten(state)]
    if not parts or not all(part.shape.is_fully_defined() for part in parts):
        raise ValueError(
            f"`{name}` must be a tensor or a list of tensors, of known shapes. "
            f"Received: shapes {shapes(parts)}"
        )
    return parts


def shapes(parts: Sequence[tf.Tensor]) -> list[Any]:
    return [part.shape if part.shape.rank is None else tuple(part.shape) for part in parts]


def require_real(parts: Parts) -> None:
    """Gradients need one floating dtype, precise enough not to round the noise away."""
    if {part.dtype for part in parts} not in ({tf.float32}, {tf.float64}):
        raise TypeError(
            "The parts of the state must be all float32 or all float64. "
            f"Received: {[part.dtype.name for part in parts]}"
        )


def select(is_chosen: tf.Tensor, chosen: Any, other: Any) -> Any:
    """Takes each chain's values from the nest `chosen` if `is_chosen`, and else from `other`."""

    def choose(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        padding = [1] * (first.shape.rank - is_chosen.shape.rank)
        return tf.where(tf.reshape(is_chosen, [*is_chosen.shape, *padding]), first, second)

    return tf.nest.map_structure(choose, chosen, other)


def total(parts: Parts, chains: tf.TensorShape) -> tf.Tensor:
    """Each chain's sum over all its elements."""
    return tf.add_n([tf.reduce_sum(part, _event_axes(part, chains)) for part in parts])


def all_true(parts: Parts, chains: tf.TensorShape) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(part, _event_axes(part, chains)) for part in parts], 0)


def are_finite(parts: Parts, chains: tf.TensorShape) -> tf.Tensor:
    real = [tf.math.is_finite(part) for part in parts if part.dtype.is_floating]
    return all_true(real, chains) if real else tf.ones(chains, tf.bool)


def to_float64(parts: Parts) -> Parts:
    return [tf.cast(part, tf.float64) for part in parts]


def gradient(function: Callable[[Parts], tf.Tensor], position: Parts) -> Parts:
    """The gradient of the sum of `function`, which is each chain's own as they do not interact."""
    pairs = zip(autodiff.gradient(function, position), position, strict=True)
    return [tf.ensure_shape(slope, part.shape) for slope, part in pairs]


def _event_axes(part: tf.Tensor, chains: tf.TensorShape) -> list[int]:
    return list(range(chains.rank, part.shape.rank))


def _check_step_size(size: Any) -> Any:
    if tf.is_symbolic_tensor(size) or isinstance(size, tf.Variable):
        return size
    if np.ndim(size) == 0:
        return checks.positive("step_size", size)
    if not np.all(np.isfinite(size) & (np.asarray(size) > 0)):
        raise ValueError(checks.message("step_size", "positive and finite", size))
    return size
