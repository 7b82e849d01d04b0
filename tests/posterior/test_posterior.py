import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
from scipy import special

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf
from tfp_bdl import likelihoods, metrics
from tfp_bdl._base import reporting
from tfp_bdl._posterior import evaluation, predicting

X, Y = problems.classification()
X = np.round(np.abs(X) * 3)  # Whole numbers, which every dtype holds.


@pytest.fixture(scope="module")
def posterior():
    schedule = bdl.schedules.Cyclical(0.05, steps_per_cycle=6, exploration=0.5)
    optimizer = bdl.optimizers.SGLD(schedule, num_data=48, seed=0)
    loss = likelihoods.Categorical()
    return problems.collect(problems.dense(7), X, Y, loss, optimizer=optimizer, epochs=4).posterior


@pytest.fixture(scope="module")
def logits(posterior):
    return X @ problems.weight_draws(posterior, 0) + problems.weight_draws(posterior, 1)[:, None]


class Batches(keras.utils.PyDataset):
    num_batches = 3

    def __getitem__(self, index):
        return X[20 * index : 20 * index + 20], Y[20 * index : 20 * index + 20]


FORMS = {
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "uint8": lambda: (X.astype("uint8"), Y.astype("uint8")[:, None]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "pandas": lambda: (pd.DataFrame(X), pd.Series(Y)),
    "tensors": lambda: (tf.constant(X), tf.one_hot(Y, 7)),
    "tf.data": lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).batch(5), None),
    "PyDataset": lambda: (Batches(), None),
    "generator": lambda: ((Batches()[i] for i in range(3)), None),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_input_gives_the_same_result(posterior, logits, form):
    np.testing.assert_allclose(posterior.predict_draws(form()[0], batch_size=7), logits, atol=1e-5)
    assert posterior.evaluate(*form()) == pytest.approx(posterior.evaluate(X, Y), abs=1e-6)


def test_the_repr_names_the_method_the_size_and_the_likelihood():
    one = bdl.Posterior.from_model(problems.dense(), num_draws=1)
    assert repr(one) == "Posterior(method='point estimate', draws=1, chains=1, likelihood=None)"
    assert repr(likelihoods.Normal(0.5)) in repr(one.with_likelihood(likelihoods.Normal(0.5)))


def test_one_example(posterior, logits):
    expected = special.softmax(logits[:, :1], -1).mean(axis=0)
    np.testing.assert_allclose(posterior.predict(X[:1]).mean(), expected, atol=1e-6)


def test_evaluate_in_pieces_equals_the_metrics_of_the_whole(posterior, monkeypatch):
    posterior = posterior.reweight([1, 2, 0, 3, 4, 5])
    whole = posterior.predict(X)
    monkeypatch.setattr(predicting, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(evaluation, "GROUP_BYTES", 1000)
    np.testing.assert_allclose(posterior.predict(X, batch_size=5).mean(), whole.mean(), atol=1e-6)
    assert posterior.evaluate(bdl.batches(X, Y, batch_size=5)) == pytest.approx(
        {
            "nll": metrics.nll(whole, Y),
            "accuracy": metrics.accuracy(whole, Y),
            "top_5_accuracy": metrics.top_k_accuracy(whole, Y),
            "ece": metrics.calibration_error(whole, Y),
            "brier": metrics.brier_score(whole, Y),
        },
        abs=1e-6,
    )


def test_evaluate_does_not_hold_every_draws_outputs(posterior):
    many, x, y = bdl.Posterior.merge([posterior] * 20), np.tile(X, (200, 1)), np.tile(Y, 200)
    tracemalloc.start()
    many.evaluate(x, y, batch_size=len(x), verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(many) * len(x) * 7 * 4 / 3


def test_weights_by_step_size_and_by_cycle(posterior, logits):
    sizes = np.array(posterior.step_sizes)
    np.testing.assert_allclose(posterior.reweight("step_size").weights, sizes / sizes.sum())
    totals = special.log_softmax(logits, -1)[:, range(48), Y].sum(axis=1).reshape(2, 3)
    shares = special.softmax(np.log(3) - special.logsumexp(-totals, axis=1))
    by_cycle = posterior.reweight("cycle", X, Y)
    np.testing.assert_allclose(by_cycle.weights, np.repeat(shares / 3, 3), rtol=1e-3)
    np.testing.assert_allclose(by_cycle.reweight("equal").weights, 1 / 6)


def test_merging_other_architectures(posterior):
    deeper = keras.Sequential([keras.layers.Dense(5, "relu"), keras.layers.Dense(7)])
    other = problems.collect(deeper, X, Y, likelihoods.Categorical(), optimizer="adam").posterior
    merged = bdl.Posterior.merge([posterior, other])
    expected = 0.75 * posterior.predict(X).mean() + 0.25 * other.predict(X).mean()
    np.testing.assert_allclose(merged.predict(X).mean(), expected, atol=1e-6)
    assert merged.chains == posterior.merge(other).chains == posterior.chains + other.chains
    assert merged[6:].steps == other.steps
    with pytest.raises(ValueError, match="same likelihood"):
        posterior.merge(other.with_likelihood(likelihoods.Bernoulli()))


def test_the_progress_bar_waits_until_it_is_needed(posterior, capsys, monkeypatch):
    posterior.predict(X, verbose=0)
    assert not capsys.readouterr().out
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_PROGRESS", 1000)
    posterior.predict(X)
    assert not capsys.readouterr().out
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_PROGRESS", 0)
    posterior.predict(X, batch_size=24)
    assert "12/12" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.predict(X[:0]), "must not be empty"),
        (lambda p: p.predict(np.where(X > 5, np.nan, X)), "`x` must be finite"),
        (lambda p: p.predict(X, batch_size=0), "batch_size=0"),
        (lambda p: p.predict(bdl.batches(X, batch_size=4).repeat()), "repeats forever"),
        (lambda p: p.predict(iter([])), "must not be empty"),
        (lambda p: p.evaluate(X), "`y` must be given"),
        (lambda p: p.evaluate(X, Y[1:]), "equally many"),
        (lambda p: p.evaluate(X, Y + 5), r"range \[0, 7\)"),
        (lambda p: p.evaluate(Batches(), Y), "`y` must be None"),
        (lambda p: p.evaluate(iter([(X, Y, -Y)])), "`sample_weight` must"),
        (lambda p: p.reweight("cycle"), "training data"),
        (lambda p: p[:0], "at least one draw"),
    ],
)
def test_bad_input(posterior, call, message):
    with pytest.raises(ValueError, match=message):
        call(posterior)


def test_outputs_that_cannot_fit_in_memory_are_refused_at_once(posterior):
    with pytest.raises(MemoryError, match="`evaluate`, which streams"):
        posterior.predict(tf.data.Dataset.from_tensors(X).repeat(10**10))
