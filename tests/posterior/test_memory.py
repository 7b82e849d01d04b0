"""Work that is split to save memory gives the numbers of the whole."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import posteriors, problems
from tfp_bdl._model import ModelFunction
from tfp_bdl._posterior import draws_of, predicting
from tfp_bdl._store import Chain, Draw, Record
from tfp_bdl._store import draws as stored_draws
from tfp_bdl.likelihoods import _prediction
from tfp_bdl.plots import _weights

X, Y = problems.classification(11)
CATEGORICAL = bdl.likelihoods.Categorical()


@pytest.mark.parametrize("family", ["Categorical", "Normal", "Poisson"])
def test_a_prediction_is_summarised_in_blocks(family, monkeypatch):
    rng, likelihood = np.random.default_rng(0), getattr(bdl.likelihoods, family)()
    outputs, mask = rng.normal(size=(3, 5, 4, 2)), rng.random((5, 4)) < 0.7
    y = rng.integers(2, size=(5, 4, 2 if family == "Poisson" else 1))

    def summaries():
        p = bdl.Prediction(outputs, likelihood, weights=[1, 2, 3], mask=mask)
        return p.mean(), p.stddev(), p.epistemic(), p.aleatoric(), p.interval(), p.log_prob(y)

    expected, sizes, join = summaries(), [], _prediction._join_draws
    monkeypatch.setattr(_prediction, "BLOCK_BYTES", outputs[:, :2].nbytes)
    monkeypatch.setattr(
        _prediction, "_join_draws", lambda o: sizes.append(o.shape[0] * o.shape[1]) or join(o)
    )
    for found, wanted in zip(summaries(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-9)
    assert max(sizes) == 3 * 2


class BatchSize(keras.Layer):
    """Adds the number of examples that it is run on."""

    def call(self, x):
        return x + keras.ops.cast(keras.ops.shape(x)[0], x.dtype)


def test_a_batch_that_is_too_large_to_score_is_split(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(3)])
    posterior = bdl.Posterior.from_model(model, num_draws=3, likelihood=CATEGORICAL)
    scores, outputs = posterior.evaluate(X, Y), posterior.predict_draws(X)
    monkeypatch.setattr(predicting, "CHUNK_BYTES", 1500)  # Four examples.
    assert posterior.evaluate(X, Y) == pytest.approx(scores)
    np.testing.assert_allclose(posterior.predict_draws(X), outputs, atol=1e-6)
    counter = keras.Sequential([keras.Input((3,)), BatchSize()])
    sizes = bdl.Posterior.from_model(counter, num_draws=1).predict_draws(np.zeros((11, 3)))
    assert sizes[0, :, 0].tolist() == [4] * 8 + [3] * 3


def lazy_posterior(count, reads):
    """Its draws are made when they are read. `reads` gets a weak reference to each kernel."""

    def read(seed):
        kernel = np.random.default_rng(seed).normal(size=(4, 3)).astype("float32")
        reads.append(weakref.ref(kernel))
        return {0: kernel}

    model = problems.dense()
    chain = Chain(ModelFunction(model), {1: model.get_weights()[1]})
    draws = [Draw(chain, Record(), functools.partial(read, seed)) for seed in range(count)]
    return bdl.Posterior(draws, CATEGORICAL)


def test_weight_space_reads_each_draw_once(monkeypatch):
    posterior = lazy_posterior(4, reads := [])

    def points():
        return np.abs(bdl.plots.weight_space(posterior).collections[0].get_offsets())

    expected = points()
    reads.clear()
    monkeypatch.setattr(_weights, "_BLOCK_BYTES", 100)
    np.testing.assert_allclose(points(), expected, atol=1e-6)
    assert len(reads) == 4


def test_small_draws_are_kept_stacked_and_large_ones_are_read_a_few_at_a_time(monkeypatch):
    small = lazy_posterior(5, reads := [])
    expected = small.predict_draws(X)
    reads.clear()
    np.testing.assert_array_equal(small.predict_draws(X), expected)
    assert not reads

    class Reads(list):
        most_alive = 0

        def append(self, kernel):
            super().append(kernel)
            self.most_alive = max(self.most_alive, sum(each() is not None for each in self))

    monkeypatch.setattr(stored_draws, "STACK_BYTES", 2 * 4 * 3 * 4)  # Two kernels.
    large = lazy_posterior(5, reads := Reads())
    np.testing.assert_allclose(large.predict_draws(X), expected, atol=1e-6)
    assert reads.most_alive == 2


def test_a_thinned_posterior_frees_the_other_draws():
    def thinned():
        whole = posteriors.perturbed(problems.dense(), CATEGORICAL, 6)
        whole.predict_draws(X)
        return whole[::3], [weakref.ref(draw.read()[0]) for draw in draws_of(whole)]

    posterior, kernels = thinned()
    gc.collect()
    assert [kernel() is not None for kernel in kernels] == [True, False, False] * 2
    assert all(draw.read()[0].base is None for draw in draws_of(posterior))
