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


def follow(y, batch, level=0.9, groups=None):
    """Whether each target after the first 200 was in the interval that was made before it."""
    x, posterior = np.zeros_like(y), reading(likelihoods.Normal(1.0), y.shape[1:])
    own = (lambda rows: None) if groups is None else groups.__getitem__
    conformal, covered = bdl.conformalize(posterior, x[:200], y[:200], groups=own(slice(200))), []
    for rows in (slice(start, start + batch) for start in range(200, len(y), batch)):
        ends = conformal.interval(x[rows], level, groups=own(rows))
        assert np.isfinite(ends).all()
        covered.append(is_inside(ends, y[rows]))
        conformal = conformal.update(x[rows], y[rows], groups=own(rows))
    return np.concatenate(covered)


@pytest.mark.parametrize("level", [0.7, 0.95])
@pytest.mark.parametrize("scale", [0.2, 1, 100])
def test_the_coverage_returns_after_a_jump(level, scale):
    y = np.random.default_rng(0).normal(size=(2200, STREAMS))
    y[200:] *= scale
    assert follow(y, 25, level)[-1000:].mean() == pytest.approx(level, abs=0.01)


def test_batches_are_covered_though_their_errors_come_in_runs():
    noise = np.random.default_rng(0).normal(size=(3200, STREAMS))
    y = signal.lfilter([1], [1, -0.97], noise, axis=0)
    assert follow(y, 50)[1000:].mean() == pytest.approx(0.9, abs=0.01)


def test_each_group_follows_its_own_drift():
    y, groups = np.random.default_rng(0).normal(size=(2200, STREAMS)), np.arange(2200) % 2
    y[201::2] *= 5
    covered = follow(y, 25, groups=groups)[-1000:]
    assert [covered[::2].mean(), covered[1::2].mean()] == pytest.approx([0.9, 0.9], abs=0.01)


def test_one_long_update_ends_at_its_latest_rows_and_changes_nothing_else():
    y = np.random.default_rng(0).normal(size=(3200, STREAMS))
    y[1700:] *= 3
    x, posterior = np.zeros_like(y), reading(likelihoods.Normal(1.0), [STREAMS])
    first = bdl.conformalize(posterior, x[:200], y[:200])
    before, later = first.interval(x[:1]), first.update(x[200:], y[200:])
    assert later.interval(x[:1])[1].mean() == pytest.approx(3 * 1.645, rel=0.05)
    np.testing.assert_array_equal(first.interval(x[:1]), before)
    assert repr(later).endswith("held_out_examples=200, updated_on=3000)")


def test_a_level_is_the_same_whenever_it_is_first_asked_for():
    x, y = np.random.default_rng(0).normal(size=(2, 5, 30, 1))
    asked = silent = bdl.conformalize(reading(likelihoods.Normal(1.0), [1]), x[0], y[0])
    for batch in zip(x[1:], y[1:], strict=True):
        silent = silent.update(*batch)
    for batch in zip(x[1:], y[1:], strict=True):
        asked.interval(x[0], 0.8)
        asked = asked.update(*batch)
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
        scores = np.minimum(np.outer(moves[index % len(moves)], tracker.thresholds + 1e-9), 50)
        misses += np.sum(scores > tracker.thresholds)
        tracker = tracker.after(scores, np.zeros((5, 1), int))
    assert misses / (5 * rounds) < 1 - level + 0.04 and tracker.thresholds < 1e4
