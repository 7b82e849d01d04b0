import pickle
import re

import keras
import numpy as np
import pytest
from scipy import special

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import only_tensorflow
from tests.held_out import holds, is_inside, reading, skewed_data
from tfp_bdl import likelihoods
from tfp_bdl.likelihoods import Scorer

SPLITS = 600


@pytest.mark.parametrize(("held_out", "exact"), [(9, 9 / 10), (14, 14 / 15), (29, 27 / 30)])
def test_intervals_cover_their_level_under_a_wrong_likelihood(held_out, exact):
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
    sets = bdl.conformalize(posterior, 2 * logits[:19], y[:19]).sets(2 * logits[19:], level)
    assert holds(sets, y[19:]).mean() == pytest.approx(level, abs=0.015)
    sizes, doubt = sets.sum(-1), special.entr(special.softmax(logits[19:], -1)).sum(-1)
    assert sizes.min() == 1 and np.corrcoef(sizes.ravel(), doubt.ravel())[0, 1] > 0.3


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
    dataset = iter(np.array_split(x[::-1].astype("float32"), 7))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(conformal)).sets(dataset, 0.8), sets[::-1]
    )


@only_tensorflow
def test_each_head_gets_its_own_kind_of_answer():
    posterior, x = posteriors.strings_and_heads()
    y = {"price": np.arange(7.0), "kind": np.arange(7) % 3}
    conformal = bdl.conformalize(posterior, x, y)
    intervals, sets = conformal.interval(x, 0.7), conformal.sets(x, 0.7)
    assert intervals["kind"] is sets["price"] is conformal.margin(0.7)["kind"] is None
    assert is_inside(intervals["price"], y["price"][:, np.newaxis]).sum() == 6
    assert holds(sets["kind"], y["kind"]).sum() >= 6


def test_the_margin_corrects_the_posteriors_own_interval():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.LogNormal(0.3), [SPLITS])
    x = rng.normal(size=(229, SPLITS))
    y = rng.lognormal(x)
    conformal, prediction = bdl.conformalize(posterior, x[:29], y[:29]), posterior.predict(x[29:])
    (low, high), extra = prediction.interval(0.9), conformal.margin(0.9) * prediction.stddev()
    assert is_inside((low - extra, high + extra), y[29:]).mean() == pytest.approx(0.9, abs=0.01)
    with pytest.raises(ValueError, match="Use `as_model`"):
        conformal.update(x[:1], y[:1]).margin()


@pytest.mark.parametrize("scale", [3.0, 0.5, 0.01], ids=["unsure", "sure", "far too sure"])
def test_a_positive_target_keeps_its_shape(scale):
    """Whatever the likelihood's scale, the interval is that of the logarithms' errors."""
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(2, 99, 1)).astype("float32")
    conformal = bdl.conformalize(reading(likelihoods.LogNormal(scale), [1]), x, np.exp(x + errors))
    reach = np.sort(np.abs(errors[:, 0]))[89]
    np.testing.assert_allclose(conformal.interval(x), np.exp([x - reach, x + reach]), rtol=1e-4)


def test_a_skewed_mixture_gives_its_own_quantiles():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.NormalMixture(2), [6])
    x, y = rng.normal(size=(200, 6)), rng.normal(size=(200, 1))
    prediction = posterior.predict(x)
    ends = bdl.conformalize(posterior, x, y).interval(x)
    lower = Scorer(prediction, ends[0]).tail_probabilities()[0]
    np.testing.assert_allclose(ends, prediction.interval(1 - 2 * lower.mean()), atol=1e-4)
    assert is_inside(ends, y).sum() == 181


@pytest.mark.parametrize(
    ("likelihood", "width"),
    [
        (likelihoods.Poisson(), 1),
        (likelihoods.ZeroInflated(likelihoods.Poisson()), 2),
        (likelihoods.ZeroInflated(likelihoods.LogNormal(0.05)), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("spread", [0.1, 2.0])
def test_amounts_that_may_be_zero_get_no_negative_end(likelihood, width, spread):
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, size=(99, width))
    y = rng.poisson(rng.lognormal(x[:, :1], spread))
    low, high = bdl.conformalize(reading(likelihood, [width]), x, y).interval(x)
    assert low.min() >= 0 and is_inside((low, high), y).sum() in (90, 91)
    assert "LogNormal" in str(likelihood) or not np.any([low % 1, high % 1])


def test_zeros_that_the_model_rules_out_leave_the_high_end_in_reach():
    rng = np.random.default_rng(0)
    x, y = np.tile([0.0, -15.0], (200, 1)), rng.lognormal(size=(200, 1))
    y[::5] = 0
    likelihood = likelihoods.ZeroInflated(likelihoods.LogNormal(1.0))
    conformal = bdl.conformalize(reading(likelihood, [2]), x, y)
    served = conformal.as_model()(x[:1])
    for ends in (conformal.interval(x[:1]), (served["low"], served["high"])):
        np.testing.assert_allclose(np.ravel(ends), [0, np.exp(4)], rtol=1e-2)


def test_rounded_targets_that_tie_are_covered():
    x, y = np.zeros((20, 1)), np.full((20, 1), 3.1)
    conformal = bdl.conformalize(reading(likelihoods.Normal(1.0), [1]), x + 3, y)
    assert is_inside(conformal.interval(x + 3), y).all()


def test_no_posterior_is_too_sure_to_be_corrected():
    x, y = np.random.default_rng(0).normal(size=(2, 99, 1))
    conformal = bdl.conformalize(reading(likelihoods.StudentT(1e-9, df=3), [1]), x, y)
    assert is_inside(conformal.interval(x), y).sum() == 90


def test_what_cannot_be_guaranteed_is_refused():
    x, y = skewed_data(np.random.default_rng(0), 18, 1)
    conformal = bdl.conformalize(reading(likelihoods.Normal(), [2]), x, y)
    assert re.fullmatch(r"Conformal\(.*Posterior.*, held_out_examples=18\)", repr(conformal))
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
