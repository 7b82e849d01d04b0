"""Times, in float64: NumPy's where a trace knows them, and tensors where it does not.

Known times are checked at once, and lay out steps that are constants of the graph. The same code
does both jobs for tensors, whose arrays are padded to a length that XLA knows.
"""

import functools
import types
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl.sde import _state

_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)

_TENSORFLOW = types.SimpleNamespace(
    all=tf.reduce_all,
    arange=tf.range,
    asarray=_state.as_type,
    ceil=tf.math.ceil,
    clip=tf.clip_by_value,
    concatenate=functools.partial(tf.concat, axis=0),
    count_nonzero=functools.partial(tf.math.count_nonzero, dtype=tf.int32),
    isfinite=tf.math.is_finite,
    maximum=tf.maximum,
    minimum=tf.minimum,
    rint=tf.math.rint,
    searchsorted=tf.searchsorted,
    size=tf.size,
    sort=tf.sort,
    take=tf.gather,
    where=tf.where,
)


class Times(NamedTuple):
    """Where a solve starts and ends, and when it reports the state."""

    start: Any
    end: Any
    wanted: Any
    is_valid: Any = True  # Only times that are not known can be found wrong so late.

    @classmethod
    def checked(cls, start: Any, end: Any, wanted: Any, name: str = "solution_times") -> Self:
        start, end = interval(start, end)
        given = read([end] if wanted is None else wanted)
        xp, (first, last, times) = in_one_library(start, end, given)
        rule = f"a rising sequence of times from `initial_time`, {start}, to `final_time`, {end}"
        if tf.TensorShape(times.shape).rank != 1 or times.shape[0] == 0:
            raise ValueError(checks.message(name, rule, wanted))
        slack = rounding(first, last)
        is_inside = xp.all((times >= first - slack) & (times <= last + slack))
        is_rising = xp.all(times[1:] >= times[:-1]) & (first < last) & xp.isfinite(last - first)
        is_valid = require(is_inside & is_rising, name, rule, wanted)
        return cls(start, end, xp.clip(times, first, last), is_valid)


def read(value: Any) -> Any:
    """`value` with its known tensors as numbers; or, if it has another, as a float64 tensor."""

    def known(leaf: Any) -> Any:
        if not tf.is_tensor(leaf):
            return leaf
        static = tf.get_static_value(tf.convert_to_tensor(leaf))
        return leaf if static is None else static

    value = tf.nest.map_structure(known, value)
    if are_known(*tf.nest.flatten(value)):
        return value
    leaves = tf.nest.map_structure(lambda leaf: _state.as_type(leaf, tf.float64), value)
    return tf.stop_gradient(tf.convert_to_tensor(leaves))


def scalar(name: str, value: Any, check: Any = checks.number) -> Any:
    value = read(value)
    if are_known(value):
        return check(name, value)
    if not value.shape.is_compatible_with([]):
        raise TypeError(checks.message(name, "one number, which the whole batch shares", value))
    return tf.ensure_shape(value, [])


def interval(initial_time: Any, final_time: Any) -> tuple[Any, Any]:
    start, end = scalar("initial_time", initial_time), scalar("final_time", final_time)
    if are_known(start, end) and end <= start:
        raise ValueError(checks.message("final_time", f"after `initial_time`, {start}", end))
    return start, end


def require(condition: Any, name: str, rule: str, value: Any) -> Any:
    """Raises if `condition` is known to be false. Otherwise the solve's status must answer."""
    if are_known(condition) and not condition:
        raise ValueError(checks.message(name, rule, value))
    return condition


def are_known(*values: Any) -> bool:
    return not any(map(tf.is_tensor, values))


def library_of(*values: Any) -> Any:
    """NumPy, or the few of its functions that times need, for tensors."""
    return np if are_known(*values) else _TENSORFLOW


def in_one_library(*times: Any) -> tuple[Any, list[Any]]:
    xp = library_of(*times)
    return xp, [xp.asarray(time, np.float64) for time in times]


def rounding(start: Any, end: Any) -> Any:
    """How far float32 may have moved a time in this interval."""
    xp, (start, end) = in_one_library(start, end)
    return _FLOAT32_ROUNDING * xp.maximum(abs(start), abs(end))


def distinct(values: Any, last: Any) -> Any:
    """The values in order, each once. A tensor keeps its length, and repeats `last` at the end."""
    if are_known(values):
        return np.unique(values)
    values = tf.sort(values)
    is_repeat = tf.concat([[False], tf.equal(values[1:], values[:-1])], 0)
    return tf.sort(tf.where(is_repeat, last, values))
