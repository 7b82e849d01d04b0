import warnings

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests import chains
from tfp_bdl import mcmc
from tfp_bdl.mcmc import _design

TENTHS = {"num_data": 5000, "batch_size": 500}


@pytest.mark.parametrize(
    ("gap", "tolerance", "expected"),
    [
        (0, 0.05, (0.2146, 0.7494)),
        (1, 0.05, (0.0457, 0.5720)),
        (-3, 0.05, (0.0048, 0.2772)),
        (1, 0.01, (0.0075, 0.7776)),
        (1, 0, (0, 1)),
        (0, 0.5, (0.5, 0.1)),
    ],
)
def test_reference_values(gap, tolerance, expected):
    forecast = mcmc.forecast_test(gap, tolerance=tolerance, **TENTHS)
    np.testing.assert_allclose(forecast, expected, atol=1e-4)


@given(st.floats(-6, 6), st.floats(1e-4, 0.5))
def test_two_looks_have_a_closed_form(gap, tolerance):
    error, _ = mcmc.forecast_test(gap, num_data=100, batch_size=50, tolerance=tolerance)
    assert error == pytest.approx(stats.norm.cdf(stats.norm.ppf(tolerance) - abs(gap)))


def test_many_looks_agree_with_a_simulated_bridge():
    shares = np.arange(1, 400) / 400
    walk = np.random.default_rng(0).normal(size=(20_000, 400)).cumsum(1) / 20
    z = (walk[:, :-1] - shares * walk[:, -1:] + 1.5 * shares) / np.sqrt(shares * (1 - shares))
    is_out = np.abs(z) > stats.norm.isf(0.01)
    first, stops = is_out.argmax(1), is_out.any(1)
    forecast = mcmc.forecast_test(1.5, num_data=40_000, batch_size=100, tolerance=0.01)
    assert forecast.error == pytest.approx(
        np.mean(stops & (z[range(20_000), first] < 0)), abs=0.005
    )
    assert forecast.data_fraction == pytest.approx(
        np.where(stops, shares[first], 1).mean(), abs=0.01
    )


def test_merging_looks_changes_little(monkeypatch):
    def forecast():
        return mcmc.forecast_test([0, 2, 20], num_data=10**5, batch_size=100, tolerance=0.01)

    merged = forecast()
    monkeypatch.setattr(
        _design, "_MERGED_LOOK_SPACING", 0.004
    )  # Closer than any two of these looks.
    np.testing.assert_allclose(merged, forecast(), rtol=0.02, atol=1e-6)


def test_a_design_for_ten_million_rows_reads_few_unless_the_tails_are_heavy():
    pilot = mcmc.Pilot(np.array([-2.0]), np.array([1e-6]), np.zeros(1), np.full(1, 3), 10**7)
    grid = {"batch_sizes": [100, 1000], "tolerances": [0.05]}
    assert mcmc.design_test(0.05, pilot=pilot, **grid).batch_size == 100
    skewed = pilot._replace(skewness=np.full(1, 4))
    assert mcmc.design_test(0.05, pilot=skewed, **grid)[:2] == (1000, 0.05)


def test_the_acceptance_forecast_agrees_with_the_kernel():
    ratios, values = (
        np.array([-2.0, -0.5, 1.0]),
        stats.norm.ppf((np.arange(2000) + 0.5) / 2000) / 20,
    )
    test = {"batch_size": 200, "tolerance": 0.2}
    kernel = mcmc.AusterityMetropolisHastings(
        lambda _: 0,
        lambda state, batch: state[:, None] * batch,
        values,
        proposal=lambda parts, _: ([parts[0] + 1], ratios),
        **test,
    )
    states, trace, _ = chains.run(kernel, np.zeros(3), 10_000, trace=lambda results: results)
    pilot = mcmc.measure_pilot(kernel, states, max_proposals=3)
    np.testing.assert_allclose(pilot.log_accept_ratio, ratios, atol=1e-6)
    for moment, expected in zip(pilot[1:4], (values.std(), 0, 3), strict=True):
        np.testing.assert_allclose(moment, expected, rtol=0.01, atol=1e-6)
    error, fraction = mcmc.forecast_acceptance(ratios, pilot.stddev, num_data=2000, **test)
    assert np.abs(error).min() > 0.03
    exact = np.minimum(np.exp(ratios), 1)
    np.testing.assert_allclose(trace.is_accepted.mean(0) - exact, error, atol=0.015)
    np.testing.assert_allclose(trace.num_data_used.mean(0) / 2000, fraction, atol=0.01)


def test_the_design_is_the_cheapest_that_keeps_the_budget():
    grid = {"batch_sizes": [250, 500, 2500], "tolerances": [0.001, 0.01, 0.05]}
    design = mcmc.design_test(0.1, num_data=5000, **grid)
    forecasts = [
        mcmc.forecast_test(0, num_data=5000, batch_size=size, tolerance=tolerance)
        for size in grid["batch_sizes"]
        for tolerance in grid["tolerances"]
    ]
    assert design[2:] == min((f for f in forecasts if f.error <= 0.1), key=lambda f: f[1])
    assert min(f.data_fraction for f in forecasts) < design.data_fraction < 1
    assert mcmc.design_test(0, num_data=5000, **grid).tolerance == 0


def test_the_records_are_shown_on_one_line():
    assert repr(mcmc.Design(100, 0.05, 0.01, 0.25)) == (
        "Design(batch_size=100, tolerance=0.05, error=0.01, data_fraction=0.25)"
    )
    exact = mcmc.forecast_test(1, tolerance=0, **TENTHS)
    assert repr(exact) == "Forecast(error=0.0, data_fraction=1.0)"
    shown = repr(mcmc.Pilot(*np.zeros((4, 100)), 5000))
    assert shown.startswith("Pilot(log_accept_ratio=<array of shape (100,)>, ")
    assert shown.endswith("num_data=5000)")


def test_a_pilot_allows_a_cheaper_design_than_the_worst_case():
    ratios = np.random.default_rng(0).normal(-2, 2, 50)
    pilot = mcmc.Pilot(ratios, np.full(50, 0.03), np.zeros(50), np.full(50, 3), 2000)
    average, worst = mcmc.design_test(0.02, pilot=pilot), mcmc.design_test(0.02, num_data=2000)
    assert max(average.error, worst.error) <= 0.02
    assert average.data_fraction < 0.7 * worst.data_fraction


@pytest.mark.parametrize("is_heavy", [False, True])
def test_heavy_tails_are_noticed(is_heavy):
    x = np.random.default_rng(0).normal(size=10_000)
    x = np.exp(x) if is_heavy else x
    kernel = mcmc.AusterityMetropolisHastings(
        lambda *_: 0,
        lambda mean, log_scale, x: -log_scale - tf.square((x - mean) / tf.exp(log_scale)) / 2,
        x,
        batch_size=500,
        tolerance=0.05,
        new_state_fn=tfp.mcmc.random_walk_normal_fn(np.float64(0.01)),
    )
    pilot = mcmc.measure_pilot(
        kernel, [np.full(20, x.mean()), np.full(20, np.log(x.std()))], seed=0
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        needed = mcmc.check_tails(pilot, batch_size=500)
    assert (needed > 500) == is_heavy
    assert ["heavy tails" in str(warning.message) for warning in caught] == [True] * is_heavy


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mcmc.forecast_test(np.nan, tolerance=0.1, **TENTHS), "`gap` must be finite"),
        (lambda: mcmc.forecast_acceptance(0, -1, tolerance=0.1, **TENTHS), "`stddev`"),
        (lambda: mcmc.design_test(0.1), "either `num_data`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
