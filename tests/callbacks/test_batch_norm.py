"""A draw's inference outputs are those of its weights with their own BatchNorm statistics."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm
from tfp_bdl.callbacks import SWAG, SampleCollector

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

X, Y = problems.classification()
CATEGORICAL = bdl.likelihoods.Categorical()


def network(**options):
    normalization = layers.BatchNormalization(**options)
    hidden = layers.Dense(4), normalization, layers.Activation("tanh")
    return keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(3)])


def trained(callback, data=None, model=None, **options):
    model = model or network()
    model.compile(bdl.optimizers.SGLD(0.05, num_data=len(X), seed=0), CATEGORICAL)
    data = bdl.batches(X, Y, batch_size=16, seed=0) if data is None else data
    problems.fit(model, data, epochs=4, callbacks=[callback], **options)
    return callback


def generator():
    while True:
        yield from ((X[rows], Y[rows]) for rows in np.arange(48).reshape(3, 16))


def sample(model=network, **options):
    options |= {"chains": 2, "epochs": 20, "batch_size": 16, "seed": 0, "verbose": 0}
    return bdl.sample(model, X, Y, likelihood=CATEGORICAL, **options)


ROUTES = {
    "sample": lambda _: sample(),
    "sample through fit, stored": lambda folder: sample(
        callbacks=[keras.callbacks.Callback()], directory=folder
    ),
    "collector": lambda _: trained(SampleCollector(every=2)).posterior,
    "collector, stored": lambda folder: trained(SampleCollector(directory=folder)).posterior,
    "collector, on a generator": lambda _: (
        trained(SampleCollector(x=X), generator(), steps_per_epoch=3).posterior
    ),
    "SWAG": lambda _: trained(SWAG()).posterior(3, seed=0, verbose=0),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_draw_normalises_with_the_statistics_of_its_own_weights(route, tmp_path):
    posterior, model = ROUTES[route](tmp_path), network()
    outputs = posterior.predict_draws(X, verbose=0)
    for index in (0, len(posterior) - 1):
        model.set_weights(posterior.get_weights(index))
        # In training mode, one batch of all the data is normalised with its own statistics.
        np.testing.assert_allclose(outputs[index], model(X, training=True), atol=1e-4)


def test_a_frozen_batch_norm_keeps_its_statistics():
    model = network(trainable=False, moving_mean_initializer="ones")
    for posterior in (sample(model), trained(SampleCollector(), model=model).posterior):
        np.testing.assert_equal(posterior.get_weights(len(posterior) - 1)[4:6], np.ones((2, 4)))


def test_data_that_cannot_be_read_again_is_asked_for():
    with pytest.raises(ValueError, match="`x` must be some training inputs"):
        trained(SampleCollector(), generator(), steps_per_epoch=3)
    swag = trained(SWAG(), generator(), steps_per_epoch=3)
    with pytest.raises(ValueError, match="`x` must be some training inputs"):
        swag.posterior()


def test_a_draw_is_measured_on_a_share_of_what_was_trained_on_since_the_last():
    batches = [Rows(np.zeros((100, 1)))] * 1000

    def examples(trained_on):
        chosen = batch_norm.batch_norm_inputs(batches, trained_on=trained_on, seed=0, step=1)
        return sum(len(batch.x) for batch in chosen)

    assert [examples(each) for each in (10, 10_000, 10**7)] == [600, 3000, 100_000]


def test_a_failure_to_measure_the_first_draw_leaves_the_directory_free(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("tfp_bdl._chain.BatchNormPass.statistics", fail)
        trained(SampleCollector(directory=tmp_path))
    assert len(trained(SampleCollector(directory=tmp_path)).posterior) > 0
