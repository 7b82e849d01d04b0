"""From checked arguments to results: the steps, their gradient, and the states that were wanted."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl.sde import _adjoint, _methods, _results, _state, _times
from tfp_bdl.sde._adaptive import Controller
from tfp_bdl.sde._brownian import BrownianTree, Path, Seed, StepNoise
from tfp_bdl.sde._equation import Equation
from tfp_bdl.sde._fixed import March
from tfp_bdl.sde._options import Options
from tfp_bdl.sde._results import Results, Status
from tfp_bdl.sde._stepper import GAUSS_POINTS, Stepper
from tfp_bdl.sde._times import Times


def new_path(options: Options, times: Times, seed: Seed) -> Path:
    if options.step_size is None:
        return BrownianTree(times.start, times.end, seed=seed)
    return StepNoise(seed)


def sweeps(options: Options, times: Times) -> bool:
    """Whether the gradient evaluates the equation again, and is not recorded on the way.

    A record of unknown length would make XLA reserve every intermediate for `max_steps` steps.
    """
    return options.gradient != "backprop" or not options.knows_length(times)


def integrate(
    equation: Equation, options: Options, path: Path, times: Times
) -> tuple[Results, tf.Tensor]:
    """The results, with flat states, and over fixed steps the equation's Ito integral."""
    is_adaptive = options.step_size is None
    # Gauss's points keep the variance better. Fixed steps must keep their seeds' paths.
    knots = GAUSS_POINTS if is_adaptive else (0.0, 1.0)
    stepper = Stepper(equation, _methods.BY_NAME[options.method], path, options.is_guarded, knots)
    plan = (Controller if is_adaptive else March).planned(stepper, options, times)
    if sweeps(options, times):
        run = _adjoint.with_sweep(stepper, plan.run, keep_states=options.gradient == "backprop")
    else:
        run = plan.run()
    states = [_rows(*pair, plan.rows) for pair in zip(equation.initial, run.saved, strict=True)]
    if not _times.are_known(plan.rows, times.is_valid):
        states = _results.void_if(tf.equal(run.status, int(Status.BAD_TIMES)), states)
    counts = map(tf.convert_to_tensor, (run.grid.num_steps, run.num_rejected_steps, run.status))
    return Results(_state.as_type(times.wanted, equation.dtype), states, *counts), run.ito_sum


def _rows(initial: tf.Tensor, saved: tf.Tensor, rows: Any) -> tf.Tensor:
    if _times.are_known(rows) and np.array_equal(rows - 1, np.arange(saved.shape[0] or 0)):
        return saved
    return tf.gather(tf.concat([initial[tf.newaxis], saved], 0), rows)
