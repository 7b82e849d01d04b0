"""Gradients by a sweep from the last step to the first, along the same Brownian path.

Each step's start is recovered, and the step is differentiated there. Solving the SDE backwards
recovers it in constant memory: that is the stochastic adjoint (Li et al. 2020), which is exact for
a reversible method and otherwise converges as the steps shrink. Backpropagation through an unknown
number of steps instead replays the accepted steps, and stores the state at the start of each.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import keras

from tfp_bdl._backend import autodiff, ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl.sde import _results, _state, _times
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._brownian import Increment
from tfp_bdl.sde._methods import Carry, Integration, Stepper
from tfp_bdl.sde._results import Status
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._times import Grid, Span

# From a step's index, the carry at its end, its span and its noise, to the carry at its start.
_Recover = Callable[[Tensor, Carry, Span, Increment], Carry]
# From values of the equation's parameters to a stepper that reads them.
_StepperAt = Callable[[Parts], Stepper]

# How far the backward solve may miss the initial state, relative to the size of the solution.
_REVERSIBLE_TOLERANCE = 0.01
_ADJOINT_TOLERANCE = 1.0
_FIRST_ORDER = (
    "Second derivatives of an SDE need fixed steps between ends that the trace knows, and "
    "`gradient` set to backprop."
)
_NOT_RECOVERED = (
    "Solving the SDE backwards did not lead back to its initial state, so the gradient would be "
    "wrong. The problem is too long or too stiff for this; set `gradient` to backprop."
)


def with_backward_sweep(
    stepper: Stepper, forward: Callable[[Stepper], Integration], *, keep_states: bool
) -> Integration:
    """Runs `forward` without a gradient, and attaches the sweep as its results' gradient."""
    traced = stepper.equation.traced()
    sources, fixed = (stepper.equation.initial, traced.parameters), (traced.constants, stepper.path)

    def rebuilt(initial: Parts, parameters: Parts, constants: Parts, path: Any) -> Stepper:
        equation = traced.rebuild(initial, parameters, constants)
        return dataclasses.replace(stepper, equation=equation, path=path)

    def backward(sources: Nest, residuals: Nest, cotangents: Parts) -> Nest:
        (initial, parameters), (fixed, run) = sources, residuals
        return _gradients(
            lambda at: rebuilt(initial, at, *fixed), run, parameters, cotangents, keep_states
        )

    run = primitives.without_gradient(lambda at: forward(rebuilt(at[0], at[1], *fixed)), sources)
    *saved, ito_sum = primitives.attach_gradient(
        [*run.saved, run.ito_sum], sources, (fixed, run), backward, _FIRST_ORDER
    )
    return run._replace(saved=saved, ito_sum=ito_sum)


def _gradients(
    stepper_at: _StepperAt,
    run: Integration,
    parameters: Parts,
    cotangents: Parts,
    keep_states: bool,
) -> tuple[Parts, Parts]:
    """The gradients for the initial state and for the parameters."""
    stepper = stepper_at(parameters)
    recover = _replayed(stepper, run.grid) if keep_states else _solved_backwards(stepper, run)
    carry, adjoint, totals, miss = _sweep(stepper_at, run, parameters, cotangents, recover)
    initial = stepper.equation.initial
    of_state, more = _pull_back(
        lambda state, at: stepper_at(at).start(run.grid.times[0], state).differentiable(),
        initial,
        parameters,
        adjoint,
    )
    is_valid, requirements = ops.equal(run.status, int(Status.SUCCESS)), []
    if not keep_states:
        miss = ops.maximum(miss, _distance(stepper, carry.state, initial))
        is_recovered = _is_recovered(stepper, miss, run.carry.state)
        requirements = [(is_recovered | ~is_valid, _NOT_RECOVERED)]
        is_valid &= is_recovered
    is_valid = primitives.checked(is_valid, requirements)
    gradients = of_state, _state.add(totals, more)
    return keras.tree.map_structure(lambda each: _results.nan_unless(is_valid, each), gradients)


def _sweep(
    stepper_at: _StepperAt,
    run: Integration,
    parameters: Parts,
    cotangents: Parts,
    recover: _Recover,
) -> tuple[Carry, Carry, Parts, Tensor]:
    """The first carry, its gradient, the parameters' gradients, and the backward solve's error.

    That error is the largest distance from a state that the forward pass kept.
    """
    stepper, grid, (*of_stops, of_ito_sum) = stepper_at(parameters), run.grid, cotangents

    def step(index: Any, carry: Carry, adjoint: Carry, totals: Parts, miss: Any) -> Any:
        if grid.has_early_stops:
            kept = _kept_or(run, index, carry.state)
            miss = ops.maximum(miss, _distance(stepper, carry.state, kept))
        span = grid.span(index)
        noise = stepper.draw(span, carry.state)
        carry = recover(index, carry, span, noise)
        of_state = _at_stop(grid, index, of_stops, adjoint.state, operator.add)
        adjoint, gradients = _pull_back(
            lambda start, at: stepper_at(at).advance(start, span, noise)[:2],
            carry.differentiable(),
            parameters,
            (adjoint._replace(state=of_state), of_ito_sum),
        )
        return index - 1, carry, adjoint, _state.add(totals, gradients), miss

    zeros = keras.tree.map_structure(ops.zeros_like, (run.carry.differentiable(), parameters))
    start = (grid.num_steps - 1, run.carry, *zeros, ops.zeros([], stepper.equation.dtype))
    return ops.while_loop(lambda index, *_: index >= 0, step, start)[1:]


def _solved_backwards(stepper: Stepper, run: Integration) -> _Recover:
    def recover(index: Tensor, carry: Carry, span: Span, noise: Increment) -> Carry:
        if run.grid.has_early_stops and not stepper.method.is_reversible:
            # Where the forward state was kept, the error made so far can be dropped.
            carry = carry._replace(state=_kept_or(run, index, carry.state))
        return stepper.step_back(carry, span, noise)

    return recover


def _replayed(stepper: Stepper, grid: Grid) -> _Recover:
    def step(index: Any, state: tuple[Carry, list[Any]]) -> tuple[Carry, list[Any]]:
        carry, buffers = state
        span, kept = grid.span(index), keras.tree.flatten(carry.differentiable())
        after = stepper.advance(carry, span, stepper.draw(span, carry.state)).carry
        return after, _state.write_parts(buffers, index, kept)

    first = stepper.start(grid.times[0], stepper.equation.initial)
    like = first.differentiable()
    buffers = _state.new_buffers(keras.tree.flatten(like), _times.length(grid.sizes))
    _, buffers = primitives.repeat(step, (first, buffers), grid.num_steps)

    def recover(index: Tensor, carry: Carry, *_: Any) -> Carry:
        start = keras.tree.pack_sequence_as(
            like, [primitives.read(buffer, index) for buffer in buffers]
        )
        return start._replace(compensation=carry.compensation)

    return recover


def _kept_or(run: Integration, index: Any, parts: Parts) -> Parts:
    """The forward pass's state if this step ends on a stop, and else `parts`."""
    return _at_stop(run.grid, index, run.saved, parts, lambda _, kept: kept)


def _at_stop(grid: Grid, index: Any, by_stop: Parts, parts: Parts, merge: Any) -> Parts:
    """`parts`, merged with their entries of `by_stop` if this step ends on a stop."""
    is_stop, slot = ops.take(grid.is_stop, index), ops.take(grid.slots, index)
    return [
        ops.ensure_shape(ops.where(is_stop, merge(part, ops.take(table, slot)), part), part.shape)
        for part, table in zip(parts, by_stop, strict=True)
    ]


def _pull_back(function: Any, carry: Any, parameters: Parts, cotangents: Any) -> tuple[Any, Parts]:
    """The gradients of `cotangents . function(carry, parameters)`, for those two."""
    # Copies, because one tensor may stand in several places, and each has a gradient of its own.
    sources = keras.tree.map_structure(lambda part: part + 0, carry), parameters

    def product(at: tuple[Any, Parts]) -> Tensor:
        return _state.dot(keras.tree.flatten(function(*at)), keras.tree.flatten(cotangents))

    gradients = autodiff.gradient(product, sources)
    return keras.tree.map_structure(lambda g, at: ops.ensure_shape(g, at.shape), gradients, sources)


def _distance(stepper: Stepper, first: Parts, second: Parts) -> Tensor:
    return _state.length(stepper.equation.without_totals(_state.minus(first, second)))


def _is_recovered(stepper: Stepper, miss: Tensor, final: Parts) -> Tensor:
    """Whether solving backwards came near enough to the forward states to trust its gradient."""
    initial, final = map(stepper.equation.without_totals, (stepper.equation.initial, final))
    limit = _REVERSIBLE_TOLERANCE if stepper.method.is_reversible else _ADJOINT_TOLERANCE
    # The 1 covers a solution that starts at zero, and happens to end near it.
    return miss <= limit * (1 + _state.length([*initial, *final]))
