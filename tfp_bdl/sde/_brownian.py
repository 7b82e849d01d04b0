"""Brownian paths that are pure functions of a key, so that a backward pass sees the same noise.

Over a step of length h a path has an increment W ~ N(0, h) and, independently, a space-time Levy
area H ~ N(0, h / 12): the time average of the bridge that is left once W is taken out.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, noise, ops
from tfp_bdl._base import DType, Nest, Tensor, TensorLike, checks, configs
from tfp_bdl.sde import _results, _state, _times
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._times import Span

# An integer, a pair of them, or a key of JAX. None draws a new one in every call.
Seed: TypeAlias = int | Sequence[int] | np.ndarray | Tensor | None

# A tree halves its interval down to this many equal leaves. Their ends are its ticks.
_LEAVES = 2**24
# The parts of a state have the streams from 0 up.
_STREAM_OF_UNIFORM = 2**32 - 1
_SEED_RULE = "an integer or a pair of integers"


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


class StepNoise(NamedTuple):
    """The path of one fixed grid: independent draws, keyed on the step's index."""

    key: Tensor

    def draw(self, span: Span, like: Tensor, stream: int, with_area: bool) -> Increment:
        def normal(counter: Tensor) -> Tensor:
            return ops.cast(_normal(like, self.key, stream, counter), like.dtype)

        change = ops.sqrt(span.size) * normal(2 * span.first)
        area = ops.sqrt(span.size / 12) * normal(2 * span.first + 1) if with_area else None
        return Increment(change, area)

    def uniform(self, count: int) -> Tensor:
        """Draws from (0, 1) that are independent of the path."""
        return _uniform(_state.as_type(np.zeros(count), "float32"), self.key)


class TreeNoise(NamedTuple):
    """The path of a virtual tree over an interval, which is read between ticks."""

    key: Tensor
    start: Any
    length: Any

    @classmethod
    def over(cls, start: Any, end: Any, seed: Seed) -> Self:
        return cls(key_from(seed), start, end - start)

    @property
    def leaf(self) -> Any:
        """The time between two ticks."""
        return self.length / _LEAVES

    def ticks(self, times: Any) -> Any:
        xp, (times, start, leaf) = _times.in_one_namespace(times, self.start, self.leaf)
        return xp.clip(xp.asarray(xp.rint((times - start) / leaf), np.int32), 0, _LEAVES)

    def draw(self, span: Span, like: Tensor, stream: int, with_area: bool) -> Increment:
        unit = _tree_reader(ops.dtype_of(like))(like, self.key, stream, span.first, span.last)
        scale = _state.as_type(self.length**0.5, like.dtype)
        return Increment(*(scale * draws for draws in unit))


Path = StepNoise | TreeNoise


class BrownianTree:
    """One Brownian path that can be read over any intervals, in any order, and stores nothing.

    Pass it to `solve` to compare step sizes or methods on one path. Times are rounded to 2**-24 of
    its interval.

    It adds the space-time Levy area to the virtual tree of Li, Wong, Chen & Duvenaud 2020,
    [Scalable Gradients for Stochastic Differential Equations](https://arxiv.org/abs/2001.01328).

    >>> import tfp_bdl as bdl
    >>> tree = bdl.sde.BrownianTree(seed=1)
    >>> spans = (0, 0.3), (0.3, 1), (0, 1)
    >>> left, right, whole = (tree.increment(*span, like=0.0).change for span in spans)
    >>> bool(abs(left + right - whole) < 1e-6)
    True

    Args:
        initial_time: Where the path starts. Like every time, it may be a tensor.
        final_time: Where the path ends.
        seed: As for `solve`. None gives a random path.
    """

    def __init__(
        self, initial_time: TensorLike = 0.0, final_time: TensorLike = 1.0, *, seed: Seed = None
    ) -> None:
        self.initial_time, self.final_time = _times.interval(initial_time, final_time)
        self._seed = seed
        self._path = TreeNoise.over(self.initial_time, self.final_time, seed)

    def __repr__(self) -> str:
        return configs.describe(self, seed=self._seed)

    @compiling.without_autograph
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
        span = Span(None, None, *ops.unstack(self._path.ticks(times.wanted)))
        structure = _state.Structure(like, "like")
        draws = [self._path.draw(span, part, i, True) for i, part in enumerate(structure.initial)]
        draws = keras.tree.map_structure(lambda x: _results.nan_unless(times.is_valid, x), draws)
        return Increment(*(structure.pack(list(parts)) for parts in zip(*draws, strict=True)))


def key_from(seed: Seed) -> Tensor:
    words = primitives.seed_words(seed)
    if not keras.tree.is_nested(words) and not primitives.is_tensor(words) and not np.ndim(words):
        return noise.make_key(checks.seed(words), "brownian")
    words = [_word(word, seed) for word in keras.tree.flatten(words)]
    words = ops.stack(words) if len(words) > 1 else words[0]
    if ops.static_shape(words) not in ((), (2,)):
        raise TypeError(checks.message("seed", _SEED_RULE, seed))
    return words if words.ndim else noise.make_key(words, "brownian")


def _word(value: Any, seed: Seed) -> Tensor:
    value = value if primitives.is_tensor(value) else np.asarray(value)
    if "int" not in ops.dtype_of(value):
        raise TypeError(checks.message("seed", _SEED_RULE, seed))
    return ops.namespace().cast(value, "uint32")


@primitives.elementwise_draws
def _normal(size: Any, key: Tensor, stream: Any, counter: Any) -> Tensor:
    return noise.normal([size], noise.fold_in(key, stream), counter)


@primitives.elementwise_draws
def _uniform(size: Any, key: Tensor) -> Tensor:
    bits, _ = _random_words(size, noise.fold_in(key, _STREAM_OF_UNIFORM), 0)
    return (ops.cast(ops.right_shift(bits, 9), "float32") + 0.5) * 2.0**-23


@functools.cache
def _tree_reader(dtype: DType) -> Any:
    return primitives.elementwise_draws(
        lambda size, key, stream, first, last: _read_tree(
            size, noise.fold_in(key, stream), first, last, dtype
        )
    )


def _read_tree(size: Any, key: Tensor, first: Any, last: Any, dtype: DType) -> Increment:
    """The path on [0, 1], between two ticks.

    It walks down to both ends at once, and joins the largest nodes that lie between them. Taking
    differences of the path from 0 instead would lose a short step's area to rounding.
    """
    ends = ops.cast(ops.stack([first, last - 1]), "int32")

    def is_inside(start: Any, width: Any) -> Tensor:
        return (first <= start) & (start + width <= last)

    def joined(total: Increment, node: Increment, start: Any, width: Any, counts: Any) -> Increment:
        # h H = sum over nodes of h_j H_j + W_j (middle - middle_j)
        offset = ops.cast(first + last - 2 * start - width, dtype) / 2
        moment = ops.cast(width, dtype) * node.levy_area + offset * node.change
        weight = ops.cast(counts & is_inside(start, width), dtype)
        return Increment(total.change + weight * node.change, total.levy_area + weight * moment)

    def descend(width: Any, nodes: list[Increment], total: Increment) -> tuple[Any, ...]:
        starts, half, children = ops.unstack(ends - ends % width), width // 2, []
        for side, (start, node) in enumerate(zip(starts, nodes, strict=True)):
            left, right = _halves(node, key, (_LEAVES + start) // width, width)
            counts = ~is_inside(start, width) & ((side == 0) | ops.not_equal(*starts))
            total = joined(total, left, start, half, counts)
            total = joined(total, right, start + half, half, counts)
            pick = functools.partial(ops.where, ends[side] < start + half)
            children.append(keras.tree.map_structure(pick, left, right))
        return half, children, total

    def is_open(width: Any, *_: Any) -> Tensor:
        return (first < last) & ~ops.all(is_inside(ends - ends % width, width))

    change, area = (ops.cast(draws, dtype) for draws in _normal_pair(size, key, 0))
    root, zero = Increment(change, area / 12**0.5), ops.zeros_like(change)
    total = joined(Increment(zero, zero), root, 0, _LEAVES, True)
    _, _, total = ops.while_loop(
        is_open, descend, (ops.cast(_LEAVES, "int32"), [root, root], total)
    )
    return Increment(total.change, total.levy_area / ops.cast(ops.maximum(last - first, 1), dtype))


def _halves(node: Increment, key: Tensor, number: Any, width: Any) -> list[Increment]:
    """The two halves of a node, drawn given the whole. Nodes are numbered as in a heap."""
    dtype = node.change.dtype
    length = ops.cast(width, dtype) / _LEAVES
    z, q = (ops.cast(draws, dtype) for draws in _normal_pair(ops.size(node.change), key, number))
    z, q = z * ops.sqrt(length / 16), q * ops.sqrt(length / 12)
    tilt, area = 1.5 * node.levy_area + z, node.levy_area / 4 - z / 2
    return [
        Increment(node.change / 2 + tilt, area + q / 2),
        Increment(node.change / 2 - tilt, area - q / 2),
    ]


def _normal_pair(size: Any, key: Tensor, number: Any) -> list[Tensor]:
    """Both of the generator's words, where `noise.normal` uses one."""
    return list(map(noise.normal_from_bits, _random_words(size, key, number)))


def _random_words(size: Any, key: Tensor, number: Any) -> tuple[Tensor, Tensor]:
    return noise.threefry(key, (ops.namespace().word_range(size), ops.cast(number, "uint32")))
