"""Equations on which a solver can be wrong and report success, and their harmless neighbours."""

import keras
import numpy as np
import pytest

from tests import tensors as xp
from tfp_bdl import sde


def traced(*arguments, **options):
    options = {"seed": 0, "raise_on_failure": False} | options
    return xp.graph(lambda: sde.solve(*arguments, **options))()


@pytest.mark.parametrize(
    ("diffusion", "variance"),
    [
        (lambda t: 0.01 * 5000.0**t * 4.12727, 2500),
        (lambda t: xp.sin(32 * np.pi * t), 0.5),  # Zero wherever a long step would end.
        (lambda t: xp.where(t < 0.37, 0.0, 2.0), 2.52),
    ],
)
def test_the_error_estimate_sees_the_diffusion(diffusion, variance):
    results = traced(lambda t, y: 0, diffusion, xp.zeros([10_000]), rtol=1e-3, max_step_size=1)
    assert results.status == sde.Status.SUCCESS
    assert np.var(results.states) == pytest.approx(variance, rel=0.04)


def pulse_areas(shape, **options):
    """What the solver makes of a pulse of area 1, at each of many places."""

    @xp.xla
    def area(centre):
        return sde.solve(lambda t, y: shape(t - centre), 0, 0.0, seed=0, **options).states[-1]

    return np.array([area(centre) for centre in xp.tensor(np.linspace(0.1, 0.9, 60))])


def bell(offset):
    return xp.exp(-((offset / 0.002) ** 2) / 2) / (0.002 * (2 * np.pi) ** 0.5)


def box(width):
    return lambda offset: xp.where(abs(offset) < width / 2, 1 / width, 0.0)


@pytest.mark.parametrize(
    ("shape", "options"), [(bell, {}), (box(0.01), {}), (box(0.002), {"max_step_size": 0.002})]
)
def test_a_narrow_pulse_is_not_stepped_over(shape, options):
    np.testing.assert_allclose(pulse_areas(shape, **options), 1, atol=0.01)


@pytest.mark.parametrize(
    ("drift", "options", "end"),
    [
        (lambda t, y: (1 - y) / (1 - t), {}, 1),
        (lambda t, y: xp.tensor([1, 2, 3, 4])[keras.ops.cast(t, "int32")], {"final_time": 4}, 10),
        (lambda t, y: -1000 * (y - xp.sin(t)), {"final_time": 2, "rtol": 1e-6}, 0.909713),
    ],
)
@xp.needs_64_bits
def test_looking_for_a_switch_spoils_no_bridge_table_or_stiff_force(drift, options, end):
    start = np.zeros([], "float64" if "rtol" in options else "float32")
    np.testing.assert_allclose(traced(drift, 0, start, **options).states, end, rtol=2e-3)


def test_the_default_longest_step_leaves_room_in_a_small_budget():
    results = sde.solve(lambda t, y: 1, 0, 0.0, max_steps=10)
    assert results.num_steps < 5


def decay(t, y):
    return -y


def saturating(t, y):
    return -xp.tanh(y)


def springs(stiffness):
    """100 damped oscillators: their positions, and then their velocities."""
    return lambda t, y: xp.concat([y[100:], -stiffness * y[:100] - y[100:]], 0)


HEUN = {"method": "reversible_heun"}
UNSTABLE = {
    "reversible Heun": (decay, HEUN | {"step_size": 0.1, "final_time": 20}),
    "bounded drift": (saturating, HEUN | {"step_size": 0.1, "final_time": 20}),
    "adaptive": (saturating, HEUN | {"rtol": 0.03, "final_time": 20}),
    "Euler": (lambda t, y: -22 * y, {"method": "euler", "step_size": 0.1, "final_time": 3}),
    "ShARK": (lambda t, y: -80 * y, {"step_size": 0.1}),
    "stiff only at first": (lambda t, y: xp.where(t < 0.5, -50.0, 0.0) * y, {"step_size": 0.1}),
    "oscillators": (springs(100), {"step_size": 0.15, "final_time": 10}),
    "Euler's oscillators": (springs(100), {"method": "euler", "step_size": 0.05, "final_time": 10}),
    "past float32's squares": (lambda t, y: -50 * y, {"step_size": 0.1, "final_time": 2.5}),
    "one stiff element": (lambda t, y: -y * (1 + 40 * np.eye(200)[7]), {"step_size": 0.1}),
}


@pytest.mark.parametrize("name", UNSTABLE)
def test_an_unstable_solve_is_reported(name):
    drift, options = UNSTABLE[name]
    results = traced(drift, 1.0, xp.ones([200]), **options)
    assert results.status == sde.Status.UNSTABLE
    assert np.isnan(results.states).all()


STABLE = {
    "reversible Heun, while it is right": (decay, HEUN | {"step_size": 0.1, "final_time": 5}),
    "close to the limit": (lambda t, y: -18 * y, {"method": "euler", "step_size": 0.1}),
    "growth": (lambda t, y: 8 * y, {"step_size": 0.1}),
    "a drift that switches": (lambda t, y: -50 * xp.sign(y), {"step_size": 0.01}),
    "a fast force": (lambda t, y: 1e3 * xp.cos(30 * t), {"step_size": 0.1}),
    "unequal springs": (springs(np.geomspace(1e3, 1e4, 100)), {"step_size": 1e-3}),
    "free fall": (
        lambda t, y: xp.concat([100 * y[100:], -9.8 * xp.ones([100])], 0),
        {"step_size": 10, "final_time": 32},
    ),
    "a late start": (lambda t, y: 15 * (xp.where(t < 0.5, 0.0, 1e3) - y), {"step_size": 0.1}),
    "no drift": (lambda t, y: 0, HEUN | {"step_size": 0.1, "final_time": 20}),
}


@pytest.mark.parametrize("name", STABLE)
def test_a_stable_solve_is_not(name):
    drift, options = STABLE[name]
    assert traced(drift, 1.0, xp.zeros([200]), **options).status == sde.Status.SUCCESS


@pytest.mark.parametrize(
    ("drift", "options"),
    [
        (decay, HEUN | {"step_size": 0.25, "final_time": 2}),
        (lambda t, y: -xp.sign(y), HEUN | {"step_size": 0.02}),
        (lambda t, y: xp.where(y > 0, -1.0, 5.0), {"method": "euler", "step_size": 0.01}),
    ],
)
def test_a_single_path_that_passes_near_zero_raises_no_alarm(drift, options):
    @xp.graph
    def status(seed):
        return sde.solve(drift, 1.0, 0.0, seed=seed, raise_on_failure=False, **options).status

    assert not any(status(seed) for seed in xp.tensor(range(300), "int32"))


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 1e-4},
        {"step_size": 1e-4, "method": "reversible_heun"},
        {"max_step_size": 2**-12, "max_steps": 5000},
    ],
)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_steps_below_float32s_rounding_still_add_up(options, jit_compile):
    def end(start):
        return sde.solve(lambda t, y: 0.1, 0, start, seed=0, **options).states[-1]

    assert float(xp.graph(end, xla=jit_compile)(xp.tensor(1000.0))) == pytest.approx(
        1000.1, abs=1e-4
    )
