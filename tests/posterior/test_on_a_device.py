"""Prediction where each size compiles anew, and on an accelerator, which a CPU pretends to be."""

import collections
import dataclasses
import gc
import pickle
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import tfp_bdl as bdl
from tests import posteriors
from tests.backends import ON_JAX
from tfp_bdl._backend import compiling, devices
from tfp_bdl._model.rows import treats_rows_alone
from tfp_bdl._posterior import draws_of, evaluation, running
from tfp_bdl._store import DrawGroup

X = np.random.default_rng(0).normal(size=(70, 4)).astype("float32")
NORMAL = bdl.likelihoods.Normal(1.0)
FREE = 2**16  # Bytes. A stack takes 8 draws of `network`, and the budget about 50.


def under_xla(model):
    model.compile("sgd", NORMAL, jit_compile=True)
    return model


@pytest.fixture(scope="module")
def network():
    return under_xla(posteriors.mlp(layers.Dense(1), width=16))


def by_hand(posterior, x):
    each = map(posterior.get_weights, range(len(posterior)))
    return np.array([np.tanh(x @ a + b) @ c + d for a, b, c, d in each])


def pretend_accelerator(monkeypatch, free=2**34):
    monkeypatch.setattr(compiling, "has_accelerator", lambda: True)
    monkeypatch.setattr(devices, "free_bytes", lambda: free)


@pytest.fixture
def events(monkeypatch):
    """Lists each upload of a weight, each run with its draws and rows, and each wait."""
    found = collections.defaultdict(list)

    def spy(owner, name, kind, describe):
        original = getattr(owner, name)

        def noting(*arguments):
            result = original(*arguments)
            found[kind].append(describe(result, *arguments))
            found["order"].append(kind)
            return result

        monkeypatch.setattr(owner, name, noting)

    spy(DrawGroup, "_tensor", "upload", lambda tensor, *_: weakref.ref(tensor))
    spy(running.Runner, "__call__", "run", lambda outputs, *_: tuple(outputs.values[0].shape[:2]))
    spy(running.Runner, "_choose_plan", "plan", lambda plan, *_: plan)
    spy(devices, "to_host", "wait", lambda *_: None)
    return found


def bytes_alive(uploads):
    return sum(np.asarray(each()).nbytes for each in uploads if each() is not None)


def test_batches_of_any_size_run_in_a_few_sizes(network, events):
    posterior = posteriors.perturbed(network, NORMAL, 3)
    expected = by_hand(posterior, X)
    for size in range(1, 33):
        np.testing.assert_allclose(posterior.predict_draws(X[:size]), expected[:, :size], atol=1e-5)
    assert {rows for _, rows in events.pop("run")} == {1, 2, 4, 8, 16, 32}
    np.testing.assert_allclose(posterior.predict_draws(X, batch_size=32), expected, atol=1e-5)
    assert events["run"] == [(3, 32)] * 3


def test_padding_adds_little_to_heavy_work_and_stays_within_the_batch_size(network, events):
    posteriors.perturbed(network, NORMAL, 10_000).predict_draws(X[:65])
    posteriors.perturbed(network, NORMAL, 3).predict_draws(X[:9], batch_size=10)
    assert events["run"] == [(10_000, 72), (3, 10)]


def test_a_graph_for_any_size_gets_no_padding(events):
    posteriors.regression()[0].predict_draws(X[:7])
    assert events["run"] == [(20, 8 if ON_JAX else 7)]


def test_masks_lose_their_padding(events):
    body = [layers.Embedding(9, 3, mask_zero=True), layers.Dense(1)]
    model = under_xla(keras.Sequential([keras.Input((3,), dtype="int32"), *body]))
    tokens = np.int32([[1, 2, 0], [3, 8, 4], [5, 0, 0]])
    prediction = bdl.Posterior.from_model(model, num_draws=1).predict(tokens)
    assert events["run"] == [(1, 4)]
    np.testing.assert_array_equal(prediction.mask, tokens > 0)
    np.testing.assert_allclose(prediction.outputs[0], model(tokens), atol=1e-6)


class Centred(layers.Dense):
    def call(self, x):
        return super().call(x - ops.mean(x, 0))


def centre(x):
    return x - ops.mean(x, 0)


def functional(body):
    inputs = keras.Input((4,))
    return keras.Model(inputs, body(inputs))


MIXING = {
    "subclass": lambda x: Centred(2)(x),
    "lambda": lambda x: layers.Lambda(centre)(x),
    "activation": lambda x: layers.Dense(2, centre)(x),
    "operation": centre,
    "total": lambda x: x / ops.sum(x),
    "shifted": lambda x: ops.roll(x, 1, 0),
    "softmax": lambda x: layers.Softmax(0)(x),
    "negative axis": lambda x: layers.UnitNormalization(-2)(x),
    "vector": lambda x: ops.softmax(ops.sum(x, 1)),
    "broadcast": lambda x: ops.sum(ops.expand_dims(x, 1) * x, 1),
    "nested": lambda x: keras.Sequential([layers.Dense(2), layers.Softmax(0)])(x),
}


def test_models_that_mix_rows_are_known():
    models = {name: functional(body) for name, body in MIXING.items()}
    swapping = layers.EinsumDense("abc,cd->bad", (None, 2))
    models["einsum"] = keras.Sequential([keras.Input((None, 4)), swapping])
    assert not [name for name, model in models.items() if treats_rows_alone(model)]


def test_stock_models_treat_rows_alone():
    def attending(x):
        steps = layers.Reshape((2, 2))(x)
        steps = layers.LayerNormalization()(steps + layers.MultiHeadAttention(1, 2)(steps, steps))
        return ops.mean(layers.LSTM(2, return_sequences=True)(2 * steps), 1)

    random = posteriors.mlp(layers.Dropout(0.1), bdl.layers.MeanFieldDense(1, num_data=9))
    models = functional(attending), posteriors.frozen_backbone(), random
    assert all(map(treats_rows_alone, models))


@pytest.mark.filterwarnings("ignore:The model changes")
@pytest.mark.parametrize(
    "body", [MIXING["operation"], lambda x: layers.BatchNormalization()(x, training=True)]
)
def test_a_model_that_mixes_rows_gets_no_padding(body):
    model = under_xla(functional(body))
    found = bdl.Posterior.from_model(model, num_draws=1).predict_draws(X[:5])
    np.testing.assert_allclose(found[0], model(X[:5]), atol=1e-5)


def test_scoring_takes_the_draws_in_a_few_numbers(network, events, monkeypatch):
    monkeypatch.setattr(evaluation, "GROUP_BYTES", 4 * 32 * 21)
    posterior = posteriors.perturbed(network, NORMAL, 12)
    for size in (64, 96, 128):  # There is room for 10, 7 and 5 draws.
        posterior.evaluate(np.ones((size, 4)), np.ones(size), batch_size=32)
    assert set(events["run"]) == {(8, 32), (4, 32)}


def test_a_second_call_uploads_no_draw_and_the_device_never_waits(network, events, monkeypatch):
    pretend_accelerator(monkeypatch, FREE)
    posterior, x = posteriors.perturbed(network, NORMAL, 24), X[:16]
    expected = bdl.Prediction(by_hand(posterior, x), NORMAL)
    posterior.predict_draws(x, batch_size=8)
    events.clear()
    np.testing.assert_allclose(
        posterior.predict_draws(x, batch_size=8), expected.outputs, atol=1e-5
    )
    two_batches = ["run", "run"]
    assert events["order"] == [*two_batches, *two_batches, "wait", *two_batches, "wait", "wait"]
    monkeypatch.setattr(evaluation, "GROUP_BYTES", 4 * 16 * 4)  # Half of a stack.
    scores = posterior.with_likelihood(NORMAL).evaluate(x, x[:, 0], batch_size=8)
    assert scores["nll"] == pytest.approx(bdl.metrics.nll(expected, x[:, 0]), rel=1e-5)
    assert not events["upload"]


def test_posteriors_share_one_budget_and_free_it(network, events, monkeypatch):
    def count_uploads(posterior):
        before = len(events["upload"])
        posterior.predict_draws(X[:8])
        return len(events["upload"]) - before

    pretend_accelerator(monkeypatch)
    monkeypatch.setattr(devices, "free_bytes", lambda: 1.25 * FREE - bytes_alive(events["upload"]))
    first, second, third, large = (
        posteriors.perturbed(network, NORMAL, n) for n in (24, 24, 24, 80)
    )
    size = len(pickle.dumps(first))
    uploads = [count_uploads(each) > 0 for each in (first, second, first, third, first, second)]
    assert uploads == [True, True, False, True, False, True]
    assert len(pickle.dumps(first)) < size + 1000
    assert count_uploads(large) > count_uploads(large) > 0  # Some of its stacks are kept.
    np.testing.assert_allclose(large.predict_draws(X[:8]), by_hand(large, X[:8]), atol=1e-5)
    assert 0 < bytes_alive(events["upload"]) <= 1.25 * FREE / 4
    gc.disable()
    try:
        del large
        assert bytes_alive(events["upload"]) == 0
    finally:
        gc.enable()


def test_the_draws_give_way_if_the_device_runs_out_of_memory(network, events, monkeypatch):
    def run(*arguments):
        if bytes_alive(events["upload"]) > 17 * 400:
            raise MemoryError
        return original(*arguments)

    pretend_accelerator(monkeypatch, FREE)
    monkeypatch.setattr(devices, "is_out_of_memory", lambda error: isinstance(error, MemoryError))
    original, posterior = running.Runner.__call__, posteriors.perturbed(network, NORMAL, 24)
    monkeypatch.setattr(running.Runner, "__call__", run)
    np.testing.assert_allclose(posterior.predict_draws(X[:8]), by_hand(posterior, X[:8]), atol=1e-5)


@pytest.mark.parametrize(("room", "block"), [(2**29, None), (2**14, "some")])
def test_an_accelerator_vectorises_a_padded_stack(room, block, events, monkeypatch):
    pretend_accelerator(monkeypatch)
    monkeypatch.setattr(running, "_MOST_BYTES_AT_ONCE", room)
    posterior = posteriors.perturbed(under_xla(posteriors.mlp(layers.Dense(1))), NORMAL, 37)
    np.testing.assert_allclose(posterior.predict_draws(X[:7]), by_hand(posterior, X[:7]), atol=1e-5)
    [(vectorize, size)] = events["plan"]
    assert (events["run"], vectorize, size and "some") == ([(40, 8)], True, block)


def test_random_draws_are_the_same_on_an_accelerator(events, monkeypatch):
    """TensorFlow cannot vectorise the bits of their noise."""

    def predict():
        return bdl.Posterior.from_model(model, num_draws=17, seed=0).predict_draws(X[:3])

    model = under_xla(posteriors.mlp(layers.Dropout(0.3), layers.Dense(1)))
    expected = predict()
    pretend_accelerator(monkeypatch)
    np.testing.assert_allclose(predict(), expected, atol=1e-5)
    assert (events["run"][-1], events["plan"][-1][0]) == ((18, 4), ON_JAX)


def test_a_model_with_its_own_noise_gets_padded_draws_but_not_rows(events, monkeypatch):
    model = functional(lambda x: layers.GaussianNoise(0.1)(x, training=True))
    states = [X[:17, :1]]
    model = under_xla(keras.Sequential([model, bdl.layers.LearnedOutputs(1)]))
    posterior = bdl.Posterior.from_chain(model, states, likelihood=bdl.likelihoods.Normal(1.0))
    expected = posterior.predict(X[:3]).outputs
    pretend_accelerator(monkeypatch)
    np.testing.assert_allclose(posterior[:].predict(X[:3]).outputs, expected, atol=1e-5)
    assert events["run"][-1] == (18, 3)


def test_a_small_device_limits_served_models_and_curvatures(monkeypatch):
    model = posteriors.mlp(layers.Dense(1), width=64)
    pretend_accelerator(monkeypatch, 50_000)
    with pytest.raises(MemoryError, match=r"device's free memory. Thin them: `posterior\[::3\]"):
        posteriors.perturbed(model, NORMAL).as_model()
    options = {"likelihood": NORMAL, "layers": "all", "curvature": "kronecker", "verbose": 0}
    with pytest.raises(MemoryError, match="half of the device's free memory"):
        bdl.laplace(model, X, X[:, 0], **options)


def test_grouping_compares_each_chain_with_a_few_groups(monkeypatch):
    """Each chain has a frozen layer of its own, so none can join another."""
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(50, trainable=False), layers.Dense(1)]
    )
    one = draws_of(posteriors.perturbed(model, NORMAL, 4))
    chains = [
        dataclasses.replace(one[0].chain, shared={i: v + n for i, v in one[0].chain.shared.items()})
        for n in range(100)
    ]
    draws = [dataclasses.replace(draw, chain=chain) for chain in chains for draw in one]
    tried, absorb = [], DrawGroup.absorb
    monkeypatch.setattr(DrawGroup, "absorb", lambda *pair: tried.append(0) or absorb(*pair))
    assert len(draws_of(bdl.Posterior(draws, NORMAL)).groups(None)) == 100
    assert len(tried) < 1000
