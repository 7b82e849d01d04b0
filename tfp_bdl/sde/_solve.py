"""The solver's entry point."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._base import Nest, TensorLike, checks
from tfp_bdl.sde import _adjoint, _methods, _results, _state
from tfp_bdl.sde._adaptive import Controller
from tfp_bdl.sde._brownian import BrownianTree, Path, Seed, StepNoise
from tfp_bdl.sde._equation import Diffusion, DiffusionLike, DriftFn, Equation, checked_drift
from tfp_bdl.sde._fixed import March
from tfp_bdl.sde._methods import GAUSS_POINTS, Stepper
from tfp_bdl.sde._options import Options
from tfp_bdl.sde._results import Results, Status
from tfp_bdl.sde._state import Structure, Times

# MERGED _integrate:
# From checked arguments to results: the steps, their gradient, and the states that were wanted.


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
    if not _state.are_known(plan.rows, times.is_valid):
        states = _results.void_if(tf.equal(run.status, int(Status.BAD_TIMES)), states)
    counts = map(tf.convert_to_tensor, (run.grid.num_steps, run.num_rejected_steps, run.status))
    return Results(_state.as_type(times.wanted, equation.dtype), states, *counts), run.ito_sum


def _rows(initial: tf.Tensor, saved: tf.Tensor, rows: Any) -> tf.Tensor:
    if _state.are_known(rows) and np.array_equal(rows - 1, np.arange(saved.shape[0] or 0)):
        return saved
    return tf.gather(tf.concat([initial[tf.newaxis], saved], 0), rows)


# MERGED _solve


@tf.autograph.experimental.do_not_convert
def solve(
    drift_fn: DriftFn,
    diffusion: DiffusionLike,
    initial_state: Nest,
    *,
    noise: str = "additive",
    calculus: str = "ito",
    initial_time: TensorLike = 0.0,
    final_time: TensorLike = 1.0,
    step_size: TensorLike | None = None,
    solution_times: TensorLike = None,
    method: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_step_size: float | None = None,
    max_steps: int | None = None,
    gradient: str = "backprop",
    brownian: BrownianTree | None = None,
    raise_on_failure: bool = True,
    seed: Seed = None,
) -> Results:
    """Solves dy = drift_fn(t, y) dt + diffusion dB.

    It runs eagerly, in a `tf.function` and under XLA, along the same path for the same seed and
    steps. Eager steps take milliseconds each, so trace anything long.

    - ShARK: Foster, dos Reis & Strange 2023, [High order splitting methods for SDEs satisfying a
      commutativity condition](https://arxiv.org/abs/2210.17543).
    - Heun's method in Ito's calculus: Roberts 2012, [Modify the Improved Euler scheme to integrate
      stochastic differential equations](https://arxiv.org/abs/1210.0933).
    - Reversible Heun: Kidger, Foster, Li & Lyons 2021, [Efficient and Accurate Gradients for Neural
      SDEs](https://arxiv.org/abs/2105.13493).
    - The adjoint: Li, Wong, Chen & Duvenaud 2020, [Scalable Gradients for Stochastic Differential
      Equations](https://arxiv.org/abs/2001.01328).

    10,000 paths of an Ornstein-Uhlenbeck process, whose exact mean and standard deviation at time
    1 are 0.368 and 0.329:

    >>> import numpy as np, tensorflow as tf, tfp_bdl as bdl
    >>> results = bdl.sde.solve(lambda t, y: -y, 0.5, tf.ones([10_000]), step_size=0.1, seed=0)
    >>> print(f"{np.mean(results.states[-1]):.2f} +- {np.std(results.states[-1]):.2f}")
    0.37 +- 0.33

    Args:
        drift_fn: From a scalar time and a state to a nest like the state. It must be a pure
            function in TensorFlow ops; AutoGraph does not convert it, so branch with `tf.where`.
            Gradients reach every variable and tensor that it reads.
        diffusion: A tensor for every part of the state, or a nest of them, with 0 or None for a
            part without noise; or a function of the time that returns either. For diagonal noise
            the function takes `(t, state)`, and for general noise it may. Gradients reach what it
            reads.
        initial_state: A tensor or a nest of tensors, all float32 or all float64. Batch axes are
            axes like any other: their elements get independent noise, and share the steps.
        noise: With `"additive"` and `"diagonal"`, each element has a Brownian motion of its own,
            and the diffusion broadcasts to the state. With `"general"`, a state `[..., d]` has m
            of them, and the diffusion is `[..., d, m]`; the parts of a nest share those m.
        calculus: `"ito"` or `"stratonovich"`. They differ only if the diffusion reads the state.
        initial_time: Where to start. Every time may be a tensor that a trace does not know; none
            has a gradient.
        final_time: Where to end, after `initial_time`.
        step_size: The length of fixed steps, or None for adaptive ones. Without `brownian`, another
            length gives another path.
        solution_times: When to report the state, in rising order; by default only at `final_time`.
            A time between two fixed steps splits that step, which changes the path from there on
            unless `brownian` is given.
        method: `"shark"` for additive noise, `"euler"` for Ito's calculus and fixed steps,
            `"reversible_heun"` for Stratonovich's, `"milstein"` for diagonal noise, or `"heun"`
            for any. A diffusion that does not read the state takes them all. The default is ShARK
            for such a diffusion and else Heun, unless `gradient` is `"reversible"`.
        rtol: Adaptive steps keep the root mean square of error / (atol + rtol |y|) below 1, over
            the whole state. It defaults to `atol`, or else to 1e-3.
        atol: It defaults to `rtol`, or else to 1e-3. Neither goes with a `step_size`.
        max_step_size: The longest adaptive step. A pulse that is narrower may be missed. By default
            it is sqrt(rtol / 10) of the interval, a hundredth at 1e-3, but at least 16 /
            `max_steps` of it.
        max_steps: How many steps may be tried, at most 2**22. If a trace cannot count them, the
            default is 4,096, or 16,384 if the diffusion reads the state.
        gradient: `"backprop"` is exact, in memory that grows with the steps; XLA reserves
            `max_steps` states if it cannot count them. `"adjoint"` takes constant memory, and
            converges as the steps shrink. `"reversible"` is exact in constant memory, and uses
            reversible Heun. Those two solve the SDE backwards, and fail where that is unstable, as
            when the drift decays fast. Second derivatives need `"backprop"` and steps that a trace
            can count.
        brownian: A path to follow, instead of `seed`. Adaptive steps make their own if need be.
        raise_on_failure: Whether a `status` other than `Status.SUCCESS` raises an error. XLA cannot
            raise. Where none is raised, the states from the failure on are not finite.
        seed: An integer or a pair of them, which may be a tensor. With None every call follows a
            new path, also in a `tf.function`.

    Returns:
        `Results`: the `times`, the `states` at them, the counts of steps and the `status`.

    Raises:
        ValueError: If `method` would not converge for this noise and calculus.
        tf.errors.InvalidArgumentError: With `raise_on_failure`, if the solve fails. `Status` has
            the causes.
    """
    structure = Structure(initial_state)
    equation = Equation(
        checked_drift("drift_fn", drift_fn, structure),
        Diffusion(diffusion, structure, noise, calculus),
        structure.initial,
    )
    results = solve_equation(
        equation,
        initial_time=initial_time,
        final_time=final_time,
        step_size=step_size,
        solution_times=solution_times,
        method=method,
        rtol=rtol,
        atol=atol,
        max_step_size=max_step_size,
        max_steps=max_steps,
        gradient=gradient,
        brownian=brownian,
        raise_on_failure=raise_on_failure,
        seed=seed,
    )
    return results._replace(states=structure.pack(results.states))


def solve_equation(
    equation: Equation,
    *,
    initial_time: Any = 0.0,
    final_time: Any = 1.0,
    solution_times: Any = None,
    method: Any = None,
    gradient: Any = "backprop",
    brownian: Any = None,
    raise_on_failure: bool = True,
    seed: Seed = None,
    step_size: Any = None,
    rtol: Any = None,
    atol: Any = None,
    max_step_size: Any = None,
    max_steps: Any = None,
) -> Results:
    """`solve`, with flat states."""
    steps = {"step_size": step_size, "max_step_size": max_step_size, "max_steps": max_steps}
    options = Options.checked(
        method, gradient, rtol=rtol, atol=atol, diffusion=equation.diffusion, **steps
    )
    times = Times.checked(initial_time, final_time, solution_times)
    path: Path = new_path(options, times, seed) if brownian is None else brownian
    if brownian is not None:
        times = times._replace(is_valid=times.is_valid & _covers(brownian, times, seed))
    if sweeps(options, times):
        equation.freeze()
    results, _ = integrate(equation, options, path, times)
    if not raise_on_failure:
        return results
    with tf.control_dependencies(_results.failure_checks(results.status)):
        return tf.nest.map_structure(tf.identity, results)


def _covers(tree: Any, times: Times, seed: Seed) -> Any:
    if not isinstance(tree, BrownianTree):
        raise TypeError(checks.message("brownian", "a `BrownianTree`", tree))
    if seed is not None:
        raise ValueError(checks.message("seed", "None if `brownian` is given", seed))
    covered = tree.initial_time, tree.final_time
    _, (first, last, start, end) = _state.in_one_library(*covered, times.start, times.end)
    covers = (first <= start) & (end <= last) & (end - start >= (last - first) / 2**14)
    rule = f"a tree that covers ({start}, {end}), and is at most 2**14 times as long"
    return _state.require(covers, "brownian", rule, covered)
