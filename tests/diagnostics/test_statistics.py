"""Each statistic against an exact answer."""

import arviz
import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems, synthetic
from tests.backends import tf
from tfp_bdl import diagnostics
from tfp_bdl._model import ModelFunction
from tfp_bdl._store import Chain, Draw, Record

EYE = np.eye(8)  # With these inputs a linear model predicts its weights.


def chains(correlation, draws, shifts):
    rng = np.random.default_rng(0)
    series = np.stack([synthetic.autoregressive(rng, correlation, draws, 8) + s for s in shifts])
    return series, bdl.Posterior.merge([synthetic.posterior(each) for each in series])


@pytest.mark.parametrize("shifts", [(0, 0), (0, 0, 1.5)])
def test_r_hat_and_sample_size_are_arviz_s(shifts):
    series, posterior = chains(0.5, 100, shifts)
    columns = np.moveaxis(series, 2, 0)
    r_hats = diagnostics.r_hat(posterior, EYE)
    assert r_hats.shape == (8, 1)
    np.testing.assert_allclose(r_hats[:, 0], [arviz.rhat(c, method="rank") for c in columns], 1e-3)
    sizes = diagnostics.effective_sample_size(posterior, EYE)[:, 0]
    assert 0.9 < np.median(sizes / [arviz.ess(c) for c in columns]) < (2 if any(shifts) else 1.2)


def test_the_sample_size_of_an_autoregressive_chain():
    sizes = diagnostics.effective_sample_size(chains(0.6, 400, [0])[1], EYE)
    assert sizes.mean() == pytest.approx(400 * 0.4 / 1.6, rel=0.2)


def test_a_prediction_that_never_changes_has_no_statistic():
    posterior, x = chains(0, 8, [0])[1], [EYE[0].tolist(), [0] * 8]
    for statistic in (diagnostics.r_hat, diagnostics.effective_sample_size):
        assert np.isnan(statistic(posterior, x)).ravel().tolist() == [False, True]


def test_cycles_are_compared():
    rng = np.random.default_rng(0)
    within = np.tile([1.0, -1.0], 6)[:, np.newaxis] * rng.choice([-1, 1], 8)
    posterior = synthetic.posterior(np.repeat([0, 3, 6], 4)[:, np.newaxis] + within, per_cycle=4)
    diversity = diagnostics.cycle_diversity(posterior, EYE)
    assert diversity.between_cycles == pytest.approx(6 / 7)
    np.testing.assert_allclose(diversity.disagreement, [[0, 3, 6], [3, 0, 3], [6, 3, 0]])
    assert repr(diversity) == "Diversity(cycles=3, between_cycles=0.857, mean_disagreement=4)"
    assert diagnostics.r_hat(posterior, EYE, across="cycles").min() > 1.5


@pytest.mark.parametrize("likelihood", [bdl.likelihoods.Categorical, bdl.likelihoods.Bernoulli])
def test_an_ensemble_s_members_disagree_on_labels(likelihood):
    logits = np.array([[[1, -1]] * 8, [[1, -1]] * 6 + [[-1, 1]] * 2])
    members = [synthetic.posterior([each], likelihood()) for each in logits]
    diversity = diagnostics.cycle_diversity(bdl.Posterior.merge(members), EYE)
    assert diversity.disagreement[0, 1] == 0.25


@pytest.mark.parametrize("temperature", [0.01, 3.0])
def test_the_configurational_temperature_of_exact_draws(temperature):
    problem = synthetic.Regression()
    posterior = problem.chain(150, variance=temperature)
    data = (batch for batch in bdl.batches(problem.x, problem.y, batch_size=50))
    tempered = posterior.with_likelihood(bdl.likelihoods.Tempered(posterior.likelihood, 9.0))
    found = diagnostics.configurational_temperature(tempered, data, max_draws=150)
    assert found == pytest.approx(temperature, rel=0.15)


def test_a_hierarchical_prior_is_not_tempered():
    """With it alone, U is T (df + 1) / 2 log(1 + w^2 / df): so U'^2 / U'' is proportional to T."""
    priors = [[0, keras.saving.serialize_keras_object(bdl.priors.Hierarchical(1.0, df=2))]]
    posterior = synthetic.posterior([[1.0]], priors=priors, temperature=0.1, num_data=1000)
    found = diagnostics.configurational_temperature(posterior, [[0.0]], [0.0])
    assert found == pytest.approx(0.1 * 3, rel=0.01)


def test_a_regularizer_counts_as_the_prior():
    """With no information in the data, the gradient is k w and the Laplacian k per weight."""
    layer = keras.layers.Dense(3, use_bias=False, kernel_regularizer=keras.regularizers.L2(0.1))
    model, x = keras.Sequential([keras.Input((4,)), layer]), np.zeros((16, 4))
    sampler = bdl.optimizers.SGLD(0.1, num_data=16, prior=None)
    posterior = problems.collect(model, x, x[:, :3], synthetic.NORMAL, optimizer=sampler).posterior
    exact = 2 * 0.1 * 16 * np.square(problems.weight_draws(posterior)).mean()
    found = diagnostics.configurational_temperature(posterior, x, x[:, :3])
    assert found == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.Dropout(0.5),
        keras.layers.BatchNormalization,
        lambda: keras.layers.ActivityRegularization(l2=0.1),
        lambda: keras.layers.Activation("relu", dtype="mixed_bfloat16"),
    ],
)
def test_a_model_whose_target_cannot_be_rebuilt_is_refused(layer):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), layer()])
    chain = Chain(ModelFunction(model), {}, priors=[[0, None]])
    draw = Draw(chain, Record(), dict(enumerate(model.get_weights())))
    posterior = bdl.Posterior([draw], bdl.likelihoods.Categorical())
    with pytest.raises(ValueError, match=r"another function|Half precision"):
        diagnostics.configurational_temperature(posterior, *problems.classification())


def test_the_kinetic_temperature_reaches_tensorboard_and_a_loaded_posterior(tmp_path):
    model, zeros = problems.Constant(2000), np.zeros((8, 2000))
    sampler = bdl.optimizers.SGHMC(0.01, num_data=8, temperature=0.25, momentum=0.5)
    model.compile(sampler, synthetic.NORMAL)
    collector = bdl.callbacks.SampleCollector(burn_in=8, directory=tmp_path / "store")
    board = keras.callbacks.TensorBoard(tmp_path / "logs", write_graph=False)
    data = bdl.batches(zeros, zeros, batch_size=1)
    history = problems.fit(model, data, epochs=3, callbacks=[collector, board]).history
    found = diagnostics.kinetic_temperature(bdl.Posterior.load(tmp_path / "store", model=model))
    assert found == {model.location.path: pytest.approx(0.25, rel=0.07)}
    (events,) = (tmp_path / "logs" / "train").glob("events*")
    logged = [
        float(tf.make_ndarray(value.tensor))
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "epoch_kinetic_temperature"
    ]
    assert logged == pytest.approx(history["kinetic_temperature"])


def test_bad_input_is_named():
    short = chains(0, 3, [0])[1]
    for call, error, message in [
        (lambda: diagnostics.r_hat(short, EYE), ValueError, "at least 4 draws"),
        (lambda: diagnostics.r_hat(short, EYE, across="x"), ValueError, "`across`"),
        (lambda: diagnostics.cycle_diversity(short, EYE), ValueError, "two cycles"),
        (lambda: diagnostics.kinetic_temperature(short), ValueError, "momentum"),
        (lambda: diagnostics.configurational_temperature(short, EYE, EYE[0]), ValueError, "prior"),
        (lambda: diagnostics.summary(short, EYE, training_data=EYE), TypeError, "training_data"),
        (lambda: diagnostics.summary(None, EYE), TypeError, "collector.posterior"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_r_hat_sees_chains_that_differ_only_in_spread():
    noise = np.random.default_rng(0).normal(size=(2, 100, 8))
    posterior = bdl.Posterior.merge(synthetic.posterior(each) for each in (noise[0], 3 * noise[1]))
    assert diagnostics.r_hat(posterior, EYE, across="chains").min() > 1.1
