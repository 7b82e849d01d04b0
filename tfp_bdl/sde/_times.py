"""The times of a solve, and the grid of steps between them.

Times are float64. Those that are known while tracing are NumPy values, which are checked at once
and give a constant grid. The same code handles symbolic tensors, whose arrays it pads to a length
that XLA knows. On JAX with 64 bits off, symbolic times are float32.

A node is a time at which a step starts or ends. A stop is a node whose state is kept, as the last
node's always is. A stop's slot is its position among the stops.
"""

import math
import types
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, checks
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._state import as_type

STEP_LIMIT = 2**22
_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)

_OF_OPS = (
    *("all", "arange", "ceil", "clip", "concatenate", "isfinite", "maximum", "minimum", "rint"),
    *("searchsorted", "size", "sort", "take", "where"),
)
_SYMBOLIC = types.SimpleNamespace(
    asarray=as_type,
    count_nonzero=lambda flags: ops.sum(ops.cast(flags, "int32")),
    **{name: getattr(ops.namespace(), name) for name in _OF_OPS},
)


class Times(NamedTuple):
    """Where a solve starts and ends, and when it reports the state."""

    start: Any
    end: Any
    wanted: Any
    is_valid: Any = True  # A tensor, if the times can be checked only at run time.

    @classmethod
    def checked(cls, start: Any, end: Any, wanted: Any, name: str = "solution_times") -> Self:
        start, end = interval(start, end)
        given = read([end] if wanted is None else wanted)
        xp, (first, last, times) = in_one_namespace(start, end, given)
        rule = f"a rising sequence of times from `initial_time`, {start}, to `final_time`, {end}"
        if getattr(times, "ndim", None) != 1 or times.shape[0] == 0:
            raise ValueError(checks.message(name, rule, wanted))
        slack = _rounding(first, last)
        is_inside = xp.all((times >= first - slack) & (times <= last + slack))
        is_rising = xp.all(times[1:] >= times[:-1]) & (first < last) & xp.isfinite(last - first)
        is_valid = require(is_inside & is_rising, name, rule, wanted)
        return cls(start, end, xp.clip(times, first, last), is_valid)


class Span(NamedTuple):
    """A step: its start, its length, and its ends as ticks of a tree or positions in a grid."""

    time: Tensor
    size: Tensor
    first: Tensor
    last: Tensor


class Grid(NamedTuple):
    """Tables with a row per step. Past `num_steps` they hold padding."""

    times: Tensor
    sizes: Tensor
    path_indices: Tensor  # Of each node: its tick in a tree, or else its position.
    slots: Tensor  # The first stop at or after the step's end.
    is_stop: Tensor  # Whether the step ends there.
    num_steps: Any
    stops: Tensor

    @classmethod
    def of(cls, steps: Span, ends: Any, stops: Any, num_steps: Any) -> Self:
        """`ends` holds the node at which each step ends, numbered as in `stops`."""
        xp = namespace(ends, stops)
        slots = xp.minimum(xp.asarray(xp.searchsorted(stops, ends), np.int32), xp.size(stops) - 1)
        path_indices = xp.concatenate([steps.first[:1], steps.last])
        tables = steps.time, steps.size, path_indices, slots, xp.take(stops, slots) == ends
        return cls._make([*(as_type(t, t.dtype) for t in tables), num_steps, stops])

    @property
    def has_early_stops(self) -> bool:
        """Whether there may be a stop before the last node."""
        return bool(self.stops.shape[0] != 1)

    def span(self, index: Tensor) -> Span:
        time, size, first = (
            ops.take(t, index) for t in (self.times, self.sizes, self.path_indices)
        )
        return Span(time, size, first, ops.take(self.path_indices, index + 1))


def fixed_nodes(start: Any, end: Any, step_size: Any, times: Any, most: int = STEP_LIMIT) -> Any:
    """Nodes `step_size` apart, and one more for each of `times` that lies between them.

    If `step_size` divides the interval up to rounding, the nodes are evenly spaced, so that
    rounding adds no tiny last step. A tensor of nodes is padded with `end`, and has room for `most`
    steps if their number is not known.
    """
    if are_known(start, end, step_size):
        if (end - start) / step_size > STEP_LIMIT:
            rule = f"large enough for at most {STEP_LIMIT} steps"
            raise ValueError(checks.message("step_size", rule, step_size))
        most = math.ceil((end - start) / step_size)
    xp, (start, end, step_size, times) = in_one_namespace(start, end, step_size, times)
    count, slack = (end - start) / step_size, xp.minimum(_rounding(start, end), step_size / 2)
    is_even = (xp.rint(count) >= 1) & (abs(count - xp.rint(count)) * step_size <= 2 * slack)
    count = xp.where(is_even, xp.rint(count), xp.ceil(count))
    spacing = xp.where(is_even, (end - start) / count, step_size)
    # The extra node reveals a solve that needs more than `most` steps.
    positions = xp.asarray(xp.arange(most + 2), np.float64)
    nodes = xp.where(positions < count, start + spacing * positions, end)
    is_off = abs(xp.take(nodes, nearest(nodes, times)) - times) > xp.minimum(slack, step_size / 100)
    return _distinct(xp.concatenate([nodes, xp.where(is_off, times, end)]), end)


def can_resolve(times: Times, step_size: Any, dtype: Any) -> Any:
    """Whether nodes of this dtype are far enough apart to be told from each other."""
    xp, (start, end, step_size) = in_one_namespace(times.start, times.end, step_size)
    return step_size >= 4 * float(np.finfo(dtype).eps) * xp.maximum(abs(start), abs(end))


def nearest(nodes: Any, times: Any) -> Any:
    xp, (nodes, times) = in_one_namespace(nodes, times)
    return xp.asarray(xp.searchsorted((nodes[1:] + nodes[:-1]) / 2, times), np.int32)


def stops_and_rows(first: Any, last: Any, wanted: Any) -> tuple[Any, Any]:
    """The stops, and where each wanted node lies among the initial state and them."""
    xp = namespace(first, last, wanted)
    first, last, wanted = (xp.asarray(nodes, np.int32) for nodes in (first, last, wanted))
    is_first = wanted == first
    stops = _distinct(xp.concatenate([xp.where(is_first, last, wanted), last[None]]), last)
    slots = xp.minimum(xp.searchsorted(stops, wanted), xp.size(stops) - 1)
    return stops, xp.where(is_first, 0, slots + 1)


def length(table: Any) -> Any:
    return table.shape[0] or ops.size(table)


def read(value: Any) -> Any:
    """`value` with its tensors replaced by their values, or a float64 tensor if any is symbolic."""

    def known(leaf: Any) -> Any:
        static = primitives.known_value(leaf) if primitives.is_tensor(leaf) else None
        return leaf if static is None else static

    value = keras.tree.map_structure(known, value)
    if are_known(*keras.tree.flatten(value)):
        return value
    leaves = keras.tree.map_structure(lambda leaf: as_type(leaf, "float64"), value)
    return primitives.as_time(as_type(leaves, "float64"))


def scalar(name: str, value: Any, check: Any = checks.number) -> Any:
    value = read(value)
    if are_known(value):
        return check(name, value)
    if not checks.can_be_equal(ops.static_shape(value), ()):
        raise TypeError(checks.message(name, "one number, which the whole batch shares", value))
    return ops.ensure_shape(value, [])


def interval(initial_time: Any, final_time: Any) -> tuple[Any, Any]:
    start, end = scalar("initial_time", initial_time), scalar("final_time", final_time)
    if are_known(start, end) and end <= start:
        raise ValueError(checks.message("final_time", f"after `initial_time`, {start}", end))
    return start, end


def require(condition: Any, name: str, rule: str, value: Any) -> Any:
    """Raises if `condition` is known to be false. The caller must check a symbolic one."""
    if are_known(condition) and not condition:
        raise ValueError(checks.message(name, rule, value))
    return condition


def are_known(*values: Any) -> bool:
    return not any(map(primitives.is_tensor, values))


def namespace(*values: Any) -> Any:
    """NumPy if all the values are known, and else the backend's functions under NumPy's names."""
    return np if are_known(*values) else _SYMBOLIC


def in_one_namespace(*times: Any) -> tuple[Any, list[Any]]:
    xp = namespace(*times)
    return xp, [xp.asarray(time, np.float64) for time in times]


def _rounding(start: Any, end: Any) -> Any:
    """How far float32 may have moved a time in this interval."""
    xp, (start, end) = in_one_namespace(start, end)
    return _FLOAT32_ROUNDING * xp.maximum(abs(start), abs(end))


def _distinct(values: Any, last: Any) -> Any:
    """The values in order, each once. A tensor keeps its length, and repeats `last` at the end."""
    if are_known(values):
        return np.unique(values)
    values = ops.sort(values)
    is_repeat = ops.concatenate([np.array([False]), ops.equal(values[1:], values[:-1])], 0)
    return ops.sort(ops.where(is_repeat, last, values))
