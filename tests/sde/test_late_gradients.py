"""A gradient that is computed after the solve must still be that solve's, or be refused."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import tensors as xp
from tests.backends import only_tensorflow, tf
from tests.sde_blocks import block, constant
from tfp_bdl import sde


def test_each_solve_keeps_the_variables_that_its_functions_closed_over():
    rates = [keras.Variable(0.5), keras.Variable(1.0)]

    def run():
        state, options = xp.ones([1]), {"step_size": 0.125, "gradient": "adjoint", "seed": 0}
        for rate in rates:
            drift, diffusion = (lambda t, y: -rate * y), (lambda t: 0 * rate)  # noqa: B023
            state = sde.solve(drift, diffusion, state, **options).states[-1]
        return state, None

    np.testing.assert_allclose(xp.gradient_in_variables(run, rates)[0], -np.exp(-1.5), rtol=0.02)


@only_tensorflow
def test_xla_compiles_one_gradient_for_all_inputs_though_the_drift_splits():
    def end(start, rate):
        def drift(t, y):
            position, velocity = tf.split(y, [1, 1])
            return tf.concat([velocity, -rate * position], 0)

        return sde.solve(drift, 0, start, step_size=0.125, gradient="reversible", seed=0).states[-1]

    @tf.function(jit_compile=True)
    def slope(start, rate):
        return xp.gradient(lambda start: end(start, rate), start)

    def program(*arguments):
        return slope.experimental_get_compiler_ir(*map(xp.tensor, arguments))(stage="hlo")

    assert program([1, 2], 1) == program([3, 4], 2)
    exact = [np.cos(1) - np.sin(1), np.sin(1) + np.cos(1)]
    np.testing.assert_allclose(slope(xp.ones([2]), xp.tensor(1)), exact, atol=0.01)


def test_a_way_back_that_is_lost_between_solution_times_fails():
    def states(rate):
        options = {"step_size": 0.02, "gradient": "adjoint", "solution_times": [0.02, 1], "seed": 0}
        return sde.solve(lambda t, y: -rate * y, 1, xp.ones([3]), **options).states

    with pytest.raises(xp.SolveError, match="did not lead back"):
        xp.raising(lambda rate: xp.gradient(states, rate))(xp.tensor(30))


def second_derivative(**options):
    def end(rate):
        return sde.solve(lambda t, y: -rate * y, 0, xp.ones([1]), seed=0, **options).states

    return xp.gradient(lambda rate: xp.gradient(end, rate), xp.tensor(1))


def test_a_second_derivative_is_right_or_refused():
    assert float(second_derivative(step_size=0.5, method="euler")) == pytest.approx(0.5)
    with pytest.raises(xp.SecondDerivativeError, match="Second derivatives"):
        second_derivative(step_size=0.5, gradient="reversible")


def with_known_kl():
    options = {"sigma": 0.5, "kl_estimator": "standard", "num_steps": 2}
    return block(constant([0, 0]), 2, drift=constant([0.3, 0.3]), **options)


@only_tensorflow
def test_the_kl_is_of_the_latest_call_though_that_was_traced():
    layer, x = with_known_kl(), xp.ones([1, 2])
    traced = xp.graph(layer)
    traced(x), layer(x)
    layer.drift.weight.assign([1.0, 1.0])
    traced(x)
    assert float(sum(layer.losses)) == pytest.approx(4)


@only_tensorflow
def test_a_loop_inside_an_inner_function_is_refused():
    layer = with_known_kl()
    inner = xp.graph(lambda: tf.map_fn(layer, xp.zeros([2, 1, 2])))
    with pytest.raises(ValueError, match="must not be trained inside"):
        xp.graph(lambda: (inner(), layer.losses))()


def test_rematerialisation_and_inputs_without_an_order_are_refused():
    with keras.RematScope("full"), pytest.raises(ValueError, match="RematScope"):
        bdl.layers.SDEBNN(keras.layers.Dense(1), num_data=1)
    state, time = keras.Input((1,)), keras.Input((1,))
    with pytest.raises(ValueError, match="a dict of inputs"):
        block(keras.Model({"x": state, "t": time}, keras.layers.Dense(1)(state) + time))(
            np.ones((1, 1))
        )
