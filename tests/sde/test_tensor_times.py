"""Times that a trace does not know give what the same times give as numbers."""

import keras
import numpy as np
import pytest

from tests import sde_blocks
from tests import tensors as xp
from tests.backends import ON_JAX
from tfp_bdl import sde

TIMES = [[0.13, 0.13, 0.5, 0.7], [0.0, 0.2, 0.21, 1.0], [0.3, 0.3, 0.3, 0.3]]


def states_and_slope(times, start=0.0, end=1.0, **options):
    def run(rate):
        results = sde.solve(
            lambda t, y: xp.cos(3 * t) - rate * y,
            0.5,
            xp.ones([3]),
            initial_time=start,
            final_time=end,
            solution_times=times,
            **{"seed": 0} | options,
        )
        return results.states**2 * results.times[:, None], results

    slope, results = xp.gradient_with_aux(run, xp.tensor(0.8))
    return results.states, slope, results.num_steps, results.status


def assert_bad_times(run, *arguments, advice):
    """A graph of TensorFlow's raises. JAX's traces cannot."""
    if ON_JAX:
        assert np.isnan(keras.tree.flatten(run(*arguments))[0]).all()
    else:
        with pytest.raises(xp.SolveError, match=advice):
            run(*arguments)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        # JAX's times are float32, so one may fall on the next tick of a Brownian tree.
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-3 if ON_JAX else 1e-5)


@pytest.mark.parametrize(
    ("options", "jit_compile"),
    [
        ({"step_size": 0.1}, False),
        ({"step_size": 0.1}, True),
        ({"step_size": 0.25, "gradient": "adjoint"}, True),
        ({"rtol": 0.1, "max_steps": 100}, True),
    ],
)
def test_solution_times_may_come_with_the_batch(options, jit_compile):
    run = xp.graph(lambda times: states_and_slope(times, **options), [None], xla=jit_compile)
    for times in map(np.float32, TIMES):
        assert_same(run(times), states_and_slope(times, **options))


@pytest.mark.parametrize(
    ("options", "jit_compile"),
    [
        ({"step_size": 0.25}, True),
        ({"step_size": 0.25, "seed": None, "brownian": sde.BrownianTree(0, 3, seed=0)}, False),
        ({"rtol": 0.1}, False),
    ],
)
def test_so_may_the_ends(options, jit_compile):
    def between_ends(times):
        return states_and_slope(times, times[0], times[-1], **options)

    run = xp.graph(between_ends, [3], xla=jit_compile)
    for times in np.float32([[0.2, 0.3, 0.45], [1, 1.7, 2.9]]):
        assert_same(run(times), between_ends(times))


def test_so_may_the_step_size():
    run = xp.graph(lambda size: states_and_slope([0.5, 1], step_size=size), [])
    assert_same(run(0.1), states_and_slope([0.5, 1], step_size=0.1))
    for wrong in (0.0, np.inf):
        assert_bad_times(run, wrong, advice="must be positive")


@pytest.mark.parametrize("options", [{"step_size": 0.25}, {"rtol": 0.1}])
def test_wrong_times_are_never_silent(options):
    def run(times, end):
        return states_and_slope(times, end=end, **options)

    compiled = xp.xla(run, [2], [])
    for wrong in [([0.5, 0.2], 1), ([0, 2], 1), ([np.nan, 1], 1), ([0, 0], 0), ([0, 1], np.inf)]:
        states, slope, _, status = compiled(*wrong)
        assert status == sde.Status.BAD_TIMES
        assert np.isnan(states).all() and np.isnan(slope)
    assert_bad_times(xp.graph(run, [2], []), [0.5, 0.2], 1, advice="must rise")


def test_an_end_that_needs_too_many_steps_is_reported():
    options = {"step_size": 0.25, "max_steps": 8, "raise_on_failure": False}
    run = xp.graph(lambda end: states_and_slope([end], end=end, **options), [])
    assert run(2.0)[2:] == (8, sde.Status.SUCCESS)
    for end in (2.1, 1e6):
        states, *_, status = run(end)
        assert status == sde.Status.MAX_STEPS and np.isnan(states).all()


def test_times_that_differ_between_paths_are_refused():
    with pytest.raises(ValueError, match="solution_times"):
        xp.graph(states_and_slope, [3, 4])(xp.ones([3, 4]))
    with pytest.raises(TypeError, match="the whole batch shares"):
        xp.graph(lambda end: states_and_slope([0.5], end=end), [3])(xp.ones([3]))


def test_a_tree_is_read_between_tensors():
    def change(start, end):
        return sde.BrownianTree(0, end, seed=0).increment(start, end, like=xp.zeros([2])).change

    run = xp.graph(change, [], [])
    np.testing.assert_allclose(run(0.5, 2), change(0.5, 2), rtol=1e-6)
    assert np.isnan(run(3, 2)).all()


def test_a_layer_reads_its_paths_at_tensors_of_depths():
    layer, x = sde_blocks.small_block(), np.ones((1, 2))

    def activations(times):
        return layer.paths(x, times=times, seed=0).activations

    run = xp.graph(activations, [2])
    np.testing.assert_allclose(run([0.2, 0.9]), activations([0.2, 0.9]), rtol=1e-5)
    assert_bad_times(run, [0.9, 0.2], advice="must rise")
