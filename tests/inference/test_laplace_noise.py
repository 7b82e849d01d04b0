"""The noise that `laplace` finds for a mean squared error, and what it cannot find."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, stats

import tfp_bdl as bdl
from tests.inference.test_laplace import covariance_of

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")

X, Z = np.random.default_rng(0).normal(size=(2, 600, 3)).astype("float32")
NOISE = np.array([0.01, 1.0, 30.0])


def linear(outputs=3):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(outputs, use_bias=False)])
    model.compile("sgd", "mse")
    return model


def two_heads(loss, **options):
    inputs = keras.Input((3,))
    ends = {name: layers.Dense(size, name=name)(inputs) for name, size in (("b", 2), ("a", 1))}
    model = keras.Model(inputs, list(ends.values()))
    model.compile("sgd", loss, **options)
    return model


def test_the_prior_and_the_noise_maximise_the_evidence():
    x = X[:12].astype(np.float64)
    y = x @ [1.0, -2.0, 0.5] + 0.4 * Z[:12, 0]

    def negative_evidence(logs):
        noise, scale = np.exp(logs)
        return -stats.multivariate_normal.logpdf(y, cov=scale**2 * x @ x.T + noise**2 * np.eye(12))

    best = optimize.minimize(negative_evidence, [0, 0], tol=1e-10)
    noise, scale = np.exp(best.x)
    mode = np.linalg.solve(x.T @ x + (noise / scale) ** 2 * np.eye(3), x.T @ y)
    (model := linear(1)).set_weights([mode[:, np.newaxis]])
    posterior = bdl.laplace(model, x, y, batch_size=5)
    found = posterior.likelihood.scale, posterior.settings["prior_scale"]
    np.testing.assert_allclose(found, (noise, scale), rtol=1e-4)
    assert posterior.settings["log_evidence"] == pytest.approx(-best.fun, rel=1e-5)


@pytest.mark.parametrize("curvature", ["full", "kronecker"])
def test_each_output_has_its_own_noise_and_its_weights_the_spread_of_that(curvature):
    model = linear()
    y = np.asarray(model(X)) + NOISE * Z
    batches = ((X[i : i + 100], y[i : i + 100]) for i in range(0, 600, 100))  # Read only once.
    posterior = bdl.laplace(model, batches, curvature=curvature, seed=0)
    scales, prior_scale = np.array(posterior.likelihood.scale), posterior.settings["prior_scale"]
    np.testing.assert_allclose(scales, NOISE * Z.std(axis=0), rtol=0.01)
    precision = np.kron(X.T @ X, np.diag(scales**-2)) + np.eye(9) / prior_scale**2
    np.testing.assert_allclose(covariance_of(posterior) @ precision, np.eye(9), atol=1e-3)
    low, high = posterior.predict(X).interval(0.9)
    np.testing.assert_allclose(np.mean((low < y) & (y < high), axis=0), 0.9, atol=0.03)
    assert posterior.settings["num_data"] == 600


@pytest.mark.parametrize("loss", ["mse", {"a": "mse", "b": "mse"}], ids=["one loss", "by name"])
def test_each_head_has_its_own_noises_whatever_its_loss_weight(loss):
    model = two_heads(loss, loss_weights=[5.0, 1.0])
    y = np.hsplit(np.hstack(model(X)) + NOISE * Z, [2])
    first, second = bdl.laplace(model, X, y, seed=0).predict(X[:1])
    found = np.hstack([first.aleatoric(), second.aleatoric()])[0] ** 0.5
    np.testing.assert_allclose(found, NOISE * Z.std(axis=0), rtol=0.01)


def test_a_squared_error_beside_a_classifier():
    model = two_heads(["mse", keras.losses.BinaryCrossentropy(from_logits=True)])
    y = [np.asarray(model(X)[0]) + NOISE[:2] * Z[:, :2], Z[:, 2:] > 0]
    real, binary = bdl.laplace(model, X, y, seed=0).likelihood
    np.testing.assert_allclose(real.scale, (NOISE * Z.std(axis=0))[:2], rtol=0.01)
    assert isinstance(binary, bdl.likelihoods.Bernoulli)


def test_padding_does_not_count_and_steps_of_any_number_share_a_noise():
    tokens = np.random.default_rng(0).integers(3, size=(600, 3))
    body = [layers.Embedding(3, 2, mask_zero=True), layers.Dense(2)]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *body])
    model.compile("sgd", "mse")
    errors = np.where(tokens[..., np.newaxis], Z[..., np.newaxis] * NOISE[:2], 1e3)
    found = bdl.laplace(model, tokens, np.asarray(model(tokens)) + errors).likelihood.scale
    np.testing.assert_allclose(found, NOISE[:2], rtol=0.05)

    steps = keras.Input((None, 1))
    model = keras.Model(steps, layers.Dense(1)(steps)[..., 0])
    model.compile("sgd", "mse")
    x = X[..., np.newaxis]
    posterior = bdl.laplace(model, x, np.asarray(model(x)) + Z)
    np.testing.assert_allclose(posterior.predict(np.ones((1, 5, 1))).aleatoric(), 1, rtol=0.1)


@pytest.mark.parametrize("unit", [1e-10, 1e10])
def test_targets_in_any_units(unit):
    (model := linear(1)).set_weights([np.full((3, 1), unit)])
    posterior = bdl.laplace(model, X, np.asarray(model(X)) + 0.1 * unit * Z[:, :1])
    assert posterior.likelihood.scale / unit == pytest.approx(0.1, rel=0.1)
    assert posterior.settings["prior_scale"] / unit == pytest.approx(1, rel=0.01)


def test_an_output_with_no_error_keeps_some_noise():
    (model := linear()).set_weights([np.eye(3) * [1, 1, 0]])
    found = bdl.laplace(model, X, np.asarray(model(X)) + Z * [2.0, 0.5, 0]).likelihood.scale
    np.testing.assert_allclose(found, [2, 0.5, 0.5], rtol=0.1)


def test_what_the_data_does_not_determine_is_refused():
    (model := linear()).set_weights([np.eye(3)])
    with pytest.raises(ValueError, match="fits its targets exactly"):
        bdl.laplace(model, X, X)
    with pytest.raises(ValueError, match="no maximum"):
        bdl.laplace(model, 0 * X, Z)
    model.set_weights([np.zeros((3, 3))])
    with pytest.raises(ValueError, match="no maximum"):
        bdl.laplace(model, X, Z)
    with pytest.raises(ValueError, match="loss weight of 0"):
        bdl.laplace(two_heads(["mse", "mse"], loss_weights=[1.0, 0.0]), X, np.hsplit(Z, [2]))
