"""`sample` against exact posteriors. Each output of a model is one more copy of the problem."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems

COPIES = 40


def whitened(posterior, design, y, prior_scale):
    """`[draws x copies, weights]`, which are standard normal under the exact posterior."""
    precision = design.T @ design + np.eye(design.shape[1]) / prior_scale**2
    draws = problems.weight_draws(posterior).swapaxes(1, 2).reshape(-1, design.shape[1])
    return (draws - np.linalg.solve(precision, design.T @ y)) @ np.linalg.cholesky(precision)


def sample(layer, x, y, **options):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), layer])
    targets, likelihood = np.tile(y[:, None], COPIES), bdl.likelihoods.Normal(1.0)
    return bdl.sample(model, x, targets, likelihood=likelihood, seed=0, verbose=0, **options)


@pytest.mark.parametrize("batch_size", [None, 32], ids=["full batch", "minibatches"])
def test_correlated_features_in_units_a_million_apart(batch_size):
    rng, units = np.random.default_rng(0), np.array([1e-3, 1, 1e3])
    x = rng.normal(size=(256, 3)) @ [[1, 0.6, 0], [0, 0.8, 0.6], [0, 0, 0.8]] * units
    y = x @ ([2, -1, 1] / units) + rng.normal(size=256)
    layer, prior = keras.layers.Dense(COPIES, use_bias=False), bdl.priors.Normal(1e3)
    with pytest.warns(bdl.BayesWarning, match="features are far from unit scale.*as they are"):
        posterior = sample(layer, x.astype("float32"), y, prior=prior, batch_size=batch_size)
    errors = whitened(posterior, x, y, prior.scale)
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.05)
    np.testing.assert_allclose(np.cov(errors.T), np.eye(3), atol=0.09)


def test_the_common_and_the_rare_rows_of_a_zipf_embedding():
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 501)
    tokens = rng.choice(500, 2000, p=shares / shares.sum()).astype("int32")
    y = rng.normal(size=500)[tokens] + rng.normal(size=2000)
    posterior = sample(
        keras.layers.Embedding(500, COPIES), tokens, y, chains=1, batch_size=100, epochs=1000
    )
    errors, counts = (
        whitened(posterior, np.eye(500)[tokens], y, 1.0),
        np.bincount(tokens, minlength=500),
    )
    for rows in (counts > 30, (counts > 5) & (counts <= 30), counts == 1, counts == 0):
        assert np.mean(errors[:, rows].mean(axis=0) ** 2) < 0.1**2
        assert errors[:, rows].var() == pytest.approx(1, abs=0.08)
