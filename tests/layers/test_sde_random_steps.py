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


@pytest.mark.parametrize(("random_steps", "accurate_output"), [(True, 1), (False, 0.38)])
def test_only_one_grid_lets_a_network_rely_on_its_first_step(random_steps, accurate_output):
    """One weight acts at time 0 alone, which in the equation itself has no effect."""

    def rates(weight, state, time):
        return 4 * weight[0] * keras.ops.cast(time == 0, "float32") + weight[1]

    options = {"sigma": 0, "num_steps": 4, "method": "euler", "random_steps": random_steps}
    model = keras.Sequential([layer := block(Field(rates, [0, 0]), drift=(), **options)])
    layer.drift.trainable = False
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 600)), "mse")
    model.fit(np.zeros((600, 1)), np.ones((600, 1)), batch_size=1, verbose=0)
    found = float(layer.dynamics.weight[1]) * (1 - 1 / np.e)  # The integral of w(0) exp(-t).
    assert found == pytest.approx(accurate_output, abs=0.12)


def test_the_setting_is_saved_and_a_file_without_it_trains_as_it_did():
    config = bdl.layers.SDEBNN(keras.layers.Dense(1), num_data=1).get_config()
    assert bdl.layers.SDEBNN.from_config(config).random_steps
    del config["random_steps"]
    assert not bdl.layers.SDEBNN.from_config(config).random_steps
