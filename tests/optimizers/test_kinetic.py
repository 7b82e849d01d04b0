"""SGHMC's kinetic temperature against exact answers, on many independent Gaussian weights."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf

SIZE, NUM_DATA = 10_000, 50


def temperatures(learning_rate, steps, *, curvature=0.0, gradient_noise=0.0, **options):
    """The velocity's temperature after `steps`, and the weights'."""
    weights = keras.Variable(np.zeros(SIZE, "float32"))
    sampler = bdl.optimizers.SGHMC(learning_rate, num_data=NUM_DATA, prior=None, seed=1, **options)
    sampler.build([weights])

    @tf.function(autograph=False)
    def step():
        sampler.apply([curvature * weights + gradient_noise * tf.random.normal([SIZE])])

    for _ in range(steps):
        step()
    ((_, total, size),) = sampler._kinetic_energies()
    return total / size, NUM_DATA * curvature * weights.numpy().var()


@pytest.mark.parametrize(
    ("rate", "momentum", "temperature", "noise"),
    [(0.05, 0.9, 1.0, 0.0), (1.9, 0.9, 0.1, 0.0), (1.0, 0.0, 1.0, 0.0), (0.2, 0.5, 0.01, 0.1)],
)
def test_it_is_the_temperature_that_the_weights_really_have(rate, momentum, temperature, noise):
    heat = rate * NUM_DATA * noise**2 / (2 * (1 - momentum))
    exact = (temperature + heat) / (1 - rate / (2 * (1 + momentum)))
    found = temperatures(
        rate, 100, curvature=1.0, gradient_noise=noise, momentum=momentum, temperature=temperature
    )
    np.testing.assert_allclose(found, exact, rtol=0.05)


@pytest.mark.parametrize(
    ("schedule", "tolerance"),
    [
        (bdl.schedules.Cyclical(0.1, steps_per_cycle=200, exploration=0.5), 0.05),
        (keras.optimizers.schedules.CosineDecay(0.1, 200), 0.3),
    ],
)
def test_it_stays_right_as_the_step_size_falls_to_zero(schedule, tolerance):
    assert temperatures(schedule, 200)[0] == pytest.approx(1, rel=tolerance)


def test_the_collector_records_it_and_the_store_keeps_it(tmp_path):
    x, y = problems.classification(40)
    prior = {"bias": None, ".*": bdl.priors.Normal(2.0)}
    sampler = bdl.optimizers.SGHMC(0.01, num_data=40, temperature=0.5, prior=prior)
    model = problems.dense()
    problems.collect(
        model, x, y, bdl.likelihoods.Categorical(), optimizer=sampler, directory=tmp_path
    )
    draw = bdl.Posterior.load(tmp_path)._draws[-1]
    assert (draw.record.temperature, draw.record.num_data) == (0.5, 40)
    assert draw.record.examples == [40, 40]
    assert draw.record.kinetic == [list(energy) for energy in sampler._kinetic_energies()]
    (_, kernel_prior), bias = draw.chain.priors
    assert (kernel_prior["config"], bias) == ({"scale": 2.0}, [1, None])
    logged = model.history.history["kinetic_temperature"][-1]
    assert logged == pytest.approx(sum(total for _, total, _ in draw.record.kinetic) / 15)
