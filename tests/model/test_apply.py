"""The one call on other weights: it nests, returns the new state, and leaves the model as it is."""

import keras
import numpy as np
import pytest

from tests.backends import only_tensorflow, tf
from tfp_bdl._keras import apply

X = np.float32([[1.0], [3.0]])


def built(layer):
    layer.build(X.shape)
    return layer


def test_the_new_state_is_returned_and_the_models_own_is_kept():
    norm = built(keras.layers.BatchNormalization(momentum=0.5))
    statistics, values = [norm.moving_mean, norm.moving_variance], np.float32([[4], [3]])
    result = apply(norm, statistics, values, lambda copy: copy(X, training=True))
    np.testing.assert_allclose(result.state, [[3], [2]])
    assert result.changed(norm.weights) == [each.path for each in statistics]
    np.testing.assert_array_equal([each.numpy() for each in statistics], [[0], [1]])


def test_an_inner_call_reads_what_it_lacks_from_the_outer_one():
    dense = built(keras.layers.Dense(1))

    def inner(copy):
        return apply(copy, [dense.kernel], [np.float32([[2]])], lambda again: again(X)).outputs

    result = apply(dense, dense.weights, [np.float32([[5]]), np.float32([10])], inner)
    np.testing.assert_allclose(result.outputs, 2 * X + 10)


def test_added_losses_are_returned_and_not_left_in_the_model():
    layer = built(keras.layers.ActivityRegularization(l2=1.0))
    [loss] = apply(layer, [], [], lambda copy: copy(X)).added_losses
    assert float(loss) > 0
    assert not layer.losses


@pytest.mark.parametrize(
    "policy", ["mixed_float16", pytest.param("float64", marks=only_tensorflow)]
)
def test_the_values_keep_their_variables_dtype_inside_a_layers_call(policy):
    dense = built(keras.layers.Dense(1, dtype=policy))
    bias, states = np.array([1 + 1e-12 + 1e-6], dense.variable_dtype), []

    class Outer(keras.Layer):
        def call(self, x):
            result = apply(dense, [dense.bias], [bias], lambda copy: copy(x))
            states.extend(result.state)
            return result.outputs

    Outer(dtype=policy)(X)
    np.testing.assert_array_equal(states[-1], bias)


@only_tensorflow
def test_a_weight_that_an_earlier_trace_has_captured_is_refused():
    dense = built(keras.layers.Dense(1))
    trace = tf.function(lambda: tf.matmul(X, dense.kernel)).get_concrete_function()
    with pytest.raises(ValueError, match=r"reads \['.*kernel'\] as they are now"):
        apply(dense, [dense.kernel], [np.float32([[2]])], lambda _: trace())
