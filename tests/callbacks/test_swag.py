import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import methods, problems
from tfp_bdl.callbacks import SWAG

X, Y = problems.classification()


class InterruptError(Exception):
    pass


def network(*hidden, optimizer="sgd"):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((4,)), *(make() for make in hidden), layers.Dense(3)])
    model.compile(optimizer, bdl.likelihoods.Categorical())
    return model


def train(model, epochs, *callbacks):
    problems.fit(
        model, bdl.batches(X, Y, batch_size=12, seed=0), epochs=epochs, callbacks=callbacks
    )


@pytest.mark.parametrize("every", [None, 3])
def test_the_moments_are_those_of_the_stored_iterates(every):
    swag = SWAG(burn_in=5, every=every, rank=4)
    collector = bdl.callbacks.SampleCollector(burn_in=5, every=every)
    model = network(optimizer=keras.optimizers.Adam(0.1))
    for _ in range(2):
        train(model, 4, swag, collector)
    iterates, moments = methods.all_weights(collector.posterior).astype(float), swag._moments
    running = np.cumsum(iterates, 0) / np.arange(1, len(iterates) + 1)[:, np.newaxis]
    deviations = (iterates - running)[-4:]
    np.testing.assert_allclose(moments.mean, iterates.mean(0))
    np.testing.assert_allclose(moments.squares / moments.count, iterates.var(0))
    np.testing.assert_allclose(moments.deviations, deviations, atol=1e-6)
    covariance = (np.diag(iterates.var(0)) + deviations.T @ deviations / 3) / 2
    draws = methods.all_weights(swag.posterior(8000, seed=0))
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - iterates.mean(0)).T)
    np.testing.assert_allclose(white @ white.T / len(draws), np.eye(15), atol=0.06)


def test_each_draw_has_its_own_batch_norm_statistics():
    model = network(lambda: layers.Dense(2), layers.BatchNormalization, lambda: layers.Dropout(0.1))
    train(model, 5, swag := SWAG())
    before, posterior = model.get_weights(), swag.posterior(2, X, batch_size=20)
    for index in range(2):
        kernel, bias, _, _, mean, variance, *_ = posterior.get_weights(index)
        np.testing.assert_allclose(mean, (X @ kernel + bias).mean(0), atol=1e-6)
        np.testing.assert_allclose(variance, (X @ kernel + bias).var(0), rtol=1e-5)
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.parametrize(("every", "order"), [(None, 1), (None, -1), (3, 1)])
def test_a_resumed_run_has_the_moments_of_an_unbroken_one(every, order, tmp_path):
    def run(folder, stop_at=None):
        def interrupt(batch, logs):
            problems.sync(model)
            if model.optimizer.iterations.numpy() == stop_at:
                raise InterruptError

        model, swag = network(), SWAG(every=every, rank=3)
        pair = [swag, bdl.callbacks.BackupAndRestore(tmp_path / folder)][::order]
        train(model, 6, *pair, keras.callbacks.LambdaCallback(on_train_batch_end=interrupt))
        return methods.all_weights(swag.posterior(3, seed=0))

    with pytest.raises(InterruptError):
        run("broken", stop_at=15)
    expected = run("whole")
    np.testing.assert_array_equal(run("broken"), expected)
    np.testing.assert_array_equal(run("broken"), expected)  # Now nothing is left to train.


def test_a_posterior_does_not_follow_later_training_and_the_callback_pickles():
    train(model := network(), 3, swag := SWAG())
    posterior, copy = swag.posterior(2, seed=0), pickle.loads(pickle.dumps(swag))
    train(model, 2, swag)
    np.testing.assert_array_equal(*map(methods.all_weights, (posterior, copy.posterior(2, seed=0))))
    assert swag.posterior().settings["iterates"] == 5


def test_misuse(tmp_path):
    with pytest.warns(bdl.BayesWarning, match="two iterates"):
        train(network(), 1, swag := SWAG())
    with pytest.raises(ValueError, match="two iterates"):
        swag.posterior()
    with pytest.raises(ValueError, match="another model"):
        train(network(), 1, swag)
    with pytest.raises(ValueError, match="does not keep SWAG's moments"):
        train(network(), 2, SWAG(), keras.callbacks.BackupAndRestore(tmp_path))


def test_a_shared_batch_norm_pools_its_calls():
    inputs, norm = keras.Input((4,)), layers.BatchNormalization()
    model = keras.Model(inputs, layers.Dense(3)(norm(inputs) + norm(inputs + 4)))
    model.compile("sgd", bdl.likelihoods.Categorical())
    train(model, 2, swag := SWAG())
    mean, variance = swag.posterior(1, X).get_weights(0)[2:4]
    np.testing.assert_allclose([mean, variance], [X.mean(0) + 2, X.var(0) + 4], rtol=1e-5)
