"""What is read from Keras's frames, and the error if a later Keras keeps it elsewhere."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods, problems
from tests.methods import X, Y
from tfp_bdl._keras import datasets, fitting, keras_internals, probes
from tfp_bdl.callbacks._run import Run


def test_what_a_callback_can_learn_of_the_fit():
    x, y = problems.classification(40)
    model, seen = problems.dense(activation="softmax"), {}
    model.compile("sgd", "sparse_categorical_crossentropy")

    def look(*_):
        run = Run.of(callback)
        seen.update(fit=run.fit, count=run.measure_batch_size(), ended=run.fit.has_ended())

    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch or look()
    )
    model.fit(x, y, batch_size=16, callbacks=[callback], verbose=0)
    fit = seen["fit"]
    assert (fit.x is x, fit.y is y, fit.num_batches, seen["count"]) == (True, True, 3, 16)
    assert callback in fit.callbacks
    assert fitting._element_spec(fit)[0].shape[1] == 4
    assert (seen["ended"], fit.has_ended()) == (False, True)
    assert probes.running_fit() is None


@pytest.mark.parametrize(("repeats", "asked"), [(None, 3), (None, 4), (3, 3), (3, None), (5, 3)])
def test_an_epoch_is_as_long_as_keras_makes_it(repeats, asked):
    model, seen = problems.dense(), []
    model.compile("sgd", "mse", steps_per_execution=2)
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.extend([run := Run.of(callback), run.fit.initial_epoch]),
    )
    data = tf.data.Dataset.from_tensors((np.ones((1, 4)), np.ones(1))).repeat(repeats)
    options = {"epochs": 2, "initial_epoch": 1, "steps_per_epoch": asked}
    problems.fit(model, data, callbacks=[callback], **options)
    assert (seen[0].batches_per_epoch, seen[1]) == (model.optimizer.iterations.numpy(), 1)


def test_a_regularizer_sees_the_running_loss_and_the_fit_but_not_during_validation():
    seen = []

    class Spy(keras.Regularizer):
        def __call__(self, kernel):
            call = probes.running_loss()
            seen.append((call, call and call.compiled_loss(), probes.running_fit() is not None))
            return 0 * keras.ops.sum(kernel)

    layer = keras.layers.Dense(1, kernel_initializer="zeros", kernel_regularizer=Spy())
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.0), loss="mse", run_eagerly=True)
    data = np.ones((2, 1)), np.full((2, 1), 3.0)
    model.fit(*data, validation_data=data, verbose=0)
    call, loss, _ = seen[-1]
    assert (call.model, loss, call.y_pred.shape) == (model, 9, (2, 1))
    assert [is_fitting for _, _, is_fitting in seen[-2:]] == [True, False]
    assert model.losses
    assert seen[-1] == (None, None, False)


def test_a_dataset_sees_both_sides_of_the_peek_and_a_loss_sees_the_steps_inputs():
    sides, inputs = [], []

    class Watched(fitting.WrappedDataset):
        def cardinality(self):
            sides.append(fitting.side_of_peek())
            return super().cardinality()

    def loss(y, outputs):
        inputs.append(fitting.training_batch())
        return outputs

    model, source = problems.dense(), tf.data.Dataset.from_tensors((np.ones((2, 4)), np.ones(2)))
    model.compile("sgd", loss)
    problems.fit(model, Watched(source))
    assert [side for side in sides if side] == ["before", "after"]
    assert inputs[-1].shape == (2,)
    assert datasets.sources_of(Watched(source)) == [source]


def test_a_users_own_fit_is_a_hand_written_loop():
    model, collector = methods.compiled("sgd"), bdl.callbacks.SampleCollector(every=2)

    def fit(x, y):
        callbacks = keras.callbacks.CallbackList([collector], model=model)
        epoch_iterator = range(4)
        callbacks.on_train_begin()
        for step in epoch_iterator:
            callbacks.on_train_batch_end(step, model.train_on_batch(x, y, return_dict=True))
        callbacks.on_train_end()

    fit(X, Y)
    assert collector.posterior.steps == [2, 4]


def test_a_probe_raises_if_keras_lacks_its_method_or_its_variable():
    with pytest.raises(probes.LostProbeError, match=r"cannot find `Model\.renamed`"):
        probes.locals_of("renamed", "x")
    look = keras.callbacks.LambdaCallback(on_train_begin=lambda _: probes.locals_of("fit", "gone"))
    with pytest.raises(probes.LostProbeError, match="cannot find `gone` of `fit`"):
        methods.compiled("sgd").fit(X, Y, callbacks=[look], verbose=0)


def test_a_fit_on_replicas_whose_peek_cannot_be_found_is_refused(monkeypatch):
    with methods.mirrored(2).scope():
        model = methods.compiled("sgd")
    monkeypatch.setattr(probes, "callee_of_fit", lambda: (model, "Batches.__init__", {"Batches"}))
    with pytest.raises(probes.LostProbeError, match="peeks at the data"):
        problems.fit(model, bdl.batches(X, Y, batch_size=8))


def test_a_fit_that_ignores_the_restored_epoch_is_refused(monkeypatch, tmp_path):
    model, data = methods.compiled("sgd"), bdl.batches(X, Y, batch_size=8)
    problems.fit(model, data, callbacks=[bdl.callbacks.BackupAndRestore(tmp_path)])
    monkeypatch.setattr(keras_internals, "set_initial_epoch", lambda *_: None)
    with pytest.raises(probes.LostProbeError, match="restored epoch"):
        problems.fit(model, data, epochs=2, callbacks=[bdl.callbacks.BackupAndRestore(tmp_path)])


def test_a_patched_fit_and_a_callback_list_that_knows_no_better(monkeypatch):
    """Experiment trackers patch `fit`."""
    original = keras.Model.fit

    def fit(self, *arguments, **options):
        return original(self, *arguments, **options)

    monkeypatch.setattr(keras.Model, "fit", fit)
    model, collector = (
        methods.compiled("sgd"),
        bdl.callbacks.SampleCollector(every=1, max_samples=3),
    )
    callbacks = keras.callbacks.CallbackList([collector], True, model=model, epochs=4, steps=1)
    data = bdl.batches(X, Y, batch_size=8)
    model.fit(data, epochs=4, callbacks=callbacks, shuffle=False, verbose=0)
    assert collector.posterior.steps == [4, 8, 12]
