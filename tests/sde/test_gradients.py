import numpy as np
import pytest

from tests import tensors as xp
from tests.tensors import graph, xla
from tfp_bdl import sde

# The initial state's two elements, two factors that the drift captures, and the diffusion.
POINT = np.array([0.3, -0.5, 0.8, 1.2, 0.7])
pytestmark = xp.needs_64_bits


def loss(point, **options):
    factor = 2 * point[2]

    def drift(t, state):
        y, _ = state
        return xp.sin(factor * y[::-1]) - point[3] * y + xp.cos(3 * t), xp.total(y**2)

    options = {"brownian": sde.BrownianTree(seed=0), "solution_times": [0, 0.375, 1]} | options
    results = sde.solve(drift, (point[4], None), (point[:2], 0), **options)
    y, total = results.states
    return xp.total(xp.sin(y) * (1 + results.times[:, None])) + total[-1]


def differentiate(point, function=loss, **options):
    return xp.gradient(lambda point: function(point, **options), point)


def gradients(wrap=lambda function: function, **options):
    return np.array(wrap(lambda at: differentiate(at, **options))(xp.tensor(POINT, "float64")))


def finite_differences(**options):
    at = graph(lambda point: loss(point, **options))
    return np.array([(at(POINT + step) - at(POINT - step)) / 2e-6 for step in 1e-6 * np.eye(5)])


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

    @graph
    def error(step_size):
        exact, adjoint = (
            differentiate(
                xp.tensor(POINT, "float64"), gradient=mode, step_size=step_size, **options
            )
            for mode in ("backprop", "adjoint")
        )
        return xp.sqrt(xp.total((adjoint - exact) ** 2) / xp.total(exact**2))

    coarse, fine = map(error, xp.tensor([2**-3, 2**-6]))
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


def test_a_gradient_outside_the_traced_function():
    options = {"step_size": 0.25, "gradient": "adjoint"}
    traced = graph(lambda point: loss(point, **options))
    np.testing.assert_allclose(gradients(function=traced), gradients(**options), rtol=1e-6)


def test_a_captured_matrix_and_a_diffusion_of_time_get_their_gradients():
    def gradients(mode):
        def end(at):
            (matrix, slope), start = at, np.ones((1, 20))
            options = {"method": "reversible_heun", "gradient": mode, "step_size": 0.25, "seed": 0}
            return sde.solve(
                lambda t, y: xp.tanh(y @ matrix), lambda t: slope * t, start, **options
            ).states

        return np.append(*xp.gradient(end, [xp.tensor(x, "float64") for x in (np.eye(20), 0.5)]))

    np.testing.assert_allclose(gradients("reversible"), gradients("backprop"), rtol=1e-9)


def stiff_gradient(y, **options):
    return xp.gradient(lambda y: sde.solve(lambda t, y: -30 * y, 1, y, seed=0, **options).states, y)


def test_a_way_back_that_gets_lost_is_never_silent():
    options = {"gradient": "adjoint", "step_size": 0.02}
    with pytest.raises(xp.SolveError, match="too long or too stiff"):
        stiff_gradient(xp.ones([3]), **options)
    assert np.isnan(xla(lambda y: stiff_gradient(y, **options))(xp.ones([3]))).all()


def test_a_solve_that_ran_out_of_steps_has_no_gradient():
    assert np.isnan(stiff_gradient(xp.ones([3]), max_steps=3, raise_on_failure=False)).all()
