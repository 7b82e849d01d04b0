import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import stats

import tfp_bdl as bdl
from tests import chains, problems
from tfp_bdl import mcmc

PROBLEM = chains.Regression(500, dtype="float32")


def regression_target():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    return mcmc.ModelTarget(
        model, likelihood=bdl.likelihoods.Normal(1.0), prior=bdl.priors.Normal(3.0)
    )


def test_from_a_model_through_austerity_to_predictions():
    target = regression_target()
    before = target.model.get_weights()
    functions = (target.log_prior_fn, target.log_likelihood_fn, PROBLEM.data)
    mode = mcmc.find_mode(*functions, target.initial_state)
    kernel = mcmc.AusterityMetropolisHastings(
        *functions,
        batch_size=20,
        tolerance=0.05,
        control_variate_state=mode.state,
        new_state_fn=mode.random_walk_fn(),
    )
    states = chains.run(kernel, [tf.stack([mode.state[0]] * 2)], 1000, thin=10).all_states
    PROBLEM.assert_matches(states[0], variance=0.13)
    posterior = bdl.Posterior.from_chain(target, [states[0][:200]])
    prediction = posterior.predict(np.eye(3), verbose=0)
    np.testing.assert_allclose(prediction.mean()[:, 0], PROBLEM.mean, atol=0.02)
    np.testing.assert_allclose(prediction.epistemic()[:, 0], np.diag(PROBLEM.covariance), rtol=0.25)
    np.testing.assert_array_equal(target.model.get_weights(), before)


def test_it_is_a_target_for_nuts_and_keeps_a_float64_state_precise():
    log_prob = regression_target().target_log_prob_fn(*PROBLEM.data)
    kernel = tfp.mcmc.NoUTurnSampler(log_prob, step_size=np.float64(0.03), max_tree_depth=5)
    start = PROBLEM.mean[:, None].astype("float64")
    PROBLEM.assert_matches(chains.run(kernel, [start], 3000).all_states[0], mean=0.12, variance=0.2)
    tall = regression_target().target_log_prob_fn(np.ones((10**6, 3)), np.tile([-1, 1], 500_000))
    drop = tall(np.zeros((3, 1))) - tall(np.full((3, 1), 2**-12))
    assert float(drop) == pytest.approx(9 * 2**-24 * 10**6 / 2, abs=0.03)
    with pytest.raises(ValueError, match="must be float64"):
        tall(tf.zeros((3, 1)))


def test_the_density_of_several_heads_masks_and_weights_is_the_compiled_loss():
    tokens = keras.Input((4,), dtype="int32", name="tokens")
    hidden = keras.layers.Embedding(5, 3, mask_zero=True)(tokens)
    pooled = keras.layers.BatchNormalization()(keras.layers.GlobalAveragePooling1D()(hidden))
    heads = {
        "tags": keras.layers.Dense(2)(hidden),
        "size": keras.layers.Dense(1, kernel_regularizer="l2")(keras.layers.Dropout(0.5)(pooled)),
    }
    model = keras.Model({"tokens": tokens}, heads)
    model.compile(loss={"tags": bdl.likelihoods.Categorical(), "size": bdl.likelihoods.Poisson()})
    x = {"tokens": np.array([[1, 2, 0, 0], [3, 4, 1, 0]])}
    y = {"tags": np.array([[1, 0, 9, 9], [0, 1, 1, 9]]), "size": np.array([2, 3])}
    weights = np.array([1.0, 3.0])
    with pytest.raises(ValueError, match="`num_data` must be given"):
        mcmc.ModelTarget(model, prior=None)
    target = mcmc.ModelTarget(model, prior=None, num_data=2)
    state = [tf.stack([part, part * 0])[:, None] for part in target.initial_state]
    values = target.log_likelihood_fn(*state, (x, y, weights))
    assert values.shape == (2, 1, 2)
    total = tf.reduce_sum(values, -1) + target.log_prior_fn(*state)
    loss = model.compute_loss(x, y, model(x), {"tags": weights, "size": weights})
    assert float(total[0, 0]) == pytest.approx(-2 * float(loss), rel=1e-5)
    at_zero = np.log(0.5) * np.array([2, 3]) + stats.poisson.logpmf([2, 3], 1)
    np.testing.assert_allclose(values[1, 0], weights * at_zero, rtol=1e-5)


class _Penalty(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_sum(x))
        return x


class _AlwaysDropping(keras.layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (keras.layers.Softmax, "ends in a softmax"),
        (_Penalty, "adds a loss"),
        (lambda: _AlwaysDropping(0.5), "changes .*seed"),
    ],
)
def test_a_model_that_is_no_likelihood_is_refused(last, message):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), last()])
    target = mcmc.ModelTarget(model, likelihood=bdl.likelihoods.Categorical())
    with pytest.raises(ValueError, match=message):
        tf.function(target.log_likelihood_fn)(*target.initial_state, problems.classification())


def test_a_target_shows_its_model_and_likelihood():
    target = regression_target()
    assert repr(target) == (
        f"<ModelTarget of the model {target.model.name!r}: 3 trainable weights, "
        "likelihood=Normal(scale=1.0)>"
    )


def test_bad_arguments():
    target = regression_target()
    with pytest.raises(ValueError, match="`likelihood` must be"):
        mcmc.ModelTarget(target.model)
    with pytest.raises(ValueError, match="must be built"):
        mcmc.ModelTarget(keras.Sequential([keras.layers.Dense(1)]), likelihood=target.likelihood)
    with pytest.raises(ValueError, match="trainable weights, of shapes"):
        target.log_prior_fn(tf.zeros(3))
    with pytest.raises(ValueError, match=r"must be `\(x, y\)`"):
        target.log_likelihood_fn(*target.initial_state, PROBLEM.data[0])
    target.model.compile(loss="mse")
    with pytest.raises(ValueError, match="must be a likelihood"):
        mcmc.ModelTarget(target.model)
