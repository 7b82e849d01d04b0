"""Each example's gradient of a Keras model's loss, which Fisher scoring needs."""

import keras

from tfp_bdl._backend import autodiff, compiling, ops, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._keras import apply, keras_internals
from tfp_bdl._model import forward_pass, mark_preprocessed


def example_gradients(model: keras.Model, data: Nest) -> list[Tensor]:
    """Each example's gradient of the data loss: `[examples, ...]` for each trainable variable.

    Only the model is vectorised. The loss runs once on the whole batch, as Keras runs it, and row
    i of its gradient with respect to the outputs belongs to example i alone.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    outputs = model(x, training=True)

    def total_loss(heads: list[Tensor]) -> Tensor:
        for head, output in zip(heads, _real_heads(outputs), strict=True):
            keras_internals.set_mask(head, keras_internals.mask_of(output))
        given = iter(heads)
        flat = [next(given) if _is_real(each) else each for each in keras.tree.flatten(outputs)]
        loss = model.compute_loss(x, y, keras.tree.pack_sequence_as(outputs, flat), sample_weight)
        return loss * ops.cast(ops.dynamic_shape(heads[0])[0] * replicas.count(), loss.dtype)

    # Copies, so that a head that feeds another head is not credited with that one's loss too.
    slopes = autodiff.gradient(total_loss, list(map(ops.identity, _real_heads(outputs))))
    inputs = keras.tree.flatten(x)

    def of_one(example: Nest) -> list[Tensor]:
        rows, row_slopes = example
        given = iter(rows)
        single = [None if leaf is None else next(given) for leaf in inputs]
        return _pull_back(model, keras.tree.pack_sequence_as(x, single), row_slopes)

    present = [ops.convert(leaf) for leaf in inputs if leaf is not None]
    return compiling.map_examples(of_one, (present, slopes))


def _pull_back(model: keras.Model, x: Nest, slopes: list[Tensor]) -> list[Tensor]:
    """The vector-Jacobian product: `slopes` on the model's outputs, carried to its weights."""
    variables = model.trainable_weights
    # cuDNN's operations cannot be vectorised.
    forward = forward_pass(mark_preprocessed(x), training=True, use_cudnn=False)

    def heads_at(values: list[Tensor]) -> list[Tensor]:
        call = apply(model, variables, values, forward)
        if changed := call.changed(model.non_trainable_variables):
            raise ValueError(
                "SGFS needs each example's loss to be a fixed function of the weights. Freeze or "
                "remove BatchNormalization, and remove random layers such as Dropout; or use "
                f"SGHMC. Received: a model whose training step changes {changed}"
            )
        return _real_heads(call.outputs)

    return autodiff.gradient(heads_at, [ops.identity(each.value) for each in variables], slopes)


def _real_heads(outputs: Nest) -> list[Tensor]:
    """The outputs that have a gradient, unlike a predicted label."""
    return list(filter(_is_real, keras.tree.flatten(outputs)))


def _is_real(head: Tensor) -> bool:
    return keras.backend.is_float_dtype(ops.dtype_of(head))
