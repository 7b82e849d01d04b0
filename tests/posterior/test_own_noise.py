"""Noise that a model draws for itself is aleatoric, and leaves each draw one function."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import only_tensorflow, tf
from tfp_bdl._posterior import per_draw

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")

X = np.float32([[1.0], [2.0], [1.0], [-1.0], [1.0]])
NORMAL = bdl.likelihoods.Normal(0.1)


@keras.saving.register_keras_serializable("tests")
class Latent(keras.Layer):
    """Adds noise of sd 0.5."""

    def __init__(self, source="own", **options):
        super().__init__(**options)
        self.source, self.seeds = source, keras.random.SeedGenerator(0)

    def call(self, mean):
        if self.source == "tensorflow":
            return mean + tf.random.normal(tf.shape(mean), stddev=0.5)
        seed = self.seeds if self.source == "own" else None
        return mean + keras.random.normal(ops.shape(mean), stddev=0.5, seed=seed)

    def compute_output_shape(self, shape):
        return shape

    def get_config(self):
        return super().get_config() | {"source": self.source}


def decoder(source="own"):
    nested = keras.Sequential([keras.Input((1,)), Latent(source)])
    last = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((1,)), nested, last])


def with_slopes(slopes, source="own", likelihood=NORMAL):
    states = [np.reshape(slopes, (-1, 1, 1))]
    return bdl.Posterior.from_chain(decoder(source), states, likelihood=likelihood)


@pytest.mark.parametrize("source", ["own", pytest.param("global", marks=only_tensorflow)])
@pytest.mark.parametrize("spread", [0.01, 0.5])
def test_only_the_doubt_about_the_weights_is_epistemic(spread, source):
    prediction = with_slopes(1 + spread * np.resize([-1, 1], 64), source).predict(X[:2])
    np.testing.assert_allclose(prediction.epistemic() ** 0.5, spread * X[:2], rtol=0.2)
    noise = (0.1**2 + 0.25 * (1 + spread**2)) ** 0.5
    np.testing.assert_allclose(prediction.aleatoric()[0] ** 0.5, noise, rtol=0.15)
    total = prediction.epistemic() + prediction.aleatoric()
    np.testing.assert_allclose(total, prediction.stddev() ** 2)


def test_one_draw_predicts_with_all_of_its_noise():
    posterior = bdl.Posterior.from_model(decoder(), num_draws=1, likelihood=NORMAL)
    prediction = pickle.loads(pickle.dumps(posterior.predict(X[:1])))
    assert prediction.epistemic().item() == 0
    assert prediction.aleatoric().item() ** 0.5 == pytest.approx(0.51, abs=0.05)
    y = np.random.default_rng(0).normal(1, 0.51, (200, 1))
    scores = posterior.evaluate(np.ones((200, 1)), y)
    assert scores["coverage_90"] == pytest.approx(0.9, abs=0.06)
    assert scores["nll"] == pytest.approx(bdl.metrics.nll(posterior.predict(np.ones((200, 1))), y))


def test_a_joint_sample_has_one_draw_and_other_noise_for_each_example():
    prediction = with_slopes(np.resize([0.8, 1.2], 64)).predict(np.ones((100, 1)), batch_size=50)
    samples = prediction.sample(40, seed=0)[..., 0]
    assert samples.mean(axis=1).std() == pytest.approx(0.2, abs=0.04)
    assert samples.std(axis=1).mean() == pytest.approx(0.51, abs=0.04)
    centred = samples - samples.mean(axis=1, keepdims=True)
    assert abs(np.corrcoef(centred[:, :50].ravel(), centred[:, 50:].ravel())[0, 1]) < 0.1


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_draw_is_the_same_in_any_batch_and_after_saving(is_eager, tmp_path):
    model = bdl.to_mean_field(decoder(), num_data=500)
    model.run_eagerly = is_eager
    posterior = bdl.Posterior.from_model(model, num_draws=3, likelihood=NORMAL)
    draws = posterior.predict_draws(X)
    assert draws.std(axis=0).min() > 0.05
    np.testing.assert_allclose(draws[:, 2], draws[:, 0], atol=1e-6)
    model(X)
    posterior.save(tmp_path)
    for each in (posterior, bdl.Posterior.load(tmp_path)):
        np.testing.assert_allclose(
            each.predict_draws(X[::-1], batch_size=2)[:, ::-1], draws, atol=1e-6
        )


@pytest.mark.parametrize("likelihood", [NORMAL, bdl.likelihoods.Bernoulli()])
def test_the_served_model_has_the_same_split(likelihood, tmp_path):
    posterior = with_slopes(np.linspace(2.9, 3.1, 64), likelihood=likelihood)
    expected, served = posteriors.summaries(posterior.predict(X)), posterior.as_model()
    assert (expected["epistemic"] < 0.02 * expected["aleatoric"]).all()
    served.save(tmp_path / "served.keras")
    for each in (served, keras.saving.load_model(tmp_path / "served.keras")):
        posteriors.assert_agree(each(X), expected)


def test_the_diagnostics_see_the_weights_and_not_the_noise():
    model = bdl.to_mean_field(decoder(), num_data=500)
    posterior = bdl.Posterior.from_model(model, num_draws=20, likelihood=NORMAL)
    [head] = per_draw.read_draws(posterior, X[:1], batch_size=8).heads
    assert head.values.std() == pytest.approx(0.01, rel=0.5)


@only_tensorflow
def test_noise_that_cannot_be_repeated_has_no_split():
    posterior = with_slopes(np.linspace(0.99, 1.01, 256), "tensorflow")
    prediction = posterior.predict(X[:1])
    assert prediction.stddev().item() == pytest.approx(0.51, abs=0.08)
    for part in (prediction.epistemic, prediction.aleatoric):
        with pytest.raises(NotImplementedError, match=r"`keras\.random`"):
            part()
    assert set(posterior.as_model()(X)) == {"mean", "stddev", "low", "high"}


def test_state_that_is_carried_from_batch_to_batch_is_refused():
    inputs = keras.Input((2, 1), batch_size=1)
    stateful = keras.Model(inputs, layers.SimpleRNN(1, stateful=True)(inputs))
    with pytest.raises(ValueError, match="from one batch to the next"):
        bdl.Posterior.from_model(stateful, num_draws=1).predict_draws(np.ones((1, 2, 1)))


def test_a_seed_generator_outside_the_model_is_refused():
    seeds = keras.random.SeedGenerator(0)
    noisy = layers.Lambda(lambda x: keras.random.normal(ops.shape(x), seed=seeds), (1,))
    with pytest.raises(ValueError, match="no part of it"):
        bdl.Posterior.from_model(
            keras.Sequential([keras.Input((1,)), noisy]), num_draws=1
        ).predict_draws(X)


def test_batch_statistics_in_inference_are_the_users_choice():
    class OnItsBatch(layers.BatchNormalization):
        def call(self, inputs):
            return super().call(inputs, training=True)

    model = keras.Sequential([keras.Input((1,)), OnItsBatch()])
    with pytest.warns(bdl.BayesWarning, match="depend on its batch"):
        [found] = bdl.Posterior.from_model(model, num_draws=1).predict_draws(X)
    np.testing.assert_allclose(found, model(X), atol=1e-5)


def test_some_examples_keep_their_split_of_the_uncertainty_and_their_samples():
    whole = with_slopes([0.5, 1.5]).predict(X)
    expected, part = whole.epistemic(), whole[1:][[2, 0]]
    np.testing.assert_allclose(part.epistemic(), expected[[3, 1]])
    np.testing.assert_allclose(part[0].aleatoric(), whole.aleatoric()[[3]])
    np.testing.assert_allclose(part.sample(20, seed=0).mean(axis=0), X[[3, 1]], atol=0.7)
