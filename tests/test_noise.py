import keras
import numpy as np
import pytest
from scipy import special, stats

from tests import backends
from tests.backends import tf
from tfp_bdl._backend import noise

draw = (
    backends.jax.jit(noise.normal, static_argnums=0)
    if backends.ON_JAX
    else tf.function(noise.normal, jit_compile=True, autograph=False)
)


def words(*values):
    return keras.ops.convert_to_tensor(np.uint32(values))


def largest_z(count):
    """What the largest of `count` standard normal scores exceeds once in 10,000 times."""
    return stats.norm.isf(1e-4 / 2 / count)


@pytest.fixture(scope="module")
def table():
    """`[steps, elements]`."""
    key = noise.make_key(0, "test")
    return np.stack([draw((2000,), key, keras.ops.array(step)) for step in range(2000)]).astype(
        float
    )


@pytest.mark.parametrize(
    ("word", "rounds", "expected"),
    [
        (0, 13, (0x9D1C5EC6, 0x8BD50731)),
        (0, 20, (0x6B200159, 0x99BA4EFE)),
        (2**32 - 1, 20, (0x1CB996FC, 0xBB002BE7)),
    ],
)
def test_bits_are_random123s_known_answers(word, rounds, expected):
    result = noise.threefry(words(word, word), tuple(words(word, word)), rounds)
    assert tuple(map(int, result)) == expected


def test_each_draw_is_its_exact_quantile():
    tails = np.concatenate([np.arange(5000), np.geomspace(1, 2**31 - 1, 500_000)]).astype("uint32")
    exact = -special.ndtri((tails + 0.5) / 2**32)
    np.testing.assert_allclose(noise.normal_from_bits(tails), exact, atol=2e-5)
    np.testing.assert_allclose(noise.normal_from_bits(tails + 2**31), -exact, atol=2e-5)


def test_distribution_and_tails(table):
    values = table.ravel()
    assert stats.kstest(values, "norm").pvalue > 1e-3
    for threshold in (2, 3, 4):
        count = int((np.abs(values) > threshold).sum())
        assert stats.binomtest(count, values.size, 2 * stats.norm.sf(threshold)).pvalue > 1e-3


@pytest.mark.parametrize("axis", [0, 1])
def test_every_element_and_every_step_has_the_right_moments(table, axis):
    assert np.abs(table.mean(axis) * np.sqrt(2000)).max() < largest_z(2000)
    assert np.abs((table.var(axis) - 1) * np.sqrt(1000)).max() < largest_z(2000)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("power", [1, 2])
def test_no_two_elements_or_steps_are_correlated(table, axis, power):
    correlations = np.corrcoef(table**power, rowvar=axis == 0)[np.triu_indices(2000, 1)]
    z = correlations * np.sqrt(2000)
    assert abs(z.std() - 1) < 0.01
    assert np.abs(z).max() < largest_z(z.size) * (1.15 if power == 2 else 1)  # Squares are skewed.


def test_seeds_variables_purposes_and_folds_are_independent():
    keys = [noise.make_key(s, p, i) for s in range(8) for p in ("a", "b") for i in range(8)]
    keys += [noise.fold_in(keys[0], number) for number in range(8)]
    rows = np.stack([draw((2000,), key, keras.ops.array(0)) for key in keys])
    z = np.corrcoef(rows)[np.triu_indices(len(keys), 1)] * np.sqrt(2000)
    assert np.abs(z).max() < largest_z(z.size)


def test_the_same_in_every_mode_and_shape():
    key = noise.make_key(3, "test")
    eager = np.array(noise.normal((24,), key, 5))
    np.testing.assert_allclose(draw((2, 3, 4), key, 5), eager.reshape(2, 3, 4), atol=2e-6)
    assert noise.normal((), key, 5) == eager[0]
    dynamic = tf.function(lambda x: noise.normal(tf.shape(x), key, 5))
    graph = dynamic.get_concrete_function(tf.TensorSpec([None, None]))(tf.zeros((4, 6)))
    np.testing.assert_allclose(graph, eager.reshape(4, 6), atol=2e-6)


def test_both_backends_draw_what_the_first_release_drew():
    key = noise.fold_in(noise.make_key(2**32 - 1, "sampler", 3), 9)
    recorded = [0.7127225, -0.3070207, -1.3024087, -0.1588643, -0.2831939, -0.0529925]
    np.testing.assert_allclose(np.ravel(draw((2, 3), key, 2**31 - 1)), recorded, atol=2e-6)
