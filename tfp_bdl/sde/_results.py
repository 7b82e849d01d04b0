"""What a solve returns, and how it reports a failure."""

import enum
from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest, configs


class Status(enum.IntEnum):
    """Why a solve stopped.

    Attributes:
        SUCCESS: It reached `final_time`.
        MAX_STEPS: It ran out of steps. Raise `max_steps`, `rtol` or `atol`.
        NON_FINITE: The state overflowed or met a NaN, or a KL is infinite.
        STEP_TOO_SMALL: Even the shortest step, 2**-24 of the Brownian tree's interval, missed the
            tolerance.
        UNSTABLE: The steps amplified an error that the equation damps: fixed steps were too long
            for the drift, or reversible Heun ran too long on a drift that contracts.
        BAD_TIMES: Times that a trace did not know turned out to be out of order or out of range.
    """

    SUCCESS = 0
    MAX_STEPS = 1
    NON_FINITE = 2
    STEP_TOO_SMALL = 3
    UNSTABLE = 4
    BAD_TIMES = 5


class Results(NamedTuple):
    """The outcome of `solve`.

    Attributes:
        times: The solution times, `[num_times]`.
        states: A nest like the initial state, with a leading time axis. They are NaN at the times
            that the solver did not reach.
        num_steps: How many steps were taken.
        num_rejected_steps: How many more were tried, and found too long.
        status: A `Status`, as an integer tensor.
    """

    times: tf.Tensor
    states: Nest
    num_steps: tf.Tensor
    num_rejected_steps: tf.Tensor
    status: tf.Tensor

    def __repr__(self) -> str:
        fields = {name: configs.show(value) for name, value in self._asdict().items()}
        names = {str(int(status)): status.name for status in Status}
        fields["status"] = names.get(fields["status"], fields["status"])
        return f"Results({', '.join(f'{name}={text}' for name, text in fields.items())})"


_ADVICE = {
    Status.MAX_STEPS: "The SDE solver ran out of steps. Raise `max_steps`, `rtol` or `atol`.",
    Status.NON_FINITE: (
        "The SDE's state is not finite. Look for NaN in the initial state or the drift, take "
        "shorter steps or, in training, lower the learning rate. A KL is infinite if the drifts "
        "differ where there is no noise."
    ),
    Status.STEP_TOO_SMALL: (
        "The SDE solver missed its tolerance even with its shortest step, 2**-24 of the interval. "
        "The solution may blow up; otherwise raise `rtol` or `atol`, or use float64."
    ),
    Status.UNSTABLE: (
        "The SDE solver's steps were unstable, so the states are wrong. Take shorter or adaptive "
        "steps. Reversible Heun is unstable at any step size on a drift that contracts for long: "
        "use another `method`, with `gradient` set to backprop."
    ),
    Status.BAD_TIMES: (
        "The SDE's times are wrong: `solution_times` must rise from `initial_time` to a later "
        "`final_time`, within any `brownian` tree, and `step_size` must be positive and finite."
    ),
}


def when(condition: Any, failure: Status) -> tf.Tensor:
    return tf.where(condition, int(failure), int(Status.SUCCESS))


def first_failure(first: Any, second: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(first, int(Status.SUCCESS)), second, tf.cast(first, tf.int32))


def failure_checks(status: tf.Tensor) -> list[Any]:
    return [
        op
        for code, advice in _ADVICE.items()
        for op in require(tf.not_equal(status, int(code)), advice)
    ]


def require(condition: tf.Tensor, advice: str) -> list[Any]:
    """Control dependencies that raise an error. XLA cannot raise, so also use `nan_unless`."""
    if compiling.is_in_xla():
        return []
    return [tf.raw_ops.Assert(condition=condition, data=[advice])]


def nan_unless(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, or NaN. It multiplies, so the gradient is NaN too; `tf.where`'s would be zero."""
    return value * tf.cast(tf.where(condition, 1.0, float("nan")), value.dtype)


def nan_if(condition: tf.Tensor, states: list[tf.Tensor]) -> list[tf.Tensor]:
    """Invalidates the states at all times, for a failure whose time is not known."""
    return [nan_unless(~condition, part) for part in states]
