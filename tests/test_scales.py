"""A noise scale for each target, and a floor under a learned one."""

import numpy as np
import pytest
from scipy import stats

from tfp_bdl import Prediction, likelihoods

FAMILIES = {
    likelihoods.Normal: stats.norm,
    likelihoods.Laplace: stats.laplace,
    likelihoods.StudentT: lambda *parameters: stats.t(8, *parameters),
}
MEANS, Y = np.array([[1.0, -2.0]]), np.array([[1.2, 0.0]])


def assert_predicts(likelihood, outputs, exact):
    copy = type(likelihood).from_config(likelihood.get_config())
    prediction = Prediction(outputs[np.newaxis], copy)
    np.testing.assert_allclose(prediction.log_prob(Y), exact.logpdf(Y).sum(-1), 1e-5)
    np.testing.assert_allclose(prediction.stddev(), exact.std(), 1e-5)
    np.testing.assert_allclose(prediction.interval(0.9), exact.interval(0.9), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_target_has_its_own_scale(family):
    assert_predicts(family(np.array([0.1, 3.0])), MEANS, FAMILIES[family](MEANS, [0.1, 3.0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_learned_scale_stays_above_its_floor(family):
    exact = FAMILIES[family](MEANS, [0.1, 0.5 + np.log(2)])
    assert_predicts(family(min_scale=[0.1, 0.5]), np.c_[MEANS, -50.0, 0.0], exact)


def test_scales_that_do_not_suit_the_targets_are_refused():
    with pytest.raises(ValueError, match="one for each of the 1 targets"):
        likelihoods.Normal([1.0, 2.0]).log_prob([[0.0]], [[0.0]])
    with pytest.raises(ValueError, match="positive"):
        likelihoods.Normal([1.0, 0.0])
    with pytest.raises(ValueError, match="0 if `scale` is given"):
        likelihoods.Normal(1.0, min_scale=0.1)
