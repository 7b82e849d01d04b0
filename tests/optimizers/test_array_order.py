"""A sampler in `fit` on arrays gets fresh batches, though Keras would repeat one order."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.methods import SIZE, X, Y

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")


def test_the_posterior_of_a_mean_is_not_shifted():
    """With one order, each mean is off by 0.4 of the posterior's standard deviation."""
    size, count = 256, 200
    y = np.random.default_rng(0).normal(size=(size, count)).astype("float32")
    model, sampler = problems.Constant(count), bdl.optimizers.SGHMC(0.01, num_data=size)
    model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=32)
    collector = bdl.callbacks.SampleCollector(burn_in=160)
    model.fit(y, y, batch_size=8, epochs=65, callbacks=[collector], verbose=0)
    errors = problems.weight_draws(collector.posterior).mean(0) - y.sum(0) / (size + 1)
    assert np.sqrt(np.mean(errors**2) * (size + 1)) < 0.22


def test_each_epoch_of_each_fit_has_every_row_once_with_its_weight_in_a_new_order():
    def note(batch, logs):
        totals.append(logs["loss"] * (batch + 1))

    rows, totals = np.arange(8, dtype="float32")[:, None], []
    model = problems.Constant(1)
    model.compile(bdl.optimizers.SGLD(0.1, num_data=8), lambda y, outputs: 1 + 0 * outputs[:, 0])
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    for epochs in (2, 1, 1):
        options = {"epochs": epochs, "callbacks": callbacks, "verbose": 0}
        model.fit(rows, rows, sample_weight=rows[:, 0], batch_size=1, **options)
    orders = np.diff(np.reshape(totals, (4, 8)), prepend=0).round()
    np.testing.assert_array_equal(np.sort(orders), [range(8)] * 4)
    assert len(np.unique(orders, axis=0)) == 4


def test_a_resumed_run_has_the_same_orders(tmp_path):
    def script(folder, epochs):
        keras.utils.set_random_seed(0)
        model = methods.compiled(bdl.optimizers.SGLD(0.05, num_data=SIZE))
        collector = bdl.callbacks.SampleCollector(directory=folder / "samples")
        callbacks = [collector, bdl.callbacks.BackupAndRestore(folder / "backup")]
        model.fit(X, Y, batch_size=5, epochs=epochs, callbacks=callbacks, verbose=0)
        return methods.all_weights(collector.posterior)

    script(tmp_path, 1)
    np.testing.assert_array_equal(script(tmp_path, 3), script(tmp_path / "alone", 3))


def test_turning_the_shuffle_off_gets_a_warning():
    model = methods.compiled(bdl.optimizers.SGLD(0.05, num_data=SIZE))
    with pytest.warns(bdl.BayesWarning, match="Leave `shuffle` out"):
        model.fit(X, Y, batch_size=6, shuffle=False, verbose=0)
