"""Rules that adapt run under `tfp.mcmc` too, and find the exact posterior."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfp_bdl as bdl
from tfp_bdl._rules.dynamics import PreconditionedLangevin
from tfp_bdl.mcmc._gradient_kernels import RuleKernel

# Two chains, each of 1,000 independent normals. Sharing their step sizes would spoil one.
SCALES = np.float32([[0.01], [3.0]])
SIZE, STEPS = 1000, 1500


def automatic(log_prob):
    return bdl.mcmc.AutomaticHamiltonianMonteCarlo(log_prob, steps=STEPS, exploration=0.4, seed=1)


def preconditioned(log_prob):
    rule = PreconditionedLangevin(0.99, 1e-5, adaptation_steps=500)
    return RuleKernel(rule, log_prob, step_size=0.03 * SCALES, seed=1)


@pytest.mark.parametrize(("make", "first_sample"), [(automatic, 600 + 180), (preconditioned, 500)])
def test_each_chain_adapts_by_itself_and_has_the_exact_variance(make, first_sample):
    def log_prob(weights):
        return -0.5 * tf.reduce_sum(tf.square(weights / SCALES - 1), -1)

    kernel = make(log_prob)
    states, is_sampling = tf.function(tfp.mcmc.sample_chain, autograph=False)(
        STEPS, tf.zeros([2, SIZE]), kernel=kernel, trace_fn=lambda _, results: results.is_sampling
    )
    assert np.flatnonzero(is_sampling).tolist() == list(range(first_sample, STEPS))
    standard = states[first_sample:].numpy() / SCALES
    np.testing.assert_allclose(standard.mean(axis=(0, 2)), 1, atol=0.04)
    np.testing.assert_allclose(standard.var(axis=(0, 2)), 1, atol=0.07)
