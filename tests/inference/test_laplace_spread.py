"""How wide `laplace` makes its Gaussian, and what its rows count for."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, special

import tfp_bdl as bdl
from tests.inference.test_laplace import LABELS, PRIOR, REAL, X, covariance_of
from tfp_bdl import likelihoods
from tfp_bdl._data import Rows
from tfp_bdl._inference.laplace_gaussian import Block, BlockPosterior
from tfp_bdl._inference.laplace_sweeps import Reservoir


def head(features, weights, bias, likelihood):
    model = keras.Sequential([keras.Input((features,)), layers.Dense(len(bias))])
    model.set_weights([weights, bias])
    model.compile("sgd", likelihood)
    return model


def logistic_mode(x, y):
    """The kernel and the bias that are likeliest under a standard normal prior."""
    design = np.c_[x, np.ones(len(x))]

    def loss(weights):
        logits = design @ weights
        value = np.sum(np.logaddexp(0, logits) - y * logits) + weights @ weights / 2
        return value, design.T @ (special.expit(logits) - y) + weights

    mode = optimize.minimize(loss, np.zeros(design.shape[1]), jac=True, method="L-BFGS-B").x
    return mode[:-1, np.newaxis], mode[-1:]


@functools.cache
def few_examples():
    """A head on more features than examples; its training rows, others, and an unseen class."""
    rng = np.random.default_rng(0)
    centres, y = 0.4 * rng.normal(size=(3, 200)), np.arange(340) % 2
    x, unseen = rng.normal(centres[y]), rng.normal(centres[2], size=(300, 200))
    model = head(200, *logistic_mode(x[:40], y[:40]), likelihoods.Bernoulli())
    return model, (x[:40], y[:40]), (x[40:], y[40:]), unseen


def nll_of(model, *data):
    return bdl.Posterior.from_model(model, num_draws=1).evaluate(*data)["nll"]


def test_with_few_examples_it_scores_as_its_network_and_notices_other_classes():
    model, train, test, unseen = few_examples()
    narrowed = bdl.laplace(model, *train, curvature="kronecker", seed=0)
    prior = bdl.priors.Normal(narrowed.settings["prior_scale"])
    plain = bdl.laplace(model, *train, curvature="kronecker", prior=prior, seed=0)
    assert 0.003 < narrowed.settings["spread"] < 0.1 and plain.settings["spread"] == 1
    network = nll_of(model, *test)
    assert plain.evaluate(*test)["nll"] > network + 0.1
    assert narrowed.evaluate(*test)["nll"] < network + 0.02
    found, before = (
        bdl.metrics.ood_auroc(each.predict(test[0]), each.predict(unseen), "epistemic")
        for each in (narrowed, plain)
    )
    assert found > before - 0.02


def test_a_logistic_regression_with_enough_rows_keeps_the_plain_gaussian():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 3))
    y = rng.logistic(size=200) < x @ [1.0, -2.0, 0.5]
    kernel, bias = logistic_mode(x, y)
    posterior = bdl.laplace(head(3, kernel, bias, likelihoods.Bernoulli()), x, y)
    design, p = np.c_[x, np.ones(200)], special.expit(x @ kernel[:, 0] + bias)
    precision = design.T * p * (1 - p) @ design + np.eye(4) / posterior.settings["prior_scale"] ** 2
    np.testing.assert_allclose(covariance_of(posterior) @ precision, np.eye(4), atol=1e-4)


def test_a_regression_head_is_not_narrowed_with_the_classifier_beside_it():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layers.Dense(2)(inputs), layers.Dense(1)(inputs)])
    model.layers[-1].set_weights([np.array([[30.0], [0], [0]]), np.array([-30.0])])
    heads = [likelihoods.Normal(0.5), likelihoods.Bernoulli()]
    posterior = bdl.laplace(model, X, (REAL, X[:, 0] > 1), likelihood=heads)
    design = np.c_[X, np.ones(len(X))]
    precision = design.T @ design / 0.25 + np.eye(4) / posterior.settings["prior_scale"] ** 2
    expected = np.kron(np.linalg.inv(precision), np.eye(2))
    np.testing.assert_allclose(covariance_of(posterior)[:8, :8], expected, atol=1e-6)
    assert posterior.settings["spread"] < 1


@pytest.mark.parametrize(("error", "spread"), [(0.1, 1 / 8), (1, 1), (4, 4)])
def test_validation_data_chooses_the_spread_of_the_true_errors(error, spread):
    """Each of 400 weights has one example, and a posterior deviation of 1 at a spread of 1."""
    model = head(400, np.zeros((400, 1)), np.zeros(1), likelihoods.Normal(1.0))
    x, y = np.eye(400), np.random.default_rng(0).normal(size=400) * np.hypot(1, 3 * error)
    options = {
        "layers": [model.weights[0]],
        "prior": bdl.priors.Normal(100),
        "curvature": "diagonal",
    }
    missing = np.where(np.arange(400) % 9, y, np.nan)
    found = bdl.laplace(model, x, y, validation_data=(3 * x, missing, missing == y), **options)
    assert found.settings["spread"] == spread


def test_bad_weights_and_validation_data():
    model = head(3, np.ones((3, 3)), np.zeros(3), likelihoods.Categorical())
    with pytest.raises(ValueError, match="only zeros"):
        bdl.laplace(model, X, LABELS, sample_weight=np.zeros(30))
    with pytest.raises(ValueError, match=r"In `validation_data`: .*range \[0, 3\)"):
        bdl.laplace(model, X, LABELS, validation_data=(X, LABELS + 1))


@pytest.mark.parametrize(
    ("chosen", "curvature", "loss"),
    [
        ("last", "full", likelihoods.Categorical()),
        ("last", "kronecker", "mse"),
        ("all", "full", "mse"),
        ("all", "kronecker", likelihoods.Categorical()),
    ],
)
def test_a_weight_repeats_its_row_and_a_target_of_weight_0_is_not_read(chosen, curvature, loss):
    y = REAL if loss == "mse" else LABELS % 2
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh"), layers.Dense(2)])
    model.compile("sgd", loss)
    counts = np.r_[np.zeros(10, int), np.arange(20) % 4]  # The first batch has nothing to read.
    missing = np.where(counts > 0, y.T, np.nan).T
    options = {
        "layers": chosen,
        "curvature": curvature,
        "prior": PRIOR,
        "batch_size": 10,
        "seed": 0,
    }
    weighted = bdl.laplace(model, X, missing, sample_weight=counts, **options)
    repeated = bdl.laplace(model, X.repeat(counts, 0), y.repeat(counts, 0), **options)
    np.testing.assert_allclose(covariance_of(weighted), covariance_of(repeated), atol=1e-5)
    found, expected = (each.settings["log_evidence"] for each in (weighted, repeated))
    assert found == pytest.approx(expected, rel=1e-5) and weighted.settings["num_data"] == 30


def test_each_output_has_the_noise_and_the_curvature_of_its_own_known_targets():
    model = head(3, np.ones((3, 2)), np.zeros(2), "mse")
    is_known = np.arange(60).reshape(30, 2) % 5 > [0, 2]
    y = np.where(is_known, REAL, np.nan)
    posterior = bdl.laplace(model, iter([(X, y, is_known)]), prior=PRIOR)
    scales = np.array(posterior.likelihood.scale)
    errors = np.nanmean(np.square(y - X.sum(1, keepdims=True)), 0) ** 0.5
    assert scales[0] / scales[1] == pytest.approx(errors[0] / errors[1], rel=1e-5)
    for output, rows in enumerate(is_known.T):
        design = np.c_[X, np.ones(30)][rows] / scales[output]
        expected = np.linalg.inv(design.T @ design + np.eye(4) / 0.49)
        np.testing.assert_allclose(
            covariance_of(posterior)[output::2, output::2], expected, atol=1e-5
        )


def test_the_rows_that_choose_the_spread_are_a_fair_sample_of_those_with_a_target():
    reservoir, rows = Reservoir(["output"], [0]), np.arange(10_000)
    for part in np.array_split(rows, 70):
        reservoir.add(Rows(part, part, part % 2))
    kept = np.concatenate([batch.x for batch in reservoir.batches()])
    assert len(set(kept)) == pytest.approx(1024, abs=1) and (kept % 2).all()
    np.testing.assert_allclose(np.bincount(kept // 2500), 256, atol=45)


def test_rounding_does_not_change_the_draws_of_a_seed():
    model, (x, y), *_ = few_examples()
    options = {"curvature": "kronecker", "prior": PRIOR, "num_draws": 2, "seed": 0}
    first, second = (bdl.laplace(model, x[::step], y[::step], **options) for step in (1, -1))
    np.testing.assert_allclose(first.get_weights(1)[0], second.get_weights(1)[0], atol=1e-3)


def test_an_older_pickle_keeps_its_draws():
    turn = np.array([[0.0, 1.0], [1.0, 0.0]])
    older = object.__new__(BlockPosterior)
    vars(older).update(block=Block([0], np.ones(2), np.ones(2), turn), deviations=np.ones(2))
    noise = np.random.default_rng(0).standard_normal(2)
    np.testing.assert_array_equal(older.draw(np.random.default_rng(0)), noise[::-1])
