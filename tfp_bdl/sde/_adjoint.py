"""Gradients by a sweep from the last step to the first, along the same Brownian path.

Each step's start is recovered, and the step is differentiated there. Solving the SDE backwards
recovers it in constant memory: that is the stochastic adjoint (Li et al. 2020), which is exact for
a reversible method and otherwise converges as the steps shrink. Backpropagation through an unknown
number of steps instead replays the accepted steps, and stores the state at the start of each.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import autodiff
from tfp_bdl.sde import _results, _state, _times
from tfp_bdl.sde._brownian import Increment
from tfp_bdl.sde._methods import Carry, Integration, Stepper
from tfp_bdl.sde._results import Status
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._times import Grid, Span

# From a step's index, the carry at its end, its span and its noise, to the carry at its start.
_Recover = Callable[[tf.Tensor, Carry, Span, Increment], Carry]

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
    stepper: Stepper, forward: Callable[[], Integration], *, keep_states: bool
) -> Integration:
    """Runs `forward` outside any tape, and attaches the sweep as its results' custom gradient."""
    parameters, initial = stepper.equation.parameters(), stepper.equation.initial
    # `init_scope` pauses eager tapes, which would otherwise hold on to every step.
    with tf.init_scope() if tf.executing_eagerly() else contextlib.nullcontext():
        run = forward()
    saved, ito_sum, carry = tf.nest.map_structure(tf.stop_gradient, tuple(run[:3]))
    run = run._replace(saved=saved, ito_sum=ito_sum, carry=carry)

    @tf.autograph.experimental.do_not_convert
    def backward(*cotangents: tf.Tensor) -> Parts:
        dense = [tf.convert_to_tensor(cotangent) for cotangent in cotangents]
        gradients = _gradients(stepper, run, parameters, dense[:-1], dense[-1], keep_states)
        return [tf.raw_ops.PreventGradient(input=g, message=_FIRST_ORDER) for g in gradients]

    @tf.custom_gradient
    def attach(*inputs: tf.Tensor) -> Any:
        return [tf.identity(output) for output in (*run.saved, run.ito_sum)], backward

    *saved, ito_sum = attach(*initial, *map(tf.convert_to_tensor, parameters))
    return run._replace(saved=saved, ito_sum=ito_sum)


def _gradients(
    stepper: Stepper,
    run: Integration,
    parameters: Parts,
    cotangents: Parts,
    ito_cotangent: Any,
    keep_states: bool,
) -> Parts:
    recover = _replayed(stepper, run.grid) if keep_states else _solved_backwards(stepper, run)
    carry, adjoint, totals, miss = _sweep(
        stepper, run, parameters, cotangents, ito_cotangent, recover
    )
    initial = stepper.equation.initial
    (of_state,), more = _pull_back(
        lambda state: stepper.start(run.grid.times[0], state[0]).differentiable(),
        [initial],
        parameters,
        adjoint,
    )
    is_valid, checks = tf.equal(run.status, int(Status.SUCCESS)), []
    if not keep_states:
        miss = tf.maximum(miss, _distance(stepper, carry.state, initial))
        is_recovered = _is_recovered(stepper, miss, run.carry.state)
        checks = _results.require(is_recovered | ~is_valid, _NOT_RECOVERED)
        is_valid &= is_recovered
    with tf.control_dependencies(checks):
        return [_results.nan_unless(is_valid, g) for g in (*of_state, *_state.add(totals, more))]


def _sweep(
    stepper: Stepper,
    run: Integration,
    parameters: Parts,
    cotangents: Parts,
    ito_cotangent: Any,
    recover: _Recover,
) -> tuple[Carry, Carry, Parts, tf.Tensor]:
    """The first carry, its gradient, the parameters' gradients, and the backward solve's error.

    That error is the largest distance from a state that the forward pass kept.
    """
    grid = run.grid

    def step(index: Any, carry: Carry, adjoint: Carry, totals: Parts, miss: Any) -> Any:
        if grid.has_early_stops:
            kept = _kept_or(run, index, carry.state)
            miss = tf.maximum(miss, _distance(stepper, carry.state, kept))
        span = grid.span(index)
        noise = stepper.draw(span, carry.state)
        carry = recover(index, carry, span, noise)
        of_state = _at_stop(grid, index, cotangents, adjoint.state, tf.add)
        adjoint, gradients = _pull_back(
            lambda start: stepper.advance(start, span, noise)[:2],
            carry.differentiable(),
            parameters,
            (adjoint._replace(state=of_state), ito_cotangent),
        )
        return index - 1, carry, adjoint, _state.add(totals, gradients), miss

    zeros = tf.nest.map_structure(tf.zeros_like, (run.carry.differentiable(), parameters))
    start = (grid.num_steps - 1, run.carry, *zeros, tf.zeros([], stepper.equation.dtype))
    # One iteration at a time: solving backwards could run ahead, and pile up its states.
    return tf.while_loop(lambda index, *_: index >= 0, step, start, parallel_iterations=1)[1:]


def _solved_backwards(stepper: Stepper, run: Integration) -> _Recover:
    def recover(index: tf.Tensor, carry: Carry, span: Span, noise: Increment) -> Carry:
        if run.grid.has_early_stops and not stepper.method.is_reversible:
            # Where the forward state was kept, the error made so far can be dropped.
            carry = carry._replace(state=_kept_or(run, index, carry.state))
        return stepper.step_back(carry, span, noise)

    return recover


def _replayed(stepper: Stepper, grid: Grid) -> _Recover:
    def step(index: Any, carry: Carry, buffers: list[Any]) -> tuple[Any, ...]:
        span, kept = grid.span(index), tf.nest.flatten(carry.differentiable())
        after = stepper.advance(carry, span, stepper.draw(span, carry.state)).carry
        return index + 1, after, _state.write_parts(buffers, index, kept)

    first = stepper.start(grid.times[0], stepper.equation.initial)
    like = first.differentiable()
    buffers = _state.new_buffers(tf.nest.flatten(like), _times.length(grid.sizes))
    _, _, buffers = tf.while_loop(lambda i, *_: i < grid.num_steps, step, (0, first, buffers))

    def recover(index: tf.Tensor, carry: Carry, *_: Any) -> Carry:
        start = tf.nest.pack_sequence_as(like, [buffer.read(index) for buffer in buffers])
        return start._replace(compensation=carry.compensation)

    return recover


def _kept_or(run: Integration, index: Any, parts: Parts) -> Parts:
    """The forward pass's state if this step ends on a stop, and else `parts`."""
    return _at_stop(run.grid, index, run.saved, parts, lambda _, kept: kept)


def _at_stop(grid: Grid, index: Any, by_stop: Parts, parts: Parts, merge: Any) -> Parts:
    """`parts`, merged with their entries of `by_stop` if this step ends on a stop."""
    is_stop, slot = tf.gather(grid.is_stop, index), tf.gather(grid.slots, index)
    return [
        tf.ensure_shape(tf.where(is_stop, merge(part, tf.gather(table, slot)), part), part.shape)
        for part, table in zip(parts, by_stop, strict=True)
    ]


def _pull_back(function: Any, carry: Any, parameters: Parts, cotangents: Any) -> tuple[Any, Parts]:
    """The gradients of `cotangents . function(carry)`: for the carry, and for the parameters."""
    # Copies, because one tensor may stand in several places, and each has a gradient of its own.
    sources = tf.nest.map_structure(lambda part: part + 0, carry), parameters

    def product(at: tuple[Any, Parts]) -> tf.Tensor:
        pairs = zip(tf.nest.flatten(function(at[0])), tf.nest.flatten(cotangents), strict=True)
        return tf.add_n([tf.reduce_sum(output * cotangent) for output, cotangent in pairs])

    gradients = autodiff.gradient(product, sources)
    return tf.nest.map_structure(lambda g, at: tf.ensure_shape(g, at.shape), gradients, sources)


def _distance(stepper: Stepper, first: Parts, second: Parts) -> tf.Tensor:
    return tf.linalg.global_norm(stepper.equation.without_totals(_state.minus(first, second)))


def _is_recovered(stepper: Stepper, miss: tf.Tensor, final: Parts) -> tf.Tensor:
    """Whether solving backwards came near enough to the forward states to trust its gradient."""
    initial, final = map(stepper.equation.without_totals, (stepper.equation.initial, final))
    limit = _REVERSIBLE_TOLERANCE if stepper.method.is_reversible else _ADJOINT_TOLERANCE
    # The 1 covers a solution that starts at zero, and happens to end near it.
    return miss <= limit * (1 + tf.linalg.global_norm([*initial, *final]))
