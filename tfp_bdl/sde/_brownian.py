"""Brownian paths that are pure functions of a key, so that a backward pass sees the same noise.

Over a step of length h a path has an increment W ~ N(0, h) and, independently, a space-time Levy
area H ~ N(0, h / 12): the time average of the bridge that is left once W is taken out.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfp_bdl._backend import noise
from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest, TensorLike, checks, configs
from tfp_bdl.sde import _results, _state, _times
from tfp_bdl.sde._times import Span

# An integer or a pair of them. None draws a new one in every call.
Seed: TypeAlias = int | Sequence[int] | np.ndarray | tf.Tensor | None

# A tree halves its interval down to this many equal leaves. Their ends are its ticks.
_LEAVES = 2**24

_MIN_DRAWS = 256
_INTEGER = tf.TensorSpec([], tf.int32)
_KEY = tf.TensorSpec([2], tf.uint32)


class Increment(NamedTuple):
    """What a Brownian path does over an interval of length h. Both are nests like the state.

    Attributes:
        change: W, the path's end less its start. Each element is N(0, h).
        levy_area: H, the space-time Levy area: the time average of the path less the straight line
            between its ends. Each element is N(0, h / 12), independent of W.
    """

    change: Nest
    levy_area: Nest

    def __repr__(self) -> str:
        return configs.describe(self)


class StepNoise:
    """The path of one fixed grid: independent draws, keyed on the step's index."""

    def __init__(self, seed: Seed) -> None:
        self._key = _key_from(seed)

    def _draw(self, span: Span, like: tf.Tensor, stream: int, with_area: bool) -> Increment:
        def normal(counter: tf.Tensor) -> tf.Tensor:
            draws = _normal(_size(like), self._key, stream, counter)
            return _shaped(tf.cast(draws, like.dtype), like)

        change = tf.sqrt(span.size) * normal(2 * span.first)
        area = tf.sqrt(span.size / 12) * normal(2 * span.first + 1) if with_area else None
        return Increment(change, area)


class BrownianTree:
    """One Brownian path that can be read over any intervals, in any order, and stores nothing.

    Pass it to `solve` to compare step sizes or methods on one path. Times are rounded to 2**-24 of
    its interval.

    It adds the space-time Levy area to the virtual tree of Li, Wong, Chen & Duvenaud 2020,
    [Scalable Gradients for Stochastic Differential Equations](https://arxiv.org/abs/2001.01328).

    >>> import tensorflow as tf, tfp_bdl as bdl
    >>> tree = bdl.sde.BrownianTree(seed=1)
    >>> spans = (0, 0.3), (0.3, 1), (0, 1)
    >>> left, right, whole = (tree.increment(*span, like=tf.zeros([])).change for span in spans)
    >>> bool(abs(left + right - whole) < 1e-6)
    True

    Args:
        initial_time: Where the path starts. Like every time, it may be a tensor.
        final_time: Where the path ends.
        seed: An integer or a pair of integers, which may be a tensor. None gives a random path.
    """

    def __init__(
        self, initial_time: TensorLike = 0.0, final_time: TensorLike = 1.0, *, seed: Seed = None
    ) -> None:
        self.initial_time, self.final_time = _times.interval(initial_time, final_time)
        self._leaf = (self.final_time - self.initial_time) / _LEAVES
        self._seed, self._key = seed, _key_from(seed)

    def __repr__(self) -> str:
        return configs.describe(self, seed=self._seed)

    @tf.autograph.experimental.do_not_convert
    def increment(self, start: TensorLike, end: TensorLike, *, like: Nest) -> Increment:
        """Reads the path between two times, as `solve` would.

        Args:
            start: A time within the tree's interval.
            end: A time within that interval, and not before `start`.
            like: A state: a tensor or a nest of them. Each element has a path of its own.

        Returns:
            An `Increment`, whose fields have the structure, shapes and dtype of `like`. They
                are NaN if times that a trace did not know turn out to be wrong.
        """
        times = _times.Times.checked(
            self.initial_time, self.final_time, [start, end], "(start, end)"
        )
        span = Span(None, None, *tf.unstack(self._ticks(times.wanted)))
        parts = _state.to_parts("like", like)
        draws = [self._draw(span, part, stream, True) for stream, part in enumerate(parts)]
        draws = tf.nest.map_structure(functools.partial(_results.nan_unless, times.is_valid), draws)
        return Increment(*(tf.nest.pack_sequence_as(like, d) for d in zip(*draws, strict=True)))

    def _ticks(self, times: Any) -> Any:
        xp, (times, origin, leaf) = _times.in_one_namespace(times, self.initial_time, self._leaf)
        return xp.clip(xp.asarray(xp.rint((times - origin) / leaf), np.int32), 0, _LEAVES)

    def _draw(self, span: Span, like: tf.Tensor, stream: int, with_area: bool) -> Increment:
        unit = _tree_reader(like.dtype)(_size(like), self._key, stream, span.first, span.last)
        scale = _state.as_type((self.final_time - self.initial_time) ** 0.5, like.dtype)
        return Increment(*(scale * _shaped(draws, like) for draws in unit))


Path = StepNoise | BrownianTree


def _key_from(seed: Seed) -> tf.Tensor:
    if seed is None:
        # An op, so that a traced function follows a new path in every call.
        seed = tf.random.uniform([2], maxval=2**31 - 1, dtype=tf.int32)
    if not tf.is_tensor(seed) and np.ndim(seed) == 0:
        return noise.make_key(tf.constant(checks.seed(seed), tf.uint32), "brownian")
    words = tf.convert_to_tensor(seed)
    if not words.dtype.is_integer or words.shape not in ([], [2]):
        raise TypeError(checks.message("seed", "an integer or a pair of integers", seed))
    return tf.cast(words, tf.uint32) if words.shape.rank else noise.make_key(words, "brownian")


def _size(like: tf.Tensor) -> tf.Tensor:
    """How many to draw. Outside XLA each size is compiled anew, so small ones share one."""
    is_compiled = compiling.is_in_xla()
    return tf.size(like) if is_compiled else tf.maximum(tf.size(like), _MIN_DRAWS)


def _shaped(draws: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    draws = tf.slice(draws, [0], [tf.size(like)])
    return tf.stop_gradient(tf.ensure_shape(tf.reshape(draws, tf.shape(like)), like.shape))


@tf.function(jit_compile=True, autograph=False, input_signature=[_INTEGER, _KEY, *[_INTEGER] * 2])
def _normal(size: Any, key: tf.Tensor, stream: Any, counter: Any) -> tf.Tensor:
    """Compiled even outside XLA, where the generator would be a hundred small ops."""
    return noise.normal([size], noise.fold_in(key, stream), counter)


@functools.cache
def _tree_reader(dtype: tf.DType) -> Any:
    return tf.function(
        lambda size, key, stream, first, last: _read_tree(
            size, noise.fold_in(key, stream), first, last, dtype
        ),
        jit_compile=True,
        autograph=False,
        input_signature=[_INTEGER, _KEY, *[_INTEGER] * 3],
    )


def _read_tree(size: Any, key: tf.Tensor, first: Any, last: Any, dtype: tf.DType) -> Increment:
    """The path on [0, 1], between two ticks.

    It walks down to both ends at once, and joins the largest nodes that lie between them. Taking
    differences of the path from 0 instead would lose a short step's area to rounding.
    """
    ends = tf.stack([first, last - 1])

    def is_inside(start: Any, width: Any) -> tf.Tensor:
        return (first <= start) & (start + width <= last)

    def joined(total: Increment, node: Increment, start: Any, width: Any, counts: Any) -> Increment:
        # h H = sum over nodes of h_j H_j + W_j (middle - middle_j)
        offset = tf.cast(first + last - 2 * start - width, dtype) / 2
        moment = tf.cast(width, dtype) * node.levy_area + offset * node.change
        weight = tf.cast(counts & is_inside(start, width), dtype)
        return Increment(total.change + weight * node.change, total.levy_area + weight * moment)

    def descend(width: Any, nodes: list[Increment], total: Increment) -> tuple[Any, ...]:
        starts, half, children = tf.unstack(ends - ends % width), width // 2, []
        for side, (start, node) in enumerate(zip(starts, nodes, strict=True)):
            left, right = _halves(node, key, (_LEAVES + start) // width, width)
            counts = ~is_inside(start, width) & ((side == 0) | tf.not_equal(*starts))
            total = joined(total, left, start, half, counts)
            total = joined(total, right, start + half, half, counts)
            pick = functools.partial(tf.where, ends[side] < start + half)
            children.append(tf.nest.map_structure(pick, left, right))
        return half, children, total

    def is_open(width: Any, *_: Any) -> tf.Tensor:
        return (first < last) & ~tf.reduce_all(is_inside(ends - ends % width, width))

    change, area = (tf.cast(draws, dtype) for draws in _normal_pair(size, key, 0))
    root, zero = Increment(change, area / 12**0.5), tf.zeros_like(change)
    total = joined(Increment(zero, zero), root, 0, _LEAVES, True)
    _, _, total = tf.while_loop(is_open, descend, (_LEAVES, [root, root], total))
    return Increment(total.change, total.levy_area / tf.cast(tf.maximum(last - first, 1), dtype))


def _halves(node: Increment, key: tf.Tensor, number: Any, width: Any) -> list[Increment]:
    """The two halves of a node, drawn given the whole. Nodes are numbered as in a heap."""
    dtype = node.change.dtype
    length = tf.cast(width, dtype) / _LEAVES
    z, q = (tf.cast(draws, dtype) for draws in _normal_pair(tf.size(node.change), key, number))
    z, q = z * tf.sqrt(length / 16), q * tf.sqrt(length / 12)
    tilt, area = 1.5 * node.levy_area + z, node.levy_area / 4 - z / 2
    return [
        Increment(node.change / 2 + tilt, area + q / 2),
        Increment(node.change / 2 - tilt, area - q / 2),
    ]


def _normal_pair(size: Any, key: tf.Tensor, number: Any) -> list[tf.Tensor]:
    """Both of the generator's words, where `noise.normal` uses one."""
    counter = tf.cast(tf.range(size), tf.uint32), tf.cast(number, tf.uint32)
    return [noise.normal_from_bits(bits) for bits in noise.threefry(key, counter)]
