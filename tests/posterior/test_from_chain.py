import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import chains, problems
from tests.backends import tfp


def random_states(model, *leading):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(*leading, *weight.shape)) for weight in model.trainable_weights]


def test_each_draw_is_its_state_beside_the_weights_that_were_not_sampled(tmp_path):
    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(4, trainable=False)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3)])
    model.compile(loss=bdl.likelihoods.Categorical())
    (x, y), states = problems.classification(), random_states(model, 3, 2)
    model(x, training=True)
    posterior = bdl.Posterior.from_chain(model, states)
    assert (len(posterior), len(set(posterior.chains))) == (6, 2)
    for weight, part in zip(model.trainable_weights, states, strict=True):
        weight.assign(part[1, 1])
    expected = model(x)
    model(x, training=True)  # Later training must not reach the posterior.
    np.testing.assert_allclose(posterior.predict_draws(x)[4], expected, atol=1e-5)
    posterior.save(tmp_path / "chain")
    assert bdl.Posterior.load(tmp_path / "chain").evaluate(x, y) == posterior.evaluate(x, y)


def test_the_results_leave_out_exploration_and_give_step_sizes():
    target = bdl.mcmc.ModelTarget(problems.dense(), likelihood=bdl.likelihoods.Categorical())
    schedule = bdl.schedules.Cyclical(0.01, steps_per_cycle=4, exploration=0.5)
    kernel = bdl.mcmc.StochasticGradientLangevinDynamics(target.log_prior_fn, step_size=schedule)
    states, trace, _ = chains.run(kernel, target.initial_state, 8, trace=lambda r: r, xla=False)
    posterior = bdl.Posterior.from_chain(target, tfp.mcmc.StatesAndTrace(states, trace))
    assert posterior.likelihood is target.likelihood
    assert posterior.steps == [3, 4, 7, 8]
    np.testing.assert_allclose(posterior.step_sizes, schedule(np.array([2, 3, 6, 7])), rtol=1e-6)
    np.testing.assert_array_equal(problems.weight_draws(posterior), states[0][[2, 3, 6, 7]])
    with pytest.warns(UserWarning, match="NaN or infinite log density in 7 of its 8"):
        bdl.Posterior.from_chain(target, states, results=trace._replace(num_non_finite=range(8)))
    with pytest.raises(ValueError, match="at each of the 3 draws"):
        bdl.Posterior.from_chain(target, [part[:3] for part in states], results=trace)


def test_unhealthy_and_misshapen_chains():
    model = problems.dense()
    states = random_states(model, 3, 2)
    for part in states:
        part[:, 0] = 1
    with pytest.warns(UserWarning, match="1 of 2 chains never moved"):
        bdl.Posterior.from_chain(model, states)
    with pytest.raises(ValueError, match="after an axis of draws"):
        bdl.Posterior.from_chain(model, model.get_weights())
    with pytest.raises(TypeError, match="`target` must be"):
        bdl.Posterior.from_chain(states, model)
    states[1][2, 1, 0] = np.inf
    with pytest.raises(ValueError, match="diverged"):
        bdl.Posterior.from_chain(model, states)
