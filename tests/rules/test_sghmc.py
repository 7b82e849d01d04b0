import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

from tests.backends import tf
from tfp_bdl._rules.dynamics import Hamiltonian, Velocity
from tfp_bdl._rules.rule import Step


@given(st.floats(0.01, 1), st.floats(0, 0.95), st.floats(0.1, 3))
def test_the_exact_stationary_variance_on_a_gaussian(step_size, momentum, temperature):
    """The rule is linear there, so its stationary covariance solves a Lyapunov equation."""
    position, velocity, noise = tf.unstack(tf.eye(3, dtype=tf.float64))
    step = Step(0, tf.constant(step_size, tf.float64), temperature)
    moved, _ = Hamiltonian(momentum).update(Velocity(velocity), position, position, noise, step)
    response = np.stack([position + moved, moved])
    covariance = linalg.solve_discrete_lyapunov(
        response[:, :2], response[:, 2:] @ response[:, 2:].T
    )
    assert covariance[0, 0] == pytest.approx(temperature / (1 - step_size / (2 * (1 + momentum))))
