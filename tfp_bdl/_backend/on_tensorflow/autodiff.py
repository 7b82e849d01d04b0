"""Taking gradients, and detecting those that a user takes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow.compiling import call_for_any_batch, jit
from tfp_bdl._base import Nest

Mark: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
PullBack: TypeAlias = Callable[[Sequence[tf.Tensor | None]], list[tf.Tensor | None]]


def gradient(function: Callable[[Nest], Nest], at: Nest, cotangents: Nest = None) -> Nest:
    """The gradient of the results' sum, or with `cotangents` the vector-Jacobian product.

    It is dense, and zero where no result depends on `at`.
    """
    return gradient_with_aux(lambda at: (function(at), None), at, cotangents)[0]


def gradient_with_aux(
    function: Callable[[Nest], tuple[Nest, Nest]], at: Nest, cotangents: Nest = None
) -> tuple[Nest, Nest]:
    """As `gradient`, for a function of two results: the first's gradient, and the second."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value, extra = function(at)
    found = tape.gradient(value, at, cotangents, unconnected_gradients="zero")
    return tf.nest.map_structure(tf.convert_to_tensor, found), extra


def vjp_at_marks(run: Callable[[Mark], tuple[list[tf.Tensor], Nest]]) -> tuple[Nest, PullBack]:
    """Differentiates `run(mark)` with respect to the tensors that it passes through `mark`.

    `run` returns a list of values and an extra result. This returns the extra result, and a
    function from a cotangent or None for each value to the gradients. A loop may call that.
    """
    marked: list[tf.Tensor] = []

    def mark(tensor: tf.Tensor) -> tf.Tensor:
        tape.watch(tensor)
        marked.append(tensor)
        return tensor

    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        values, extra = run(mark)

    def pull_back(cotangents: Sequence[tf.Tensor | None]) -> list[tf.Tensor | None]:
        pairs = [pair for pair in zip(values, cotangents, strict=True) if pair[1] is not None]
        targets, given = map(list, zip(*pairs, strict=True))
        found = tape.gradient(targets, marked, given)
        return [each if each is None else tf.convert_to_tensor(each) for each in found]

    return extra, pull_back


def minimizer(
    loss: Callable[..., tf.Tensor],
    model: keras.Layer,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
) -> Callable[..., None]:
    """A compiled step of the optimizer on `loss(*batch)`, which calls the model."""

    @jit
    def step(*batch: Nest) -> None:
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimizer.apply(tape.gradient(value, variables), variables)

    return step


def with_custom_gradient(
    function: Callable[..., tuple[Nest, Callable[..., Nest]]],
) -> Callable[..., Nest]:
    """A custom gradient: `function` returns its value and a faster gradient, which JAX ignores."""
    return tf.custom_gradient(function)


def on_backward(value: tf.Tensor, note: Callable[[], None]) -> tf.Tensor:
    """Returns the value, and calls `note` if a gradient is taken through it."""

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        note()
        return upstream

    return tf.custom_gradient(lambda value: (tf.identity(value), backward))(value)


def count_gradients(tensors: list[tf.Tensor]) -> int:
    """How many tapes watch any of the tensors: 0, 1, or 2 for several or a persistent one."""
    from tensorflow.python.ops import gradients_util

    return gradients_util.PossibleTapeGradientTypes(tensors)


@contextlib.contextmanager
def recording_reads(*, is_on: bool = True) -> Iterator[Callable[[], Sequence[Any]]]:
    """Yields a function that lists the variables which the block read past a stateless scope."""
    with tf.GradientTape(watch_accessed_variables=is_on) as tape:
        yield tape.watched_variables


class TracedCall:
    """A served model's function, traced once for all batch sizes, with a traced gradient.

    It is an object because an export would look inside a function. The gradient is a function of
    its own because, for a persistent tape, TensorFlow would prepare the derivatives of every order,
    which for nested loops takes minutes.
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
        if not (reals := _reals_in(inputs)) or not count_gradients(reals):
            return call_for_any_batch(self._forward, inputs)

        @tf.custom_gradient
        def watched(*reals: tf.Tensor) -> Nest:
            def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
                given = tf.nest.pack_sequence_as(outputs, upstream)
                cotangents = {
                    name: tf.convert_to_tensor(given[name])
                    for name, output in outputs.items()
                    if output.dtype.is_floating
                }
                return call_for_any_batch(self._backward, (inputs, cotangents))

            hidden = tf.nest.map_structure(
                lambda t: t if t is None else tf.stop_gradient(t), inputs
            )
            outputs = call_for_any_batch(self._forward, hidden)
            return outputs, gradient

        return watched(*reals)

    def _pull_back(self, pair: tuple[Nest, Nest]) -> list[tf.Tensor]:
        inputs, cotangents = pair
        with tf.GradientTape() as tape:
            tape.watch(reals := _reals_in(inputs))
            outputs = call_for_any_batch(self._forward, inputs)
        outputs = {name: outputs[name] for name in cotangents}
        return tape.gradient(outputs, reals, cotangents, unconnected_gradients="zero")


def _reals_in(inputs: Nest) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(inputs) if each is not None and each.dtype.is_floating]
