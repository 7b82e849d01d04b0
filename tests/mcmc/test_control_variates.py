import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special

from tests import chains
from tfp_bdl import mcmc
from tfp_bdl.mcmc._control_variates import Expansion
from tfp_bdl.mcmc._density import Target


@pytest.mark.parametrize(("order", "centres"), [(1, ()), (2, ()), (2, (3,))])
def test_the_expansion_equals_one_written_by_hand(order, centres):
    problem, rng = chains.Logistic(), np.random.default_rng(0)
    x, y = problem.data
    centre, current, proposed = rng.normal(size=(*centres, 2)), *rng.normal(size=(2, 3, 2))
    probability = special.expit(centre @ x.T)

    def taylor(weights):
        change = (weights - centre) @ x.T
        bend = probability * (1 - probability) * change**2 / 2
        return (y - probability) * change - (order == 2) * bend

    def split(weights):
        return [tf.constant(weights[..., 0]), tf.constant(weights[..., 1:])]

    def log_likelihood(first, second, batch):
        return problem.log_likelihood(tf.concat([first[..., None], second], -1), batch)

    target = Target(lambda *_: 0, log_likelihood, problem.data, None)
    expansion = Expansion(target, split(centre), order)
    pair, expected = (split(current), split(proposed)), taylor(proposed) - taylor(current)
    changes = expansion.changes(*pair, target.table.tensors, tf.TensorShape([3]))
    np.testing.assert_allclose(changes, expected, atol=1e-10)
    np.testing.assert_allclose(expansion.total_change(*pair), expected.sum(-1), rtol=1e-10)


def test_too_many_dimensions_for_a_hessian_are_refused():
    target = (lambda _: 0, lambda w, x: tf.reduce_sum(w) * x, np.ones(5, "float32"))
    with pytest.raises(ValueError, match="`control_variate_order` must be 1 for 2001"):
        mcmc.AusterityMetropolisHastings(
            *target, batch_size=2, tolerance=0.1, control_variate_state=tf.zeros(2001)
        )


@pytest.mark.parametrize("order", [1, 2])
def test_the_mode_of_a_regression_from_far_away(order):
    problem = chains.Regression(90_000, dtype="float32")
    mode = mcmc.find_mode(*problem.target, tf.fill([3], 30.0), order=order)
    stddev = np.sqrt(np.diag(problem.covariance))
    np.testing.assert_allclose((mode.state - problem.mean) / stddev, 0, atol=0.05)
    if order == 1:
        with pytest.raises(ValueError, match="no `covariance`"):
            mode.random_walk_fn()
        return
    np.testing.assert_allclose(mode.covariance, problem.covariance, rtol=1e-3)
    assert repr(mode).startswith(f"Mode(state=[{mode.state[0]:.7g}, ")
    assert repr(mode).endswith("], covariance=<array of shape (3, 3)>)")
    (steps,) = mode.random_walk_fn(2.0)([tf.zeros((20_000, 3))], (0, 1))
    np.testing.assert_allclose(np.cov(steps.numpy().T), 4 * problem.covariance, rtol=0.06)


@pytest.mark.parametrize("bijector", [None, tfp.bijectors.Exp()])
def test_the_mode_of_a_rate_counts_the_jacobian_and_survives_nan(bijector):
    waits = np.array([10.0, 20.0, 70.0])
    target = (lambda _: 0, lambda rate, x: tf.math.log(rate) - rate * x, waits)
    mode = mcmc.find_mode(*target, [np.float64(0.5)], bijector=bijector)
    np.testing.assert_allclose(mode.state, [0.04 if bijector else 0.03], rtol=0.02)


def test_a_search_that_cannot_succeed_says_so():
    rising = (lambda _: 0, lambda state, x: state * x, np.ones(3))
    with pytest.warns(UserWarning, match="did not reach"):
        assert mcmc.find_mode(*rising, np.float64(0), max_iterations=5).covariance is None
    with pytest.raises(ValueError, match="finite at `initial_state`"):
        mcmc.find_mode(*rising, np.float64(np.nan))
    with pytest.raises(ValueError, match="one chain's"):
        mcmc.find_mode(*chains.Regression(10).target, np.zeros((2, 3)))
