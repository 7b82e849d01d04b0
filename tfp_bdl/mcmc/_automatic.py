"""The sampler that finds its own step sizes, as a kernel."""

import math
from typing import Any

import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._base.configs import arguments_in
from tfp_bdl._base.types import Nest
from tfp_bdl._model.automatic import Automatic
from tfp_bdl.mcmc._aliases import Bijectors, LogLikelihoodFn, LogPriorFn
from tfp_bdl.mcmc._parts import Parts
from tfp_bdl.mcmc._rule_kernel import RuleKernel
from tfp_bdl.updates.rule import Rule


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
