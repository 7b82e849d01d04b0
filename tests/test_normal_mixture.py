"""`NormalMixture` against SciPy, inside the wrappers, and in the targets' units."""

import keras
import numpy as np
import pytest
from scipy import special, stats

import tfp_bdl as bdl
from tests import backends
from tfp_bdl import Prediction
from tfp_bdl._data import Rows
from tfp_bdl._units import choose_units, floors_for, real_heads, wrap_in_units
from tfp_bdl.likelihoods import Censored, NormalMixture, Tempered, ZeroInflated

rng = np.random.default_rng(0)
FLOORS, WEIGHTS = [0.01, 0.2], np.array([0.5, 0.3, 0.2])
LIKELIHOOD = NormalMixture(3, min_scale=FLOORS)
# Three draws, five examples, two targets and three components.
MEANS, RAW, LOGITS = 3 * rng.normal(size=(3, 3, 5, 2, 3))
OUTPUTS = np.concatenate([each.reshape(3, 5, 6) for each in (MEANS, RAW, LOGITS)], -1)
SHARES, SCALES = special.softmax(LOGITS, -1), np.logaddexp(0, RAW) + np.c_[FLOORS]
Y = rng.normal(size=(5, 2))


def per_draw(function, y, scales=SCALES):
    return np.sum(SHARES * function(y[..., None], MEANS, scales), -1)


def average(values):
    return np.tensordot(WEIGHTS, values, 1)


def test_the_density_the_moments_and_the_quantiles():
    prediction = Prediction(OUTPUTS, LIKELIHOOD, weights=WEIGHTS)
    exact = np.log(average(per_draw(stats.norm.pdf, Y).prod(-1)))
    np.testing.assert_allclose(prediction.log_prob(Y), exact, rtol=1e-6)
    means, squares = (np.sum(SHARES * each, -1) for each in (MEANS, MEANS**2 + SCALES**2))
    np.testing.assert_allclose(prediction.mean(), average(means))
    np.testing.assert_allclose(prediction.aleatoric(), average(squares - means**2))
    np.testing.assert_allclose(prediction.epistemic(), average(means**2) - average(means) ** 2)
    for level in (1e-9, 0.05, 0.5, 0.95, 1 - 1e-9):
        tail = stats.norm.cdf if level < 0.5 else stats.norm.sf
        found = average(per_draw(tail, prediction.quantile(level)))
        np.testing.assert_allclose(found, min(level, 1 - level), rtol=1e-6)


def test_samples_follow_the_cdf():
    samples = Prediction(OUTPUTS, LIKELIHOOD, weights=WEIGHTS).sample(4000, seed=0)
    for y in (Y - 2, Y + 2):
        exact = average(per_draw(stats.norm.cdf, y))
        np.testing.assert_allclose(np.mean(samples <= y, axis=0), exact, atol=0.03)


def test_inside_the_wrappers():
    def first_draw(likelihood, y, outputs=OUTPUTS):
        return Prediction(outputs[:1], likelihood).log_prob(y)

    beyond = np.log(per_draw(stats.norm.sf, Y)[0]).sum(-1)
    np.testing.assert_allclose(
        first_draw(Censored(LIKELIHOOD), np.stack([Y, 0 * Y], -1)), beyond, 1e-5, 1e-6
    )
    wider = np.log(per_draw(stats.norm.pdf, Y, 2 * SCALES)[0]).sum(-1)
    np.testing.assert_allclose(first_draw(Tempered(LIKELIHOOD, 4.0), Y), wider, 1e-5)
    outputs = np.concatenate([OUTPUTS, np.zeros((3, 5, 1))], -1)
    high = Prediction(outputs, ZeroInflated(LIKELIHOOD), weights=WEIGHTS).quantile(0.9)
    reached = (average(per_draw(stats.norm.cdf, high)) + (high >= 0)) / 2
    np.testing.assert_allclose(reached[high != 0], 0.9)


def test_a_target_far_from_every_component_pulls_on_the_nearest_and_a_missing_one_on_none():
    outputs, y = np.float32([[0, 1, 0, 1, *[0] * 8]]), np.float32([[1e4, np.nan]])
    slope = backends.gradient(lambda o: NormalMixture(2)(y, o, np.isfinite(y)), outputs)
    np.testing.assert_allclose(slope[0, :2], [0, -9999 / np.log(2) ** 2], rtol=1e-4)
    assert np.isfinite(slope).all() and not slope.reshape(3, 2, 2)[:, 1].any()


def test_each_target_gets_its_units_and_always_a_floor():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(18)])
    x, likelihood = np.float32(rng.normal(size=(200, 3))), NormalMixture(3)
    standard = stats.zscore(rng.normal(size=(200, 2)))
    shift, scale = np.array([5e4, 0]), np.array([1e3, 1e-2])
    batches = [Rows(x, shift + scale * standard)]
    heads = real_heads(model, likelihood, batches)
    assert floors_for(likelihood, heads) == [[3.0, 3e-5]]
    wrapped = wrap_in_units(model, choose_units(model, heads, batches, may_scale=True)[0])
    raw, plain = (Prediction([np.float64(each(x[:4]))], likelihood) for each in (wrapped, model))
    np.testing.assert_allclose((raw.quantile(0.9) - shift) / scale, plain.quantile(0.9), atol=1e-3)


def test_the_config_the_repr_and_bad_input():
    saved = keras.saving.serialize_keras_object(LIKELIHOOD)
    loaded = keras.saving.deserialize_keras_object(saved)
    assert repr(loaded) == "NormalMixture(components=3, min_scale=[0.01, 0.2])"
    assert repr(bdl.likelihoods.NormalMixture()) == "NormalMixture(components=5)"
    with pytest.raises(ValueError, match="needs 15 outputs for each target"):
        NormalMixture()([0.0], np.zeros((1, 6)))
    with pytest.raises(ValueError, match="`components` must be"):
        NormalMixture(0)
