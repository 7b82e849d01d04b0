"""The stochastic-gradient kernels against exact stationary laws."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfp_bdl as bdl
from tests import chains
from tfp_bdl import mcmc

Langevin = mcmc.StochasticGradientLangevinDynamics
Hamiltonian = mcmc.StochasticGradientHamiltonianMonteCarlo
Fisher = mcmc.StochasticGradientFisherScoring


@pytest.mark.parametrize(("momentum", "temperature"), [(None, 1.0), (0.9, 0.25)])
def test_the_variance_on_a_plain_gaussian(momentum, temperature):
    sizes = np.array([0.1, 0.5], "float32")
    options = {} if momentum is None else {"momentum": momentum}
    kernel = (Hamiltonian if options else Langevin)(
        lambda a, b: -tf.reduce_sum(a**2, -1) / 2 - 2 * b**2,
        step_size=[sizes, 0.2],
        temperature=temperature,
        **options,
    )
    a, b = chains.run(kernel, [tf.zeros((500, 2)), tf.zeros(500)], 500, burn_in=200)[0]
    curvatures, sizes = np.array([1, 1, 4]), np.append(sizes, 0.2)
    expected = temperature / curvatures / (1 - sizes * curvatures / (2 + 2 * (momentum or 0)))
    np.testing.assert_allclose([*a.var((0, 1)), b.var()], expected, rtol=0.025)


def test_batch_noise_widens_the_posterior_as_predicted_and_control_variates_remove_it():
    x, size = np.sort(np.random.default_rng(0).normal(size=1000)), 0.5 / 1000
    target = (lambda _: 0, lambda mean, x: -tf.square(x - mean[..., None]) / 2, x)
    batch_variance = 1000**2 * x.var(ddof=1) * (1 / 200 - 1 / 1000)
    for centre, extra in ((None, batch_variance), (np.float64(0.1), 0)):
        kernel = Langevin(*target, batch_size=200, step_size=size, control_variate_state=centre)
        draws = chains.run(kernel, np.zeros(4), 10_000, burn_in=20)[0]
        assert draws.mean() == pytest.approx(x.mean(), abs=0.003)
        assert draws.var() == pytest.approx((2 * size + size**2 * extra) / 0.75, rel=0.04)


def test_a_bijector_keeps_the_state_in_bounds_and_the_law_right():
    gamma = tfp.distributions.Gamma(2.0, 1.0)  # Squared, it is Gamma(3, 2).
    kernel = Hamiltonian(
        gamma.log_prob, step_size=0.005, temperature=0.5, bijector=tfp.bijectors.Softplus()
    )
    draws = chains.run(kernel, tf.ones(2000), 200, thin=20, burn_in=1000)[0]
    assert draws.min() > 0
    np.testing.assert_allclose([draws.mean(), draws.var()], [1.5, 0.75], rtol=0.04)


def test_exploration_stages_have_no_noise():
    schedule = bdl.schedules.Cyclical(0.5, steps_per_cycle=10, exploration=0.6)
    kernel = Langevin(lambda x: -(x**2) / 2, step_size=schedule)
    draws, trace, _ = chains.run(kernel, 1.0, 20, trace=lambda results: results, xla=False)
    np.testing.assert_allclose(trace.step_size, schedule(np.arange(20)), rtol=1e-6)
    assert trace.is_sampling.tolist() == ([False] * 6 + [True] * 4) * 2
    descended = np.append(1, draws[:-1]) * (1 - trace.step_size)
    np.testing.assert_array_equal(np.abs(draws - descended) > 1e-6, trace.is_sampling)


def fisher_chains(problem, start, burn_in, **options):
    """A function of `alpha` and the prior's scale, which compiles once for all their values."""

    @tf.function(jit_compile=True, autograph=False)
    def run(alpha, prior_scale):
        def log_prior(weights):
            return -0.5 * tf.reduce_sum(tf.square(weights / prior_scale), -1)

        kernel = Fisher(log_prior, *problem.target[1:], batch_size=200, alpha=alpha, **options)
        return tfp.mcmc.sample_chain(
            12_000,
            start,
            kernel=kernel,
            num_burnin_steps=burn_in,
            trace_fn=None,
            return_final_kernel_results=True,
            seed=(0, 0),
        )

    return lambda *settings: run(*tf.constant(settings, tf.float64))


def test_fisher_scoring_is_exact_on_a_gaussian_from_far_away():
    start = np.array([[0.0, 0, 0], [300, -1000, 50]])
    run = fisher_chains(chains.Regression(1000), start, 400, adaptation_steps=300)
    for alpha, prior_scale in [(1.5, 3.0), (0.0, 0.08)]:
        draws, _, results = run(alpha, prior_scale)
        assert mcmc.check_chain(results)
        problem = chains.Regression(1000, prior_scale=prior_scale)
        for chain in range(2):
            problem.assert_matches(draws[:, chain], mean=0.12, variance=0.14)


def test_diagonal_fisher_scoring_needs_a_larger_alpha_on_a_correlated_posterior():
    problem = chains.Regression(1000)
    run = fisher_chains(problem, problem.start(8), 1000, diagonal=True)
    ratios = {alpha: problem.errors(run(alpha, problem.prior_scale)[0])[1] for alpha in (0.0, 4.0)}
    assert ratios[0.0].min() < 0.3
    assert ratios[0.0].max() > 2
    np.testing.assert_allclose(ratios[4.0], 1, atol=0.2)


def test_in_fisher_scoring_what_the_data_never_touch_follows_the_prior():
    """In float32, with one input repeated and one always zero: the information is singular."""
    x = np.random.default_rng(0).normal(size=100).astype("float32")
    kernel = Fisher(
        lambda w: -tf.reduce_sum(w**2, -1) / 8,
        lambda w, x: -tf.square(x - w[..., :1] - w[..., 1:2]) / 2,
        x,
        batch_size=50,
        alpha=0.5,
    )
    draws = chains.run(kernel, tf.zeros(3), 10_000, burn_in=1000)[0]
    variances = np.var([draws[:, 0] + draws[:, 1], draws[:, 0] - draws[:, 1], draws[:, 2]], 1)
    np.testing.assert_allclose(variances, [0.01, 8, 4], rtol=0.1)


def test_too_many_dimensions_for_the_full_matrix_are_refused():
    target = (lambda _: 0, lambda w, x: tf.reduce_sum(w) * x, np.ones(5, "float32"))
    kernel = Fisher(*target, batch_size=2, alpha=1.0)
    with pytest.raises(ValueError, match=r"diagonal=True.*2001 dimensions"):
        kernel.bootstrap_results(tf.zeros(2001))
    results = kernel.copy(diagonal=True).bootstrap_results(tf.zeros(2001))
    assert results.fisher.information.shape == [2001]


def test_fisher_scoring_recovers_with_an_unknown_noise_scale():
    """From scales 100 times too large and too small, where the plain method leaps or crawls."""
    x, y = chains.Regression(1000).data
    y = 8 + y / 10

    def log_likelihood(weights, intercept, log_scale, batch):
        errors = batch[1] - intercept[:, None] - tf.tensordot(weights, batch[0], [[1], [1]])
        return -log_scale[:, None] - tf.square(errors / tf.exp(log_scale[:, None])) / 2

    kernel = Fisher(lambda *_: 0, log_likelihood, (x, y), batch_size=100, alpha=1.0)
    start = [np.zeros((3, 3)), np.zeros(3), np.log([10, 1, 0.001])]
    _, intercept, log_scale = chains.run(kernel, start, 4000, burn_in=1000)[0]
    np.testing.assert_allclose(intercept.mean(0), 8, atol=0.01)
    np.testing.assert_allclose(np.exp(log_scale.mean(0)), 0.1, rtol=0.05)
    np.testing.assert_allclose(log_scale.std(0), 2000**-0.5, rtol=0.15)


def test_fisher_scoring_with_a_hierarchical_prior():
    """The data never touch the common mean, and its row of the prior's Hessian sums to nothing."""
    groups = np.arange(500) % 10
    kernel = Fisher(
        lambda mean, w: -(mean**2) / 200 - tf.reduce_sum(tf.square(w - mean)) / 2,
        lambda _, w, batch: -tf.square(batch[1] - tf.gather(w, batch[0])) / 2,
        (groups, np.random.default_rng(0).normal(size=500)),
        batch_size=250,
        alpha=1.0,
        diagonal=True,
    )
    mean, _ = chains.run(kernel, [np.float64(0), np.zeros(10)], 10_000, burn_in=1000)[0]
    assert mean.var() == pytest.approx(1 / (0.01 + 10 / 1.02), rel=0.12)


def test_fisher_scoring_reports_steps_that_overshoot():
    x = np.random.default_rng(0).normal(0, 0.2, 1000)  # The likelihood says 1.
    target = (lambda _: 0, lambda mean, x: -tf.square(x - mean) / 2, x)
    kernel = Fisher(*target, batch_size=100, alpha=2.0, diagonal=True)
    run = chains.run(kernel, np.float64(0), 8000, burn_in=1000)
    inflation = 1000 * run.all_states.var()
    assert 1 + run.final_kernel_results.fisher.overshoot == pytest.approx(inflation, rel=0.2)
    with pytest.warns(UserWarning, match="overshoot"):
        mcmc.check_chain(run)
