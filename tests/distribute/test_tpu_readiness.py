"""Every step is one XLA program of the kind that a TPU takes. No TPU is used or looked for."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods
from tests.methods import X, Y

pytestmark = pytest.mark.slow

BATCH = tf.constant(X[:8]), tf.constant(Y[:8], tf.int32)
_UNFIT = {
    "float64": r"\b(f64|c128)\[",
    "a dynamic shape": r"\[[^\]]*<=",
    "the host": r" (infeed|outfeed|send|recv)\(|custom_call_target=\"(?!Sharding)",
}


def faults(function, *arguments):
    """XLA itself refuses to translate a call of Python."""
    program = function.experimental_get_compiler_ir(*arguments)(stage="hlo")
    assert "bf16[" in program
    return [name for name, pattern in _UNFIT.items() if re.search(pattern, program)]


def assert_step_suits_a_tpu(model):
    """Translating is enough to find a fault; the compiled programs are run by other tests."""
    model.optimizer.build(model.trainable_weights)
    assert not faults(tf.function(model.train_step, jit_compile=True, autograph=False), BATCH)


def assert_draw_suits_a_tpu(model, **options):
    draw = bdl.Posterior.from_model(model, num_draws=1, **options)._draws[0]
    weights = [tf.constant(value) for value in draw.weights()]
    forward = tf.function(draw.chain.function.forward, jit_compile=True)
    assert not faults(forward, weights, BATCH[0], tf.constant(draw.key(), tf.uint32))


@pytest.fixture(autouse=True)
def _bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")


@pytest.mark.parametrize("name", methods.OPTIMIZERS)
def test_each_optimizer(name):
    assert_step_suits_a_tpu(methods.compiled(methods.OPTIMIZERS[name]()))


@pytest.mark.parametrize("name", methods.RANDOM_LAYERS)
def test_each_random_layer(name):
    assert_step_suits_a_tpu(methods.compiled("sgd", methods.RANDOM_LAYERS[name]()))


@pytest.mark.parametrize("name", [None, "local", "convolution", "sde"])
def test_a_draw_of_each_kind_of_layer(name):
    """The optimizer, the estimator and the SDE's gradient matter only in training."""
    assert_draw_suits_a_tpu(methods.compiled("sgd", methods.RANDOM_LAYERS[name]() if name else []))


def test_monte_carlo_dropout():
    model = methods.compiled("adam", [keras.layers.Dropout(0.5)])
    assert_step_suits_a_tpu(model)
    assert_draw_suits_a_tpu(model, dropout=True)


def test_fit_collect_and_predict_compile_and_run_with_a_variable_that_skips_its_noise():
    model = methods.compiled(methods.OPTIMIZERS["SGHMC"](), outputs=5000, jit_compile=True)
    assert_step_suits_a_tpu(model)
    collector = bdl.callbacks.SampleCollector()
    data = bdl.batches(X, Y, batch_size=6, drop_remainder=True)
    model.fit(data, callbacks=[collector], shuffle=False, verbose=0)
    assert model.jit_compile
    assert np.isfinite(collector.posterior.evaluate(X, Y)["nll"])


@pytest.mark.parametrize(
    ("fault", "operation"),
    [
        ("float64", lambda x: tf.sin(tf.cast(x, tf.float64))),
        ("a dynamic shape", lambda x: tf.reduce_sum(x[x[:, 0] > 0])),
    ],
)
def test_the_check_finds_faults(fault, operation):
    function = tf.function(lambda x: operation(tf.cast(x, tf.bfloat16)), jit_compile=True)
    assert faults(function, BATCH[0]) == [fault]


def test_the_check_finds_a_call_of_python():
    function = tf.function(lambda x: tf.numpy_function(np.sin, [x], x.dtype), jit_compile=True)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="PyFunc"):
        faults(function, BATCH[0])
