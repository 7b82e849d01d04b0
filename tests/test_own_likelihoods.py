"""A user's likelihood is honoured everywhere, or refused with what it lacks."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats
from tensorflow_probability import bijectors as tfb
from tensorflow_probability import distributions as tfd

import tfp_bdl as bdl
from tfp_bdl import Prediction, likelihoods, metrics


def own(make):
    likelihood = likelihoods.Likelihood()
    likelihood.distribution = make
    return likelihood


def passing_on(width, likelihood):
    model = keras.Sequential([keras.Input((width,)), keras.layers.Identity()])
    return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)


def with_zeros(o, rest):
    which = tfd.Categorical(probs=tf.ones_like(o) * [0.3, 0.7])
    return tfd.Mixture(which, [tfd.Deterministic(0 * o[..., 0]), rest])


class Unlisted(tfd.Distribution):
    """Counts that do not say so, with a CDF that rises between them."""

    def __init__(self, rate):
        self.rate = rate
        super().__init__(rate.dtype, tfd.NOT_REPARAMETERIZED, False, True, dict(locals()))

    def _batch_shape(self):
        return self.rate.shape

    def _batch_shape_tensor(self):
        return tf.shape(self.rate)

    def _event_shape(self):
        return tf.TensorShape([])

    def _log_prob(self, x):
        return tfd.Poisson(self.rate).log_prob(x)

    def _cdf(self, x):
        return tfd.Poisson(self.rate).cdf(x)

    def _sample_n(self, n, seed=None):
        return tfd.Poisson(self.rate).sample(n, seed=seed)


TRIL = [[1.0, 0.0], [1.2, 1.6]]
TOP = (0.95 - 0.3) / 0.7


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda o: with_zeros(o, tfd.Poisson(o[..., 0])), (0, stats.poisson.ppf(TOP, 3))),
        (
            lambda o: with_zeros(o, tfd.LogNormal(o[..., 0], 1.0)),
            (0, stats.lognorm.ppf(TOP, 1, scale=np.exp(3))),
        ),
        (lambda o: tfd.Gamma(o / 60, 1.0), stats.gamma.interval(0.9, 0.05)),
        (lambda o: Unlisted(4 * o), stats.poisson.interval(0.9, 12)),
        (lambda o: tfb.Scale(-0.5)(tfd.Poisson(o)), -0.5 * stats.poisson.ppf([0.95, 0.05], 3)),
        (lambda o: tfd.FiniteDiscrete([0.1, 0.7, 2.5], logits=o * [0, 0, -3]), (0.1, 0.7)),
        (lambda o: tfd.Zipf(o, force_probs_to_zero_outside_support=True), (1, 3)),
        (
            lambda o: tfd.MultivariateNormalTriL(o * [1, 1], TRIL),
            stats.norm.interval(0.9, 3, [1, 2]),
        ),
        (
            lambda o: tfb.Exp()(tfd.MultivariateNormalTriL(o * [1, 1], TRIL)),
            np.exp(stats.norm.interval(0.9, 3, [1, 2])),
        ),
        (lambda o: tfd.Dirichlet(o * [1, 2]), stats.beta.interval(0.9, [3, 6], [6, 3])),
        (
            lambda o: tfd.MixtureSameFamily(
                tfd.Categorical(o * [0, 0]),
                tfd.MultivariateNormalDiag(o[..., None] * [[-9.0, 0.0], [9.0, 0.0]]),
            ),
            np.outer([-1, 1], [27 + special.ndtri(0.9), special.ndtri(0.95)]),
        ),
    ],
)
def test_an_interval_is_exact_and_holds_the_share_that_is_reported(make, exact):
    posterior, x = passing_on(1, own(make)), np.full((400, 1), 3.0, "float32")
    prediction = posterior.predict(x)
    low, high = prediction.interval(0.9)
    np.testing.assert_allclose(np.ravel([low[0], high[0]]), np.ravel(exact), rtol=3e-5)
    y = prediction.sample(1, seed=0)[0]
    share = np.mean((low <= y) & (y <= high))
    assert share > 0.86
    assert metrics.interval_coverage(prediction, y) == pytest.approx(share)
    assert posterior.evaluate(x, y)["coverage_90"] == pytest.approx(share)


def test_a_users_counts_are_served_as_whole_numbers():
    posterior = passing_on(1, own(lambda o: with_zeros(o, tfd.Poisson(o[..., 0]))))
    answer = posterior.as_model()(np.float32([[3.0]]))
    assert (answer["low"], answer["high"]) == (0, 6)


def test_an_ordered_logistic_is_a_classifier():
    likelihood = own(lambda o: tfd.OrderedLogistic([-1.0, 1.0], o[..., 0]))
    scores = passing_on(1, likelihood).evaluate([[0.0], [3.0]], [1, 2])
    expected = passing_on(1, likelihoods.Ordinal([-1, 1])).evaluate([[0.0], [3.0]], [1, 2])
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "ask", "method"),
    [
        (lambda o: tfd.Skellam(o, o), lambda p: p.interval(), "`_cdf`"),
        (Unlisted, lambda p: p.mean(), "`_mean`"),
        (
            lambda o: tfd.VonMisesFisher(o * [0.6, 0.8], 1.0),
            lambda p: p.interval(),
            r"marginals\(\)",
        ),
    ],
)
def test_what_a_distribution_lacks_is_named(make, ask, method):
    with pytest.raises(NotImplementedError, match=method):
        ask(Prediction(np.ones((1, 2, 1), "float32"), own(make)))


def test_the_wrappers_take_a_users_distribution():
    weibull, outputs = own(lambda o: tfd.Weibull(2.0, o[..., 0])), np.float32([[2.0, 0.0]] * 2)
    exact = stats.weibull_min(2, scale=2)
    found = likelihoods.Censored(weibull).log_prob([[3, 0], [3, 1]], outputs)
    np.testing.assert_allclose(found, [exact.logsf(3), exact.logpdf(3)], rtol=1e-6)
    prediction = Prediction([outputs], likelihoods.ZeroInflated(weibull))
    np.testing.assert_allclose(np.exp(prediction.log_prob([0, 3])), [0.5, exact.pdf(3) / 2], 1e-6)
    np.testing.assert_allclose(np.array(prediction.interval())[:, 0], [0, exact.ppf(0.9)], 1e-5)


class ByLogProb(likelihoods.Likelihood):
    def distribution(self, outputs):
        return tfd.Normal(outputs[..., 0], 1.0)

    def log_prob(self, y, outputs):
        normal, value = self.distribution(outputs), y[..., 0]
        return tf.where(y[..., 1] > 0, normal.log_prob(value), normal.log_survival_function(value))


class ByCall(likelihoods.Likelihood):
    distribution = ByLogProb.distribution

    def call(self, y, outputs):
        return -ByLogProb.log_prob(self, y, outputs)


class Bare(likelihoods.Likelihood):
    def log_prob(self, y, outputs):
        return ByLogProb().log_prob(y, outputs)


@pytest.mark.parametrize("kind", [ByLogProb, ByCall, Bare])
def test_an_override_serves_the_loss_the_scores_the_kernels_and_the_diagnostics(kind):
    x = np.float32([[1.0], [2.0], [3.0]])
    y, weights = np.float32([[0.5, 1], [np.nan, np.nan], [1.0, 0]]), np.float32([1, 0, 2])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    states = [np.linspace(0.2, 0.9, 8, dtype="float32").reshape(8, 1, 1)]

    def results(likelihood):
        target = bdl.mcmc.ModelTarget(model, likelihood=likelihood, num_data=3)
        posterior = bdl.Posterior.from_chain(model, states, likelihood=likelihood)
        with tf.GradientTape() as tape:
            loss = likelihood(y, model(x), weights)
        data = bdl.diagnostics.to_arviz(posterior, x, y, sample_weight=weights)
        return [
            loss,
            tape.gradient(loss, model.weights),
            target.log_likelihood_fn([states[0][0]], (x, y, weights)),
            posterior.evaluate(x, y, sample_weight=weights)["nll"],
            data.log_likelihood["y"].values,
            bdl.diagnostics.summary(posterior, x).statistics["r_hat"],
        ]

    expected = results(likelihoods.Censored(likelihoods.Normal(1.0)))
    for found, value in zip(results(kind()), expected, strict=True):
        np.testing.assert_allclose(found, value, rtol=1e-5)


def test_an_override_is_tempered_through_its_distribution_or_refused():
    y, outputs = [[0.5, 1], [1.0, 0]], np.float32([[1.0], [2.0]])
    expected = likelihoods.Censored(likelihoods.Normal(2.0))(y, outputs)
    np.testing.assert_allclose(likelihoods.Tempered(ByCall(), 4)(y, outputs), expected, rtol=1e-6)
    with pytest.raises(TypeError, match=r"calls `self\.distribution`"):
        likelihoods.Tempered(Bare(), 4)(y, outputs)


def test_an_override_may_build_on_ours():
    class Halved(likelihoods.Categorical):
        def log_prob(self, y, outputs):
            return super().log_prob(y, outputs) / 2

    y = [[0, 1], [np.nan, np.nan]]
    scores = passing_on(2, Halved()).evaluate([[0.0, 1e-9]] * 2, y, sample_weight=[1, 0])
    assert (scores["nll"], scores["accuracy"]) == pytest.approx((np.log(2) / 2, 1))


def test_weights_for_each_step_need_an_override_with_a_value_for_each():
    class HandingOn(likelihoods.Normal):
        def call(self, y, outputs):
            return super().call(y, outputs)

    class Doubling(likelihoods.Normal):
        def call(self, y, outputs):
            return 2 * super().call(y, outputs)

    arguments = np.float32([[1, 9]]), np.zeros((1, 2), "float32"), np.float32([[1, 0]])
    for run in (HandingOn(1.0), tf.function(HandingOn(1.0))):
        assert float(run(*arguments)) == pytest.approx(-stats.norm.logpdf(1))
    with pytest.raises(ValueError, match="scores apart"):
        Doubling(1.0)(*arguments)


def test_an_override_never_pairs_a_target_with_another_examples_output():
    class Summed(likelihoods.Normal):
        def call(self, y, outputs):
            return -tf.reduce_sum(self.distribution(outputs).log_prob(y), -1)

    class Indexed(likelihoods.Normal):
        def log_prob(self, y, outputs):
            return tf.reduce_mean(self.distribution(outputs[:, 0]).log_prob(y)[..., None], -1)

    class Pairwise(likelihoods.Likelihood):
        def log_prob(self, y, outputs):
            return tf.reduce_sum(outputs - tf.transpose(outputs), -1)

    x = np.float32([[0], [1], [5]])
    expected = passing_on(1, likelihoods.Normal(1.0)).evaluate(x, x + 1)
    for kind in (Summed, Indexed):
        for y in (x + 1, x[:, 0] + 1):
            assert passing_on(1, kind(1.0)).evaluate(x, y) == pytest.approx(expected)
            assert float(tf.function(kind(1.0))(y, x)) == pytest.approx(expected["nll"])
    with pytest.raises(ValueError, match="not broadcast"):
        Pairwise()(x, x)


def test_targets_that_an_override_transforms_are_not_measured_against_its_distribution():
    class OfLogs(likelihoods.Normal):
        def log_prob(self, y, outputs):
            return super().log_prob(tf.math.log(y), outputs) - tf.math.log(y)

    class Tripled(likelihoods.Normal):
        def __call__(self, *args):
            return 3 * super().__call__(*args)

    scores = passing_on(1, OfLogs(0.5)).evaluate([[3.0]], [[20.0]])
    assert scores == {"nll": pytest.approx(-stats.lognorm.logpdf(20, 0.5, scale=np.exp(3)))}
    for likelihood in (Tripled(0.5), likelihoods.Tempered(Tripled(0.5), 2.0)):
        posterior = passing_on(1, likelihood)
        assert posterior.predict([[3.0]]).mean().item() == 3
        with pytest.raises(ValueError, match="Tripled overrides `__call__`"):
            posterior.evaluate([[3.0]], [[20.0]])


@pytest.mark.parametrize(
    ("make", "exact"),
    [
        (lambda s: tfd.Weibull(1.5, s), lambda s: stats.weibull_min(1.5, scale=s)),
        (lambda s: tfd.Gamma(2.0, 1 / s), lambda s: stats.gamma(2, scale=s)),
        (lambda s: tfd.LogLogistic(tf.math.log(s), 0.25), lambda s: stats.fisk(4, scale=s)),
    ],
)
def test_a_users_distribution_may_be_censored_far_into_its_tail(make, exact):
    values, outputs = np.float32([[0.0, 1.0, 4.0, 7.0, 40.0]]), tf.Variable([[0.0] * 5])
    likelihood = likelihoods.Censored(own(lambda o: make(tf.exp(o))))
    with tf.GradientTape() as tape:
        found = likelihood.log_prob(np.stack([values, 0 * values], -1), outputs)
    ahead, middle, behind = (exact(np.exp(h)).logsf(np.float64(values)) for h in (1e-5, 0, -1e-5))
    np.testing.assert_allclose(found, middle, rtol=1e-4)
    np.testing.assert_allclose(tape.gradient(found, outputs), (ahead - behind) / 2e-5, rtol=1e-3)


def test_a_tail_that_is_rounded_away_names_the_method_that_would_keep_it():
    counts = likelihoods.Censored(own(tfd.Poisson))
    assert float(counts([[12.5, 0]], [[1.0]])) == pytest.approx(-stats.poisson.logsf(12, 1), 1e-5)
    trials = likelihoods.Censored(own(lambda o: tfd.Binomial(1000.0, logits=o)))
    with pytest.raises(ValueError, match="_log_survival_function"):
        trials([[900, 0]], np.float32([[-3.0]]))


def test_a_vector_of_unlike_parts_is_scored_without_intervals():
    both = own(lambda o: tfd.Blockwise([tfd.Normal(o[..., 0], 1.0), tfd.Poisson(o[..., 0])]))
    assert list(passing_on(1, both).evaluate(np.ones((3, 1)), np.ones((3, 2)))) == ["nll", "rmse"]


def angles(outputs):
    return tfd.VonMises(outputs[..., 0], 4.0)


class WrongAboveOne(tfd.Normal):
    """Like a von Mises, it has a wrong CDF off its centre; but it is far quicker to sample."""

    def _cdf(self, x):
        return super()._cdf(x - tf.cast(self.loc > 1, x.dtype))


def off_centre(outputs):
    return WrongAboveOne(outputs[..., 0], 0.5)


class Stretched(tfd.Normal):
    """Its 90% interval holds 87%, which only many targets together can show."""

    def _cdf(self, x):
        return super()._cdf(self.loc + 1.09 * (x - self.loc))


@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        (own(off_centre), [[[0.0]] * 99 + [[3.0]]]),
        (likelihoods.ZeroInflated(own(off_centre)), [[[3.0, -2.0]]]),
        (own(angles), [[[0.0]], [[3.0]]]),
        (own(lambda o: tfd.Gamma(o, 1.0)), [[[1e6]]]),
        (own(lambda o: Stretched(o, 1.0)), np.zeros((1, 8000, 1))),
    ],
    ids=["one row of many", "wrapped", "one draw of two", "a large shape", "a little in every row"],
)
def test_an_interval_is_refused_if_the_cdf_disagrees_with_the_samples(likelihood, outputs):
    with pytest.raises(NotImplementedError, match="disagrees with its samples"):
        Prediction(np.float32(outputs), likelihood).interval(0.9)


def test_a_wrong_cdf_gives_no_coverage_and_serves_no_interval():
    posterior, x = passing_on(1, own(off_centre)), np.float32([[0.0], [3.0]])
    assert list(posterior.evaluate(x, [0.0, 2.5])) == ["nll", "rmse"]
    answer = posterior.as_model().predict(x, verbose=0)
    np.testing.assert_allclose(answer["high"], [stats.norm.ppf(0.95, scale=0.5), np.nan], rtol=1e-4)
    np.testing.assert_allclose(answer["mean"], [0, 3])


@pytest.mark.parametrize(
    "make",
    [
        lambda o: tfd.Normal(1e7 + o, tf.exp(o)),
        lambda o: tfd.Binomial(20.0, logits=o),
        lambda o: tfd.MultivariateNormalTriL(o * [1, 1], [[1.0, 0.0], [1.0, 1e-3]]),
    ],
    ids=["rounded", "atoms", "correlated"],
)
def test_a_sound_cdf_is_not_refused_by_chance(make):
    rng = np.random.default_rng(0)
    outputs = rng.uniform(-6, 6, (3, 1500, 1)).astype("float32")
    prediction = Prediction(outputs, own(make), weights=[100, 1, 1])
    ends = prediction.quantile([1e-4, 0.5, 1 - 1e-4])
    assert (np.diff(ends, axis=0) >= 0).all()
