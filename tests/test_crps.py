"""The continuous ranked probability score, against SciPy's quadrature and sums."""

import itertools

import keras
import numpy as np
import pytest
from scipy import integrate, special, stats

import tfp_bdl as bdl
from tests.backends import tf, tfd
from tfp_bdl import Prediction
from tfp_bdl import likelihoods as lk
from tfp_bdl._posterior import evaluation, predicting
from tfp_bdl.likelihoods import Scorer, _crps, _mixture
from tfp_bdl.metrics import crps

LOCATIONS, WEIGHTS = np.array([-1.0, 0.3, 2.0]), np.array([0.5, 0.3, 0.2])


def own(make):
    likelihood = lk.Likelihood()
    likelihood.distribution = make
    return likelihood


def by_quadrature(cdf, y):
    def squared(t):
        return (cdf(t) - (t >= y)) ** 2

    edges = [-np.inf, *sorted({y, 0, *LOCATIONS}), np.inf]
    return sum(integrate.quad(squared, *ends, epsabs=1e-6)[0] for ends in itertools.pairwise(edges))


def log_normal(t, location, scale):
    return special.ndtr((np.log(max(t, 1e-300)) - location) / scale)


REALS = {
    "Normal": (lk.Normal(0.5), lambda t: special.ndtr((t - LOCATIONS) / 0.5), 1e-6),
    "Laplace": (lk.Laplace(0.02), lambda t: stats.laplace.cdf(t, LOCATIONS, 0.02), 1e-3),
    "StudentT": (lk.StudentT(1.0, df=2.1), lambda t: special.stdtr(2.1, t - LOCATIONS), 1e-3),
    "LogNormal": (lk.LogNormal(2.0), lambda t: log_normal(t, LOCATIONS, 2.0), 1e-3),
    "Cauchy": (
        own(lambda o: tfd.Cauchy(o, 1)),
        lambda t: 0.5 + np.arctan(t - LOCATIONS) / np.pi,
        2e-3,
    ),
}


@pytest.mark.parametrize("family", REALS)
def test_weighted_draws_of_real_targets(family):
    likelihood, cdf, tolerance = REALS[family]
    y = [-4.0, 0.3, 60.0]
    exact = [by_quadrature(lambda t: WEIGHTS @ cdf(t), each) for each in y]
    outputs = np.tile(np.float32(LOCATIONS)[:, None, None], (1, 3, 1))
    found = Scorer(Prediction(outputs, likelihood, weights=WEIGHTS), y).crps()
    np.testing.assert_allclose(found[:, 0], exact, tolerance)


@pytest.mark.parametrize("y", [0.0, 1.5])
def test_extra_zeros(y):
    prediction = Prediction([[[1.0, 0.0]]], lk.ZeroInflated(lk.LogNormal(0.5)))
    exact = by_quadrature(lambda t: ((t >= 0) + log_normal(t, 1.0, 0.5)) / 2, y)
    assert crps(prediction, [y]) == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "reference"),
    [
        (lk.Poisson(), stats.poisson),
        (lk.NegativeBinomial(2.0), lambda mean: stats.nbinom(0.5, 1 / (1 + 2 * mean))),
        (own(lambda o: tfd.Geometric(-o)), lambda mean: stats.geom(1 / (1 + mean), loc=-1)),
    ],
    ids=["Poisson", "NegativeBinomial", "own"],
)
def test_counts_are_summed(likelihood, reference):
    means = np.array([[0.01, 3, 3, 3, 300], [0.02, 9, 9, 9, 500]])[..., None]
    y, counts = np.array([[0], [4], [4.25], [-2], [350]]), np.arange(-2, 12_000)
    cdf, above = reference(means).cdf(counts).mean(axis=0), np.clip(counts + 1 - y, 0, 1)
    exact = np.sum((1 - above) * cdf**2 + above * (1 - cdf) ** 2, axis=1)
    found = Scorer(Prediction(np.log(means), likelihood), y).crps()
    np.testing.assert_allclose(found[:, 0], exact, 1e-3)


def mixtures(**changes):
    """20 draws of 5 components for 30 examples. A change moves one output, named `at_POSITION`."""
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(30, 15)) + rng.normal(np.repeat([0, -1, 0], 5), 0.3, (20, 30, 15))
    for name, shift in changes.items():
        outputs[..., int(name[3:])] += shift
    return np.float32(outputs), lk.NormalMixture()


STEPS = np.random.default_rng(0).normal(size=(3, 300, 1))


@pytest.mark.parametrize(
    ("outputs", "likelihood", "centre"),
    [
        (*mixtures(), 0),
        (*mixtures(at_5=-20), 0),
        (*mixtures(at_5=1e4, at_10=-5), 0),
        (*mixtures(at_0=1e5, at_10=-7), 0),
        (STEPS, lk.Normal(1e-6), 0),
        (np.float32(1e6 + STEPS), lk.Normal(1.0), 1e6),
    ],
    ids=["plain", "narrow", "wide", "far", "steps", "offset"],
)
def test_the_integral_agrees_with_the_closed_form(outputs, likelihood, centre, monkeypatch):
    y, found = np.random.default_rng(1).normal(centre, size=outputs.shape[1]), []
    for most in (0, np.inf):
        monkeypatch.setattr(_mixture, "_MOST_PAIRED_NORMALS", most)
        found.append(Scorer(Prediction(outputs, likelihood), y).crps())
    np.testing.assert_allclose(*found, rtol=2e-3)
    assert found[0].mean() == pytest.approx(found[1].mean(), rel=3e-4)


def test_several_targets_masks_and_weights():
    rng = np.random.default_rng(0)
    outputs, y = rng.normal(size=(2, 3, 4, 12)), rng.normal(size=(3, 4, 2))
    mask, weights = np.arange(4) < [[4], [1], [2]], rng.integers(3, size=y.shape)
    by_target = outputs.reshape(2, 3, 4, 3, 2, 2).swapaxes(3, 4).reshape(2, -1, 6)
    alone = Prediction(by_target, lk.NormalMixture(2))
    each = [crps(alone[i], [value]) for i, value in enumerate(y.ravel())]
    counts = weights * mask[..., None]
    prediction = Prediction(outputs, lk.NormalMixture(2), mask=mask)
    found = crps(prediction, np.where(weights, y, np.nan), sample_weight=weights)
    assert found == pytest.approx(np.average(each, weights=counts.ravel()))


def test_a_divergent_score_is_nan(monkeypatch):
    monkeypatch.setattr(_crps, "_MOST_ROUNDS", 20)
    pareto = own(lambda o: tfd.Pareto(tf.constant(0.3, o.dtype), o))
    assert np.isnan(crps(Prediction([[[1.0]]], pareto), [2.0]))


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (lk.Categorical(), [0], "a regression model's"),
        (lk.Censored(lk.Normal()), [[1.0, 0]], "Censored targets"),
        (lk.Normal(), [np.nan], "must be finite"),
        (lk.Normal(), [1.0, 2.0], "must have the shape"),
    ],
)
def test_bad_input(likelihood, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        crps(Prediction([[[0.0, 0.0]]], likelihood), y)


def test_evaluate_keeps_a_bounded_number_of_outputs_for_it(monkeypatch):
    rng, model = (
        np.random.default_rng(0),
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(6)]),
    )
    states = [rng.normal(size=(50, *v.shape)) for v in model.weights]
    posterior = bdl.Posterior.from_chain(model, states, likelihood=lk.NormalMixture(2))
    posterior, x, y = (
        posterior.reweight(rng.random(50)),
        rng.normal(size=(8, 2)),
        rng.normal(size=8),
    )
    expected, sizes, score = crps(posterior.predict(x), y), [], Scorer.crps
    monkeypatch.setattr(Scorer, "crps", lambda s: sizes.append(len(s.prediction)) or score(s))
    monkeypatch.setattr(evaluation, "GROUP_BYTES", 2000)
    monkeypatch.setattr(predicting, "CHUNK_BYTES", 13_000)
    assert posterior.evaluate(x, y)["crps"] == pytest.approx(expected, rel=1e-4)
    assert sizes == [4, 4]
    monkeypatch.setattr(evaluation, "_MOST_BYTES_FOR_CRPS", 1000)
    assert list(posterior.evaluate(x, y)) == ["nll", "rmse", "coverage_90"]
