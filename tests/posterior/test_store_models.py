"""What a store rebuilds by itself, and what it says that it cannot."""

import pickle

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf, tfd
from tfp_bdl import Posterior

X, Y = problems.classification()
TEXTS = np.array([["a b b"], ["c\u2028d a"], ["e\nf é"], ["a"]], dtype=object)
layers = keras.layers


def adapted(layer, data, dtype):
    layer.adapt(data)
    return keras.Sequential([keras.Input((1,), dtype=dtype), layer, layers.Dense(3)]), data


def with_lora():
    inputs, attention = keras.Input((2, 2)), layers.MultiHeadAttention(1, 4)
    model = keras.Model(inputs, layers.Dense(3)(attention(inputs, inputs)))
    attention.query_dense.enable_lora(2, lora_alpha=6)
    attention.query_dense.lora_kernel_b.assign(np.ones((2, 4)))
    return model, X.reshape(-1, 2, 2)


@keras.saving.register_keras_serializable("tests")
class Keeper(keras.Layer):
    """It keeps one number as an asset, and one among its variables."""

    offset, factor = 0.0, 1.0

    def call(self, inputs):
        return self.factor * inputs + self.offset

    def save_assets(self, folder):
        np.save(f"{folder}/offset.npy", self.offset)

    def load_assets(self, folder):
        self.offset = np.load(f"{folder}/offset.npy").item()

    def save_own_variables(self, store):
        store["factor"] = self.factor

    def load_own_variables(self, store):
        self.factor = float(store["factor"][()])


def with_own_state():
    keeper = Keeper()
    keeper.offset, keeper.factor = 2.0, 3.0
    return keras.Sequential([keras.Input((4,)), keeper, layers.Dense(3)]), X


@keras.saving.register_keras_serializable("tests")
class Projection(keras.Layer):
    """Its directions are neither in its config nor a weight, and it saves its weight by name."""

    def build(self, shape):
        self.directions, self.gain = np.array(keras.random.normal((shape[-1], 3))), 1.0
        self.bias = self.add_weight((3,))

    def call(self, inputs):
        return self.gain * inputs @ self.directions + self.bias

    def save_own_variables(self, store):
        store["bias"] = self.bias.numpy()

    def load_own_variables(self, store):
        for name in store:
            getattr(self, name).assign(store[name])


def with_attributes():
    model = keras.Sequential([keras.Input((4,)), Projection(), layers.Dense(3)])
    model.layers[0].gain = 3.0
    return model, X


MODELS = {
    "attributes": with_attributes,
    "latin-1": lambda: adapted(
        layers.StringLookup(output_mode="one_hot", encoding="latin-1"),
        np.array([[word.encode("latin-1")] for word in ("thé", "café", "eau")], object),
        "string",
    ),
    "strings": lambda: adapted(layers.StringLookup(output_mode="one_hot"), TEXTS, "string"),
    "integers": lambda: adapted(layers.IntegerLookup(output_mode="one_hot"), Y[:, None], "int64"),
    "tf-idf": lambda: adapted(layers.TextVectorization(9, output_mode="tf_idf"), TEXTS, "string"),
    "padded tf-idf": lambda: adapted(
        layers.TextVectorization(20, output_mode="tf_idf", pad_to_max_tokens=True), TEXTS, "string"
    ),
    "bins": lambda: adapted(layers.Discretization(num_bins=3), X[:, :1], None),
    "lora": with_lora,
    "own state": with_own_state,
}


@pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_comes_back_whole(kind, tmp_path):
    model, x = MODELS[kind]()
    expected = model(tf.constant(x))
    posterior = Posterior.from_model(model, num_draws=1)
    posterior.save(tmp_path)
    for copy in (Posterior.load(tmp_path), pickle.loads(pickle.dumps(posterior))):
        np.testing.assert_allclose(copy.predict_draws(x)[0], expected, atol=1e-5)
    dense = bdl.to_mean_field(model, num_data=9, layers=lambda layer: layer.trainable)
    assert dense(tf.constant(x)).shape == expected.shape


def test_another_vocabulary_is_refused(tmp_path):
    first, second = (
        adapted(layers.IntegerLookup(output_mode="one_hot"), np.array(values), "int64")[0]
        for values in ([[1], [1], [2]], [[1], [2], [2]])
    )
    Posterior.from_model(first, num_draws=1).save(tmp_path)
    with pytest.raises(ValueError, match=r"vocabulary=.* became"):
        Posterior.load(tmp_path, model=second)


def test_an_architecture_with_code_is_left_out(tmp_path):
    model = keras.Sequential([layers.Dense(3), layers.Lambda(lambda x: 2 * x)])
    with pytest.warns(bdl.BayesWarning, match="will need `model=`.*lambda"):
        collector = problems.collect(model, X, Y, bdl.likelihoods.Categorical(), directory=tmp_path)
    assert "__lambda__" not in next(tmp_path.glob("*/chain.json")).read_text()
    with pytest.raises(ValueError, match="`model` must be given"):
        Posterior.load(tmp_path)
    with pytest.raises(ValueError, match="`model` must have the weights"):
        Posterior.load(tmp_path, model=problems.dense(5))
    loaded = Posterior.load(tmp_path, model=model)
    np.testing.assert_array_equal(loaded.predict_draws(X), collector.posterior.predict_draws(X))


def test_an_architecture_that_keras_rebuilds_wrongly_is_named_when_saving(tmp_path):
    shared, inputs = layers.Dense(4), keras.Input((4,))
    inner = keras.Sequential([keras.Input((4,)), shared])
    posterior = Posterior.from_model(
        keras.Model(inputs, inner(inputs) + shared(inputs)), num_draws=1
    )
    with pytest.warns(bdl.BayesWarning, match="will need `model=`.*shared with a nested model"):
        posterior.save(tmp_path)
    with pytest.raises(ValueError, match="`model` must be given"):
        Posterior.load(tmp_path)


def test_saving_draws_no_seed(tmp_path):
    def next_weights(action):
        keras.utils.set_random_seed(0)
        action(Posterior.from_model(problems.dense(), num_draws=1))
        return problems.dense().get_weights()[0]

    np.testing.assert_array_equal(next_weights(lambda p: p.save(tmp_path)), next_weights(len))


@keras.saving.register_keras_serializable("tests")
class Centred(bdl.priors.Prior):
    def __init__(self, loc, inner):
        self.loc, self.inner = loc, inner

    def distribution(self, dtype="float32"):
        return tfd.Normal(tf.cast(self.loc, dtype), self.inner.scale)


@keras.saving.register_keras_serializable("tests")
class KnownNoise(bdl.likelihoods.Likelihood):
    def __init__(self, scales, **options):
        super().__init__(**options)
        self.scales = scales

    def distribution(self, outputs):
        return tfd.Normal(outputs, tf.cast(self.scales, outputs.dtype))


@pytest.mark.parametrize("array", [np.array, keras.ops.convert_to_tensor])
def test_arrays_and_objects_come_back_as_arguments(array, tmp_path):
    prior = Centred(array([[1.0, 2.0]]), bdl.priors.Normal(0.5))
    layer = bdl.layers.MeanFieldDense(2, num_data=9, use_bias=False, prior=prior)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").layers[0].kl() == layer.kl()
    Posterior.from_model(model, num_draws=1, likelihood=KnownNoise(array([1.0, 2.0]))).save(
        tmp_path
    )
    np.testing.assert_allclose(Posterior.load(tmp_path).predict([[0.0]]).aleatoric(), [[1, 4]])


def test_likelihoods_that_differ_deep_in_an_array_are_not_merged():
    posterior, scales = Posterior.from_model(problems.dense(), num_draws=1), np.ones((2, 2000))
    scales[1, 1000] = 2
    with pytest.raises(ValueError, match="same likelihood"):
        Posterior.merge(posterior.with_likelihood(KnownNoise(row)) for row in scales)


def test_a_likelihood_that_cannot_be_stored_is_named_when_saving(tmp_path):
    likelihood = KnownNoise(1.0)
    del likelihood.scales
    with pytest.warns(bdl.BayesWarning, match="will need `likelihood=`"):
        Posterior.from_model(problems.dense(), num_draws=1, likelihood=likelihood).save(tmp_path)
