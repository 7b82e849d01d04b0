"""The standardised drift, the regressor and the classifier's heads."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import tensors as xp
from tests.sde_blocks import Field, block, constant


def test_a_standardised_drift_reads_the_departure_and_returns_u():
    """With u = 0.6 - 2 z, z is an Ornstein-Uhlenbeck process of rate 3 about 0.2."""
    size, start, sigma = 20_000, 5.0, 0.1
    drift = Field(lambda push, z, t: push - 2 * z, [0.6])
    options = {"sigma": sigma, "kl_estimator": "standard", "method": "shark", "standardize": True}
    layer = block(constant(np.full(size, start)), size, drift=drift, **options)
    run = xp.graph(lambda x: (layer.kl(seed=0), layer.paths(x, times=[1], seed=0)))
    kl, paths = run(np.zeros((1, size)))
    t = np.linspace(0, 1, 2001)
    mean, variance = 0.2 * (1 - np.exp(-3 * t)), (1 - np.exp(-6 * t)) / 6
    weights, rates = paths.weights[0][-1], ((0.6 - 2 * mean) ** 2 + 4 * variance) / 2
    assert np.mean(weights) == pytest.approx(start / np.e + sigma * mean[-1], abs=1e-3)
    assert np.var(weights) == pytest.approx(sigma**2 * variance[-1], rel=0.04)
    assert float(kl) / size == pytest.approx(rates.mean(), rel=0.02)
    integral = start * (1 - 1 / np.e) + sigma * mean.mean()
    assert np.mean(paths.activations) == pytest.approx(integral, abs=1e-3)


def test_the_regressors_prior_is_about_as_wide_and_as_smooth_as_it_says():
    model = bdl.layers.sde_regressor(2, num_data=1, length_scale=1, sigma=0.5, units=256, seed=0)
    x = np.float32([[0, 0], [0.2, 0.2], [1, 1], [4, 4]])
    draws = bdl.Posterior.from_model(model, num_draws=300, seed=0).predict_draws(x, verbose=0)
    np.testing.assert_allclose(draws.std(0), 0.5, rtol=0.15)
    kernel = np.exp(-(x[:, 0] ** 2) / 2)
    np.testing.assert_allclose(np.corrcoef(draws[..., 0].T)[0], kernel, atol=0.2)


def regressor():
    return bdl.layers.sde_regressor(3, 2, num_data=4, units=4, num_steps=2), np.ones((4, 3))


def classifier():
    """Its images have an odd height, before and after the change of scale."""
    options = {"blocks": (0, 1), "filters": 2, "num_steps": 2, "drift": [2], "kl_weight": 0.5}
    model = bdl.layers.sde_classifier((5, 6, 1), 2, num_data=4, **options)
    return model, np.random.default_rng(0).normal(size=(4, 5, 6, 1)).astype("float32")


@pytest.mark.parametrize("make", [regressor, classifier])
def test_a_ready_made_network_carries_on_after_saving_and_keeps_its_draws(make, tmp_path):
    (model, x), y = make(), np.ones((4, 2))
    model.compile(keras.optimizers.Adam(0.01), bdl.likelihoods.Normal(0.1), run_eagerly=True)
    model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.train_on_batch(x, y)
    np.testing.assert_array_equal(loaded(x), model(x))

    draws = bdl.Posterior.from_model(model, num_draws=2, seed=0).predict_draws(x, verbose=0)
    assert draws.shape == (2, 4, 2) and np.all(draws[0] != draws[1])
    bdl.Posterior.from_model(loaded, num_draws=2, seed=0).save(tmp_path / "store")
    stored = bdl.Posterior.load(tmp_path / "store")
    np.testing.assert_allclose(stored.predict_draws(x, verbose=0), draws, atol=1e-6)


def test_a_mean_field_head_is_random_even_without_diffusion_and_is_saved(tmp_path):
    options = {"blocks": (1,), "filters": 2, "num_steps": 1, "sigma": 0, "head_activation": "relu"}
    model = bdl.layers.sde_classifier((2, 2, 1), 2, num_data=4, head="mean_field", **options)
    model.save(tmp_path / "model.keras")
    loaded, x = keras.saving.load_model(tmp_path / "model.keras"), np.ones((4, 2, 2, 1))
    np.testing.assert_array_equal(first := model(x), loaded(x))
    assert np.all(first != model(x))


def test_an_unknown_head_is_refused():
    with pytest.raises(ValueError, match="`head`"):
        bdl.layers.sde_classifier((2, 2, 1), 2, num_data=4, head="bayesian")
