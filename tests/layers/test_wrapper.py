"""`MeanField` around any layer, and `to_mean_field(layers="all")`."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors, problems
from tests.backends import tf
from tfp_bdl.layers import MeanField

rng = np.random.default_rng(0)
TOKENS = np.int32([[1, 2, 0, 0], [3, 8, 4, 1], [5, 0, 0, 0]])


def adam(steps):
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, steps))


def test_a_wrapped_layer_reaches_the_optimum_of_the_elbo_in_a_compiled_loop_of_the_users():
    x = np.float32(rng.normal(size=(50, 3)) @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 0.1]])
    y = np.float32(rng.normal(x @ [1, -1, 2] + 0.5, 0.5))
    layer = MeanField(layers.Dense(1), num_data=50, prior=bdl.priors.Normal(0.7), seed=0)
    model = keras.Sequential([keras.Input((3,)), layer])
    optimizer, variables = adam(8000), model.trainable_weights
    optimizer.build(variables)

    def step(count):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x)[:, 0] - y) ** 2) / (2 * 0.25) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return [count + 1]

    def train():
        tf.while_loop(lambda count: count < 8000, step, [0])

    tf.function(train, autograph=False, jit_compile=True)()
    design = np.c_[x, np.ones(50)]
    precision = design.T @ design / 0.25 + np.eye(4) / 0.49
    scales, found = np.diag(precision) ** -0.5, layer.posteriors.values()
    errors = np.concatenate([np.ravel(q.mean()) for q in found])
    errors -= np.linalg.solve(precision, design.T @ y / 0.25)
    np.testing.assert_allclose(errors / scales, 0, atol=0.15)
    np.testing.assert_allclose(np.concatenate([np.ravel(q.stddev()) for q in found]), scales, 0.08)


def test_embedding_rows_that_no_example_touches_end_at_the_prior():
    prior = bdl.priors.Normal(0.5, loc=0.2)
    layer = MeanField(layers.Embedding(6, 1), num_data=40, prior=prior, seed=0)
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    model.compile(adam(4000), bdl.likelihoods.Normal(1), steps_per_execution=4000)
    data = tf.data.Dataset.from_tensors((np.arange(40) % 2, np.ones(40, "float32"))).repeat(4000)
    assert sorted(problems.fit(model, data).history) == ["kl", "loss", "nll"]
    rows = layer.posteriors["embeddings"]
    np.testing.assert_allclose(np.c_[rows.mean(), rows.stddev()][2:], [[0.2, 0.5]] * 4, atol=1e-3)
    exact = [[(20 + 0.2 * 4) / 24, 24**-0.5]] * 2
    np.testing.assert_allclose(np.c_[rows.mean(), rows.stddev()][:2], exact, atol=0.02)


def sequences():
    tokens = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 4, mask_zero=True)(tokens)
    attention = layers.MultiHeadAttention(2, 2, dropout=0.1)
    mixed = layers.LayerNormalization()(attention(embedded, embedded, use_causal_mask=True))
    _, *state = layers.Bidirectional(layers.SimpleRNN(2, return_state=True))(mixed)
    decoded = layers.LSTM(2, dropout=0.1)(embedded, initial_state=state)
    return keras.Model(tokens, layers.Dense(2)(decoded)), TOKENS


def images():
    inner = keras.Sequential(
        [layers.DepthwiseConv2D(2, use_bias=False), layers.BatchNormalization()]
    )
    body = [inner, layers.SeparableConv2D(2, 2), layers.Conv2DTranspose(2, 2), layers.PReLU()]
    ending = [layers.Reshape((5, 10)), layers.TimeDistributed(layers.Dense(1)), layers.Flatten()]
    model = keras.Sequential([keras.Input((6, 6, 1)), *body, *ending, layers.Dense(2)])
    return model, posteriors.IMAGES[:3]


@pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")
@pytest.mark.parametrize("make", [sequences, images])
def test_a_converted_model_keeps_its_mean_trains_saves_and_draws_functions(make, tmp_path):
    model, x = make()
    normal = bdl.priors.Normal
    prior = {"bias": normal(3.0), "gamma": bdl.priors.Laplace(1.0), ".*": normal(0.5)}
    copy = bdl.to_mean_field(model, num_data=3, layers="all", initial_scale=0.2, prior=prior)
    assert len(copy.trainable_weights) == 2 * len(model.trainable_weights)
    with bdl.layers.posterior_mean(copy):
        np.testing.assert_allclose(copy(x), model(x), atol=1e-6)
    assert not np.allclose(copy(x), copy(x), atol=1e-3)

    before = [np.array(each) for each in (*model.weights, *copy.trainable_weights)]
    copy.compile("sgd", bdl.likelihoods.Categorical())
    copy.fit(x, np.int32([0, 1, 0]), verbose=0)
    after = [np.array(each) for each in (*model.weights, *copy.trainable_weights)]
    assert sum(map(np.array_equal, before, after)) == len(model.weights)

    draws = bdl.Posterior.from_model(copy, num_draws=3, seed=0).predict_draws(x)
    assert draws.std(axis=0).min() > 1e-3
    copy.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(sum(loaded.losses), sum(copy.losses), rtol=1e-6)
    # The draws survive the model's file, the posterior's store and another batch size.
    bdl.Posterior.from_model(loaded, num_draws=3, seed=0).save(tmp_path / "store")
    stored = bdl.Posterior.load(tmp_path / "store")
    np.testing.assert_allclose(stored.predict_draws(x, batch_size=1), draws, atol=1e-5)


class Stepwise(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.step = layer

    def call(self, x):
        steps, first = tf.map_fn(self.step, keras.ops.swapaxes(x, 0, 1)), self.step(x[:, 0])
        return steps - first, first


def test_one_draw_serves_every_step_of_a_pass_and_each_pass_has_its_own():
    options = {"num_data": 1, "initial_scale": 1.0}
    adder = layers.SimpleRNN(1, None, use_bias=False, return_sequences=True)
    x = np.float32([[[1], [0], [0], [0]]] * 2)
    powers = MeanField(adder, **options)(x).numpy()[..., 0]
    np.testing.assert_allclose(powers[:, 1:] / powers[:, :-1], powers[0, 1] / powers[0, 0], 1e-5)
    traced = tf.function(Stepwise(MeanField(layers.Dense(1), **options)))
    (gaps, first), (_, second) = (traced(tf.ones((2, 3, 1))) for _ in range(2))
    assert not np.any(gaps) and not np.allclose(first, second)


def test_each_step_of_a_compiled_loop_around_the_model_has_its_own_draw():
    model = Stepwise(MeanField(layers.Dense(1), num_data=1, initial_scale=1.0))
    model(x := tf.ones((1, 2, 1)))

    @tf.function(autograph=False)
    def loop():
        return tf.map_fn(lambda _: model(x), tf.zeros(3), fn_output_signature=(tf.float32,) * 2)

    gaps, firsts = loop()
    assert not np.any(gaps) and len(np.unique(firsts)) == 3


def test_the_draws_have_the_posteriors_variance():
    layer = MeanField(layers.Embedding(1, 2000, "ones"), num_data=1, initial_scale=0.3)
    model = keras.Sequential([keras.Input((), dtype="int32"), layer])
    held = bdl.Posterior.from_model(model, num_draws=2).predict_draws([0])
    for values in (held, model(np.int32([0]))):
        assert (np.mean(values), np.std(values)) == pytest.approx((1, 0.3), abs=0.02)


def test_state_and_added_losses_pass_through_and_frozen_parts_stay_fixed(tmp_path):
    frozen = layers.Dense(4, trainable=False)
    last = layers.Dense(1, activity_regularizer="l2", kernel_regularizer="l2")
    block = keras.Sequential([layers.BatchNormalization(momentum=0.0), frozen, last])
    layer = MeanField(block, num_data=7, prior=bdl.priors.Normal(1.0))
    model = keras.Sequential([keras.Input((4,)), layer])
    model(posteriors.ROWS, training=True)
    np.testing.assert_allclose(block.layers[0].moving_mean, posteriors.ROWS.mean(0), atol=1e-6)
    outputs = model(posteriors.ROWS[:1])
    expected = layer.kl() / 7 + 0.01 * np.mean(outputs**2)
    np.testing.assert_allclose(sum(model.losses), expected, rtol=1e-6)
    model.trainable = False
    model.save(tmp_path / "frozen.keras")
    loaded = keras.saving.load_model(tmp_path / "frozen.keras")
    assert len(loaded.layers[0].posteriors) == 4 and not loaded.trainable_weights


def test_mixed_precision_keeps_the_weights_wide():
    layer = MeanField(layers.GRU(2, dtype="mixed_bfloat16"), num_data=1)
    with tf.GradientTape() as tape:
        outputs = layer(np.ones((1, 3, 2)))
    gradients = tape.gradient(outputs, layer.trainable_weights)
    assert outputs.dtype == "bfloat16" and all(each.dtype == "float32" for each in gradients)


def test_the_default_converts_every_kind_and_a_name_converts_one_layer():
    body = [layers.LSTM(3, name="memory"), layers.Dense(1)]
    model = keras.Sequential([keras.Input((5, 2)), *body])
    copy = bdl.to_mean_field(model, num_data=9)
    assert list(map(type, copy.layers)) == [MeanField, bdl.layers.MeanFieldDense]
    copy = bdl.to_mean_field(model, num_data=9, layers="memory")
    assert list(map(type, copy.layers)) == [MeanField, layers.Dense]


def test_iblm_says_that_it_leaves_a_wrapped_layer_and_regresses_on_its_mean():
    x, wrapped = rng.normal(size=(200, 1)), MeanField(layers.Dense(1), num_data=200, name="left")
    last = bdl.layers.MeanFieldDense(1, num_data=200)
    model = keras.Sequential([keras.Input((1,)), wrapped, last])
    wrapped.layer.kernel.assign([[4.0]])
    before = wrapped.get_weights()
    with pytest.warns(bdl.BayesWarning, match=r"\['left'\] stay at their start"):
        bdl.initializers.iblm(model, x, 2 * x, likelihood=bdl.likelihoods.Normal(0.1), verbose=0)
    assert all(map(np.array_equal, before, wrapped.get_weights()))
    np.testing.assert_allclose(last.kernel, 0.5, atol=1e-3)


def test_the_repr_shows_the_wrapped_layer():
    layer = MeanField(layers.GRU(4), num_data=9, seed=1)
    assert repr(layer) == "MeanField(layer=GRU(units=4), num_data=9, seed=1)"


def test_a_stateful_layer_keeps_its_state():
    adder = layers.SimpleRNN(1, None, False, "ones", "ones", stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), adder])
    copy = bdl.to_mean_field(model, num_data=1, layers="all", use_mean=True)
    assert [float(copy(np.ones((1, 2, 1)))[0, 0]) for _ in range(3)] == [2, 4, 6]


@keras.saving.register_keras_serializable("tests")
class Lazy(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.Dense(3)

    def call(self, x):
        return self.inner(x)


def test_a_block_that_builds_as_it_is_called_is_loaded(tmp_path):
    copy = bdl.to_mean_field(
        keras.Sequential([keras.Input((2,)), Lazy()]), num_data=1, layers="all"
    )
    copy.save(tmp_path / "lazy.keras")
    loaded = keras.saving.load_model(tmp_path / "lazy.keras")
    np.testing.assert_array_equal(loaded(np.ones((1, 2))), copy(np.ones((1, 2))))


class Capturing(layers.Dense):
    def build(self, shape):
        super().build(shape)
        variable = self.kernel.value
        self.apply = lambda x: x @ variable

    def call(self, x):
        return self.apply(x)


def with_lora():
    layer = layers.Dense(1, lora_rank=1)
    layer.build((None, 1))
    return layer


def rematerialized():
    with keras.RematScope():
        return layers.Dense(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bdl.layers.MeanFieldDense(1, num_data=1), "not variational already"),
        (layers.ReLU, "with trainable weights"),
        (lambda: layers.SpectralNormalization(layers.Dense(1)), "assigns its own weights"),
        (lambda: Capturing(1), "as they are now"),
        (with_lora, "LoRA"),
        (rematerialized, "RematScope"),
    ],
)
def test_what_cannot_be_sampled_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MeanField(make(), num_data=1)(np.ones((1, 1), "float32"), training=True)


def test_a_copy_that_would_share_weights_with_the_model_is_not_wrapped():
    class Holding(Lazy):
        def __init__(self, inner, **kwargs):
            super().__init__(**kwargs)
            self.inner = inner

        def get_config(self):
            return {"inner": self.inner}

    model = keras.Sequential([keras.Input((2,)), Holding(layers.Dense(1))])
    with pytest.raises(ValueError, match="would change the model"):
        bdl.to_mean_field(model, num_data=1, layers="all")
    assert not model.losses
