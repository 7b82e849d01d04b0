import numpy as np
import pytest
import tensorflow as tf

from tfp_bdl import sde

# The initial state's two elements, a factor that the drift captures, a variable, and the diffusion.
POINT = np.array([0.3, -0.5, 0.8, 1.2, 0.7])
RATE = tf.Variable(0.0, dtype=tf.float64)


def loss(point, **options):
    factor = 2 * point[2]

    def drift(t, state):
        y, _ = state
        return tf.sin(factor * y[::-1]) - RATE * y + tf.cos(3 * t), tf.reduce_sum(y**2)

    options = {"brownian": sde.BrownianTree(seed=0), "solution_times": [0, 0.375, 1]} | options
    results = sde.solve(drift, (point[4], None), (point[:2], 0), **options)
    y, total = results.states
    return tf.reduce_sum(tf.sin(y) * (1 + results.times[:, None])) + total[-1]


def differentiate(point, function=loss, **options):
    with tf.GradientTape() as tape:
        tape.watch(point)
        value = function(point, **options)
    of_point, of_rate = tape.gradient(value, [point, RATE])
    return of_point + of_rate * np.eye(5)[3]


def gradients(wrap=lambda function: function, **options):
    RATE.assign(POINT[3])
    return wrap(lambda point: differentiate(point, **options))(tf.constant(POINT)).numpy()


def finite_differences(**options):
    def at(point):
        RATE.assign(point[3])
        return loss(tf.constant(point), **options)

    return np.array([(at(POINT + step) - at(POINT - step)) / 2e-6 for step in 1e-6 * np.eye(5)])


def graph(function):
    return tf.function(function, autograph=False)


def xla(function):
    return tf.function(function, jit_compile=True, autograph=False)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "euler"},
        {"method": "shark"},
        {"method": "reversible_heun"},
        {"gradient": "reversible"},
        {"gradient": "reversible", "brownian": None, "seed": 1, "solution_times": [1]},
    ],
)
def test_exact_gradients_equal_finite_differences(options):
    options = options | {"step_size": 0.25}
    np.testing.assert_allclose(gradients(**options), finite_differences(**options), rtol=1e-6)


@pytest.mark.parametrize(("method", "limit"), [("euler", 0.03), ("shark", 1e-3)])
def test_the_adjoint_converges(method, limit):
    options = {"method": method, "brownian": None, "seed": 0}
    RATE.assign(POINT[3])

    @graph
    def error(step_size):
        exact, adjoint = (
            differentiate(tf.constant(POINT), gradient=mode, step_size=step_size, **options)
            for mode in ("backprop", "adjoint")
        )
        return tf.norm(adjoint - exact) / tf.norm(exact)

    coarse, fine = map(error, tf.constant([2**-3, 2**-6]))
    assert 0 < fine < min(coarse / 4, limit)


def test_adaptive_gradients_approach_the_fine_grids():
    fine = gradients(graph, step_size=2**-7)
    for mode in ("backprop", "adjoint", "reversible"):
        found = gradients(graph, gradient=mode, rtol=3e-3)
        np.testing.assert_allclose(found, fine, rtol=0.03, atol=0.02)


def test_adaptive_backprop_is_exact_on_the_steps_that_were_taken():
    options = {"method": "reversible_heun", "rtol": 0.05}
    exact = gradients(gradient="reversible", **options)
    np.testing.assert_allclose(gradients(**options), exact, rtol=1e-8)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (xla, {"step_size": 0.25, "brownian": None, "seed": 1, "method": "euler"}),
        (xla, {"step_size": 0.25, "gradient": "reversible", "brownian": None, "seed": 1}),
        (xla, {"rtol": 0.05, "max_steps": 50}),
        (graph, {"rtol": 0.05, "gradient": "adjoint"}),
    ],
)
def test_traced_gradients_equal_eager_ones(wrap, options):
    np.testing.assert_allclose(gradients(wrap, **options), gradients(**options), rtol=1e-5)


def test_a_tape_outside_the_traced_function():
    options = {"step_size": 0.25, "gradient": "adjoint"}
    traced = tf.function(lambda point: loss(point, **options))
    np.testing.assert_allclose(gradients(function=traced), gradients(**options), rtol=1e-6)


def test_a_captured_matrix_and_a_diffusion_of_time_get_their_gradients():
    def gradients(mode):
        matrix, slope = tf.eye(20, dtype=tf.float64), tf.constant(0.5, tf.float64)
        with tf.GradientTape() as tape:
            tape.watch([matrix, slope])
            options = {"method": "reversible_heun", "gradient": mode, "step_size": 0.25, "seed": 0}
            start = np.ones((1, 20))
            y = sde.solve(lambda t, y: tf.tanh(y @ matrix), lambda t: slope * t, start, **options)
        return np.append(*tape.gradient(y.states, [matrix, slope]))

    np.testing.assert_allclose(gradients("reversible"), gradients("backprop"), rtol=1e-9)


def stiff_gradient(y, **options):
    with tf.GradientTape() as tape:
        tape.watch(y)
        states = sde.solve(lambda t, y: -30 * y, 1, y, seed=0, **options).states
    return tape.gradient(states, y)


def test_a_way_back_that_gets_lost_is_never_silent():
    options = {"gradient": "adjoint", "step_size": 0.02}
    with pytest.raises(tf.errors.InvalidArgumentError, match="too long or too stiff"):
        stiff_gradient(tf.ones([3]), **options)
    assert np.isnan(xla(lambda y: stiff_gradient(y, **options))(tf.ones([3]))).all()


def test_a_solve_that_ran_out_of_steps_has_no_gradient():
    assert np.isnan(stiff_gradient(tf.ones([3]), max_steps=3, raise_on_failure=False)).all()
