"""`sample` on data in its own units gives the answers of the same data standardised by hand."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tfp_bdl._data import Rows, column_scaling
from tfp_bdl._units import choose_units, floors_for, real_heads
from tfp_bdl.likelihoods import Categorical, Censored, Normal, Poisson, ZeroInflated

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

RNG = np.random.default_rng(0)


def standard(table):
    return (table - table.mean(0)) / table.std(0)


Z = np.c_[standard(RNG.normal(size=(120, 2))), RNG.random(120) < 0.1]
T = standard(np.sin(Z[:, :1]) + Z[:, 2:] + 0.3 * RNG.normal(size=(120, 1)))
X, Y = Z * [2e4, 1e-3, 1] + [5e4, 0, 0], 3e5 + 5e4 * T


def network(outputs=2, first=()):
    hidden = layers.Dense(8, "tanh")
    return keras.Sequential([keras.Input((3,)), *first, hidden, layers.Dense(outputs)])


def sample(model=network, x=X, y=Y, likelihood=None, **options):
    options = {"chains": 1, "epochs": 60, "batch_size": 120, "seed": 0, "verbose": 0} | options
    return bdl.sample(model, x, y, likelihood=likelihood or Normal(), **options)


def choose(model, x, y=T, likelihood=None, **options):
    batches = [Rows(keras.tree.map_structure(np.asarray, x), y)]
    heads = real_heads(model, likelihood or Normal(), batches)
    return choose_units(model, heads, batches, **{"may_scale": True} | options)


@pytest.fixture(scope="module")
def raw():
    return sample()


@pytest.fixture(scope="module")
def by_hand():
    return sample(x=Z, y=T)


def test_the_answers_are_those_of_standardised_data_in_the_users_units(raw, by_hand):
    found, expected = raw.predict(X, verbose=0), by_hand.predict(Z, verbose=0)
    np.testing.assert_allclose((found.mean() - 3e5) / 5e4, expected.mean(), atol=0.02)
    np.testing.assert_allclose(found.stddev() / 5e4, expected.stddev(), rtol=0.02)
    assert raw.settings["standardized"] == ["x", "y"]
    assert "standardized" not in by_hand.settings


def test_the_loop_of_fit_takes_the_same_units(raw):
    through_fit = sample(callbacks=[keras.callbacks.Callback()])
    means = [each.predict(X, verbose=0).mean() / 5e4 for each in (through_fit, raw)]
    np.testing.assert_allclose(*means, atol=0.02)


def test_the_store_a_pickle_and_the_served_model_keep_the_units(raw, tmp_path):
    raw.save(tmp_path / "store")
    expected = raw.predict(X, verbose=0).mean()
    loaded = [bdl.Posterior.load(tmp_path / "store", model=each) for each in (None, network())]
    for each in (*loaded, pickle.loads(pickle.dumps(raw))):
        np.testing.assert_allclose(each.predict(X, verbose=0).mean(), expected, rtol=1e-5)
    raw.as_model().save(tmp_path / "served.keras")
    served = keras.saving.load_model(tmp_path / "served.keras")
    np.testing.assert_allclose(served.predict(X, verbose=0)["mean"], expected, rtol=1e-4)


def test_a_draws_weights_are_for_the_users_model():
    posterior, model = sample(lambda: network(1), likelihood=Normal(1e4)), network(1)
    model.set_weights(posterior.get_weights(0))
    expected = posterior.predict_draws(X, verbose=0)[0]
    np.testing.assert_allclose(model.predict(X, verbose=0), expected, rtol=1e-4)


def test_a_resumed_run_keeps_its_units(raw, tmp_path):
    for _ in range(2):
        found = sample(directory=tmp_path).predict_draws(X, verbose=0)
        np.testing.assert_allclose(found, raw.predict_draws(X, verbose=0), rtol=1e-4)


def test_large_counts_are_predicted():
    counts = np.random.default_rng(1).poisson(2e4 * np.exp(0.2 * Z[:, :1]))
    posterior = sample(lambda: network(1), Z, counts, Poisson(), epochs=1500)
    assert np.median(np.abs(posterior.predict(Z, verbose=0).mean() / counts - 1)) < 0.02


def test_columns_of_0_and_1_and_ids_are_left_alone():
    x = keras.Input((3,))
    embedded = layers.Embedding(500, 2)(keras.ops.cast(x[:, 0], "int32"))
    model = keras.Model(x, layers.Dense(2)(layers.Concatenate()([embedded, x[:, 1:]])))
    units, found = choose(model, np.c_[4 * np.arange(120), X[:, 0], Z[:, 2]])
    np.testing.assert_allclose(units.inputs["0"]["scale"], [1, 2e4, 1])
    assert not found


def test_each_input_of_a_dict_has_units_of_its_own():
    inputs = {"id": keras.Input((), dtype="int32", name="id")}
    inputs["price"] = keras.Input((1,), name="price")
    joined = layers.Concatenate()([layers.Embedding(500, 2)(inputs["id"]), inputs["price"]])
    model = keras.Model(inputs, layers.Dense(2)(joined))
    units, _ = choose(model, {"id": 4 * np.arange(120), "price": X[:, :1]})
    assert list(units.inputs) == ["price"]
    np.testing.assert_allclose(units.inputs["price"]["shift"], [5e4])


def test_a_model_that_scales_its_own_inputs_gets_them_as_they_are():
    normalization = layers.Normalization()
    normalization.adapt(X)
    for first in (normalization, layers.Rescaling(1e-5)):
        units, found = choose(network(first=[first]), X)
        assert not units
        assert not found


def test_padding_stays_padding():
    x = 100 + 10 * np.random.default_rng(1).normal(size=(120, 5, 1))
    x[:, 3:] = 0

    def make():
        recurrent = layers.Masking(), layers.SimpleRNN(3)
        return keras.Sequential([keras.Input((None, 1)), *recurrent, layers.Dense(2)])

    posterior = sample(make, x, T)
    assert posterior.settings["standardized"] == ["x"]
    outputs = [posterior.predict_draws(each, verbose=0) for each in (x, x[:, :3])]
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "y", "width"),
    [
        (Censored(Normal()), np.stack([Y, np.ones_like(Y)], -1), 2),
        (ZeroInflated(Normal()), np.r_[Y, np.zeros_like(Y)], 3),
        (bdl.likelihoods.MultivariateNormal(), np.c_[Y, T], 5),
    ],
    ids=["censored", "inflated", "multivariate"],
)
def test_targets_are_found_under_any_built_in_likelihood(likelihood, y, width):
    units, found = choose(network(width), Z, y, likelihood)
    np.testing.assert_allclose([units.outputs["0"][k][0] for k in ("shift", "scale")], [3e5, 5e4])
    assert not found


def test_a_real_head_beside_a_class_head_is_scaled():
    x = keras.Input((3,))
    model = keras.Model(x, [layers.Dense(2)(x), layers.Dense(2)(x)])
    units, _ = choose(model, Z, [Z[:, 2], Y], [Categorical(), Normal()])
    assert list(units.outputs) == ["1"]


def test_a_given_prior_and_trained_weights_are_honoured():
    trained = network()
    trained.set_weights([each + 0.01 for each in trained.get_weights()])
    for options in ({"model": trained}, {"prior": bdl.priors.Normal(1e5)}):
        with pytest.warns(bdl.BayesWarning, match="far from unit scale.*used as they are"):
            assert "standardized" not in sample(y=T, **options).settings


def test_weights_that_were_trained_on_raw_targets_are_not_pulled_to_unit_scale():
    trained = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    slopes = np.linalg.lstsq(np.c_[Z, np.ones(len(Z))], Y)[0]
    trained.set_weights([slopes[:3], slopes[3]])
    with pytest.warns(bdl.BayesWarning, match="used as they are"):
        posterior = sample(trained, Z, Y, Normal(3e4), epochs=1000)
    assert posterior.predict(Z, verbose=0).mean().mean() == pytest.approx(3e5, rel=0.02)
    trained.set_weights([each / 3e5 for each in trained.get_weights()])
    with pytest.raises(ValueError, match="its outputs are far smaller"):
        sample(trained, Z, Y, Normal(3e4))


def test_data_that_cannot_be_standardised_is_refused_before_any_step():
    never = [keras.callbacks.LambdaCallback(on_train_begin=lambda _: pytest.fail("It began."))]
    with pytest.raises(ValueError, match=r"targets are far from unit scale.*bounded"):
        sample(
            lambda: keras.Sequential([layers.Dense(1, "tanh")]), Z, Y, Normal(1e4), callbacks=never
        )
    with pytest.raises(ValueError, match="features that reach the layer"):
        sample(lambda: network(first=[layers.Lambda(keras.ops.square)]), X, T, callbacks=never)


def test_pixels_share_one_scale_so_that_a_dark_one_is_not_blown_up():
    pixels = np.random.default_rng(1).integers(0, 256, (200, 64)).astype(float)
    pixels[:, 0] = np.arange(200) % 3
    assert len(set(column_scaling(pixels).scale)) == 1


def test_a_constant_group_gives_the_noise_a_floor(by_hand):
    def floors(y, likelihood):
        heads = real_heads(network(), likelihood, [Rows(Z, y)])
        return floors_for(likelihood, heads)

    tied = np.where(Z[:, :1] > 0, 0, Y)
    assert floors(tied, Normal()) == [[pytest.approx(0.003 * tied.std(), rel=0.2)]]
    assert floors(Y, Normal()) == floors(tied, Normal(min_scale=1.0)) == [None]
    posterior = sample(y=tied, seed=1)
    assert posterior.likelihood.min_scale == floors(tied, Normal())[0][0]
    merged = posterior.with_likelihood(Normal(min_scale=7.0)).merge(by_hand)
    assert merged.likelihood.min_scale == 7
