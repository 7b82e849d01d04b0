"""The SDE-BNN's process, KL and gradients against exact answers."""

import keras
import numpy as np
import pytest
from scipy import stats

from tests import sde_blocks
from tests import tensors as xp
from tests.backends import ON_JAX
from tests.sde_blocks import Field, block, constant

ESTIMATORS = ("standard", "full", "stl")
# On JAX, Keras's own layers compute in float32 whatever their dtype.
NUDGE, SLOPE_ERROR = (5e-4, 1e-3) if ON_JAX else (1e-6, 1e-7)


@pytest.fixture
def float64(has_64_bits):
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


def test_the_posterior_starts_as_the_prior():
    layer = block(keras.layers.Dense(1))
    layer(np.ones((2, 1)))
    assert layer.losses and sum(layer.losses) == 0


@pytest.mark.parametrize(
    "options", [{"num_steps": 100}, {"method": "shark"}, {"gradient": "reversible"}, {"rtol": 2e-2}]
)
def test_a_constant_drift_has_the_closed_form_kl_and_moments(options):
    size, start, push, sigma = 20_000, 2.0, 0.3, 0.5
    dynamics, drift = constant(np.full(size, start)), constant(np.full(size, push))
    layer = block(dynamics, size, drift=drift, sigma=sigma, kl_estimator="standard", **options)
    run = xp.graph(lambda x: (layer.kl(seed=0), layer.paths(x, times=[1], seed=0)))
    kl, paths = run(np.ones((1, size)))
    np.testing.assert_allclose(kl, size * push**2 / (2 * sigma**2), rtol=1e-4)
    decay, weights, activations = np.exp(-1), paths.weights[0][-1], paths.activations[-1]
    assert np.mean(weights) == pytest.approx(start * decay + push * (1 - decay), abs=0.012)
    assert np.var(weights) == pytest.approx(sigma**2 * (1 - decay**2) / 2, rel=0.04)
    # Here h(1) = 1 + the integral of w.
    assert np.mean(activations) == pytest.approx(1 + start * (1 - decay) + push * decay, abs=0.012)
    variance = sigma**2 * (2 * decay - decay**2 / 2 - 0.5)
    assert np.var(activations) == pytest.approx(variance, rel=0.04)


def test_the_dynamics_see_the_time_and_the_padding():
    state, time = keras.Input((3,)), keras.Input(())
    unused = 0 * keras.layers.Dense(3)(state)
    layer = block(keras.Model([state, time], unused + 2 * time[:, None]), augment=2, method="shark")
    np.testing.assert_allclose(layer(np.full((4, 1), 5.0)), [[6, 1, 1]] * 4, rtol=1e-6)


def test_without_noise_there_is_no_kl():
    layer, x = sde_blocks.small_block(sigma=0), np.ones((1, 2))
    np.testing.assert_array_equal(layer(x), layer(x))
    assert layer.losses and sum(layer.losses) == 0


def loss_on_one_path(layer, x, training):
    layer._noise_state.assign([0, 0])
    return xp.total(xp.sin(layer(x, training=training))) + sum(layer.losses)


def flat_gradient(layer, training=False):
    x = keras.Variable(np.array([[0.3, -0.5]]))
    gradients, _ = xp.gradient_in_variables(
        lambda: (loss_on_one_path(layer, x + 0, training), None), [x, *layer.trainable_weights]
    )
    return np.concatenate([np.ravel(gradient) for gradient in gradients])


def slope_along(layer, direction, training):
    starts = [np.array([[0.3, -0.5]]), *(weight.numpy() for weight in layer.trainable_weights)]
    steps = np.split(direction, np.cumsum([start.size for start in starts])[:-1])

    def at(distance):
        x, *values = (s + distance * d.reshape(s.shape) for s, d in zip(starts, steps, strict=True))
        for weight, value in zip(layer.trainable_weights, values, strict=True):
            weight.assign(value)
        return loss_on_one_path(layer, x, training)

    return (at(NUDGE) - at(-NUDGE)) / (2 * NUDGE)


@pytest.mark.parametrize("mode", ["backprop", "reversible"])
@pytest.mark.parametrize(("estimator", "training"), [("standard", False), ("full", True)])
def test_gradients_equal_finite_differences(float64, mode, estimator, training):
    layer = sde_blocks.small_block(gradient=mode, kl_estimator=estimator)
    gradient = flat_gradient(layer, training)
    direction = np.random.default_rng(0).normal(size=gradient.size)
    np.testing.assert_allclose(
        gradient @ direction, slope_along(layer, direction, training), atol=SLOPE_ERROR
    )


def test_sticking_the_landing_freezes_only_phi_and_only_in_the_ito_term(float64):
    phi, start, sigma, steps = 0.7, 0.4, 0.5, 4
    drift = Field(lambda phi, w, t: xp.sin(phi * w), [phi])
    layer = block(constant([start]), drift=drift, sigma=sigma, num_steps=steps)
    path = np.array(layer.paths([[0.0]], seed=(1, 2)).weights[0])[:, 0]
    noise = (np.diff(path) - (np.sin(phi * path[:-1]) - path[:-1]) / steps) / sigma

    def by_hand(w, moved_phi):
        total = 0
        for change in noise:
            push = np.sin(moved_phi * w)
            total += (push / sigma) ** 2 / 2 / steps + np.sin(phi * w) / sigma * change
            w += (push - w) / steps + sigma * change
        return total

    variables = [layer.dynamics.weight, drift.weight]
    found, kl = xp.gradient_in_variables(lambda: (layer.kl(seed=(1, 2)),) * 2, variables)
    nudged = [(by_hand(start + d, phi), by_hand(start, phi + d)) for d in (1e-6, -1e-6)]
    np.testing.assert_allclose(kl, by_hand(start, phi), rtol=1e-10)
    np.testing.assert_allclose(np.ravel(found), np.subtract(*nudged) / 2e-6, rtol=1e-6)


def test_the_reversible_gradient_of_sticking_the_landing_is_exact(float64):
    exact = flat_gradient(sde_blocks.small_block(method="reversible_heun"))
    found = flat_gradient(sde_blocks.small_block(gradient="reversible"))
    np.testing.assert_allclose(found, exact, rtol=1e-8, atol=1e-12)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_adjoint_converges(float64, estimator):
    def error(num_steps):
        options = {"num_steps": num_steps, "kl_estimator": estimator}
        exact = flat_gradient(sde_blocks.small_block(**options))
        found = flat_gradient(sde_blocks.small_block(gradient="adjoint", **options))
        return np.linalg.norm(found - exact) / np.linalg.norm(exact)

    assert 0 < error(16) < min(error(2) / 6, 0.05)


# Many copies of one problem: y ~ N(w(1), NOISE^2), whose posterior drift is known.
SIGMA, NOISE, Y, START, COPIES = 0.5, 0.5, 1.0, 0.2, 5000


def true_drift(w, t):
    decay = xp.exp(t - 1)
    return SIGMA**2 * decay * (Y - decay * w) / (NOISE**2 + SIGMA**2 * (1 - decay**2) / 2)


def elbo_per_copy(estimator, num_steps, drift=true_drift, **options):
    """The mean loss, and each copy's gradient for phi[0] + phi[1] w added to u, at phi = 0."""
    network = Field(
        lambda phi, w, t: drift(w, t) + SIGMA * (phi[0] + phi[1] * w), np.zeros((2, COPIES))
    )
    options |= {"drift": network, "kl_estimator": estimator, "num_steps": num_steps}
    layer = block(constant(np.full(COPIES, START)), COPIES, sigma=SIGMA, **options)

    def loss():
        (weights,) = layer.paths(xp.zeros([1, COPIES]), times=[1], seed=0).weights
        nll = (Y - weights) ** 2 / (2 * NOISE**2) + np.log(2 * np.pi * NOISE**2) / 2
        return (xp.total(nll) + layer.kl(seed=0),) * 2

    def run():
        (gradient,), total = xp.gradient_in_variables(loss, [network.weight])
        return total / COPIES, gradient

    is_worth_tracing = num_steps > 8
    return list(map(np.array, (xp.graph(run) if is_worth_tracing else run)()))


@pytest.mark.parametrize("mode", ["backprop", "adjoint"])
def test_sticking_the_landing_has_no_variance_at_the_true_posterior(mode):
    (_, coarse), (loss, fine) = (elbo_per_copy("stl", n, gradient=mode) for n in (16, 64))
    assert fine[0].std() < min(coarse[0].std() / 3.5, 0.012)
    evidence = stats.norm(START / np.e, np.sqrt(NOISE**2 + SIGMA**2 * (1 - np.exp(-2)) / 2))
    assert loss == pytest.approx(-evidence.logpdf(Y), abs=0.005)


@pytest.mark.parametrize(("estimator", "spread"), [("standard", 0.22), ("full", 1.0)])
def test_the_other_estimators_keep_their_variance(estimator, spread):
    assert elbo_per_copy(estimator, 64)[1][0].std() == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("options", [{"method": "shark"}, {"gradient": "reversible"}])
def test_the_estimators_agree_in_expectation_away_from_the_posterior(options):
    runs = [elbo_per_copy(name, 8, lambda w, t: xp.sin(3 * w), **options) for name in ESTIMATORS]
    for loss, gradient in runs[1:]:
        difference = gradient - runs[0][1]
        assert loss == pytest.approx(runs[0][0], abs=0.08)  # Four standard errors.
        assert np.all(np.abs(difference.mean(1)) < 4 * difference.std(1) / COPIES**0.5)
