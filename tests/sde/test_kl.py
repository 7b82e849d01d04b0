"""The KL between two drifts, against closed forms."""

import functools

import numpy as np
import pytest

from tests import tensors as xp
from tfp_bdl import sde

STEPS = {"step_size": 0.02, "seed": 0}


def at_rest(t, y):
    return 0 * y


def test_an_ornstein_uhlenbeck_process_from_brownian_motion_and_its_gradient():
    times = np.array([0, 0.4, 1])

    def exact(k):
        return k / 4 * (times - (1 - np.exp(-2 * k * times)) / (2 * k))

    def run(rate):
        arguments = (lambda t, y: -rate * y), at_rest, 0.5, xp.zeros([20_000])
        results, kl = sde.solve_with_kl(*arguments, batch_ndims=1, solution_times=times, **STEPS)
        mean = xp.total(kl, 1) / 20_000
        return mean[-1], (results, mean)

    found, (results, mean) = xp.gradient_with_aux(run, xp.tensor(1.5))
    np.testing.assert_allclose(mean, exact(1.5), rtol=0.03)
    slope = (exact(1.501) - exact(1.5))[-1] / 1e-3
    np.testing.assert_allclose(found, slope, rtol=0.03)
    alone = sde.solve(lambda t, y: -1.5 * y, 0.5, xp.zeros([20_000]), solution_times=times, **STEPS)
    np.testing.assert_allclose(results.states, alone.states, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "euler", "step_size": 0.25},
        {"calculus": "stratonovich", "gradient": "reversible", "step_size": 0.25},
        {"gradient": "adjoint", "step_size": 0.25},
        {"rtol": 0.1},
    ],
)
def test_geometric_brownian_motions_are_a_constant_apart(options):
    options = options | {"noise": "diagonal", "seed": 0}

    def run(at):
        drifts = (lambda t, y: at[0] * y), (lambda t, y: 0.1 * y)
        _, kl = sde.solve_with_kl(*drifts, lambda t, y: at[1] * y, xp.ones([2]), **options)
        return kl, kl

    slopes, kl = xp.gradient_with_aux(run, xp.tensor([0.6, 0.2]))
    np.testing.assert_allclose(kl, [2 * 2.5**2 / 2], rtol=1e-5)
    np.testing.assert_allclose(slopes, [25, -62.5], rtol=1e-4)


@functools.cache
def kl_and_slope(columns):
    """The KL of a constant gap between the drifts, and its slope along the matrix's scale."""

    def function(matrix, gap):
        def run(matrix):
            options = {"noise": "general", "batch_ndims": 1, "step_size": 0.5, "method": "euler"}
            _, kl = sde.solve_with_kl(
                lambda t, y: gap + 0 * y, at_rest, matrix, xp.ones([3, 2]), seed=0, **options
            )
            return kl, kl

        slopes, kl = xp.gradient_with_aux(run, matrix)
        return kl, xp.total(slopes * matrix)

    return xp.graph(function, xla=columns == 3)  # One shape stands for XLA.


@pytest.mark.parametrize(
    ("matrix", "control"),
    [
        (np.eye(2), [1, 2]),
        ([[1e3, 0], [8e-4, 6e-4]], [1, 2]),
        ([[1, 0, 0.5], [0.8, 0.6, 0]], [1, 2, 3]),
        ([[1], [2]], [0.7]),
        ([[0, 0], [1, 2]], [1, -1]),
    ],
)
def test_a_matrix_takes_the_shortest_control(matrix, control):
    matrix = np.float32(matrix)
    gap = matrix @ np.float32(control)
    exact = np.sum((np.linalg.pinv(np.float64(matrix)) @ gap) ** 2) / 2
    kl, slope = kl_and_slope(len(control))(matrix, gap)
    np.testing.assert_allclose(kl, np.full((1, 3), exact), rtol=1e-4)
    np.testing.assert_allclose(slope, -2 * 3 * exact, 1e-3)  # The KL goes as 1 / scale^2.


def test_parts_without_noise_add_nothing_while_their_drifts_agree():
    def drift(force):
        return lambda t, y: {"position": y["velocity"], "velocity": force - y["position"]}

    start, noise = {"position": xp.ones([4, 3]), "velocity": xp.ones([4, 3])}, {"position": 0}
    _, kl = sde.solve_with_kl(
        drift(1), drift(0), noise | {"velocity": 0.5}, start, batch_ndims=1, step_size=0.5
    )
    np.testing.assert_allclose(kl, np.full((1, 4), 3 * 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("noise", "diffusion"),
    [
        ("additive", 0),
        ("diagonal", lambda t, y: xp.tensor([1, 0]) * y),
        ("general", [[1.0], [2.0]]),
        ("general", [[1.0, 1.0], [0.0, 0.0]]),
    ],
)
def test_drifts_that_differ_where_there_is_no_noise_are_infinitely_far_apart(noise, diffusion):
    with pytest.raises(xp.SolveError, match="KL is infinite"):
        sde.solve_with_kl(lambda t, y: 1, at_rest, diffusion, xp.ones(2), noise=noise, step_size=1)


def test_the_kl_does_not_hide_an_unstable_solve():
    with pytest.raises(xp.SolveError, match="unstable"):
        sde.solve_with_kl(lambda t, y: -40 * y, at_rest, 1, xp.ones(2), step_size=0.1, seed=0)


def test_nor_a_way_back_that_gets_lost():
    def end(rate):
        drifts = (lambda t, y: -rate * y), (lambda t, y: 1 - rate * y)
        options = {"method": "euler", "step_size": 0.01, "gradient": "adjoint", "seed": 0}
        return sde.solve_with_kl(*drifts, 0.01, xp.ones(4), **options)[0].states

    with pytest.raises(xp.SolveError, match="did not lead back"):
        xp.raising(lambda rate: xp.gradient(end, rate))(xp.tensor(18))


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (xp.ones([3]), {"batch_ndims": 2}),
        ([xp.ones([3]), xp.ones([4])], {"batch_ndims": 1}),
        (xp.ones([3, 2]), {"batch_ndims": 2, "noise": "general"}),
    ],
)
def test_axes_that_do_not_count_paths_are_refused(start, options):
    with pytest.raises(ValueError, match="batch_ndims"):
        sde.solve_with_kl(at_rest, at_rest, lambda t: 1, start, **options)
