"""What only JAX has, or gets wrong by default. The other tests run on it too."""

import contextlib
import threading
import warnings

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, methods, problems
from tests.methods import SIZE, X, Y
from tfp_bdl._keras import fitting
from tfp_bdl._model import training_pass
from tfp_bdl.callbacks import SampleCollector
from tfp_bdl.likelihoods import Categorical

pytestmark = backends.only_jax

SAMPLERS = ["SGLD", "SGHMC", "PSGLD", "AutoSGHMC"]


def on_devices(count):
    return methods.mirrored(count).scope() if count > 1 else contextlib.nullcontext()


def collected(name, devices, **options):
    keras.utils.set_random_seed(0)
    with on_devices(devices):
        model, collector = (
            methods.compiled(methods.OPTIMIZERS[name](), **options),
            SampleCollector(),
        )
        problems.fit(model, bdl.batches(X, Y, batch_size=6), epochs=5, callbacks=[collector])
        assert len(model.weights[0].value.devices()) == devices
        return collector.posterior.predict_draws(X[:5])


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")
@pytest.mark.parametrize("name", [*SAMPLERS, "SGFS", "SGFS-full", "VSGD", "ConstantVSGD"])
def test_two_devices_take_the_steps_of_one(name):
    np.testing.assert_allclose(collected(name, 2), collected(name, 1), rtol=1e-3, atol=1e-4)


def variational():
    model = methods.compiled("adam", methods.mean_field())
    callbacks = [bdl.callbacks.IBLM(X, Y), bdl.callbacks.KLAnnealing(5)]
    problems.fit(model, bdl.batches(X, Y, batch_size=6), epochs=2, callbacks=callbacks)
    return bdl.Posterior.from_model(model, num_draws=3)


def averaged():
    model, swag = methods.compiled("sgd"), bdl.callbacks.SWAG(every=3)
    problems.fit(model, bdl.batches(X, Y, batch_size=6), epochs=2, callbacks=[swag])
    return swag.posterior(3)


def linearised():
    model = methods.compiled("sgd", [keras.layers.Dense(2, "tanh")])
    return bdl.laplace(model, X, Y, layers="all", curvature="diagonal", num_draws=3)


def in_one_call():
    options = {"likelihood": Categorical(), "chains": 2, "epochs": 100, "batch_size": 7}
    return bdl.sample(problems.dense, X, Y, verbose=0, **options)


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")
@pytest.mark.parametrize("make", [variational, averaged, linearised, in_one_call])
def test_two_devices_give_the_posterior_of_one(make):
    found = []
    for devices in (1, 2):
        keras.utils.set_random_seed(0)
        with on_devices(devices):
            posterior = make()
            found.append(posterior.predict(X[:5]).mean())
            np.testing.assert_allclose(posterior.as_model()(X[:5])["mean"], found[-1], atol=1e-5)
    np.testing.assert_allclose(*found, atol=2e-3)


def test_a_batch_that_two_devices_cannot_share_is_refused_before_any_step():
    with on_devices(2), pytest.raises(ValueError, match="`drop_remainder=True`"):
        model = methods.compiled("sgd")
        problems.fit(model, bdl.batches(X[:23], Y[:23], batch_size=6))
    assert model.optimizer.iterations.numpy() == 0


@pytest.mark.parametrize("as_given", [lambda collector: [collector], lambda collector: collector])
def test_the_collector_stops_the_run_only_where_a_sample_is_due(as_given, monkeypatch):
    def end_batch(collecting, loss):
        in_step.append(threading.current_thread() is threading.main_thread())
        original(collecting, loss)

    from tfp_bdl.callbacks._collector import Collecting

    in_step, original, draws = [], Collecting.end_batch, []
    monkeypatch.setattr(Collecting, "end_batch", end_batch)
    for callbacks in (lambda each: [each, keras.callbacks.TerminateOnNaN()], as_given):
        keras.utils.set_random_seed(0)
        model = methods.compiled(bdl.optimizers.SGLD(0.05, num_data=SIZE))
        data, collector = bdl.batches(X, Y, batch_size=1), SampleCollector(every=8)
        in_step.clear()
        model.fit(data, callbacks=callbacks(collector), shuffle=False, verbose=0)
        draws.append(methods.all_weights(collector.posterior))
    assert collector.posterior.steps == [8, 16, 24] and sum(in_step) == 4
    np.testing.assert_array_equal(*draws)


def test_keras_neither_shuffles_nor_shifts_the_batches():
    weights = []
    for shuffle, is_built in ((False, True), (True, True), (True, False)):
        keras.utils.set_random_seed(0)
        model = methods.compiled(bdl.optimizers.SGLD(0.05, num_data=SIZE), steps_per_execution=4)
        if is_built:
            model.evaluate(X, Y, verbose=0)
            model.optimizer.build(model.trainable_weights)
        data = bdl.batches(X, Y, batch_size=16, seed=1)
        model.fit(data, epochs=3, shuffle=shuffle, verbose=0)
        assert data.order.read() == (1, 6)
        weights.append(model.get_weights()[0])
    np.testing.assert_array_equal(weights[1:], [weights[0]] * 2)


def test_an_error_while_tracing_is_not_hidden_and_leaves_the_weights():
    model = methods.compiled(bdl.optimizers.AutoSGHMC(num_data=SIZE))
    before = model.get_weights()
    with pytest.raises(ValueError, match="`steps` must be given"):
        problems.fit(model, bdl.batches(X, Y, batch_size=6))
    np.testing.assert_equal(model.get_weights(), before)


def test_what_keras_uses_up_in_predict_is_not_the_posteriors():
    posterior = variational()
    expected = posterior.predict(X).mean()
    np.testing.assert_allclose(posterior.as_model().predict(X, verbose=0)["mean"], expected, 1e-5)
    np.testing.assert_array_equal(posterior.predict(X).mean(), expected)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_probabilities_are_not_taken_for_logits(activation, policy):
    keras.config.set_dtype_policy(policy)
    layers = [keras.layers.Dense(3, activation), keras.layers.Reshape((3,))]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("sgd", Categorical())
    with pytest.raises(ValueError, match="takes logits"):
        problems.fit(model, bdl.batches(X, Y, batch_size=6))
    with pytest.raises(ValueError, match="takes logits"):
        bdl.Posterior.from_model(model, num_draws=1).as_model()


def own_loops():
    jax = backends.jax
    return {
        "jit": lambda loss, model: jax.jit(loss(model)),
        "grad": lambda loss, model: jax.grad(loss(model)),
        "jit of grad": lambda loss, model: jax.jit(jax.grad(loss(model))),
        "grad of jit": lambda loss, model: jax.grad(jax.jit(loss(model))),
        "jitted model": lambda loss, model: jax.jit(jax.grad(loss(jax.jit(model)))),
        "checkpoint": lambda loss, model: jax.jit(loss(jax.checkpoint(model))),
        "vmap": lambda loss, model: jax.jit(loss(jax.vmap(lambda row: model(row[None])[0]))),
    }


@pytest.mark.parametrize("loop", own_loops() if backends.ON_JAX else [])
def test_probabilities_are_not_taken_for_logits_in_a_loop_of_ones_own(loop):
    def run(activation):
        layers = [keras.layers.Dense(3, activation), keras.layers.Reshape((3,))]
        model = keras.Sequential([keras.Input((4,)), *layers])
        return own_loops()[loop](lambda model: lambda x: Categorical()(Y, model(x)), model)(X)

    for activation in ("softmax", "sigmoid"):
        with pytest.raises(ValueError, match="takes logits"):
            run(activation)
    for activation in (None, "log_softmax", "silu", lambda z: keras.ops.sigmoid(z) - 0.5):
        assert np.isfinite(run(activation)).all()


def test_a_jax_whose_tracers_cannot_be_read_is_refused(monkeypatch):
    from tfp_bdl._backend.on_jax import autodiff as tracers

    monkeypatch.setattr(tracers, "_LIBRARIES", ("elsewhere",))
    with pytest.raises(RuntimeError, match="cannot tell probabilities from logits"):
        tracers._require_readable_tracers.__wrapped__()


def test_a_softmax_is_recognised_in_either_spelling_or_its_loss_announced(monkeypatch):
    from tfp_bdl._graph import on_jax as graphs

    for is_one_call in (False, True):
        with (
            backends.jax.softmax_custom_jvp(is_one_call),
            pytest.raises(ValueError, match="logits"),
        ):
            model = problems.dense(activation="softmax")
            bdl.Posterior.from_model(model, num_draws=1, likelihood=Categorical()).as_model()
    monkeypatch.setitem(graphs._TYPES, "exp", "renamed")
    with pytest.warns(bdl.BayesWarning, match="cannot recognise .*'exponential'"):
        graphs._check_activations.__wrapped__()


def test_a_posterior_is_served_under_a_global_mixed_policy():
    keras.config.set_dtype_policy("mixed_bfloat16")
    posterior = averaged()
    np.testing.assert_allclose(
        posterior.as_model()(X)["mean"], posterior.predict(X).mean(), atol=0.02
    )


def test_the_metrics_of_a_training_step_leave_padding_out():
    layers = [keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.Dense(1)]
    model, loss = (
        keras.Sequential([keras.Input((3,), dtype="int32"), *layers]),
        bdl.likelihoods.Normal(1),
    )
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=loss.metrics())
    x, y = np.array([[1, 2, 0]]), np.float32([[1, 1, 100]])
    assert model.train_on_batch(x, y, return_dict=True)["mae"] == pytest.approx(1, abs=0.1)


def test_a_subclass_with_a_batch_hook_of_its_own_stays_on_the_thread_of_fit():
    class Watching(SampleCollector):
        def on_test_batch_end(self, batch, logs=None):
            threads.add(threading.current_thread())

    threads, data = set(), bdl.batches(X, Y, batch_size=6)
    problems.fit(methods.compiled("sgd"), data, callbacks=[Watching()], validation_data=(X, Y))
    assert threads == {threading.main_thread()}


def test_a_step_that_asks_for_the_kl_outside_its_pass_is_told_where_to():
    class Own(keras.Sequential):
        def train_step(self, state, data):
            outputs, _ = self.stateless_call(*state[:2], data[0])
            return {"loss": self.compute_loss(*data, outputs)}, state

    model = Own([keras.Input((4,)), *methods.mean_field()])
    model.compile("sgd", Categorical())
    with pytest.raises(ValueError, match="return_losses=True"):
        problems.fit(model, bdl.batches(X, Y, batch_size=6))


def test_the_elbo_is_logged():
    model = methods.compiled(keras.optimizers.SGD(0.0), methods.mean_field())
    with warnings.catch_warnings(action="error", category=bdl.BayesWarning):
        logs = problems.fit(model, bdl.batches(X, Y, batch_size=7)).history
    assert logs["kl"][0] == pytest.approx(float(model.layers[0].kl()) / SIZE, rel=1e-5)
    assert logs["loss"][0] == pytest.approx(logs["kl"][0] + logs["nll"][0], rel=1e-5)


def test_the_largest_seed_and_no_larger_input():
    sampler = bdl.optimizers.SGLD(0.1, num_data=SIZE, seed=2**32 - 1)
    problems.fit(model := methods.compiled(sampler), bdl.batches(X, Y, batch_size=SIZE))
    assert sampler.seed == 2**32 - 1
    with pytest.raises(ValueError, match="64 bits off"):
        bdl.Posterior.from_model(model, num_draws=1).predict(np.full((1, 4), 2**40))
    with pytest.raises(ValueError, match="64 bits off"):
        bdl.batches([1, 2**32 + 1], batch_size=1)


def test_none_of_this_imports_tensorflow():
    code = """
import sys
sys.modules.update(tensorflow=None, tensorflow_probability=None)
import pytest, tfp_bdl as bdl
prediction = bdl.Prediction([[[0.0]]], bdl.likelihoods.Normal(1.0))
assert round(prediction.interval(0.9)[1].item(), 3) == 1.645
for use in (lambda: bdl.mcmc, lambda: prediction.distribution):
    with pytest.raises(ImportError, match="needs TensorFlow and TFP"):
        use()
"""
    result = problems.run_python(code)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore::tfp_bdl.BayesWarning")
def test_an_augmentation_layer_leaves_steps_and_predictions_compiled(monkeypatch):
    def make():
        layers = [keras.layers.RandomTranslation(0.2, 0.2), keras.layers.RandomCrop(3, 2)]
        layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Flatten()]
        return keras.Sequential([keras.Input((4, 4, 1)), *layers, keras.layers.Dense(2)])

    def flatten(layer, inputs):
        calls.append(inputs)
        return inputs.reshape(len(inputs), -1)

    def runs_python(action):
        """In a compiled step it does so only for the few traces."""
        calls.clear()
        action()
        return len(calls) >= 20

    monkeypatch.setattr(keras.layers.Flatten, "call", flatten)
    calls, x, y = [], np.random.default_rng(0).normal(size=(40, 4, 4, 1)), np.arange(40) % 2
    model, collector = make(), SampleCollector(every=1)
    model.compile(bdl.optimizers.SGLD(0.01, num_data=40), Categorical())
    assert not runs_python(lambda: model.fit(x, y, batch_size=1, callbacks=[collector], verbose=0))
    assert not runs_python(lambda: collector.posterior.predict(x))
    options = {"likelihood": Categorical(), "chains": 1, "epochs": 40, "verbose": 0}
    assert not runs_python(lambda: bdl.sample(make, x, y, **options))


def test_a_compiled_crop_is_that_of_keras_and_a_layer_that_cannot_compile_is_named():
    model = keras.Sequential([keras.Input((5, 6, 1)), keras.layers.RandomCrop(3, 2, seed=1)])
    x, [state] = np.arange(60.0).reshape(2, 5, 6, 1), model.variables
    compiled = backends.jax.jit(lambda values: training_pass(model, values, x)[0])
    for _ in range(4):
        np.testing.assert_array_equal(compiled([state.value]), model(x, training=True))
    model.add(in_numpy := keras.layers.Identity(name="in_numpy"))
    in_numpy.supports_jit = False
    with pytest.warns(bdl.BayesWarning, match=r"\['in_numpy'\], so every step runs eagerly"):
        fitting.allow_compiling(model)
    assert fitting.must_run_eagerly(model)
