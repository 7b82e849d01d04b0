"""Counts, extra zeros, positive, ordered, correlated and censored targets, against SciPy."""

import functools

import keras
import numpy as np
import pytest
from scipy import special, stats

import tfp_bdl as bdl
from tests import backends
from tests.backends import ON_JAX, tf
from tfp_bdl import Prediction, metrics
from tfp_bdl.likelihoods import (
    Categorical,
    Censored,
    Laplace,
    LogNormal,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Ordinal,
    Poisson,
    StudentT,
    Tempered,
    ZeroInflated,
)

rng = np.random.default_rng(0)
LEVELS = np.array([1e-6, 0.05, 0.5, 0.95, 1 - 1e-6])[:, np.newaxis, np.newaxis]


def raw(scale):
    return scale + np.log(-np.expm1(-scale))


def grid(*axes):
    """A column for each axis, and a row for each combination."""
    return [each.reshape(-1, 1) for each in np.meshgrid(*axes)]


def negative_binomial(mean, dispersion):
    return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))


def value_and_gradient(likelihood, y, outputs, *, xla=False):
    if ON_JAX:
        score = functools.partial(likelihood.log_prob, y)
        value = np.asarray(score(keras.ops.convert_to_tensor(outputs)))
        return value, backends.gradient(score, outputs)

    def run(outputs):
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            value = likelihood.log_prob(y, outputs)
        return value, tape.gradient(value, outputs)

    run = tf.function(run, jit_compile=True, autograph=False) if xla else run
    return [each.numpy() for each in run(tf.constant(outputs))]


def test_the_negative_binomial_from_tiny_means_and_dispersions_to_huge_ones():
    mean, dispersion = grid(np.geomspace(1e-4, 1e6, 11), np.geomspace(1e-7, 300, 12))
    outputs, exact = np.hstack([np.log(mean), raw(dispersion)]), negative_binomial(mean, dispersion)
    prediction = Prediction([outputs], NegativeBinomial())
    np.testing.assert_allclose(prediction.mean(), mean)
    np.testing.assert_allclose(prediction.aleatoric(), mean + dispersion * mean**2)
    np.testing.assert_allclose(prediction.quantile(LEVELS.ravel()), exact.ppf(LEVELS), rtol=1e-5)
    y = exact.ppf(LEVELS[::2])
    for each in y:
        np.testing.assert_allclose(prediction.log_prob(each), exact.logpmf(each)[:, 0], 1e-5, 1e-8)
    tiled, spread = np.float32([outputs] * len(y)), 1 + dispersion * mean
    single, slope = value_and_gradient(NegativeBinomial(), y, tiled, xla=True)
    np.testing.assert_allclose(single, exact.logpmf(y), rtol=2e-3, atol=1e-4)
    errors = (slope[..., :1] - (y - mean) / spread) / np.sqrt(1 + mean / spread)
    np.testing.assert_allclose(errors, 0, atol=0.02)


def test_the_log_normal_answers_in_the_targets_units():
    location, scale = grid([-30.0, 0, 2, 40], [1e-4, 0.3, 5])
    prediction = Prediction([np.hstack([location, raw(scale)])], LogNormal())
    exact = stats.lognorm(scale, scale=np.exp(location))
    np.testing.assert_allclose(prediction.mean(), exact.mean())
    np.testing.assert_allclose(prediction.stddev(), exact.std(), rtol=1e-6)
    np.testing.assert_allclose(prediction.quantile(LEVELS.ravel()), exact.ppf(LEVELS), rtol=1e-6)
    y = exact.ppf(1e-9)
    np.testing.assert_allclose(prediction.log_prob(y), exact.logpdf(y)[:, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("inner", "reference"),
    [
        (Poisson(), stats.poisson),
        (NegativeBinomial(0.7), lambda mean: negative_binomial(mean, 0.7)),
        (LogNormal(2.0), lambda median: stats.lognorm(2.0, scale=median)),
        (Normal(3.0), lambda location: stats.norm(np.log(location), 3.0)),
    ],
    ids=["Poisson", "NegativeBinomial", "LogNormal", "Normal"],
)
def test_extra_zeros(inner, reference):
    size, logit = grid([1e-3, 3.0, 2000.0], [-80.0, -1.0, 2.0, 80.0])
    rest, extra, share = reference(size), special.expit(logit), special.expit(-logit)
    prediction = Prediction([np.hstack([np.log(size), logit])], ZeroInflated(inner))
    np.testing.assert_allclose(prediction.mean(), share * rest.mean())
    variance = share * (rest.var() + extra * rest.mean() ** 2)
    np.testing.assert_allclose(prediction.aleatoric(), variance)
    is_count, y = hasattr(rest.dist, "pmf"), np.ceil(rest.ppf(0.9)) + 11
    at_zero = np.logaddexp(np.log(extra), np.log(share) + rest.logpmf(0)) if is_count else None
    expected = np.log(extra) if at_zero is None else at_zero
    np.testing.assert_allclose(prediction.log_prob(0 * y), expected[:, 0], atol=1e-12)
    expected = np.log(share) + (rest.logpmf(y) if is_count else rest.logpdf(y))
    np.testing.assert_allclose(prediction.log_prob(y), expected[:, 0])
    np.testing.assert_allclose(prediction.distribution.log_prob(y), expected[:, 0], rtol=1e-6)
    below, above = rest.ppf(LEVELS / share), rest.ppf((LEVELS - extra) / share)
    exact = np.where(below < 0, below, np.where(above > 0, above, 0))
    np.testing.assert_allclose(prediction.quantile(LEVELS.ravel()), exact, rtol=1e-5)


def test_an_ordinal_is_a_classifier_with_cumulative_logits():
    score, cutpoints = np.array([[-200.0], [-1], [0.3], [200]]), np.array([-1.0, -0.999, 2.0])
    exact = np.diff(special.expit(cutpoints - score), prepend=0, append=1)
    learned = np.hstack([score, np.tile([cutpoints[0], *raw(np.diff(cutpoints))], (4, 1))])
    for likelihood, outputs in ((Ordinal(cutpoints), score), (Ordinal(), learned)):
        prediction = Prediction([outputs], likelihood)
        np.testing.assert_allclose(prediction.mean(), exact, atol=1e-12)
        np.testing.assert_allclose(prediction.aleatoric(), stats.entropy(exact, axis=1), atol=1e-12)
        for labels in ([3, 1, 2, 0], np.eye(4)[[3, 1, 2, 0]]):
            expected = [-202, np.log(exact[1, 1]), np.log(exact[2, 2]), -201]
            np.testing.assert_allclose(prediction.log_prob(labels), expected)
    flatter, roots = Prediction([learned], Tempered(Ordinal(), 2.0)).mean(), np.sqrt(exact)
    np.testing.assert_allclose(flatter, roots / roots.sum(1, keepdims=True), atol=1e-12)
    two = Prediction([[[0.5, 2.0]]], Ordinal()).mean()
    np.testing.assert_allclose(two, [special.expit([1.5, -1.5])])


def test_the_multivariate_normal_is_joint_and_its_intervals_are_marginal():
    factor = np.array([[1e-3, 0, 0], [0.8, 0.6, 0], [-50.0, 2.0, 30.0]])
    means, covariance = rng.normal(size=(5, 3)), factor @ factor.T
    entries = [*raw(np.diag(factor)), 0.8, -50, 2]
    y, scales = means + rng.normal(size=(5, 3)) @ factor.T, np.sqrt(np.diag(covariance))
    learned = np.hstack([means, np.tile(entries, (5, 1))])
    is_seen = np.array([[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0]], bool)
    correlations = covariance / np.outer(scales, scales)
    parts = [
        stats.multivariate_normal.logpdf(z[s], cov=correlations[s][:, s]) - np.log(scales[s]).sum()
        for z, s in zip((y - means) / scales, is_seen[:-1], strict=False)
    ]
    for likelihood, outputs in (
        (MultivariateNormal(), learned),
        (MultivariateNormal(covariance), means),
    ):
        prediction = Prediction([outputs], likelihood)
        np.testing.assert_allclose(prediction.log_prob(y)[0], parts[0], rtol=1e-6)
        np.testing.assert_allclose(prediction.stddev(), np.tile(scales, (5, 1)))
        np.testing.assert_allclose(
            prediction.interval(0.9), stats.norm.interval(0.9, means, scales)
        )
        loss = likelihood(np.where(is_seen, y, np.nan), outputs, is_seen)
        np.testing.assert_allclose(-5 * loss, sum(parts), rtol=1e-6)
    samples = prediction.sample(4000, seed=0)[:, 0]
    np.testing.assert_allclose(np.corrcoef(samples.T), correlations, atol=0.04)


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (Normal(2.0), [1.0]),
        (Laplace(2.0), [1.0]),
        (StudentT(2.0, df=9), [1.0]),
        (LogNormal(0.4), [1.0]),
        (Poisson(), [2.0]),
        (NegativeBinomial(0.3), [2.0]),
        (ZeroInflated(Poisson()), [2.0, -1.0]),
        (MultivariateNormal([[4.0, -1.0], [-1.0, 0.5]]), [1.0, 3.0]),
        (bdl.likelihoods.Bernoulli(), [1.0]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_samples_have_the_predicted_mean_and_spread(likelihood, outputs):
    prediction = Prediction([[outputs]], likelihood)
    samples, mean = prediction.sample(40_000, seed=0), prediction.mean()
    spread = np.sqrt(mean - mean**2) if samples.dtype.kind in "ib" else prediction.stddev()
    np.testing.assert_allclose((samples.mean(axis=0) - mean) / spread, 0, atol=0.02)
    np.testing.assert_allclose(samples.std(axis=0), spread, rtol=0.025)


CENSORED = {
    "Normal": (Normal(2.0), lambda o: stats.norm(o, 2.0)),
    "Laplace": (Laplace(2.0), lambda o: stats.laplace(o, 2.0)),
    "StudentT": (StudentT(2.0, df=3), lambda o: stats.t(3, o, 2.0)),
    "LogNormal": (LogNormal(0.5), lambda o: stats.lognorm(0.5, scale=np.exp(o))),
    "Poisson": (Poisson(), lambda o: stats.poisson(np.exp(o))),
    "NegativeBinomial": (NegativeBinomial(4.0), lambda o: negative_binomial(np.exp(o), 4.0)),
    "tempered": (Tempered(Normal(1.0), 4.0), lambda o: stats.norm(o, 2.0)),
}


@pytest.mark.parametrize("family", CENSORED)
def test_a_censored_target_counts_as_the_mass_above_it(family):
    inner, reference = CENSORED[family]
    outputs, value = grid([-2.0, 0.0, 1.5, 6.0], [-1.0, 0.0, 2.5, 7.0, 40.0])
    y, likelihood = np.hstack([value, 0 * value]), Censored(inner)
    ahead, exact, behind = (reference(outputs + h).logsf(value) for h in (1e-5, 0, -1e-5))
    for dtype, tolerance in ((np.float64, 1e-6), (np.float32, 2e-4))[ON_JAX:]:
        found, slope = value_and_gradient(likelihood, y, dtype(outputs), xla=dtype is np.float32)
        np.testing.assert_allclose(found, exact, tolerance, tolerance)
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-5, 10 * tolerance, 10 * tolerance)
    seen = np.array([[3.0, 1.0]])
    assert likelihood(seen, [[1.0]]) == inner([3.0], [[1.0]])
    # Where a survival function underflows, its logarithm must still pull the right way.
    found, slope = value_and_gradient(likelihood, [[5000.0, 0.0]], np.float32([[-20.0]]))
    assert -np.inf < found < -20 and 0 < slope < np.inf


def test_censored_targets_have_only_a_log_likelihood_but_uncensored_values_have_all_scores():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=Censored(Normal(1.0)))
    x, y = np.zeros((2, 1)), np.array([[0.0, 0], [2.0, 1]])
    expected = (np.log(2) - stats.norm.logpdf(2)) / 2
    assert posterior.evaluate(x, y) == {"nll": pytest.approx(expected)}
    assert metrics.interval_coverage(posterior.predict(x), y[:, 0]) == 0.5
    with pytest.raises(ValueError, match="biased sample"):
        metrics.rmse(posterior.predict(x), y)
    with pytest.raises(ValueError, match="neither censored"):
        bdl.laplace(model, x, y, likelihood=posterior.likelihood)


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (lambda t: NegativeBinomial(0.2 * t), 1),
        (lambda t: LogNormal(0.2 * t**0.5), 1),
        (lambda t: ZeroInflated(NegativeBinomial(0.2 * t)), 2),
        (lambda t: MultivariateNormal(t * np.array([[1, 0.5], [0.5, 1]])), 2),
        (lambda t: Censored(Normal(t**0.5)), 1),
    ],
)
def test_temperature_scaling_finds_the_wider_noise_and_is_saved(make, width, tmp_path):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Identity()])
    x = np.random.default_rng(0).normal(1, 1, size=(3000, width))
    y = Prediction([x], make(3.0)).sample(1, seed=0)[0]
    if isinstance(make(1.0), Censored):
        y = np.hstack([np.minimum(y, 1.5), y < 1.5])
    posterior = bdl.Posterior.from_model(model, num_draws=1, likelihood=make(1.0))
    bdl.diagnostics.scale_temperature(posterior, x, y).save(tmp_path)
    scaled = bdl.Posterior.load(tmp_path)
    assert scaled.likelihood.temperature == pytest.approx(3, rel=0.12)
    same = Prediction([np.float32(x)], make(scaled.likelihood.temperature))
    np.testing.assert_allclose(scaled.predict(x).aleatoric(), same.aleatoric(), rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "y", "outputs", "message"),
    [
        (LogNormal, [0.0], [[0.0, 0]], "positive; `ZeroInflated`"),
        (NegativeBinomial, [0.5], [[0.0, 0]], "counts"),
        (NegativeBinomial, [1], [[0.0]], "raw dispersions"),
        (lambda: ZeroInflated(Poisson()), [1], [[0.0]], "logit of an extra zero"),
        (lambda: ZeroInflated(LogNormal(1)), [-1], [[0.0, 0]], "positive"),
        (lambda: ZeroInflated(Categorical()), [1], [[0.0, 0, 0]], "real numbers or counts"),
        (lambda: ZeroInflated(Censored(Poisson())), [1], [[0.0, 0]], "neither censored"),
        (lambda: Censored(MultivariateNormal()), [[1, 1]], [[0.0, 0]], "each scored alone"),
        (lambda: Censored(Normal(1)), [1, 0], [[0.0], [0]], "is_observed"),
        (lambda: Censored(Normal(1)), [[1, 2.5]], [[0.0]], "`is_observed` 0 or 1"),
        (lambda: Censored(Normal(1)), [[np.inf, 0]], [[0.0]], "finite"),
        (lambda: Tempered(Poisson(), 2), [1], [[0.0]], "but a Poisson"),
        (Ordinal, [3], [[0.0, 0, 0]], r"\[0, 3\)"),
        (Ordinal, [0], [[0.0]], "LearnedOutputs"),
        (lambda: Ordinal([1, 0]), [0], [[0.0]], "rising"),
        (MultivariateNormal, [[0, 0]], [[0.0] * 4], "2, 5, 9"),
        (lambda: MultivariateNormal([[1, 2], [2, 1]]), [[0, 0]], [[0.0, 0]], "positive definite"),
    ],
)
def test_bad_input(make, y, outputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()(y, outputs)
