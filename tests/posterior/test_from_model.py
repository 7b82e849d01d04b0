import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import problems, variational
from tests.variational import dense, stack

X, Y = variational.regression(8)
from_model = bdl.Posterior.from_model


class Block(keras.Model):
    """One Dropout, held in a list and called twice."""

    def __init__(self):
        super().__init__()
        self.parts = [layers.Dropout(0.5)]

    def call(self, x):
        return self.parts[0](self.parts[0](x))


def test_draws_have_the_posteriors_mean_and_covariance():
    model = stack((3,), layer := dense(1))
    bdl.initializers.iblm(model, *variational.regression())
    (means, scales), features = variational.fitted(layer), np.column_stack([X, np.ones(8)])
    draws = from_model(model, num_draws=1000).predict_draws(X, verbose=0)[..., 0]
    weights = np.linalg.lstsq(features, draws.T)[0]
    np.testing.assert_allclose(features @ weights, draws.T, atol=1e-5)  # Each is a linear function.
    z = (weights - means) / scales
    np.testing.assert_allclose(z.mean(axis=1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(z), np.eye(4), atol=0.13)


def test_a_shared_layer_has_one_draw_and_two_layers_with_one_seed_have_two():
    inputs, first, twin = keras.Input((3,)), dense(1, seed=0), dense(1, seed=0)
    model = keras.Model(inputs, [first(inputs), first(1 * inputs), twin(inputs)])
    once, again, other = from_model(model, num_draws=2).predict_draws(X)
    np.testing.assert_array_equal(once, again)
    assert (once != other).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: dense(400, estimator="flipout"),
        lambda: keras.Sequential([layers.Dense(40), layers.Dropout(0.3)]),
    ],
    ids=["mean-field", "dropout"],
)
def test_a_draw_is_one_function_that_survives_saving_and_leaves_the_model_alone(build, tmp_path):
    model = stack((3,), build(), layers.BatchNormalization(), layers.Dense(1), jit_compile=True)
    before, config = model.get_weights(), model.get_config()
    posterior = from_model(model, num_draws=3, seed=5)
    draws = posterior.predict_draws(X)
    variational.assert_weights_equal(model, before)
    assert model.get_config() == config
    assert (draws.std(axis=0) > 0).all()
    posterior[1:].save(tmp_path)
    model.set_weights([0 * weight for weight in before])
    np.testing.assert_allclose(
        posterior.predict_draws(X[::-1], batch_size=4), draws[:, ::-1], atol=1e-5
    )
    for given in (None, model):  # Without XLA, and with.
        loaded = bdl.Posterior.load(tmp_path, model=given)
        np.testing.assert_allclose(loaded.predict_draws(X), draws[1:], atol=1e-5)
    assert loaded.evaluate(X, Y) == pytest.approx(posterior[1:].evaluate(X, Y))
    assert max(path.stat().st_size for path in tmp_path.glob("*/draw-*")) < 1200


def test_a_seed_sets_the_draws_and_the_mean_mode_does_not():
    model = stack((3,), dense(1))
    draws = from_model(model, num_draws=3, seed=1).predict_draws(X)
    with bdl.layers.posterior_mean(model):
        np.testing.assert_array_equal(
            from_model(model, num_draws=2, seed=1).predict_draws(X), draws[:2]
        )
    assert not np.isin(from_model(model, num_draws=3, seed=2).predict_draws(X), draws).any()


@pytest.mark.parametrize(
    "stock",
    [
        layers.Dropout(0.3),
        layers.Dropout(0.3, noise_shape=(None, 2, 1)),
        layers.SpatialDropout1D(0.3),
        layers.GaussianDropout(0.3),
        layers.AlphaDropout(0.3),
    ],
)
def test_dropout_draws_have_the_moments_of_the_stock_layer_in_training(stock):
    x = np.ones((1, 2, 2), "float32")
    draws = from_model(stack((2, 2), stock), num_draws=800).predict_draws(x, verbose=0)
    found = draws.reshape(-1, 4)
    wanted = np.reshape(stock(np.repeat(x, 20_000, axis=0), training=True), (-1, 4))
    np.testing.assert_allclose(found.mean(axis=0), wanted.mean(axis=0), atol=0.1)
    np.testing.assert_allclose(np.cov(found.T), np.cov(wanted.T), atol=0.15 * wanted.var())


def test_dropout_is_found_in_subclassed_models_and_each_call_has_its_own_mask():
    model, x = Block(), np.ones((2, 2000), "float32")
    model(x)
    draws = from_model(model, num_draws=2).predict_draws(x)
    np.testing.assert_array_equal(draws[:, 0], draws[:, 1])
    assert np.mean(draws == 4) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(model(x), x)


def test_dropout_that_cannot_act_is_reported():
    class Skipping(Block):
        def call(self, x, training=False):
            return super().call(x) if training else x

    (model := Skipping())(X)
    with pytest.raises(ValueError, match="Every draw would be the same"):
        from_model(model, num_draws=2).predict_draws(X)

    class Own(layers.Dropout):
        pass

    with pytest.raises(ValueError, match="no part of the draws"):
        from_model(stack((2, 2), Own(0.5), layers.Dropout(0.5)), num_draws=2)


def test_single_draws_of_ordinary_models_make_an_ensemble():
    models = [stack((3,), layers.Dropout(0.5), layers.Dense(1)) for _ in range(2)]
    ensemble = bdl.Posterior.merge([from_model(model, num_draws=1) for model in models])
    np.testing.assert_allclose(
        ensemble.predict(X).mean(), (models[0](X) + models[1](X)) / 2, atol=1e-6
    )


def test_a_collectors_snapshot_of_a_variational_model_is_one_function():
    model, loss = stack((3,), dense(1, 8)), bdl.likelihoods.Normal(1.0)
    posterior = problems.collect(model, X, Y, loss, optimizer=keras.optimizers.SGD(0.0)).posterior
    draws = posterior.predict_draws(X[[0, 0]])
    np.testing.assert_array_equal(draws[:, 0], draws[:, 1])
    assert (draws[0] != draws[1]).all()


def test_what_cannot_be_drawn_from_is_refused():
    for model, count, match in [
        (problems.dense(), 2, "num_draws=1"),
        (keras.Sequential([dense(1)]), 2, "built"),
        (stack((3,), dense(1)), 0, "`num_draws`"),
    ]:
        with pytest.raises(ValueError, match=match):
            from_model(model, num_draws=count)
