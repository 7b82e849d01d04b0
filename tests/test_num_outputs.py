"""The width of the last layer that a likelihood needs."""

import numpy as np
import pytest

from tests.backends import only_tensorflow, tf, tfd
from tfp_bdl import likelihoods as lk
from tfp_bdl.likelihoods import num_outputs

ONE = np.array([1.0, 3.0, 2.0, 1.0])
THREE = np.c_[ONE, ONE + 1, ONE + 2]
PAIRS = np.c_[ONE, [1, 0, 1, 1]]


@pytest.mark.parametrize(
    ("likelihood", "y", "width"),
    [
        (lk.Normal(), ONE, 2),
        (lk.Laplace(1.0), ONE[:, None], 1),
        (lk.StudentT(), THREE, 6),
        (lk.LogNormal([1, 2, 3]), THREE, 3),
        (lk.NormalMixture(), ONE, 15),
        (lk.NormalMixture(2), THREE, 18),
        (lk.Poisson(), THREE, 3),
        (lk.NegativeBinomial(), ONE, 2),
        (lk.NegativeBinomial(0.5), ONE, 1),
        (lk.MultivariateNormal(), THREE, 9),
        (lk.MultivariateNormal(np.eye(3)), THREE, 3),
        (lk.Bernoulli(), THREE > 2, 3),
        (lk.Categorical(), ONE, 4),
        (lk.Categorical(), 0 * ONE, 2),
        (lk.Categorical(), np.eye(5)[[0, 1]], 5),
        (lk.Ordinal(), ONE[:, None], 4),
        (lk.Ordinal([0, 1, 2]), ONE, 1),
        (lk.ZeroInflated(lk.NegativeBinomial()), THREE, 7),
        (lk.Censored(lk.LogNormal()), PAIRS, 2),
        (lk.Tempered(lk.Censored(lk.ZeroInflated(lk.Normal())), 2), np.stack([PAIRS] * 3, 1), 7),
    ],
)
def test_a_built_in_likelihood_scores_outputs_of_its_width(likelihood, y, width):
    assert num_outputs(likelihood, y) == width
    assert np.isfinite(likelihood(y, np.zeros((len(y), width))))


def own(distribution):
    methods = {"distribution": lambda _, outputs: distribution(outputs)}
    return type("Own", (lk.Likelihood,), methods)()


def mixture(logits, means, raw):
    return tfd.MixtureSameFamily(tfd.Categorical(logits), tfd.Normal(means, tf.exp(raw)))


@only_tensorflow
@pytest.mark.parametrize(
    ("likelihood", "y", "width"),
    [
        (own(lambda o: tfd.Gamma(tf.exp(o[..., 0]), tf.exp(o[..., 1]))), ONE, 2),
        (own(lambda o: tfd.StudentT(4.0, o, 0.1)), THREE, 3),
        (own(lambda o: mixture(o[..., :2], o[..., 2:4], o[..., 4:])), ONE, 6),
        (own(lambda o: tfd.Categorical(o)), ONE, 4),
        (lk.Censored(type("Sub", (lk.Normal,), {})()), PAIRS, 2),
    ],
)
def test_the_width_of_a_users_likelihood_is_found_by_trial(likelihood, y, width):
    assert num_outputs(likelihood, y) == width


@only_tensorflow
def test_a_width_that_cannot_be_told_is_refused():
    with pytest.raises(ValueError, match=r"any of \[6, 9, 12\]"):
        num_outputs(own(lambda o: mixture(*tf.split(o, 3, -1))), ONE)
    with pytest.raises(ValueError, match="none up to"):
        num_outputs(lk.Likelihood(), ONE)
    with pytest.raises(ValueError, match="is_observed"):
        num_outputs(lk.Censored(lk.Normal()), ONE)
