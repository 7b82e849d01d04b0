"""SDE-BNN blocks with known answers, shared by the tests."""

import keras
import numpy as np

import tfp_bdl as bdl


class Field(keras.Layer):
    """`function(weight, state, time)` as a model with one weight."""

    def __init__(self, function, start):
        super().__init__()
        self.function = function
        start = np.array(start, self.dtype)
        self.weight = self.add_weight(start.shape, lambda shape, dtype: start)

    def build(self, state_shape):
        pass

    def compute_output_shape(self, state_shape):
        return state_shape

    def call(self, state, time):
        return self.function(keras.ops.convert_to_tensor(self.weight), state, time) + 0 * state


def constant(value):
    return Field(lambda weight, state, time: weight, value)


def block(dynamics, features=1, **options):
    layer = bdl.layers.SDEBNN(dynamics, **{"num_data": 1, "seed": 0} | options)
    layer.build((None, features))
    return layer


def small_block(**options):
    """Dense dynamics of two features, with a drift network that has left the prior."""
    keras.utils.set_random_seed(0)
    dynamics = bdl.layers.dense_dynamics(2 + options.get("augment", 0), units=[3])
    layer = block(dynamics, 2, **{"drift": [2], "num_steps": 3, "sigma": 0.5} | options)
    rng = np.random.default_rng(0)
    layer.drift.set_weights([0.3 * rng.normal(size=w.shape) for w in layer.drift.weights])
    return layer


def regression(size=16):
    x = np.random.default_rng(0).normal(size=(size, 2)).astype("float32")
    return x, np.sin(x)
