import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import tfp_bdl as bdl
from tests.held_out import holds, is_inside, reading
from tfp_bdl import likelihoods
from tfp_bdl._decisions.tracking import Tracker

STREAMS = 20


def follow(y, sizes, level=0.9, groups=None, delay=0):
    """Whether each target after the first 200 was in the interval that was made before it."""
    x, posterior = np.zeros_like(y), reading(likelihoods.Normal(1.0), y.shape[1:])
    own = (lambda rows: None) if groups is None else groups.__getitem__
    conformal, covered = bdl.conformalize(posterior, x[:200], y[:200], groups=own(slice(200))), []
    starts = 200 + np.cumsum(np.resize(sizes, len(y)))
    batches = np.split(np.arange(200, len(y)), starts[starts < len(y)] - 200)
    for index, rows in enumerate(batches):
        ends = conformal.interval(x[rows], level, groups=own(rows))
        assert np.isfinite(ends).all()
        covered.append(is_inside(ends, y[rows]))
        if index >= delay:
            known = batches[index - delay]
            conformal = conformal.update(x[known], y[known], groups=own(known), delay=delay)
    return np.concatenate(covered)


@pytest.mark.parametrize("level", [0.7, 0.95])
@pytest.mark.parametrize("scale", [0.2, 1, 100])
def test_the_coverage_returns_after_a_jump(level, scale):
    y = np.random.default_rng(0).normal(size=(2200, STREAMS))
    y[200:] *= scale
    covered = follow(y, 25, level)
    assert covered.mean() == pytest.approx(level, abs=0.01)
    assert covered[-500:].mean() == pytest.approx(level, abs=0.02)


@pytest.mark.parametrize(("batch", "delay"), [(50, 0), (20, 2)])
def test_late_outcomes_are_covered_though_their_errors_come_in_runs(batch, delay):
    noise = np.random.default_rng(0).normal(size=(3200, STREAMS))
    y = signal.lfilter([1], [1, -0.97], noise, axis=0)
    assert follow(y, batch, delay=delay)[1000:].mean() == pytest.approx(0.9, abs=0.01)


def test_a_miss_counts_the_same_in_a_large_batch():
    sizes = [20] * 6 + [300]
    y = np.random.default_rng(0).normal(size=(200 + 20 * sum(sizes), STREAMS))
    y[200:] *= np.tile(np.repeat([1, 3], [120, 300]), 20)[:, np.newaxis]
    assert follow(y, sizes)[10 * sum(sizes) :].mean() == pytest.approx(0.9, abs=0.01)


def test_a_small_group_is_followed_as_if_it_were_alone():
    y, groups = np.random.default_rng(0).normal(size=(2200, 1)), np.arange(2200) % 10 == 0
    x, posterior = np.zeros_like(y), reading(likelihoods.Normal(1.0), [1])
    both = bdl.conformalize(posterior, x[:200], y[:200], groups=groups[:200])
    alone = bdl.conformalize(posterior, x[:200:10], y[:200:10])
    both = both.update(x[200:], 3 * y[200:], groups=groups[200:])
    alone = alone.update(x[200::10], 3 * y[200::10])
    np.testing.assert_allclose(both.interval(x[:1], groups=[True]), alone.interval(x[:1]))


def test_a_long_run_of_hits_earns_no_misses():
    """Scores of exactly 0, as counts at their median have, are hits under any threshold."""
    batches = np.abs(np.random.default_rng(0).normal(size=(120, 25, 1)))
    batches[:80] = 0
    tracker, is_covered = Tracker.at(np.ones(1), 0.9), []
    for scores in batches:
        is_covered.append(scores <= tracker.thresholds[0])
        tracker = tracker.after(scores, np.zeros((25, 1), int))
    assert np.mean(is_covered[80:]) == pytest.approx(0.9, abs=0.015)


def test_each_group_follows_its_own_drift():
    y, groups = np.random.default_rng(0).normal(size=(2200, STREAMS)), np.arange(2200) % 2
    y[201::2] *= 5
    covered = follow(y, 25, groups=groups)
    assert [covered[::2].mean(), covered[1::2].mean()] == pytest.approx([0.9, 0.9], abs=0.01)


def test_one_long_update_ends_at_its_latest_rows_and_changes_nothing_else():
    y = np.random.default_rng(0).normal(size=(3200, STREAMS))
    y[1700:] *= 3
    x, posterior = np.zeros_like(y), reading(likelihoods.Normal(1.0), [STREAMS])
    first = bdl.conformalize(posterior, x[:200], y[:200])
    before, later = first.interval(x[:1]), first.update(x[200:], y[200:])
    # It is a little wider than the latest rows need, to make up for the batch's misses.
    assert 1 < later.interval(x[:1])[1].mean() / (3 * 1.645) < 1.15
    np.testing.assert_array_equal(first.interval(x[:1]), before)
    assert repr(later).endswith("held_out_examples=200, updated_on=3000)")


def test_a_level_is_the_same_whenever_it_is_first_asked_for():
    x, y = np.random.default_rng(0).normal(size=(2, 5, 30, 1))
    asked = silent = bdl.conformalize(reading(likelihoods.Normal(1.0), [1]), x[0], y[0])
    batches = list(zip(x[1:], y[1:], [0, 0, 2, 1], strict=True))
    for *batch, delay in batches:
        silent = silent.update(*batch, delay=delay)
    for *batch, delay in batches:
        asked.interval(x[0], 0.8)
        asked = asked.update(*batch, delay=delay)
    np.testing.assert_array_equal(asked.interval(x[0], 0.8), silent.interval(x[0], 0.8))


def test_a_class_that_fades_from_its_inputs_stays_covered():
    rng = np.random.default_rng(0)
    y = (rng.random((3000, STREAMS)) < 0.3).astype(int)
    x = rng.normal(size=y.shape) + y * np.where(np.arange(3000) < 200, 3, 0.5)[:, np.newaxis] - 2
    posterior = reading(likelihoods.Bernoulli(), [STREAMS])
    conformal, covered = bdl.conformalize(posterior, x[:200], y[:200], by_class=True), []
    for rows in np.split(np.arange(200, 3000), 56):
        covered.append(holds(conformal.sets(x[rows]), y[rows]))
        conformal = conformal.update(x[rows], y[rows])
    late = np.concatenate(covered)[-1000:]
    assert late[y[-1000:] == 1].mean() == pytest.approx(0.9, abs=0.015)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 0.5, 0.999, 1.001, 2, 1e3]), min_size=5, max_size=5),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from([0.5, 0.9]),
)
def test_no_adversary_lowers_the_long_run_coverage(moves, level):
    """Each score is a multiple of the threshold that the adversary has just seen."""
    tracker, misses, rounds = Tracker.at(np.ones(1), level), 0, 1500
    for index in range(rounds):
        scores = np.minimum(np.outer(moves[index % len(moves)], tracker.thresholds[0] + 1e-9), 50)
        misses += np.sum(scores > tracker.thresholds[0])
        tracker = tracker.after(scores, np.zeros((5, 1), int))
    assert misses / (5 * rounds) < 1 - level + 0.02 and tracker.thresholds[0] < 1e4
