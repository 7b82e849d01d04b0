"""On mirrored replicas, Keras's loss scaling applies the gradients on threads of its own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfp_bdl as bdl
from tests import methods, problems
from tests.methods import X, Y

pytestmark = pytest.mark.slow


def movement(strategy, name, rows, batch_size):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy("mixed_float16")
    with strategy.scope():
        # A scale at which no step overflows and is skipped.
        optimizer = keras.optimizers.LossScaleOptimizer(methods.OPTIMIZERS[name](rows), 8.0)
        model = bdl.optimizers.SGFS.prepare(methods.compiled(optimizer))
    start = model.get_weights()[0]
    problems.fit(
        bdl.distribute.prepare(model), bdl.batches(X[:rows], Y[:rows], batch_size=batch_size)
    )
    return model.get_weights()[0] - start


@pytest.mark.parametrize(
    ("name", "rows", "batch_size"),
    [("ConstantVSGD", 3, 3), ("SGLD", 10, 8), ("SGFS", 12, 7)],
    ids=["uneven shares", "a short batch", "each example's gradient"],
)
def test_replicas_follow_one_device(name, rows, batch_size):
    expected = movement(tf.distribute.get_strategy(), name, rows, batch_size)
    found = movement(methods.mirrored(2), name, rows, batch_size)
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
