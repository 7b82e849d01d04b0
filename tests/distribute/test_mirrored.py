"""Every method on the replicas of one host, with the scope as the only change."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods, problems
from tests.methods import SIZE, X, Y, mirrored

pytestmark = pytest.mark.slow

ONE_DEVICE = tf.distribute.get_strategy()


def train(strategy, name, *, batch_size, **options):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = methods.compiled(methods.OPTIMIZERS[name](21), **options)
    collector = bdl.callbacks.SampleCollector(every=1)
    data = bdl.batches(X[:21], Y[:21], batch_size=batch_size)
    problems.fit(model, data, epochs=2, callbacks=[collector])
    return model, collector.posterior


def assert_same_path(found, expected):
    assert found.steps == expected.steps
    np.testing.assert_allclose(methods.all_weights(found), methods.all_weights(expected), atol=2e-5)


@pytest.mark.parametrize("name", [name for name in methods.OPTIMIZERS if name != "SGFS"])
def test_replicas_stay_identical_and_follow_one_device(name):
    """The replicas' shares of an epoch's last batch are one example and none.

    Diagonal SGFS is left to the test of two workers.
    """
    sizes = {"batch_size": 10}
    model, posterior = train(mirrored(2), name, **sizes)
    methods.assert_copies_are_identical(model.variables + model.optimizer.variables)
    alone, expected = train(ONE_DEVICE, name, **sizes)
    assert_same_path(posterior, expected)
    for found, wanted in zip(model.optimizer.variables, alone.optimizer.variables, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-5, err_msg=found.path)


def test_the_default_all_reduce_and_a_variable_that_skips_its_noise():
    sizes = {"batch_size": 12, "outputs": 5000}
    model, posterior = train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), "SGHMC", **sizes)
    methods.assert_copies_are_identical(model.variables + model.optimizer.variables)
    assert_same_path(posterior, train(ONE_DEVICE, "SGHMC", **sizes)[1])


@pytest.mark.parametrize("repeats", [False, True])
def test_prefetching_does_not_shift_the_order_of_a_tiny_dataset(repeats):
    def weights_after_training(strategy):
        keras.utils.set_random_seed(0)
        data = bdl.batches(X, Y, batch_size=12)
        with strategy.scope():
            model = methods.compiled(keras.optimizers.SGD(0.5), steps_per_execution=2)
            source = data.repeat().prefetch(8) if repeats else data
            problems.fit(model, source, epochs=3, steps_per_epoch=2 if repeats else None)
        return model.get_weights()[0]

    np.testing.assert_allclose(*map(weights_after_training, (mirrored(2), ONE_DEVICE)), atol=1e-6)


@pytest.mark.parametrize("name", ["convolution", "sde"])
def test_replicas_draw_their_own_noise(name):
    with mirrored(2).scope():
        model = methods.compiled("sgd", methods.RANDOM_LAYERS[name]())
    forward = tf.function(lambda: mirrored(2).run(lambda: model(X[:2], training=True)))
    outputs = np.ravel([forward().values, forward().values])
    assert len(set(outputs)) == len(outputs)
    methods.assert_copies_are_identical(model.variables)


@pytest.mark.parametrize("name", ["convolution", "sde"])
def test_the_kls_gradient_and_logs_are_those_of_one_device(name):
    """The SDE's drift and grid are held constant, so that every path has the same KL."""

    def random_layers():
        if name == "convolution":
            return methods.convolution()
        [layer] = methods.sde(kl_estimator="standard", gradient="adjoint", random_steps=False)
        layer.drift.weights[0].trainable = False
        return [layer]

    def step_of_the_kl_alone(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            # The last layer makes the replicas meet, which would cut an `add_loss` short.
            layers = [*random_layers(), keras.layers.BatchNormalization(synchronized=True)]
            model = methods.compiled(keras.optimizers.SGD(1.0), layers)
        before = [variable.numpy() for variable in model.trainable_weights]
        data = bdl.batches(X, Y, sample_weight=np.zeros(SIZE), batch_size=SIZE)
        logs = problems.fit(model, data).history
        steps = [np.ravel(v - old) for v, old in zip(model.trainable_weights, before, strict=True)]
        return np.concatenate([*steps, logs["kl"], logs["loss"]])

    found, expected = map(step_of_the_kl_alone, (mirrored(2), ONE_DEVICE))
    assert np.abs(expected[:-2]).max() > 0.01
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_iblm_starts_every_replica_as_it_starts_one_device():
    def start(strategy):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            hidden = bdl.layers.MeanFieldDense(5, num_data=SIZE)
            layers = [hidden, keras.layers.BatchNormalization(synchronized=True)]
            model = keras.Sequential([*layers, bdl.layers.MeanFieldDense(3, num_data=SIZE)])
            model.compile(keras.optimizers.SGD(0.0), bdl.likelihoods.Categorical())
        data = bdl.batches(X, Y, batch_size=12)
        with strategy.scope():
            logs = problems.fit(model, data, callbacks=[bdl.callbacks.IBLM(data)]).history
        np.testing.assert_allclose(logs["loss"], np.add(logs["nll"], logs["kl"]), rtol=1e-5)
        return model

    model = start(mirrored(2))
    methods.assert_copies_are_identical(model.variables)
    assert model.layers[-1].kernel_raw_scale.numpy().std() > 0
    for found, wanted in zip(
        model.trainable_weights, start(ONE_DEVICE).trainable_weights, strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


class Replica(keras.Layer):
    """Shows the first input of the share that each example ran in."""

    def call(self, x):
        return 0 * x[:, :1] + x[0, 0]


def test_prediction_deals_each_batch_out_among_the_replicas():
    with mirrored(3).scope():
        model = keras.Sequential([keras.Input((4,)), Replica()])
    outputs = bdl.Posterior.from_model(model, num_draws=1).predict_draws(X[:7], batch_size=6)
    assert outputs.ravel().tolist() == X[[0, 0, 2, 2, 4, 4, 6], 0].tolist()


@pytest.mark.parametrize("name", ["local", "sde", "dropout"])
def test_a_draw_is_the_same_function_on_every_replica(name):
    layers = methods.RANDOM_LAYERS.get(name, lambda: [keras.layers.Dropout(0.5)])
    posterior = bdl.Posterior.from_model(methods.compiled("sgd", layers()), num_draws=3)
    expected = posterior.predict_draws(X, batch_size=11)
    with mirrored(3).scope():
        np.testing.assert_allclose(posterior.predict_draws(X, batch_size=11), expected, atol=1e-5)


def test_masks_and_several_inputs_survive_the_split(tmp_path):
    with mirrored(2).scope():
        inputs = {
            "tokens": keras.Input((3,), dtype="int32", name="tokens"),
            "extra": keras.Input((3, 2), name="extra"),
        }
        embedded = keras.layers.Embedding(3, 2, mask_zero=True)(inputs["tokens"])
        model = keras.Model(inputs, [keras.layers.Dense(3)(embedded), 2 * inputs["extra"]])
    likelihoods = [bdl.likelihoods.Categorical(), bdl.likelihoods.Normal(1.0)]
    posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihoods)
    posterior.save(tmp_path)
    tokens = np.int32([[1, 2, 0], [1, 0, 0], [2, 2, 2]])
    x, y = {"tokens": tokens, "extra": np.ones((3, 3, 2))}, (tokens, np.zeros((3, 3, 2)))
    assert posterior.evaluate(x, y) == pytest.approx(bdl.Posterior.load(tmp_path).evaluate(x, y))
