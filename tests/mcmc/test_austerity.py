"""The decisions of the sequential test, and the posteriors that they lead to."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import tfp_bdl as bdl
from tests import chains
from tfp_bdl import mcmc
from tfp_bdl.mcmc._austerity import _normal_score
from tfp_bdl.mcmc._randomness import Randomness, key_from

Austerity = mcmc.AusterityMetropolisHastings


def step_once(kernel, state, seed=0):
    return kernel.one_step(state, kernel.bootstrap_results(state), seed=seed)


def shift_by(amount):
    return lambda parts, _: [parts[0] + amount]


@pytest.mark.parametrize("centre", [None, np.array([1.0, 0.0])])
def test_tolerance_zero_decides_exactly_as_full_metropolis_hastings(centre):
    problem, rng = chains.Logistic(1003), np.random.default_rng(0)
    state, jump = [1.5, -1] + rng.normal(size=(400, 2)) / 10, rng.normal(size=(400, 2)) / 10
    correction = rng.normal(size=400)
    kernel = Austerity(
        *problem.target,
        batch_size=250,
        tolerance=0,
        proposal=lambda parts, _: ([parts[0] + jump], correction),
        control_variate_state=centre,
    )
    moved, results = step_once(kernel, state, seed=7)
    log_u = Randomness(key_from(7), 0).log_uniform(tf.TensorShape([400])).numpy()
    exact = log_u < problem.log_density(state + jump) - problem.log_density(state) + correction
    assert 100 < exact.sum() < 300
    np.testing.assert_array_equal(results.is_accepted, exact)
    np.testing.assert_array_equal(moved, np.where(exact[:, None], state + jump, state))
    np.testing.assert_array_equal(results.num_data_used, 1003)
    assert kernel.is_calibrated
    assert not kernel.copy(tolerance=0.05, control_variate_state=None).is_calibrated


@pytest.mark.parametrize(("degrees", "error"), [(3, 1e-3), (10, 1e-5), (5000, 1e-8)])
def test_the_normal_score_has_students_tail(degrees, error):
    tails = np.array([0.4, 0.1, 0.01, 1e-3])
    squared_t = tf.constant(stats.t.isf(tails, degrees) ** 2)
    score = _normal_score(squared_t, tf.constant(degrees, tf.float64))
    np.testing.assert_allclose(score, stats.norm.isf(tails), rtol=error)


def test_errors_and_data_use_on_sorted_rows_are_as_forecast():
    """The likelihood is linear, and the correction puts each chain at a chosen gap."""
    size, gaps = 5000, np.array([1e-3, 1.0, -3.0])
    values = stats.norm.ppf((np.arange(size) + 0.5) / size) * 1e4  # So wide that u is nothing.
    kernel = Austerity(
        lambda _: 0,
        lambda state, batch: state[:, None] * batch,
        values,
        batch_size=500,
        tolerance=0.05,
        proposal=lambda parts, _: ([parts[0] + 1], gaps * values.std() * size**0.5),
    )
    trace = chains.run(kernel, np.zeros(3), 6000, trace=lambda results: results).trace
    forecast = mcmc.forecast_test(gaps, num_data=size, batch_size=500, tolerance=0.05)
    wrong = np.mean(trace.is_accepted != (gaps > 0), 0)
    np.testing.assert_array_less(abs(wrong - forecast.error), 3.5 * (forecast.error / 6000) ** 0.5)
    np.testing.assert_allclose(
        trace.num_data_used.mean(0) / size, forecast.data_fraction, atol=0.015
    )
    np.testing.assert_array_equal(trace.num_accepted, trace.is_accepted.cumsum(0))


def test_control_variates_find_the_posterior_from_few_rows_of_sorted_data():
    problem = chains.Logistic()
    mode = mcmc.find_mode(*problem.target, np.zeros(2))
    kernel = Austerity(
        *problem.target,
        batch_size=100,
        tolerance=0.05,
        new_state_fn=mode.random_walk_fn(),
        control_variate_state=mode.state,
    )
    start = np.tile(mode.state, (2, 1))
    draws, used, _ = chains.run(kernel, start, 15_000, trace=lambda r: r.num_data_used)
    mean, stddev = problem.moments()
    np.testing.assert_allclose((draws.mean((0, 1)) - mean) / stddev, 0, atol=0.06)
    np.testing.assert_allclose(draws.std((0, 1)), stddev, rtol=0.04)
    assert used.mean() < 150


def test_a_list_state_with_a_bijector_and_two_axes_of_chains():
    """Normal data under the prior 1 / scale: so few rows that the Jacobian matters."""
    x = np.sort(np.random.default_rng(0).normal(1, 2, 12)).astype("float32")
    kernel = Austerity(
        lambda mean, scale: -tf.math.log(scale),
        lambda mean, scale, batch: tfp.distributions.Normal(
            mean[..., None], scale[..., None]
        ).log_prob(batch["x"]),
        {"x": x},
        batch_size=5,
        tolerance=0.0,
        new_state_fn=tfp.mcmc.random_walk_normal_fn([0.8, 0.4]),
        bijector=[tfp.bijectors.Identity(), tfp.bijectors.Exp()],
    )
    mean, scale = chains.run(kernel, [tf.zeros((4, 8)), tf.ones((4, 8))], 3000, burn_in=200)[0]
    assert mean.shape == scale.shape == (3000, 4, 8)
    assert mean.var() == pytest.approx(x.var(ddof=1) / 12 * 11 / 9, rel=0.05)
    precision = stats.gamma(11 / 2, scale=2 / (12 * x.var()))
    assert np.mean(scale**-2) == pytest.approx(precision.mean(), rel=0.02)
    assert np.var(scale**-2) == pytest.approx(precision.var(), rel=0.06)


@pytest.mark.parametrize("has_centre", [False, True])
def test_the_langevin_proposal_is_corrected(has_centre):
    """Uncorrected, a step this long would make the stiffest variance twice too large, or more."""
    problem = chains.Regression(200, correlation=0.3)
    kernel = Austerity(
        *problem.target,
        batch_size=100,
        tolerance=0.05 if has_centre else 0,
        proposal=mcmc.LangevinProposal(1 / np.linalg.eigvalsh(problem.precision).max()),
        control_variate_state=problem.mean if has_centre else None,
    )
    draws = chains.run(kernel, problem.start(8), 4000, burn_in=50)[0]
    problem.assert_matches(draws, mean=0.06, variance=0.07)


def test_a_falling_tolerance_reads_more_and_more():
    problem = chains.Regression(1000)
    schedule = bdl.schedules.Polynomial(0.5, offset=2, power=1.0)
    walk = tfp.mcmc.random_walk_normal_fn(np.float64(0.02))
    kernel = Austerity(*problem.target, batch_size=100, tolerance=schedule, new_state_fn=walk)
    trace = chains.run(kernel, problem.start(4), 300, trace=lambda r: r, xla=False).trace
    np.testing.assert_allclose(trace.tolerance, schedule(np.arange(300)), rtol=1e-5)
    np.testing.assert_array_equal(trace.num_data_used[0], 100)
    assert trace.num_data_used[:10].mean() < 0.6 * trace.num_data_used[-100:].mean()
    assert np.any(trace.num_data_used[:, 0] != trace.num_data_used[:, 1])


def test_rows_that_are_all_alike_do_not_end_the_test():
    """One event in a thousand: a batch without it must not push the rate down."""
    events = np.eye(1, 1000, dtype="float32")[0]
    kernel = Austerity(
        lambda _: 0,
        lambda rate, y: y * tf.math.log(rate) + (1 - y) * tf.math.log1p(-rate),
        events,
        batch_size=100,
        tolerance=0.01,
        new_state_fn=lambda parts, _: [parts[0] * 1e-12],
    )
    assert not any(step_once(kernel, 0.001, seed)[1].is_accepted for seed in range(3))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_density_that_is_not_finite_rejects_and_is_counted(value):
    kernel = Austerity(
        lambda state: tf.where(state == 1, value, 0.0),
        lambda state, rows: tf.where((state[:, None] == 11) & (rows == 7), value, 0.0),
        np.arange(10),
        batch_size=4,
        tolerance=0.1,
        new_state_fn=shift_by(1),
    )
    state, results = step_once(kernel, tf.constant([0.0, 10.0, 20.0]))
    assert state.numpy().tolist() == [0, 10, 21]
    assert results.num_data_used[0] == 0
    _, results = kernel.one_step(state, results, seed=0)
    assert results.num_non_finite.numpy().tolist() == [2, 2, 0]


def test_a_chain_leaves_an_impossible_start():
    kernel = Austerity(
        lambda _: 0,
        lambda top, x: tf.where(x < top, -tf.math.log(top), -np.inf),
        np.linspace(0, 1, 20, dtype="float32"),
        batch_size=5,
        tolerance=0.1,
        new_state_fn=shift_by(1),
    )
    assert step_once(kernel, 0.5)[0] == 1.5


def test_a_discrete_state_and_lists_as_data():
    kernel = Austerity(
        lambda _: 0,
        lambda state, x: -100 * tf.square(tf.cast(state, x.dtype) - x),
        [0.9, 1.0, 1.1],
        batch_size=2,
        tolerance=0,
        new_state_fn=shift_by(1),
    )
    assert [int(step_once(kernel, start)[0]) for start in (0, 1)] == [1, 1]


def test_the_data_is_an_input_of_the_graph_and_is_not_shuffled():
    problem = chains.Regression(50_000)

    @tf.function(autograph=False)
    def step():
        kernel = Austerity(
            *problem.target, batch_size=100, tolerance=0.05, control_variate_state=problem.mean
        )
        return step_once(kernel, problem.mean)[1].num_data_used

    graph = step.get_concrete_function().graph
    assert graph.as_graph_def().ByteSize() < problem.data[0].nbytes / 2
    large = [
        op.type for op in graph.get_operations() for t in op.outputs if 50_000 in (t.shape or [])
    ]
    assert large
    assert not {"Const", "Range", "GatherV2"} & set(large)
    assert step() == 100
