"""The default network. `python -m benchmarks.sklearn_checks` runs all of scikit-learn's checks."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import tfp_bdl as bdl
from tests import backends, problems
from tfp_bdl._posterior import draws_of

SERVE = """
import os, pickle, sys
import numpy as np, tensorflow as tf

os.chdir(sys.argv[1])
columns = {name: np.array(each) for name, each in pickle.load(open("rows.pickle", "rb")).items()}
served = tf.saved_model.load("rents")
np.savez("answer.npz", **served.serve(columns))
assert "tfp_bdl" not in sys.modules
"""
RATES = {"centre": 20.0, "harbour": 15.0, "hills": 10.0}


def flats(size, seed):
    """A table, its rents, and their exact distribution."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"area (m²)": rng.uniform(20, 140, size), "class": rng.normal(size=size)})
    table["district"] = rng.choice(list(RATES), size)
    table["street"] = [f"street {i}" for i in rng.integers(40, size=size)]
    table["floor"] = pd.Series(rng.integers(5, size=size), dtype="Int64").mask(
        rng.random(size) < 0.2
    )
    table["let"] = np.datetime64("2024-01-01") + rng.integers(0, 60, size)
    median = table["area (m²)"] * table["district"].map(RATES) + 300 * table["floor"].isna()
    exact = stats.lognorm(0.1, scale=median.to_numpy(float))
    return table, exact.rvs(random_state=rng), exact


TABLE, RENTS, _ = flats(1000, 0)
NEW, NEW_RENTS, EXACT = flats(600, 1)


@pytest.fixture(scope="module")
def regressor():
    return bdl.sklearn.BayesianRegressor(chains=2, epochs=2000, random_state=0).fit(TABLE, RENTS)


def test_the_prediction_is_near_the_exact_distribution(regressor):
    prediction = regressor.predict_distribution(NEW)
    errors = (prediction.mean()[:, 0] - EXACT.mean()) / EXACT.std()
    assert np.sqrt(np.mean(errors**2)) < 0.35
    assert 0.92 < np.median(prediction.stddev()[:, 0] / EXACT.std()) < 1.15
    low, high = regressor.predict_interval(NEW)
    assert 0.88 < np.mean(EXACT.cdf(high) - EXACT.cdf(low)) < 0.925
    np.testing.assert_allclose(regressor.predict(NEW), prediction.mean()[:, 0], 1e-5)
    assert regressor.posterior_.settings["temperature"] == 1


def test_unfitted():
    with pytest.raises(NotFittedError):
        bdl.sklearn.BayesianRegressor().predict_distribution(NEW)


def test_a_useless_column_is_switched_off(regressor):
    changes = regressor.predict(NEW.assign(**{"class": -NEW["class"]})) - regressor.predict(NEW)
    assert np.std(changes / EXACT.std()) < 0.16


@pytest.mark.parametrize(
    "change", [{"district": "island"}, {"area (m²)": None}, {"area (m²)": 170}]
)
def test_what_training_never_had_widens_the_prediction(regressor, change):
    known, unknown = map(regressor.predict_distribution, (NEW[:50], NEW[:50].assign(**change)))
    assert np.median(unknown.epistemic() / known.epistemic()) > 9


def test_the_weights_of_an_unseen_level_follow_the_prior(regressor):
    draws = draws_of(regressor.posterior_)
    network = draws.functions[0].model.network
    row = max(i for i, group in enumerate(network.features.groups()) if group[0] == "levels")
    position = [id(each) for each in draws.functions[0].variables].index(id(network.kernel))
    kernels = np.array([draw.weights()[position] for draw in draws])
    standard = kernels[:, row] / kernels.std(axis=(1, 2))[:, None]
    assert 0.8 < standard.var() < 1.2
    assert standard.var(axis=0).mean() > 0.7  # They move, and are not merely spread at the start.


def test_the_posterior_takes_raw_tables_everywhere(regressor, tmp_path):
    posterior, shuffled = regressor.posterior_[::8], NEW[NEW.columns[::-1]].assign(other="ignored")
    scores = posterior.evaluate(shuffled, NEW_RENTS, verbose=0)
    assert scores["rmse"] < 1.2 * np.sqrt(EXACT.var().mean())
    posterior.save(tmp_path)
    assert bdl.Posterior.load(tmp_path).evaluate(NEW, NEW_RENTS, verbose=0) == pytest.approx(scores)
    low, high = bdl.conformalize(posterior, NEW, NEW_RENTS).interval(shuffled, level=0.8)
    assert np.mean((low[:, 0] < NEW_RENTS) & (high[:, 0] > NEW_RENTS)) == pytest.approx(0.8, 0.02)
    assert "worse" not in str(bdl.diagnostics.summary(posterior, NEW, NEW_RENTS).findings)


def test_a_pickle_predicts_the_same_and_a_row_is_the_same_alone(regressor):
    loaded = pickle.loads(pickle.dumps(regressor))
    np.testing.assert_allclose(loaded.predict(NEW[7:8]), regressor.predict(NEW)[7:8], 1e-12)
    assert list(loaded.feature_names_in_) == list(TABLE)


def awkward_rows():
    rows = NEW[:4].assign(district=["hills", "island", None, "centre"], floor=[1, None, 2, 99])
    return rows.assign(let=rows["let"].mask([False, False, False, True]))


def summaries(estimator, rows):
    prediction = estimator.predict_distribution(rows)
    low, high = prediction.interval(0.9)
    return {"mean": prediction.mean(), "stddev": prediction.stddev(), "low": low, "high": high}


def test_the_served_model_takes_frames_and_dicts_and_is_saved(regressor, tmp_path):
    rows, served = awkward_rows(), regressor.as_model()
    served.save(tmp_path / "rents.keras")
    loaded = keras.saving.load_model(tmp_path / "rents.keras")
    answers = (
        served({name: rows[name].to_numpy() for name in rows}),
        loaded.predict(rows, verbose=0),
    )
    for name, wanted in summaries(regressor, rows).items():
        for answer in answers:
            np.testing.assert_allclose(answer[name], wanted, 1e-3)


@pytest.mark.slow
@backends.only_tensorflow
def test_the_export_answers_raw_columns_without_this_package(regressor, tmp_path):
    regressor.as_model().export(tmp_path / "rents", verbose=False)
    rows = awkward_rows()
    seconds = (rows["let"] - pd.Timestamp(0)).dt.total_seconds()
    columns = rows.assign(let=seconds).fillna({"district": ""}).to_dict("list")
    (tmp_path / "rows.pickle").write_bytes(pickle.dumps(columns))
    result = problems.run_python(SERVE, tmp_path)
    assert result.returncode == 0, result.stderr
    with np.load(tmp_path / "answer.npz") as answer:
        for name, wanted in summaries(regressor, rows).items():
            np.testing.assert_allclose(answer[name], wanted, 1e-3)


def test_ordered_classes_keep_sorted_labels_and_an_array_is_served_as_one():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (400, 1))
    grades = pd.cut(
        3 * x[:, 0] + rng.logistic(size=400), [-99, -3, 3, 99], labels=["low", "mid", "high"]
    )
    options = {
        "chains": 1,
        "epochs": 1000,
        "likelihood": bdl.likelihoods.Ordinal(),
        "random_state": 0,
    }
    classifier = bdl.sklearn.BayesianClassifier(**options).fit(x, pd.Series(grades))
    assert classifier.classes_.tolist() == ["high", "low", "mid"]
    new = np.float32([[-2], [0], [1]])
    below = stats.logistic.cdf([-3, 3] - 3 * new)
    exact = np.c_[1 - below[:, 1], below[:, 0], below[:, 1] - below[:, 0]]
    np.testing.assert_allclose(classifier.predict_proba(new), exact, atol=0.12)
    served = pickle.loads(pickle.dumps(classifier)).as_model()(keras.ops.array(new))
    np.testing.assert_allclose(served["mean"], classifier.predict_proba(new), atol=1e-5)
    with pytest.raises(ValueError, match="in no order"):
        classifier.fit(x, np.asarray(grades))


def test_minibatch_chains_on_levels_alone_know_a_small_noise_and_exact_zeros():
    rng = np.random.default_rng(0)
    table = {"shop": rng.choice([*"ab"], 600)}
    sales = rng.normal(np.where(table["shop"] == "a", 100, 5000), 50)
    sales[(table["shop"] == "a") & (rng.random(600) < 0.5)] = 0
    options = {"chains": 2, "epochs": 600, "batch_size": 200, "random_state": 0}
    regressor = bdl.sklearn.BayesianRegressor(**options).fit(table, sales)
    assert min(regressor.posterior_.steps) > 0.75 * 1800
    prediction = regressor.predict_distribution({"shop": ["a", "b"]})
    assert np.mean(prediction.sample(2000, seed=0)[:, 0] == 0) == pytest.approx(0.5, abs=0.07)
    np.testing.assert_allclose(prediction.mean()[:, 0], [50, 5000], 0.025, 15)
    np.testing.assert_allclose(np.diff(prediction[1].interval(0.68), axis=0), 100, rtol=0.15)
    assert prediction[0].stddev() == pytest.approx(61, rel=0.25)


@pytest.mark.slow
def test_a_grid_search_over_worker_processes():
    options = {"chains": 1, "epochs": 1000, "random_state": 0}
    grid = {"prior": ["auto", bdl.priors.Normal(1e-3)]}
    search = GridSearchCV(
        bdl.sklearn.BayesianClassifier(**options),
        grid,
        cv=[(range(500), range(500, 1000))],
        n_jobs=2,
        refit=False,
    )
    scores = search.fit(TABLE, np.where(RENTS > 1200, "dear", "cheap")).cv_results_[
        "mean_test_score"
    ]
    assert scores[0] > 0.88 > 0.6 > scores[1]


@pytest.mark.parametrize(
    ("y", "weights", "message"),
    [
        (np.r_[RENTS[1:], np.nan], None, "must not be missing.*position 999"),
        (TABLE["district"], None, "must be numbers"),
        (np.r_[RENTS[1:], 1e9], None, r"so far from the others.*\[1000000000.0\]"),
        (RENTS, np.full(1000, 0.001), "Divide the weights by their mean"),
        (RENTS[1:], None, "inconsistent numbers of samples"),
        (RENTS, -np.ones(1000), "must not be negative"),
        (1e12 + RENTS, None, "Subtract their training mean"),
    ],
)
def test_bad_targets(y, weights, message):
    with pytest.raises(ValueError, match=message):
        bdl.sklearn.BayesianRegressor().fit(TABLE, y, weights)
