"""The estimators with a `model` of the user's, which has exact answers if it is linear."""

import copy
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils import estimator_checks

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._data import ENCODED
from tfp_bdl.sklearn import _base

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"grams": RNG.normal(5e4, 1e4, 200), "metres": RNG.normal(0, 1e-3, 200)})
PRICE = 1e6 + FRAME["grams"] / 20 + 3e5 * FRAME["metres"] + RNG.normal(0, 400, 200)


def linear(num_features, num_outputs):
    return keras.Sequential([keras.Input((num_features,)), keras.layers.Dense(num_outputs)])


def squashed(num_features, num_outputs):
    return keras.Sequential([keras.layers.Dense(num_outputs, "tanh")])


@pytest.fixture(scope="module")
def regressor():
    options = {"likelihood": bdl.likelihoods.Normal(400.0), "prior": bdl.priors.Normal(100.0)}
    return bdl.sklearn.BayesianRegressor(linear, random_state=0, **options).fit(FRAME, PRICE)


def test_a_linear_model_has_the_exact_answer_in_the_targets_units(regressor):
    new = pd.DataFrame({"grams": [5e4, 2e5], "metres": [0, 1e-2]})
    design, query = (np.column_stack([f / [1e4, 1e-3], np.ones(len(f))]) for f in (FRAME, new))
    covariance = 400**2 * np.linalg.inv(design.T @ design)
    exact_mean = query @ np.linalg.lstsq(design, PRICE)[0]
    exact_stddev = np.sqrt(400**2 + np.sum(query @ covariance * query, axis=1))
    assert exact_stddev[1] > 1.5 * exact_stddev[0]

    mean, stddev = regressor.predict(new, return_std=True)
    np.testing.assert_allclose((mean - exact_mean) / exact_stddev, 0, atol=0.1)
    np.testing.assert_allclose(stddev, exact_stddev, rtol=0.08)
    low, high = regressor.predict_interval(new, level=0.8)
    np.testing.assert_allclose([mean - low, high - mean], [1.2816 * exact_stddev] * 2, rtol=0.1)


def test_columns_are_matched_and_a_pickle_predicts_the_same(regressor):
    np.testing.assert_array_equal(regressor.predict(FRAME.iloc[:, ::-1]), regressor.predict(FRAME))
    with pytest.raises(ValueError, match="'grams' must have no missing value"):
        regressor.predict(FRAME.assign(grams=np.nan))
    alone = [regressor.predict(FRAME[i : i + 1])[0] for i in range(3)]
    np.testing.assert_allclose(alone, regressor.predict(FRAME)[:3], rtol=0, atol=1e-6)
    loaded = pickle.loads(pickle.dumps(regressor))
    np.testing.assert_array_equal(loaded.predict(FRAME, True), regressor.predict(FRAME, True))
    assert loaded.posterior_.settings == regressor.posterior_.settings


def test_neither_a_changed_model_nor_a_failed_fit_predicts_wrongly(regressor):
    changed = copy.copy(regressor).set_params(model=squashed)
    with pytest.raises(ValueError, match=r"activation=.linear. became .tanh."):
        pickle.loads(pickle.dumps(changed))
    with pytest.raises(ValueError, match="`epochs`"):
        changed.set_params(epochs=1).fit(FRAME, 100 * PRICE)
    with pytest.raises(NotFittedError):
        changed.predict(FRAME)


def test_string_labels_in_a_pipeline_under_cross_validation():
    labels = np.where(FRAME["metres"].abs() > 7e-4, "far", "near")
    classifier = bdl.sklearn.BayesianClassifier(linear, chains=1, epochs=700, random_state=0)
    pipeline, halves = (
        make_pipeline(PolynomialFeatures(2), classifier),
        [np.split(np.arange(200), 2)],
    )
    assert cross_val_score(pipeline, FRAME, labels, cv=halves, scoring="neg_log_loss") > -0.3


GROUPS = pd.DataFrame({"shop": np.repeat(["a", "b"], 150)})
FLAT = {"prior": bdl.priors.Normal(10.0), "chains": 2, "epochs": 3000, "random_state": 0}


def by_group(values):
    return np.reshape(values, (2, 150, -1))


def test_weights_that_are_not_whole_count_rows_for_each_of_several_targets():
    y = pd.DataFrame(RNG.normal([1e4, 0], [300, 0.02], (300, 2)), columns=["pence", "tonnes"])
    weights = np.r_[0, RNG.uniform(0.1, 0.5, 299)]
    y.iloc[0] = np.nan
    likelihood = bdl.likelihoods.Normal([300, 0.02])
    fitted = bdl.sklearn.BayesianRegressor(linear, likelihood=likelihood, **FLAT)
    prediction = fitted.fit(GROUPS, y, weights).predict_distribution({"shop": ["a", "b"]})
    totals = by_group(weights).sum(1)
    means = (by_group(weights) * by_group(y.fillna(0).to_numpy())).sum(1) / totals
    variances = np.square([300, 0.02]) / totals
    np.testing.assert_allclose((prediction.mean() - means) / np.sqrt(variances), 0, atol=0.35)
    np.testing.assert_allclose(prediction.epistemic(), variances, rtol=0.35)
    assert fitted.predict(GROUPS).shape == (300, 2)
    assert np.array_equal(prediction.log_prob(y[1:3]), prediction.log_prob(y.iloc[1:3, ::-1]))


def test_counts_have_the_exact_rates():
    counts = RNG.poisson(np.repeat([3, 900], 150))
    fitted = bdl.sklearn.BayesianRegressor(linear, likelihood=bdl.likelihoods.Poisson(), **FLAT)
    prediction = fitted.fit(GROUPS, counts).predict_distribution({"shop": ["a", "b"]})
    rates = by_group(counts).mean(1)
    np.testing.assert_allclose((prediction.mean() - rates) / np.sqrt(rates / 150), 0, atol=0.35)
    np.testing.assert_allclose(prediction.epistemic(), rates / 150, rtol=0.35)


def test_censored_positive_targets_are_predicted_uncensored():
    days = RNG.lognormal(np.log(np.repeat([300, 900], 150)), 0.5)
    likelihood = bdl.likelihoods.Censored(bdl.likelihoods.LogNormal())
    fitted = bdl.sklearn.BayesianRegressor(linear, likelihood=likelihood, **FLAT)
    y = np.c_[np.minimum(days, 1000), days < 1000]
    assert fitted.fit(GROUPS, y).score(GROUPS, y) > fitted.score(GROUPS[::-1], y) + 1
    ends = fitted.predict_interval({"shop": ["a", "b"]}, level=0.68)
    np.testing.assert_allclose(ends, np.outer(np.exp([-0.5, 0.5]), [300, 900]), rtol=0.15)


def test_the_repr_gives_the_options_that_were_set():
    estimator = bdl.sklearn.BayesianRegressor(likelihood=bdl.likelihoods.Normal(2.0), chains=2)
    assert repr(estimator) == "BayesianRegressor(chains=2, likelihood=Normal(scale=2.0))"


@pytest.mark.parametrize("name", bdl.sklearn.__all__)
@pytest.mark.parametrize(
    "check",
    [
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "estimators_unfitted",
        "estimators_empty_data_messages",
        "complex_data",
        "fit1d",
        "get_params_invariance",
        "set_params",
    ],
)
def test_the_checks_that_need_no_run(name, check):
    getattr(estimator_checks, f"check_{check}")(name, getattr(bdl.sklearn, name)())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": problems.dense()}, TypeError, "a function of"),
        ({"model": lambda inputs, _: linear(inputs, 4)}, ValueError, "`num_outputs=2` outputs"),
        ({"likelihood": bdl.likelihoods.Ordinal()}, TypeError, "`BayesianClassifier` takes"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        bdl.sklearn.BayesianRegressor(**options).fit(FRAME, PRICE)


def test_a_rare_level_stays_an_input_of_1_and_rows_are_predicted_a_batch_at_a_time(monkeypatch):
    def predict_draws(posterior, x, **options):
        seen.append(x[ENCODED])
        return original(posterior, x, **options)

    x = np.c_[FRAME["grams"], np.arange(200) == 0]
    classifier = bdl.sklearn.BayesianClassifier(linear, chains=1, epochs=100, random_state=0)
    classifier.fit(x, PRICE.median() < PRICE)
    seen, original = [], bdl.Posterior.predict_draws
    monkeypatch.setattr(bdl.Posterior, "predict_draws", predict_draws)
    monkeypatch.setattr(_base, "_MOST_OUTPUTS", 1024 * 2 * len(classifier.posterior_))
    probabilities = classifier.predict_proba(np.tile(x, (15, 1)))
    np.testing.assert_array_equal(probabilities[:200], probabilities[-200:])
    assert max(map(len, seen)) <= 1024
    assert set(seen[0][:, 1]) == {0, 1}
