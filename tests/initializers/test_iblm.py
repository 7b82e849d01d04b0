"""I-BLM on deep and unusual models, and on data as people pass it."""

import keras
import numpy as np
import pandas as pd
import pytest

import tfp_bdl as bdl
from tests import problems, variational
from tests.backends import tf
from tests.variational import assert_fitted, dense, optimum, regression, stack
from tfp_bdl.initializers import _flow, iblm

X, LABELS = problems.classification(600)
CATEGORICAL = bdl.likelihoods.Categorical()


def hidden(**options):
    return dense(24, 600, activation="relu", **options)


def accuracy(model, x=X, **options):
    mean = sum(keras.ops.softmax(model(x, **options)) for _ in range(4))
    return np.mean(np.argmax(mean, axis=1) == LABELS)


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.head, self.shared, self.first = dense(3, 600), hidden(), hidden()  # Out of order.
        self.norm, self.dropout = keras.layers.LayerNormalization(), keras.layers.Dropout(0.5)

    def call(self, inputs):
        h = self.first(keras.ops.concatenate(inputs, axis=1))
        return self.head(self.norm(h + self.shared(self.shared(self.dropout(h)))))


def test_a_deep_relu_classifier_works_untrained_where_the_literal_algorithm_does_not():
    model = stack((4,), *[hidden() for _ in range(5)], dense(3, 600), loss=CATEGORICAL)
    iblm(model, X, LABELS)
    assert accuracy(model) > 0.85
    iblm(model, X, LABELS, literal=True)
    assert accuracy(model) < 0.45


def test_hidden_units_differ_even_on_one_small_batch_of_one_target():
    x, y = regression()
    iblm(stack((3,), layer := hidden(), dense(1)), x, 400 + 20 * y)
    means, _ = variational.fitted(layer)
    outputs = np.column_stack([x, np.ones(64)]) @ means
    assert len(np.unique(np.abs(means[0]))) == 24
    assert 4 < (means[0] > 0).sum() < 20
    assert np.abs(outputs.mean(axis=0)).max() < 0.5
    np.testing.assert_allclose(outputs.std(axis=0), 0.9, atol=0.2)


def test_a_unit_whose_class_never_occurs_keeps_its_means():
    model = stack((4,), layer := hidden(), dense(12, 600), loss=CATEGORICAL)
    iblm(model, X, LABELS)
    assert (np.abs(layer.kernel).max(axis=0) > 0.05).all()


def test_it_follows_an_unbuilt_subclassed_residual_model():
    model, x = Residual(), (X[:, :2], X[:, 2:])
    iblm(model, x, LABELS, likelihood=CATEGORICAL)
    assert accuracy(model, x) > 0.85


def test_frozen_and_ordinary_layers_are_left_alone():
    frozen, stock = hidden(trainable=False), keras.layers.Dense(24)
    norm = keras.layers.BatchNormalization(trainable=False)
    model = stack((4,), frozen, stock, norm, hidden(), dense(3, 600), loss=CATEGORICAL)
    before = [layer.get_weights() for layer in (frozen, stock, norm)]
    iblm(model, X, LABELS)
    for layer, weights in zip((frozen, stock, norm), before, strict=True):
        variational.assert_weights_equal(layer, weights)
    assert accuracy(model) > 0.8


def test_new_batch_norms_give_training_and_inference_the_same_start():
    norms = [keras.layers.BatchNormalization() for _ in range(2)]
    model = stack((4,), norms[0], hidden(), norms[1], dense(3, 600), loss=CATEGORICAL)
    x = 20 + 5 * X
    iblm(model, x, LABELS)
    assert accuracy(model, x) > 0.85
    assert accuracy(model, x, training=True) > 0.85
    assert norms[0].momentum == 0.99


@pytest.mark.parametrize("policy", ["float64", "mixed_bfloat16", "mixed_float16"])
def test_other_precisions(policy):
    keras.config.set_dtype_policy(policy)
    iblm(model := stack((4,), hidden(), dense(3, 600), loss=CATEGORICAL), X, LABELS)
    assert accuracy(model) > 0.85


def test_a_hidden_convolution_takes_the_target_of_its_own_pixel():
    x = np.random.default_rng(0).normal(size=(20, 6, 6, 1))
    first, last = (bdl.layers.MeanFieldConv2D(n, 1, num_data=20) for n in (4, 2))
    iblm(stack((6, 6, 1), first, last, loss=CATEGORICAL), x, x[..., 0] > 0, rescale_filters=False)
    assert np.abs(first.kernel).min() > 1.5


class Pages(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    num_batches = None  # It never ends.

    def __getitem__(self, index):
        return self.x[index % 4 :: 4], self.y[index % 4 :: 4]


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.tolist(), y[:, 0].tolist()),
        lambda x, y: (pd.DataFrame(x, dtype="float64"), pd.Series(y[:, 0])),
        lambda x, y: (tf.constant(x), tf.constant(y)),
        lambda x, y: (tf.data.Dataset.from_tensor_slices((x, y)).batch(21),),
        lambda x, y: (tf.data.Dataset.from_tensor_slices((x, y)).batch(21).repeat(),),
        lambda x, y: (Pages(x, y),),
    ],
)
def test_every_form_of_the_data_gives_the_same_start(form):
    iblm(stack((3,), layer := dense(1)), *form(*regression()))
    assert_fitted(layer, optimum(*regression()))


def test_a_long_sorted_stream_is_sampled_evenly_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(_flow, "_MOST_BYTES", 1000 * 16)
    stream = ((rows, rows) for rows in np.arange(100_000).reshape(-1, 100))
    found = _flow.read(stream, None, limit=None, num_data=10**5, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(found.x, found.y)
    assert len(set(found.x)) == 1000
    np.testing.assert_allclose(np.bincount(found.x // 25_000), 250, atol=45)


def test_a_seed_sets_the_start_and_progress_is_shown(capsys):
    models = [stack((3,), hidden(seed=0), dense(1, seed=1)) for _ in range(2)]
    iblm(models[0], *regression(), seed=3)
    iblm(models[1], *regression(), seed=3, verbose=1)
    variational.assert_weights_equal(models[0], models[1].get_weights())
    assert "2/2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("loss", "y", "match"),
    [
        (CATEGORICAL, None, "`y` must be given"),
        (CATEGORICAL, LABELS[:-1], "equally many"),
        (CATEGORICAL, np.append(LABELS[:-1], 3), "range"),
        (CATEGORICAL, LABELS + 0.5, "integer labels"),
        (CATEGORICAL, LABELS.astype(str), "numbers"),
        (bdl.likelihoods.Bernoulli(), X[:, :3], "0 or 1"),
        (bdl.likelihoods.Normal(1.0), X[:, :2], "shape"),
        (bdl.likelihoods.Normal(1.0), np.full((600, 3), np.nan), "finite"),
        (bdl.likelihoods.Poisson(), np.ones((600, 3)), "real targets or class labels"),
        (None, LABELS, "compiled"),
    ],
)
def test_an_unusable_target_is_refused_with_the_weights_untouched(loss, y, match):
    model = keras.Sequential([keras.Input((4,)), hidden(), dense(3, 600)])
    model.compile(loss=loss)
    before = model.get_weights()
    # A small pool: one bad label is then found only after the hidden layer has been set.
    with pytest.raises((TypeError, ValueError), match=match):
        iblm(model, X, y, batch_size=8, pool_size=8)
    variational.assert_weights_equal(model, before)


def test_an_unusable_model_is_refused():
    for model, match in [
        (problems.dense(), "to_mean_field"),
        (stack((4,), dense(3, trainable=False)), "frozen"),
        (stack((4,), dense(3, activation="softmax"), loss=CATEGORICAL), "takes logits"),
    ]:
        with pytest.raises(ValueError, match=match):
            iblm(model, X, LABELS)


def test_an_output_layer_with_an_activation_is_refused():
    with pytest.raises(ValueError, match="through the activation"):
        iblm(stack((3,), dense(1, activation="softplus")), *regression())


def test_padding_is_no_target_for_a_hidden_layer():
    x, y = X.reshape(200, 3, 4).copy(), LABELS.reshape(200, 3).copy()
    x[:, 2], y[:, 2] = 0, -1
    model = stack((3, 4), keras.layers.Masking(), hidden(), dense(3, 200), loss=CATEGORICAL)
    iblm(model, x, y)
    assert np.mean(np.argmax(model(x), axis=-1)[:, :2] == y[:, :2]) > 0.8
