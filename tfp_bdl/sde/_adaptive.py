"""Adaptive steps, chosen by a PI controller from an estimate of each step's error.

Times are counted in ticks, the 2**24 equal parts of the Brownian tree's interval. Steps end on
ticks, so the shorter retry of a rejected step follows exactly the same path.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfp_bdl._backend import noise
from tfp_bdl.sde import _fixed, _methods, _results, _state, _times
from tfp_bdl.sde._brownian import BrownianTree, Increment, StepNoise
from tfp_bdl.sde._equation import combined
from tfp_bdl.sde._methods import GAUSS_POINTS, Advance, Carry, Stepper
from tfp_bdl.sde._results import Status
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._times import Span, Times

_SMALLEST_ERROR = 1e-10
# A share of a step just short of its end, since a piecewise drift may jump exactly at the end.
_NEAR_END = 1 - 2**-10
# The dummy noise's key is derived from this word. Changing it would change a seed's steps.
_DUMMY_NOISE_PURPOSE = "rehearsal"


class _GrowthPolicy(NamedTuple):
    first_step: float  # As a share of the interval.
    fastest_growth: float


_FAST_GROWTH = _GrowthPolicy(1 / 16, 10.0)
# A trial step with dummy noise can underestimate the error, so steps grow slowly.
_SLOW_GROWTH = _GrowthPolicy(2**-10, 1.25)


class _LoopState(NamedTuple):
    carry: Carry
    tick: Any
    wanted: Any  # The next step's length, in ticks.
    last_error: Any  # Of the last accepted step.
    accepted: Any
    rejected: Any
    slot: Any  # The position in `stops` of the next state to keep.
    status: Any
    path_indices: Any  # The tick of each accepted node.
    buffers: list[tf.TensorArray]


@dataclasses.dataclass(frozen=True)
class ErrorEstimator:
    """Estimates the error of a step, in units of the tolerance.

    With additive noise the estimate uses the step's own increment. Where the noise depends on the
    state, that would bias the solution, because rejecting some increments breaks the cancellation
    on which methods of low order rely (Gaines & Lyons 1997). The estimate then comes from a trial
    step with dummy noise, so that a step's length is independent of its increment.
    """

    stepper: Stepper
    rtol: float
    atol: float

    @property
    def uses_dummy_noise(self) -> bool:
        is_additive = self.stepper.equation.diffusion.is_additive
        return not (is_additive and self.stepper.method.drift_order > 1)

    def error(
        self, state: Parts, span: Span, trial: Advance, attempt: tf.Tensor, is_last: tf.Tensor
    ) -> tf.Tensor:
        step = self._dummy_step(state, span, attempt) if self.uses_dummy_noise else trial.step
        assert step.error is not None
        diffusion, other_errors = self.stepper.equation.diffusion, []
        if diffusion.is_additive and not diffusion.is_constant:
            other_errors += self._curvature_errors(state, span)
        if step.switch_error and self.stepper.is_guarded:
            # A drift need not exist at the final time: a bridge's is infinite there.
            share = tf.where(is_last, _methods.SHARK_STAGE, _NEAR_END)
            other_errors.append(step.switch_error(tf.cast(share, span.size.dtype)))
        after = _state.add(state, step.change)
        allowed = [
            self.atol + self.rtol * tf.maximum(tf.abs(old), tf.abs(new))
            for old, new in zip(state, after, strict=True)
        ]
        # A jump in time cannot be placed more finely than the tree's shortest step.
        is_divisible = span.last - span.first > 1
        errors = [
            tf.where(is_divisible, _root_mean_square(each, allowed), 0.0) for each in other_errors
        ]
        return tf.reduce_max([_root_mean_square(step.error(), allowed), *errors])

    def _dummy_step(self, state: Parts, span: Span, attempt: tf.Tensor) -> _methods.StepResult:
        """Heun's step with increments of a fixed size, on the large side, and random signs."""
        path = StepNoise(noise.make_key(tf.constant(0), _DUMMY_NOISE_PURPOSE))
        draws = self.stepper.draw(span._replace(first=attempt), state, path).change
        signs = [draw if draw is None else tf.sign(draw) for draw in draws]
        dummy = Increment(_state.scaled(tf.sqrt(2 * span.size), signs), _state.scaled(0, signs))
        terms = self.stepper.terms(span, dummy)
        return _methods.BY_NAME["heun"].step(terms, state, (), span.time, span.size)

    def _curvature_errors(self, state: Parts, span: Span) -> list[Parts]:
        """The noise that a step misses by taking the diffusion to be linear in time.

        The Gauss points are irrational, so they cannot alias a periodic diffusion with the ends.
        """
        equation = self.stepper.equation

        def at(share: float) -> Any:
            return equation.scales(span.time + share * span.size, state)

        before, after = at(0), at(1)
        residuals = [combined((1, at(s)), (s - 1, before), (-s, after)) for s in GAUSS_POINTS]
        stddevs = [equation.diffusion.stddevs(residual, state) for residual in residuals]
        return [_state.scaled(tf.sqrt(span.size), stddev) for stddev in stddevs]


@dataclasses.dataclass(frozen=True)
class AdaptiveStepLoop:
    """Solves from the tick `start` through the ticks `stops`, in steps up to `longest` ticks."""

    stepper: Stepper
    estimator: ErrorEstimator
    tree: BrownianTree
    start: Any
    stops: Any
    rows: Any
    longest: tf.Tensor
    max_steps: int
    is_valid: Any

    @classmethod
    def planned(
        cls, estimator: ErrorEstimator, times: Times, max_step_size: Any, max_steps: int
    ) -> Self:
        stepper, tree = estimator.stepper, estimator.stepper.path
        assert isinstance(tree, BrownianTree)
        first, last, wanted = map(tree._ticks, times[:3])  # noqa: SLF001
        stops, rows = _times.stops_and_rows(first, last, wanted)
        longest = _state.as_type(max_step_size / tree._leaf, tf.float32)  # noqa: SLF001
        first, stops = tf.convert_to_tensor(first), tf.convert_to_tensor(stops)
        return cls(stepper, estimator, tree, first, stops, rows, longest, max_steps, times.is_valid)

    def run(self) -> _methods.Integration:
        (done,) = tf.while_loop(self._is_running, lambda p: [self._attempt(p)], [self._begin()])
        is_cut_short = done.tick < self.stops[-1]
        status = _results.first_failure(done.status, _results.when(is_cut_short, Status.MAX_STEPS))
        is_reached = tf.range(_times.length(self.stops)) < done.slot
        saved = [
            _results.nan_unless(
                tf.reshape(is_reached, [-1] + [1] * part.shape.rank), buffer.stack()
            )
            for buffer, part in zip(done.buffers, done.carry.state, strict=True)
        ]
        if self.stepper.is_guarded and self.stepper.method.is_reversible:
            status = _results.first_failure(status, self._stability(done))
            saved = _results.nan_if(tf.equal(status, int(Status.UNSTABLE)), saved)
        no_sum = tf.zeros([], self.stepper.equation.dtype)
        return _methods.Integration(
            saved, no_sum, done.carry, self._grid(done), done.rejected, status
        )

    @property
    def _policy(self) -> _GrowthPolicy:
        return _SLOW_GROWTH if self.estimator.uses_dummy_noise else _FAST_GROWTH

    def _begin(self) -> _LoopState:
        initial, start = self.stepper.equation.initial, self.start
        return _LoopState(
            carry=self.stepper.start(self._span(start, start).time, initial),
            tick=start,
            wanted=self._policy.first_step * tf.cast(self.stops[-1] - start, tf.float32),
            last_error=tf.constant(1.0),
            accepted=tf.constant(0),
            rejected=tf.constant(0),
            slot=tf.constant(0),
            status=_results.when(tf.logical_not(self.is_valid), Status.BAD_TIMES),
            path_indices=tf.fill([self.max_steps + 1], start),
            buffers=_state.new_buffers(initial, _times.length(self.stops)),
        )

    def _is_running(self, now: _LoopState) -> tf.Tensor:
        has_steps = now.accepted + now.rejected < self.max_steps
        return has_steps & (now.tick < self.stops[-1]) & tf.equal(now.status, int(Status.SUCCESS))

    def _attempt(self, now: _LoopState) -> _LoopState:
        stop, state = tf.gather(self.stops, now.slot), now.carry.state
        end = tf.minimum(_round_end(now.tick, tf.minimum(now.wanted, self.longest)), stop)
        span = self._span(now.tick, end)
        trial = self.stepper.advance(now.carry, span, self.stepper.draw(span, state))
        is_finite = _state.all_finite(trial.carry.state)
        attempt, is_last = now.accepted + now.rejected, tf.equal(end, self.stops[-1])
        error = self.estimator.error(state, span, trial, attempt, is_last)
        error = tf.where(is_finite, error, np.inf)
        accept = error <= 1
        choose, taken = functools.partial(tf.where, accept), tf.cast(accept, tf.int32)
        carry = tf.nest.map_structure(choose, trial.carry, now.carry)
        wanted = tf.cast(end - now.tick, tf.float32) * self._growth(error, now.last_error)
        failure = tf.where(is_finite, int(Status.STEP_TOO_SMALL), int(Status.NON_FINITE))
        return _LoopState(
            carry=carry,
            tick=choose(end, now.tick),
            wanted=choose(tf.maximum(wanted, now.wanted), wanted),
            last_error=choose(error, now.last_error),
            accepted=now.accepted + taken,
            rejected=now.rejected + 1 - taken,
            slot=now.slot + taken * tf.cast(tf.equal(end, stop), tf.int32),
            status=tf.where(accept | (end - now.tick > 1), now.status, failure),
            path_indices=tf.tensor_scatter_nd_update(now.path_indices, [[now.accepted + 1]], [end]),
            buffers=_state.write_parts(now.buffers, now.slot, carry.state),
        )

    def _growth(self, error: tf.Tensor, last_error: tf.Tensor) -> tf.Tensor:
        """The next step's length over this one's. Below 0.9 if error > 1, as last_error <= 1."""
        q = self.stepper.method.additive_order + 0.5
        growth = 0.9 * error ** (-0.4 / q) * last_error ** (0.1 / q)
        return tf.clip_by_value(growth, 0.2, self._policy.fastest_growth)

    def _span(self, first: tf.Tensor, last: tf.Tensor) -> Span:
        dtype, tree = self.stepper.equation.dtype, self.tree
        origin, leaf = (_state.as_type(t, dtype) for t in (tree.initial_time, tree._leaf))  # noqa: SLF001
        time = origin + leaf * tf.cast(first, dtype)
        return Span(time, leaf * tf.cast(last - first, dtype), first, last)

    def _stability(self, done: _LoopState) -> tf.Tensor:
        """Shorter steps do not bring reversible Heun's two estimates of the state together."""
        whole = self._span(self.start, done.tick)
        mean_size = whole.size / tf.cast(done.accepted, whole.size.dtype)
        last = _fixed.LargestStep.at(done.carry, whole.time + whole.size, mean_size)
        is_unstable = _fixed.steps_were_unstable(self.stepper, last, done.carry.state, whole)
        return _results.when(is_unstable, Status.UNSTABLE)

    def _grid(self, done: _LoopState) -> _times.Grid:
        """The accepted steps, for a backward pass, which takes their lengths as given."""
        steps = self._span(done.path_indices[:-1], done.path_indices[1:])
        return _times.Grid.of(steps, steps.last, self.stops, done.accepted)


def _root_mean_square(errors: Parts, allowed: Parts) -> tf.Tensor:
    squares = sum(tf.reduce_sum(tf.square(e / a)) for e, a in zip(errors, allowed, strict=True))
    count = sum(tf.cast(tf.size(part), tf.float32) for part in allowed)
    error = tf.sqrt(tf.cast(squares, tf.float32) / tf.maximum(count, 1.0))
    return tf.where(tf.math.is_nan(error), np.inf, tf.maximum(error, _SMALLEST_ERROR))


def _round_end(tick: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Where the next step ends: up to an eighth of `wanted` short of `tick + wanted`.

    It is a multiple of a power of 2, which the tree reaches in fewer bisections.
    """
    wanted = tf.maximum(wanted, 1.0)
    exponent = tf.maximum(tf.cast(tf.math.log(wanted) / np.log(2), tf.int32) - 3, 0)
    end = tick + tf.cast(wanted, tf.int32)
    return end - end % tf.bitwise.left_shift(1, exponent)
