import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from tests.backends import tf, tfd
from tfp_bdl import Prediction, likelihoods

rng = np.random.default_rng(0)
OUTPUTS = rng.normal(size=(3, 5, 4)) * 2
WEIGHTS = np.array([0.5, 0.3, 0.2])


def average(values):
    return np.tensordot(WEIGHTS, values, 1)


def test_a_classifier_mixes_probabilities_not_logits():
    prediction = Prediction(OUTPUTS, likelihoods.Categorical(), weights=WEIGHTS * 7)
    probabilities, y = special.softmax(OUTPUTS, -1), np.array([0, 1, 2, 3, 0])
    mean, expected_entropy = average(probabilities), average(stats.entropy(probabilities, axis=-1))
    np.testing.assert_allclose(prediction.mean(), mean)
    np.testing.assert_allclose(prediction.log_prob(y), np.log(mean[range(5), y]))
    np.testing.assert_allclose(prediction.distribution.log_prob(y), prediction.log_prob(y))
    np.testing.assert_allclose(prediction.aleatoric(), expected_entropy)
    np.testing.assert_allclose(
        prediction.epistemic(), stats.entropy(mean, axis=-1) - expected_entropy
    )
    np.testing.assert_allclose(prediction.stddev() ** 2, average(probabilities**2) - mean**2)
    ends = np.quantile(probabilities, [0.25, 0.75], axis=0, weights=WEIGHTS, method="inverted_cdf")
    np.testing.assert_allclose(prediction.interval(0.5), ends)


def test_regression_is_joint_over_outputs_and_its_variances_add_up():
    prediction = Prediction(OUTPUTS, likelihoods.Normal(), weights=WEIGHTS)
    means, scales, y = OUTPUTS[..., :2], np.logaddexp(0, OUTPUTS[..., 2:]), OUTPUTS[0, :, 1:3]
    joint = np.log(average(stats.norm.pdf(y, means, scales).prod(-1)))
    np.testing.assert_allclose(prediction.log_prob(y), joint)
    np.testing.assert_allclose(prediction.distribution.log_prob(y), joint)
    np.testing.assert_allclose(prediction.aleatoric(), average(scales**2))
    np.testing.assert_allclose(prediction.epistemic(), average(means**2) - average(means) ** 2)
    np.testing.assert_allclose(prediction.stddev(), prediction.distribution.stddev())


def test_multi_label_uncertainty_is_per_label():
    prediction = Prediction(OUTPUTS, likelihoods.Bernoulli(), weights=WEIGHTS)
    total = stats.bernoulli.entropy(average(special.expit(OUTPUTS)))
    np.testing.assert_allclose(prediction.epistemic() + prediction.aleatoric(), total)


@settings(max_examples=8)
@given(st.floats(0.01, 0.999), st.floats(0.05, 5))
def test_intervals_are_the_mixtures_quantiles(level, scale):
    lower, upper = Prediction(OUTPUTS, likelihoods.Laplace(scale), weights=WEIGHTS).interval(level)
    for end, mass in ((lower, (1 - level) / 2), (upper, (1 + level) / 2)):
        np.testing.assert_allclose(average(stats.laplace.cdf(end, OUTPUTS, scale)), mass, atol=1e-6)


def test_intervals_of_counts_are_whole_numbers():
    prediction = Prediction(OUTPUTS[:1].astype("float32"), likelihoods.Poisson())
    np.testing.assert_array_equal(
        prediction.interval(0.9), stats.poisson.interval(0.9, np.exp(OUTPUTS[0]))
    )


def test_intervals_need_no_moments():
    class Cauchy(likelihoods.Likelihood):
        def distribution(self, outputs):
            return tfd.Cauchy(outputs[:, 0], 1.0)

    found = Prediction(OUTPUTS[:1], Cauchy()).interval(0.9)
    np.testing.assert_allclose(found, stats.cauchy.interval(0.9, OUTPUTS[0, :, 0]), atol=1e-6)


@pytest.mark.parametrize("centre", [0, 1000])
def test_the_search_for_quantiles_stops_at_the_rounding_of_a_users_cdf(centre):
    calls = []

    class Counted(tfd.Normal):
        def _cdf(self, x):
            calls.append(x)
            return super()._cdf(x)

    likelihood = likelihoods.Likelihood()
    likelihood.distribution = lambda outputs: Counted(outputs, 1.0)
    outputs = np.float32(centre + OUTPUTS / 4)
    high = Prediction(outputs, likelihood, weights=WEIGHTS).quantile(0.99)
    np.testing.assert_allclose(average(stats.norm.sf(high, outputs)), 0.01, rtol=3e-4)
    assert len(calls) < 16  # Bisection takes over 50.


def test_a_confident_mistake_has_a_finite_log_probability():
    prediction = Prediction(np.float32([[[0, 500]], [[0, 600]]]), likelihoods.Categorical())
    np.testing.assert_allclose(prediction.log_prob([0]), [-500 - np.log(2)])
    assert 0 <= prediction.epistemic() < 1e-200


@pytest.mark.parametrize("weights", [[1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="`weights` must be 3 finite numbers"):
        Prediction(OUTPUTS, likelihoods.Categorical(), weights=weights)


FAMILIES = {
    "Normal": (likelihoods.Normal(), lambda a, b: stats.norm(a, b)),
    "Laplace": (likelihoods.Laplace(), lambda a, b: stats.laplace(a, b)),
    "StudentT": (likelihoods.StudentT(df=2.2), lambda a, b: stats.t(2.2, a, b)),
    "nearly normal": (likelihoods.StudentT(df=1e5), lambda a, b: stats.t(1e5, a, b)),
    "tempered": (
        likelihoods.Tempered(likelihoods.Normal(), 4.0),
        lambda a, b: stats.norm(a, 2 * b),
    ),
}
LEVELS = np.array([1e-9, 1e-3, 0.05, 0.5, 0.7, 1 - 1e-9])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_formulas_are_scipys_and_tfps_far_into_the_tails(family):
    likelihood, reference = FAMILIES[family]
    outputs = OUTPUTS * [1, 100, 1, 3]
    exact = reference(outputs[..., :2], np.logaddexp(0, outputs[..., 2:]))
    one, y = Prediction(outputs[:1], likelihood), exact.ppf(1e-4)[0]
    for density in (exact.logpdf(y)[0], likelihood.distribution(outputs[0]).log_prob(y)):
        np.testing.assert_allclose(one.log_prob(y), np.sum(density, -1), rtol=1e-6)
    np.testing.assert_allclose(one.mean(), exact.mean()[0])
    np.testing.assert_allclose(one.stddev(), exact.std()[0], rtol=1e-6)
    found = Prediction(outputs, likelihood, weights=WEIGHTS).quantile(LEVELS)
    for level, quantile in zip(LEVELS, found, strict=True):
        tail = exact.cdf(quantile) if level < 0.5 else exact.sf(quantile)
        np.testing.assert_allclose(average(tail), min(level, 1 - level), rtol=1e-4)


def test_poissons_formulas_from_tiny_rates_to_huge_ones():
    rates = np.geomspace(1e-6, 1e5, 60)[:, np.newaxis]
    prediction, exact = Prediction(np.log([rates]), likelihoods.Poisson()), stats.poisson(rates)
    np.testing.assert_array_equal(prediction.quantile(LEVELS), exact.ppf(LEVELS[:, None, None]))
    for y in (exact.ppf(0.999), np.zeros_like(rates)):
        np.testing.assert_allclose(prediction.log_prob(y), exact.logpmf(y)[:, 0], rtol=1e-8)
    np.testing.assert_allclose(prediction.stddev(), exact.std())


def test_quantiles_have_the_axes_of_q_and_refuse_a_percentage():
    prediction = Prediction(OUTPUTS, likelihoods.Categorical())
    assert prediction.quantile(0.5).shape == (5, 4)
    assert prediction.quantile([[0.1, 0.5]]).shape == (1, 2, 5, 4)
    np.testing.assert_allclose(prediction.quantile(0.5), np.median(special.softmax(OUTPUTS, -1), 0))
    with pytest.raises(ValueError, match="`q` must be"):
        prediction.quantile(50)


def test_one_draw_serves_all_the_examples_of_a_sample():
    outputs = np.float32([[[-5], [-5]], [[5], [5]]])
    prediction = Prediction(outputs, likelihoods.Normal(0.5), weights=[1, 3])
    samples = prediction.sample(4000, seed=0)[..., 0]
    side = np.sign(samples)
    assert (side[:, 0] == side[:, 1]).all() and np.mean(side > 0) == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(np.cov((samples - 5 * side).T), 0.25 * np.eye(2), atol=0.02)
    np.testing.assert_array_equal(prediction.sample(4000, seed=0)[..., 0], samples)


def test_a_classifiers_samples_are_labels():
    prediction = Prediction(OUTPUTS, likelihoods.Categorical(), weights=WEIGHTS)
    shares = np.eye(4)[prediction.sample(4000, seed=0)].mean(axis=0)
    np.testing.assert_allclose(shares, prediction.mean(), atol=0.03)


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda a: tfd.LogNormal(a, 1.0), lambda a: stats.lognorm(1, scale=np.exp(a))),
        (lambda a: tfd.Weibull(2.0, np.exp(a)), lambda a: stats.weibull_min(2, scale=np.exp(a))),
    ],
)
def test_a_users_distribution_is_not_asked_beyond_its_support(make, exact):
    likelihood = likelihoods.Likelihood()
    likelihood.distribution = make
    low = Prediction(np.float32(OUTPUTS), likelihood, weights=WEIGHTS).quantile(0.05)
    np.testing.assert_allclose(average(exact(OUTPUTS).cdf(low)), 0.05, rtol=1e-4)


def test_a_scale_that_is_set_later_may_be_an_array_or_a_variable():
    prediction = Prediction(np.zeros((2, 3, 2), "float32"), likelihoods.Normal(1.0))
    for scale in (2.0, np.float32([1, 2]), tf.Variable([3.0, 1.0])):
        prediction.likelihood.scale = scale
        np.testing.assert_allclose(prediction.stddev(), np.broadcast_to(scale, (3, 2)))


@pytest.mark.parametrize("likelihood", [likelihoods.Normal(), likelihoods.Categorical()])
def test_examples_are_not_taken_for_the_last_axis(likelihood):
    with pytest.raises(ValueError, match=r"outputs\.shape"):
        Prediction(np.ones((2, 4)), likelihood).mean()


def test_the_repr_gives_the_task_and_the_sizes():
    prediction = Prediction(OUTPUTS, likelihoods.Normal())
    assert repr(prediction) == "Prediction(task='regression', draws=3, examples=5)"


@pytest.mark.parametrize(
    "rows", [-1, np.int64(2), slice(3, 0, -2), [4, 0, 4], range(2), np.arange(5) % 2 == 0]
)
def test_some_examples_have_the_summaries_that_they_had_among_all(rows):
    steps, mask = OUTPUTS.reshape(3, 5, 2, 2), (OUTPUTS[0, :, :2] > 0).tolist()
    whole = Prediction(steps, likelihoods.Normal(), weights=WEIGHTS, mask=mask)
    kept, y = np.atleast_1d(np.arange(5)[rows]), np.ones((5, 2))
    assert (len(whole), len(whole[rows])) == (5, len(kept))
    np.testing.assert_allclose(whole[rows].stddev(), whole.stddev()[kept])
    np.testing.assert_allclose(whole[rows].log_prob(y[kept]), whole.log_prob(y)[kept])


def test_a_pandas_mask_is_read_by_position():
    series = pytest.importorskip("pandas").Series([3, 9, 1, 8, 2], index=[4, 3, 2, 1, 0])
    prediction = Prediction(OUTPUTS, likelihoods.Categorical())
    for mask in (series > 2, (series > 2).astype("boolean")):
        np.testing.assert_array_equal(prediction[mask].outputs, OUTPUTS[:, [0, 1, 3]])


@pytest.mark.parametrize(
    ("rows", "error"),
    [
        *((rows, IndexError) for rows in (5, [0, -6], [True, False])),
        *((rows, ValueError) for rows in ([], slice(2, 2), [False] * 5)),
        *((rows, TypeError) for rows in ("mean", 1.0, True, None, (0, 1), [[0]])),
    ],
)
def test_bad_rows(rows, error):
    with pytest.raises(error):
        Prediction(OUTPUTS, likelihoods.Normal())[rows]


def test_a_prediction_is_not_taken_for_a_list():
    prediction = Prediction(OUTPUTS[:, :2], likelihoods.Normal())
    assert prediction and keras.tree.flatten([prediction]) == [prediction]
    assert np.array([prediction, prediction]).tolist() == [prediction, prediction]
    with pytest.raises(TypeError, match="not iterable"):
        _, _ = prediction
    with pytest.raises(TypeError, match="not an array"):
        np.asarray(prediction, float)
