"""Fixed steps, in a loop that TensorFlow can differentiate."""

import dataclasses
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfp_bdl.sde import _grid, _results, _stability, _state, _times
from tfp_bdl.sde._brownian import BrownianTree, Span
from tfp_bdl.sde._options import Options
from tfp_bdl.sde._results import Status
from tfp_bdl.sde._stability import Suspect
from tfp_bdl.sde._stepper import Carry, Stepper
from tfp_bdl.sde._times import Times


@dataclasses.dataclass(frozen=True)
class March:
    stepper: Stepper
    grid: _grid.Grid
    stops: Any
    rows: Any
    duration: Any
    status: Any  # Other than success, if tensors of times could not be laid out.

    @classmethod
    def planned(cls, stepper: Stepper, options: Options, times: Times) -> Self:
        dtype = stepper.equation.dtype.as_numpy_dtype
        most = options.step_limit(times)
        nodes = _grid.fixed_nodes(times.start, times.end, options.step_size, times.wanted, most)
        xp = _times.library_of(nodes)
        count = xp.count_nonzero(nodes < times.end)
        rule = f"at least the {count} steps that `step_size` needs"
        fits = _times.require(count <= most, "max_steps", rule, most)
        is_a_length = (options.step_size > 0) & (options.step_size < np.inf)
        is_valid = times.is_valid & is_a_length & (count > 0)
        status = xp.where(fits, int(Status.SUCCESS), int(Status.MAX_STEPS))
        status = _times.library_of(is_valid).where(is_valid, status, int(Status.BAD_TIMES))
        if xp is not np:  # One step is taken even so, to carry NaN into the gradients.
            count = tf.where(fits & is_valid, count, 1)
        stops, rows = _grid.stops_and_rows(0, count, _grid.nearest(nodes, times.wanted))
        positions = indices = xp.arange(xp.size(nodes), dtype=np.int32)
        if isinstance(stepper.path, BrownianTree):
            indices = stepper.path._ticks(nodes)  # noqa: SLF001
        starts, sizes = xp.asarray(nodes[:-1], dtype), xp.asarray(nodes[1:] - nodes[:-1], dtype)
        steps = Span(starts, sizes, indices[:-1], indices[1:])
        grid = _grid.Grid.of(steps, positions[1:], stops, count if xp is not np else int(count))
        duration = _state.as_type(times.end - times.start, stepper.equation.dtype)
        return cls(stepper, grid, stops, rows, duration, status)

    def run(self) -> _grid.Integration:
        stepper, grid, initial = self.stepper, self.grid, self.stepper.equation.initial

        def step(index: Any, carry: Carry, ito_sum: Any, buffers: Any, suspects: Any) -> Any:
            span = grid.span(index)
            after, ito_term, _ = stepper.advance(carry, span, stepper.draw(span, carry.state))
            if buffers:  # Each step overwrites the next stop's entry, until it gets there.
                buffers = _grid.write_parts(buffers, tf.gather(grid.slots, index), after.state)
            suspects = [
                suspect.or_step(stepper, Suspect.at(carry, span.time, span.size), after)
                for suspect in suspects
            ]
            return index + 1, after, ito_sum + ito_term, buffers, suspects

        first = stepper.start(grid.times[0], initial)
        buffers = (
            _grid.new_buffers(initial, _grid.length(self.stops)) if grid.has_early_stops else []
        )
        suspects = [Suspect.at(first, grid.times[0], grid.sizes[0])] if stepper.is_guarded else []
        _, carry, ito_sum, buffers, suspects = tf.while_loop(
            lambda index, *_: index < grid.num_steps,
            step,
            (0, first, tf.zeros([], initial[0].dtype), buffers, suspects),
            maximum_iterations=_grid.length(grid.sizes),  # XLA's gradient needs it.
        )
        saved = [buffer.stack() for buffer in buffers] or [p[tf.newaxis] for p in carry.state]
        # Every method adds to the state, so once it is not finite it stays so.
        is_finite = _state.all_finite(carry.state)
        unplaced = self.status  # A failure that spoils every state.
        for suspect in suspects:
            whole = Span(grid.times[0], self.duration, None, None)
            is_unstable = _stability.is_unstable(stepper, suspect, carry.state, whole)
            is_unstable &= is_finite & (grid.num_steps > 1)  # An error needs a step to grow in.
            unplaced = _results.first_failure(unplaced, _results.when(is_unstable, Status.UNSTABLE))
        status = _results.when(~is_finite, Status.NON_FINITE)
        if not _times.are_known(unplaced):
            saved = _results.void_if(tf.not_equal(unplaced, int(Status.SUCCESS)), saved)
            status = _results.first_failure(unplaced, status)
        return _grid.Integration(saved, ito_sum, carry, grid, 0, status)
