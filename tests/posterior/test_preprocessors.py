"""A posterior of a keras-hub task takes what the task's `predict` takes."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors, problems, tasks
from tests.backends import ON_JAX, only_tensorflow, tf
from tfp_bdl._model import preprocessing_layer, substitution

LIKELIHOOD = bdl.likelihoods.Categorical()


def point(model):
    return bdl.Posterior.from_model(model, num_draws=1, likelihood=LIKELIHOOD)


@pytest.mark.parametrize("make", [tasks.images, tasks.texts])
def test_predictions_and_scores_are_the_tasks(make):
    model, x, y = make()
    posterior = point(model)
    logits = model.predict(x)
    model.preprocessor = None
    np.testing.assert_allclose(posterior.predict_draws(x, batch_size=5)[0], logits, atol=1e-5)
    assert posterior.evaluate(x, y)["nll"] == pytest.approx(float(LIKELIHOOD(y, logits)), 1e-5)
    sets = bdl.conformalize(posterior, x, y).sets(x, 0.5)
    assert sets[np.arange(len(y)), logits.argmax(axis=1)].all()


def test_texts_may_be_a_column_or_bytes():
    model, x, _ = tasks.texts()
    posterior = point(model)
    for each in (pd.Series(x), np.array(x, "S")):
        np.testing.assert_allclose(posterior.predict_draws(each)[0], model.predict(x), atol=1e-5)


def test_the_targets_that_a_preprocessor_gives_are_scored():
    model, x, y = tasks.pixels()
    expected = float(LIKELIHOOD(y[:, ::2, ::2], model.predict(x)))
    assert point(model).evaluate(x, y)["nll"] == pytest.approx(expected, 1e-5)


def test_a_preprocessors_statistics_survive_a_store_and_a_pickle(tmp_path):
    model, x, _ = tasks.images()
    statistics = layers.Normalization()
    statistics.adapt(x)
    augmented = [
        keras.Input((None, None, 1)),
        layers.RandomFlip(),
        statistics,
        layers.Resizing(3, 4),
    ]
    model = tasks.Task(model.backbone, keras.Sequential(augmented))
    expected = model(model.preprocessor(x, training=False))
    (posterior := point(model)).save(tmp_path)
    for each in (posterior, bdl.Posterior.load(tmp_path), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(each.predict_draws(x)[0], expected, atol=1e-5)


def test_each_member_of_an_ensemble_runs_its_own_preprocessor():
    models = [tasks.images(scale)[0] for scale in (1 / 255, 1 / 100)]
    ensemble = bdl.Posterior.merge(map(point, models))
    expected = [model.predict(tasks.IMAGES) for model in models]
    np.testing.assert_allclose(ensemble.predict_draws(tasks.IMAGES), expected, atol=1e-5)


@only_tensorflow
def test_a_collectors_last_sample_is_the_trained_task():
    model, x, y = tasks.images()
    posterior = problems.collect(model, x, y, LIKELIHOOD).posterior
    np.testing.assert_allclose(posterior.predict_draws(x)[-1], model.predict(x), atol=1e-5)


class Around(keras.Model):
    """It hands on the preprocessor of the model inside it."""

    def __init__(self, task):
        super().__init__()
        self.task, self.built = task, True

    preprocessor = property(lambda self: self.task.preprocessor)
    preprocess_samples = property(lambda self: self.task.preprocess_samples)

    def call(self, x):
        return self.task(x)


@pytest.mark.parametrize("wrap", [lambda model: model, Around], ids=["alone", "nested"])
def test_a_training_pass_takes_raw_inputs(wrap):
    task, x, _ = tasks.images()
    model, x = wrap(task), keras.ops.convert_to_tensor(x)
    outputs = substitution.training_pass(
        model, [keras.ops.convert_to_tensor(each.numpy()) for each in model.variables], x
    )[0]
    np.testing.assert_allclose(outputs, task.predict(x), atol=1e-5)
    np.testing.assert_allclose(point(model).predict_draws(x)[0], outputs, atol=1e-5)


@pytest.mark.parametrize("make", [tasks.images, tasks.texts])
def test_the_served_model_takes_raw_inputs(make, tmp_path):
    model, x, _ = make()
    posterior = posteriors.perturbed(model, LIKELIHOOD, 3)
    if ON_JAX and make is tasks.texts:
        with pytest.raises(NotImplementedError, match="JAX cannot trace text"):
            posterior.as_model()
        return
    served, expected = posterior.as_model(), posteriors.summaries(posterior.predict(x))
    posteriors.assert_agree(served(x := keras.ops.convert_to_tensor(x)), expected)
    if not ON_JAX:
        served.export(tmp_path, verbose=False)
        loaded = tf.saved_model.load(tmp_path)
        posteriors.assert_agree(loaded.serve(x), expected)


def test_a_preprocessor_can_become_a_layer(tmp_path):
    task, x, _ = tasks.images()
    preprocessing_layer.prepended(task, task.preprocessor, task.backbone).save(tmp_path / "a.keras")
    found = keras.saving.load_model(tmp_path / "a.keras").predict(x, verbose=0)
    np.testing.assert_allclose(found, task.predict(x), atol=1e-5)
