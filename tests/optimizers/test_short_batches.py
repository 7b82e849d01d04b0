"""A batch counts by its rows."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, methods, problems
from tests.backends import tf

WIDTH = 400


def variance_ratio(sampler, size, as_data, model_type=problems.Constant):
    """The mean squared error of the draws over the exact variance, for `WIDTH` normal means."""
    y = np.random.default_rng(0).normal(size=(size, WIDTH)).astype("float32")
    model, collector = model_type(WIDTH), bdl.callbacks.SampleCollector(burn_in=1000, every=100)
    model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=100)
    problems.fit(model, as_data(y).repeat(), steps_per_epoch=3000, callbacks=[collector])
    errors = problems.weight_draws(collector.posterior) - y.sum(axis=0) / (size + 1)
    return np.mean(errors**2) * (size + 1)


def ours(y):
    return bdl.batches(y, y, batch_size=100)


def tensorflows(y):
    return tf.data.Dataset.from_tensor_slices((y, y)).shuffle(len(y)).batch(100)


class OwnStep(problems.Constant):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class OwnStatelessStep(problems.Constant):
    def train_step(self, state, batch):
        weights, others, slots, metrics = state

        def loss_of(weights):
            return self.loss(batch[1], self.stateless_call(weights, others, batch[0])[0])

        loss, gradients = backends.jax.value_and_grad(loss_of)(weights)
        weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
        return {"loss": loss}, (weights, others, slots, metrics)


OWN_STEP = OwnStatelessStep if backends.ON_JAX else OwnStep


@pytest.mark.parametrize(
    ("make", "size", "as_data", "model_type"),
    [
        (lambda n: bdl.optimizers.SGHMC(0.005, num_data=n), 101, ours, problems.Constant),
        (lambda n: bdl.optimizers.SGLD(0.05, num_data=n), 150, tensorflows, problems.Constant),
        (lambda n: bdl.optimizers.SGHMC(0.005, num_data=n), 201, tensorflows, OWN_STEP),
        (lambda n: bdl.optimizers.AutoSGHMC(num_data=n, exploration=0.3), 201, ours, OWN_STEP),
    ],
    ids=["one row over", "half a batch", "own step", "automatic"],
)
def test_the_posterior_has_its_exact_width(make, size, as_data, model_type):
    assert variance_ratio(make(size), size, as_data, model_type) == pytest.approx(1, abs=0.1)


def test_a_large_variable_takes_the_same_part_of_a_step():
    """Its update has branches. A weight's noise does not depend on its variable's size."""

    def first_weights(size):
        model, y = problems.Constant(size), np.ones((methods.SIZE, size))
        sampler = bdl.optimizers.SGHMC(methods.CYCLES, num_data=methods.SIZE, seed=0)
        model.compile(sampler, bdl.likelihoods.Normal(1.0))
        problems.fit(model, bdl.batches(y[:, :1], y, batch_size=10), epochs=3)
        return model.location.numpy()[:10]

    np.testing.assert_allclose(first_weights(20_000), first_weights(10), atol=1e-6)


def test_a_run_that_resumes_at_the_short_batch_takes_the_same_path(tmp_path):
    def script(folder, epochs):
        keras.utils.set_random_seed(0)
        model = methods.compiled(methods.OPTIMIZERS["SGHMC"]())
        collector = bdl.callbacks.SampleCollector(directory=folder / "samples")
        callbacks = [collector, bdl.callbacks.BackupAndRestore(folder / "backup")]
        data = bdl.batches(methods.X, methods.Y, batch_size=5).repeat()
        problems.fit(model, data, epochs=epochs, steps_per_epoch=4, callbacks=callbacks)
        return model.get_weights()

    script(tmp_path, epochs=1)
    np.testing.assert_array_equal(script(tmp_path, epochs=2), script(tmp_path / "alone", epochs=2))


def test_with_no_collector_the_size_of_a_whole_batch_is_learned_from_the_first():
    model, y = problems.Constant(1), np.ones((11, 1))
    sampler = bdl.optimizers.SGLD(0.01, num_data=11, prior=None, temperature=1e-8)
    model.compile(sampler, bdl.likelihoods.Normal(1.0))
    model.fit(y, y, batch_size=10, epochs=2, verbose=0)
    assert model.location.numpy() == pytest.approx(1 - (0.99 * 0.999) ** 2, rel=2e-3)


def test_smaller_batches_in_a_later_fit_are_whole():
    def second_fit(first_size):
        keras.utils.set_random_seed(0)
        model = methods.compiled(bdl.optimizers.SGLD(0.1, num_data=24))
        start = model.get_weights()
        problems.fit(
            model, bdl.batches(methods.X, methods.Y, batch_size=first_size), steps_per_epoch=1
        )
        model.set_weights(start)
        problems.fit(model, bdl.batches(methods.X, methods.Y, batch_size=6, seed=0))
        return model.get_weights()

    np.testing.assert_allclose(second_fit(24), second_fit(6), atol=1e-6)


def test_the_examples_are_counted_in_the_targets_and_a_new_size_soon_counts_as_whole():
    class Pooling(problems.Constant):
        def call(self, nodes):
            return self.location[tf.newaxis]

    model = Pooling(1)
    model.compile(bdl.optimizers.SGLD(0.01, num_data=10**12), bdl.likelihoods.Normal(1.0))
    for nodes in (40, 4):  # One graph, with one label.
        model.train_on_batch(np.ones((nodes, 1)), np.ones((1, 1)))
    assert model.location.numpy() == pytest.approx(1 - 0.99**2, rel=1e-3)

    model = problems.Constant(1)
    model.compile(bdl.optimizers.SGLD(0.01, num_data=10**12), bdl.likelihoods.Normal(1.0))
    for rows in (100, *[10] * 6):
        model.train_on_batch(np.ones((rows, 1)), np.ones((rows, 1)))
    assert model.location.numpy() == pytest.approx(1 - 0.99**3 * 0.999**4, rel=1e-3)
