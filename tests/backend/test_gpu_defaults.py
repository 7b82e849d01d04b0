"""What Keras and TensorFlow do otherwise on a GPU. Keras is told of one; all runs on CPUs."""

import importlib
import pickle
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests.backends import only_tensorflow, tf
from tfp_bdl._backend import noise
from tfp_bdl._store import files

pytestmark = only_tensorflow

SEQUENCES = np.random.default_rng(0).normal(size=(8, 2, 1)).astype("float32")
LABELS = np.arange(8) % 2
LIKELIHOOD = bdl.likelihoods.Categorical()


def pretend_gpu(monkeypatch):
    gpus = [SimpleNamespace(device_type="GPU")]
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: gpus)


def pretend_cudnn(monkeypatch):
    """Its operations have no kernel for a CPU, so whatever runs has not used them."""
    rnn = importlib.import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)


def uses_xla(posterior):
    return posterior._draws[0].chain.function.uses_xla


def bicubic(*, jit_compile):
    """XLA cannot resize so."""
    layers = [keras.layers.Resizing(2, 2, "bicubic"), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3, 3, 1)), *layers])
    model.compile("sgd", LIKELIHOOD, jit_compile=jit_compile)
    return bdl.Posterior.from_model(model, num_draws=1)


@pytest.mark.parametrize("way", ["store", "pickle"])
def test_xla_stays_off(way, tmp_path, monkeypatch):
    posterior, x = bicubic(jit_compile=False), np.ones((2, 3, 3, 1), "float32")
    posterior.save(tmp_path)
    pretend_gpu(monkeypatch)
    again = (
        bdl.Posterior.load(tmp_path) if way == "store" else pickle.loads(pickle.dumps(posterior))
    )
    np.testing.assert_array_equal(again.predict(x).mean(), posterior.predict(x).mean())


@pytest.mark.parametrize("is_older", [False, True])
def test_keras_chooses_for_a_compiled_model_and_an_older_store(is_older, tmp_path, monkeypatch):
    bicubic(jit_compile=not is_older).save(tmp_path)
    if is_older:
        (path,) = tmp_path.glob("*/chain.json")
        files.write_json(path, {k: v for k, v in files.read_json(path).items() if k[:3] != "jit"})
    assert not uses_xla(bdl.Posterior.load(tmp_path))
    pretend_gpu(monkeypatch)
    assert uses_xla(bdl.Posterior.load(tmp_path))


def recurrent(layer):
    return keras.Sequential([keras.Input((2, 1)), layer, keras.layers.Dense(2)])


def test_find_mode_takes_a_recurrent_models_hessian(monkeypatch):
    model = recurrent(keras.layers.GRU(1))
    target = bdl.mcmc.ModelTarget(model, likelihood=LIKELIHOOD)
    pretend_cudnn(monkeypatch)
    functions = target.log_prior_fn, target.log_likelihood_fn
    mode = bdl.mcmc.find_mode(*functions, (SEQUENCES, LABELS), target.initial_state)
    # The data narrow the last bias, whose prior has a variance of 1.
    assert 0 < mode.covariance[-1, -1] < 0.9
    assert model.layers[0].use_cudnn == "auto"


def test_laplace_linearises_without_cudnn(monkeypatch):
    model = recurrent(keras.layers.LSTM(1))
    pretend_cudnn(monkeypatch)
    options = {"likelihood": LIKELIHOOD, "layers": "all", "num_draws": 4, "verbose": 0}
    posterior = bdl.laplace(model, SEQUENCES, LABELS, **options)
    assert np.all(np.ptp(posterior.predict_draws(SEQUENCES), axis=0) > 0)


def test_sgfs_takes_the_examples_gradients_without_cudnn(monkeypatch):
    model = recurrent(keras.layers.LSTM(1))
    model.compile(bdl.optimizers.SGFS(num_data=8, alpha=3.0), LIKELIHOOD)
    bdl.optimizers.SGFS.prepare(model).optimizer.build(model.trainable_weights)
    pretend_cudnn(monkeypatch)
    step = tf.function(model.train_step, autograph=False)
    graph = step.get_concrete_function((tf.constant(SEQUENCES), tf.constant(LABELS))).graph
    bodies = graph.as_graph_def().library.function
    assert any("Cudnn" in each.type for each in graph.get_operations())  # The batch's gradient.
    assert not any("Cudnn" in node.op for body in bodies for node in body.node_def)


def stays_on_a_gpu(operation):
    """Whether TensorFlow has a GPU kernel for it, whose results are in the GPU's memory."""
    from tensorflow.python.framework import kernels

    results = {each.name for each in operation.op_def.output_arg}
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and not results & set(kernel.host_memory_arg)
        and all(
            operation.node_def.attr[each.name].type in each.allowed_values.list.type
            for each in kernel.constraint
        )
        for kernel in kernels.get_registered_kernels_for_op(operation.type).kernel
    )


def test_uncompiled_noise_never_visits_the_host():
    if not tf.test.is_built_with_cuda():
        pytest.skip("this TensorFlow registers no GPU kernels")

    @tf.function(autograph=False, input_signature=[tf.TensorSpec([], tf.int64)])
    def draw(step):
        return noise.normal([3, 4], noise.fold_in(noise.make_key(step, "test"), step), step)

    operations = draw.get_concrete_function().graph.get_operations()
    assert {each.type for each in operations if not stays_on_a_gpu(each)} <= {"Const"}
