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
from tfp_bdl._model import training_pass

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


@pytest.mark.parametrize("kind", [tasks.Task, tasks.Tracking])
def test_a_preprocessors_statistics_survive_a_store_and_a_pickle(kind, tmp_path):
    model, x, _ = tasks.images()
    statistics = layers.Normalization()
    statistics.adapt(x)
    augmented = [
        keras.Input((None, None, 1)),
        layers.RandomFlip(),
        statistics,
        layers.Resizing(3, 4),
    ]
    model = kind(model.backbone, keras.Sequential(augmented))
    expected = model(model.preprocessor(x, training=False))
    (posterior := point(model)).save(tmp_path)
    for each in (posterior, bdl.Posterior.load(tmp_path), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(each.predict_draws(x)[0], expected, atol=1e-5)


def test_a_tokenizer_survives_a_store(tmp_path):
    model, x, _ = tasks.texts()
    point(model).save(tmp_path)
    found = bdl.Posterior.load(tmp_path).predict_draws(x)[0]
    np.testing.assert_allclose(found, model.predict(x), atol=1e-5)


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
    outputs = training_pass(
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


@only_tensorflow
def test_a_preprocessor_may_branch_on_a_tensor_as_it_may_in_a_dataset():
    class Branching(tasks.Task):
        def preprocess_samples(self, x, y=None, sample_weight=None):
            if tf.reduce_max(x) <= 1:
                x = 255 * x
            return super().preprocess_samples(x, y, sample_weight)

    task, x, _ = tasks.images()
    served = point(Branching(task.backbone, task.preprocessor)).as_model()
    np.testing.assert_allclose(served(x / 255)["mean"], keras.ops.softmax(task.predict(x)), 1e-4)


def test_a_mean_field_copy_takes_raw_inputs(tmp_path):
    task, x, _ = tasks.images()
    bdl.to_mean_field(task, num_data=len(x), use_mean=True).save(tmp_path / "a.keras")
    found = keras.saving.load_model(tmp_path / "a.keras").predict(x, verbose=0)
    np.testing.assert_allclose(found, task.predict(x), atol=1e-5)


@pytest.mark.parametrize("make", [tasks.texts, tasks.pixels])
def test_laplace_is_that_of_the_preprocessed_data(make):
    task, x, y = make()
    pairs = [(task, x, y), (task.backbone, *task.preprocess_samples(x, y)[:2])]
    options = {"likelihood": LIKELIHOOD, "prior": bdl.priors.Normal(), "layers": "all", "seed": 0}
    found, wanted = (bdl.laplace(*each, **options).predict_draws(each[1]) for each in pairs)
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_iblm_sees_the_preprocessed_data():
    def initialised(*, is_task):
        head = bdl.layers.MeanFieldDense(3, num_data=len(tasks.LABELS), seed=0)
        inputs, converter = keras.Input((3, 4, 1)), tasks.Converter(1 / 255)
        backbone = keras.Model(inputs, head(layers.Flatten()(inputs)))
        model = tasks.Task(backbone, converter if is_task else None)
        x = tasks.IMAGES if is_task else np.asarray(converter(tasks.IMAGES))
        bdl.initializers.iblm(model, x, tasks.LABELS, likelihood=LIKELIHOOD, seed=0, verbose=0)
        return head.kernel.numpy()

    np.testing.assert_allclose(initialised(is_task=True), initialised(is_task=False), atol=1e-3)


@only_tensorflow
def test_a_kernels_target_scores_the_preprocessed_batch():
    task, x, y = tasks.pixels()
    target = bdl.mcmc.ModelTarget(task, likelihood=LIKELIHOOD)
    found = target.log_likelihood_fn(*target.initial_state, (x, y))
    np.testing.assert_allclose(-np.mean(found), LIKELIHOOD(y[:, ::2, ::2], task.predict(x)), 1e-5)


def test_sgfs_does_not_preprocess_twice():
    def trained(*, is_task):
        keras.utils.set_random_seed(0)
        task, x, y = tasks.images()
        model, x = (task, x) if is_task else (task.backbone, task.preprocessor(x))
        model.compile(bdl.optimizers.SGFS(alpha=1.0, num_data=len(y), seed=0), LIKELIHOOD)
        bdl.optimizers.SGFS.prepare(model)
        model.fit(bdl.batches(x, y, batch_size=6, seed=0), shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(trained(is_task=True), trained(is_task=False), atol=1e-4)


@pytest.mark.parametrize("source", ["collector", "swag", "swag on given inputs"])
def test_batch_norm_is_measured_on_inputs_that_were_preprocessed_once(source):
    task, x, y = tasks.images(hidden=[layers.BatchNormalization()])
    task.compile(bdl.optimizers.SGLD(1e-3, num_data=len(y), seed=0), LIKELIHOOD)
    is_swag = source != "collector"
    callback = bdl.callbacks.SWAG() if is_swag else bdl.callbacks.SampleCollector()
    problems.fit(task, bdl.batches(x, y, batch_size=6, seed=0), epochs=2, callbacks=[callback])
    given = x if source == "swag on given inputs" else None
    tasks.assert_has_own_statistics(
        task, callback.posterior(1, given) if is_swag else callback.posterior
    )
