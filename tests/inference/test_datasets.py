"""`sample` on a dataset, through the compiled loop."""

import itertools
import threading

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import tf
from tests.inference.test_groups import X, Y, assert_same, sample
from tfp_bdl._chain import Loop
from tfp_bdl._inference.data import read
from tfp_bdl._inference.fitted import ThroughFit

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

WEIGHTS = np.random.default_rng(0).uniform(0, 2, len(Y)).astype("float32")


def test_held_and_streamed_batches_give_the_draws_of_fit_with_a_short_last_batch(monkeypatch):
    data = bdl.batches(X, Y, sample_weight=WEIGHTS, batch_size=16)
    mapped, options = data.map(lambda *batch: batch), {"y": None, "chains": 2}
    assert [read(each, None, None, None).rows is None for each in (data, mapped)] == [False, True]
    expected = sample(x=data, callbacks=[keras.callbacks.Callback()], **options)
    monkeypatch.setattr(ThroughFit, "run", None)
    for each in data, mapped:
        assert_same(sample(x=each, **options), expected)


def test_only_a_pipeline_that_just_shuffles_is_held_in_memory():
    rows = tf.data.Dataset.from_tensor_slices((X, Y))

    def held(dataset, num_data=None):
        return read(dataset, None, None, num_data).rows

    first, second = (held(rows.shuffle(50, seed).batch(16)) for seed in range(2))
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(np.unique(np.c_[first[:2]], axis=0), np.unique(np.c_[X, Y], axis=0))

    texts = tf.data.Dataset.from_tensor_slices((["café", "thé", "eau", "lait"] * 5, Y[:20]))
    assert "café".encode() in held(texts.shuffle(20).batch(4)).x

    def augment(x, y):
        return x + tf.cast(tf.random.uniform([]) < 0.1, x.dtype), y

    assert held(rows.map(augment).shuffle(50).batch(16)) is None

    def shuffle_within(x, y):
        order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
        return tf.gather(x, order), tf.gather(y, order)

    assert held(rows.batch(10).shuffle(5).map(shuffle_within)) is None
    assert held(rows.shuffle(50).batch(16, drop_remainder=True), 50) is None


class Listed(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def test_the_place_of_a_short_batch_changes_nothing():
    *full, short = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 50, 16)]
    first, last = (sample(x=Listed(each), y=None) for each in ([short, *full], [*full, short]))
    assert first.settings["batch_size"] == 16
    assert_same(first, last)
    assert read(itertools.cycle([short, *full]), None, None, 50).batch_size == 16
    assert read(Listed([short] * 9 + full), None, None, None).batch_size == 16


def test_fixed_batches_that_pull_against_each_other_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)).astype("float32")
    y = (np.repeat([6, -4], 100) * x[:, 0] - x[:, 1] + rng.normal(size=200)).astype("float32")
    posterior = bdl.sample(
        lambda: keras.Sequential([keras.layers.Dense(1, use_bias=False)]),
        Listed([(x[:100], y[:100]), (x[100:], y[100:])]),
        likelihood=bdl.likelihoods.Normal(1.0),
        prior=bdl.priors.Normal(1.0),
        chains=16,
        seed=0,
        verbose=0,
    )
    covariance = np.linalg.inv(x.T @ x + np.eye(2))
    mean, stddev = covariance @ x.T @ y, np.sqrt(np.diag(covariance))
    scores = (problems.weight_draws(posterior)[..., 0] - mean) / stddev
    np.testing.assert_allclose(scores.mean(0), 0, atol=0.35)
    np.testing.assert_allclose(scores.std(0), 1, atol=0.2)


def test_a_model_that_may_mix_rows_gets_each_of_the_datasets_batches_once_in_an_epoch(monkeypatch):
    class Fixed(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            read_so_far.append(index)
            return X[16 * index : 16 * (index + 1)], Y[16 * index : 16 * (index + 1)]

    def noted(loop, state, chunk, steps, *rest, **options):
        order, sizes = np.asarray(chunk.batches.order)[0], np.asarray(chunk.batches.sizes)[0]
        for i in np.array(steps, int) - chunk.first:
            x = np.asarray(chunk.shared.x)[order[i, : sizes[i]]]
            taken.extend(j for j in range(4) if np.array_equal(x, X[16 * j : 16 * (j + 1)]))
        return advance(loop, state, chunk, steps, *rest, **options)

    def make():
        centring = keras.layers.Lambda(lambda x: x - keras.ops.mean(x, axis=0))
        return keras.Sequential([keras.Input((4,)), centring, keras.layers.Dense(3)])

    read_so_far, taken, advance = [], [], Loop.advance
    monkeypatch.setattr(Loop, "advance", noted)
    sample(make, Fixed(), None, chains=1, epochs=100)
    epochs = np.reshape(taken, (100, 4))
    assert (np.sort(epochs) == np.arange(4)).all()
    assert len(np.unique(epochs, axis=0)) > 20  # Of the 24 orders.
    assert len(read_so_far) < 100


def test_a_generator_loses_no_batch_and_may_refill_an_array_or_change_a_shape(monkeypatch):
    def batches():
        for step in itertools.count():
            given.append(threading.current_thread())
            rows = np.random.default_rng(step).permutation(50)[:16]
            labels[:] = Y[rows]
            x = np.repeat(X[rows, None], 1 + (changes and step % 50 > 40), 1)
            yield x, labels if changes else labels.copy()

    def make():
        pooling, dense = keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(3)
        return keras.Sequential([keras.Input((None, 4)), pooling, dense])

    monkeypatch.setattr(ThroughFit, "run", None)
    found, labels = [], Y[:16].copy()
    for changes in False, True:  # noqa: B007
        given = []
        found.append(sample(make, batches(), None, num_data=48, chains=2))
        # The first batch shows what the data is like.
        assert given == [threading.current_thread()] * (1 + 2 * 60)
    np.testing.assert_allclose(*map(methods.all_weights, found), atol=2e-4)
