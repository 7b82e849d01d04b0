import pickle
import re

import keras
import numpy as np
import pytest
from mapie.conformity_scores import AbsoluteConformityScore
from mapie.regression import SplitConformalRegressor
from scipy import special
from sklearn.dummy import DummyRegressor

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import tf
from tfp_bdl import likelihoods

SPLITS = 600


def reading(likelihood, width):
    """A posterior whose outputs are its inputs."""
    model = keras.Sequential([keras.Input((*width,)), keras.layers.Identity()])
    return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)


def skewed_data(rng, rows, columns):
    """Means and raw scales, and targets whose noise is neither normal nor of that size."""
    mean, raw = rng.normal(size=(2, rows, columns))
    y = mean + np.logaddexp(0, raw) * 3 * rng.lognormal(size=mean.shape)
    return np.concatenate([mean, raw], axis=1).astype("float32"), y


@pytest.mark.parametrize(("held_out", "exact"), [(9, 9 / 10), (14, 14 / 15), (29, 27 / 30)])
def test_intervals_cover_their_level_under_a_wrong_likelihood(held_out, exact):
    """Each output is calibrated alone, so each column is a split of its own."""
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Normal(), [2 * SPLITS])
    (x, y), (x_new, y_new) = (skewed_data(rng, rows, SPLITS) for rows in (held_out, 200))
    low, high = bdl.conformalize(posterior, x, y).interval(x_new, 0.9)
    assert np.mean((low <= y_new) & (y_new <= high)) == pytest.approx(exact, abs=0.01)
    assert posterior.evaluate(x_new, y_new)["coverage_90"] < 0.5
    np.testing.assert_allclose(
        np.std((high - low) / np.logaddexp(0, x_new[:, SPLITS:]), 0), 0, atol=1e-4
    )


@pytest.mark.parametrize("level", [0.7, 0.9])
def test_sets_cover_their_level_for_an_overconfident_classifier(level):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(99, SPLITS, 6)).astype("float32")
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1)
    posterior = reading(likelihoods.Categorical(), [SPLITS, 6])
    fits = [bdl.conformalize(posterior, 2 * logits[:19], y[:19], seed=seed) for seed in range(10)]
    sets = np.stack([each.sets(2 * logits[19:], level) for each in fits])
    covered = np.take_along_axis(sets, y[np.newaxis, 19:, :, np.newaxis], -1)
    assert covered.mean() == pytest.approx(level, abs=0.015)
    sizes, doubt = sets[0].sum(-1), special.entr(special.softmax(logits[19:], -1)).sum(-1)
    assert sizes.min() == 1 and np.corrcoef(sizes.ravel(), doubt.ravel())[0, 1] > 0.3


@pytest.mark.parametrize("level", [0.5, 0.8, 0.95])
def test_it_agrees_with_mapie_on_the_same_scores(level):
    """For a normal, our score is the standardised residual less a constant."""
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


def test_counts_that_tie_with_the_threshold_are_covered():
    y = np.random.default_rng(0).poisson(6, (400, 1))
    x = np.full((400, 1), 0.7, "float32")
    low, high = bdl.conformalize(reading(likelihoods.Poisson(), [1]), x, y).interval(x)
    assert np.mean((low <= y) & (y <= high)) >= 0.9


def test_an_input_has_one_set_in_any_batch_form_or_process():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 60, 1))
    conformal = bdl.conformalize(reading(likelihoods.Bernoulli(), [1]), x, x + 2 * y > 0)
    sets = conformal.sets(x, 0.8)
    assert sets.shape == (60, 2) and 1 < sets.sum(1).mean() < 2
    dataset = tf.data.Dataset.from_tensor_slices(x[::-1].astype("float32")).batch(7)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(conformal)).sets(dataset, 0.8), sets[::-1]
    )


def test_several_heads_and_the_margin_of_a_served_model():
    posterior, x = posteriors.strings_and_heads()
    conformal = bdl.conformalize(posterior, x, {"price": np.arange(7.0), "kind": np.arange(7) % 3})
    intervals, sets, margin = (
        conformal.interval(x, 0.8),
        conformal.sets(x, 0.8),
        conformal.margin(0.8),
    )
    assert intervals["kind"] is sets["price"] is None and sets["kind"].shape == (7, 3)
    served = posterior.as_model(level=0.8)(tf.nest.map_structure(tf.constant, x))
    expected = served["price_high"] + margin["price"] * served["price_stddev"]
    np.testing.assert_allclose(intervals["price"][1], expected, rtol=1e-4)


def test_what_cannot_be_guaranteed_is_refused():
    x, y = skewed_data(np.random.default_rng(0), 18, 1)
    conformal = bdl.conformalize(reading(likelihoods.Normal(), [2]), x, y, seed=3)
    assert re.fullmatch(
        r"Conformal\(.*Posterior.*, held_out_examples=18, seed=3\)", repr(conformal)
    )
    with pytest.raises(ValueError, match=r"needs 19 held-out examples or more. Received: 18"):
        conformal.interval(x, 0.95)
    with pytest.raises(TypeError, match="no classifier head"):
        conformal.sets(x)
    with pytest.raises(ValueError, match="`y` must be given"):
        bdl.conformalize(reading(likelihoods.Normal(), [2]), x)
    steps = bdl.conformalize(reading(likelihoods.Normal(1.0), [None]), x, x)
    with pytest.raises(ValueError, match="held-out shape"):
        steps.interval(x[:, :1])
    model = keras.Sequential([keras.Input((2,)), keras.layers.Embedding(3, 2, mask_zero=True)])
    padded = bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihoods.Categorical())
    with pytest.raises(ValueError, match="padding"):
        bdl.conformalize(padded, [[1, 0]], [[1, 0]])
