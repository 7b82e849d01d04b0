"""Diagonal and general noise, in both calculi, against exact solutions."""

import numpy as np
import pytest
from scipy import linalg

from tests import tensors as xp
from tfp_bdl import sde

RATE, VOLATILITY = 0.3, 0.7
SOUND = [
    ("euler", "ito"),
    ("milstein", "ito"),
    ("heun", "ito"),
    ("milstein", "stratonovich"),
    ("heun", "stratonovich"),
    ("reversible_heun", "stratonovich"),
]


def traced(*arguments, **options):
    return xp.graph(lambda: sde.solve(*arguments, **options))()


def geometric_errors(calculus, step_sizes=(None,), **options):
    """Strong errors on geometric Brownian motion, whose exact end is a function of B(1)."""
    start, tree = np.ones(400), sde.BrownianTree(seed=0)
    drift, diffusion = (lambda t, y: RATE * y), (lambda t, y: VOLATILITY * y)
    options |= {"noise": "diagonal", "calculus": calculus, "brownian": tree}

    @xp.graph
    def end(step_size):
        return sde.solve(drift, diffusion, start, step_size=step_size, **options).states[-1]

    growth = RATE - VOLATILITY**2 / 2 * (calculus == "ito")
    exact = np.exp(growth + VOLATILITY * tree.increment(0, 1, like=start).change)
    return [np.mean(np.abs(end(size) - exact)) for size in step_sizes]


@xp.needs_64_bits
@pytest.mark.parametrize(("method", "calculus"), SOUND)
def test_strong_orders_on_geometric_brownian_motion(method, calculus):
    coarse, fine = geometric_errors(calculus, xp.tensor([2**-4, 2**-8]), method=method)
    assert np.log2(coarse / fine) / 4 == pytest.approx(0.5 if method == "euler" else 1, abs=0.1)


@xp.needs_64_bits
@pytest.mark.parametrize(("method", "calculus"), [SOUND[1], SOUND[2], SOUND[4], SOUND[5]])
def test_adaptive_steps_err_by_about_their_tolerance(method, calculus):
    assert 1e-4 < geometric_errors(calculus, method=method, rtol=2e-3)[0] < 5e-3


def linear_moments(matrices, calculus, start):
    """The mean and covariance at time 1 of dy = sum over k of `matrices[k]` y dB_k."""
    drift = sum(m @ m for m in matrices) / 2 * (calculus == "stratonovich")
    generator = np.kron(drift, np.eye(2)) + np.kron(np.eye(2), drift)
    generator = generator + sum(np.kron(m, m) for m in matrices)
    mean = linalg.expm(drift) @ start
    squares = linalg.expm(generator) @ np.outer(start, start).ravel()
    return mean, squares.reshape(2, 2) - np.outer(mean, mean)


# Neither pair commutes. In the first, each element's own noise grows with the other element.
COUPLED = np.array([[[0.3, 0.4], [0, 0]], [[0, 0], [-0.5, 0.2]]], "float32")
MIXED = np.array([[[0.3, 0.3], [0, -0.2]], [[0, 0.2], [-0.5, 0.3]]], "float32")
LINEAR = {
    "diagonal": (COUPLED, lambda t, y: y @ COUPLED.sum(0).T),
    "general": (MIXED, lambda t, y: xp.einsum("kij,...j->...ik", MIXED, y)),
}


@pytest.mark.parametrize(
    ("noise", "method", "calculus", "steps"),
    [
        *[("diagonal", *pair, {"step_size": 0.02}) for pair in SOUND],
        *[("general", *pair, {"step_size": 0.02}) for pair in SOUND if "milstein" not in pair],
        ("general", None, "ito", {"rtol": 0.01}),
    ],
)
def test_moments_where_the_noise_does_not_commute(noise, method, calculus, steps):
    (matrices, diffusion), start = LINEAR[noise], np.array([1, 2], "float32")
    options = {"noise": noise, "method": method, "calculus": calculus, "seed": 0} | steps
    ends = traced(lambda t, y: 0, diffusion, np.tile(start, (40_000, 1)), **options).states[-1]
    mean, covariance = linear_moments(matrices, calculus, start)
    np.testing.assert_allclose(np.mean(ends, 0), mean, atol=0.02)
    np.testing.assert_allclose(np.cov(np.transpose(ends)), covariance, atol=0.04 * covariance.max())


def test_an_adaptive_step_is_chosen_before_its_increment_is_seen():
    @xp.xla
    def steps_and_end(seed):
        options = {"noise": "diagonal", "rtol": 0, "atol": 1e-2, "seed": seed}
        area = sde.solve(lambda t, y: 0, lambda t, y: xp.stack([1.0, y[0]]), xp.zeros(2), **options)
        return area.num_steps, area.states[-1]

    counts, ends = zip(*map(steps_and_end, xp.tensor(range(5), "int32")), strict=True)
    assert len(set(np.array(counts))) == 1  # The error of dx = dB, dy = x dB' is the same anywhere.
    assert len(np.unique(ends)) == 10


ROOT = np.array([[1, 0, 0.5], [0.8, 0.6, 0]], "float32")


@pytest.mark.parametrize(
    ("diffusion", "factor", "options"),
    [
        (ROOT, (1 - np.exp(-2)) / 2, {"step_size": 0.1}),
        (np.tile(ROOT, (20_000, 1, 1)), (1 - np.exp(-2)) / 2, {"step_size": 0.1}),
        (lambda t: xp.exp(-t) * ROOT, np.exp(-2), {"rtol": 0.03}),
        (lambda t, y: xp.exp(-t) * ROOT, np.exp(-2), {"step_size": 0.02}),
    ],
)
def test_a_matrix_correlates_the_noise(diffusion, factor, options):
    start = xp.zeros([20_000, 2])
    ends = traced(lambda t, y: -y, diffusion, start, noise="general", seed=0, **options).states[-1]
    np.testing.assert_allclose(np.cov(np.transpose(ends)), factor * ROOT @ ROOT.T, rtol=0.04)


def test_the_parts_of_a_nest_share_general_noise():
    options = {"noise": "general", "step_size": 0.25, "seed": 0}
    whole = sde.solve(lambda t, y: 0, ROOT, xp.zeros([5, 2]), **options).states
    start = {"first": xp.zeros([5, 1]), "second": xp.zeros([5, 1]), "clock": 0.0}
    rows = {"first": ROOT[:1], "second": ROOT[1:], "clock": None}
    rates = {"first": 0, "second": 0, "clock": 1}
    parts = sde.solve(lambda t, y: rates, rows, start, **options).states
    np.testing.assert_allclose(np.dstack([parts["first"], parts["second"]]), whole, atol=1e-6)


def test_a_diffusion_that_is_free_of_the_state_keeps_its_path_under_any_name():
    arguments, options = (lambda t, y: -y, 0.5, xp.ones([4, 2])), {"step_size": 0.25, "seed": 0}
    additive = sde.solve(*arguments, **options).states
    named = sde.solve(*arguments, noise="diagonal", calculus="stratonovich", **options).states
    matrix = sde.solve(arguments[0], 0.5 * np.eye(2), arguments[2], noise="general", **options)
    np.testing.assert_array_equal(named, additive)
    np.testing.assert_allclose(matrix.states, additive, atol=1e-6)


@pytest.mark.parametrize("options", [{"step_size": 0.25}, {"rtol": 0.05}])
def test_general_noise_takes_one_path_in_eager_execution_and_under_xla(options):
    def run(y):
        return sde.solve(
            lambda t, y: -y, LINEAR["general"][1], y, noise="general", **options
        ).states

    options, y = options | {"seed": 3}, xp.ones([3, 2])
    compiled = xp.xla(run, [None, 2])
    np.testing.assert_allclose(compiled(y), run(y), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"method": "shark"}, "one of .'euler', 'milstein', 'heun'. for diagonal"),
        ({"method": "euler", "calculus": "stratonovich"}, "calculus='stratonovich'"),
        ({"method": "reversible_heun"}, "calculus='ito'"),
        ({"gradient": "reversible"}, "needs Stratonovich's calculus"),
        ({"method": "euler", "step_size": None}, "error estimate"),
        ({"method": "milstein", "noise": "general"}, "'euler', 'heun'. for general"),
        ({"noise": "general"}, r"a matrix \[..., d, m\]"),
        ({"noise": "general", "diffusion": np.ones((4, 2, 2))}, "a matrix"),
        ({"noise": "general", "diffusion": 0.5}, "a matrix"),
        ({"diffusion": lambda t, y: y[..., None] * ROOT}, "needs noise='general'"),
        ({"diffusion": lambda t, scale=2.0: scale}, "no default"),
        ({"noise": "scalar"}, "`noise`"),
        ({"calculus": "Itô"}, "`calculus`"),
        (
            {
                "drift_fn": lambda t, y: y,
                "diffusion": [ROOT, ROOT[:, :2]],
                "initial_state": [xp.ones([3, 2])] * 2,
                "noise": "general",
            },
            "share their noise",
        ),
    ],
)
def test_an_unsound_pairing_or_a_wrong_shape_is_refused(options, culprit):
    arguments = {"drift_fn": lambda t, y: -y, "diffusion": lambda t, y: y, "noise": "diagonal"}
    with pytest.raises((TypeError, ValueError), match=culprit):
        sde.solve(**arguments | {"initial_state": xp.ones([3, 2]), "step_size": 0.5} | options)


def test_a_diagonal_diffusion_of_one_argument_is_refused():
    with pytest.raises(TypeError, match="a single argument would be the time"):
        sde.solve(lambda t, y: 0, lambda y: 0.2 * y, 1.0, noise="diagonal", step_size=1)
