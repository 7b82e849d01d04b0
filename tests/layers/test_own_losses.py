"""Variational layers under losses that users write."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")


class Slope(keras.Model):
    def __init__(self, differentiate):
        super().__init__()
        self.line, self.differentiate = bdl.layers.MeanFieldDense(1, num_data=50), differentiate
        self.line.build((None, 1))

    def call(self, x):
        return self.differentiate(self.line, x)


def by_tape(function, x):
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        outputs = function(x)
    return tape.gradient(outputs, x)


def fit_slope(differentiate, steps):
    """To 50 readings of a line's slope, with unit noise."""
    rng, model = np.random.default_rng(0), Slope(differentiate)
    x, y = rng.uniform(-0.3, 0.3, (50, 1)), rng.normal(1, 1, (50, 1))
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, steps))
    model.compile(adam, bdl.likelihoods.Normal(1.0), steps_per_execution=100)
    problems.fit(model, bdl.batches(x, y, batch_size=50).repeat(), steps_per_epoch=steps)
    return model


def test_a_loss_of_gradients_in_the_inputs_gives_the_exact_posterior():
    model = fit_slope(by_tape, 2000)
    spread = model.line.kernel_posterior.stddev().numpy().item()
    assert spread == pytest.approx(51**-0.5, rel=0.1)
    slopes = [model(tf.zeros((1, 1))).numpy().item() for _ in range(100)]
    assert np.std(slopes) == pytest.approx(spread, rel=0.25)


def test_gradients_taken_without_a_tape_are_refused():
    with pytest.raises(ValueError, match="estimator='sampling'"):
        fit_slope(lambda function, x: tf.gradients(function(x), x)[0], 100)
