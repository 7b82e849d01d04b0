"""Monte Carlo dropout inside recurrent and attention layers."""

import json

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tfp_bdl._posterior import sources

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")
X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype("float32")
BOTH = {"dropout": 0.3, "recurrent_dropout": 0.3}


def around(block, steps=5):
    inputs = keras.Input((steps, 4))
    return keras.Model(inputs, block(inputs))


BLOCKS = {
    "LSTM": lambda x: layers.LSTM(3, **BOTH)(x),
    "fused LSTM": lambda x: layers.LSTM(3, dropout=0.3)(x),
    "GRU both ways": lambda x: layers.Bidirectional(layers.GRU(3, recurrent_dropout=0.3))(x),
    "stacked": lambda x: layers.RNN([layers.SimpleRNNCell(3, **BOTH), layers.GRUCell(2, **BOTH)])(
        x
    ),
    "convolutional": lambda x: layers.ConvLSTM1D(1, 2, **BOTH)(layers.Reshape((5, 2, 2))(x)),
    "attention": lambda x: layers.AdditiveAttention(dropout=0.3)([x, x]),
    "heads": lambda x: layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x),
    "variational": lambda x: bdl.layers.MeanField(
        layers.GRU(3, **BOTH), num_data=1, initial_scale=1e-6
    )(x),
}
# A layer's key depends on its place among the model's layers, which a rebuilt model must keep.
NESTED = ("GRU both ways", "heads", "variational")


@pytest.mark.parametrize("name", BLOCKS)
def test_each_draw_is_one_function_with_the_noise_of_training(name, tmp_path):
    model = around(BLOCKS[name])
    posterior = bdl.Posterior.from_model(model, num_draws=600, dropout=True, seed=0)
    draws = posterior.predict_draws(X)
    trained = np.array(model(np.repeat(X[:1], 4000, axis=0), training=True))
    np.testing.assert_allclose(
        (draws[:, 0].mean(0) - trained.mean(0)) / trained.std(0), 0, atol=0.2
    )
    assert np.sqrt(draws[:, 0].var(0).sum() / trained.var(0).sum()) == pytest.approx(1, abs=0.1)
    posterior = posterior[:2]
    if name in NESTED:
        posterior.save(tmp_path)
        posterior = bdl.Posterior.load(tmp_path)
    again = posterior.predict_draws(X[::-1], batch_size=1)
    np.testing.assert_allclose(again[:, ::-1], draws[:2], atol=1e-5)


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: layers.Attention(dropout=0.3)([x, x], use_causal_mask=True),
        lambda x: layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x, use_causal_mask=True),
    ],
)
def test_longer_padding_does_not_shift_attentions_masks(attend):
    posterior = bdl.Posterior.from_model(around(attend, steps=None), num_draws=3)
    short, long = posterior.predict_draws(X[:, :3]), posterior.predict_draws(X)
    np.testing.assert_allclose(short, long[:, :, :3], atol=1e-5)


class Normalised(keras.Model):
    def __init__(self):
        super().__init__()
        self.memory, self.norm = layers.LSTM(3, **BOTH), layers.BatchNormalization()

    def call(self, x):
        return self.norm(self.memory(x))


def test_a_later_batch_norm_stays_in_inference_mode():
    model = Normalised()
    model(X)
    posterior = bdl.Posterior.from_model(model, num_draws=2)
    alone = posterior.predict_draws(X[:1])
    np.testing.assert_allclose(posterior.predict_draws(X)[:, :1], alone, atol=1e-6)


def test_stored_draws_of_dropout_layers_alone_keep_their_meaning(monkeypatch, tmp_path):
    memory, drop = layers.LSTM(3, **BOTH), layers.Dropout(0.5)
    model = around(lambda x: drop(memory(x)))
    monkeypatch.setattr(sources, "dropout_scope", lambda *_, **__: True)  # As release 0.1 chose.
    bdl.Posterior.from_model(model, num_draws=4, seed=0).save(tmp_path)
    [description] = tmp_path.rglob("chain.json")
    assert '"dropout": true' in json.dumps(json.loads(description.read_text()))
    plain = bdl.Posterior.from_model(
        keras.Sequential([keras.Input((3,)), drop]), num_draws=4, seed=0
    )
    found = bdl.Posterior.load(tmp_path).predict_draws(X)
    np.testing.assert_allclose(found, plain.predict_draws(memory(X)), atol=1e-6)


def test_the_dropout_of_a_users_cell_is_named():
    class Cell(layers.GRUCell):
        pass

    with pytest.raises(ValueError, match=r"\['mine', .*\] is no part of the draws"):
        bdl.Posterior.from_model(around(layers.RNN(Cell(2, **BOTH), name="mine")), num_draws=2)
    alone = layers.GRUCell(4, dropout=0.5, name="alone")
    model = around(lambda x: layers.Dropout(0.1)(alone(x[:, 0], [x[:, 1]])[0]))
    with pytest.raises(ValueError, match=r"\['alone'\] is no part.*`dropout=True`"):
        bdl.Posterior.from_model(model, num_draws=2)
    with pytest.warns(bdl.BayesWarning, match=r"\['alone'\] is no part"):
        bdl.Posterior.from_model(model, num_draws=2, dropout=True)


def test_masks_that_are_forced_on_are_held():
    class Forcing(Normalised):
        def call(self, x):
            return self.memory(x, training=True)

    (model := Forcing())(X)
    draws = bdl.Posterior.from_model(model, num_draws=2).predict_draws(X[[0, 0]])
    np.testing.assert_allclose(draws[:, 0], draws[:, 1], atol=1e-6)
    [alone] = bdl.Posterior.from_model(model, num_draws=1).predict_draws(X[[0] * 20])
    np.testing.assert_allclose(alone, alone[[0] * 20], atol=1e-6)
    assert not np.allclose(alone[0], model.memory(X[:1])[0], atol=1e-3)
