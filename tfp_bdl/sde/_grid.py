"""The steps of a solve, and which of them end where a state is kept.

A node is a time at which a step starts or ends. A stop is a node whose state is kept, as the last
always is, and its slot is its position among the stops.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl.sde import _times
from tfp_bdl.sde._brownian import Span
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._stepper import Carry

MOST_STEPS = 2**22


class Grid(NamedTuple):
    """Tables with a row per step. Past `num_steps` they hold padding."""

    times: tf.Tensor
    sizes: tf.Tensor
    path_indices: tf.Tensor  # Of each node: its tick in a tree, or else its position.
    slots: tf.Tensor  # The first stop at or after the step's end.
    is_stop: tf.Tensor  # Whether the step ends there.
    num_steps: Any
    has_early_stops: bool  # Whether there may be one before the last node.

    @classmethod
    def of(cls, steps: Span, ends: Any, stops: Any, num_steps: Any) -> Self:
        """`ends` name the node at which each step ends, as `stops` do."""
        xp = _times.library_of(ends, stops)
        slots = xp.minimum(xp.asarray(xp.searchsorted(stops, ends), np.int32), xp.size(stops) - 1)
        path_indices = xp.concatenate([steps.first[:1], steps.last])
        tables = steps.time, steps.size, path_indices, slots, xp.take(stops, slots) == ends
        return cls._make([*map(tf.convert_to_tensor, tables), num_steps, stops.shape[0] != 1])

    def span(self, index: tf.Tensor) -> Span:
        time, size, first = (
            tf.gather(t, index) for t in (self.times, self.sizes, self.path_indices)
        )
        return Span(time, size, first, tf.gather(self.path_indices, index + 1))


class Integration(NamedTuple):
    """A forward pass."""

    saved: Parts  # At the stops.
    ito_sum: tf.Tensor
    carry: Carry
    grid: Grid
    num_rejected_steps: Any
    status: tf.Tensor


def fixed_nodes(start: Any, end: Any, step_size: Any, times: Any, most: int = MOST_STEPS) -> Any:
    """Nodes `step_size` apart, with no sliver at the end, and one more for each time off them.

    A tensor is padded with `end`, and has room for `most` steps if their number is not known.
    """
    if _times.are_known(start, end, step_size):
        if (end - start) / step_size > MOST_STEPS:
            rule = f"large enough for at most {MOST_STEPS} steps"
            raise ValueError(checks.message("step_size", rule, step_size))
        most = math.ceil((end - start) / step_size)
    xp, (start, end, step_size, times) = _times.in_one_library(start, end, step_size, times)
    count, slack = (end - start) / step_size, xp.minimum(_times.rounding(start, end), step_size / 2)
    is_even = (xp.rint(count) >= 1) & (abs(count - xp.rint(count)) * step_size <= 2 * slack)
    count = xp.where(is_even, xp.rint(count), xp.ceil(count))
    spacing = xp.where(is_even, (end - start) / count, step_size)
    # With one node too many, a solve that needs more than `most` steps is seen to.
    positions = xp.arange(most + 2, dtype=np.float64)
    nodes = xp.where(positions < count, start + spacing * positions, end)
    is_off = abs(xp.take(nodes, nearest(nodes, times)) - times) > xp.minimum(slack, step_size / 100)
    return _times.distinct(xp.concatenate([nodes, xp.where(is_off, times, end)]), end)


def nearest(nodes: Any, times: Any) -> Any:
    xp, (nodes, times) = _times.in_one_library(nodes, times)
    return xp.asarray(xp.searchsorted((nodes[1:] + nodes[:-1]) / 2, times), np.int32)


def stops_and_rows(first: Any, last: Any, wanted: Any) -> tuple[Any, Any]:
    """The stops, and where each wanted node lies among the initial state and them."""
    xp = _times.library_of(first, last, wanted)
    first, last, wanted = (xp.asarray(nodes, np.int32) for nodes in (first, last, wanted))
    is_first = wanted == first
    stops = _times.distinct(xp.concatenate([xp.where(is_first, last, wanted), last[None]]), last)
    slots = xp.minimum(xp.searchsorted(stops, wanted), xp.size(stops) - 1)
    return stops, xp.where(is_first, 0, slots + 1)


def length(table: Any) -> Any:
    return table.shape[0] or tf.size(table)


def new_buffers(parts: Parts, size: Any) -> list[tf.TensorArray]:
    """A `TensorArray` of `size` per part. The first entry is filled, which tells XLA its shape."""
    buffers = [
        tf.TensorArray(part.dtype, size, element_shape=part.shape, clear_after_read=False)
        for part in parts
    ]
    return write_parts(buffers, 0, parts)


def write_parts(buffers: list[tf.TensorArray], index: Any, parts: Parts) -> list[tf.TensorArray]:
    return [buffer.write(index, part) for buffer, part in zip(buffers, parts, strict=True)]
