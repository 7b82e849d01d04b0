"""What the solver needs beyond `ops`: loops, buffers, draws, errors and a custom gradient."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.compiling import is_in_xla, trace_for_specs
from tfp_bdl._base import DType, Nest

_MIN_DRAWS = 256
_RIDGE = 1e-14


def as_type(value: Any, dtype: DType) -> tf.Tensor:
    """Unlike `tf.cast`, it does not round a Python number to float32 on its way to float64."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def is_tensor(value: Any) -> bool:
    """True for a variable too, and False for a NumPy array."""
    return tf.is_tensor(value)


def known_value(tensor: Any) -> Any:
    """The tensor as a NumPy value, or None if a trace does not know it."""
    return tf.get_static_value(tf.convert_to_tensor(tensor))


def as_time(tensor: tf.Tensor) -> tf.Tensor:
    """Times have no gradient. Where a tape gives None, JAX would give zero, so it raises."""
    return tf.stop_gradient(tensor)


def seed_words(seed: Any) -> Any:
    """A seed as integers. For None it is an op, so that each call of a trace has a new one."""
    return tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32) if seed is None else seed


def elementwise_draws(generate: Callable[..., Nest]) -> Callable[..., Nest]:
    """Turns `generate(size, key, *integers)`, of vectors, into a function of `(like, key, ...)`.

    Its results have the shape of `like`. It is compiled even outside XLA, where the generator
    would be a hundred small ops. Each size is then compiled anew, so the small ones share one.
    """
    signature = [tf.TensorSpec([], tf.int32) for _ in inspect.signature(generate).parameters]
    signature[1] = tf.TensorSpec([2], tf.uint32)
    compiled = tf.function(generate, signature, jit_compile=True, autograph=False)

    def draw(like: tf.Tensor, *arguments: Any) -> Nest:
        def shaped(draws: tf.Tensor) -> tf.Tensor:
            draws = tf.reshape(tf.slice(draws, [0], [tf.size(like)]), tf.shape(like))
            return tf.stop_gradient(tf.ensure_shape(draws, like.shape))

        size = tf.size(like) if is_in_xla() else tf.maximum(tf.size(like), _MIN_DRAWS)
        return tf.nest.map_structure(shaped, compiled(size, *arguments))

    return draw


def repeat(step: Callable[[Any, Nest], Nest], state: Nest, count: Any, most: Any = None) -> Nest:
    """Applies `step(index, state)` `count` times. A gradient needs `most`, a bound on `count`."""
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, state: (index + 1, step(index, state)),
        (0, state),
        maximum_iterations=most,
    )[1]


def new_buffer(like: tf.Tensor, size: Any) -> Any:
    """Room for `size` tensors. The first entry is filled, which tells XLA their shape."""
    buffer = tf.TensorArray(like.dtype, size, element_shape=like.shape, clear_after_read=False)
    return buffer.write(0, like)


def write(buffer: Any, index: Any, value: tf.Tensor) -> Any:
    return buffer.write(index, value)


def read(buffer: Any, index: Any) -> tf.Tensor:
    return buffer.read(index)


def stack(buffer: Any) -> tf.Tensor:
    return buffer.stack()


def with_element(vector: tf.Tensor, index: Any, value: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(vector, [[index]], [value])


def largest_magnitude(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.abs(tensor))


def shortest_solution(matrix: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """The shortest least-squares solution of `matrix @ u = right`, for rows of unit length.

    A matrix counts as singular in directions 1e-5 times as strong as its strongest, or less. The
    gradient of TensorFlow's pseudo-inverse is not finite where two singular values are equal, so
    this solves the normal equations, which needs float64.
    """
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    ridge = _RIDGE * tf.cast(tf.shape(matrix)[-2], matrix.dtype)
    root = tf.linalg.cholesky(tf.linalg.set_diag(gram, tf.linalg.diag_part(gram) + ridge))
    target = tf.linalg.matvec(matrix, right, transpose_a=True)[..., tf.newaxis]
    return tf.linalg.cholesky_solve(root, target)[..., 0]


def checked(value: Nest, requirements: Sequence[tuple[Any, str]]) -> Nest:
    """Returns `value`, or raises the text of a condition that is false.

    XLA and traces of JAX cannot raise, so a caller must also make the value NaN.
    """
    if is_in_xla():
        return value
    asserts = [tf.raw_ops.Assert(condition=holds, data=[text]) for holds, text in requirements]
    with tf.control_dependencies(asserts):
        return tf.nest.map_structure(tf.identity, value)


def hoist_captures(
    calls: Sequence[tuple[Callable[..., Nest], Nest]],
) -> tuple[list[Any], list[Any], Callable[[Nest, Nest], list[Callable[..., Nest]]]]:
    """Traces each function for arguments like the given ones, and finds what it has captured.

    Returns:
        The real captures, which may have gradients; the other captures that a backward pass must
        be given; and a function from those two lists to the traced functions. A tape follows a
        capture by itself, so on TensorFlow that function ignores its arguments.
    """
    traced: list[Any] = [
        trace_for_specs(
            _in_a_branch(function) if is_in_xla() else function,
            *tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), like),
        )
        for function, like in calls
    ]
    captures = {id(x): x for each in traced for x in (*each.variables, *each.captured_inputs)}
    return [x for x in captures.values() if x.dtype.is_floating], [], lambda *_: traced


def _in_a_branch(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """A branch's gradient has its own copy of each constant, such as the axis of a split.

    A call's gradient gets them as results of the call. XLA then takes all of that call's inputs for
    constants, and compiles again whenever one changes.
    """
    return lambda *arguments: tf.switch_case(tf.constant(0), [lambda: function(*arguments)])


def without_gradient(function: Callable[[Nest], Nest], sources: Nest) -> Nest:
    """Runs `function(sources)`, and keeps nothing for a backward pass."""
    # `init_scope` pauses eager tapes, which would otherwise hold on to every step.
    with tf.init_scope() if tf.executing_eagerly() else contextlib.nullcontext():
        results = function(sources)
    return tf.nest.map_structure(lambda x: tf.stop_gradient(x) if tf.is_tensor(x) else x, results)


def attach_gradient(
    outputs: list[tf.Tensor],
    sources: Nest,
    residuals: Nest,
    backward: Callable[[Nest, Nest, list[tf.Tensor]], Nest],
    refusal: str,
) -> list[tf.Tensor]:
    """Returns `outputs`, whose gradient in `sources` is `backward(sources, residuals, cotangents)`.

    On JAX, `backward` must close over no tensor. A second derivative raises the text `refusal`.
    """

    @tf.autograph.experimental.do_not_convert
    def gradient(*cotangents: tf.Tensor) -> list[tf.Tensor]:
        found = backward(sources, residuals, list(map(tf.convert_to_tensor, cotangents)))
        return [
            tf.raw_ops.PreventGradient(input=g, message=refusal) for g in tf.nest.flatten(found)
        ]

    @tf.custom_gradient
    def attach(*inputs: tf.Tensor) -> Any:
        return [tf.identity(output) for output in outputs], gradient

    return attach(*map(tf.convert_to_tensor, tf.nest.flatten(sources)))
