import json

import keras
import numpy as np
import pytest
from scipy import stats

import tfp_bdl as bdl
from tests import methods, problems
from tfp_bdl import priors

WEIGHTS = np.array([-2.0, 0.3, 1.5])


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (priors.Normal(0.5), stats.norm(0, 0.5)),
        (priors.Laplace(2.0), stats.laplace(0, 2)),
        (priors.StudentT(0.5, df=4), stats.t(4, 0, 0.5)),
        (priors.Normal([0.5, 1, 2], loc=[1, 2, 3]), stats.norm([1, 2, 3], [0.5, 1, 2])),
        (priors.Laplace([0.5, 1, 2], loc=1), stats.laplace(1, [0.5, 1, 2])),
        (priors.StudentT(2, df=4, loc=[1, 2, 3]), stats.t(4, [1, 2, 3], 2)),
    ],
)
def test_density_score_and_config(prior, reference):
    config = json.loads(json.dumps(priors.serialize(prior)))
    prior = priors.deserialize(config)
    np.testing.assert_allclose(prior.log_prob(WEIGHTS), reference.logpdf(WEIGHTS).sum())
    slope = (reference.logpdf(WEIGHTS + 1e-6) - reference.logpdf(WEIGHTS - 1e-6)) / 2e-6
    np.testing.assert_allclose(prior.score(WEIGHTS), slope, rtol=1e-6)


@pytest.mark.parametrize("scale", [0, -1.0, float("nan"), float("inf"), "1", True])
def test_bad_scale(scale):
    with pytest.raises((ValueError, TypeError), match=f"`scale` must be .* scale={scale!r}"):
        priors.Normal(scale)


def variables(**options):
    layer = keras.layers.Dense(1, name="head", **options)
    layer.build((None, 2))
    return layer.weights


def test_first_matching_pattern_wins():
    wide, narrow = priors.Normal(10), priors.Normal(0.1)
    assert priors.resolve({"head/bias": wide, ".*": narrow}, variables()) == [narrow, wide]


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"kernel": priors.Normal()}, "none matches 'head/bias'"),
        ({"kernal": None, ".*": priors.Normal()}, "Received: 'kernal'"),
        ({".*": priors.Normal(), "bias": None}, "Received: 'bias'"),
        ({"*/kernel": priors.Normal()}, "regular expressions"),
        (1.0, "prior=1.0"),
    ],
)
def test_bad_prior(prior, message):
    with pytest.raises((ValueError, TypeError), match=message):
        priors.resolve(priors.check_spec(prior), variables())


def test_only_the_default_gives_way_to_a_regularizer():
    regularized = variables(kernel_regularizer="l2")
    default = priors.deserialize(priors.serialize(priors.DEFAULT))
    assert priors.resolve(default, regularized) == [None, priors.DEFAULT]
    assert priors.resolve(None, regularized) == [None, None]
    assert None not in priors.resolve(priors.Normal(1.0), regularized)


def test_a_hierarchical_prior_about_a_centre_is_a_multivariate_t():
    prior = priors.Hierarchical([0.5, 1, 2], df=3, loc=[1, 2, 3])
    reference = stats.multivariate_t([1, 2, 3], np.diag([0.25, 1, 4]), 3)
    np.testing.assert_allclose(prior.log_prob(WEIGHTS), reference.logpdf(WEIGHTS))
    np.testing.assert_allclose(prior.score(WEIGHTS), priors.Prior.score(prior, WEIGHTS))


def test_an_array_must_fit_its_variable():
    with pytest.raises(ValueError, match=r"`loc` must broadcast to head/bias"):
        priors.resolve(priors.Normal(loc=np.ones((2, 1))), variables())
    with pytest.raises(ValueError, match="`scale` must be positive and finite"):
        priors.Normal([1, 0])


def test_around_finds_the_weights_again_in_a_part_or_a_copy():
    def make():
        return keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2) for _ in range(2))])

    model = make()
    prior, start = priors.around(model, {"bias": priors.Laplace(), ".*": 0.1}), model.get_weights()
    model.set_weights([0 * each for each in start])
    saved = priors.deserialize(json.loads(json.dumps(priors.serialize(prior))))
    for spec, some in ((prior, model.weights), (saved, make().weights), (saved, model.weights[2:])):
        *_, kernel, bias = priors.resolve(spec, some)
        np.testing.assert_array_equal(kernel.loc, start[2])
        assert kernel.scale == 0.1 and type(bias) is priors.Laplace
    model.layers[0].trainable = False
    with pytest.raises(ValueError, match=r"no centre for.*unfrozen"):
        priors.resolve(priors.around(model, 1), model.weights)
    with pytest.raises(ValueError, match="no centre for"):
        priors.resolve(priors.around(model, 1), model.layers[0].weights)


def test_a_plain_prior_is_saved_as_it_was_released():
    """A store holds a hash of its sampler's config."""
    config = priors.serialize(priors.StudentT(2.0))
    assert (config["module"], config["config"]) == ("tfp_bdl.priors", {"scale": 2.0, "df": 3.0})


def test_a_prior_without_a_config_still_has_a_repr():
    class Hidden(priors.Normal):
        def __init__(self, width):
            super().__init__(width)

    assert repr(priors.StudentT(2.0)) == "StudentT(scale=2.0, df=3.0)"
    assert repr(Hidden(2.0)) == "Hidden"


def test_iblm_starts_at_the_exact_posterior_under_around():
    model, x, y, prior, mean, stddev = centred_problem()
    model = bdl.to_mean_field(model, num_data=20, prior=prior)
    bdl.initializers.iblm(model, x, y, likelihood=bdl.likelihoods.Normal(1.0), verbose=0)
    means, raw_scales = model.layers[0].kernel, model.layers[0].kernel_raw_scale
    np.testing.assert_allclose(means.numpy()[0], mean, rtol=1e-5)
    np.testing.assert_allclose(np.logaddexp(0, raw_scales.numpy()[0]), stddev, rtol=1e-5)


def test_a_subclass_of_normal_pulls_by_its_own_density():
    class Quartic(priors.Normal):
        def log_prob(self, weights):
            return -keras.ops.sum(weights**4)

    np.testing.assert_allclose(Quartic().score(keras.ops.array([2.0])), [-32])


def centred_problem():
    """Three weights, each seen 20 times with unit noise; the exact mean and deviation."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, use_bias=False)])
    model.set_weights([centre := np.float32([[2, -1, 0.5]])])
    y, scale = np.random.default_rng(0).normal(size=(20, 3)), np.array([0.1, 0.3, 0.2])
    precision = 20 + scale**-2
    mean = (y.sum(0) + centre[0] * scale**-2) / precision
    return model, np.ones((20, 1)), y, priors.around(model, scale), mean, precision**-0.5


def test_sample_finds_the_exact_posterior_under_around(tmp_path):
    model, x, y, prior, mean, stddev = centred_problem()
    options = {"likelihood": bdl.likelihoods.Normal(1.0), "temperature": 1, "seed": 0}
    bdl.sample(model, x, y, prior=prior, chains=8, epochs=4000, **options).save(tmp_path / "store")
    draws = methods.all_weights(bdl.Posterior.load(tmp_path / "store"))
    np.testing.assert_allclose((draws.mean(0) - mean) / stddev, 0, atol=0.25)
    np.testing.assert_allclose(draws.std(0) / stddev, 1, atol=0.15)


def test_a_sampler_is_saved_with_its_centres(tmp_path):
    model, x, y, prior, mean, _ = centred_problem()
    sampler = bdl.optimizers.SGLD(0.1, num_data=20, prior=prior, temperature=0)
    model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=100)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    problems.fit(loaded, bdl.batches(x, y, batch_size=20).repeat(), steps_per_epoch=100)
    np.testing.assert_allclose(loaded.get_weights()[0][0], mean, atol=1e-4)


def test_mean_field_layers_find_it_too_and_are_saved_with_it(tmp_path):
    model, x, y, prior, mean, stddev = centred_problem()
    bdl.to_mean_field(model, num_data=20, prior=prior).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 2000))
    model.compile(adam, bdl.likelihoods.Normal(1.0), steps_per_execution=500)
    problems.fit(model, bdl.batches(x, y, batch_size=20).repeat(), steps_per_epoch=2000)
    np.testing.assert_allclose(model.layers[0].kernel_posterior.mean()[0], mean, atol=0.02)
    np.testing.assert_allclose(model.layers[0].kernel_posterior.stddev()[0], stddev, rtol=0.06)
