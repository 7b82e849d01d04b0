"""`sample` against exact posteriors. Each output of a model is one more copy of the problem."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._inference.chain import RunningChain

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


def assert_standard_normal(errors):
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.05)
    np.testing.assert_allclose(np.cov(errors.T), np.eye(errors.shape[1]), atol=0.09)


@pytest.mark.parametrize("batch_size", [None, 32], ids=["full batch", "minibatches"])
def test_correlated_features_in_units_a_million_apart(batch_size):
    rng, units = np.random.default_rng(0), np.array([1e-3, 1, 1e3])
    x = rng.normal(size=(256, 3)) @ [[1, 0.6, 0], [0, 0.8, 0.6], [0, 0, 0.8]] * units
    y = x @ ([2, -1, 1] / units) + rng.normal(size=256)
    layer, prior = keras.layers.Dense(COPIES, use_bias=False), bdl.priors.Normal(1e3)
    with pytest.warns(bdl.BayesWarning, match="features are far from unit scale.*as they are"):
        posterior = sample(layer, x.astype("float32"), y, prior=prior, batch_size=batch_size)
    assert_standard_normal(whitened(posterior, x, y, prior.scale))


def test_a_regularizer_is_its_variables_prior():
    rng, scale = np.random.default_rng(0), 0.2
    x = rng.normal(size=(32, 2)).astype("float32")
    y = x @ [1, -1] + rng.normal(size=32)
    ridge = keras.regularizers.L2(1 / (2 * len(x) * scale**2))
    layer = keras.layers.Dense(COPIES, use_bias=False, kernel_regularizer=ridge)
    assert_standard_normal(whitened(sample(layer, x, y, chains=2, epochs=4000), x, y, scale))


def test_tall_data_with_highly_correlated_features_also_after_a_kill(tmp_path, monkeypatch):
    """Without control variates, the batches' noise allows only steps too small to mix."""

    def save_and_die(chain, state):
        save(chain, state)
        if len(chain.recorder.draws) >= 3:
            raise MemoryError

    rng, save = np.random.default_rng(0), RunningChain.save
    x = (rng.normal(size=(20_000, 1)) + 0.1 * rng.normal(size=(20_000, 4))).astype("float32")
    y = x @ [1, -0.5, 2, 0] + rng.normal(size=len(x))
    layer, prior = keras.layers.Dense(COPIES, use_bias=False), bdl.priors.Normal()
    options = {"prior": prior, "chains": 1, "batch_size": 500, "epochs": 200, "directory": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(RunningChain, "save", save_and_die)
        patch.setattr("tfp_bdl._inference.chain._SECONDS_BETWEEN_CHECKPOINTS", 0)
        with pytest.raises(MemoryError):
            sample(layer, x, y, **options)
    errors = whitened(sample(layer, x, y, **options), np.float64(x), y, prior.scale)
    assert np.mean(errors.mean(axis=0) ** 2) < 0.11**2
    within_copies = errors.reshape(-1, COPIES, 4).var(axis=0).mean(axis=0)
    np.testing.assert_allclose(np.sqrt([errors.var(axis=0), within_copies]), 1, atol=0.1)


def test_the_common_and_the_rare_rows_of_a_zipf_embedding():
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 501)
    tokens = rng.choice(500, 2000, p=shares / shares.sum()).astype("int32")
    y = rng.normal(size=500)[tokens] + rng.normal(size=2000)
    options = {"prior": bdl.priors.Normal(), "chains": 1, "batch_size": 100, "epochs": 1000}
    posterior = sample(keras.layers.Embedding(500, COPIES), tokens, y, **options)
    errors, counts = (
        whitened(posterior, np.eye(500)[tokens], y, 1.0),
        np.bincount(tokens, minlength=500),
    )
    for rows in (counts > 30, (counts > 5) & (counts <= 30), counts == 1, counts == 0):
        assert np.mean(errors[:, rows].mean(axis=0) ** 2) < 0.1**2
        assert errors[:, rows].var() == pytest.approx(1, abs=0.08)
