"""Adaptive steps, chosen by a PI controller from an estimate of each step's error.

Times are counted in ticks, the 2**24 equal parts of the Brownian tree's interval. Steps end on
ticks, so the shorter retry of a rejected step follows exactly the same path.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import noise, ops
from tfp_bdl._base import Tensor
from tfp_bdl.sde import _fixed, _methods, _results, _state, _times
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._brownian import Increment, StepNoise, TreeNoise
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
    buffers: list[Any]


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
        self, state: Parts, span: Span, trial: Advance, attempt: Tensor, is_last: Tensor
    ) -> Tensor:
        step = self._dummy_step(state, span, attempt) if self.uses_dummy_noise else trial.step
        assert step.error is not None
        diffusion, other_errors = self.stepper.equation.diffusion, []
        if diffusion.is_additive and not diffusion.is_constant:
            other_errors += self._curvature_errors(state, span)
        if step.switch_error and self.stepper.is_guarded:
            # A drift need not exist at the final time: a bridge's is infinite there.
            share = ops.where(is_last, _methods.SHARK_STAGE, _NEAR_END)
            other_errors.append(step.switch_error(ops.cast(share, span.size.dtype)))
        after = _state.add(state, step.change)
        allowed = [
            self.atol + self.rtol * ops.maximum(ops.abs(old), ops.abs(new))
            for old, new in zip(state, after, strict=True)
        ]
        # A jump in time cannot be placed more finely than the tree's shortest step.
        is_divisible = span.last - span.first > 1
        errors = [
            ops.where(is_divisible, _root_mean_square(each, allowed), 0.0) for each in other_errors
        ]
        return ops.amax(ops.stack([_root_mean_square(step.error(), allowed), *errors]))

    def _dummy_step(self, state: Parts, span: Span, attempt: Tensor) -> _methods.StepResult:
        """Heun's step with increments of a fixed size, on the large side, and random signs."""
        path = StepNoise(noise.make_key(0, _DUMMY_NOISE_PURPOSE))
        draws = self.stepper.draw(span._replace(first=attempt), state, path).change
        signs = [draw if draw is None else ops.sign(draw) for draw in draws]
        dummy = Increment(_state.scaled(ops.sqrt(2 * span.size), signs), _state.scaled(0, signs))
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
        return [_state.scaled(ops.sqrt(span.size), stddev) for stddev in stddevs]


@dataclasses.dataclass(frozen=True)
class AdaptiveStepLoop:
    """Solves from the tick `start` through the ticks `stops`, in steps up to `longest` ticks."""

    stepper: Stepper
    estimator: ErrorEstimator
    tree: TreeNoise
    start: Any
    stops: Any
    rows: Any
    longest: Tensor
    max_steps: int
    is_valid: Any

    @classmethod
    def planned(
        cls, estimator: ErrorEstimator, times: Times, max_step_size: Any, max_steps: int
    ) -> Self:
        stepper, tree = estimator.stepper, estimator.stepper.path
        assert isinstance(tree, TreeNoise)
        first, last, wanted = map(tree.ticks, times[:3])
        stops, rows = _times.stops_and_rows(first, last, wanted)
        longest = _state.as_type(max_step_size / tree.leaf, "float32")
        first, stops = _state.as_type(first, "int32"), _state.as_type(stops, "int32")
        return cls(stepper, estimator, tree, first, stops, rows, longest, max_steps, times.is_valid)

    def run(self) -> _methods.Integration:
        (done,) = ops.while_loop(self._is_running, lambda p: (self._attempt(p),), (self._begin(),))
        is_cut_short = done.tick < self.stops[-1]
        status = _results.first_failure(done.status, _results.when(is_cut_short, Status.MAX_STEPS))
        is_reached = ops.arange(_times.length(self.stops)) < done.slot
        saved = [
            _results.nan_unless(
                ops.reshape(is_reached, [-1] + [1] * part.ndim), primitives.stack(buffer)
            )
            for buffer, part in zip(done.buffers, done.carry.state, strict=True)
        ]
        if self.stepper.is_guarded and self.stepper.method.is_reversible:
            status = _results.first_failure(status, self._stability(done))
            saved = _results.nan_if(ops.equal(status, int(Status.UNSTABLE)), saved)
        no_sum = ops.zeros([], self.stepper.equation.dtype)
        return _methods.Integration(
            saved, no_sum, done.carry, self._grid(done), self.rows, done.rejected, status
        )

    @property
    def _policy(self) -> _GrowthPolicy:
        return _SLOW_GROWTH if self.estimator.uses_dummy_noise else _FAST_GROWTH

    def _begin(self) -> _LoopState:
        initial, start, zero = self.stepper.equation.initial, self.start, ops.zeros([], "int32")
        return _LoopState(
            carry=self.stepper.start(self._span(start, start).time, initial),
            tick=start,
            wanted=self._policy.first_step * ops.cast(self.stops[-1] - start, "float32"),
            last_error=ops.ones([], "float32"),
            accepted=zero,
            rejected=zero,
            slot=zero,
            status=_results.when(ops.equal(self.is_valid, False), Status.BAD_TIMES),
            path_indices=ops.full([self.max_steps + 1], start),
            buffers=_state.new_buffers(initial, _times.length(self.stops)),
        )

    def _is_running(self, now: _LoopState) -> Tensor:
        has_steps = now.accepted + now.rejected < self.max_steps
        return has_steps & (now.tick < self.stops[-1]) & ops.equal(now.status, int(Status.SUCCESS))

    def _attempt(self, now: _LoopState) -> _LoopState:
        stop, state = ops.take(self.stops, now.slot), now.carry.state
        end = ops.minimum(_round_end(now.tick, ops.minimum(now.wanted, self.longest)), stop)
        span = self._span(now.tick, end)
        trial = self.stepper.advance(now.carry, span, self.stepper.draw(span, state))
        is_finite = _state.all_finite(trial.carry.state)
        attempt, is_last = now.accepted + now.rejected, ops.equal(end, self.stops[-1])
        error = self.estimator.error(state, span, trial, attempt, is_last)
        error = ops.where(is_finite, error, np.inf)
        accept = error <= 1
        choose, taken = functools.partial(ops.where, accept), ops.cast(accept, "int32")
        carry = keras.tree.map_structure(choose, trial.carry, now.carry)
        wanted = ops.cast(end - now.tick, "float32") * self._growth(error, now.last_error)
        failure = ops.where(is_finite, int(Status.STEP_TOO_SMALL), int(Status.NON_FINITE))
        return _LoopState(
            carry=carry,
            tick=choose(end, now.tick),
            wanted=choose(ops.maximum(wanted, now.wanted), wanted),
            last_error=choose(error, now.last_error),
            accepted=now.accepted + taken,
            rejected=now.rejected + 1 - taken,
            slot=now.slot + taken * ops.cast(ops.equal(end, stop), "int32"),
            status=ops.where(accept | (end - now.tick > 1), now.status, failure),
            path_indices=primitives.with_element(now.path_indices, now.accepted + 1, end),
            buffers=_state.write_parts(now.buffers, now.slot, carry.state),
        )

    def _growth(self, error: Tensor, last_error: Tensor) -> Tensor:
        """The next step's length over this one's. Below 0.9 if error > 1, as last_error <= 1."""
        q = self.stepper.method.additive_order + 0.5
        growth = 0.9 * error ** (-0.4 / q) * last_error ** (0.1 / q)
        return ops.clip(growth, 0.2, self._policy.fastest_growth)

    def _span(self, first: Tensor, last: Tensor) -> Span:
        dtype, tree = self.stepper.equation.dtype, self.tree
        origin, leaf = (_state.as_type(t, dtype) for t in (tree.start, tree.leaf))
        time = origin + leaf * ops.cast(first, dtype)
        return Span(time, leaf * ops.cast(last - first, dtype), first, last)

    def _stability(self, done: _LoopState) -> Tensor:
        """Shorter steps do not bring reversible Heun's two estimates of the state together."""
        whole = self._span(self.start, done.tick)
        mean_size = whole.size / ops.cast(done.accepted, whole.size.dtype)
        last = _fixed.LargestStep.at(done.carry, whole.time + whole.size, mean_size)
        is_unstable = _fixed.steps_were_unstable(self.stepper, last, done.carry.state, whole)
        return _results.when(is_unstable, Status.UNSTABLE)

    def _grid(self, done: _LoopState) -> _times.Grid:
        """The accepted steps, for a backward pass, which takes their lengths as given."""
        steps = self._span(done.path_indices[:-1], done.path_indices[1:])
        return _times.Grid.of(steps, steps.last, self.stops, done.accepted)


def _root_mean_square(errors: Parts, allowed: Parts) -> Tensor:
    squares = sum(ops.sum(ops.square(e / a)) for e, a in zip(errors, allowed, strict=True))
    count = sum(ops.cast(ops.size(part), "float32") for part in allowed)
    error = ops.sqrt(ops.cast(squares, "float32") / ops.maximum(count, 1.0))
    return ops.where(ops.isnan(error), np.inf, ops.maximum(error, _SMALLEST_ERROR))


def _round_end(tick: Tensor, wanted: Tensor) -> Tensor:
    """Where the next step ends: up to an eighth of `wanted` short of `tick + wanted`.

    It is a multiple of a power of 2, which the tree reaches in fewer bisections.
    """
    wanted = ops.maximum(wanted, 1.0)
    exponent = ops.maximum(ops.cast(ops.log(wanted) / math.log(2), "int32") - 3, 0)
    end = tick + ops.cast(wanted, "int32")
    return end - end % ops.left_shift(1, exponent)
