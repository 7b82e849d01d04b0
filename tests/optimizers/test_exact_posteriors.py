"""Samplers against exact answers, through `fit`."""

import itertools

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests import problems
from tests.backends import ON_JAX, only_tensorflow, tf, tfd
from tfp_bdl.optimizers import PSGLD, SGHMC, SGLD


def sample(model, optimizer, loss, data, *, steps, jit_compile="auto", **collecting):
    model.compile(optimizer, loss, steps_per_execution=50, jit_compile=jit_compile)
    collector = bdl.callbacks.SampleCollector(**collecting)
    problems.fit(model, data, steps_per_epoch=steps, callbacks=[collector])
    return collector.posterior


def zeros(batch_size, size):
    """Endless batches, which may stand for any number of examples."""
    batch = np.zeros((batch_size, 1), "float32"), np.zeros((batch_size, size), "float32")
    if ON_JAX:
        return (batch for _ in itertools.count())
    return tf.data.Dataset.from_tensors(batch).repeat()


def gaussian_draws(optimizer, *, batch_size=1, size=1000, steps=1500, **options):
    """Chains on N(0, 1 / num_data), whose gradient every batch gives exactly."""
    data = zeros(batch_size, size)
    options = options or {"every": 50, "burn_in": 300}
    model, loss = problems.Constant(size), bdl.likelihoods.Normal(1.0)
    return problems.weight_draws(sample(model, optimizer, loss, data, steps=steps, **options))


@pytest.mark.parametrize(
    ("learning_rate", "momentum", "num_data", "batch_size", "temperature", "ratio"),
    [
        (0.1, 0.9, 1000, 1, 1.0, 1.027),
        (0.5, None, 1000, 8, 1.0, 1.333),
        (0.05, None, 10, 3, 0.25, 1.026),
        (1.0, 0.5, 10**6, 16, 4.0, 1.5),
    ],
)
def test_stationary_variance(learning_rate, momentum, num_data, batch_size, temperature, ratio):
    settings = {"num_data": num_data, "prior": None, "temperature": temperature}
    if momentum is None:
        optimizer = SGLD(learning_rate, **settings)
    else:
        optimizer = SGHMC(learning_rate, momentum=momentum, **settings)
    draws = gaussian_draws(optimizer, batch_size=batch_size, size=3000)
    assert np.mean(draws**2) * num_data / temperature == pytest.approx(ratio, rel=0.017)


def test_a_large_variable_under_xla_has_the_same_variance():
    optimizer = SGHMC(0.1, num_data=1000, prior=None)
    draws = gaussian_draws(
        optimizer, size=20_000, steps=350, every=50, burn_in=150, jit_compile=True
    )
    assert np.mean(draws**2) * 1000 == pytest.approx(1.027, rel=0.017)


@pytest.mark.parametrize(
    ("adaptation_steps", "low", "high"), [(None, 0.97, 1.05), (10**6, 1.2, 1.5)]
)
def test_psgld_is_biased_only_while_it_adapts(adaptation_steps, low, high):
    model = problems.Constant(10_000)
    optimizer = PSGLD(0.01, num_data=1, prior=None, adaptation_steps=adaptation_steps)
    model.compile(optimizer, bdl.likelihoods.Normal(1.0), steps_per_execution=100)
    data = problems.one_batch([[0]], np.zeros((1, 10_000)))
    problems.fit(model, data.repeat(), steps_per_epoch=1600)
    assert low < np.mean(model.location.numpy() ** 2) < high


@pytest.mark.parametrize(("sampler", "peak"), [(SGLD, 0.1), (SGHMC, 0.02), (PSGLD, 0.01)])
def test_cycles_regain_the_variance_after_each_exploration(sampler, peak):
    schedule = bdl.schedules.Cyclical(peak, steps_per_cycle=1600, exploration=0.5)
    optimizer = sampler(schedule, num_data=100, prior=None)
    draws = gaussian_draws(optimizer, size=5000, steps=3200, samples_per_cycle=2)
    np.testing.assert_allclose(np.mean(draws**2, axis=1) * 100, 1, atol=0.08)


@pytest.mark.parametrize(
    ("sampler", "learning_rate", "batch_size"),
    [(SGLD, 0.01, 40), (SGHMC, 0.001, 20), (PSGLD, 0.003, 40)],
)
def test_conjugate_regression_with_several_outputs(sampler, learning_rate, batch_size):
    """Each of 3 targets is repeated 100 times, which gives 100 chains on each posterior."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2)) @ [[1, 0.6], [0, 0.8]]
    y = x @ rng.normal(size=(2, 3)) + 1 + 0.7 * rng.normal(size=(40, 3))
    design = np.column_stack([x, np.ones(40)])
    covariance = np.linalg.inv(design.T @ design / 0.7**2 + np.diag([0.3**-2, 0.3**-2, 2.0**-2]))
    mean = np.tile(covariance @ design.T @ y / 0.7**2, 100)

    prior = {"kernel": bdl.priors.Normal(0.3), "bias": bdl.priors.Normal(2.0)}
    posterior = sample(
        problems.dense(300, inputs=2),
        sampler(learning_rate, num_data=40, prior=prior),
        bdl.likelihoods.Normal(0.7),
        bdl.batches(x, np.tile(y, 100), batch_size=batch_size).repeat(),
        steps=4000,
        every=100,
        burn_in=1000,
    )
    kernels, biases = (problems.weight_draws(posterior, index) for index in (0, 1))
    errors = (np.concatenate([kernels, biases[:, None]], axis=1) - mean).swapaxes(1, 2)
    whitened = errors.reshape(-1, 3) @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.07)

    point = np.array([2.0, -2.0, 1.0])
    prediction = posterior.predict(point[None, :2])
    expected = point @ covariance @ point * (1 - 1 / len(posterior))
    assert prediction.epistemic().mean() == pytest.approx(expected, rel=0.12)


class TiedMeans(keras.Model):
    def __init__(self, chains):
        super().__init__()
        start = keras.initializers.RandomNormal(stddev=1.0)
        self.first = self.add_weight(shape=(chains,), initializer=start, name="first")
        self.second = self.add_weight(shape=(chains,), initializer=start, name="second")
        self.built = True

    def call(self, x):
        return x[..., None] + keras.ops.stack([self.first, self.first + self.second], axis=-1)


class EvenMixture(bdl.likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfd.MixtureSameFamily(tfd.Categorical([0.0, 0.0]), tfd.Normal(outputs, 2**0.5))


@only_tensorflow
def test_tied_means_against_quadrature():
    rng = np.random.default_rng(1)
    points = rng.integers(2, size=100) + 2**0.5 * rng.normal(size=100)
    first, second = np.meshgrid(np.linspace(-3, 4, 200), np.linspace(-5, 5, 200))
    offsets = points[:, None, None] - first
    log_density = np.logaddexp(-(offsets**2) / 4, -((offsets - second) ** 2) / 4).sum(axis=0)
    mass = np.exp(log_density - log_density.max() - first**2 / 20 - second**2 / 2)

    chains = 150
    prior = {"first": bdl.priors.Normal(10**0.5), "second": bdl.priors.Normal(1.0)}
    posterior = sample(
        TiedMeans(chains),
        SGHMC(bdl.schedules.Polynomial(0.1, offset=1000), num_data=100, prior=prior),
        EvenMixture(),
        bdl.batches(np.zeros((100, 1)), np.tile(points[:, None], chains), batch_size=50).repeat(),
        steps=4000,
        every=50,
        burn_in=500,
        jit_compile=True,
    ).reweight("step_size")
    draws = [problems.weight_draws(posterior, index) for index in (0, 1)]
    for statistic, tolerance in [
        (lambda a, b: b > 0, 0.03),  # The modes' shares.
        (lambda a, b: np.abs(b) < 0.3, 0.015),  # The saddle between them.
        (lambda a, b: a, 0.03),
        (lambda a, b: b**2, 0.05),
        (lambda a, b: (a + b / 2 - points.mean()) ** 2, 0.003),  # Across the ridge.
    ]:
        estimate = posterior.weights @ statistic(*draws).mean(axis=1)
        exact = np.average(statistic(first, second), weights=mass)
        assert estimate == pytest.approx(exact, abs=tolerance)


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (bdl.priors.Normal(0.5), stats.norm(0, 0.5)),
        (bdl.priors.Laplace(0.5), stats.laplace(0, 0.5)),
        (bdl.priors.StudentT(0.5, df=5), stats.t(5, 0, 0.5)),
    ],
)
def test_embedding_rows_that_the_data_never_touches_follow_the_prior(prior, reference):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5000, 1)])
    data = bdl.batches([0, 0], [1.0, 1.0], batch_size=2).repeat()
    optimizer = SGHMC(0.002, num_data=2, prior=prior)
    posterior = sample(model, optimizer, bdl.likelihoods.Normal(1), data, steps=1000, every=1000)
    assert stats.kstest(posterior.get_weights(0)[0][1:, 0], reference.cdf).pvalue > 0.001


def test_a_regularizer_serves_as_the_prior():
    """A penalty c |w|^2 is a prior of precision 2 c N."""
    layer = keras.layers.Dense(5000, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.25))
    data = zeros(1, 5000)
    model, optimizer = keras.Sequential([layer]), SGLD(0.04, num_data=8, prior=None)
    posterior = sample(model, optimizer, bdl.likelihoods.Normal(1), data, steps=400, every=400)
    assert np.var(posterior.get_weights(0)[0]) == pytest.approx(0.25, rel=0.07)
