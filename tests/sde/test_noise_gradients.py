"""Gradients where the noise depends on the state, in the diffusion's parameters too."""

import functools

import numpy as np
import pytest

from tests import tensors as xp
from tfp_bdl import sde

POINT = np.array([0.3, -0.5, 0.8, 0.4, 0.7])  # The initial state, the drift, and the diffusion.
MIXING = np.array([[1, 0.5, 0], [0.2, 1, -1]])
TREE = sde.BrownianTree(seed=0)
pytestmark = xp.needs_64_bits


def loss(point, noise="diagonal", **options):
    def diffusion(t, y):
        scales = point[3] * xp.cos(point[4] * y[::-1] + y + t)
        return scales if noise == "diagonal" else scales[:, None] * MIXING

    options = {"seed": 0, "step_size": 0.25, "solution_times": [0.375, 1]} | options
    results = sde.solve(lambda t, y: -point[2] * y, diffusion, point[:2], noise=noise, **options)
    return xp.total(xp.sin(results.states))


def gradient_of(function, point, jit_compile=None):
    gradient = functools.partial(xp.gradient, function)
    if jit_compile is not None:
        gradient = xp.graph(gradient, xla=jit_compile)
    return np.array(gradient(xp.tensor(point, "float64")))


@pytest.mark.parametrize(
    ("options", "jit_compile"),
    [
        ({"method": "euler"}, None),
        ({"method": "milstein"}, False),
        ({"method": "heun", "noise": "general"}, True),
        ({"method": "milstein", "calculus": "stratonovich"}, None),
        ({"method": "reversible_heun", "calculus": "stratonovich"}, None),
        ({"gradient": "reversible", "calculus": "stratonovich"}, True),
        ({"gradient": "reversible", "calculus": "stratonovich", "noise": "general"}, None),
        # A tolerance so loose that no nudge changes a step.
        ({"step_size": None, "rtol": 100.0, "max_steps": 50}, False),
    ],
)
def test_exact_gradients_equal_finite_differences(options, jit_compile):
    at = xp.graph(lambda point: loss(point, **options))
    slopes = [(at(POINT + step) - at(POINT - step)) / 2e-6 for step in 1e-6 * np.eye(5)]
    found = gradient_of(lambda point: loss(point, **options), POINT, jit_compile)
    np.testing.assert_allclose(found, slopes, rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "euler", "step_size": 2**-9},
        {"method": "milstein", "step_size": 2**-7},
        {"method": "heun", "calculus": "stratonovich", "step_size": 2**-7},
        {"rtol": 2e-3},
    ],
)
def test_the_adjoint_finds_the_gradient_of_geometric_brownian_motion(options):
    """Solved backwards as if Ito's were Stratonovich's, the path would miss by exp(sigma^2)."""
    start = np.ones(50)

    def total(point):
        drift, diffusion = (lambda t, y: point[0] * y), (lambda t, y: point[1] * y)
        more = {"noise": "diagonal", "gradient": "adjoint", "brownian": TREE}
        return xp.total(sde.solve(drift, diffusion, start, **options, **more).states)

    correction, motion = "calculus" not in options, np.array(TREE.increment(0, 1, like=start)[0])
    ends = np.exp(0.3 - correction * 0.7**2 / 2 + 0.7 * motion)
    exact = [np.sum(ends), np.sum(ends * (motion - correction * 0.7))]
    found = gradient_of(total, np.array([0.3, 0.7]), jit_compile=False)
    np.testing.assert_allclose(found, exact, atol=0.02 * exact[0])
