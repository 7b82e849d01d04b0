"""Keeping a model's padding out of its loss and its scores, or refusing to score it."""

import keras
import numpy as np

from tfp_bdl._backend import keras_internals, masks, ops, probes
from tfp_bdl._base.types import Nest, TensorLike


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
