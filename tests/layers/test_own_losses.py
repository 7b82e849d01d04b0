"""Variational layers under losses that users write."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods, problems
from tests.backends import tf
from tests.methods import SIZE, X, Y

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")


@pytest.mark.parametrize("kind", ["local", "sde"])
def test_a_loss_without_the_kl_is_caught(kind):
    def train(penalty, *, frozen=False):
        class Model(keras.Model):
            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                return self.loss(y, y_pred) + penalty(self, layer)

        inputs, (layer,) = keras.Input((4,)), methods.RANDOM_LAYERS[kind]()
        model = Model(inputs, keras.layers.Dense(3)(layer(inputs)))
        layer.trainable = not frozen
        model.compile("sgd", bdl.likelihoods.Categorical())
        model.fit(X, Y, verbose=0)

    with pytest.raises(bdl.BayesWarning, match="leaves out the KL"):
        train(lambda *_: 0)
    train(lambda model, _: sum(model.losses))
    if kind == "local":
        train(lambda _, layer: layer.kl() / SIZE)
        train(lambda *_: 0, frozen=True)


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


def test_gradients_taken_without_a_tape_are_pointed_out():
    with pytest.raises(bdl.BayesWarning, match="estimator='sampling'"):
        fit_slope(lambda function, x: tf.gradients(function(x), x)[0], 100)
