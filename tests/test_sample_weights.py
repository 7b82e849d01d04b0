"""A target of weight 0 is as if it were absent, and one of weight 2 as if it were there twice."""

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import tf, tfd
from tfp_bdl import likelihoods, metrics

rng = np.random.default_rng(0)
X = rng.normal(size=(12, 4)).astype("float32")
COUNTS = np.array([0, 1, 2, 3] * 3)


class Shares(likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfd.Independent(tfd.Beta(tf.exp(outputs), 2.0), 1)


CASES = {
    "labels": (likelihoods.Categorical(), 7, rng.integers(7, size=12), 255),
    "one-hot": (likelihoods.Ordinal(), 3, np.eye(3)[rng.integers(3, size=12)], np.nan),
    "binary": (likelihoods.Bernoulli(), 2, rng.integers(2, size=(12, 2)), -1),
    "positive": (likelihoods.LogNormal(), 4, rng.lognormal(size=(12, 2)), 0),
    "counts": (likelihoods.ZeroInflated(likelihoods.Poisson()), 2, rng.poisson(1, 12), np.inf),
    "vectors": (likelihoods.MultivariateNormal(), 5, rng.normal(size=(12, 2)), np.nan),
    "own": (Shares(), 2, rng.uniform(size=(12, 2)), np.nan),
}


def spoiled(y, weights, filler):
    return np.where(np.reshape(weights, weights.shape + (1,) * (y.ndim - weights.ndim)), y, filler)


@pytest.mark.parametrize("case", CASES)
def test_weights_are_repetitions_in_the_loss_its_gradient_and_every_score(case):
    likelihood, width, y, filler = CASES[case]
    model, rows = posteriors.mlp(keras.layers.Dense(width)), np.repeat(np.arange(12), COUNTS)
    missing = spoiled(y, COUNTS, filler)

    def total_and_gradient(x, y, weights):
        with tf.GradientTape() as tape:
            total = x.shape[0] * likelihood(y, model(x), weights)
        return total, *tape.gradient(total, model.weights)

    expected = total_and_gradient(X[rows], y[rows], None)
    compiled = tf.function(total_and_gradient, jit_compile=True, autograph=False)
    for found, value in zip(compiled(X, missing, COUNTS), expected, strict=True):
        np.testing.assert_allclose(found, value, rtol=1e-4, atol=1e-5)
    assert not any(np.any(each) for each in total_and_gradient(X[:1], missing[:1], COUNTS[:1]))

    posterior = posteriors.perturbed(model, likelihood, 3)
    scores = pytest.approx(posterior.evaluate(X[rows], y[rows]), rel=1e-5)
    assert posterior.evaluate(X, missing, sample_weight=COUNTS) == scores
    assert posterior.evaluate(bdl.batches(X, missing, sample_weight=COUNTS, batch_size=5)) == scores
    prediction = posterior.predict(X)
    names = {"nll": metrics.nll, "rmse": metrics.rmse, "coverage_90": metrics.interval_coverage}
    names["crps"] = metrics.crps
    names |= {"accuracy": metrics.accuracy, "top_5_accuracy": metrics.top_k_accuracy}
    names |= {"ece": metrics.calibration_error, "brier": metrics.brier_score}
    assert {
        k: names[k](prediction, missing, sample_weight=COUNTS) for k in scores.expected
    } == scores


@settings(max_examples=5)
@given(st.lists(st.booleans(), min_size=24, max_size=24).filter(any))
def test_void_pixels_leave_the_others_of_an_image_joint(seen):
    generator = np.random.default_rng(1)
    is_seen, labels = np.reshape(seen, (4, 2, 3)), generator.integers(2, size=(4, 2, 3))
    logits = generator.normal(size=(3, 4, 2, 3, 2))
    prediction = bdl.Prediction(logits, likelihoods.Categorical())
    each = np.take_along_axis(tf.nn.softmax(logits).numpy(), labels[None, ..., None], -1)[..., 0]
    joint = np.where(is_seen, each, 1).prod(axis=(2, 3)).mean(axis=0)[is_seen.any(axis=(1, 2))]
    void = np.where(is_seen, labels, 255)
    assert metrics.nll(prediction, void, sample_weight=is_seen) == pytest.approx(
        -np.log(joint).mean()
    )
    hits = prediction.mean().argmax(-1) == labels
    assert metrics.accuracy(prediction, void, sample_weight=is_seen) == hits[is_seen].mean()


def test_one_of_a_users_independent_targets_may_be_missing():
    y, outputs = np.float32([[0.3, np.nan], [np.nan, 0.6]]), tf.Variable(X[:2, :2])
    with tf.GradientTape() as tape:
        loss = Shares()(y, outputs, ~np.isnan(y))
    expected = Shares()([[0.3], [0.6]], np.diag(X[:2, :2])[:, np.newaxis])
    assert loss.numpy() == pytest.approx(expected.numpy())
    np.testing.assert_array_equal(tape.gradient(loss, outputs) == 0, np.isnan(y))


class Bounded(likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfd.GeneralizedExtremeValue(outputs, 1.0, 0.3)


@pytest.mark.parametrize("likelihood", [Bounded(), likelihoods.Poisson()])
def test_no_output_of_a_missing_target_can_spoil_the_gradient(likelihood):
    outputs = tf.Variable([[0.5, 100.0]])
    with tf.GradientTape() as tape:
        loss = likelihood([[0, np.nan]], outputs, [[1, 0]])
    [[seen, missing]] = tape.gradient(loss, outputs)
    assert 0 < abs(seen) < 9 and missing == 0


def test_weights_within_an_example_multiply_its_terms_as_in_the_loss():
    prediction = bdl.Prediction(np.zeros((1, 1, 4)), likelihoods.Bernoulli())
    found = metrics.nll(prediction, np.ones((1, 4)), sample_weight=[[1, 1, 1, 10]])
    assert found == pytest.approx(13 * np.log(2))


def test_a_kernel_takes_missing_targets():
    model, rows = posteriors.mlp(keras.layers.Dense(1)), np.repeat(np.arange(12), COUNTS)
    target = bdl.mcmc.ModelTarget(model, likelihood=likelihoods.Normal(1.0))
    weighted = target.target_log_prob_fn(X, spoiled(X[:, 0], COUNTS, np.nan), COUNTS)
    repeated = target.target_log_prob_fn(X[rows], X[rows, 0])
    np.testing.assert_allclose(
        weighted(*target.initial_state), repeated(*target.initial_state), 1e-6
    )


@pytest.mark.parametrize("outputs_as", [dict, list])
def test_each_head_has_its_own_weights(outputs_as):
    inputs = keras.Input((4,))
    heads = {name: keras.layers.Dense(1, name=name)(inputs) for name in ("size", "age")}
    model = keras.Model(inputs, heads if outputs_as is dict else list(heads.values()))
    likelihood, is_seen = likelihoods.Normal(1.0), COUNTS > 0
    model.compile("sgd", dict.fromkeys(heads, likelihood))
    y, weights = {"size": X[:, 0], "age": np.where(is_seen, X[:, 1], np.nan)}, {"age": is_seen}
    posterior = bdl.Posterior.from_model(model, num_draws=1)
    scores = posterior.evaluate(X, y, sample_weight=weights)
    part = posterior.evaluate(X[is_seen], {name: each[is_seen] for name, each in y.items()})
    assert (scores["age_rmse"], scores["age_nll"]) == pytest.approx(
        (part["age_rmse"], part["age_nll"])
    )
    assert scores["nll"] == pytest.approx(scores["size_nll"] + 0.75 * scores["age_nll"])
    if outputs_as is list:  # Keras matches a list of outputs with weights only by position.
        y, weights = list(y.values()), [None, is_seen]
    data = bdl.batches(X, y, sample_weight=weights, batch_size=12)
    assert model.evaluate(data, verbose=0)[0] == pytest.approx(scores["nll"], rel=1e-5)


def test_frames_with_gaps_keep_their_weights_when_columns_move():
    y = pd.DataFrame({"a": X[:, 0], "b": np.where(COUNTS, X[:, 1], np.nan)}).convert_dtypes()
    model = posteriors.mlp(keras.layers.Dense(2))
    likelihood = likelihoods.Normal(1.0)
    model.compile(bdl.optimizers.SGLD(1e-3, num_data=12), likelihood, metrics=likelihood.metrics())
    collector = bdl.callbacks.SampleCollector()
    data = bdl.batches(X, y, sample_weight=y.notna(), batch_size=12)
    history = model.fit(data, epochs=2, callbacks=[collector], shuffle=False, verbose=0).history
    assert np.isfinite(history["rmse"]).all()
    posterior, swapped = collector.posterior, y[["b", "a"]]
    expected = posterior.evaluate(X, y, sample_weight=y.notna())
    for weights in (y.notna(), swapped.notna(), swapped.notna().to_numpy()):
        assert posterior.evaluate(X, swapped, sample_weight=weights) == expected
    masked = np.ma.masked_array(X[:, :2], y.isna())
    with pytest.raises(ValueError, match="a `sample_weight` of 0"):
        posterior.evaluate(X, masked)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(12), r"nan at index \(0, 0\)"),
        (COUNTS - 1, ">= 0"),
        (np.where(COUNTS, 1, np.nan), "must be finite"),
        (np.zeros(12), "nothing to score"),
        (COUNTS[1:], "a weight for each example"),
        (np.zeros((12, 3)), "a weight for each example"),
        ([COUNTS, COUNTS], "one array"),
    ],
)
def test_bad_weights(weights, message):
    posterior, _ = posteriors.regression()
    with pytest.raises(ValueError, match=message):
        posterior.evaluate(X, spoiled(X[:, :2], COUNTS, np.nan), sample_weight=weights)


def test_weights_never_multiply_the_targets_or_go_unread():
    with pytest.raises(ValueError, match="scores apart"):
        likelihoods.Normal(1.0)(np.zeros((2, 1)), np.zeros((2, 1)), np.ones((2, 3)))
    posterior, _ = posteriors.regression()
    data = bdl.batches(X, X[:, :2], sample_weight=COUNTS, batch_size=4)
    with pytest.raises(ValueError, match="`sample_weight` must be None"):
        posterior.evaluate(data, sample_weight=COUNTS)
    with pytest.raises(ValueError, match="not supported"):
        bdl.conformalize(posterior, data)
