import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from tfp_bdl.mcmc._randomness import Randomness, key_from


def over_steps(function, steps):
    draw = tf.function(
        lambda: tf.map_fn(lambda i: function(Randomness(key_from(3), i)), tf.range(steps)),
        jit_compile=True,
        autograph=False,
    )
    return draw().numpy()


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
@example(1, 0)
@example(1024, 0)
def test_an_order_holds_every_row_once(size, seed):
    rows = Randomness(key_from(seed), 0).test_rows(size, tf.range(size))
    assert sorted(rows.numpy()) == list(range(size))


def test_the_largest_table_stays_in_range():
    rows = Randomness(key_from(0), 0).distinct_rows(2**30, 5000).numpy()
    assert len(set(rows)) == 5000
    assert stats.kstest(rows / 2**30, "uniform").pvalue > 0.001


def test_every_pair_of_rows_is_as_likely_as_any_other():
    rows = over_steps(lambda randomness: randomness.distinct_rows(70, 2), 50_000)
    counts = np.bincount(rows[:, 0] * 70 + rows[:, 1], minlength=4900).reshape(70, 70)
    assert stats.chisquare(counts[~np.eye(70, dtype=bool)]).pvalue > 0.001


@pytest.mark.parametrize(
    ("method", "unread"), [("distinct_rows", 1 - 2999 / 10_006), ("independent_rows", 1)]
)
def test_batch_means_of_sorted_rows_vary_as_random_samples_do(method, unread):
    rows = over_steps(lambda randomness: getattr(randomness, method)(10_007, 3000), 3000)
    z = (rows.mean(1) - 5003) / (np.arange(10_007).std() * np.sqrt(unread / 3000))
    assert stats.kstest(z, "norm").pvalue > 0.001
    assert z.var() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)])
def test_repeated_normals_are_the_normals_of_equal_parts(shape):
    randomness, part = Randomness(key_from(1), 5), tf.zeros(shape, tf.float64)
    np.testing.assert_array_equal(
        randomness.repeated_normals(part, 3), randomness.normals([part] * 3)
    )


def test_the_streams_are_distinct():
    randomness = Randomness(key_from((1, 2)), 5)
    first, second = randomness.normals([tf.zeros(5000)] * 2)
    columns = [
        first,
        second,
        randomness.log_uniform(tf.TensorShape([5000])),
        randomness.distinct_rows(10**6, 5000),
        randomness.independent_rows(10**6, 5000),
        randomness.test_rows(10**6, tf.range(5000)),
    ]
    assert np.abs(np.corrcoef(columns) - np.eye(6)).max() < 0.05
    assert stats.kstest(np.exp(columns[2]), "uniform").pvalue > 0.001


def test_the_draws_are_the_same_when_functions_run_eagerly():
    def draws():
        randomness = Randomness(key_from(1), 5)
        return [*randomness.distinct_rows(70, 3), *randomness.normals([tf.zeros([])])]

    expected = draws()
    tf.config.run_functions_eagerly(True)
    try:
        assert draws() == expected
    finally:
        tf.config.run_functions_eagerly(False)
