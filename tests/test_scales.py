"""A noise scale for each target, and a floor under a learned one."""

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests.backends import ON_JAX
from tests.inference.test_laplace import covariance_of
from tfp_bdl import Prediction, likelihoods
from tfp_bdl.likelihoods import Normal

FAMILIES = {
    likelihoods.Normal: stats.norm,
    likelihoods.Laplace: stats.laplace,
    likelihoods.StudentT: lambda *parameters: stats.t(8, *parameters),
}
MEANS, Y = np.array([[1.0, -2.0]]), np.array([[1.2, 0.0]])


def assert_predicts(likelihood, outputs, exact):
    copy = type(likelihood).from_config(likelihood.get_config())
    prediction = Prediction(outputs[np.newaxis], copy)
    np.testing.assert_allclose(prediction.log_prob(Y), exact.logpdf(Y).sum(-1), 1e-5)
    np.testing.assert_allclose(prediction.stddev(), exact.std(), 1e-5)
    np.testing.assert_allclose(prediction.interval(0.9), exact.interval(0.9), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_target_has_its_own_scale(family):
    assert_predicts(family(np.array([0.1, 3.0])), MEANS, FAMILIES[family](MEANS, [0.1, 3.0]))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_learned_scale_stays_above_its_floor(family):
    exact = FAMILIES[family](MEANS, [0.1, 0.5 + np.log(2)])
    assert_predicts(family(min_scale=[0.1, 0.5]), np.c_[MEANS, -50.0, 0.0], exact)


def test_scales_that_do_not_suit_the_targets_are_refused():
    with pytest.raises(ValueError, match="one for each of the 1 targets"):
        likelihoods.Normal([1.0, 2.0]).log_prob([[0.0]], [[0.0]])
    with pytest.raises(ValueError, match="positive"):
        likelihoods.Normal([1.0, 0.0])
    with pytest.raises(ValueError, match="0 if `scale` is given"):
        likelihoods.Normal(1.0, min_scale=0.1)


SCALES, FLOORS = [0.1, 3.0], [0.1, 0.5]
AT_THE_FLOOR = np.c_[MEANS, -50.0, -50.0]
X, Z = np.random.default_rng(0).normal(size=(2, 200, 2)).astype("float32")


@pytest.mark.parametrize(
    ("inner", "outputs", "scales"),
    [(Normal(SCALES), MEANS, SCALES), (Normal(min_scale=FLOORS), AT_THE_FLOOR, FLOORS)],
    ids=["scale", "min_scale"],
)
def test_the_wrappers_read_them(inner, outputs, scales):
    exact, wider = stats.norm(MEANS, scales), stats.norm(MEANS, 2 * np.array(scales))
    assert_predicts(likelihoods.Tempered(inner, 4.0), outputs, wider)
    censored = likelihoods.Censored(inner).log_prob(np.stack([Y, [[0, 1]]], -1), outputs)
    np.testing.assert_allclose(censored, np.where([0, 1], exact.logpdf(Y), exact.logsf(Y)), 1e-5)
    inflated = Prediction([np.c_[outputs, 0.0]], likelihoods.ZeroInflated(inner))
    expected = exact.logpdf(Y)[:, 0] - 2 * np.log(2)
    np.testing.assert_allclose(inflated.log_prob(Y), expected, 1e-5)
    assert inflated.quantile(0.75)[0, 0] == pytest.approx(1.0)
    weighted = inner(np.c_[np.nan, 0.0], outputs, sample_weight=[[0.0, 2.0]])
    assert float(weighted) == pytest.approx(-2 * exact.logpdf(0)[0, 1])
    np.testing.assert_allclose(
        Prediction([outputs], inner).sample(4000, seed=0).std(0), [scales], 0.05
    )
    if not ON_JAX:
        np.testing.assert_allclose(Prediction([outputs], inner).distribution.stddev(), [scales])


@pytest.mark.parametrize("is_learned", [False, True], ids=["scale", "min_scale"])
def test_laplace_the_store_and_the_served_model_read_them(is_learned, tmp_path):
    likelihood = Normal(min_scale=SCALES) if is_learned else Normal(SCALES)
    ending = [bdl.layers.LearnedScale(1e-9)] * is_learned
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False), *ending])
    model.compile("sgd", likelihood, metrics=likelihood.metrics())
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    y = np.asarray(model(X))[:, :2] + SCALES * Z
    loss = model.evaluate(X, y, verbose=0)[0]
    assert loss == pytest.approx(-stats.norm.logpdf(SCALES * Z, 0, SCALES).sum(1).mean(), 1e-4)
    posterior = bdl.laplace(model, X, y, prior=bdl.priors.Normal(1.0), seed=0)
    precision = np.kron(X.T @ X, np.diag(np.power(SCALES, -2))) + np.eye(4)
    np.testing.assert_allclose(covariance_of(posterior) @ precision, np.eye(4), atol=1e-3)
    posterior.save(tmp_path / "store")
    posterior = bdl.Posterior.load(tmp_path / "store")
    assert posterior.evaluate(X, y)["coverage_90"] == pytest.approx(0.9, abs=0.04)
    posterior.as_model().save(tmp_path / "served.keras")
    answer = keras.saving.load_model(tmp_path / "served.keras")(X[:2])
    np.testing.assert_allclose(answer["aleatoric"], np.square([SCALES] * 2), rtol=1e-4)
    np.testing.assert_allclose(answer["high"], posterior.predict(X[:2]).interval()[1], atol=1e-4)


def test_iblm_regresses_each_target_with_its_scale_and_starts_a_learned_one_at_the_floor():
    y = X + Z * [0.0, 3.0]
    layer = bdl.layers.MeanFieldDense(2, num_data=200, use_bias=False)
    bdl.initializers.iblm(keras.Sequential([layer]), X, y, likelihood=Normal(SCALES), verbose=0)
    precision = np.outer(np.square(X).sum(0), np.power(SCALES, -2)) + 1
    deviations = np.logaddexp(0, layer.kernel_raw_scale.numpy())
    np.testing.assert_allclose(deviations, precision**-0.5, rtol=1e-4)

    likelihood, model = (
        Normal(min_scale=FLOORS),
        keras.Sequential([layer, bdl.layers.LearnedScale()]),
    )
    bdl.initializers.iblm(model, X, y, likelihood=likelihood, verbose=0)
    found = Prediction([model(X[:1])], likelihood).stddev()[0]
    np.testing.assert_allclose(found, [0.1, 3 * Z[:, 1].std()], rtol=0.02)
    deviations = np.logaddexp(0, layer.kernel_raw_scale.numpy())
    np.testing.assert_allclose(deviations[:, 0], precision[:, 0] ** -0.5, rtol=1e-4)
