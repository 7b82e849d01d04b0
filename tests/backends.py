"""For tests that run on both backends. On JAX, one that touches `tf` or TFP is skipped there."""

import keras
import numpy as np
import pytest

ON_JAX = keras.backend.backend() == "jax"

only_tensorflow = pytest.mark.skipif(ON_JAX, reason="needs the TensorFlow backend")
only_jax = pytest.mark.skipif(not ON_JAX, reason="needs the JAX backend")


class _Skipping:
    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        pytest.skip("needs the TensorFlow backend")


if ON_JAX:
    import jax

    tf = tfp = tfd = _Skipping()
else:
    import tensorflow as tf
    import tensorflow_probability as tfp

    tfd = tfp.distributions


def require_tensorflow():
    if ON_JAX:
        pytest.skip("needs the TensorFlow backend")


def gradient(function, x):
    """Of the sum of its results, by the backend's own means."""
    x = keras.ops.convert_to_tensor(x)
    if ON_JAX:
        return np.asarray(jax.grad(lambda x: function(x).sum())(x))
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
    return tape.gradient(value, x, unconnected_gradients="zero").numpy()


def scan(step, variables, inputs):
    """The results of `step` on each input, from one compiled loop that assigns `variables`."""
    if not ON_JAX:
        return tf.function(lambda: tf.map_fn(step, inputs), autograph=False)().numpy()

    def body(values, each):
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            result = step(each)
        return list(map(scope.get_current_value, variables)), result

    values, results = jax.lax.scan(body, [variable.value for variable in variables], inputs)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return np.asarray(results)
