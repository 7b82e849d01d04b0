import re

import numpy as np
import pytest
from scipy import special

import tfp_bdl as bdl
from tests.held_out import reading
from tfp_bdl import likelihoods

SPLITS = 1000
GRID = (np.arange(10_000) + 0.5) / 10_000


def risks(threshold, doubts, error_rates):
    """The exact error rate among the answered, and their share, for inputs uniform on `GRID`."""
    counts = np.searchsorted(doubts, threshold.doubt)
    return np.append(0, np.cumsum(error_rates))[counts] / np.maximum(counts, 1), counts / len(GRID)


@pytest.mark.parametrize(
    ("error_rate", "least_share"),
    [
        (lambda u: 0.4 * u**2, 0.68),  # The most that is safe is 0.87.
        (lambda u: 0.101 + 0 * u, 0),
        (lambda u: np.where(u < 0.1, 0.3, 0.02), 0.99),
    ],
    ids=["rising", "just unsafe", "surest are worst"],
)
def test_a_classifiers_risk_is_seldom_exceeded(error_rate, least_share):
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Bernoulli(), [SPLITS])
    u = rng.random((1000, SPLITS))
    y = rng.random(u.shape) > error_rate(u)
    abstention = bdl.calibrate_abstention(posterior, special.logit(1 - u / 100), y)
    risk, share = risks(abstention.threshold(0.1, 0.8), GRID / 100, error_rate(GRID))
    assert np.mean(risk > 0.1) <= 0.2 and share.mean() >= least_share


def test_a_regressions_risk_is_seldom_exceeded_under_a_wrong_likelihood():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Normal(), [2 * SPLITS])
    scale = rng.random((1000, SPLITS))
    x = np.hstack([np.zeros_like(scale), np.log(np.expm1(scale))])
    abstention = bdl.calibrate_abstention(posterior, x, rng.laplace(0, 5 * scale), tolerance=2)
    risk, share = risks(abstention.threshold(0.2, 0.9), GRID, np.exp(-2 / (5 * GRID)))
    assert 0 < np.mean(risk > 0.2) <= 0.1 and share.mean() > 0.4  # The most that is safe is 0.49.


def test_the_decisions_follow_the_threshold():
    rng = np.random.default_rng(0)
    x = 3 * rng.normal(size=(1000, 4))
    y = np.argmax(x + rng.gumbel(size=x.shape), axis=1)
    abstention = bdl.calibrate_abstention(reading(likelihoods.Categorical(), [4]), x, y)
    (answer, abstain), threshold = abstention.decide(x, 0.1), abstention.threshold(0.1)
    np.testing.assert_array_equal(answer, x.argmax(axis=1))
    np.testing.assert_array_equal(abstain, 1 - special.softmax(x, 1).max(1) >= threshold.doubt)
    assert threshold.share_answered == pytest.approx(1 - abstain.mean(), abs=0.02)
    assert threshold.error_rate == pytest.approx(np.mean((answer != y)[~abstain]), abs=0.01)
    assert not abstention.decide(x, 0.5).abstain.any()
    with pytest.raises(ValueError, match="1000 held-out examples support no") as refusal:
        abstention.decide(x, 0.001)
    least = float(re.search(r"below ([\d.]+)\.", str(refusal.value))[1])
    assert abstention.threshold(least).share_answered > 0


def test_a_tolerance_is_for_regressions():
    x, normal = np.zeros((20, 2)), reading(likelihoods.Normal(1.0), [2])
    for tolerance in (None, 0, [1, 2, 3], {"other": 1}):
        with pytest.raises(ValueError, match="`tolerance` must be the largest error"):
            bdl.calibrate_abstention(normal, x, x, tolerance=tolerance)
    with pytest.raises(ValueError, match="None for a classifier"):
        bdl.calibrate_abstention(reading(likelihoods.Bernoulli(), [2]), x, x, tolerance=1)
    abstain = bdl.calibrate_abstention(normal, x, x + 1, tolerance=[2, 0.5]).decide(x, 0.3).abstain
    assert abstain.mean(axis=0).tolist() == [0, 1]
