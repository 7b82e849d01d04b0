"""Running a function on each example of a batch, or on each draw, vectorised where that pays."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def map_examples(function: Callable[[Any], Any], batch: Any) -> Any:
    """The stacked results of `function` on each example, which it gets as a batch of one."""

    @tf.autograph.experimental.do_not_convert
    def on_example(example: Any) -> Any:
        return function(tf.nest.map_structure(lambda row: row[tf.newaxis], example))

    specs = tf.nest.map_structure(lambda part: tf.TensorSpec(part.shape[1:], part.dtype), batch)
    traced = tf.function(on_example, autograph=False).get_concrete_function(specs)
    if not all(map(_can_vectorize, traced.graph.get_operations())):
        dtypes = tf.nest.map_structure(lambda part: part.dtype, traced.structured_outputs)
        return tf.map_fn(on_example, batch, fn_output_signature=dtypes)
    return tf.vectorized_map(on_example, batch)


def together(function: Callable[[Any], list[tf.Tensor]], draws: Any) -> list[tf.Tensor]:
    return tf.vectorized_map(function, draws)


def one_by_one(
    function: Callable[[Any], list[tf.Tensor]], draws: list[tf.Tensor], like: Sequence[Any]
) -> list[tf.Tensor]:
    """So that one draw's activations are held at a time. `like` has the results' dtypes."""
    return tf.map_fn(
        tf.autograph.experimental.do_not_convert(lambda i: function([d[i] for d in draws])),
        tf.range(tf.shape(draws[-1])[0]),
        fn_output_signature=[each.dtype for each in like],
        parallel_iterations=1,
    )


def _can_vectorize(operation: tf.Operation) -> bool:
    """The gradient of a recurrent layer's loop takes minutes. Words and groups would fail."""
    if operation.type.startswith("Conv") and operation.type.endswith(("2D", "3D")):
        channels = operation.get_attr("data_format").index(b"C")
        return operation.inputs[0].shape[channels] == operation.inputs[1].shape[-2]
    is_compiled = "_XlaMustCompile" in operation.node_def.attr  # As Keras's grouped ones are.
    return not (is_compiled or operation.type.endswith("While") or "StringSplit" in operation.type)
