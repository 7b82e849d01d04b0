"""The KL: its value, its gradient, how often it counts, and its logs."""

import warnings

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests import problems, variational
from tests.backends import tf, tfd
from tests.variational import dense, stack


class Shifted(bdl.priors.Prior):
    def distribution(self, dtype="float32"):
        return tfd.Normal(tf.constant(0.3, dtype), 2.0)


def by_tfp(layer):
    kernel = tfd.kl_divergence(layer.kernel_posterior, layer.kernel_prior)
    return kernel + tfd.kl_divergence(layer.bias_posterior, layer.bias_prior)


def with_gradients(function, layer):
    with tf.GradientTape() as tape:
        value = function()
    return [value, *tape.gradient(value, layer.trainable_weights)]


@pytest.mark.parametrize(
    ("units", "prior"), [(2, bdl.priors.Normal(0.7)), (400, bdl.priors.Normal(0.7)), (2, Shifted())]
)
def test_the_kl_and_its_gradient_are_tfps(units, prior):
    layer, rng = dense(units, prior=prior), np.random.default_rng(0)
    layer.build((None, 3))
    for variable in layer.trainable_weights:
        variable.assign(rng.uniform(-12, 6, variable.shape))
    found = tf.function(lambda: with_gradients(layer.kl, layer), autograph=False)()
    for ours, theirs in zip(found, with_gradients(lambda: by_tfp(layer), layer), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-5)


def test_without_a_closed_form_the_estimate_is_unbiased():
    layer = dense(50, prior=bdl.priors.Laplace(0.25), initial_scale=0.8, kernel_initializer="zeros")
    layer.build((None, 399))
    each = -stats.norm(0, 0.8).entropy() + 0.8 * np.sqrt(2 / np.pi) / 0.25 + np.log(2 * 0.25)
    assert float(layer.kl()) / 20_000 == pytest.approx(each, abs=0.05)
    assert layer.kl() != layer.kl()


@pytest.mark.parametrize("raw", [-100.0, 100.0])
@pytest.mark.parametrize("prior", [bdl.priors.Normal(), bdl.priors.StudentT()])
@pytest.mark.parametrize("estimator", ["local", "flipout"])
def test_extreme_scales_and_zero_inputs_stay_finite(raw, prior, estimator):
    layer = dense(2, prior=prior, use_bias=False, estimator=estimator)
    layer.build((None, 3))
    layer.kernel_raw_scale.assign(tf.fill((3, 2), raw))
    x = tf.constant([[0.0, 0, 0], [1, 2, 3]])
    results = with_gradients(lambda: tf.reduce_sum(layer(x)) + layer.kl(), layer)
    assert all(np.isfinite(result).all() for result in results)
    if raw < 0:  # -log(scale) still counts in full, and still pushes the scale up.
        assert layer.kl() > 6 * 99
        np.testing.assert_allclose(results[-1], -1, rtol=1e-4)


def test_shared_and_nested_layers_count_once_and_the_logs_hold_the_parts():
    shared, inner, frozen = dense(3, kl_weight=0.5), dense(1, kl_weight=0.5), dense(1)
    frozen.trainable = False
    inputs = keras.Input((3,))
    hidden = keras.layers.Dense(3, kernel_regularizer=keras.regularizers.L2(1.0))(inputs)
    model = keras.Model(inputs, frozen(keras.Sequential([shared, inner])(shared(hidden))))
    likelihood, (x, y) = bdl.likelihoods.Normal(2.0), variational.regression()
    model.compile("adam", likelihood)
    with bdl.layers.posterior_mean(model):
        logs = model.evaluate(x, y, batch_size=50, verbose=0, return_dict=True)
        nll = float(likelihood(y, model(x)))
    kl, penalty = float(by_tfp(shared) + by_tfp(inner)) / 64, np.sum(model.weights[0] ** 2)
    assert logs == pytest.approx({"nll": nll, "kl": kl, "loss": nll + 0.5 * kl + penalty}, 1e-5)


def test_validation_data_of_another_size_is_logged_without_a_warning():
    x, y = variational.regression()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        history = stack((3,), dense(1)).fit(x, y, 64, validation_data=(x[:5], y[:5]), verbose=0)
    assert {"nll", "kl", "val_nll", "val_kl"} <= history.history.keys()


def test_the_kl_outlives_frozen_means():
    model = stack((3,), first := dense(2), second := dense(1), run_eagerly=True)
    first.kernel.trainable = False
    logs = model.test_on_batch(*variational.regression(), return_dict=True)
    assert logs["loss"] - logs["nll"] == pytest.approx(float(first.kl() + second.kl()) / 64, 1e-4)


def test_a_sampler_refuses_to_add_its_default_prior():
    model = stack((3,), dense(1), optimizer=bdl.optimizers.SGLD(0.01, num_data=64))
    with pytest.raises(ValueError, match="variational layer"):
        problems.fit(model, bdl.batches(*variational.regression(), batch_size=64))
