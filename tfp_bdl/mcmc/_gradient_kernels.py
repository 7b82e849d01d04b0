"""Langevin and Hamiltonian kernels, on the rules that the optimizers use."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._base import Nest, arguments_in, checks
from tfp_bdl._chain import Automatic
from tfp_bdl._rules import Hamiltonian, Langevin, NoState, Rule, Velocity
from tfp_bdl.mcmc._kernel import RuleKernel
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    LogLikelihoodFn,
    LogPriorFn,
    Parts,
    StepSizeSpec,
)

# MERGED _gradient_kernels


class StochasticGradientResults(NamedTuple):
    """The results of a step of the Langevin or the Hamiltonian kernel.

    Attributes:
        step: How many steps have been taken.
        is_accepted: Per chain; False only where the move led to a NaN or infinite density.
        num_accepted: Per chain, the moves accepted since the start.
        num_non_finite: Per chain, the moves rejected for such a density since the start.
        unconstrained_state: The state's parts before the bijector; empty without one.
        step_size: That of the step just taken: a tensor, or a list with one per part.
        is_sampling: False in an exploration stage, whose states are not samples.
        velocity: One for each part of the state; empty for Langevin dynamics.
    """

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    step_size: tf.Tensor | Parts
    is_sampling: tf.Tensor
    velocity: Parts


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
        log_prior_fn: `(*state_parts) -> [*chains]`, or a Python number for a flat prior. Without
            the next three arguments, it is the whole log density.
        log_likelihood_fn: `(*state_parts, batch) -> [*chains, examples]`.
        data: A nest of equally long arrays. `batch` is some of its rows, in its structure.
        batch_size: Rows per step.
        step_size: A number, a tensor that broadcasts to the state, a list with one per part, or a
            function of the step. It is an optimizer's `learning_rate` divided by the number of
            rows. With `schedules.Cyclical`, keep only the states where `results.is_sampling`: the
            exploration stages have no noise.
        temperature: The target is the density to the power `1 / temperature`.
        control_variate_state: A state near the mode, from `find_mode`. Each batch's error there is
            subtracted from its gradient, which removes most of the noise. The constructor then
            reads all the data once. Baker et al. 2019, [Control Variates for Stochastic Gradient
            MCMC](https://arxiv.org/abs/1706.05439).
        bijector: From an unconstrained space, where the chain moves, to the state's; one, or one
            per part. States and both functions stay in the constrained space.
        seed: If given, it and the step's number set all the randomness, and the seed of
            `sample_chain` is ignored. A chain resumed from its results then takes the same path;
            one that is bootstrapped anew repeats its noise.
        name: For the operations that it creates.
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
        log_prior_fn: `(*state_parts) -> [*chains]`, or a Python number for a flat prior. Without
            the next three arguments, it is the whole log density.
        log_likelihood_fn: `(*state_parts, batch) -> [*chains, examples]`.
        data: A nest of equally long arrays. `batch` is some of its rows, in its structure.
        batch_size: Rows per step.
        step_size: A number, a tensor that broadcasts to the state, a list with one per part, or a
            function of the step. It is an optimizer's `learning_rate` divided by the number of
            rows. With `schedules.Cyclical`, keep only the states where `results.is_sampling`: the
            exploration stages have no noise.
        momentum: In [0, 1); the friction is `1 - momentum`.
        temperature: The target is the density to the power `1 / temperature`.
        control_variate_state: A state near the mode, from `find_mode`. Each batch's error there is
            subtracted from its gradient, which removes most of the noise. The constructor then
            reads all the data once. Baker et al. 2019, [Control Variates for Stochastic Gradient
            MCMC](https://arxiv.org/abs/1706.05439).
        bijector: From an unconstrained space, where the chain moves, to the state's; one, or one
            per part. States and both functions stay in the constrained space.
        seed: If given, it and the step's number set all the randomness, and the seed of
            `sample_chain` is ignored. A chain resumed from its results then takes the same path;
            one that is bootstrapped anew repeats its noise.
        name: For the operations that it creates.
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


# MERGED _automatic:
# The sampler that finds its own step sizes, as a kernel.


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
        log_prior_fn: `(*state_parts) -> [*chains]`, or a Python number for a flat prior. Without
            the next three arguments, it is the whole log density.
        log_likelihood_fn: `(*state_parts, batch) -> [*chains, examples]`.
        data: A nest of equally long arrays. `batch` is some of its rows, in its structure.
        batch_size: Rows per step.
        steps: The length of the run, with its burn-in and thinning. A longer one adds cycles.
        exploration: The share of the run that optimises and adapts, in (0, 1).
        tolerance: The share by which minibatch noise may raise an element's temperature.
        temperature: The target is the density to the power `1 / temperature`.
        bijector: From an unconstrained space, where the chain moves, to the state's; one, or one
            per part. States and both functions stay in the constrained space.
        seed: If given, it and the step's number set all the randomness, and the seed of
            `sample_chain` is ignored.
        name: For the operations that it creates.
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
        # Without data, the density counts as that of an example for each element.
        size = self._target.table.size if self._target.has_data else sum(sizes)
        return self._settings._replace(num_data=size).rule(sizes, is_summed=True)
