"""Draws run together, and share work, only where that leaves each one's outputs as they are."""

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import tf
from tests.posteriors import ROWS, WORDS, perturbed
from tfp_bdl._store import draws

LIKELIHOOD = bdl.likelihoods.Normal(1.0)


class Counting(layers.Layer):
    """Counts the rows that it is run on."""

    def __init__(self):
        super().__init__()
        self.rows = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def call(self, x):
        key = tf.constant(0, tf.int64)
        self.rows.insert(key, self.rows.lookup(key) + tf.math.count_nonzero(x[:, 0]))
        return tf.sin(x)


def assert_each_is_its_own(models, x):
    merged = bdl.Posterior.merge([bdl.Posterior.from_model(m, num_draws=1) for m in models])
    x = keras.tree.map_structure(keras.ops.convert_to_tensor, x)
    found = keras.tree.flatten(merged.predict_draws(x))[0]
    expected = [keras.tree.flatten(model(x))[0] for model in models]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("stack_bytes", [1, 2**20])
def test_a_frozen_backbone_runs_once_for_all_chains(stack_bytes, monkeypatch):
    monkeypatch.setattr(draws, "STACK_BYTES", stack_bytes)
    counting, frozen = Counting(), layers.Dense(3, trainable=False)
    model = keras.Sequential([keras.Input((4,)), frozen, counting, layers.Dense(1)])
    posterior = bdl.Posterior.merge([perturbed(model, LIKELIHOOD, 3, seed=s) for s in range(2)])
    found = posterior.predict_draws(ROWS)
    posterior.evaluate(ROWS, ROWS[:, 0])
    assert counting.rows.export()[1].numpy().item() == 2 * len(ROWS)
    for index, outputs in enumerate(found):
        model.set_weights(posterior.get_weights(index))
        np.testing.assert_allclose(outputs, model(ROWS), atol=1e-6)


def test_models_that_differ_only_in_code_shapes_or_words_are_kept_apart():
    def scaled(factor, width=8):
        return posteriors.mlp(layers.Lambda(lambda x: factor * x), layers.Dense(1), width=width)

    assert_each_is_its_own([scaled(1.0), scaled(2.0), scaled(1.0, 3), scaled(1.0)], ROWS)
    orders = ("red", "blue"), ("blue", "red"), ("red", "blue")
    assert_each_is_its_own(list(map(posteriors.table_model, orders)), WORDS)


def test_chains_on_different_backbones_do_not_copy_them_for_each_draw():
    def chain():
        frozen = layers.Dense(50, trainable=False)
        return perturbed(keras.Sequential([keras.Input((4,)), frozen, layers.Dense(1)]), LIKELIHOOD)

    assert chain().merge(chain()).as_model().count_params() == 2 * (250 + 20 * (51 + 2))


def test_a_layers_own_assertion_still_raises():
    def positive(x):
        tf.debugging.assert_positive(x, "planted")
        return x

    model = keras.Sequential([keras.Input((4,)), layers.Lambda(positive), layers.Dense(1)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="planted"):
        perturbed(model, LIKELIHOOD).predict_draws(ROWS)


@pytest.mark.parametrize("noise", [tf.random.truncated_normal, tf.function(tf.random.normal)])
def test_a_layers_own_noise_is_not_shared_with_the_backbone(noise):
    noisy = layers.Lambda(lambda x: x + noise(tf.shape(x)), output_shape=(4,))
    body = [noisy, layers.Dense(3, trainable=False), layers.Dense(1)]
    posterior = perturbed(keras.Sequential([keras.Input((4,)), *body]), LIKELIHOOD, scale=0)
    assert posterior.predict_draws(ROWS).var(axis=0).min() > 1e-3
