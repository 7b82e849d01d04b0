"""`sample` on counts, censored and missing targets, against known parameters and exact answers."""

import keras
import numpy as np
import pytest
from scipy import special, stats

import tfp_bdl as bdl
from tests import problems
from tests.inference.test_exact import COPIES, whitened
from tfp_bdl import likelihoods

SLOPE, OFFSET = 0.8, 0.5
FACTOR = np.array([[0.5, 0.0], [0.6, 0.3]])


def raw(scale):
    return np.log(np.expm1(scale))


def with_zeros(rng, values):
    return values * (rng.random(len(values)) > special.expit(-0.7))


def ratings(rng, score):
    return np.digitize(rng.logistic(score), [0.0, 1.0, 2.5])


# The likelihood, its shared outputs, and targets from NumPy's generators.
FAMILIES = {
    "NegativeBinomial": (
        likelihoods.NegativeBinomial(),
        [raw(0.5)],
        lambda rng, f: rng.negative_binomial(2, 2 / (2 + np.exp(f))),
    ),
    "ZeroInflated": (
        likelihoods.ZeroInflated(likelihoods.Poisson()),
        [-0.7],
        lambda rng, f: with_zeros(rng, rng.poisson(np.exp(f))),
    ),
    "LogNormal": (likelihoods.LogNormal(), [raw(0.7)], lambda rng, f: rng.lognormal(f, 0.7)),
    "Ordinal": (likelihoods.Ordinal(), [-OFFSET, raw(1.0), raw(1.5)], ratings),
    "MultivariateNormal": (
        likelihoods.MultivariateNormal(),
        [0.0, raw(0.5), raw(0.3), 0.6],
        lambda rng, f: np.outer(f, [1, 0]) + rng.normal(size=(len(f), 2)) @ FACTOR.T,
    ),
    "Censored": (
        likelihoods.Censored(likelihoods.LogNormal()),
        [raw(0.7)],
        lambda rng, f: rng.lognormal(f, 0.7),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_known_parameters_are_recovered_and_intervals_cover_what_they_claim(family):
    (likelihood, shared, draw), rng = FAMILIES[family], np.random.default_rng(0)
    x, x_test = rng.normal(size=(1000, 1)), rng.normal(size=(2000, 1))
    y, y_test = (draw(rng, SLOPE * each[:, 0] + OFFSET) for each in (x, x_test))
    if family == "Censored":
        ends = rng.exponential(3, len(y))
        y = np.c_[np.minimum(y, ends), y < ends]
    has_offset = family != "Ordinal"  # There it is the first cutpoint's to take.
    body = [keras.layers.Dense(1, use_bias=has_offset), bdl.layers.LearnedOutputs(len(shared))]
    model = keras.Sequential([keras.Input((1,)), *body])
    options = {"prior": bdl.priors.Normal(3.0), "chains": 1, "epochs": 3000, "seed": 0}
    posterior = bdl.sample(model, x, y, likelihood=likelihood, verbose=0, **options)

    draws = [problems.weight_draws(posterior, i) for i in range(len(model.weights))]
    draws = np.hstack([each.reshape(len(posterior), -1) for each in draws])
    errors = draws.mean(axis=0) - [SLOPE, *[OFFSET] * has_offset, *shared]
    assert np.abs(errors / draws.std(axis=0)).max() < 3 and draws.std(axis=0).max() < 0.2
    prediction = posterior[::10].predict(x_test)
    if family == "Ordinal":
        expected = np.diff(stats.logistic.cdf([0, 1, 2.5], SLOPE * x_test + OFFSET), 1, -1, 0, 1)
        assert np.abs(prediction.mean() - expected).mean() < 0.02
        return
    claimed = 0.9
    if family in ("NegativeBinomial", "ZeroInflated"):  # An interval of counts holds both its ends.
        (low, high), samples = prediction.interval(0.9), prediction.sample(50, seed=0)
        claimed = np.mean((low <= samples) & (samples <= high))
    assert claimed >= 0.9
    assert bdl.metrics.interval_coverage(prediction, y_test) == pytest.approx(claimed, abs=0.025)


@pytest.mark.parametrize("route", ["full batch", "minibatches", "dataset"])
def test_with_half_the_targets_missing_the_posterior_is_that_of_the_other_half(route):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(128, 2)) @ [[1, 0.6], [0, 0.8]])
    y, is_seen = x @ [2, -1] + rng.normal(size=128), rng.permutation(128) < 64
    # Half of the copies of the problem see the other half of the rows.
    weights = np.repeat(np.c_[is_seen, ~is_seen], COPIES // 2, axis=1)
    targets = np.where(weights, y[:, None], np.nan)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(COPIES, use_bias=False)])
    options = {"likelihood": likelihoods.Normal(1.0), "prior": bdl.priors.Normal(0.3), "seed": 0}
    if route == "dataset":
        data = bdl.batches(x, targets, sample_weight=weights, batch_size=64)
        posterior = bdl.sample(model, data, chains=1, epochs=2500, verbose=0, **options)
    else:
        options |= {"sample_weight": weights, "batch_size": 32 if route == "minibatches" else None}
        posterior = bdl.sample(model, x, targets, chains=2, verbose=0, **options)
    for first, rows in ((0, is_seen), (COPIES // 2, ~is_seen)):
        errors = whitened(posterior, x[rows], y[rows], 0.3).reshape(-1, COPIES, 2)
        errors = errors[:, first : first + COPIES // 2].reshape(-1, 2)
        np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.1)
        np.testing.assert_allclose(np.cov(errors.T), np.eye(2), atol=0.13)
    if route == "full batch":
        summary = bdl.diagnostics.summary(
            posterior, x, training_data=(x, targets), sample_weight=weights
        )
        assert summary.ok
        assert summary.statistics["configurational_temperature"] == pytest.approx(1, abs=0.12)


def test_weights_by_name_reach_a_list_of_outputs_through_fit():
    inputs = keras.Input((1,))
    heads = [keras.layers.Dense(1, use_bias=False, name=name)(inputs) for name in "ba"]
    x, is_seen = np.ones((400, 1)), np.arange(400) % 2 == 0
    y = {"a": np.where(is_seen, 1.0, np.nan), "b": np.where(is_seen, 9.0, -1.0)}
    weights = {"a": 10 * is_seen, "b": 10 * ~is_seen}
    posterior = bdl.sample(
        keras.Model(inputs, heads),
        x,
        y,
        sample_weight=weights,
        validation_data=keras.tree.map_structure(lambda each: each[:4], (x, y, weights)),
        likelihood=likelihoods.Normal(1.0),
        callbacks=[keras.callbacks.Callback()],
        batch_size=4,
        epochs=9,
        chains=1,
        seed=0,
        verbose=0,
    )
    means = [each.mean().item() for each in posterior.predict([[1.0]])]
    assert means == pytest.approx([-1, 1], abs=0.1)
