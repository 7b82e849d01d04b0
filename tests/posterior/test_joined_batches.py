"""A dataset's batch whose parts differ in length is run whole."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import graphs, posteriors
from tfp_bdl._posterior import predicting

NORMAL = bdl.likelihoods.Normal(0.5)


def by_hand(model, posterior):
    found = []
    for index in range(len(posterior)):
        model.set_weights(posterior.get_weights(index))
        found.append(np.concatenate([model(x) for x, _ in graphs.BATCHES]))
    return np.array(found)


@pytest.mark.parametrize("chunk_bytes", [1, predicting.CHUNK_BYTES])
def test_predictions_and_scores_are_those_of_the_whole_batches(chunk_bytes, monkeypatch):
    monkeypatch.setattr(predicting, "CHUNK_BYTES", chunk_bytes)
    model = graphs.network()
    posterior = bdl.Posterior.merge(
        [posteriors.perturbed(model, NORMAL, 2, seed=s) for s in (0, 1)]
    )
    expected = bdl.Prediction(by_hand(model, posterior), NORMAL)
    inputs = (x for x, _ in graphs.BATCHES)
    np.testing.assert_allclose(posterior.predict_draws(inputs), expected.outputs, atol=1e-5)
    scores = posterior.evaluate(graphs.Dataset())
    assert scores["nll"] == pytest.approx(bdl.metrics.nll(expected, graphs.Y), rel=1e-5)
    assert scores["rmse"] == pytest.approx(bdl.metrics.rmse(expected, graphs.Y), rel=1e-5)


def test_held_out_graphs_calibrate_a_classifier():
    posterior = posteriors.perturbed(graphs.network(), bdl.likelihoods.Bernoulli(), 3)
    sets = bdl.conformalize(posterior, graphs.Dataset()).sets(graphs.Dataset(), 0.8)
    assert sets[np.arange(10), graphs.Y[:, 0].astype(int)].mean() >= 0.8


def test_held_out_graphs_set_a_temperature():
    posterior = posteriors.perturbed(graphs.network(), NORMAL, 1)
    scaled = bdl.diagnostics.scale_temperature(posterior, graphs.Dataset())
    rmse = posterior.evaluate(graphs.Dataset())["rmse"]
    np.testing.assert_allclose(scaled.predict(graphs.Dataset()).stddev(), rmse, rtol=1e-2)


def test_laplace_of_the_last_layer_is_that_of_the_pooled_features():
    model, options = graphs.network(), {"likelihood": NORMAL, "prior": bdl.priors.Normal()}
    features = np.concatenate([model.pooled(x) for x, _ in graphs.BATCHES])
    head = keras.Sequential([keras.Input((3,)), model.last])
    found = bdl.laplace(model, graphs.Dataset(), **options).settings
    wanted = bdl.laplace(head, features, graphs.Y, **options).settings
    assert found["num_data"] == len(graphs.Y)
    assert found["log_evidence"] == pytest.approx(wanted["log_evidence"], 1e-4)
    with pytest.raises(ValueError, match="joined graphs"):
        bdl.laplace(model, graphs.Dataset(), layers="all", **options)


def test_targets_must_still_be_as_many_as_the_outputs():
    posterior, (x, y) = posteriors.perturbed(graphs.network(), NORMAL, 2), graphs.BATCHES[0]
    with pytest.raises(ValueError, match="shape"):
        posterior.evaluate(iter([(x, y[:2])]))
    with pytest.raises(ValueError, match="equally many"):  # Arrays would be cut into batches.
        posterior.predict(x)
