"""Standardising inside leaves the model able to compute what the user's can, and nothing else."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.inference.test_units import T, Y, Z, choose, network, sample
from tfp_bdl._data import column_scaling
from tfp_bdl.likelihoods import Bernoulli, Normal, Poisson

pytestmark = pytest.mark.filterwarnings("ignore:Each chain explores")

A, B = Z[:, :1], Z[:, 1:2]


def of_two(function):
    a, b = keras.Input((1,)), keras.Input((1,))
    return keras.Model([a, b], function(a, b))


def of_one(shape, function):
    x = keras.Input(shape)
    return keras.Model(x, function(x))


def test_a_shared_layer_still_scores_equal_inputs_equally():
    def make():
        score = layers.Dense(1)
        return of_two(lambda a, b: score(a) - score(b))

    a, b = 60 + 10 * A, 45 + 10 * B
    wins = np.random.default_rng(0).logistic(a - b, 10) > 0
    posterior = sample(make, [a, b], wins.astype(float), Bernoulli())
    assert posterior.settings["standardized"] == ["x"]
    np.testing.assert_allclose(posterior.predict_draws([a, a], verbose=0), 0, atol=1e-5)


def test_the_terms_of_a_sum_share_a_scale_though_one_is_near_unit_scale():
    units, found = choose(of_two(lambda a, b: layers.Dense(2)(a + b)), [100 * A, B])
    assert units.inputs["0"]["scale"] == units.inputs["1"]["scale"] != [1]
    assert not found


@pytest.mark.parametrize(
    "reader",
    [lambda: layers.SimpleRNN(2), lambda: layers.Conv1D(2, 2), layers.LayerNormalization],
    ids=["recurrent", "convolution", "layer normalisation"],
)
def test_the_steps_of_a_sequence_share_a_shift_and_a_scale(reader):
    steps = layers.Reshape((3, 1)), reader(), layers.Flatten()
    units, found = choose(network(first=steps), 100 * np.c_[A, 2 * B + 1, A + 2])
    assert len({*zip(*map(units.inputs["0"].get, ("shift", "scale")), strict=True)}) == 1
    assert not found


def test_a_small_difference_of_large_columns_is_left_alone():
    units, found = choose(of_two(lambda a, b: layers.Dense(2)(a - b)), [100 + 5 * A, 100 + 5 * B])
    assert not units
    assert not found


def test_a_column_is_not_shifted_across_the_kink_of_a_rectifier():
    units, found = choose(network(first=[layers.ReLU()]), 15 + np.c_[A, B, A * B])
    assert not units
    assert not found


@pytest.mark.parametrize(
    "block",
    [lambda x: x + layers.Dense(2)(x), layers.ZeroPadding1D()],
    ids=["residual", "zero padding"],
)
def test_what_the_weights_can_make_up_for_is_standardised(block):
    model = of_one((4, 2), lambda x: layers.Dense(2)(layers.LSTM(2)(block(x))))
    units, found = choose(model, np.random.default_rng(0).normal(500, [10, 100], (120, 4, 2)))
    np.testing.assert_allclose(units.inputs["0"]["scale"], [10, 100], rtol=0.1)
    assert not found


def test_a_baseline_that_the_model_adds_keeps_its_slope():
    baseline = 500 + 50 * B
    posterior = sample(
        lambda: of_two(lambda a, b: layers.Dense(1)(a) + b), [A, baseline], baseline + A, Normal(1)
    )
    low, high = (posterior.predict_draws([A, baseline + each], verbose=0) for each in (0, 1))
    np.testing.assert_allclose(high - low, 1, atol=1e-3)


def test_what_is_left_after_a_baseline_must_be_near_unit_scale():
    model = of_two(lambda a, b: layers.Dense(1)(a) + b)
    _, [problem] = choose(model, [A, 1e5 * B], 1e5 * B + 1e3 * A, Normal(1))
    assert "less the part that no weight controls" in problem.text


def test_a_constant_that_the_model_adds_is_not_added_twice():
    model = keras.Sequential([network(1), layers.Rescaling(1, offset=100)])
    units, _ = choose(model, Z, 100 + T, Normal(1))
    np.testing.assert_allclose(units.outputs["0"]["shift"], 0, atol=1e-4)


def test_an_exposure_is_not_counted_twice():
    model = of_two(lambda a, b: layers.Dense(1)(a) + keras.ops.log(b))
    units, _ = choose(model, [A, np.full_like(B, 1e4)], np.full_like(B, 1e3), Poisson())
    np.testing.assert_allclose(units.outputs["0"]["shift"], np.log(0.1), atol=0.02)


def test_a_price_times_a_quantity_is_scaled_and_not_shifted():
    quantity = 1 + 0.3 * B
    model = of_two(lambda a, b: layers.Dense(1)(a) * b)
    units, found = choose(model, [A, quantity], quantity * Y, Normal(1e4))
    assert units.outputs["0"]["shift"] == [0]
    np.testing.assert_allclose(units.outputs["0"]["scale"], 3e5, rtol=0.1)
    assert not found


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_column_of_mostly_zeros_is_scaled_by_its_other_values(unit):
    found = column_scaling(unit * np.c_[[0, 0, 0, 0, 2, 2]])
    np.testing.assert_allclose(found, [[0], [2 * unit]])


def test_a_constants_rounding_errors_are_not_blown_up():
    assert not column_scaling(np.c_[[0.3, 0.1 + 0.2, 0.3, 0.1 + 0.2]]).changes.any()


def test_tiny_features_that_cannot_be_standardised_are_refused():
    model = of_one((3,), lambda x: layers.Dense(2)(layers.Concatenate()([x, x * x])))
    _, [problem] = choose(model, 1e-6 * Z)
    assert "far from unit scale" in problem.text
    assert not problem.is_by_choice


@pytest.mark.parametrize(
    ("x", "y"), [(Z * [100, 1, 1] + [1.7e9, 0, 0], T), (Z, 5e6 + T)], ids=["features", "targets"]
)
def test_data_that_float32_would_round_away_is_refused(x, y):
    with pytest.raises(ValueError, match=r"told apart in float32\. Subtract their training mean"):
        sample(x=x, y=y)


def test_the_served_model_reads_a_frame_by_its_labels(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(Z, columns=list("abc"))
    posterior = sample(lambda: keras.Sequential([layers.Dense(2)]), frame, T)
    expected, moved = posterior.predict(frame, verbose=0).mean(), frame[list("cab")]
    posterior.as_model().save(tmp_path / "served.keras")
    served = keras.saving.load_model(tmp_path / "served.keras")
    for found in (served(moved), served.predict(moved, verbose=0), served.predict_on_batch(moved)):
        np.testing.assert_allclose(found["mean"], expected, atol=1e-4)
    with pytest.raises(ValueError, match="must have the columns"):
        served(frame.rename(columns={"a": "d"}))
