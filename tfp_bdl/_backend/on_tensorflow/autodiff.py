"""Gradients, and what can be seen of those that a user takes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import internals
from tfp_bdl._base.types import Nest

Mark: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
PullBack: TypeAlias = Callable[[Sequence[tf.Tensor | None]], list[tf.Tensor | None]]


def gradient(function: Callable[[Nest], Nest], at: Nest, cotangents: Nest = None) -> Nest:
    """Dense, and zero where nothing depends on `at`. Without `cotangents`, of the results' sum."""
    return with_extra(lambda at: (function(at), None), at, cotangents)[0]


def with_extra(
    function: Callable[[Nest], tuple[Nest, Nest]], at: Nest, cotangents: Nest = None
) -> tuple[Nest, Nest]:
    """As `gradient`, of the first of two results; and the second."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(at)
        value, extra = function(at)
    found = tape.gradient(value, at, cotangents, unconnected_gradients="zero")
    return tf.nest.map_structure(tf.convert_to_tensor, found), extra


def to_marks(run: Callable[[Mark], tuple[list[tf.Tensor], Nest]]) -> tuple[Nest, PullBack]:
    """The second result of `run(mark)`, and the gradients of its first in what it has marked.

    The function takes a cotangent or None for each of the first, and may be called in a loop.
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
    """A compiled step on `loss(*batch)`, which calls the model."""

    @tf.function(autograph=False)
    def step(*batch: Nest) -> None:
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimizer.apply(tape.gradient(value, variables), variables)

    return step


def written_out(function: Callable[..., tuple[Nest, Callable[..., Nest]]]) -> Callable[..., Nest]:
    """`function` returns its value and a faster gradient. JAX's compiler needs no such help."""
    return tf.custom_gradient(function)


def noting_use(value: tf.Tensor, note: Callable[[], None]) -> tf.Tensor:
    """The value. `note` is called if a gradient is taken through it, as that of a loss is."""

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        note()
        return upstream

    return tf.custom_gradient(lambda value: (tf.identity(value), backward))(value)


def count_watchers(tensors: list[tf.Tensor]) -> int:
    """How many gradients are being taken in any of them: 0, 1, or 2 for several."""
    return internals.count_tapes(tensors)


@contextlib.contextmanager
def noting_reads(*, is_on: bool = True) -> Iterator[Callable[[], Sequence[Any]]]:
    """Its function gives the `value` of each variable that was read as it is, past any scope."""
    with tf.GradientTape(watch_accessed_variables=is_on) as tape:
        yield tape.watched_variables
