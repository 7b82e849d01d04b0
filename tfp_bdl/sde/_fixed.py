"""Fixed steps, in a loop that can be differentiated, and the test of their stability.

Unstable steps can leave a state that is finite but far from the truth. An instability makes the
largest move of a solve, so the loop records where that move began, and the drift is examined once,
there. A solve that is merely coarse must pass, so the test requires both a cause of instability
and growth that this cause explains.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl.sde import _methods, _results, _state, _times
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._brownian import StepNoise, TreeNoise
from tfp_bdl.sde._equation import Field
from tfp_bdl.sde._methods import Carry, Stepper, without_noise
from tfp_bdl.sde._results import Status
from tfp_bdl.sde._state import Parts
from tfp_bdl.sde._times import Span, Times

# The drift's move must have outgrown its first one, and the noise, by this factor.
_GROWTH = 10.0
# By how much more than the equation a step must amplify a mode, as a logarithm.
_EXCESS = 0.05
# One mode, or one pair, dominates the drift if it leaves no more than this share unexplained.
_RESIDUAL = 0.1
# The step of a finite difference, relative to the state. It is far above float32's rounding.
_PERTURBATION = 0.01
# How far reversible Heun's drift may be from the true one. On a linear SDE, half this share of the
# state is then error.
_LARGEST_DEFECT = 0.25


@dataclasses.dataclass(frozen=True)
class FixedStepLoop:
    """Solves over a grid of steps that is laid out in advance."""

    stepper: Stepper
    grid: _times.Grid
    rows: Any
    duration: Any
    status: Any  # A failure, if symbolic times turn out to be wrong or to need too many steps.

    @classmethod
    def planned(cls, stepper: Stepper, times: Times, step_size: Any, max_steps: int) -> Self:
        nodes = _times.fixed_nodes(times.start, times.end, step_size, times.wanted, max_steps)
        xp = _times.namespace(nodes)
        count = xp.count_nonzero(nodes < times.end)
        rule = f"at least the {count} steps that `step_size` needs"
        fits = _times.require(count <= max_steps, "max_steps", rule, max_steps)
        is_a_length = (step_size > 0) & (step_size < np.inf)
        is_valid = times.is_valid & is_a_length & (count > 0)
        if xp is not np:
            is_valid &= _times.can_resolve(times, step_size, ops.dtype_of(nodes))
        status = xp.where(fits, int(Status.SUCCESS), int(Status.MAX_STEPS))
        status = _times.namespace(is_valid).where(is_valid, status, int(Status.BAD_TIMES))
        if xp is not np:  # A failed solve still takes one step, to carry NaN into the gradients.
            count = ops.where(fits & is_valid, count, 1)
        stops, rows = _times.stops_and_rows(0, count, _times.nearest(nodes, times.wanted))
        grid = _grid(stepper, nodes, stops, count if xp is not np else int(count))
        duration = _state.as_type(times.end - times.start, stepper.equation.dtype)
        return cls(stepper, grid, rows, duration, status)

    @classmethod
    def at_random(cls, stepper: Stepper, times: Times, step_size: float) -> Self:
        """A grid that depends on the seed, for the state at the end of a known interval.

        The number of steps is log-uniform, from half to twice the number that `step_size` gives.
        The inner nodes are evenly spaced, at a uniform offset.
        """
        assert isinstance(stepper.path, StepNoise)
        duration = times.end - times.start
        usual = round(duration / step_size)
        fewest, most = math.ceil(usual / 2), 2 * usual
        share, offset = ops.unstack(stepper.path.uniform(2), 2)
        count = ops.minimum(ops.floor(fewest * ((most + 1) / fewest) ** share), float(most))
        positions = _state.as_type(np.arange(most + 1), "float32")
        inner = ops.maximum(positions - 1 + offset, 0.0) / ops.maximum(count - 1, 1.0)
        shares = ops.cast(ops.where(positions < count, inner, 1.0), stepper.equation.dtype)
        count = ops.cast(count, "int32")
        grid = _grid(stepper, times.start + duration * shares, count[None], count)
        return cls(stepper, grid, np.array([1]), duration, int(Status.SUCCESS))

    def run(self, *, is_differentiated: bool) -> _methods.Integration:
        stepper, grid, initial = self.stepper, self.grid, self.stepper.equation.initial

        def step(index: Any, state: Any) -> Any:
            carry, ito_sum, buffers, largest = state
            span = grid.span(index)
            after, ito_term, _ = stepper.advance(carry, span, stepper.draw(span, carry.state))
            if buffers:  # Each step overwrites the next stop's entry, until it gets there.
                buffers = _state.write_parts(buffers, ops.take(grid.slots, index), after.state)
            if largest:
                start = LargestStep.at(carry, span.time, span.size)
                largest = largest.updated(stepper, start, after)
            return after, ito_sum + ito_term, buffers, largest

        first = stepper.start(grid.times[0], initial)
        buffers = []
        if grid.has_early_stops:
            buffers = _state.new_buffers(initial, _times.length(grid.stops))
        largest: Any = ()  # A loop variable cannot be None.
        if stepper.is_guarded:
            largest = LargestStep.at(first, grid.times[0], grid.sizes[0])
        carry, ito_sum, buffers, largest = primitives.repeat(
            step,
            (first, ops.zeros([], stepper.equation.dtype), buffers, largest),
            grid.num_steps,
            _times.length(grid.sizes) if is_differentiated else None,
        )
        saved = list(map(primitives.stack, buffers)) or [p[None] for p in carry.state]
        # Every method adds to the state, so once it is not finite it stays so.
        is_finite = _state.all_finite(carry.state)
        fatal = self.status  # A failure that invalidates the states at all times.
        if largest:
            whole = Span(grid.times[0], self.duration, None, None)
            is_unstable = steps_were_unstable(stepper, largest, carry.state, whole)
            is_unstable &= is_finite & (grid.num_steps > 1)  # An error needs a step to grow in.
            fatal = _results.first_failure(fatal, _results.when(is_unstable, Status.UNSTABLE))
        status = _results.when(~is_finite, Status.NON_FINITE)
        if not _times.are_known(fatal):
            saved = _results.nan_if(ops.not_equal(fatal, int(Status.SUCCESS)), saved)
            status = _results.first_failure(fatal, status)
        return _methods.Integration(saved, ito_sum, carry, grid, self.rows, 0, status)


def _grid(stepper: Stepper, nodes: Any, stops: Any, count: Any) -> _times.Grid:
    xp, dtype = _times.namespace(nodes), np.dtype(stepper.equation.dtype)
    positions = indices = xp.asarray(xp.arange(xp.size(nodes)), np.int32)
    if isinstance(stepper.path, TreeNoise):
        indices = stepper.path.ticks(nodes)
    starts, sizes = xp.asarray(nodes[:-1], dtype), xp.asarray(nodes[1:] - nodes[:-1], dtype)
    return _times.Grid.of(
        Span(starts, sizes, indices[:-1], indices[1:]), positions[1:], stops, count
    )


class LargestStep(NamedTuple):
    """The start of the step that moved furthest."""

    move: Tensor  # Times the step's length, so that a very short step is not chosen.
    time: Tensor
    size: Tensor
    points: list[Parts]  # The state and, for reversible Heun, its second estimate.

    @classmethod
    def at(cls, carry: Carry, time: Any, size: Any) -> Self:
        points = keras.tree.map_structure(ops.stop_gradient, [carry.state, *carry.extra[:1]])
        return cls(ops.zeros_like(time), time, size, points)

    def updated(self, stepper: Stepper, start: "LargestStep", end: Carry) -> "LargestStep":
        """The step from `start` to `end` if it moved further than this one, and else this one."""
        moves = _state.minus([end.state, *end.extra[:1]][-1], start.points[-1])
        move = start.size * _state.largest(stepper.equation.without_totals(moves))
        is_further = move > self.move
        return keras.tree.map_structure(
            lambda new, old: ops.stop_gradient(ops.where(is_further, new, old)),
            start._replace(move=move),
            self,
        )


def steps_were_unstable(
    stepper: Stepper, largest: LargestStep, final: Parts, whole: Span
) -> Tensor:
    """Tests the largest step for instability. `final` is the state after the `whole` solve."""
    equation = stepper.equation

    def drift(_: Any, state: Parts) -> Parts:
        """The drift at a fixed time, since a force that varies in time is not an instability."""
        return equation.drift(largest.time, state)

    def size(*states: Parts) -> Tensor:
        return _state.largest([part for s in states for part in equation.without_totals(s)])

    y, h, initial = largest.points[0], largest.size, equation.initial
    rate = drift(None, y)
    noise = size(equation.diffusion.stddevs(equation.scales(largest.time, initial), initial))
    if stepper.method.is_reversible:
        # Reversible Heun reads the drift at z, which diverges from y wherever the drift contracts.
        z = largest.points[1]
        defect = _state.minus(*(_two_steps(stepper, drift, y, second, h) for second in (z, y)))
        mean_rate = _state.scaled(1 / whole.size, _state.minus(final, initial))
        is_drift_wrong = size(defect) > _LARGEST_DEFECT * 2 * h * size(rate, mean_rate)
        reach = ops.maximum(size(initial, y, final), 3 * noise * ops.sqrt(whole.size))
        return is_drift_wrong & (size(_state.minus(z, y)) > reach)

    def h_jacobian_times(direction: Parts) -> Parts:
        perturbation = _PERTURBATION * size(y) / size(direction)
        moved = _state.plus(y, (perturbation, [*direction, *[None] * (len(y) - len(direction))]))
        change = _state.minus(drift(None, moved), rate)
        return equation.without_totals(_state.scaled(h / perturbation, change))

    def is_amplified() -> Tensor:
        mode = _dominant_eigenvalue(h_jacobian_times, equation.without_totals(rate))
        return _excess_growth(*mode, stepper.method.drift_order) > _EXCESS

    # The drift may be undefined off the path, so it is evaluated there only after growth.
    first_move = h * size(equation.drift(whole.time, initial)) + noise * ops.sqrt(h)
    return ops.cond(
        h * size(rate) > _GROWTH * first_move, is_amplified, lambda: ops.on_device(False)
    )


def _dominant_eigenvalue(operator: Callable[[Parts], Parts], start: Parts) -> tuple[Tensor, Tensor]:
    """The eigenvalue whose mode dominates `start`, from two Arnoldi steps, or 0 if none does."""
    first = _unit(start)
    image = operator(first)
    a = _state.dot(first, image)
    rest = _state.plus(image, (-a, first))
    c, second = _state.length(rest), _unit(rest)
    image = operator(second)
    b, d = _state.dot(first, image), _state.dot(second, image)
    # The eigenvalues of [[a, b], [c, d]]. Of two real ones, the lower is the less stable.
    middle, discriminant = (a + d) / 2, (a - d) ** 2 / 4 + b * c
    real = middle - ops.sqrt(ops.maximum(discriminant, 0))
    imaginary = ops.sqrt(ops.maximum(-discriminant, 0))
    residual = _state.length(_state.plus(image, (-b, first), (-d, second)))
    is_pair = residual < _RESIDUAL * ops.sqrt(real**2 + imaginary**2)
    is_single, zero = c < _RESIDUAL * abs(a), ops.zeros_like(a)
    real = ops.where(is_single, a, ops.where(is_pair, real, zero))
    return real, ops.where(is_pair & ~is_single, imaginary, zero)


def _excess_growth(real: Tensor, imaginary: Tensor, order: int) -> Tensor:
    """log |R(z)| beyond any true growth. A step multiplies a mode by R, exp(z) up to `order`."""
    parts = [1 + real, imaginary]
    if order == 2:
        parts = [1 + real + (real**2 - imaginary**2) / 2, imaginary * (1 + real)]
    return ops.log(_state.length(parts)) - ops.maximum(real, 0)


def _unit(parts: Parts) -> Parts:
    """Normalises a vector. Zero becomes a constant vector, so the drift never receives a NaN."""
    largest = _state.largest(parts)
    # Scaled first, since the squares of a state that has blown up would overflow.
    parts = [ops.where(largest > 0, part / largest, ops.ones_like(part)) for part in parts]
    return _state.scaled(1 / _state.length(parts), parts)


def _two_steps(stepper: Stepper, drift: Field, y: Parts, z: Parts, h: Any) -> Parts:
    """The change in y over two steps without noise, in which z's oscillation cancels."""
    terms = without_noise(drift, len(y))
    first = stepper.method.step(terms, y, stepper.method.start(terms, 0, z), 0, h)
    second = stepper.method.step(terms, _state.add(y, first.change), first.extra, 0, h)
    return _state.add(first.change, second.change)
