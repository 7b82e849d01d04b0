"""On the same scores, MAPIE and crepes give the same answers."""

import crepes
import numpy as np
import pytest
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import SplitConformalRegressor
from mapie.risk_control.fwer_control import control_fwer
from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value
from scipy import special
from sklearn.dummy import DummyRegressor

import tfp_bdl as bdl
from tests.held_out import reading, skewed_data
from tfp_bdl import likelihoods


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_it_agrees_with_mapie_on_the_same_scores(level):
    """For a normal, our score is the size of the standardised residual."""
    rng, posterior = np.random.default_rng(1), reading(likelihoods.Normal(), [2])
    (x, y), (x_new, _) = (skewed_data(rng, rows, 1) for rows in (57, 5))
    zero = DummyRegressor(strategy="constant", constant=0).fit(x, y[:, 0])
    peer = SplitConformalRegressor(zero, level, AbsoluteConformityScore(), prefit=True)
    peer.conformalize(x, (y[:, 0] - x[:, 0]) / np.logaddexp(0, x[:, 1]))
    expected = x_new[:, :1] + peer.predict_interval(x_new)[1][..., 0] * np.logaddexp(
        0, x_new[:, 1:]
    )
    found = np.hstack(bdl.conformalize(posterior, x, y).interval(x_new, level))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("level", [0.75, 0.9])
def test_intervals_by_group_agree_with_crepes(level):
    rng = np.random.default_rng(0)
    (x, y), groups = skewed_data(rng, 301, 1), rng.integers(3, size=301)
    mean, scale = x[:, 0], np.logaddexp(0, x[:, 1])
    peer = crepes.ConformalRegressor().fit(y[:, 0] - mean, sigmas=scale, bins=groups)
    expected = peer.predict_int(mean, sigmas=scale, bins=groups, confidence=level)
    conformal = bdl.conformalize(reading(likelihoods.Normal(), [2]), x, y, groups=groups)
    found = np.hstack(conformal.interval(x, level, groups=groups))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_sets_by_class_agree_with_crepes():
    rng = np.random.default_rng(0)
    x, x_new = rng.normal(size=(2, 400, 3)) + np.array([2, 0, -1])
    y = np.argmax(x + rng.gumbel(size=x.shape), axis=1)
    scores = 1 - special.softmax(x, 1)[np.arange(400), y]
    peer, new = crepes.ConformalClassifier().fit(scores, bins=y), 1 - special.softmax(x_new, 1)
    p_values = [peer.predict_p(new, np.full(400, k), smoothing=False)[:, k] for k in range(3)]
    conformal = bdl.conformalize(reading(likelihoods.Categorical(), [3]), x, y, by_class=True)
    np.testing.assert_array_equal(conformal.sets(x_new, 0.9), np.transpose(p_values) > 0.1 + 1e-9)


def test_abstention_lies_between_mapies_two_procedures():
    """The fallback procedure rejects all that Bonferroni's does, and no uncorrected test fails."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, size=(1000, 1))
    y = logits + rng.logistic(size=logits.shape) > 0
    abstention = bdl.calibrate_abstention(reading(likelihoods.Bernoulli(), [1]), logits, y)
    doubts, is_wrong = special.expit(-np.abs(logits[:, 0])), ((logits > 0) != y)[:, 0]
    proposes = np.arange(1000) % 10 == 9
    candidates = np.append(np.sort(doubts[proposes]) * 1.0001, 1)
    below = doubts[~proposes] < candidates[:, np.newaxis]
    counts = np.maximum(below.sum(1), 1)
    rates = ((below & is_wrong[~proposes]).sum(1) - 1e-9).clip(0) / counts
    p_values = compute_hoeffding_bentkus_p_value(rates, counts, 0.08, binary=True)[:, 0]
    found = abstention.threshold(0.08, 0.9).doubt
    starts = [100, 50, 25, 12, 6, 3]
    assert candidates[starts][control_fwer(p_values[starts], 0.1, "bonferroni")].max() < found
    assert candidates[control_fwer(p_values, 0.1, "bonferroni")].max() < found
    assert p_values[np.argmin(np.abs(candidates - found))] <= 0.1
