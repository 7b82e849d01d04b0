"""The KL between two drifts, against closed forms."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tfp_bdl import sde

STEPS = {"step_size": 0.02, "seed": 0}


def at_rest(t, y):
    return tf.nest.map_structure(tf.zeros_like, y)


def test_an_ornstein_uhlenbeck_process_from_brownian_motion_and_its_gradient():
    rate, times = tf.Variable(1.5), np.array([0, 0.4, 1])

    def exact(k):
        return k / 4 * (times - (1 - np.exp(-2 * k * times)) / (2 * k))

    with tf.GradientTape() as tape:
        arguments = (lambda t, y: -rate * y), at_rest, 0.5, tf.zeros([20_000])
        results, kl = sde.solve_with_kl(*arguments, batch_ndims=1, solution_times=times, **STEPS)
        mean = tf.reduce_mean(kl, 1)
        last = mean[-1]
    np.testing.assert_allclose(mean, exact(1.5), rtol=0.03)
    slope = (exact(1.501) - exact(1.5))[-1] / 1e-3
    np.testing.assert_allclose(tape.gradient(last, rate), slope, rtol=0.03)
    alone = sde.solve(arguments[0], *arguments[2:], solution_times=times, **STEPS)
    np.testing.assert_array_equal(results.states, alone.states)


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
    rate, volatility = tf.Variable(0.6), tf.Variable(0.2)
    with tf.GradientTape() as tape:
        drifts = (lambda t, y: rate * y), (lambda t, y: 0.1 * y)
        options = options | {"noise": "diagonal", "seed": 0}
        _, kl = sde.solve_with_kl(*drifts, lambda t, y: volatility * y, tf.ones([2]), **options)
    np.testing.assert_allclose(kl, [2 * 2.5**2 / 2], rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(kl, [rate, volatility]), [25, -62.5], rtol=1e-4)


@functools.cache
def kl_and_slope(columns):
    """The KL of a constant gap between the drifts, and its slope along the matrix's scale."""

    @tf.function(jit_compile=columns == 3, autograph=False)  # One shape stands for XLA.
    def function(matrix, gap):
        options = {"noise": "general", "batch_ndims": 1, "step_size": 0.5, "method": "euler"}
        with tf.GradientTape() as tape:
            tape.watch(matrix)
            _, kl = sde.solve_with_kl(
                lambda t, y: gap + 0 * y, at_rest, matrix, tf.ones([3, 2]), seed=0, **options
            )
        return kl, tf.reduce_sum(tape.gradient(kl, matrix) * matrix)

    return function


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

    start, noise = {"position": tf.ones([4, 3]), "velocity": tf.ones([4, 3])}, {"position": 0}
    _, kl = sde.solve_with_kl(
        drift(1), drift(0), noise | {"velocity": 0.5}, start, batch_ndims=1, step_size=0.5
    )
    np.testing.assert_allclose(kl, np.full((1, 4), 3 * 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("noise", "diffusion"),
    [
        ("additive", 0),
        ("diagonal", lambda t, y: [1.0, 0.0] * y),
        ("general", [[1.0], [2.0]]),
        ("general", [[1.0, 1.0], [0.0, 0.0]]),
    ],
)
def test_drifts_that_differ_where_there_is_no_noise_are_infinitely_far_apart(noise, diffusion):
    with pytest.raises(tf.errors.InvalidArgumentError, match="KL is infinite"):
        sde.solve_with_kl(lambda t, y: 1, at_rest, diffusion, tf.ones(2), noise=noise, step_size=1)


def test_the_kl_does_not_hide_an_unstable_solve():
    with pytest.raises(tf.errors.InvalidArgumentError, match="unstable"):
        sde.solve_with_kl(lambda t, y: -40 * y, at_rest, 1, tf.ones(2), step_size=0.1, seed=0)


def test_nor_a_way_back_that_gets_lost():
    rate, options = tf.Variable(18.0), {"method": "euler", "step_size": 0.01, "seed": 0}

    @tf.function(autograph=False)
    def gradient():
        with tf.GradientTape() as tape:
            drifts = (lambda t, y: -rate * y), (lambda t, y: 1 - rate * y)
            results, _ = sde.solve_with_kl(*drifts, 0.01, tf.ones(4), gradient="adjoint", **options)
        return tape.gradient(results.states, rate)

    with pytest.raises(tf.errors.InvalidArgumentError, match="did not lead back"):
        gradient()


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (tf.ones([3]), {"batch_ndims": 2}),
        ([tf.ones([3]), tf.ones([4])], {"batch_ndims": 1}),
        (tf.ones([3, 2]), {"batch_ndims": 2, "noise": "general"}),
    ],
)
def test_axes_that_do_not_count_paths_are_refused(start, options):
    with pytest.raises(ValueError, match="batch_ndims"):
        sde.solve_with_kl(at_rest, at_rest, lambda t: 1, start, **options)
