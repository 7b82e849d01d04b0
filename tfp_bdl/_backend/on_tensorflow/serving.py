"""What a served model needs in order to be differentiated and exported."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import internals
from tfp_bdl._backend.on_tensorflow.compiling import for_any_batch
from tfp_bdl._base.types import Nest

# Whether a draw's noise is kept in variables. Converters lack the operations that would draw it.
KEEPS_NOISE = True

# Abramowitz & Stegun 1964, 7.1.26, with the highest power first. Its error is at most 1.5e-7.
_ERFC_RATE = 0.3275911
_ERFC_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def _erfc(x: tf.Tensor) -> tf.Tensor:
    sign = tf.where(x < 0, -1.0, 1.0)  # The gradient of `abs` would be wrong at zero.
    t = 1 / (1 + _ERFC_RATE * sign * x)
    return 1 - sign + sign * tf.math.polyval(list(_ERFC_POLYNOMIAL), t) * tf.exp(-x * x)


def _expm1(x: tf.Tensor) -> tf.Tensor:
    return tf.tanh(x / 2) * (tf.exp(x) + 1)


# For `Program.replay`: the operations of GELU and CELU that ONNX or LiteRT lacks.
SUBSTITUTES: dict[str, Callable[..., tf.Tensor]] = {"Erfc": _erfc, "Expm1": _expm1}


class TracedCall:
    """Traced once for all batch sizes. An export does not look inside it, as it would a function.

    Its gradient is a function of its own. For a persistent tape TensorFlow would prepare the
    derivatives of every order, which for nested loops takes minutes.
    """

    def __init__(self, function: Callable[[Nest], dict[str, tf.Tensor]]) -> None:
        self._forward = tf.function(function, autograph=False)
        self._backward = tf.function(self._pull_back, autograph=False)

    def __call__(self, inputs: Nest, variables: Sequence[keras.Variable]) -> dict[str, tf.Tensor]:
        """`variables` are those that the function reads."""
        inputs = tf.nest.map_structure(
            lambda each: each if each is None else tf.convert_to_tensor(each),
            keras.tree.lists_to_tuples(inputs),
        )
        if not (reals := _reals_in(inputs)) or not internals.count_tapes(reals):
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


def holder_of(tables: Sequence[Any]) -> Any:
    """To be an attribute of a layer, where an export finds the lookup tables."""
    holder = tf.Module()
    holder.tables = tables
    return holder


def variable(value: tf.Tensor) -> Any:
    """One that Keras does not save."""
    return tf.Variable(value, trainable=False)


def one_after_another(
    function: Callable[[Nest], list[tf.Tensor]], draws: Nest, count: int, like: list[tf.Tensor]
) -> list[tf.Tensor]:
    """A loop that appends its results, so that a converter needs no `TensorArray`."""

    def step(index: tf.Tensor, results: list[tf.Tensor], _: Nest) -> Nest:
        found = function(tf.nest.map_structure(lambda each: tf.gather(each, index), draws))
        pairs = zip(results, found, strict=True)
        results = [tf.concat([old, tf.reshape(new, [-1])], 0) for old, new in pairs]
        return index + 1, results, [tf.shape(each) for each in found]

    results = [tf.zeros([1], each.dtype) for each in like]  # Nor any empty tensor.
    shapes = [tf.zeros([each.shape.rank], tf.int32) for each in like]
    _, results, shapes = tf.while_loop(
        lambda index, *_: index < count,
        step,
        (0, results, shapes),
        shape_invariants=(
            tf.TensorShape([]),
            [tf.TensorShape([None])] * len(like),
            [s.shape for s in shapes],
        ),
        parallel_iterations=1,
        maximum_iterations=count,
    )
    return [
        tf.reshape(flat[1:], [count, *(n or shape[axis] for axis, n in enumerate(each.shape))])
        for flat, shape, each in zip(results, shapes, like, strict=True)
    ]


def _reals_in(inputs: Nest) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(inputs) if each is not None and each.dtype.is_floating]
