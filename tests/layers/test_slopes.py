"""A gradient in a mean-field layer's inputs has the spread of its weights, however it is taken."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends
from tests.backends import ON_JAX, tf

# Either layer has 400 slopes in inputs that are 0, where the local estimator's slope would be 0.
# One Jacobian-vector product finds them all on JAX, and one gradient does on TensorFlow.
FEATURES, UNITS = (2, 400) if ON_JAX else (401, 1)
X = np.eye(1, FEATURES, dtype="float32")
WRAPPERS = {"plain": lambda function: function}
if ON_JAX:
    WRAPPERS |= {"jit": backends.jax.jit, "checkpoint": backends.jax.checkpoint}
else:
    WRAPPERS |= {"function": tf.function}


def make_layer(**options):
    options |= {"use_bias": False, "initial_scale": 1.0, "kernel_initializer": "zeros"}
    layer = bdl.layers.MeanFieldDense(UNITS, num_data=1, **options)
    layer.build((None, FEATURES))
    return layer


def squared_slopes(layer, wrap, x):
    """The mean squared slope in the inputs after the first, which is the weights' variance."""
    values = [[keras.ops.convert_to_tensor(v) for v in each] for each in _variables(layer)]
    function = wrap(lambda x: layer.stateless_call(*values, x)[0])
    if ON_JAX:
        slopes = backends.jax.jvp(function, [x], [keras.ops.convert_to_tensor([[0.0, 1.0]])])[1]
    else:
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = function(x)
        slopes = tape.gradient(outputs, x)[:, 1:]
    return keras.ops.mean(slopes**2)


def _variables(layer):
    return layer.trainable_variables, layer.non_trainable_variables


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_outside_a_step(wrapper):
    x = keras.ops.convert_to_tensor(X)
    found = squared_slopes(make_layer(), WRAPPERS[wrapper], x)
    assert float(found) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_the_steps_of_keras(wrapper, trainable):
    class Physical(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.shift = make_layer(trainable=trainable), self.add_weight((), "zeros")

        def call(self, x):
            return squared_slopes(self.inner, WRAPPERS[wrapper], x) + 0 * (x + self.shift)

    model = Physical()
    model.compile(keras.optimizers.SGD(0.0), lambda y, outputs: outputs[:, 0], metrics=["mae"])
    found = model.train_on_batch(X, 0 * X, return_dict=True)["mae"], model.predict_on_batch(X)[0, 0]
    assert found == pytest.approx((1, 1), abs=0.25)


@pytest.mark.parametrize("step", ["train", "test"])
def test_a_plain_step_keeps_the_local_estimator(step):
    """Only that gives two equal examples different outputs."""
    hidden = bdl.layers.MeanFieldDense(2, num_data=2, initial_scale=1e-9)
    last = bdl.layers.MeanFieldDense(50, num_data=2, initial_scale=1.0)
    model = keras.Sequential([keras.Input((2,)), hidden, last])
    model.compile("sgd", lambda y, outputs: keras.ops.std(outputs, axis=0))
    logs = getattr(model, f"{step}_on_batch")(np.ones((2, 2)), np.ones(2), return_dict=True)
    assert logs["loss"] - logs["kl"] > 0.1
