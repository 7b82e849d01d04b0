"""What all the kernels owe to `tfp.mcmc`, and their errors."""

import inspect
import re

import numpy as np
import pandas
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfp_bdl as bdl
from tests import chains
from tfp_bdl import mcmc

PROBLEM = chains.Regression(200)
Austerity, Langevin = mcmc.AusterityMetropolisHastings, mcmc.StochasticGradientLangevinDynamics
Hamiltonian = mcmc.StochasticGradientHamiltonianMonteCarlo
Fisher = mcmc.StochasticGradientFisherScoring
OPTIONS = {
    Austerity: {"tolerance": 0.3, "proposal": mcmc.LangevinProposal(1e-4)},
    Langevin: {"step_size": 1e-4},
    Hamiltonian: {"step_size": bdl.schedules.Cyclical(1e-4, steps_per_cycle=4, exploration=0.5)},
    Fisher: {"alpha": 1.0},
}
every_kernel = pytest.mark.parametrize("kind", OPTIONS, ids=lambda kind: kind.__name__)


def make(kind, **changes):
    names = ("log_prior_fn", "log_likelihood_fn", "data")
    target = dict(zip(names, PROBLEM.target, strict=True))
    return kind(**{**target, "batch_size": 20, **OPTIONS[kind], **changes})


def walk(kernel, state, seeds, results=None, step=None):
    results = results or kernel.bootstrap_results(state)
    for seed in seeds:
        state, results = (step or kernel.one_step)(state, results, tf.constant([seed, 1]))
    return state, results


@every_kernel
def test_it_is_a_pure_function_in_every_mode(kind):
    kernel, start = make(kind), tf.constant(PROBLEM.start(2))
    assert set(kernel.parameters) == set(inspect.signature(kind).parameters)
    eager, results = walk(kernel, start, range(4))
    tf.nest.assert_same_structure(results, kernel.bootstrap_results(start))
    assert np.all(eager[0] != eager[1])
    compiled = tf.function(kernel.copy().one_step, jit_compile=True)
    np.testing.assert_allclose(walk(kernel, start, range(4), step=compiled)[0], eager, atol=1e-6)
    assert np.all(walk(kernel, start, range(1, 5), step=compiled)[0] != eager)


@every_kernel
def test_a_kernel_and_its_results_are_shown_on_one_line(kind):
    kernel = make(kind, seed=4)
    assert repr(kernel).startswith(
        f"{kind.__name__}(log_prior_fn=log_prior, log_likelihood_fn=log_likelihood, "
        "data=(<array of shape (200, 3)>, <array of shape (200,)>), batch_size=20, "
    )
    assert repr(kernel).endswith(", seed=4)")
    results = kernel.bootstrap_results(PROBLEM.start(50))
    assert repr(results).startswith(
        f"{type(results).__name__}(step=0, is_accepted=<array of shape (50,)>, "
    )
    assert not re.search(r"\n|Tensor|0x", f"{kernel!r} {results!r}")


def test_a_proposal_and_the_automatic_kernel_show_their_settings():
    assert repr(mcmc.LangevinProposal(0.25)) == "LangevinProposal(step_size=0.25)"
    kernel = mcmc.AutomaticHamiltonianMonteCarlo(PROBLEM.log_prior, steps=1000)
    assert repr(kernel) == "AutomaticHamiltonianMonteCarlo(log_prior_fn=log_prior, steps=1000)"


def test_with_its_own_seed_a_resumed_chain_takes_the_same_path():
    kernel = make(Hamiltonian, seed=4, bijector=tfp.bijectors.Sinh())
    start = tf.constant(PROBLEM.mean)
    with pytest.warns(UserWarning, match="is ignored"):
        whole, _ = walk(kernel, start, range(10))
        state, results = walk(kernel, start, range(20, 25))
        resumed, _ = walk(kernel.copy(), state, range(20, 25), results)
    np.testing.assert_array_equal(resumed, whole)


def test_a_batch_has_the_structure_and_ranks_of_the_data():
    frame, seen = pandas.DataFrame({"a": [1, 2, 3], "b": [0.5, 0.6, 0.7]}), []

    def log_likelihood(_, batch):
        seen.append(tf.nest.map_structure(lambda column: column.shape.rank, batch))
        return tf.zeros(2)

    data = {"x": [frame, tf.ones(3)], "y": frame["a"]}
    Langevin(lambda _: 0, log_likelihood, data, batch_size=2, step_size=1).bootstrap_results(0.0)
    assert seen == [{"x": [2, 1], "y": 1}]


def test_with_a_bijector_the_state_given_is_the_one_moved():
    kernel = Langevin(lambda x: -x, step_size=1e-8, bijector=tfp.bijectors.Exp())
    state, _ = kernel.one_step(tf.constant(5.0), kernel.bootstrap_results(1.0), seed=0)
    assert float(state) == pytest.approx(5, abs=0.01)


def test_a_chain_that_never_moves_is_reported(capfd):
    kernel = make(Austerity, proposal=None, new_state_fn=lambda parts, _: [parts[0] + 50])
    run = chains.run(kernel, PROBLEM.start(2), 201, trace=lambda results: results, xla=False)
    assert capfd.readouterr().err.count("has not moved") == 1
    for results in (run, run.trace):
        with pytest.warns(UserWarning, match="2 of 2 chains never moved in 201 steps"):
            assert not mcmc.check_chain(results)
    assert mcmc.check_chain(walk(make(Langevin), PROBLEM.mean, [0])[1])
    with pytest.raises(TypeError, match="return_final_kernel_results"):
        mcmc.check_chain(run.all_states)


@pytest.mark.parametrize("kind", [Langevin, Hamiltonian, Fisher])
def test_a_gradient_step_to_a_nan_is_undone_and_counted(kind):
    start = PROBLEM.start(2) + np.array([[0], [1]])

    def log_prior(weights):
        is_allowed = (weights[..., 0] == start[0, 0]) | (weights[..., 0] > start[0, 0] + 0.4)
        return tf.where(is_allowed, PROBLEM.log_prior(weights), np.nan)

    state, results = walk(make(kind, log_prior_fn=log_prior), start, range(2))
    np.testing.assert_array_equal(state == start, [[True] * 3, [False] * 3])
    assert results.num_non_finite.numpy().tolist() == [2, 0]
    with pytest.warns(UserWarning, match="NaN or infinite"):
        mcmc.check_chain(results)


@every_kernel
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (np.ones((5, 3)), np.ones(4))}, r"equally many examples.*\[5, 4\]"),
        ({"data": (np.ones((0, 3)), np.ones(0))}, "must not be empty"),
        ({"data": (np.ones((30, 3)), np.full(30, np.nan))}, "must be finite"),
        ({"data": tf.data.Dataset.range(3)}, "array or a nest of arrays"),
        ({"batch_size": 201}, "at most the 200 examples"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"log_likelihood_fn": None}, "`log_likelihood_fn` must be callable"),
        ({"log_likelihood_fn": lambda w, b: w[..., 0]}, "one value per chain and example"),
        ({"log_likelihood_fn": lambda w, b: b[0] @ tf.transpose(w)}, "per chain and example"),
        ({"log_likelihood_fn": lambda w, b: b[1] + b[1][:, None]}, "leading axes of every part"),
        ({"log_prior_fn": lambda w: w}, "`log_prior_fn` must return one value per chain"),
        ({"log_prior_fn": tf.reduce_sum}, "`log_prior_fn` must return one value per chain"),
        ({"bijector": tf.exp}, "a TFP bijector"),
        ({"bijector": [tfp.bijectors.Sinh()] * 2}, "each of the state's 1 parts"),
    ],
)
def test_bad_targets(kind, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(kind, **changes).bootstrap_results(PROBLEM.start(2))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (Austerity, {"tolerance": 0.6}, r"in \[0, 0.5\]"),
        (Austerity, {"batch_size": 1}, ">= 2"),
        (Austerity, {"new_state_fn": lambda parts, _: parts}, "None if `new_state_fn`"),
        (Austerity, {"proposal": lambda parts, _: parts}, "must return the pair"),
        (Austerity, {"proposal": lambda parts, _: (parts, parts[0])}, "one log correction per"),
        (Austerity, {"proposal": lambda parts, _: (parts[0][0], 0)}, "parts like the list"),
        (Austerity, {"control_variate_state": np.ones((3, 3))}, "like the state of one chain"),
        (Austerity, {"control_variate_state": np.full(3, 1e200)}, "must be finite at"),
        (Austerity, {"control_variate_state": np.ones(3), "control_variate_order": 3}, "1 or 2"),
        (Langevin, {"step_size": -1.0}, "positive"),
        (Langevin, {"step_size": np.array([1.0, 0.0, 1.0])}, "positive"),
        (Langevin, {"step_size": np.ones(2)}, "must broadcast"),
        (Langevin, {"log_likelihood_fn": None, "data": None}, "None without `data`"),
        (Hamiltonian, {"momentum": 1.0}, "momentum"),
        (Fisher, {"alpha": -1}, "alpha"),
    ],
)
def test_bad_settings(kind, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        walk(make(kind, **changes), PROBLEM.start(2), [0])
