"""Stochastic gradient Fisher scoring as a kernel."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._backend import Layout
from tfp_bdl._backend.on_tensorflow import autodiff, compiling, ops
from tfp_bdl._base import Nest, checks, configs
from tfp_bdl._rules import fisher_scoring
from tfp_bdl.mcmc import _parts
from tfp_bdl.mcmc._kernel import Kernel, Move
from tfp_bdl.mcmc._parts import Bijectors, KernelResults, LogLikelihoodFn, LogPriorFn, Parts
from tfp_bdl.mcmc._randomness import Randomness


class FisherScoringResults(NamedTuple):
    """The results of a step of `StochasticGradientFisherScoring`.

    Attributes:
        step: How many steps have been taken.
        is_accepted: For each chain, False only if the move led to a NaN or infinite density.
        num_accepted: For each chain, the moves accepted so far.
        num_non_finite: For each chain, the moves rejected for such a density so far.
        unconstrained_state: The state's parts before the bijector. It is empty if there is none.
        is_sampling: False during `adaptation_steps`, whose states are not samples.
        fisher: The running estimates. Their `information` is one example's Fisher information,
            over the state's parts flattened: a matrix, or its diagonal.
    """

    step: tf.Tensor
    is_accepted: tf.Tensor
    num_accepted: tf.Tensor
    num_non_finite: tf.Tensor
    unconstrained_state: Parts
    is_sampling: tf.Tensor
    fisher: fisher_scoring.FisherState

    def __repr__(self) -> str:
        return configs.describe(self)


class StochasticGradientFisherScoring(Kernel):
    """SGFS as a kernel, with the rule of `optimizers.SGFS`.

    It is Langevin dynamics preconditioned by the covariance of the examples' gradients, and counts
    the batch's noise as part of its own. So it needs no step size, whatever the posterior's scales
    and correlations. Batches are drawn with replacement, and the chains share them.

    That covariance must be about as large as the curvature. If the likelihood's fixed noise is much
    larger than the real noise, the steps overshoot and the posterior is too wide: `check_chain`
    warns of it.

    Ahn, Korattikara & Welling 2012, [Bayesian Posterior Sampling via Stochastic Gradient Fisher
    Scoring](https://arxiv.org/abs/1206.6380).

    The posterior of the mean of 100 values, which is 3.0 +- 0.1:

    >>> import numpy as np, tensorflow as tf, tensorflow_probability as tfp, tfp_bdl as bdl
    >>> data = np.random.default_rng(9).normal(3.0, 1.0, 100)
    >>> target = (lambda mean: -(mean**2) / 200, lambda mean, x: -((x - mean) ** 2) / 2, data)
    >>> kernel = bdl.mcmc.StochasticGradientFisherScoring(
    ...     *target, batch_size=50, alpha=2.0, adaptation_steps=100, seed=0
    ... )
    >>> draws = tf.function(tfp.mcmc.sample_chain, autograph=False)(
    ...     500, np.float64(0), kernel=kernel, num_burnin_steps=100, trace_fn=None
    ... )
    >>> print(f"{np.mean(draws):.1f} +- {np.std(draws):.1f}")
    3.0 +- 0.1

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        batch_size: The number of rows that each step reads. It must be at least 2, and large
            enough that the mean gradient is nearly normal.
        alpha: The noise to add, as a multiple of the batch's; 2 is a sound first choice. At 0 the
            chain mixes fastest, in about `num_data / batch_size` steps, but is right only for a
            nearly Gaussian posterior. Mixing takes `1 + alpha**2` times as long, and the error
            falls as much.
        diagonal: Whether to keep only the matrix's diagonal, which is required above 2,000
            dimensions. A correlated posterior then needs a larger `alpha`, or the chain is wrong
            and can diverge.
        adaptation_steps: The length of a warm-up that brings the chain in from far away. Discard
            these steps as burn-in.
        bijector: A TFP bijector, or one per part, from the unconstrained space in which the chain
            moves to that of the state. You give and receive only constrained states.
        seed: If given, it replaces the seed of `sample_chain`. A chain resumed from its results
            then continues exactly, and a chain started afresh repeats the same noise.
        name: The name scope of the kernel's operations.
    """

    def __init__(
        self,
        log_prior_fn: LogPriorFn,
        log_likelihood_fn: LogLikelihoodFn,
        data: Nest,
        *,
        batch_size: int,
        alpha: float,
        diagonal: bool = False,
        adaptation_steps: int = 1000,
        bijector: Bijectors = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(locals(), smallest_batch=2)
        self._table = self._target.require_data()
        self._alpha = alpha if tf.is_symbolic_tensor(alpha) else checks.non_negative("alpha", alpha)
        self._diagonal = bool(diagonal)
        self._adaptation_steps = checks.integer("adaptation_steps", adaptation_steps, minimum=0)
        # Without this cache, eager execution would trace the vectorised map in every step.
        self._traced_gradients = tf.function(self._example_gradients, autograph=False)

    def _first_results(
        self, position: Parts, chains: tf.TensorShape, **shared: Any
    ) -> KernelResults:
        _parts.require_real(position)
        layout = Layout(position, chains.rank)
        fisher_scoring.check_dimension(layout.size, diagonal=self._diagonal)
        return FisherScoringResults(
            **shared,
            is_sampling=shared["step"] >= self._adaptation_steps,
            fisher=fisher_scoring.initial_state(layout.flatten(position), diagonal=self._diagonal),
        )

    def _move(
        self,
        position: Parts,
        chains: tf.TensorShape,
        previous: KernelResults,
        randomness: Randomness,
    ) -> Move:
        layout = Layout(position, chains.rank)
        vector = layout.flatten(position)
        batch = self._table.take(randomness.independent_rows(self._table.size, self._batch_size))
        progress = fisher_scoring.warm_up_progress(
            previous.step, self._adaptation_steps, vector.dtype
        )
        first, second, probe = randomness.repeated_normals(vector, 3)
        displacement, fisher = fisher_scoring.step(
            previous.fisher,
            self._observe(position, batch, chains, probe),
            (first, second),
            num_data=self._table.size,
            alpha=ops.cast(self._alpha, vector.dtype),
            progress=progress,
        )
        proposed = layout.split(vector + displacement)
        is_finite = self._is_finite_at(proposed, batch, chains)
        slowed = previous.fisher._replace(gain=tf.zeros_like(fisher.gain))
        results = {"is_sampling": progress >= 1, "fisher": _parts.select(is_finite, fisher, slowed)}
        return Move(proposed, is_finite, is_finite, results)

    def _observe(
        self, position: Parts, batch: Nest, chains: tf.TensorShape, probe: tf.Tensor
    ) -> fisher_scoring.Observation:
        layout = Layout(position, chains.rank)

        def log_prior(vectors: Parts) -> tf.Tensor:
            return self._target.log_prior(layout.split(vectors[0]), chains)

        def prior_score(vector: tf.Tensor) -> tf.Tensor:
            return _parts.gradient(log_prior, [vector])[0]

        score, curvature = fisher_scoring.prior_terms(
            prior_score, layout.flatten(position), probe, autodiff.gradient_with_aux
        )
        differentiate = (
            self._traced_gradients if tf.executing_eagerly() else self._example_gradients
        )
        gradients = differentiate(position, batch, chains)
        return fisher_scoring.Observation(
            score + self._table.size * tf.reduce_mean(gradients, -2),
            fisher_scoring.covariance(gradients, diagonal=self._diagonal),
            curvature,
            tf.constant(self._batch_size, score.dtype),
        )

    def _example_gradients(self, position: Parts, batch: Nest, chains: tf.TensorShape) -> tf.Tensor:
        """The gradient of each example's log-likelihood, of shape `[*chains, examples, size]`."""
        layout = Layout(position, chains.rank)

        def of_one(example: Any) -> tf.Tensor:
            slopes = _parts.gradient(
                lambda p: self._target.log_likelihood(p, example, chains), position
            )
            return layout.flatten(slopes)

        gradients = compiling.map_examples(of_one, batch)
        gradients = tf.ensure_shape(gradients, [self._batch_size, *chains, layout.size])
        return tf.transpose(gradients, [*range(1, chains.rank + 1), 0, chains.rank + 1])
