"""`sample` as a whole: its two loops, resuming, and what it does when a chain fails."""

import functools
import os
import signal
import threading
import time

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tfp_bdl._chain import Recorder
from tfp_bdl._data import Rows
from tfp_bdl._inference.fitted import ThroughFit
from tfp_bdl._inference.job import Job
from tfp_bdl._inference.models import ChainStart, Likeness, start_chains
from tfp_bdl._model import ModelFunction, for_last_activations

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

X, Y = problems.classification(50)
OPTIONS = {"chains": 2, "epochs": 20, "batch_size": 16, "seed": 3, "verbose": 0}
OPTIONS |= {"temperature": 1}


def make(width=4):
    return keras.Sequential([keras.Input((width,)), keras.layers.Dense(3, use_bias=False)])


def sample(model=make, x=X, y=Y, **options):
    return bdl.sample(
        model, x, y, **{"likelihood": bdl.likelihoods.Categorical(), **OPTIONS, **options}
    )


def assert_same(found, expected):
    assert found.steps == expected.steps
    np.testing.assert_allclose(*map(methods.all_weights, (found, expected)), atol=2e-4)


@pytest.fixture(scope="module")
def plain():
    return sample()


def test_the_compiled_loop_takes_the_steps_of_fit_and_leaves_the_model_alone():
    dense = keras.layers.Dense(3, use_bias=False, activity_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), dense, keras.layers.BatchNormalization()])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    before, epochs = model.get_weights(), []
    prior = {"kernel": bdl.priors.Hierarchical(), ".*": bdl.priors.Laplace()}
    options = {"prior": prior, "likelihood": None, "temperature": 0.5}
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    assert_same(sample(model, **options), sample(model, callbacks=[watch], **options))
    assert epochs == [*range(20)] * 2
    np.testing.assert_equal(model.get_weights(), before)
    assert isinstance(model.optimizer, keras.optimizers.Adam)


def test_a_dataset_on_two_replicas_gives_the_draws_of_arrays_on_one(plain):
    data = bdl.batches(X, Y, batch_size=16, drop_remainder=True, seed=9)
    with methods.mirrored(2).scope():
        assert_same(sample(x=data, y=None, num_data=50), plain)
    assert data.order.read() == (9, 0)


def test_chains_are_independent():
    # With no data to pull both one way, only a shared start or noise could correlate them.
    posterior = sample(lambda: make(200), x=np.zeros((len(Y), 200)))
    first, second = np.split(methods.all_weights(posterior), 2)
    assert abs(np.corrcoef(first[-1], second[-1])[0, 1]) < 0.15
    assert abs(np.corrcoef(first[-1] - first[0], second[-1] - second[0])[0, 1]) < 0.15


def test_chains_share_one_trace(plain):
    assert len(set(plain.chains)) == 2
    assert plain._draws[0].chain.function is plain._draws[-1].chain.function
    assert plain.evaluate(X, Y)["accuracy"] > 0.9


def test_the_settings_survive_slicing_merging_and_saving(plain, tmp_path):
    expected = {"method": "AutoSGHMC", "temperature": 1.0, "prior": plain.settings["prior"]}
    expected |= {"epochs": 20, "batch_size": 16, "num_data": 50, "seed": 3}
    assert expected["prior"].startswith("Hierarchical(scale=")
    plain[3:].save(tmp_path)
    assert bdl.Posterior.load(tmp_path).settings == plain.settings == expected
    other = bdl.Posterior.from_model(make(), num_draws=1, likelihood=plain.likelihood)
    assert plain.merge(other).settings["method"] == ["AutoSGHMC", "AutoSGHMC", "point estimate"]


def test_a_killed_run_resumes_in_the_other_loop_and_refuses_another_call(
    plain, tmp_path, monkeypatch
):
    def kill(batch, logs):
        steps.append(batch)
        if len(steps) == 60 + 57:
            raise MemoryError

    monkeypatch.setattr("tfp_bdl._inference.chain._SECONDS_BETWEEN_CHECKPOINTS", 0)
    steps, killer = [], keras.callbacks.LambdaCallback(on_train_batch_end=kill)
    with pytest.raises(MemoryError):
        sample(directory=tmp_path, callbacks=[killer])
    assert 8 < len(bdl.Posterior.load(tmp_path)) < len(plain)
    assert_same(sample(directory=tmp_path, seed=None), plain)

    assert_same(sample(directory=tmp_path, callbacks=[killer]), plain)
    assert len(steps) == 60 + 57  # A finished run takes no step, in either loop.
    monkeypatch.setattr("tfp_bdl._inference.grouped.Loop", None)
    assert_same(sample(directory=tmp_path), plain)
    with pytest.raises(FileExistsError, match="`data` differs in the pairing"):
        sample(x=X[::-1], directory=tmp_path)
    assert_same(bdl.Posterior.load(tmp_path), plain)


def test_ctrl_c_returns_the_draws_taken_so_far(plain, monkeypatch):
    def add_slowly(recorder, *arguments):
        if len(recorder.draws) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        if len(recorder.draws) >= 2:
            time.sleep(0.5)  # So that the chain does not finish before the signal is handled.
        return add(recorder, *arguments)

    add, threads = Recorder.keep, threading.active_count()
    monkeypatch.setattr(Recorder, "keep", add_slowly)
    monkeypatch.setattr("tfp_bdl._inference.grouped._count_cores", lambda: 1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(bdl.BayesWarning, match="Chain 0 was stopped.*Chain 1 was stopped at step 0"):
        posterior = sample()
    signal.signal(signal.SIGINT, handler)
    assert len(posterior) >= 3
    assert_same(posterior, plain[: len(posterior)])
    assert threading.active_count() <= threads


def test_an_error_after_the_last_step_does_not_cost_the_run(plain, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr(bdl.Posterior, "predict_draws", fail)
    with pytest.warns(bdl.BayesWarning, match="posterior is whole.*MemoryError"):
        assert_same(sample(verbose=1), plain)


def test_chains_that_diverge_or_keep_a_high_loss_do_not_cost_the_others(plain, capsys):
    def not_finite():
        model = make()
        model.set_weights([np.nan * model.get_weights()[0]])
        return model

    def always_wrong():
        return keras.Sequential([make(), keras.layers.Rescaling(1.0, offset=[50.0, 0.0, 0.0])])

    makers = [make, make, not_finite, always_wrong]
    expected = "Chain 2 diverged: its loss was not finite.*Chain 3 diverged: its loss stayed at"
    with pytest.warns(bdl.BayesWarning, match=expected):
        assert_same(sample(lambda: makers.pop(0)(), chains=4, verbose=1), plain)
    printed = capsys.readouterr().out
    assert "4 chains of 20 epochs, in batches of 16, at temperature 1," in printed
    assert "240/240" in printed
    assert "median R-hat" in printed.splitlines()[-1]


def test_a_model_that_differs_from_the_first_keeps_its_own_function():
    def make_each():
        return keras.Sequential([keras.layers.Dense(3, activations.pop(), use_bias=False)])

    activations = ["tanh", None]
    posterior = sample(make_each)
    outputs = posterior.predict_draws(100 * X)
    assert np.abs(outputs[0]).max() > 10
    assert np.abs(outputs[-1]).max() <= 1


def test_a_generator_that_runs_out_leaves_the_finished_chains():
    batches = ((X[rows], Y[rows]) for _ in range(25) for rows in np.arange(48).reshape(3, 16))
    with pytest.warns(bdl.BayesWarning, match="has run out|of 1 of 3 chains"):
        posterior = sample(x=batches, y=None, num_data=48, chains=3)
    assert len(set(posterior.chains)) == 1


def adapted(shift):
    layer = keras.layers.Normalization()
    layer.adapt(X + shift)
    return layer


@pytest.mark.parametrize(
    ("layer", "usual", "other"),
    [
        (adapted, 0, 1),  # A step of `fit` would keep the first model's frozen weights.
        (keras.layers.Dropout, 0.1, 0.2),  # They differ only in training.
        (keras.layers.ReLU, 100.0, 200.0),  # They differ only on inputs that the data lacks.
    ],
)
def test_only_models_that_train_alike_share_a_trace(layer, usual, other):
    models = [
        keras.Sequential([keras.Input((4,)), layer(each), make()]) for each in (usual, usual, other)
    ]
    first = ChainStart.of(models[0], lambda _: [None], seed=0)
    starts = start_chains(first, models, [0, 1, 2], lambda _: [None], Likeness(models, Rows(X, Y)))
    assert [start.function is first.function for start in starts] == [True, True, False]


def test_a_layer_may_read_the_batch_size_in_training():
    class Shifted(keras.layers.Identity):
        def call(self, x, training=False):
            return x + np.zeros(x.shape, "float32") if training else x

    assert len(set(sample(lambda: keras.Sequential([make(), Shifted()])).chains)) == 2


def test_other_frozen_weights_cannot_resume_a_directory(tmp_path):
    def with_frozen(value):
        frozen = keras.layers.Dense(4, trainable=False, name="frozen")
        model = keras.Sequential([keras.Input((4,)), frozen, make()])
        frozen.kernel.assign(np.full((4, 4), value))
        return model

    sample(lambda: with_frozen(0.5), chains=1, directory=tmp_path)
    with pytest.raises(FileExistsError, match="given weights"):
        sample(lambda: with_frozen(0.25), chains=1, directory=tmp_path)


def test_pilots_cool_clean_labels_with_one_trace_and_after_saying_how_long_they_take(capsys):
    class CountsTraces(keras.layers.Identity):
        def call(self, x, training=False):
            if training:
                traces.append(None)
            return x

    (x, y), traces = problems.classification(200), []
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(16), make(16), CountsTraces()])
    options = {"chains": 1, "epochs": 200, "temperature": "auto", "verbose": 1}
    posterior = sample(model, validation_data=(x[50:], y[50:]), **options)
    assert posterior.settings["temperature"] < 1
    assert {d.record.temperature for d in posterior._draws} == {posterior.settings["temperature"]}
    assert len(traces) == 1
    assert "will take about" in capsys.readouterr().out.splitlines()[0]


def test_a_model_that_was_since_compiled_for_another_recipe_is_compiled_again(monkeypatch):
    """So it is after pilot chains, which run between the timing of a recipe and its chains."""

    def prepare(*arguments):
        job = real_prepare(*arguments)
        chain, other = job.make_chains(None)[0], job.make_chains(None)[0]
        other.recipe = job.recipe_with(epochs=30)
        job.runner.run([chain, other], lambda: None)
        return job

    real_prepare, used = Job.prepare, []
    monkeypatch.setattr(Job, "prepare", prepare)
    monkeypatch.setattr(ThroughFit, "_fit", lambda _, model, *__: used.append(model.optimizer))
    with pytest.raises(RuntimeError, match="No chain has a draw"):
        sample(chains=1, callbacks=[keras.callbacks.Callback()])
    assert [each.get_config()["steps"] for each in used] == [60, 90, 60]


def test_a_last_softmax_gives_the_draws_of_its_logits(plain):
    def make_with_softmax():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax", False)])

    posterior = sample(make_with_softmax, chains=1)
    assert not posterior.likelihood.from_logits
    assert_same(posterior, plain[: len(posterior)])


@pytest.mark.parametrize("is_eager", [False, True])
def test_only_the_heads_that_end_in_a_softmax_or_sigmoid_take_probabilities(is_eager):
    x, dense = keras.Input((4,)), keras.layers.Dense
    heads = [dense(1, name="a")(x), dense(1, "sigmoid", name="b")(x)]
    model = keras.Model(x, [*heads, keras.layers.Softmax(name="c")(dense(3)(x))])
    model.run_eagerly, binary = is_eager, bdl.likelihoods.Bernoulli()
    read = functools.partial(for_last_activations, function=ModelFunction(model), x=X)
    assert [each.from_logits for each in read(binary)] == [True, False, False]
    tempered = bdl.likelihoods.Tempered(bdl.likelihoods.Categorical(), 2.0)
    found = read({"c": tempered, "a": binary})
    assert (found["a"], found["c"].from_logits, found["c"].temperature) == (binary, False, 2.0)
    assert binary.from_logits
    assert tempered.from_logits


class Untraceable(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(3)

    def call(self, x):
        return self.dense(x) if keras.ops.sum(x) > 0 else -self.dense(x)


def variational():
    return keras.Sequential([bdl.layers.MeanFieldDense(3, num_data=50)])


def constrained():
    return keras.Sequential([keras.layers.Dense(3, kernel_constraint="non_neg")])


def ending_in(*layers):
    return lambda: keras.Sequential([make(), *layers])


def stateful():
    layers = keras.layers.Reshape((4, 1)), keras.layers.SimpleRNN(3, stateful=True)
    return keras.Sequential([keras.Input(batch_shape=(50, 4)), *layers])


def hidden_softmax(x):
    return keras.ops.exp(x) / keras.ops.sum(keras.ops.exp(x), axis=-1, keepdims=True)


DATASET = bdl.batches(X, Y, batch_size=16)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": X[:0], "y": Y[:0]}, ValueError, "must not be empty"),
        ({"x": X * [1, 1, np.nan, 1]}, ValueError, "`x` must be finite"),
        ({"y": Y + 1}, ValueError, r"integer labels in the range \[0, 3\)"),
        ({"y": None}, ValueError, "`y` must be given"),
        ({"model": keras.Sequential([keras.layers.Dense(3)])}, ValueError, "must be built"),
        ({"model": keras.layers.Dense(3)}, TypeError, "a Keras model, or a function"),
        ({"model": lambda: None}, TypeError, "returned None"),
        ({"model": Untraceable}, ValueError, "could not be compiled"),
        ({"model": stateful}, ValueError, "carry their state"),
        ({"model": ending_in(keras.layers.Activation("sigmoid"))}, ValueError, "must sum to 1"),
        ({"model": ending_in(keras.layers.Activation(hidden_softmax))}, ValueError, "softmax"),
        ({"model": ending_in(keras.layers.Lambda(lambda x: x[:1]))}, ValueError, "of 50 targets"),
        ({"validation_data": (X, Y + 1)}, ValueError, "integer labels in the range"),
        ({"model": variational}, ValueError, "belongs to a variational layer"),
        ({"model": constrained}, ValueError, "constraint"),
        ({"likelihood": None}, ValueError, "`likelihood` must be given"),
        ({"epochs": 2}, ValueError, "`epochs` must be enough to optimise and then sample"),
        ({"temperature": "cold"}, ValueError, "`temperature`"),
        ({"num_data": 5000}, ValueError, "the 50 examples of `x`"),
        ({"x": DATASET}, ValueError, "`y` must be None"),
        ({"x": DATASET.repeat(), "y": None}, ValueError, "`num_data` must be the number"),
        ({"x": DATASET.repeat(10), "y": None}, ValueError, "since `x` repeats"),
        ({"x": zip(X, Y, strict=True), "y": None, "num_data": 50}, ValueError, "must give batches"),
        ({"x": DATASET, "y": None, "batch_size": 8}, ValueError, "own batches hold 16"),
        ({"validation_data": X}, TypeError, "`validation_data`"),
        ({"callbacks": [bdl.callbacks.SampleCollector()]}, TypeError, "no collector"),
    ],
)
def test_bad_input_is_refused_before_any_step(options, error, message, monkeypatch):
    monkeypatch.setattr("tfp_bdl._inference.job.RunningChain", None)
    with pytest.raises(error, match=message):
        sample(**options)
