from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests import tensors as xp
from tfp_bdl import sde

PATHS = 20_000
LIKE = np.zeros(PATHS)
pytestmark = xp.needs_64_bits


def standardised(tree, start, end, like=LIKE):
    change, area = tree.increment(start, end, like=like)
    return [np.array(change) / (end - start) ** 0.5, np.array(area) / ((end - start) / 12) ** 0.5]


def assert_independent_standard_normals(rows):
    np.testing.assert_allclose(np.cov(rows), np.eye(len(rows)), atol=4.5 * (2 / PATHS) ** 0.5)
    assert min(stats.kstest(row, "norm").pvalue for row in rows) > 1e-4


@pytest.mark.parametrize("cuts", [(-1, 3), (-1, 1, 2, 3), (-1, -0.3, -0.299, 0.7, 2.9, 3)])
def test_increments_and_areas_are_independent_and_normal(cuts):
    tree = sde.BrownianTree(-1, 3, seed=0)
    assert_independent_standard_normals([r for s in pairwise(cuts) for r in standardised(tree, *s)])


def test_a_short_steps_area_survives_float32():
    rows = standardised(sde.BrownianTree(seed=0), 0.75, 0.75 + 3 * 2**-22, xp.zeros([PATHS]))
    assert_independent_standard_normals(rows)


def test_parts_and_seeds_have_paths_of_their_own():
    changes = [sde.BrownianTree(seed=s).increment(0, 1, like=[LIKE, LIKE]).change for s in (0, 1)]
    assert_independent_standard_normals(np.reshape(changes, (4, PATHS)))


@given(st.lists(st.integers(0, 2**24), min_size=3, max_size=3, unique=True))
def test_neighbours_join_to_the_whole_in_any_order(ticks):
    a, b, c = np.sort(ticks) / 2**24
    tree, like = sde.BrownianTree(seed=3), LIKE[:4]
    (w, h), (w2, h2), (w1, h1) = (tree.increment(*s, like=like) for s in ((a, c), (b, c), (a, b)))
    np.testing.assert_allclose(w1 + w2, w, atol=1e-13)
    joined = ((b - a) * h1 + (c - b) * h2 + ((c - b) * w1 - (b - a) * w2) / 2) / (c - a)
    np.testing.assert_allclose(joined, h, atol=1e-13)
    np.testing.assert_array_equal(sde.BrownianTree(seed=3).increment(a, c, like=like), (w, h))


def test_the_area_is_the_time_average_of_the_bridge():
    tree, like, cuts = sde.BrownianTree(seed=1), LIKE[:4], np.linspace(0, 1, 257)
    path = np.cumsum([like, *(tree.increment(*s, like=like).change for s in pairwise(cuts))], 0)
    bridge = path - cuts[:, np.newaxis] * path[-1]
    area = tree.increment(0, 1, like=like).levy_area
    np.testing.assert_allclose(bridge.sum(axis=0) / 256, area, atol=5e-3)


def test_solve_follows_the_tree_that_it_is_given():
    tree, state = sde.BrownianTree(0, 2, seed=5), [LIKE[:4]] * 2
    expected = 3 * np.array(tree.increment(0.5, 1.5, like=state).change)
    for options in ({"step_size": 0.3}, {"rtol": 0.1}):
        times = {"initial_time": 0.5, "final_time": 1.5}
        results = sde.solve(lambda t, y: [0, 0], 3, state, brownian=tree, **times, **options)
        np.testing.assert_allclose(np.array(results.states)[:, -1], expected, atol=1e-12)


def test_a_tree_and_its_increments_are_shown_on_one_line():
    tree = sde.BrownianTree(0, 2, seed=5)
    assert repr(tree) == "BrownianTree(final_time=2.0, seed=5)"
    array = "<array of shape (20000,)>"
    assert repr(tree.increment(0, 1, like=LIKE)) == f"Increment(change={array}, levy_area={array})"


def test_an_empty_interval_has_no_noise_and_one_outside_is_refused():
    tree = sde.BrownianTree(seed=0)
    for time in (0, 0.3, 1):
        np.testing.assert_array_equal(tree.increment(time, time, like=LIKE[:4]), np.zeros((2, 4)))
    for span in ((0.5, 0.4), (0, 1.1)):
        with pytest.raises(ValueError, match="rising sequence"):
            tree.increment(*span, like=LIKE)
