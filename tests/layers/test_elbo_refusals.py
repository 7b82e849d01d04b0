"""Variational layers train on the ELBO or not at all, and a refusal leaves the weights."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, methods, problems
from tests.backends import ON_JAX, tf
from tests.methods import SIZE, X, Y

pytestmark = pytest.mark.filterwarnings("error::tfp_bdl.BayesWarning")

KINDS = {
    "dense": methods.mean_field,
    "wrapper": lambda: [bdl.layers.MeanField(keras.layers.Dense(2), num_data=SIZE)],
    "sde": methods.sde,
}


def compiled(kind, loss=None, model_type=keras.Sequential, **options):
    model = model_type([keras.Input((4,)), *KINDS[kind](), keras.layers.Dense(3)])
    model.compile("sgd", loss or bdl.likelihoods.Categorical(), **options)
    return model


def assert_refused(model, words, y=Y):
    before = model.get_weights()
    with pytest.raises(ValueError, match=words):
        model.fit(X, y, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def with_penalty(penalty):
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return self.loss(y, y_pred) + penalty(self)

    return Own


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_without_the_kl(kind):
    model = compiled(kind, model_type=with_penalty(lambda model: 0 * len(model.losses)))
    assert_refused(model, "leaves out the KL")
    assert np.isfinite(model.evaluate(X, Y, verbose=0, return_dict=True)["loss"])
    model.layers[0].trainable = False
    model.compile("sgd", model.loss)
    model.fit(X, Y, verbose=0)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda model: sum(model.losses),
        lambda model: model.layers[0].kl() / SIZE,
        lambda model: backends.tfd.kl_divergence(
            model.layers[0].kernel_posterior, model.layers[0].kernel_prior
        ),
    ],
    ids=["losses", "kl", "distributions"],
)
def test_the_kl_counts_however_it_is_added_but_only_for_that_model(penalty):
    model = compiled("dense", model_type=with_penalty(penalty))
    model.fit(X, Y, verbose=0)
    other = with_penalty(lambda model: 0)([keras.Input((4,)), *model.layers])
    other.compile("sgd", model.loss)
    assert_refused(other, "leaves out the KL")


def test_a_step_that_reads_no_metric_is_stopped_after_one_call():
    class Own(keras.Sequential):
        def train_step(self, *arguments):
            if ON_JAX:
                state, (x, y) = arguments
                return {"loss": self.loss(y, self.stateless_call(*state[:2], x)[0])}, state
            ((x, y),) = arguments
            with tf.GradientTape() as tape:
                loss = self.loss(y, self(x))
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    model, calls = compiled("dense", model_type=Own), []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: calls.append(1))
    for fits in (1, 2):
        with pytest.raises(ValueError, match="leaves out the KL"):
            problems.fit(model, bdl.batches(X, Y, batch_size=6), callbacks=[counter])
        assert len(calls) == fits and model.get_weights()


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_that_is_no_likelihood(kind):
    model, y = compiled(kind, "mse"), X[:, :3]
    assert "nll" not in model.evaluate(X, y, verbose=0, return_dict=True)
    assert_refused(model, r"Compile with `tfp_bdl.likelihoods.Normal", y)


def test_other_losses_on_another_scale_are_refused_and_the_users_own_is_trusted():
    labels = X[:, :3] > 0
    assert_refused(compiled("dense", "binary_crossentropy"), "averages over the labels", labels)
    assert_refused(compiled("dense", loss_weights=0.1), "`loss_weights` must be 1")
    compiled("dense", lambda y, outputs: keras.ops.sum((y - outputs) ** 2, -1)).fit(X, labels)
    compiled("dense", keras.losses.SparseCategoricalCrossentropy(from_logits=True)).fit(X, Y)


@pytest.mark.parametrize("kind", ["dense", "wrapper"])
def test_a_layer_that_uses_its_means(kind):
    model = compiled(kind)
    with bdl.layers.posterior_mean(model):
        assert_refused(model, "uses its means")
    model.fit(X, Y, epochs=2, verbose=0)
    with bdl.layers.posterior_mean(model):
        assert_refused(model, "uses its means")


def test_an_sde_without_noise_has_no_kl_to_ask_for():
    model = keras.Sequential([keras.Input((4,)), *methods.sde(sigma=0.0)])
    model.compile("sgd", "mse")
    assert np.isfinite(model.fit(X[:5], X[:5], verbose=0).history["loss"]).all()


def test_a_constraint_is_refused_but_a_layer_saved_with_one_opens():
    with pytest.raises(ValueError, match="`bias_constraint` must be None"):
        bdl.layers.MeanFieldConv1D(2, 2, num_data=SIZE, bias_constraint="non_neg")
    stock = keras.layers.Dense(3, kernel_constraint="non_neg")
    with pytest.raises(ValueError, match="must have no constraint"):
        bdl.to_mean_field(keras.Sequential([keras.Input((4,)), stock]), num_data=SIZE)
    with pytest.raises(ValueError, match="must have no constraint"):
        bdl.layers.MeanField(stock, num_data=SIZE)(X)
    config = methods.mean_field()[0].get_config()
    config["kernel_constraint"] = keras.constraints.serialize(stock.kernel_constraint)
    model = methods.compiled("sgd", [bdl.layers.MeanFieldDense.from_config(config)])
    assert model.layers[0].get_config() == config and model(X).shape == (SIZE, 3)
    assert_refused(model, "must have no constraint")


def test_a_constraint_in_the_dynamics_of_an_sde_is_refused():
    [layer] = methods.sde()
    layer.dynamics.weights[0].constraint = keras.constraints.NonNeg()
    assert_refused(methods.compiled("sgd", [layer]), "must have no constraint")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_layers_with_one_seed_have_independent_noise(is_wrapped):
    def make():
        options = {"num_data": 1, "initial_scale": 1.0, "seed": 3}
        if is_wrapped:
            return bdl.layers.MeanField(keras.layers.Dense(900), **options)
        return bdl.layers.MeanFieldDense(900, **options)

    inputs, x = keras.Input((1,)), np.zeros((1, 1), "float32")
    model = keras.Model(inputs, [make()(inputs) for _ in range(3)])
    for outputs in (model(x), model.predict_on_batch(x)):
        np.testing.assert_allclose(np.cov(np.concatenate(outputs)), np.eye(3), atol=0.15)
