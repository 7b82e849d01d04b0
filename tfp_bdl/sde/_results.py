"""What a solve returns, and how it reports a failure."""

import enum
from typing import Any, NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor, configs
from tfp_bdl.sde._backend import primitives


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
        BAD_TIMES: Times that a trace did not know turned out to be out of order, out of range, or
            too large for their steps to be told apart.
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

    times: Tensor
    states: Nest
    num_steps: Tensor
    num_rejected_steps: Tensor
    status: Tensor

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
        "`final_time`, within any `brownian` tree, and `step_size` must be positive, finite and "
        "above the rounding of the times."
    ),
}


def when(condition: Any, failure: Status) -> Tensor:
    return ops.cast(ops.where(condition, int(failure), int(Status.SUCCESS)), "int32")


def first_failure(first: Any, second: Tensor) -> Tensor:
    return ops.where(ops.equal(first, int(Status.SUCCESS)), second, ops.cast(first, "int32"))


def raise_unless_solved(status: Tensor, value: Nest) -> Nest:
    """Returns `value`. A compiled function cannot raise, so also use `nan_unless`."""
    requirements = [(ops.not_equal(status, int(code)), text) for code, text in _ADVICE.items()]
    return primitives.checked(value, requirements)


def nan_unless(condition: Tensor, value: Tensor) -> Tensor:
    """`value`, or NaN. It multiplies, so the gradient is NaN too; `where`'s would be zero."""
    return value * ops.cast(ops.where(condition, 1.0, float("nan")), value.dtype)


def nan_if(condition: Tensor, states: list[Tensor]) -> list[Tensor]:
    """Invalidates the states at all times, for a failure whose time is not known."""
    return [nan_unless(~condition, part) for part in states]
