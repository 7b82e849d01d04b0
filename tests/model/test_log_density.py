"""The one log density against SciPy."""

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests.backends import tf
from tfp_bdl._model.log_density import LogDensity, VariablePrior

WEIGHTS = np.float32([[0.5], [-2.0]])


@pytest.mark.parametrize("penalty", [keras.regularizers.L2(0.1), lambda w: 0.1 * w * w])
def test_a_regularizer_counts_once_per_example_whatever_its_shape(penalty):
    prior = VariablePrior(bdl.priors.Normal(2.0), penalty, num_data=7)
    expected = stats.norm.logpdf(WEIGHTS, 0, 2).sum() - 0.7 * np.square(WEIGHTS).sum()
    assert prior.log_prob(tf.constant(WEIGHTS), 0.5).numpy() == pytest.approx(expected)
    np.testing.assert_allclose(prior.score(tf.constant(WEIGHTS)), -1.65 * WEIGHTS, rtol=1e-6)


def test_a_hierarchical_prior_is_not_cooled():
    prior = VariablePrior(bdl.priors.Hierarchical(df=3), None, num_data=7)
    expected = stats.multivariate_t(shape=np.eye(2), df=3).logpdf(WEIGHTS.ravel())
    assert prior.log_prob(tf.constant(WEIGHTS), 0.5).numpy() / 0.5 == pytest.approx(expected, 1e-5)


def test_the_likelihood_is_of_the_given_weights_and_statistics():
    scaling = keras.layers.Normalization()
    model = keras.Sequential([keras.Input((2,)), scaling, keras.layers.Dense(1, use_bias=False)])
    x, y = np.float32([[1, 2], [3, 5]]), np.float32([0, 1])
    before = model(x)
    values = [np.float32([1, 1]), np.float32([4, 4]), scaling.count.numpy(), WEIGHTS]
    density = LogDensity(model, bdl.likelihoods.Normal(3.0), model.weights, [])
    expected = [1, 2] * stats.norm.logpdf(y, ((x - 1) / 2 @ WEIGHTS).ravel(), 3)
    np.testing.assert_allclose(density.log_likelihood(values, x, y, [1, 2]), expected, rtol=1e-6)
    np.testing.assert_array_equal(model(x), before)
