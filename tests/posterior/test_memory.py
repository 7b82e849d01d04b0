"""Work that is split to save memory gives the numbers of the whole."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._posterior import predicting
from tfp_bdl._store.draws import Snapshot
from tfp_bdl.likelihoods import _prediction
from tfp_bdl.plots import _weights

X, Y = problems.classification(11)


@pytest.mark.parametrize("family", ["Categorical", "Normal", "Poisson"])
def test_a_prediction_is_summarised_in_blocks(family, monkeypatch):
    rng, likelihood = np.random.default_rng(0), getattr(bdl.likelihoods, family)()
    outputs, mask = rng.normal(size=(3, 5, 4, 2)), rng.random((5, 4)) < 0.7
    y = rng.integers(2, size=(5, 4, 2 if family == "Poisson" else 1))

    def summaries():
        p = bdl.Prediction(outputs, likelihood, weights=[1, 2, 3], mask=mask)
        return p.mean(), p.stddev(), p.epistemic(), p.aleatoric(), p.interval(), p.log_prob(y)

    expected, sizes, cast = summaries(), [], _prediction._scoring.cast_outputs
    summarise = _prediction._summarising.summarise
    monkeypatch.setattr(_prediction, "BLOCK_BYTES", outputs[:, :2].nbytes)
    monkeypatch.setattr(
        _prediction._scoring, "cast_outputs", lambda *a: sizes.append(len(a[1])) or cast(*a)
    )
    monkeypatch.setattr(
        _prediction._summarising,
        "summarise",
        lambda *a: sizes.append(a[2].shape[0] * a[2].shape[1]) or summarise(*a),
    )
    for found, wanted in zip(summaries(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-9)
    assert max(sizes) == 3 * 2


def test_a_batch_that_is_too_large_to_score_is_split(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(3)])
    likelihood = bdl.likelihoods.Categorical()
    posterior = bdl.Posterior.from_model(model, num_draws=3, likelihood=likelihood)
    scores, outputs = posterior.evaluate(X, Y), posterior.predict_draws(X)
    sizes, run = set(), predicting.Chunk.run
    monkeypatch.setattr(predicting, "CHUNK_BYTES", 1500)  # Four examples.
    monkeypatch.setattr(
        predicting.Chunk, "run", lambda c, *rest: sizes.add(c.size) or run(c, *rest)
    )
    assert posterior.evaluate(X, Y) == pytest.approx(scores)
    np.testing.assert_allclose(posterior.predict_draws(X), outputs, atol=1e-6)
    assert sizes == {4, 3}


def test_weight_space_reads_each_draw_once(monkeypatch):
    likelihood = bdl.likelihoods.Categorical()
    posterior = problems.collect(problems.dense(), X, Y, likelihood, epochs=4).posterior

    def points():
        return np.abs(bdl.plots.weight_space(posterior).collections[0].get_offsets())

    expected, reads, read = points(), [], Snapshot.read
    monkeypatch.setattr(_weights, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(Snapshot, "read", lambda self, i: reads.append(self) or read(self, i))
    np.testing.assert_allclose(points(), expected, atol=1e-6)
    assert len(reads) == 4
