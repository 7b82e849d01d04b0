"""What needs exact products asks for them. A CPU never rounds, so these read what was asked."""

import warnings

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import ON_JAX, only_tensorflow, tf, tfp
from tests.methods import X, Y
from tfp_bdl._backend import compiling

if ON_JAX:
    import jax


def may_round():
    return tf.config.experimental.tensor_float_32_execution_enabled()


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    monkeypatch.setattr(compiling, "has_accelerator", lambda: True)
    yield
    if not ON_JAX:
        tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture
def roundings():
    return []


def noted(value, roundings):
    """Notes whether a product could be rounded here: as JAX traces, and as TensorFlow runs."""
    if ON_JAX:
        roundings.append(jax.config.jax_default_matmul_precision != "highest")
        return value

    def note():
        roundings.append(may_round())
        return np.float32(1)

    return value * tf.ensure_shape(tf.numpy_function(note, [], tf.float32), [])


def noting_model(roundings):
    class Noting(keras.Layer):
        def call(self, x):
            return noted(x, roundings)

    return keras.Sequential([keras.Input((4,)), Noting(), keras.layers.Dense(3, use_bias=False)])


def regression(roundings=None):
    def log_likelihood(w, batch):
        mean = tf.linalg.matvec(batch[0], w)
        return -((batch[1] - (mean if roundings is None else noted(mean, roundings))) ** 2) / 2

    return lambda w: -tf.reduce_sum(w**2) / 2, log_likelihood, (X, Y.astype("float32"))


def chain(kernel):
    return tfp.mcmc.sample_chain(2, tf.zeros(4), kernel=kernel, trace_fn=None, seed=(0, 1))


def langevin(target, **options):
    return bdl.mcmc.StochasticGradientLangevinDynamics(
        *target, batch_size=8, step_size=1e-3, **options
    )


@only_tensorflow
@pytest.mark.parametrize(
    "job",
    [
        lambda target: bdl.mcmc.find_mode(*target, tf.zeros(4), order=1),
        lambda target: langevin(target, control_variate_state=tf.zeros(4)),
        lambda target: chain(langevin(target)),
    ],
    ids=["find_mode", "control variates", "a chain"],
)
def test_an_eager_job_is_exact_and_puts_the_switch_back(job, roundings):
    job(regression(roundings))
    assert set(roundings) == {False}
    assert may_round()


@only_tensorflow
def test_a_chain_in_the_users_function_is_exact_when_it_runs(roundings):
    kernel = langevin(regression(roundings))
    with pytest.warns(bdl.BayesWarning, match="off for the whole process"):
        traced = tf.function(lambda: chain(kernel), autograph=False).get_concrete_function()
    traced()
    assert set(roundings) == {False}


@only_tensorflow
@pytest.mark.parametrize("has_accelerator", [False, True])
def test_xla_is_told_and_a_cpu_is_left_alone(has_accelerator, monkeypatch):
    monkeypatch.setattr(compiling, "has_accelerator", lambda: has_accelerator)
    kernel = langevin(regression())
    function = tf.function(lambda: chain(kernel), autograph=False, jit_compile=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        program = function.experimental_get_compiler_ir()("hlo")
    products = [line for line in program.splitlines() if " dot(" in line]
    assert {"highest" in line for line in products} == {has_accelerator}
    assert sum("full precision" in str(each.message) for each in caught) == has_accelerator
    assert may_round() != has_accelerator


@only_tensorflow
def test_sgfs_and_a_models_log_posterior_leave_the_switch_off():
    model = methods.compiled(methods.OPTIMIZERS["SGFS-full"]())
    model.optimizer.build(model.trainable_weights)
    target = bdl.mcmc.ModelTarget(model)
    log_prob = target.target_log_prob_fn(X, Y)
    for job in (
        lambda: model.train_step((tf.constant(X), tf.constant(Y))),
        lambda: log_prob(*target.initial_state),
    ):
        tf.config.experimental.enable_tensor_float_32_execution(True)
        with pytest.warns(bdl.BayesWarning, match="full precision"):
            tf.function(job, autograph=False).get_concrete_function()
        assert not may_round()


def test_laplaces_curvature(roundings):
    """With a given prior, its last pass through the model is the one that sums the curvature."""
    model = noting_model(roundings)
    options = {"prior": bdl.priors.Normal(), "num_draws": 2, "verbose": 0}
    bdl.laplace(model, X, Y, likelihood=bdl.likelihoods.Categorical(), **options)
    assert roundings[-1] is False
    assert ON_JAX or may_round()


def test_the_configurational_temperature(roundings):
    model, collector = noting_model(roundings), bdl.callbacks.SampleCollector(every=1)
    model.compile(bdl.optimizers.SGLD(0.01, num_data=len(X)), bdl.likelihoods.Categorical())
    problems.fit(model, bdl.batches(X, Y, batch_size=12), callbacks=[collector])
    assert all(roundings)  # Training keeps the fast products.
    roundings.clear()
    bdl.diagnostics.configurational_temperature(collector.posterior, X, Y)
    assert roundings[-2:] == [False, False]
