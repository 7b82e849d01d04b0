"""Training on random grids, so that an SDE-BNN cannot learn the errors of its steps."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import tensors as xp
from tests.sde_blocks import Field, block, constant


def passes(layer, count, size, **options):
    """The outputs at zero of `count` passes, each with its own noise."""
    weights, state = (
        [variable.value + 0 for variable in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    )
    run = xp.graph(lambda at: layer.stateless_call(weights, at, xp.zeros([1, size]), **options))
    found = []
    for _ in range(count):
        outputs, state = run(state)
        found.append(outputs[0])
    return np.array(found)


def grid_reader(**options):
    """Its outputs are the sum of Euler's steps, and 1 less the sum of their squares."""
    dynamics = Field(lambda weight, state, time: xp.concat([0 * time + 1, 2 * time], -1), [0])
    return block(dynamics, 2, **{"num_steps": 4} | options)


def test_a_training_pass_takes_half_to_twice_the_steps_and_ends_at_one():
    lengths, rest = passes(grid_reader(), 2000, 2, training=True).T
    np.testing.assert_allclose(lengths, 1, rtol=1e-6)
    # n steps at the offset u have squares that sum to (n - 2 + u^2 + (1 - u)^2) / (n - 1)^2.
    rng = np.random.default_rng(0)
    n, u = np.floor(2 * 4.5 ** rng.uniform(size=100_000)), rng.uniform(size=100_000)
    expected, levels = (n - 2 + u**2 + (1 - u) ** 2) / (n - 1) ** 2, [0, 0.15, 0.35, 0.6, 0.85, 1]
    np.testing.assert_allclose(np.quantile(1 - rest, levels), np.quantile(expected, levels), 0.08)


@pytest.mark.parametrize(
    ("options", "training"),
    [({}, False), ({"random_steps": False}, True), ({"trainable": False}, True)],
)
def test_other_passes_take_equal_steps(options, training):
    found = passes(grid_reader(**options), 3, 2, training=training)
    np.testing.assert_allclose(found, [[1, 0.75]] * 3, rtol=1e-6)


def test_the_noise_has_its_variance_on_every_grid():
    layer = block(constant(np.zeros(20_000)), 20_000, sigma=0.5, num_steps=8, method="shark")
    variance = 0.5**2 * (2 / np.e - np.exp(-2) / 2 - 0.5)  # Of the integral of the weight.
    np.testing.assert_allclose(passes(layer, 8, 20_000, training=True).var(1), variance, rtol=0.05)


@pytest.mark.slow
def test_an_accurate_solve_spoils_only_a_network_that_was_trained_on_one_grid():
    x = np.linspace(-2, 2, 64, dtype="float32")[:, None]

    def error_of_accurate_solve(random_steps):
        keras.utils.set_random_seed(0)
        options = {"sigma": 0, "num_steps": 4, "random_steps": random_steps, "augment": 1}
        layer = bdl.layers.SDEBNN(bdl.layers.dense_dynamics(2, units=[32]), num_data=64, **options)
        model = keras.Sequential([keras.Input((1,)), layer, keras.layers.Dense(1)])
        rate = keras.optimizers.schedules.CosineDecay(0.05, 800)
        model.compile(keras.optimizers.Adam(rate), "mse", jit_compile=True)
        model.fit(np.tile(x, (800, 1)), np.tile(np.sin(2 * x), (800, 1)), 64, verbose=0)
        accurate = bdl.layers.with_solver(model, num_steps=32, method="shark")
        return np.std(accurate.predict_on_batch(x) - np.sin(2 * x))

    errors = [error_of_accurate_solve(flag) for flag in (True, False)]
    assert errors[0] < errors[1] / 2


def test_the_setting_is_saved_and_a_file_without_it_trains_as_it_did():
    config = bdl.layers.SDEBNN(keras.layers.Dense(1), num_data=1).get_config()
    assert bdl.layers.SDEBNN.from_config(config).get_config()["random_steps"]
    del config["random_steps"]
    assert not bdl.layers.SDEBNN.from_config(config).get_config()["random_steps"]
