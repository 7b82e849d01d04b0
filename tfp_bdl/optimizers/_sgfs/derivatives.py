"""The derivatives that SGFS needs beyond the batch's gradient, taken from a Keras model."""

from typing import Any

import keras
import tensorflow as tf

from tfp_bdl import priors
from tfp_bdl._backend import keras_internals, replicas, vectorizing
from tfp_bdl._model.log_density import VariablePrior
from tfp_bdl._model.preprocessing import marked
from tfp_bdl._model.substitution import call_with
from tfp_bdl.updates import fisher_scoring


def example_gradients(model: keras.Model, data: Any) -> list[tf.Tensor]:
    """Per trainable weight, `[examples, ...]`: the gradients whose mean is that of the data loss.

    Only the model is vectorised. The loss runs once on the whole batch, as Keras runs it, and row
    i of its gradient with respect to the outputs belongs to example i alone.
    """
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    outputs = model(x, training=True)
    # Copies, so that a head that feeds another head is not credited with that one's loss too.
    heads = [keras_internals.masked_copy(head) for head in keras.tree.flatten(outputs)]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(heads)
        loss = model.compute_loss(x, y, keras.tree.pack_sequence_as(outputs, heads), sample_weight)
        total = loss * tf.cast(tf.shape(heads[0])[0] * replicas.count(), loss.dtype)
    slopes = tape.gradient(total, heads, unconnected_gradients="zero")
    inputs = keras.tree.flatten(x)

    def of_one(example: Any) -> list[tf.Tensor]:
        rows, row_slopes = example
        given = iter(rows)
        single = [None if leaf is None else next(given) for leaf in inputs]
        return _pull_back(model, keras.tree.pack_sequence_as(x, single), row_slopes)

    present = [tf.convert_to_tensor(leaf) for leaf in inputs if leaf is not None]
    return vectorizing.map_examples(of_one, (present, [tf.convert_to_tensor(s) for s in slopes]))


def over_replicas(
    gradient: tf.Tensor, examples: tf.Tensor, *, diagonal: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The whole batch's gradient, the covariance of its examples' gradients, and its size.

    `gradient` is this replica's as Keras gives it, divided by the number of replicas.
    """
    size = tf.cast(tf.shape(examples)[0], examples.dtype)
    if replicas.count() == 1:
        return gradient, fisher_scoring.covariance(examples, diagonal=diagonal), size
    gradient, summed, size = replicas.total(
        [gradient * (size * replicas.count()), tf.reduce_sum(examples, 0), size]
    )
    centred = examples - summed / size
    scatter = (
        tf.reduce_sum(tf.square(centred), 0)
        if diagonal
        else tf.matmul(centred, centred, transpose_a=True)
    )
    return gradient / size, replicas.total(scatter) / tf.maximum(size - 1, 1), size


def prior_curvature(
    value: tf.Tensor, prior: priors.Prior | None, variable: Any, num_data: int
) -> tf.Tensor:
    """The curvature, by element, of the prior and the variable's regularizer together."""
    score = VariablePrior(prior, getattr(variable, "regularizer", None), num_data).score
    return fisher_scoring.prior_terms(score, value, tf.zeros_like(value))[1]


def _pull_back(model: keras.Model, x: Any, slopes: list[tf.Tensor]) -> list[tf.Tensor]:
    """The vector-Jacobian product: `slopes` on the model's outputs, carried to its weights."""
    variables = model.trainable_weights
    values = [tf.identity(variable.value) for variable in variables]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(values)
        # cuDNN's operations cannot be vectorised.
        call = call_with(model, variables, values, marked(x), training=True, use_cudnn=False)
    if call.changed:
        raise ValueError(
            "SGFS needs each example's loss to be a fixed function of the weights. Freeze or "
            "remove BatchNormalization, and remove random layers such as Dropout; or use SGHMC. "
            f"Received: a model whose training step changes {call.changed}"
        )
    heads = keras.tree.flatten(call.outputs)
    gradients = tape.gradient(heads, values, slopes, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in gradients]
