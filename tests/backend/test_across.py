"""Both backends in one environment: what one writes the other reads, and both take one path."""

import importlib.util

import numpy as np
import pytest

from tests import problems

HAS_BOTH = all(map(importlib.util.find_spec, ("jax", "tensorflow")))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_BOTH, reason="needs both backends")]

SCRIPT = """
import pathlib, sys, warnings
import keras, numpy as np, tfp_bdl as bdl

warnings.simplefilter("ignore", bdl.BayesWarning)
warnings.filterwarnings("error", "Skipping variable loading")
folder, own = pathlib.Path(sys.argv[1]), keras.backend.backend()
x = np.sin(np.arange(96.0) ** 2).reshape(24, 4).astype("float32")
y, found = x.argmax(1), {}

def model_of(optimizer, *hidden):
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(4, use_bias=False)])
    for weight in model.trainable_weights:
        weight.assign(np.cos(np.arange(np.prod(weight.shape))).reshape(weight.shape) - 0.5)
    model.compile(optimizer, bdl.likelihoods.Categorical())
    return model

def train(model, *callbacks):
    data = bdl.batches(x, y, batch_size=24).repeat(6)
    model.fit(data, callbacks=list(callbacks), shuffle=False, verbose=0)

chain = model_of(bdl.optimizers.SGHMC(0.05, num_data=24, seed=2**32 - 1))
collector = bdl.callbacks.SampleCollector(every=2, directory=folder / f"{own}-chain")
train(chain, collector)
chain.save(folder / f"{own}.keras")
random = [bdl.layers.MeanFieldDense(3, num_data=24, seed=1), keras.layers.Dropout(0.3)]
dynamics = bdl.layers.dense_dynamics(4, units=[3], activation="tanh")
block = bdl.layers.SDEBNN(dynamics, num_data=24, drift=[1], method="shark", num_steps=3, seed=1)
trained = model_of("sgd", keras.layers.Dense(3, "tanh"))
for name, posterior in {
    "keys": bdl.Posterior.from_model(model_of("sgd", *random), num_draws=3, dropout=True, seed=5),
    "sde": bdl.Posterior.from_model(model_of("sgd", block), num_draws=3, seed=5),
    "laplace": bdl.laplace(trained, x, y, layers="all", curvature="diagonal", num_draws=3, seed=5),
}.items():
    posterior.save(folder / f"{own}-{name}")

for store in folder.glob("*-*"):
    prediction = bdl.Posterior.load(store).predict(x)
    found[store.name] = np.ravel([prediction.outputs[0], prediction.mean(), prediction.stddev()])
for path in folder.glob("*.keras"):
    train(model := keras.saving.load_model(path))
    found[f"{path.stem}-trained"] = model.get_weights()[0]
np.savez(folder / f"{own}.npz", **found)
"""


def test_stores_and_models_pass_both_ways_and_the_chains_are_the_same(tmp_path):
    for backend in ("tensorflow", "jax"):
        result = problems.run_python(SCRIPT, tmp_path, KERAS_BACKEND=backend)
        assert result.returncode == 0, result.stderr
    reading = SCRIPT[: SCRIPT.index("chain = ")] + SCRIPT[SCRIPT.index("for store in") :]
    result = problems.run_python(reading, tmp_path, KERAS_BACKEND="tensorflow")
    assert result.returncode == 0, result.stderr
    first, second = (np.load(tmp_path / f"{backend}.npz") for backend in ("tensorflow", "jax"))
    assert len(first) == len(second) == 10
    for name in first:
        expected = first[name.replace("jax", "tensorflow")]
        np.testing.assert_allclose(
            [first[name], second[name]], [expected] * 2, atol=2e-4, err_msg=name
        )


def test_on_jax_tensorflows_own_parts_are_loaded_late_and_work():
    code = """
import sys, keras, numpy as np, pytest, tfp_bdl as bdl
assert "tensorflow_probability" not in sys.modules
import tensorflow as tf, tensorflow_probability as tfp

target = lambda w: 0.0, lambda w, x: -((x - w[..., None]) ** 2) / 2, np.zeros(4, "float32")
schedule = bdl.schedules.Cyclical(0.02, steps_per_cycle=1000, exploration=0.0)
kernel = bdl.mcmc.StochasticGradientLangevinDynamics(*target, batch_size=4, step_size=schedule)
draws = tf.function(tfp.mcmc.sample_chain)(100, tf.zeros(5000), kernel=kernel, trace_fn=None)
assert np.var(draws[-1]) == pytest.approx(0.25, rel=0.1)

class Own(bdl.likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfp.distributions.Normal(outputs, 2.0)

x = np.ones((4, 1), "float32")
model = keras.Sequential([keras.Input((1,)), layer := bdl.layers.MeanFieldDense(1, num_data=4)])
model.compile("sgd", bdl.likelihoods.Normal(2.0))
model.fit(tf.data.Dataset.from_tensors((x, x)), shuffle=False, verbose=0)
np.testing.assert_array_equal(layer.kernel_posterior.mean(), layer.kernel.numpy())
posterior = bdl.Posterior.from_model(model, num_draws=3)
ours, own = posterior.predict(x), posterior.with_likelihood(Own()).predict(x)
np.testing.assert_allclose(ours.distribution.log_prob(x), ours.log_prob(x), 1e-5)
np.testing.assert_allclose(own.log_prob(x), ours.log_prob(x), 1e-5)
np.testing.assert_allclose(own.interval(), ours.interval(), 1e-4)
with pytest.raises(NotImplementedError, match="KERAS_BACKEND=tensorflow"):
    bdl.mcmc.ModelTarget(model)
model.compile("sgd", Own())
with pytest.raises(NotImplementedError, match="cannot trace a TFP distribution"):
    model.fit(x, x, verbose=0)
"""
    result = problems.run_python(code, KERAS_BACKEND="jax")
    assert result.returncode == 0, result.stderr
