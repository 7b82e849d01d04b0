"""A `num_data` that is known to be wrong is refused, for samplers and for variational layers."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import only_tensorflow, tf
from tests.methods import SIZE, X, Y
from tfp_bdl._keras import fitting

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")


@pytest.fixture(params=["sampler", "collector", "layer"])
def train(request):
    """It fits one model, with `num_data=SIZE`, so that every later call uses the same trace."""
    if request.param == "layer":
        model = methods.compiled("sgd", methods.mean_field())
    else:
        model = methods.compiled(bdl.optimizers.SGLD(0.01, num_data=SIZE))

    def train(*data, **options):
        callbacks = [bdl.callbacks.SampleCollector()] * (request.param == "collector")
        model.fit(*data, callbacks=callbacks, shuffle=len(data) > 1, verbose=0, **options)

    train.model = model
    return train


def assert_refused(train, count, *data, steps=0, **options):
    model = train.model
    before, first = model.get_weights(), model.optimizer.iterations.numpy()
    with pytest.raises(ValueError, match=f"which is {count} in this `fit`.*num_data={SIZE}"):
        train(*data, **options)
    taken = model.optimizer.iterations.numpy() - first
    # An older Keras's own optimizer also counts the call that finds the data's end.
    assert taken == steps or (problems.IS_OLD_KERAS and steps and taken == steps + 1)
    assert steps or all(map(np.array_equal, model.trainable_weights, before[:1]))


class Batches(keras.utils.PyDataset):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return X[: self.sizes[index]], Y[: self.sizes[index]]


def test_a_size_that_the_data_states_is_checked_before_any_step(train):
    assert_refused(train, 18, X, Y, validation_split=0.25)
    train(X, Y, batch_size=6)
    assert_refused(train, 48, np.tile(X, (2, 1)), np.tile(Y, 2))
    assert_refused(train, 12, bdl.batches(X[:12], Y[:12], batch_size=6).repeat(), steps_per_epoch=4)
    assert_refused(train, 15, Batches(6, 6, 3))
    train(bdl.batches(X, Y, batch_size=6).repeat(3))
    train(Batches(6, 6, 6, 6))
    train(Batches(7, 7, 7))  # It may have dropped the remainder.


def test_batches_of_many_sizes_are_counted_in_the_first_epoch(train):
    train(Batches(3, 6, 6, 6, 3))
    assert_refused(train, 12, Batches(3, 6, 3), steps=3, epochs=2, validation_data=(X, Y))


@only_tensorflow
def test_a_pipeline_is_read_from_its_stages_or_counted(train):
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    double = rows.concatenate(rows).shuffle(8)
    assert_refused(train, 48, double.batch(6).prefetch(1).repeat(), steps_per_epoch=2)
    assert_refused(train, 48, problems.of_unknown_length(double).batch(6), steps=8, epochs=2)
    train(rows.batch(7, drop_remainder=True))
    train(rows.repeat().batch(6), steps_per_epoch=2)

    def pairs_apart(x, y):
        return tf.reshape(x, [-1, 4]), tf.reshape(y, [-1])

    pairs = tf.data.Dataset.from_tensor_slices((X.reshape(12, 2, 4), Y.reshape(12, 2)))
    train(pairs.batch(3).map(pairs_apart))


@only_tensorflow
def test_what_may_be_a_part_of_the_data_or_several_passes_is_not_refused(monkeypatch):
    model = methods.compiled(bdl.optimizers.SGLD(0.01, num_data=SIZE))
    rows = tf.data.Dataset.from_tensor_slices((X, Y))
    for data in (
        rows.shard(2, 0).batch(6),
        rows.batch(6).take(1),
        (e for e in [(X[:6], Y[:6])] * 9),
    ):
        with pytest.warns(bdl.BayesWarning, match="Unless that is a part"):
            problems.fit(model, data)
    monkeypatch.setattr(fitting, "may_have_shards", lambda model: True)
    problems.fit(model, bdl.batches(X[:12], Y[:12], batch_size=6))


@only_tensorflow
def test_on_replicas_and_under_a_loss_scale():
    with methods.mirrored(2).scope():
        sampler = bdl.optimizers.SGLD(0.01, num_data=SIZE)
        model = methods.compiled(keras.optimizers.LossScaleOptimizer(sampler))
    with pytest.raises(ValueError, match="which is 12 in this `fit`"):
        problems.fit(model, bdl.batches(X[:12], Y[:12], batch_size=6))
    assert sampler.iterations.numpy() == 0


def test_a_layer_that_is_made_late_is_checked_and_a_frozen_one_is_not():
    class Late(keras.Layer):
        def build(self, shape):
            self.inner = bdl.layers.MeanFieldDense(3, num_data=5)

        def call(self, x):
            return self.inner(x)

    model = keras.Sequential([Late()])
    model.compile("sgd", bdl.likelihoods.Categorical())
    with pytest.raises(ValueError, match="num_data=5"):
        model.fit(X, Y, verbose=0)
    frozen = bdl.layers.MeanFieldDense(3, num_data=5, trainable=False)
    assert methods.compiled("sgd", [frozen]).fit(X, Y, verbose=0).history["loss"]
