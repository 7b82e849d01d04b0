"""The numbers that VSGD and Constant VSGD produce, and the arguments that they refuse."""

import keras
import numpy as np
import pytest

from tests import backends
from tests.backends import tf
from tfp_bdl._rules import vsgd
from tfp_bdl.optimizers import VSGD, ConstantVSGD

each_optimizer = pytest.mark.parametrize("make", [VSGD, ConstantVSGD])


def directions(optimizer, gradients, dtype="float32"):
    """Each step over the learning rate, and the weight that took them."""
    gradients = keras.ops.convert_to_tensor(np.asarray(gradients, "float64"), dtype)
    weight = keras.Variable("zeros", gradients.shape[1:], dtype)
    optimizer.build([weight])

    def step(gradient):
        weight.assign(keras.ops.zeros_like(gradient))
        optimizer.apply([gradient])
        return keras.ops.convert_to_tensor(weight)

    steps = backends.scan(step, [weight, *optimizer.variables], gradients)
    return -steps.astype("float64") / float(optimizer.learning_rate), weight


@pytest.mark.parametrize(
    ("fast_start", "expected"),
    [(True, [0.91826, 0.66853, 0.71313]), (False, [0.03277, -0.18069, 0.69154])],
)
def test_known_values_of_the_authors_code_and_of_the_paper(fast_start, expected):
    steps, _ = directions(VSGD(fast_start=fast_start, max_variance_ratio=None), [1, -0.5, 2])
    np.testing.assert_allclose(steps, expected, atol=6e-6)


@pytest.mark.parametrize(
    ("make", "rule", "state", "kappas"),
    [
        (
            VSGD,
            vsgd.filter_step,
            vsgd.FilterState(0, 1, 3),
            {"kappa_1": 1, "kappa_2": 0.6, "max_variance_ratio": 4},
        ),
        (ConstantVSGD, vsgd.constant_filter_step, vsgd.ConstantFilterState(0, 1), {"kappa": 0.6}),
    ],
)
def test_every_hyperparameter_reaches_the_rule(make, rule, state, kappas):
    gradients, settings = [4.0, -1.0, 5.0, 2.0], {"epsilon": 0.1, **kappas}
    optimizer = make(0.5, prior_strength=0.2, variance_ratio=3, fast_start=False, **settings)
    steps, _ = directions(optimizer, gradients)
    for count, gradient in enumerate(gradients):
        expected, state = rule(
            state, gradient, count + 1, prior=vsgd.GammaPrior(0.2, 0.2, 3), **settings
        )
        assert steps[count] == pytest.approx(float(expected), rel=1e-5)


@each_optimizer
def test_the_first_mean_is_the_gradient_over_the_ratio_plus_one(make):
    optimizer = make(variance_ratio=7)
    _, weight = directions(optimizer, [[4.0, -16.0]])
    np.testing.assert_allclose(optimizer.gradient_estimate(weight).mean, [0.5, -2], rtol=1e-6)


@each_optimizer
def test_the_fast_start_lets_small_gradients_move_the_weights(make):
    gradients = np.full(100, 5e-3)
    assert directions(make(), gradients)[0][-1] > 0.5
    assert directions(make(fast_start=False), gradients)[0][-1] < 0.25


@each_optimizer
@pytest.mark.parametrize("steps_before", [0, 10**7])
def test_extreme_gradients_give_finite_steps_no_longer_than_the_rate(make, steps_before):
    sizes = np.array([0, 1e-20, 1, 1e15, -1e15])
    jumping = np.random.default_rng(0).choice(sizes, size=(200, 50))
    gradients = np.hstack([np.tile(sizes, (200, 1)), jumping])
    optimizer = make()
    optimizer.iterations.assign(steps_before)
    steps, _ = directions(optimizer, gradients)
    assert np.abs(steps).max() <= 1 + 1e-6
    assert all(np.isfinite(slot.numpy()).all() for slot in optimizer.variables)
    assert not steps[:, 0].any()
    np.testing.assert_allclose(steps[-1, :5], [0, 0, 1, 1, -1], atol=0.02)


@each_optimizer
@pytest.mark.parametrize(("strength", "ratio"), [(1e-20, 1e-6), (1e-20, 1e6), (1e10, 1e6)])
def test_the_ends_of_the_allowed_ranges_stay_finite(make, strength, ratio):
    optimizer = make(prior_strength=strength, variance_ratio=ratio, epsilon=0)
    gradients = np.random.default_rng(0).normal(size=(300, 4)) * [0, 1e-20, 1, 1e15]
    assert np.abs(directions(optimizer, gradients)[0]).max() <= 1 + 1e-6
    assert all(np.isfinite(slot.numpy()).all() for slot in optimizer.variables)


@each_optimizer
def test_ten_million_steps_in_float32(make):
    optimizer, weight = make(), keras.Variable(np.zeros(4, "float32"))
    optimizer.build([weight])
    sizes = tf.constant([0, 1e-20, 1, 1e15])

    def step(sign):
        optimizer.apply([sign * sizes])
        return [-sign]

    def train():
        tf.while_loop(lambda _: tf.convert_to_tensor(optimizer.iterations) < 10**7, step, [1.0])

    tf.function(train, jit_compile=True, autograph=False)()
    assert optimizer.iterations == 10**7
    assert np.isfinite(weight.numpy()).all()
    variance = optimizer.gradient_estimate(weight).variance
    assert (variance > 0).all()
    np.testing.assert_allclose(variance[2:], [1, 1e30], rtol=0.1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_of_16_bits_get_float32_state(dtype):
    gradients = np.random.default_rng(0).integers(-8, 9, size=(50, 3)) * 2.0**-12
    expected, _ = directions(VSGD(1.0), gradients)
    np.testing.assert_allclose(directions(VSGD(1.0), gradients, dtype)[0], expected, atol=5e-3)


@pytest.mark.parametrize(("make", "slots"), [(VSGD, 3), (ConstantVSGD, 2)])
def test_slots_per_weight(make, slots):
    optimizer = make()
    optimizer.build([keras.Variable(np.zeros(7))])
    assert [slot.shape for slot in optimizer.variables if slot.ndim] == [(7,)] * slots


@each_optimizer
def test_the_estimate_finds_the_mean_and_variance_of_the_gradients(make):
    optimizer = make()
    gradients = np.random.default_rng(0).normal(0.1, 0.2, size=(3000, 500))
    estimate = optimizer.gradient_estimate(directions(optimizer, gradients)[1])
    assert estimate.mean.mean() == pytest.approx(0.1, rel=0.05)
    # The next gradient's distance from the mean includes the mean's own error.
    expected = 0.2**2 + np.mean((estimate.mean - 0.1) ** 2)
    assert estimate.variance.mean() == pytest.approx(expected, rel=0.03)


@each_optimizer
def test_the_estimate_predicts_the_next_step(make):
    optimizer = make(1.0)
    _, weight = directions(optimizer, np.random.default_rng(0).normal(size=(20, 2, 3)))
    estimate, before = optimizer.gradient_estimate(weight), weight.numpy()
    optimizer.apply([keras.ops.ones((2, 3))])
    mean = estimate.noise_share * estimate.mean + (1 - estimate.noise_share)
    expected = mean / np.sqrt(mean**2 + estimate.posterior_variance)
    np.testing.assert_allclose(before - weight.numpy(), expected, atol=1e-4)


def test_the_estimate_overstates_small_gradients_unless_the_prior_is_weak():
    gradients = np.random.default_rng(0).normal(scale=1e-4, size=(1000, 200))
    for strength, low, high in ((1e-8, 50, 1000), (1e-14, 0.9, 1.1)):
        optimizer = VSGD(prior_strength=strength)
        estimate = optimizer.gradient_estimate(directions(optimizer, gradients)[1])
        assert low < estimate.variance.mean() / 1e-8 < high


def test_the_posterior_variance_survives_a_noise_share_that_rounds_to_one():
    optimizer = VSGD()
    _, weight = directions(optimizer, [1.0])
    optimizer.set_weights([np.float32(value) for value in (1, 0.01, 0, 1e-3, 1e9)])
    assert optimizer.gradient_estimate(weight).posterior_variance == pytest.approx(1e-3)


def test_an_estimate_needs_a_variable_that_is_trained():
    optimizer, weight = VSGD(), keras.Variable([1.0])
    for _ in ("unbuilt", "built"):
        with pytest.raises(ValueError, match="train first"):
            optimizer.gradient_estimate(weight)
        optimizer.build([weight])
    optimizer.apply([keras.ops.ones(1)])
    with pytest.raises(ValueError, match=r"one that this optimizer trains.*stranger"):
        optimizer.gradient_estimate(keras.Variable([1.0], name="stranger"))
    with pytest.raises(TypeError, match="must be a variable"):
        optimizer.gradient_estimate("kernel")


INVALID = {
    "learning_rate": [-0.1, float("nan"), "0.1", keras.Variable(0.1)],
    "prior_strength": [0, -1, 1e-30, float("inf"), None],
    "variance_ratio": [0, -1, 1e20, True],
    "weight_decay": [-0.1, float("nan")],
    "epsilon": [-1e-8],
    "fast_start": ["no"],
}
INVALID_KAPPAS = [0, 0.5, 1.1, float("nan")]


@pytest.mark.parametrize(
    ("make", "kappas"), [(VSGD, ["kappa_1", "kappa_2"]), (ConstantVSGD, ["kappa"])]
)
def test_invalid_hyperparameters_are_named(make, kappas):
    for name, values in (INVALID | dict.fromkeys(kappas, INVALID_KAPPAS)).items():
        for value in values:
            with pytest.raises((ValueError, TypeError), match=f"`{name}` must be .*{name}="):
                make(**{name: value})
    with pytest.raises(ValueError, match="beta_1"):
        make(beta_1=0.9)


@pytest.mark.parametrize("bound", [29, float("inf"), "30"])
def test_a_bound_below_the_prior_ratio_or_not_a_number_is_refused(bound):
    with pytest.raises((ValueError, TypeError), match="no less than variance_ratio=30"):
        VSGD(max_variance_ratio=bound)
