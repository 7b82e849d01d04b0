"""The served model's one traced function, and its gradient."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfp_bdl._backend import tensorflow_internals
from tfp_bdl._base.types import Nest
from tfp_bdl._model.function import for_any_batch


class TracedCall:
    """Traced once for all batch sizes. An export does not look inside it, as it would a function.

    Its gradient is a function of its own. For a persistent tape TensorFlow would prepare the
    derivatives of every order, which for nested loops takes minutes.
    """

    def __init__(self, function: Callable[[Nest], dict[str, tf.Tensor]]) -> None:
        self._forward = tf.function(function, autograph=False)
        self._backward = tf.function(self._pull_back, autograph=False)

    def __call__(self, inputs: Nest) -> dict[str, tf.Tensor]:
        inputs = tf.nest.map_structure(
            lambda each: each if each is None else tf.convert_to_tensor(each),
            keras.tree.lists_to_tuples(inputs),
        )
        if not (reals := _reals_in(inputs)) or not tensorflow_internals.count_tapes(reals):
            return for_any_batch(self._forward, inputs)

        @tf.custom_gradient
        def watched(*reals: tf.Tensor) -> Nest:
            def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
                cotangents = tf.nest.pack_sequence_as(
                    outputs, list(map(tf.convert_to_tensor, upstream))
                )
                return for_any_batch(self._backward, (inputs, cotangents))

            hidden = tf.nest.map_structure(
                lambda t: t if t is None else tf.stop_gradient(t), inputs
            )
            outputs = for_any_batch(self._forward, hidden)
            return outputs, gradient

        return watched(*reals)

    def _pull_back(self, pair: tuple[Nest, Nest]) -> list[tf.Tensor]:
        inputs, cotangents = pair
        with tf.GradientTape() as tape:
            tape.watch(reals := _reals_in(inputs))
            outputs = for_any_batch(self._forward, inputs)
        return tape.gradient(outputs, reals, cotangents, unconnected_gradients="zero")


def _reals_in(inputs: Nest) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(inputs) if each is not None and each.dtype.is_floating]
