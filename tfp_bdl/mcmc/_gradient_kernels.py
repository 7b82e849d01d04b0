"""The kernels that run an update rule of the optimizers: Langevin and Hamiltonian dynamics."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._base import Nest, arguments_in, checks, configs, rounding, warn
from tfp_bdl._rules import Automatic, Hamiltonian, Langevin, NoState, Rule, Step, Velocity
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._kernel import Kernel, Move
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    KernelResults,
    LogLikelihoodFn,
    LogPriorFn,
    Parts,
    StepSize,
    StepSizeSpec,
)
from tfp_bdl.mcmc._randomness import Randomness


class StochasticGradientResults(NamedTuple):
    """The results of a step of the Langevin or the Hamiltonian kernel.

    Attributes:
        step: How many steps have been taken.
        is_accepted: For each chain, False only if the move led to a NaN or infinite density.
        num_accepted: For each chain, the moves accepted so far.
        num_non_finite: For each chain, the moves rejected for such a density so far.
        unconstrained_state: The state's parts before the bijector. It is empty if there is none.
        step_size: The size of the last step: a tensor, or a list with one per part.
        is_sampling: False in an exploration stage, whose states are not samples.
        velocity: The velocity of each part of the state. It is empty for Langevin dynamics.
    """

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    step_size: tf.Tensor | Parts
    is_sampling: tf.Tensor
    velocity: Parts

    def __repr__(self) -> str:
        return configs.describe(self)


class RuleResults(NamedTuple):
    """As `StochasticGradientResults`, with the rule's states in place of the velocities."""

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    step_size: tf.Tensor | Parts
    is_sampling: tf.Tensor
    rule_states: list[Any]

    def __repr__(self) -> str:
        return configs.describe(self)


class RuleKernel(Kernel):
    """Runs `rule` on each part of the state. The other arguments are those of the SGLD kernel.

    The rule's energy is minus the log density, summed over the data.
    """

    _results_type: Any = RuleResults

    def __init__(
        self,
        rule: Rule[Any],
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None = None,
        data: Nest = None,
        *,
        batch_size: int | None = None,
        step_size: StepSizeSpec,
        temperature: float = 1.0,
        control_variate_state: ChainState = None,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(locals())
        self._rule, self._step_size = rule, StepSize(step_size)
        self._set_up_control_variates(order=1)

    def _first_results(
        self, position: Parts, chains: tf.TensorShape, **shared: Any
    ) -> KernelResults:
        _parts.require_real(position)
        states = [self._rule.init(part) for part in position]
        if tf.executing_eagerly():
            self._warn_of_rounding(position, chains, states)
        return self._results_type(**shared, **self._own_results(shared["step"], position, states))

    def _move(
        self,
        position: Parts,
        chains: tf.TensorShape,
        previous: KernelResults,
        randomness: Randomness,
    ) -> Move:
        index, states = previous.step, self._states_in(previous, position)
        steps = [step.cold_while_exploring() for step in self._steps(index, position, chains)]
        batch = self._draw_batch(randomness)
        gradients = [-score for score in self._score(position, batch, chains)]
        rule, draws = self._rule_for(position, chains), randomness.normals(position)
        moves = list(map(rule.update, states, position, gradients, draws, steps))
        proposed = [part + shift for part, (shift, _) in zip(position, moves, strict=True)]
        is_finite = self._is_finite_at(proposed, batch, chains)
        states = _parts.select(
            is_finite, [state for _, state in moves], list(map(self._rule.after_rejection, states))
        )
        return Move(proposed, is_finite, is_finite, self._own_results(index, position, states))

    def _steps(self, index: tf.Tensor, position: Parts, chains: tf.TensorShape) -> list[Step]:
        temperature = tf.constant(self._temperature, position[0].dtype)
        return [
            Step(index, size, temperature, self._step_size.cycles, chains.rank)
            for size in self._step_size.per_part(index, position)
        ]

    def _warn_of_rounding(self, position: Parts, chains: tf.TensorShape, states: list[Any]) -> None:
        """Compares the start with the move that one standard deviation of noise would make."""
        rule = self._rule_for(position, chains)
        steps = self._steps(tf.constant(0, tf.int64), position, chains)
        moves = [
            rule.update(state, part, tf.zeros_like(part), tf.ones_like(part), step)[0]
            for state, part, step in zip(states, position, steps, strict=True)
        ]
        if problem := rounding.problem(position, moves, rounding.FEWEST_GAPS_IN_A_STEP):
            warn(problem)

    def _rule_for(self, position: Parts, chains: tf.TensorShape) -> Rule[Any]:
        """An override may adapt the rule to these shapes, but must keep its stages and state."""
        return self._rule

    def _states_in(self, results: KernelResults, position: Parts) -> list[Any]:
        return results.rule_states

    def _fields_for(self, states: list[Any]) -> dict[str, Any]:
        return {"rule_states": states}

    def _own_results(self, index: tf.Tensor, position: Parts, states: list[Any]) -> dict[str, Any]:
        stages = self._rule.stages(self._step_size.cycles)
        is_sampling = stages.cycles.is_sampling(index) if stages.cycles else tf.constant(True)
        if stages.settling:
            is_sampling &= stages.steps_into_sampling(index) >= stages.settling
        step_size = self._step_size.at(index, position[0].dtype)
        return {"step_size": step_size, "is_sampling": is_sampling, **self._fields_for(states)}


class StochasticGradientLangevinDynamics(RuleKernel):
    """SGLD as a kernel, with the rule of `optimizers.SGLD`.

        state <- state + a s + sqrt(2 a T) xi

    Here s is a batch's estimate of the gradient of the log density, a is `step_size`, T the
    temperature and xi standard normal noise. Each step draws a fresh batch of distinct rows, which
    the chains share. There is no Metropolis-Hastings test, so the chain is exact only as
    `step_size` shrinks; `LangevinProposal` adds one.

    Welling & Teh 2011, [Bayesian Learning via Stochastic Gradient Langevin
    Dynamics](https://mlanthology.org/icml/2011/welling2011icml-bayesian/).

    The posterior of the mean of 100 values, which is 3.0 +- 0.1:

    >>> import numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> data = np.random.default_rng(9).normal(3.0, 1.0, 100)
    >>> target = (lambda mean: -(mean**2) / 200, lambda mean, x: -((x - mean) ** 2) / 2, data)
    >>> kernel = bdl.mcmc.StochasticGradientLangevinDynamics(
    ...     *target, batch_size=50, step_size=2e-3, seed=0
    ... )
    >>> draws = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     500, np.float64(0), kernel=kernel, num_burnin_steps=100, trace_fn=None
    ... )
    >>> print(f"{np.mean(draws):.1f} +- {np.std(draws):.1f}")
    3.0 +- 0.1

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number. If the next three
            arguments are left out, it is the whole log density.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        batch_size: The number of rows that each step reads.
        step_size: A number, a tensor that broadcasts to the state, a list with one per part, or a
            function of the step. It is an optimizer's `learning_rate` divided by the number of
            rows. With `schedules.Cyclical`, keep only the states where `results.is_sampling`: the
            exploration stages have no noise.
        temperature: The target is the density to the power `1 / temperature`.
        control_variate_state: A state near the mode, from `find_mode`. Each batch's error there is
            subtracted from its gradient, which removes most of the noise. The constructor then
            reads all the data once. Baker et al. 2019, [Control Variates for Stochastic Gradient
            MCMC](https://arxiv.org/abs/1706.05439).
        bijector: A TFP bijector, or one per part, from the unconstrained space in which the chain
            moves to that of the state. You give and receive only constrained states.
        seed: If given, it replaces the seed of `sample_chain`. A chain resumed from its results
            then continues exactly, and a chain started afresh repeats the same noise.
        name: The name scope of the kernel's operations.
    """

    _results_type = StochasticGradientResults

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None = None,
        data: Nest = None,
        *,
        batch_size: int | None = None,
        step_size: StepSizeSpec,
        temperature: float = 1.0,
        control_variate_state: ChainState = None,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        parameters = arguments_in(locals())
        super().__init__(Langevin(), **parameters)
        self._parameters = parameters

    def _states_in(self, results: StochasticGradientResults, position: Parts) -> list[NoState]:
        return [NoState()] * len(position)

    def _fields_for(self, states: list[NoState]) -> dict[str, Any]:
        return {"velocity": []}


class StochasticGradientHamiltonianMonteCarlo(RuleKernel):
    """SGHMC as a kernel, with the rule of `optimizers.SGHMC`.

        v <- momentum v + a s + sqrt(2 (1 - momentum) a T) xi
        state <- state + v

    Here s is a batch's estimate of the gradient of the log density, a is `step_size`, T the
    temperature and xi standard normal noise. Each step draws a fresh batch of distinct rows, which
    the chains share. There is no Metropolis-Hastings test, so the chain is exact only as
    `step_size` shrinks.

    Chen, Fox & Guestrin 2014, [Stochastic Gradient Hamiltonian Monte
    Carlo](https://arxiv.org/abs/1402.4102).

    The posterior of the mean of 100 values, which is 3.0 +- 0.1:

    >>> import numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> data = np.random.default_rng(9).normal(3.0, 1.0, 100)
    >>> target = (lambda mean: -(mean**2) / 200, lambda mean, x: -((x - mean) ** 2) / 2, data)
    >>> kernel = bdl.mcmc.StochasticGradientHamiltonianMonteCarlo(
    ...     *target, batch_size=50, step_size=3e-4, seed=0
    ... )
    >>> draws = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     500, np.float64(0), kernel=kernel, num_burnin_steps=100, trace_fn=None
    ... )
    >>> print(f"{np.mean(draws):.1f} +- {np.std(draws):.1f}")
    3.0 +- 0.1

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number. If the next three
            arguments are left out, it is the whole log density.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        batch_size: The number of rows that each step reads.
        step_size: A number, a tensor that broadcasts to the state, a list with one per part, or a
            function of the step. It is an optimizer's `learning_rate` divided by the number of
            rows. With `schedules.Cyclical`, keep only the states where `results.is_sampling`: the
            exploration stages have no noise.
        momentum: The share of the velocity that each step keeps, in [0, 1).
        temperature: The target is the density to the power `1 / temperature`.
        control_variate_state: A state near the mode, from `find_mode`. Each batch's error there is
            subtracted from its gradient, which removes most of the noise. The constructor then
            reads all the data once. Baker et al. 2019, [Control Variates for Stochastic Gradient
            MCMC](https://arxiv.org/abs/1706.05439).
        bijector: A TFP bijector, or one per part, from the unconstrained space in which the chain
            moves to that of the state. You give and receive only constrained states.
        seed: If given, it replaces the seed of `sample_chain`. A chain resumed from its results
            then continues exactly, and a chain started afresh repeats the same noise.
        name: The name scope of the kernel's operations.
    """

    _results_type = StochasticGradientResults

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None = None,
        data: Nest = None,
        *,
        batch_size: int | None = None,
        step_size: StepSizeSpec,
        momentum: float = 0.9,
        temperature: float = 1.0,
        control_variate_state: ChainState = None,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        parameters = arguments_in(locals())
        rule = Hamiltonian(checks.fraction("momentum", momentum, one=False))
        super().__init__(rule, **{k: v for k, v in parameters.items() if k != "momentum"})
        self._parameters = parameters

    def _states_in(self, results: StochasticGradientResults, position: Parts) -> list[Velocity]:
        return [Velocity(velocity) for velocity in results.velocity]

    def _fields_for(self, states: list[Velocity]) -> dict[str, Any]:
        return {"velocity": [state.velocity for state in states]}


class AutomaticHamiltonianMonteCarlo(RuleKernel):
    """`optimizers.AutoSGHMC` as a kernel: it takes no step size, and finds one for each element.

    It optimises, adapts and then samples, in one cycle. Keep the states where
    `results.is_sampling`, as `Posterior.from_chain` does. `results.step_size` is always 1.

    Chen, Fox & Guestrin 2014, [Stochastic Gradient Hamiltonian Monte
    Carlo](https://arxiv.org/abs/1402.4102).

    The posterior of the mean of 100 values, which is 3.0 +- 0.1:

    >>> import numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> data = np.random.default_rng(9).normal(3.0, 1.0, 100)
    >>> target = (lambda mean: -(mean**2) / 200, lambda mean, x: -((x - mean) ** 2) / 2, data)
    >>> kernel = bdl.mcmc.AutomaticHamiltonianMonteCarlo(*target, batch_size=50, steps=2000, seed=0)
    >>> draws, results = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     2000, np.float64(0), kernel=kernel, trace_fn=lambda _, results: results
    ... )
    >>> draws = draws[results.is_sampling]
    >>> print(f"{np.mean(draws):.1f} +- {np.std(draws):.1f}")
    3.0 +- 0.1

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number. If the next three
            arguments are left out, it is the whole log density.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        batch_size: The number of rows that each step reads.
        steps: The length of the run, counting burn-in and thinning. Running for longer adds cycles.
        exploration: The share of the run that optimises and adapts, in (0, 1).
        tolerance: The share by which minibatch noise may raise an element's temperature.
        temperature: The target is the density to the power `1 / temperature`.
        bijector: A TFP bijector, or one per part, from the unconstrained space in which the chain
            moves to that of the state. You give and receive only constrained states.
        seed: If given, it replaces the seed of `sample_chain`.
        name: The name scope of the kernel's operations.
    """

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn | None = None,
        data: Nest = None,
        *,
        batch_size: int | None = None,
        steps: int,
        exploration: float = 0.3,
        tolerance: float = 0.05,
        temperature: float = 1.0,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        parameters = arguments_in(locals())
        own = {key: parameters[key] for key in ("exploration", "tolerance")}
        self._settings = Automatic(1, checks.integer("steps", steps), 1, **own).checked()
        shared = {k: v for k, v in parameters.items() if k not in ("steps", *own)}
        super().__init__(self._settings.rule([]), step_size=1.0, **shared)
        self._parameters = parameters

    def _rule_for(self, position: Parts, chains: tf.TensorShape) -> Rule[Any]:
        sizes = [math.prod(part.shape[chains.rank :]) for part in position]
        # Without data, each element of the state counts as one example.
        size = self._target.table.size if self._target.has_data else sum(sizes)
        return self._settings._replace(num_data=size).rule(sizes, is_summed=True)
