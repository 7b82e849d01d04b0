"""The VSGD rules against the paper's equations, written out in its own symbols."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.backends import tf
from tfp_bdl._rules import vsgd

GRADIENTS = np.random.default_rng(0).normal(0.5, size=(12, 4)) * [1e-4, 1e-2, 1, 1e2]
strengths = st.floats(-10, 1).map(lambda exponent: 10**exponent)
ratios = st.floats(0.1, 100)
kappas = st.floats(0.51, 1)


def run(rule, state, gradients, **settings):
    """Each step's direction, and the last state."""
    state = type(state)(*(tf.constant(value, tf.float64) for value in state))
    directions = []
    for count, gradient in enumerate(gradients, start=1):
        direction, state = rule(state, gradient, tf.constant(count, tf.float64), **settings)
        directions.append(direction)
    return np.array(directions), state


@hypothesis.given(strengths, ratios, kappas, kappas)
def test_vsgd_follows_the_paper(gamma, k, kappa_1, kappa_2):
    mu, a, b1, b2, expected = 0, gamma, gamma, k * gamma, []
    for t, g in enumerate(GRADIENTS, start=1):
        s1, s2 = b1 / a, b2 / a
        last, mu, var = mu, (s2 * mu + s1 * g) / (s1 + s2), s1 * s2 / (s1 + s2)
        b1 = (1 - t**-kappa_1) * b1 + t**-kappa_1 * (gamma + (var + (mu - last) ** 2) / 2)
        b2 = (1 - t**-kappa_2) * b2 + t**-kappa_2 * (k * gamma + (var + (mu - g) ** 2) / 2)
        a = gamma + 0.5
        expected.append(mu / (np.sqrt(mu**2 + var) + 1e-3))

    settings = {"kappa_1": kappa_1, "kappa_2": kappa_2, "epsilon": 1e-3}
    prior = vsgd.GammaPrior(gamma, gamma, k)
    directions, state = run(
        vsgd.filter_step, vsgd.FilterState(0, 1, k), GRADIENTS, prior=prior, **settings
    )
    np.testing.assert_allclose(directions, expected, rtol=1e-8)
    np.testing.assert_allclose(state, [mu, b1 / a, b2 / a], rtol=1e-8)


@hypothesis.given(strengths, ratios, kappas)
def test_constant_vsgd_follows_the_paper(gamma, k, kappa):
    mu, a, b, expected = 0, gamma, gamma, []
    for t, g in enumerate(GRADIENTS, start=1):
        last, mu, var = mu, (k * mu + g) / (k + 1), b / (a * (k + 1))
        c = gamma + (var + (mu - g) ** 2) / 2 + k * (var + (mu - last) ** 2) / 2
        b, a = (1 - t**-kappa) * b + t**-kappa * c, gamma + 1
        expected.append(mu / (np.sqrt(mu**2 + var) + 1e-3))

    settings = {"prior": vsgd.GammaPrior(gamma, gamma, k), "kappa": kappa, "epsilon": 1e-3}
    directions, state = run(
        vsgd.constant_filter_step, vsgd.ConstantFilterState(0, 1), GRADIENTS, **settings
    )
    np.testing.assert_allclose(directions, expected, rtol=1e-8)
    np.testing.assert_allclose(state, [mu, b / a], rtol=1e-8)


@pytest.mark.parametrize("k", [1, 30])
def test_constant_vsgd_settles_on_the_known_multiple_of_the_noise(k):
    gradients = np.random.default_rng(1).normal(scale=3, size=(500, 2000))
    settings = {"prior": vsgd.GammaPrior(1e-8, 1e-8, k), "kappa": 0.6, "epsilon": 0}
    _, state = run(vsgd.constant_filter_step, vsgd.ConstantFilterState(0, 1), gradients, **settings)
    assert np.mean(state.noise) == pytest.approx(9 * 2 * k / (2 * k + 1), rel=0.008)
    assert np.var(state.mean) == pytest.approx(9 / (2 * k + 1), rel=0.1)
