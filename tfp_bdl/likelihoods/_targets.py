"""Matching targets, sample weights and padding masks to a model's outputs.

Targets are never broadcast, no invalid value goes unnoticed, and a target of weight 0 is never
read. Weights have the targets' leading axes: the examples, and then perhaps the steps or pixels.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Shape, Tensor, TensorLike, silenced
from tfp_bdl._graph import graphs

LogProb: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Reshaping: TypeAlias = Callable[[Tensor], Tensor]

_TRACED_EXAMPLES = 1009  # No other axis is likely to be this long.


def reshape(y: Tensor, static_shape: Shape, shape: Any) -> Tensor:
    """`y` in the given shape, from which it may differ only by a last axis of length 1."""
    if not differs_by_unit_axis(y.shape, static_shape):
        raise ValueError(
            f"The targets `y` must have the shape {static_shape} that the likelihood reads from "
            f"the model's outputs. Received: y.shape={y.shape}"
        )
    return ops.ensure_shape(ops.reshape(y, shape), static_shape)


def require(y: Tensor, is_valid: Tensor, rule: str) -> None:
    """Raises on an invalid target. XLA cannot raise, so the caller also uses `nan_unless`."""
    message = f"The targets `y` must be {rule}. Received:"
    hint = "(One that is missing needs a sample weight of 0.)"
    if not ops.has_value(is_valid):
        ops.assert_all(is_valid, y, message, hint)
    elif not np.all(is_valid := np.asarray(is_valid)):
        culprit = np.asarray(ops.stop_gradient(y))[~is_valid][0]
        raise ValueError(f"{message} {culprit} {hint}")


def nan_unless(terms: Tensor, is_valid: Tensor) -> Tensor:
    return terms + ops.where(is_valid, ops.zeros([], terms.dtype), np.nan)


def _align(values: TensorLike, reference: Tensor) -> Tensor:
    """Per-example or per-step `values`, with axes added or dropped to broadcast to `reference`."""
    values = ops.convert(values)
    while values.ndim > reference.ndim:
        values = ops.squeeze(values, -1)
    while values.ndim < reference.ndim:
        values = values[..., None]
    return values


def unpadded(values: Tensor, mask: TensorLike | None) -> Tensor:
    """`values` with zeros at the masked steps."""
    return values if mask is None else ops.where(_align(mask, values), values, 0)


def sum_per_example(values: Tensor) -> Tensor:
    return ops.sum(values, list(range(1, values.ndim)))


def differs_by_unit_axis(given: Shape, wanted: Shape) -> bool:
    return (
        are_compatible(given, wanted)
        or are_compatible(given, (*wanted, 1))
        or are_compatible((*given, 1), wanted)
    )


def are_compatible(first: Shape, second: Shape) -> bool:
    """Whether two shapes are equal as far as they are known while tracing."""
    if None in (getattr(first, "rank", 0), getattr(second, "rank", 0)):
        return True
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in pairs)


def count_elements(shape: Shape) -> int | None:
    """The size of a tensor of this shape; None if the static shape does not give it."""
    is_known = getattr(shape, "rank", 0) is not None and all(size is not None for size in shape)
    return math.prod(size or 0 for size in shape) if is_known else None


def combine_weights(mask: TensorLike | None, sample_weight: TensorLike | None) -> Tensor | None:
    """The sample weights with zeros at the padding; None if there are neither."""
    if sample_weight is None:
        return None if mask is None else ops.convert(mask)
    weights = sample_weight if ops.is_tensor(sample_weight) else np.asarray(sample_weight)
    weights = ops.convert(weights)
    if mask is None:
        return weights
    mask = ops.convert(mask)
    finer = max(mask, weights, key=lambda each: each.ndim)
    return ops.where(_align(mask, finer), _align(weights, finer), ops.zeros([], weights.dtype))


def is_read(weights: TensorLike | None) -> Tensor | None:
    return None if weights is None else ops.cast(weights, "bool")


def weighted(terms: Tensor, weights: TensorLike | None) -> Tensor:
    """Each term times its weight. A weight of 0 gives 0, even for a NaN."""
    if weights is None:
        return terms
    weights = broadcast_weights(weights, terms)
    return ops.where(ops.cast(weights, "bool"), terms, 0) * ops.cast(weights, terms.dtype)


def broadcast_weights(weights: TensorLike, terms: Tensor) -> Tensor:
    """The weights in the shape of `terms`. The terms are never broadcast to the weights."""
    weights = ops.convert(weights)
    sizes = [*terms.shape, *[1] * weights.ndim]
    pairs = zip(weights.shape, sizes, strict=False)
    if any(own not in (1, None, size) and size is not None for own, size in pairs):
        raise ValueError(
            "`sample_weight` must have a weight for each example, or for each of the values that "
            f"the likelihood scores apart, {terms.shape}; a one-hot row or a censored pair is one. "
            f"Received: shape {weights.shape}"
        )
    return ops.ensure_shape(
        ops.broadcast_to(_align(weights, terms), ops.dynamic_shape(terms)), terms.shape
    )


def fill_unread(y: Tensor, is_read: Tensor | None) -> Tensor:
    """Replaces each unread target by a copy of one that is read, or by ones if none is.

    An unread target's term is dropped later, but a NaN there would still reach the gradient.
    """
    if is_read is None:
        return y
    sizes = list(is_read.shape)[: y.ndim]
    while sizes and sizes[-1] == 1:  # The axes from there on are copied whole.
        sizes.pop()
    axes = max(len(sizes), 1)
    is_read = broadcast_weights(is_read, y)
    first_of_each = is_read[(..., *[0] * (y.ndim - axes))]
    candidates = ops.reshape(y, [ops.size(first_of_each), *ops.shape(y)[axes:]])
    ones = ops.ones([1, *ops.shape(y)[axes:]], y.dtype)
    is_eligible = ops.concatenate([ops.reshape(first_of_each, [-1]), np.ones(1, bool)], 0)
    first = ops.argmax(ops.cast(is_eligible, "int32"))
    filled = ops.where(is_read, y, ops.take(ops.concatenate([candidates, ones], 0), first))
    return ops.ensure_shape(filled, y.shape)


def stop_unread_examples(outputs: Tensor, is_read: Tensor | None) -> Tensor:
    """Stops the gradient, which may be NaN, to each example that has no target to read."""
    if is_read is None or not is_read.ndim:
        return outputs
    counts = ops.any(is_read, list(range(1, is_read.ndim)))
    return stop_unread_gradients(outputs, counts)


def stop_unread_gradients(parameter: Tensor, is_read: Tensor) -> Tensor:
    """Stops the gradient to each unread element of a parameter that has the targets' axes."""
    found = ops.where(
        broadcast_weights(is_read, parameter), parameter, ops.stop_gradient(parameter)
    )
    return ops.ensure_shape(found, parameter.shape)


def require_mask(lost_in: str | None, weights: TensorLike | None) -> None:
    """Refuses a head whose mask was lost (see `masks.lost_in`), unless each step has a weight."""
    shape = () if weights is None else tuple(getattr(weights, "shape", None) or np.shape(weights))
    if lost_in and shape[1:2] in ((), (1,)):
        raise ValueError(
            f"The model masks padding, but the mask is lost in {lost_in}, so padded steps would be "
            "scored as if they were data. If each step stays in its place there, do that work in a "
            "layer with `supports_masking = True`. Or give a `sample_weight` for each step, which "
            "is 0 for padding."
        )


def reshaping_for(log_prob: LogProb, y: Tensor, outputs: Tensor) -> Reshaping:
    """How to shape the targets for a user's `log_prob`: as given, or with a last axis of 1 changed.

    The hazard is targets `[n]` against outputs `[n, 1]`. Broadcasting pairs every target with every
    output, and a sum over the last axis then hides the mistake.
    """
    if _keeps_examples_apart(log_prob, _unchanged, y, outputs) is not False:
        return _unchanged
    options: list[Reshaping] = []
    if are_compatible(y.shape[1:], outputs.shape[1:-1]):
        options.append(_with_unit_axis)
    if list(y.shape[1:][-1:]) == [1]:
        options.append(_without_unit_axis)
    for option in options:
        if _keeps_examples_apart(log_prob, option, y, outputs):
            return option
    raise ValueError(_broadcast_message(y, outputs))


def check_not_broadcast(terms: Tensor, y: Tensor, outputs: Tensor) -> None:
    """Checks the shape of a user's result, which is all that untraceable code shows."""
    size, *most = (count_elements(each.shape) for each in (terms, y, outputs))
    is_larger = None not in most and (size or 0) > max(each or 0 for each in most)
    if is_larger or not are_compatible(terms.shape[:1], outputs.shape[:1]):
        raise ValueError(f"{_broadcast_message(y, outputs)}, which gave the shape {terms.shape}")


def _keeps_examples_apart(
    log_prob: LogProb, reshape: Reshaping, y: Tensor, outputs: Tensor
) -> bool | None:
    """Whether no tensor in its trace has two axes of examples; None if it cannot be traced."""
    with contextlib.suppress(Exception), silenced(), compiling.outside_trace():
        specs = [
            compiling.spec([_TRACED_EXAMPLES, *each.shape[1:]], each.dtype) for each in (y, outputs)
        ]
        program = graphs.Program(lambda y, outputs: log_prob(reshape(y), outputs), specs)
        shapes = [tensor.shape for each in program.operations for tensor in each.outputs]
        is_ambiguous = any(_TRACED_EXAMPLES in spec.shape[1:] for spec in specs)
        return is_ambiguous or all(list(s).count(_TRACED_EXAMPLES) < 2 for s in shapes if s)
    return None


def _unchanged(y: Tensor) -> Tensor:
    return y


def _with_unit_axis(y: Tensor) -> Tensor:
    return y[..., None]


def _without_unit_axis(y: Tensor) -> Tensor:
    return y[..., 0]


def _broadcast_message(y: Tensor, outputs: Tensor) -> str:
    return (
        "A likelihood's `log_prob` or `call` must give a value for each example, or for each of "
        "its targets, and not broadcast one example against another. Received: "
        f"y.shape={y.shape} and outputs.shape={outputs.shape}"
    )
