"""Counts in the millions, in float32, where the terms of the plain formulas cancel."""

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests.backends import only_tensorflow, tf, tfd
from tests.test_families import grid, negative_binomial, value_and_gradient
from tfp_bdl import Prediction, likelihoods
from tfp_bdl.likelihoods import Censored, NegativeBinomial, Poisson, Tempered, ZeroInflated

LOG_MEAN, Z = grid([-3.0, 2.0, 9.0, 13.0, 16.0], [-2.0, 0.0, 2.0])
OUTPUTS, MEAN = np.float32(LOG_MEAN), np.exp(LOG_MEAN)
Y = np.round(MEAN + Z * MEAN**0.5).clip(0)
POISSON = stats.poisson(MEAN)
WITH_LOGIT = np.hstack([OUTPUTS, 0 * OUTPUTS])


class Own(likelihoods.Likelihood):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def distribution(self, outputs):
        return self.make(outputs)


def own(make):
    return pytest.param(Own(make), marks=only_tensorflow)


each_poisson = pytest.mark.parametrize(
    "likelihood",
    [
        Poisson(),
        own(lambda o: tfd.Poisson(log_rate=o)),
        own(lambda o: tfd.Independent(tfd.Poisson(tf.exp(o)), 1)),
    ],
    ids=["ours", "TFP's", "as a part"],
)


@each_poisson
def test_the_log_likelihood_and_its_gradient(likelihood):
    value, slope = value_and_gradient(likelihood, Y, OUTPUTS, xla=True)
    np.testing.assert_allclose(value.ravel(), POISSON.logpmf(Y).ravel(), atol=0.01)
    np.testing.assert_allclose((slope - (Y - MEAN)) / MEAN**0.5, 0, atol=0.005)
    assert float(likelihood(Y, OUTPUTS)) == pytest.approx(-POISSON.logpmf(Y).mean(), abs=0.002)


@each_poisson
def test_intervals_of_a_prediction_and_of_a_served_model(likelihood):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)
    served = posterior.as_model()(OUTPUTS)
    for ends in (posterior.predict(OUTPUTS).interval(0.9), (served["low"], served["high"])):
        errors = np.subtract(ends, POISSON.interval(0.9)) / MEAN**0.5
        np.testing.assert_allclose(errors, 0, atol=0.005)


def test_inside_the_wrappers():
    inflated = ZeroInflated(Poisson()).log_prob(Y + 1, WITH_LOGIT)
    np.testing.assert_allclose(inflated, POISSON.logpmf(Y + 1) - np.log(2), atol=0.01)
    for is_observed, exact in ((1, POISSON.logpmf(Y)), (0, POISSON.logsf(Y))):
        found = Censored(Poisson()).log_prob(np.hstack([Y, 0 * Y + is_observed]), OUTPUTS)
        np.testing.assert_allclose(found, exact, atol=0.01)
    tempered = Tempered(NegativeBinomial(1e-8), 4.0).log_prob(Y, OUTPUTS)
    np.testing.assert_allclose(tempered, negative_binomial(MEAN, 4e-8).logpmf(Y), atol=0.01)


@pytest.mark.parametrize("likelihood", [Poisson(), NegativeBinomial(1e-9)], ids=repr)
def test_samples_have_the_predicted_mean_and_spread(likelihood):
    prediction = Prediction(np.float32([[[9.5], [16.0], [23.0]]]), likelihood)
    z = (prediction.sample(20_000, seed=0) - prediction.mean()) / prediction.stddev()
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.03)
    np.testing.assert_allclose(z.std(axis=0), 1, atol=0.02)


def test_a_vanishing_rate_has_a_finite_gradient():
    outputs = np.float32([[-np.inf], [-1e8]])
    value, slope = value_and_gradient(Poisson(), [[0.0], [2.0]], outputs)
    np.testing.assert_allclose(np.c_[value, slope], [[0, 0], [-2e8, 2]])


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (Poisson(), OUTPUTS),
        (NegativeBinomial(1e-7), OUTPUTS),
        (ZeroInflated(Poisson()), WITH_LOGIT),
        (ZeroInflated(likelihoods.Normal(0.1)), WITH_LOGIT * 0),
        (ZeroInflated(likelihoods.LogNormal(1.0)), WITH_LOGIT),
        (Tempered(ZeroInflated(likelihoods.Laplace(0.1)), 2.0), WITH_LOGIT * 0),
        (Own(lambda o: tfd.Poisson(log_rate=o)), OUTPUTS),
        (ZeroInflated(Own(lambda o: tfd.Logistic(o, 0.1))), WITH_LOGIT * 0),
    ],
)
@only_tensorflow
def test_the_tfp_distribution_scores_zeros_and_large_counts_as_log_prob_does(likelihood, outputs):
    prediction = Prediction([outputs, outputs], likelihood)
    assert (Y == 0).any()
    found = prediction.distribution.log_prob(np.float32(Y))
    np.testing.assert_allclose(found, prediction.log_prob(Y), rtol=1e-5, atol=0.01)
