import collections
import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tensors as xp
from tests.backends import ON_JAX, only_tensorflow, tf
from tfp_bdl import sde
from tfp_bdl.sde import _times

METHODS = ("euler", "shark", "reversible_heun")
Pair = collections.namedtuple("Pair", ["first", "second"])


def wavy(t, y):
    return xp.sin(2 * y) - y + xp.cos(3 * t)


def decay(t, y):
    return -y


def final_state(diffusion=1.0, **options):
    start, tree = np.full(200, 0.3), sde.BrownianTree(seed=0)
    return sde.solve(wavy, diffusion, start, brownian=tree, **options).states[-1]


@functools.cache
def by_step_size(method, diffusion):
    """One trace serves all step sizes."""
    traced = xp.graph(lambda size: final_state(diffusion, step_size=size, method=method))
    return lambda size: np.array(traced(xp.tensor(size, "float64")))


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def strong_order(method, diffusion, reference):
    steps = 2.0 ** -np.arange(4, 8)
    errors = [rms(by_step_size(method, diffusion)(h) - reference) for h in steps]
    return np.polyfit(np.log(steps), np.log(errors), 1)[0]


@pytest.fixture(scope="module")
def reference():
    with xp.with_64_bits():
        return by_step_size("shark", 1.0)(2**-10)


@xp.needs_64_bits
@pytest.mark.parametrize(("method", "order"), list(zip(METHODS, (1.0, 1.5, 1.0), strict=True)))
def test_strong_orders(method, order, reference):
    assert order - 0.08 < strong_order(method, 1.0, reference) < order + 0.2


@xp.needs_64_bits
def test_shark_keeps_its_order_when_the_diffusion_varies_in_time():
    def diffusion(t):
        return 1 + xp.sin(5 * t)

    assert strong_order("shark", diffusion, by_step_size("shark", diffusion)(2**-9)) > 1.42


@xp.needs_64_bits
@pytest.mark.parametrize("method", METHODS[1:])
def test_adaptive_steps_converge_on_the_same_path(method, reference):
    solves = [functools.partial(final_state, rtol=tol, method=method) for tol in (3e-2, 1e-3)]
    errors = [rms(xp.graph(solve)() - reference) for solve in solves]
    assert errors[1] < min(errors[0] / 4, 5e-3)


def test_adaptive_steps_shrink_where_they_must():
    def pulse(t, y):
        return xp.exp(-(((t - 0.5) / 0.03) ** 2) / 2) / (0.03 * (2 * np.pi) ** 0.5)

    results = sde.solve(pulse, 0, 0.0, rtol=1e-2, solution_times=[0.5, 1])
    np.testing.assert_allclose(results.states, [0.5, 1], atol=0.01)
    assert results.num_rejected_steps > 0
    assert results.num_steps < 80


@pytest.mark.parametrize(
    "options",
    [*({"method": m, "step_size": 1 / 64} for m in METHODS), {"step_size": 0.2}, {"rtol": 0.02}],
)
def test_ornstein_uhlenbeck_moments(options):
    times = np.array([0, 0.35, 1])
    paths = sde.solve(decay, 0.5, xp.ones([20_000]), solution_times=times, seed=1, **options).states
    variances = 0.125 * (1 - np.exp(-2 * times))
    covariance = np.exp(-np.abs(times - times[:, None])) * np.minimum.outer(variances, variances)
    np.testing.assert_allclose(np.mean(paths, 1), np.exp(-times), atol=0.01)
    np.testing.assert_allclose(np.cov(paths), covariance, atol=0.004)


def test_one_shark_step_integrates_brownian_motion_exactly():
    """Without the Levy area, or with a wrong one, the integral's variance would not be 1/3."""
    start = [xp.zeros([20_000])] * 2
    states = sde.solve(lambda t, y: [0, y[0]], [1, 0], start, step_size=1, seed=0).states
    np.testing.assert_allclose(np.cov(np.squeeze(states)), [[1, 1 / 2], [1 / 2, 1 / 3]], rtol=0.04)


@pytest.mark.parametrize("step_size", [0.1, np.float32(0.1), xp.tensor(0.1)])
def test_a_tenth_takes_ten_steps_and_ends_at_one(step_size):
    results = sde.solve(lambda t, y: 2 * t, 0, 0.0, step_size=step_size)
    assert (results.num_steps, results.num_rejected_steps) == (10, 0)
    assert results.status == sde.Status.SUCCESS
    np.testing.assert_allclose([results.times, results.states], [[1], [1]], rtol=1e-6)


@given(st.floats(-50, 50), st.floats(0.1, 20), st.integers(1, 300), st.floats(0, 1))
def test_the_grid_has_no_tiny_steps_and_holds_each_time(start, length, count, fraction):
    times = np.array([start + fraction * length])
    step_size = float(np.float32(length / count))
    assert len(_times.fixed_nodes(start, start + length, step_size, times[:0])) == count + 1
    nodes = _times.fixed_nodes(start, start + length, step_size, times)
    assert (nodes[0], nodes[-1]) == (start, start + length)
    assert np.abs(nodes - times).min() <= step_size / 100


def test_asking_for_states_on_the_grid_leaves_the_path_alone():
    options = {"step_size": 0.1, "seed": 2}
    every = sde.solve(
        decay, 1, xp.ones([3]), solution_times=xp.tensor(np.arange(11) / 10), **options
    )
    some = sde.solve(decay, 1, xp.ones([3]), solution_times=[0.3, 0.3, 0.7], **options)
    np.testing.assert_array_equal(some.states, np.array(every.states)[[3, 3, 7]])
    np.testing.assert_array_equal(every.states[0], np.ones(3))
    assert every.num_steps == 10


def test_nested_batched_states_with_noise_on_some_elements():
    state = {"x": np.ones((5000, 2), "float32"), "rest": (0, xp.ones([3]))}
    results = sde.solve(
        lambda t, y: {"x": 0, "rest": (1, -y["rest"][1])},
        {"x": np.array([0, 2]), "rest": (None, 0)},
        state,
        step_size=0.3,
        seed=0,
    )
    np.testing.assert_allclose(np.std(results.states["x"][0], 0), [0, 2], rtol=0.04)
    np.testing.assert_allclose(results.states["rest"][0], [1], rtol=1e-6)
    np.testing.assert_allclose(results.states["rest"][1], np.full((1, 3), np.exp(-1)), rtol=0.02)


@pytest.mark.parametrize("options", [{"step_size": 0.25}, {"rtol": 0.05}])
def test_a_seed_gives_one_path_in_eager_graph_and_xla_execution(options):
    def run(y, seed):
        return sde.solve(wavy, 1, y, solution_times=[0, 0.5, 1], seed=seed, **options).states

    y = xp.ones([3])
    eager = run(y, 7)
    if ON_JAX:
        traces = [xp.graph(run)]
    else:
        specs = [tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)]
        traces = [tf.function(run, specs, jit_compile=flag) for flag in (False, True)]
    for traced in traces:
        np.testing.assert_allclose(traced(y, 7), eager, atol=1e-5)
        assert np.abs(traced(y, 8) - traced(y, 7)).max() > 0.1


@only_tensorflow
def test_without_a_seed_a_traced_function_follows_new_paths():
    run = tf.function(lambda: sde.solve(decay, 1, xp.ones([3]), step_size=0.5).states)
    assert np.all(run() != run())


FAILURES = {
    sde.Status.MAX_STEPS: ("ran out of steps", decay, {"rtol": 1e-4, "max_steps": 5}),
    sde.Status.NON_FINITE: ("not finite", lambda t, y: 1e3 * y**2, {"step_size": 0.1}),
    sde.Status.STEP_TOO_SMALL: ("shortest step", lambda t, y: -1e9 * y, {}),
}


@pytest.mark.parametrize("status", FAILURES)
def test_a_failure_is_never_silent(status):
    advice, drift, options = FAILURES[status]

    def run(y, **more):
        return sde.solve(drift, 0, y, solution_times=[0, 1], seed=0, **options, **more)

    y = xp.ones([3])
    for raising in (run, xp.raising(lambda y: run(y).states)):
        with pytest.raises(xp.SolveError, match=advice):
            raising(y)
    for results in (run(y, raise_on_failure=False), xp.xla(run)(y)):
        assert results.status == status
        assert np.isfinite(results.states).tolist() == [[True] * 3, [False] * 3]


def test_a_drift_may_return_another_kind_of_nest_in_another_order():
    state = collections.OrderedDict(b=Pair(1.0, 2.0), a=[3.0])
    states = sde.solve(lambda t, y: {"a": (30,), "b": [10, 20]}, 0, state, step_size=1).states
    assert list(states) == ["b", "a"]
    np.testing.assert_allclose(
        [states["b"].first, states["b"].second, *states["a"]], [[11], [22], [33]]
    )


def test_a_seed_names_the_same_path_on_both_backends():
    """The values were recorded on TensorFlow."""
    ends = [
        sde.solve(wavy, 1, xp.ones([2]), **options).states[-1]
        for options in ({"step_size": 0.25, "seed": 7}, {"rtol": 1e-2, "seed": (1, 2**32 - 1)})
    ]
    np.testing.assert_allclose(ends, [[0.79671, 0.71547], [0.48574, 0.95587]], atol=2e-4)


def test_the_results_are_shown_on_one_line():
    results = sde.solve(decay, 0, xp.ones([100]), step_size=0.5)
    assert repr(results) == (
        "Results(times=[1.0], states=<array of shape (1, 100)>, num_steps=2, "
        "num_rejected_steps=0, status=SUCCESS)"
    )


def test_adaptive_steps_report_a_nan_drift():
    results = sde.solve(lambda t, y: xp.sqrt(0.5 - t), 0, 1.0, raise_on_failure=False)
    assert results.status == sde.Status.NON_FINITE


@pytest.mark.parametrize(
    ("options", "culprit"),
    [
        ({"drift_fn": lambda t, y: y[:, :1]}, "state's shape"),
        ({"drift_fn": lambda t, y: [y, y]}, "nest like the state"),
        ({"diffusion": lambda t, y: y}, "noise is additive"),
        ({"diffusion": np.eye(2)}, "broadcasts"),
        ({"diffusion": float("nan")}, "diffusion"),
        ({"initial_state": np.ones(2, "float16")}, "all float32 or all float64"),
        ({"initial_state": object()}, "dicts, lists and tuples"),
        ({"final_time": 0.0}, "final_time"),
        ({"solution_times": [0.5, 2]}, "solution_times"),
        ({"solution_times": [0.5, 0.2]}, "solution_times"),
        ({"step_size": 0}, "step_size"),
        ({"step_size": 1e-9}, "at most 4194304 steps"),
        ({"step_size": 0.1, "rtol": 0.1}, "None if `rtol`"),
        ({"step_size": 0.1, "max_step_size": 0.1}, "None if `rtol`"),
        ({"max_step_size": 0}, "max_step_size"),
        ({"step_size": 0.1, "max_steps": 9}, "at least the 10 steps"),
        ({"method": "euler"}, "error estimate"),
        ({"method": "shark", "gradient": "reversible"}, "reversible_heun"),
        ({"gradient": "adjiont"}, "gradient"),
        ({"seed": 1.5}, "seed"),
        ({"seed": 1, "brownian": sde.BrownianTree(seed=0)}, "None if `brownian`"),
        ({"brownian": sde.BrownianTree(0, 0.5, seed=0)}, "covers"),
    ],
)
def test_bad_arguments_are_named(options, culprit):
    arguments = {"drift_fn": decay, "diffusion": 1, "initial_state": xp.ones([3, 2])}
    with pytest.raises((TypeError, ValueError), match=culprit):
        sde.solve(**arguments | options)
