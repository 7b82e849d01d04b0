import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from scipy import special

import tfp_bdl as bdl
from tfp_bdl import metrics

rng = np.random.default_rng(0)
LOGITS = rng.normal(size=(3, 200, 7)) * 2
PROBABILITIES = special.softmax(LOGITS, -1).mean(axis=0)
LABELS = rng.integers(7, size=200)
PREDICTION = bdl.Prediction(LOGITS, bdl.likelihoods.Categorical())


@pytest.mark.parametrize("prediction", [PREDICTION, PROBABILITIES])
@pytest.mark.parametrize("y", [LABELS, LABELS[:, None], np.eye(7)[LABELS], LABELS.tolist()])
def test_agree_with_scikit_learn(prediction, y):
    theirs = sklearn.metrics
    assert metrics.nll(prediction, y) == pytest.approx(theirs.log_loss(LABELS, PROBABILITIES))
    assert metrics.accuracy(prediction, y) == (PROBABILITIES.argmax(1) == LABELS).mean()
    top_3 = theirs.top_k_accuracy_score(LABELS, PROBABILITIES, k=3)
    assert metrics.top_k_accuracy(prediction, y, k=3) == top_3
    brier = np.square(PROBABILITIES - np.eye(7)[LABELS]).sum(1).mean()
    assert metrics.brier_score(prediction, y) == pytest.approx(brier)


def test_calibration_error_by_hand():
    probabilities, y = [0.9, 0.9, 0.1, 0.65], [1, 0, 0, 1]
    expected = 0.75 * (0.9 - 2 / 3) + 0.25 * 0.35
    assert metrics.calibration_error(probabilities, y) == pytest.approx(expected)
    assert metrics.calibration_error(probabilities, y, num_bins=1) == pytest.approx(0.0875)
    assert metrics.brier_score(probabilities, y) == pytest.approx((0.83 + 0.35**2) / 4)


def test_a_tie_is_not_a_hit_for_everyone():
    assert metrics.accuracy(np.full((4, 4), 0.25), [0, 1, 2, 3]) == 0.25


def test_entropy_and_mutual_information_of_draws_that_disagree():
    prediction = bdl.Prediction([[[40.0, 0]], [[0, 40.0]]], bdl.likelihoods.Categorical())
    np.testing.assert_allclose(metrics.entropy(prediction), [np.log(2)])
    np.testing.assert_allclose(metrics.mutual_information(prediction), [np.log(2)])


@pytest.mark.parametrize("score", ["entropy", "epistemic"])
def test_auroc(score):
    unfamiliar = bdl.Prediction(LOGITS[:, :50] * 0.8, bdl.likelihoods.Categorical())
    read = metrics.entropy if score == "entropy" else metrics.mutual_information
    values = np.concatenate([read(PREDICTION), read(unfamiliar)])
    expected = sklearn.metrics.roc_auc_score(np.arange(250) >= 200, values)
    assert metrics.ood_auroc(PREDICTION, unfamiliar, score) == pytest.approx(expected)


@pytest.mark.parametrize("likelihood", [bdl.likelihoods.Normal(0.5), bdl.likelihoods.Poisson()])
def test_regression_scores_agree_with_the_prediction(likelihood):
    prediction = bdl.Prediction(LOGITS[..., :1], likelihood)
    lower, upper = (end[:, 0] for end in prediction.interval(0.8))
    inside = (lower <= LABELS) & (upper >= LABELS)
    assert metrics.interval_coverage(prediction, LABELS, 0.8) == inside.mean()
    rmse = np.sqrt(np.mean((prediction.mean()[:, 0] - LABELS) ** 2))
    assert metrics.rmse(prediction, LABELS) == pytest.approx(rmse)


@pytest.mark.parametrize(
    ("likelihood", "scores"),
    [
        (bdl.likelihoods.Normal(1.0), [metrics.nll, metrics.rmse, metrics.interval_coverage]),
        (bdl.likelihoods.Bernoulli(), [metrics.nll, metrics.accuracy, metrics.brier_score]),
    ],
    ids=["regression", "labels"],
)
def test_a_frames_columns_are_matched_to_those_of_training(likelihood, scores):
    x, y = np.ones((4, 1)), pd.DataFrame({"a": [1.0, 1, 1, 0], "b": [0.0, 0, 0, 0]})
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.array([[1.0, -2.0]])])
    prediction = bdl.laplace(model, x, y, likelihood=likelihood, num_draws=4, seed=0).predict(x)
    weights = pd.DataFrame({"a": [1, 2, 3, 4], "b": [1, 0, 0, 0]})
    for score in scores:
        expected = score(prediction, y.to_numpy(), sample_weight=weights.to_numpy())
        assert score(prediction, y[["b", "a"]], sample_weight=weights[["b", "a"]]) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.accuracy(LOGITS[0], LABELS), "probabilities"),
        (lambda: metrics.accuracy(PREDICTION, LABELS[1:]), "y.shape"),
        (lambda: metrics.accuracy(PREDICTION, LABELS + 1), "Received: 7"),
        (lambda: metrics.rmse(PREDICTION, LABELS), "regression"),
        (lambda: metrics.mutual_information(PROBABILITIES), "`Prediction`"),
        (lambda: metrics.ood_auroc(PREDICTION, PREDICTION, "odd"), "score='odd'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
