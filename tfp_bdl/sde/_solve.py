"""The solver's entry point: it checks the settings, and runs the loop that they call for."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor, TensorLike, checks
from tfp_bdl.sde import _adjoint, _methods, _results, _state, _times
from tfp_bdl.sde._adaptive import AdaptiveStepLoop, ErrorEstimator
from tfp_bdl.sde._brownian import BrownianTree, Path, Seed, StepNoise, TreeNoise, key_from
from tfp_bdl.sde._equation import Diffusion, DiffusionLike, DriftFn, Equation, checked_drift
from tfp_bdl.sde._fixed import FixedStepLoop
from tfp_bdl.sde._methods import GAUSS_POINTS, Stepper
from tfp_bdl.sde._results import Results, Status
from tfp_bdl.sde._state import Structure
from tfp_bdl.sde._times import Times

_GRADIENTS = ("backprop", "adjoint", "reversible")
_TOLERANCE = 1e-3
_MAX_STEPS = 4096
# Noise that depends on the state has methods of lower order.
_MAX_STEPS_OF_LOW_ORDER = 16_384


@compiling.without_autograph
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

    It runs on Keras's backend, eagerly or compiled, along the same path for the same seed and
    steps. Eager solves are slow, so use `tf.function` or `jax.jit` for anything long or repeated.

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

    >>> import keras, numpy as np, tfp_bdl as bdl
    >>> start = keras.ops.ones([10_000])
    >>> results = bdl.sde.solve(lambda t, y: -y, 0.5, start, step_size=0.1, seed=0)
    >>> print(f"{np.mean(results.states[-1]):.2f} +- {np.std(results.states[-1]):.2f}")
    0.37 +- 0.33

    Args:
        drift_fn: A function from a scalar time and a state to a nest like the state. It must be
            pure, and written in `keras.ops` or the backend's own operations. It is traced, so
            branch with `where`. Gradients reach every variable and tensor that it reads.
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
        initial_time: Where to start. Any time may be a symbolic tensor, but gradients do not flow
            to times.
        final_time: Where to end, after `initial_time`.
        step_size: The length of fixed steps, or None for adaptive ones. Without `brownian`, another
            length gives another path.
        solution_times: When to report the state, in rising order; by default only at `final_time`.
            A time between two fixed steps splits that step, which changes the path from there on
            unless `brownian` is given.
        method: `"shark"` for additive noise, `"euler"` for Ito's calculus and fixed steps,
            `"reversible_heun"` for Stratonovich's, `"milstein"` for diagonal noise, or `"heun"`
            for any. If the diffusion does not depend on the state, every method is allowed and the
            default is ShARK. Otherwise it is Heun. `gradient="reversible"` selects reversible Heun.
        rtol: Adaptive steps keep the root mean square of error / (atol + rtol |y|) below 1, over
            the whole state. It defaults to `atol`, or else to 1e-3.
        atol: The absolute tolerance. It defaults to `rtol`, or else to 1e-3. Neither tolerance may
            be combined with `step_size`.
        max_step_size: The longest adaptive step. A pulse that is narrower may be missed. By default
            it is sqrt(rtol / 10) of the interval, a hundredth at 1e-3, but at least 16 /
            `max_steps` of it.
        max_steps: How many steps may be tried, at most 2**22. If their number is not known while
            tracing, the default is 4,096, or 16,384 if the diffusion depends on the state.
        gradient: `"backprop"` is exact, in memory that grows with the steps; XLA reserves
            `max_steps` states if it cannot count them. `"adjoint"` takes constant memory, and
            converges as the steps shrink. `"reversible"` is exact in constant memory, and uses
            reversible Heun. Those two solve the SDE backwards, and fail where that is unstable, as
            when the drift decays fast. Second derivatives need `"backprop"` and steps that a trace
            can count.
        brownian: A Brownian path to follow, in place of `seed`.
        raise_on_failure: Whether a `status` other than `Status.SUCCESS` raises an error. XLA and
            `jax.jit` cannot raise. If no error is raised, the states from the failure on are not
            finite.
        seed: An integer or a pair of them, which may be a tensor, or a key of JAX. With None every
            call follows a new path, also in a `tf.function`. JAX's transformations need a seed.

    Returns:
        `Results`: the `times`, the `states` at them, the counts of steps and the `status`.

    Raises:
        ValueError: If `method` would not converge for this noise and calculus.
        tf.errors.InvalidArgumentError: With `raise_on_failure`, if the solve fails on TensorFlow.
            `Status` has the causes.
        RuntimeError: The same, on JAX.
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
    """What `solve` and `solve_with_kl` share. The states of its results are a flat list."""
    steps = {"step_size": step_size, "max_step_size": max_step_size, "max_steps": max_steps}
    options = Options.checked(
        method, gradient, rtol=rtol, atol=atol, diffusion=equation.diffusion, **steps
    )
    times = Times.checked(initial_time, final_time, solution_times)
    if brownian is not None:
        times = times._replace(is_valid=times.is_valid & _covers(brownian, times, seed))
    path = new_path(options, times, seed) if brownian is None else brownian._path  # noqa: SLF001
    results, _ = integrate(equation, options, path, times)
    return _results.raise_unless_solved(results.status, results) if raise_on_failure else results


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked settings of `solve`, or of the SDE-BNN layer.

    `is_guarded` turns on three safeguards of accuracy: a default maximum step size, compensated
    summation and the stability test. The layer skips them to save time.
    `is_random` is for the layer's training, and draws the grid of fixed steps from the seed.
    """

    method: str
    gradient: str
    step_size: Any  # None for adaptive steps.
    rtol: float
    atol: float
    max_steps: int | None
    max_step_size: Any
    is_additive: bool
    is_guarded: bool
    is_random: bool = False

    @classmethod
    def checked(
        cls,
        method: Any,
        gradient: Any,
        *,
        step_size: Any = None,
        rtol: Any = None,
        atol: Any = None,
        max_steps: Any = None,
        max_step_size: Any = None,
        diffusion: Diffusion | None = None,
        is_guarded: bool = True,
    ) -> Self:
        """Without a `diffusion`, the noise is additive."""
        gradient = checks.one_of("gradient", gradient, _GRADIENTS)
        if step_size is not None:
            if any(setting is not None for setting in (rtol, atol, max_step_size)):
                rule = "None if `rtol`, `atol` or `max_step_size` is given"
                raise ValueError(checks.message("step_size", rule, step_size))
            step_size = _times.scalar("step_size", step_size, checks.positive)
        if max_step_size is not None:
            max_step_size = checks.positive("max_step_size", _times.read(max_step_size))
        is_additive = diffusion is None or diffusion.is_additive
        method = _check_method(method, gradient, is_additive, is_adaptive=step_size is None)
        if diffusion is not None and not is_additive:
            _check_convergence(method, diffusion)
        return cls(
            method=method,
            gradient=gradient,
            step_size=step_size,
            rtol=checks.non_negative("rtol", _first_given(rtol, atol, _TOLERANCE)),
            atol=checks.positive("atol", _first_given(atol, rtol, _TOLERANCE)),
            max_steps=_check_max_steps(max_steps),
            max_step_size=max_step_size,
            is_additive=is_additive,
            is_guarded=is_guarded,
        )

    def _knows_length(self, times: Times) -> bool:
        """Whether a trace can tell about how many steps there will be."""
        is_fixed = self.step_size is not None
        return is_fixed and _times.are_known(times.start, times.end, self.step_size)

    def needs_backward_sweep(self, times: Times) -> bool:
        """Whether the gradient evaluates the equation again, instead of using a tape's record.

        A record of unknown length would make XLA reserve every intermediate for `max_steps` steps.
        """
        return self.gradient != "backprop" or not self._knows_length(times)

    def step_limit(self, times: Times) -> int:
        if self.max_steps is not None:
            return self.max_steps
        if self._knows_length(times):
            return 2 * _times.STEP_LIMIT
        return _MAX_STEPS if self.is_additive else _MAX_STEPS_OF_LOW_ORDER

    def longest_step(self, times: Times) -> Any:
        """Bounds adaptive steps, since an error estimate misses a pulse between its stages.

        The default shrinks with the tolerance, as it must for a solve to converge, but leaves
        nearly all of `max_steps` to the error estimate.
        """
        if self.max_step_size is not None:
            return self.max_step_size
        fewest = min(math.sqrt(10 / (self.rtol or self.atol)), self.step_limit(times) / 16)
        return (times.end - times.start) / fewest if self.is_guarded and fewest > 1 else math.inf


def new_path(options: Options, times: Times, seed: Seed) -> Path:
    if options.step_size is None:
        return TreeNoise.over(times.start, times.end, seed)
    return StepNoise(key_from(seed))


def integrate(
    equation: Equation, options: Options, path: Path, times: Times
) -> tuple[Results, Tensor]:
    """Returns the results, with flat states, and the equation's Ito integral over fixed steps."""
    is_adaptive = options.step_size is None
    # The Gauss points preserve the variance better, but stored seeds of fixed steps use the ends.
    points = GAUSS_POINTS if is_adaptive else (0.0, 1.0)
    stepper = Stepper(equation, _methods.BY_NAME[options.method], path, options.is_guarded, points)
    max_steps, needs_sweep = options.step_limit(times), options.needs_backward_sweep(times)

    def forward(stepper: Stepper) -> _methods.Integration:
        if is_adaptive:
            estimator = ErrorEstimator(stepper, options.rtol, options.atol)
            longest = options.longest_step(times)
            return AdaptiveStepLoop.planned(estimator, times, longest, max_steps).run()
        if options.is_random:
            loop = FixedStepLoop.at_random(stepper, times, options.step_size)
        else:
            loop = FixedStepLoop.planned(stepper, times, options.step_size, max_steps)
        return loop.run(is_differentiated=not needs_sweep)

    if needs_sweep:
        keep_states = options.gradient == "backprop"
        run = _adjoint.with_backward_sweep(stepper, forward, keep_states=keep_states)
    else:
        run = forward(stepper)
    states = [_rows(*pair, run.rows) for pair in zip(equation.initial, run.saved, strict=True)]
    if not _times.are_known(run.rows, times.is_valid):
        states = _results.nan_if(ops.equal(run.status, int(Status.BAD_TIMES)), states)
    counts = run.grid.num_steps, run.num_rejected_steps, run.status
    counts = tuple(_state.as_type(count, "int32") for count in counts)
    return Results(_state.as_type(times.wanted, equation.dtype), states, *counts), run.ito_sum


def _rows(initial: Tensor, saved: Tensor, rows: Any) -> Tensor:
    """The states at the solution times, selected from the initial state and those at the stops."""
    if _times.are_known(rows) and np.array_equal(rows - 1, np.arange(saved.shape[0] or 0)):
        return saved
    return ops.take(ops.concatenate([initial[None], saved], 0), rows)


def _covers(tree: Any, times: Times, seed: Seed) -> Any:
    """Checks the user's tree. For symbolic times, it returns whether the tree covers them."""
    if not isinstance(tree, BrownianTree):
        raise TypeError(checks.message("brownian", "a `BrownianTree`", tree))
    if seed is not None:
        raise ValueError(checks.message("seed", "None if `brownian` is given", seed))
    covered = tree.initial_time, tree.final_time
    _, (first, last, start, end) = _times.in_one_namespace(*covered, times.start, times.end)
    covers = (first <= start) & (end <= last) & (end - start >= (last - first) / 2**14)
    rule = f"a tree that covers ({start}, {end}), and is at most 2**14 times as long"
    return _times.require(covers, "brownian", rule, covered)


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _check_method(method: Any, gradient: str, is_additive: bool, is_adaptive: bool) -> str:
    if method is None and gradient == "reversible":
        return "reversible_heun"
    if method is None:
        return "shark" if is_additive else "heun"
    method = checks.one_of("method", method, _methods.BY_NAME)
    if gradient == "reversible" and not _methods.BY_NAME[method].is_reversible:
        rule = "'reversible_heun' for gradient='reversible'"
        raise ValueError(checks.message("method", rule, method))
    if is_adaptive and method == "euler":
        rule = "other than Euler's for adaptive steps, which need an error estimate"
        raise ValueError(checks.message("method", rule, method))
    return method


def _check_convergence(method: str, diffusion: Diffusion) -> None:
    """Refuses a method that would silently converge to the solution of the other calculus."""
    calculus = "ito" if diffusion.is_ito else "stratonovich"
    allowed = [name for name, each in _methods.BY_NAME.items() if calculus in each.calculi]
    if diffusion.is_general:  # Without the Levy areas between motions it would not have its order.
        allowed.remove("milstein")
    if method in allowed:
        return
    noise = "general" if diffusion.is_general else "diagonal"
    rule = f"one of {allowed} for {noise} noise that depends on the state, and {calculus=}"
    if _methods.BY_NAME[method].is_reversible:
        rule += ". gradient='reversible' needs Stratonovich's calculus; 'adjoint' takes either"
    raise ValueError(checks.message("method", rule, method))


def _check_max_steps(max_steps: Any) -> int | None:
    max_steps = checks.optional_integer("max_steps", max_steps)
    if max_steps is not None and max_steps > _times.STEP_LIMIT:
        raise ValueError(checks.message("max_steps", f"at most {_times.STEP_LIMIT}", max_steps))
    return max_steps
