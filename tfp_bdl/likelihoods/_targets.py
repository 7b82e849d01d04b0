"""Fitting targets to a model's outputs: no broadcasting, and no invalid value goes unnoticed."""

import math
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Shape, Tensor, TensorLike
from tfp_bdl._keras import keras_internals, masks, probes

# MERGED _targets


def reshape(y: Tensor, static_shape: Shape, shape: Any) -> Tensor:
    """`y` in the given shape, from which it may differ only by a last axis of length 1."""
    if not differs_by_unit_axis(y.shape, static_shape):
        raise ValueError(
            f"The targets `y` must have the shape {static_shape} that the likelihood reads from "
            f"the model's outputs. Received: y.shape={y.shape}"
        )
    return ops.ensure_shape(ops.reshape(y, shape), static_shape)


def require(y: Tensor, is_valid: Tensor, rule: str) -> None:
    """Raises on an invalid target. XLA cannot raise: there the caller has the loss `poisoned`."""
    message = f"The targets `y` must be {rule}. Received:"
    hint = "(One that is missing needs a sample weight of 0.)"
    if not ops.has_value(is_valid):
        ops.assert_all(is_valid, y, message, hint)
    elif not np.all(is_valid := np.asarray(is_valid)):
        culprit = np.asarray(ops.stop_gradient(y))[~is_valid][0]
        raise ValueError(f"{message} {culprit} {hint}")


def poisoned(terms: Tensor, is_valid: Tensor) -> Tensor:
    return terms + ops.where(is_valid, ops.zeros([], terms.dtype), np.nan)


def align(values: TensorLike, reference: Tensor) -> Tensor:
    """Per-example or per-step `values`, with axes added or dropped to broadcast to `reference`."""
    values = ops.convert(values)
    while values.ndim > reference.ndim:
        values = ops.squeeze(values, -1)
    while values.ndim < reference.ndim:
        values = values[..., None]
    return values


def unpadded(values: Tensor, mask: TensorLike | None) -> Tensor:
    """Zero at masked steps."""
    return values if mask is None else ops.where(align(mask, values), values, 0)


def sum_per_example(values: Tensor) -> Tensor:
    return ops.sum(values, list(range(1, values.ndim)))


def look_like_probabilities(outputs: np.ndarray) -> bool:
    """For a softmax that the tensor does not show: distinct rows that all lie on the simplex."""
    if outputs.min() < 0 or outputs.shape[-1] < 2:
        return False
    rows = outputs.reshape(-1, outputs.shape[-1])
    is_soft = ((rows > 0) & (rows < 1)).any()
    return bool(is_soft and np.allclose(rows.sum(axis=1), 1, atol=1e-3) and (rows != rows[0]).any())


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
    """None if that is not known while tracing."""
    is_known = getattr(shape, "rank", 0) is not None and all(size is not None for size in shape)
    return math.prod(size or 0 for size in shape) if is_known else None


# MERGED _weighting:
# Sample weights and padding masks, laid over the targets. One of weight 0 is never read.
#
# Weights have the targets' leading axes: the examples', and then perhaps the steps' or the pixels'.


def combine_weights(mask: TensorLike | None, sample_weight: TensorLike | None) -> Tensor | None:
    if sample_weight is None:
        return None if mask is None else ops.convert(mask)
    weights = sample_weight if ops.is_tensor(sample_weight) else np.asarray(sample_weight)
    weights = ops.convert(weights)
    if mask is None:
        return weights
    mask = ops.convert(mask)
    finer = max(mask, weights, key=lambda each: each.ndim)
    return ops.where(align(mask, finer), align(weights, finer), ops.zeros([], weights.dtype))


def is_read(weights: TensorLike | None) -> Tensor | None:
    return None if weights is None else ops.cast(weights, "bool")


def weighted(terms: Tensor, weights: TensorLike | None) -> Tensor:
    """Zero where the weight is, whatever the term."""
    if weights is None:
        return terms
    weights = broadcast_weights(weights, terms)
    return ops.where(ops.cast(weights, "bool"), terms, 0) * ops.cast(weights, terms.dtype)


def broadcast_weights(weights: TensorLike, terms: Tensor) -> Tensor:
    """In the shape of `terms`, which are never broadcast to more weights."""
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
        ops.broadcast_to(align(weights, terms), ops.dynamic_shape(terms)), terms.shape
    )


def with_stand_ins(y: Tensor, is_read: Tensor | None) -> Tensor:
    """A copy of a target that is read, in place of each that is not; ones, if none is.

    Its term is dropped later, but a NaN there would still reach the gradient.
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


def gated(outputs: Tensor, is_read: Tensor | None) -> Tensor:
    """The same values. No gradient, NaN or not, reaches an example of which nothing is read."""
    if is_read is None or not is_read.ndim:
        return outputs
    counts = ops.any(is_read, list(range(1, is_read.ndim)))
    return gated_by_target(outputs, counts)


def gated_by_target(parameter: Tensor, is_read: Tensor) -> Tensor:
    """As `gated`, for a parameter that has the targets' axes."""
    found = ops.where(
        broadcast_weights(is_read, parameter), parameter, ops.stop_gradient(parameter)
    )
    return ops.ensure_shape(found, parameter.shape)


# MERGED _padding:
# Keeping a model's padding out of its loss and its scores, or refusing to score it.


def require_mask(lost_in: str | None, weights: TensorLike | None) -> None:
    """`lost_in` is from `masks.lost_in`. A weight for each step does the work of a mask."""
    shape = () if weights is None else tuple(getattr(weights, "shape", None) or np.shape(weights))
    if lost_in and shape[1:2] in ((), (1,)):
        raise ValueError(
            f"The model masks padding, but the mask is lost in {lost_in}, so padded steps would be "
            "scored as if they were data. If each step stays in its place there, do that work in a "
            "layer with `supports_masking = True`. Or give a `sample_weight` for each step, which "
            "is 0 for padding."
        )


def recover_mask(head: TensorLike) -> None:
    """Inside `fit` or `evaluate`, gives a head the mask that Keras dropped on the way to it.

    The user's model has run already, so a copy runs again. Only the copy's masks are read, so a
    compiled step does none of its other work.
    """
    shape = (ops.static_shape(head) or ()) if ops.is_tensor(head) else ()
    if len(shape) < 2 or keras_internals.mask_of(head) is not None or masks.lost_in(head):
        return
    model = probes.scored_model()
    # Keras leaves the masks out of the pass that builds a model.
    if model is None or probes.is_building() or not masks.may_drop_one(model):
        return
    x, heads = _scored_batch()
    lengths = [tuple(each.shape)[1:2] for each in keras.tree.flatten(x) if ops.is_tensor(each)]
    if len(shape) == 2 and shape[1:] not in lengths:
        return  # It has no axis of steps.
    places = [i for i, each in enumerate(keras.tree.flatten(heads)) if each is head]
    if x is not None and places:
        masks.hand_over(keras.tree.flatten(_followed_pass(model, x))[places[0]], head)
    elif x is None and _may_give_padded_steps(model):
        masks.note_loss(head, "a hand-written step, whose inputs the likelihood cannot see")


def _scored_batch() -> tuple[Nest, Nest]:
    """The inputs, or None, and the outputs. `compute_loss` itself deletes the inputs."""
    if found := probes.locals_of("_compute_loss", "x", "y_pred"):
        return found[0], found[1]
    [heads] = probes.locals_of("compute_loss", "y_pred") or [None]
    return keras.utils.unpack_x_y_sample_weight(probes.step_data())[0], heads


def _followed_pass(model: keras.Model, x: Nest) -> Nest:
    copy = keras_internals.shallow_copy(model)
    masks.follow(copy)
    with keras_internals.without_autocast():  # TensorFlow would keep a loop that reads variables.
        values = [(each, ops.stop_gradient(each.value)) for each in model.variables]
    with keras.StatelessScope(values, initialize_variables=False):
        return copy(x, training=False)


def _may_give_padded_steps(model: keras.Model) -> bool:
    layers = keras_internals.all_layers(model)
    keep_steps = [each.return_sequences for each in layers if isinstance(each, keras.layers.RNN)]
    return any(map(masks.makes_one, layers)) and (not keep_steps or any(keep_steps))
