"""States as flat lists of tensors of one type, and their arithmetic."""

import functools
import types
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks

# MERGED _state


# A state's tensors. In a list of noises, None stands for a part that has none.
Parts = list[Any]


class Structure:
    """The nest that a user's state comes in, and its first value."""

    def __init__(self, initial_state: Any) -> None:
        self.initial = to_parts("initial_state", initial_state)
        self.dtype = self.initial[0].dtype
        self.is_nested = tf.nest.is_nested(initial_state)
        self._nest = tf.nest.map_structure(lambda _: 0, initial_state)

    def pack(self, parts: Parts) -> Any:
        return tf.nest.pack_sequence_as(self._nest, parts)

    def flatten(self, name: str, nest: Any) -> Parts:
        try:
            tf.nest.assert_same_structure(self._nest, nest, check_types=False)
        except (TypeError, ValueError):
            rule = f"a nest like the state, {self.pack([part.shape for part in self.initial])}"
            raise ValueError(checks.message(name, rule, nest)) from None
        return tf.nest.flatten(nest)


def to_parts(name: str, state: Any) -> Parts:
    """Python numbers and integers take the type of the other parts, or else float32."""
    leaves = tf.nest.flatten(state)
    if not leaves or any(leaf is None for leaf in leaves):
        raise ValueError(checks.message(name, "a tensor or a nest of tensors", state))
    types = {tf.as_dtype(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype")}
    types = {dtype for dtype in types if not dtype.is_integer} or {tf.float32}
    if types not in ({tf.float32}, {tf.float64}):
        rule = "all float32 or all float64 (the drift may compute in lower precision)"
        raise TypeError(checks.message(name, rule, sorted(dtype.name for dtype in types)))
    (dtype,) = types
    return [as_type(leaf, dtype) for leaf in leaves]


def as_type(value: Any, dtype: tf.DType) -> tf.Tensor:
    """Unlike `tf.cast`, it does not round a Python number to float32 on its way to float64."""
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)


def times(factor: Any, parts: Parts) -> Parts:
    return [part if part is None else factor * part for part in parts]


def plus(parts: Parts, *terms: tuple[Any, Parts]) -> Parts:
    """`parts` plus each `(factor, parts)`."""
    for factor, others in terms:
        is_one = isinstance(factor, int) and factor == 1
        parts = [
            part if other is None else part + (other if is_one else factor * other)
            for part, other in zip(parts, others, strict=True)
        ]
    return parts


def minus(first: Parts, second: Parts) -> Parts:
    return [a if b is None else a - b for a, b in zip(first, second, strict=True)]


def compensated_sum(parts: Parts, change: Parts, lost: Parts) -> tuple[Parts, Parts]:
    """Kahan's summation: `parts + change + lost`, and what rounding has left out of that."""
    change = plus(change, (1, lost))
    total = plus(parts, (1, change))
    return total, [tf.stop_gradient(part) for part in minus(change, minus(total, parts))]


def largest(parts: Parts) -> tf.Tensor:
    """The largest absolute value."""
    return tf.reduce_max([tf.reduce_max(tf.abs(part)) for part in parts])


def all_finite(parts: Parts) -> tf.Tensor:
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(part)) for part in parts])


# MERGED _times:
# Times, in float64: NumPy's where a trace knows them, and tensors where it does not.
#
# Known times are checked at once, and lay out steps that are constants of the graph. The same code
# does both jobs for tensors, whose arrays are padded to a length that XLA knows.


_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)

_TENSORFLOW = types.SimpleNamespace(
    all=tf.reduce_all,
    arange=tf.range,
    asarray=as_type,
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
    leaves = tf.nest.map_structure(lambda leaf: as_type(leaf, tf.float64), value)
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
