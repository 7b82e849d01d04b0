import numpy as np
import pytest
from scipy import special

import tfp_bdl as bdl
from tests import synthetic
from tfp_bdl import likelihoods
from tfp_bdl.diagnostics import scale_temperature

RNG = np.random.default_rng(0)
X, KERNEL = RNG.normal(size=(6000, 8)), RNG.normal(size=(8, 2))
OUTPUTS = X @ KERNEL


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (
            likelihoods.Categorical(),
            np.eye(2)[np.argmax(OUTPUTS / 3 + RNG.gumbel(size=(6000, 2)), 1)],
        ),
        (likelihoods.Bernoulli(), RNG.random((6000, 2)) < special.expit(OUTPUTS / 3)),
        (likelihoods.Normal(0.5), RNG.normal(OUTPUTS, 0.5 * 3**0.5)),
        (likelihoods.Laplace(0.5), RNG.laplace(OUTPUTS, 0.5 * 3)),
        (likelihoods.StudentT(0.5), OUTPUTS + 0.5 * 3**0.5 * RNG.standard_t(8, (6000, 2))),
    ],
)
def test_the_true_temperature_is_found_and_saved(likelihood, y, tmp_path):
    posterior = synthetic.posterior([KERNEL], likelihood)
    scaled = scale_temperature(posterior, X, y, batch_size=6000)
    assert scaled.likelihood.temperature == pytest.approx(3, rel=0.06)
    scaled.save(tmp_path)
    loaded = bdl.Posterior.load(tmp_path)
    assert repr(loaded.merge(scaled).likelihood) == repr(scaled.likelihood)
    assert loaded.evaluate(X[:200], y[:200])["nll"] < posterior.evaluate(X[:200], y[:200])["nll"]


def test_the_draws_own_spread_counts_and_scaling_twice_changes_nothing():
    posterior, rng = synthetic.posterior([KERNEL + 0.1, KERNEL - 0.1]), np.random.default_rng(1)
    picked = rng.choice([-0.1, 0.1], (6000, 1)) * X.sum(axis=1, keepdims=True)
    y = rng.normal(OUTPUTS + picked, 0.2)
    once = scale_temperature(posterior, X, y, batch_size=6000)
    assert once.likelihood.temperature == pytest.approx(0.04, rel=0.06)
    twice = scale_temperature(once, X, y, batch_size=6000)
    assert repr(twice.likelihood) == repr(once.likelihood)


def test_data_that_cannot_set_it_and_likelihoods_that_have_none():
    posterior = synthetic.posterior([KERNEL], likelihoods.Categorical())
    with pytest.raises(ValueError, match="end of that search"):
        scale_temperature(posterior, X[:20], OUTPUTS[:20].argmax(axis=1))
    with pytest.raises(ValueError, match="`y` must be given"):
        scale_temperature(posterior, X[:20])
    with pytest.raises(TypeError, match=r"to be tempered.*Poisson\(\)"):
        scale_temperature(posterior.with_likelihood(likelihoods.Poisson()), X[:2], np.eye(2))
    with pytest.raises(TypeError, match="`likelihood`"):
        likelihoods.Tempered("mse", 2.0)
