"""The sampler that finds its own step sizes, and the prior that finds its own scale."""

import json

import keras
import numpy as np
import pytest
from scipy import special, stats

import tfp_bdl as bdl
from tests import problems
from tests.backends import tf
from tfp_bdl._backend import ops
from tfp_bdl._rules import Automatic, Step, descent
from tfp_bdl.optimizers import SGHMC, AutoSGHMC

UNITS = (1e-3, 1.0, 100.0)


class InUnits(keras.Model):
    """A variable of 1,000 one-weight problems for each unit."""

    def __init__(self):
        super().__init__()
        self.parts = [self.add_weight((1000,), "zeros", name=f"in_{unit}") for unit in UNITS]
        self.built = True

    def call(self, x):
        parts = [part / unit for part, unit in zip(self.parts, UNITS, strict=True)]
        return keras.ops.zeros_like(x) + keras.ops.concatenate(parts, 0)


def repeated(y, num_data=1):
    """Equal examples, one in a batch."""
    y = np.tile(np.float32(y), (num_data, 1))
    return bdl.batches(0 * y[:, :1], y, batch_size=1).repeat()


def sample(model, sampler, data, steps):
    model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=50)
    collector = bdl.callbacks.SampleCollector(every=50)
    problems.fit(model, data, steps_per_epoch=steps, callbacks=[collector])
    return collector.posterior


def test_every_variable_is_sampled_exactly_whatever_its_units():
    """The start is 300 standard deviations from the mode, and the steps end up large."""
    settings = {"momentum": 0.8, "tolerance": 1.0, "excess_loss": 30, "exploration": 0.6}
    sampler = AutoSGHMC(num_data=900, steps=2000, prior=None, temperature=0.5, **settings)
    posterior = sample(InUnits(), sampler, repeated(np.full(3000, 7.0), 900), 2000)
    for index, (unit, size) in enumerate(zip(UNITS, sampler.step_sizes.values(), strict=True)):
        errors = (problems.weight_draws(posterior, index) / unit - 7) * np.sqrt(900 / 0.5)
        assert np.mean(errors) == pytest.approx(0, abs=0.04)
        assert np.mean(errors**2) == pytest.approx(1, rel=0.04)
        assert 0.4 < size / unit**2 < 1  # Where SGHMC's variance is an eighth too large, or more.
    assert len(set(posterior.step_sizes)) == 1


def test_the_defaults_find_a_conjugate_regressions_posterior_from_minibatches():
    """Each of 100 copies of the target is a chain on the same posterior."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(64, 2)) @ [[1, 0.6], [0, 0.8]]
    y = x @ [2.0, -1.0] + 1 + rng.normal(size=64)
    design = np.column_stack([x, np.ones(64)])
    precision = design.T @ design + np.eye(3)
    data = bdl.batches(x, np.tile(y[:, None], 100), batch_size=32).repeat()
    sampler = AutoSGHMC(num_data=64, prior=bdl.priors.Normal(1.0))
    posterior = sample(problems.dense(100, inputs=2), sampler, data, 6000)
    kernels, biases = (problems.weight_draws(posterior, index) for index in (0, 1))
    draws = np.concatenate([kernels, biases[:, None]], axis=1).swapaxes(1, 2).reshape(-1, 3)
    whitened = (draws - np.linalg.solve(precision, design.T @ y)) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.12)


@pytest.mark.parametrize(("batch_size", "tolerance"), [(2, 0.3), (10, 0.05)])
def test_minibatch_noise_heats_the_chain_by_the_tolerance(batch_size, tolerance):
    def batch(step):
        return tf.zeros((batch_size, 1)), tf.random.stateless_normal((batch_size, 1000), (0, step))

    settings = {"tolerance": tolerance, "excess_loss": 100, "exploration": 0.4, "momentum": 0.9}
    sampler = AutoSGHMC(num_data=20, steps=2000, prior=None, **settings)
    posterior = sample(problems.Constant(1000), sampler, tf.data.Dataset.counter().map(batch), 2000)
    variance = 20 * np.mean(problems.weight_draws(posterior) ** 2)
    assert variance == pytest.approx(1 + tolerance * ((1 + 0.9) / 2) ** 2, abs=0.035)


@pytest.mark.parametrize(
    ("make", "temperature"),
    [
        (lambda **options: AutoSGHMC(steps=2500, excess_loss=100, momentum=0.9, **options), 1.0),
        (lambda **options: SGHMC(0.005, **options), 0.25),
    ],
)
def test_an_inferred_scale_gives_the_posterior_of_quadrature(make, temperature):
    """y ~ N(w, temperature), w ~ N(0, 1 / precision), and the precision is Gamma(1, 1)."""
    y = np.random.default_rng(0).normal(scale=np.sqrt(9 + temperature), size=2000)
    precision = np.linspace(0.05, 0.3, 500)
    evidence = stats.norm.logpdf(y[:, None], scale=np.sqrt(1 / precision + temperature)).sum(axis=0)
    shrinkage = special.softmax(evidence - precision) @ (1 / (1 + precision * temperature))

    model = problems.Constant(2000)
    model.location.assign(y)
    sampler = make(num_data=1, prior=bdl.priors.Hierarchical(), temperature=temperature)
    draws = problems.weight_draws(sample(model, sampler, repeated(y), 2500))[-12:]
    assert draws.mean(axis=0) @ y / (y @ y) == pytest.approx(shrinkage, abs=0.008)
    assert np.var(draws - shrinkage * y) == pytest.approx(shrinkage * temperature, rel=0.04)


def test_the_hierarchical_prior_is_a_multivariate_t():
    prior, weights = bdl.priors.Hierarchical(0.3, df=5), tf.constant([[0.5, -1.0, 2.0]], tf.float64)
    expected = stats.multivariate_t(shape=0.09 * np.eye(3), df=5).logpdf(weights[0])
    assert float(prior.log_prob(weights)) == pytest.approx(expected)
    np.testing.assert_allclose(prior.score(weights), bdl.priors.Prior.score(prior, weights))


def test_layers_and_kernels_refuse_a_hierarchical_prior():
    prior, likelihood = bdl.priors.Hierarchical(), bdl.likelihoods.Categorical()
    with pytest.raises(ValueError, match="hierarchical one is for optimizers"):
        bdl.layers.MeanFieldDense(1, num_data=5, prior=prior)
    with pytest.raises(ValueError, match="hierarchical one is for optimizers"):
        bdl.mcmc.ModelTarget(problems.dense(), likelihood=likelihood, prior=prior)


@pytest.mark.parametrize(
    ("steps", "num_data", "message"), [(100, 1, "70 steps"), (1000, 600, "0.5 epochs")]
)
def test_a_budget_too_small_for_the_posterior_gets_a_warning(steps, num_data, message):
    sampler = AutoSGHMC(num_data=num_data, steps=steps, exploration=0.7)
    with pytest.warns(UserWarning, match=message):
        sample(problems.Constant(1), sampler, repeated([0], num_data), steps)


def test_later_cycles_restart_towards_the_start_but_no_run_ends_so():
    sampler = AutoSGHMC(
        num_data=10**6, steps=1001, cycles=2, restart=0.25, prior=None, momentum=0.9
    )
    weight = keras.Variable([1.0])

    @tf.function
    def step():
        sampler.apply([100 * (weight - 3)], [weight])
        return weight[0]

    path = np.array([step() for _ in range(1001)])
    assert path[[499, 500, 501, 1000]] == pytest.approx([3, 3, 2.5, 3], abs=0.05)


def test_a_saved_run_carries_on_as_if_it_had_not_stopped(tmp_path):
    x, y = problems.classification()
    model = problems.dense()
    sampler = AutoSGHMC(num_data=48, steps=400, cycles=2, prior=bdl.priors.Hierarchical(0.5, df=3))
    model.compile(sampler, bdl.likelihoods.Categorical())
    data = problems.one_batch(x, y).map(lambda *_: (x, y)).repeat(125)  # Long enough to adapt.
    problems.fit(model, data)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        problems.fit(each, data)
    np.testing.assert_array_equal(loaded.get_weights()[0], model.get_weights()[0])


def saved_by_version_01(step, momenta, step_sizes):
    """Its variables, with each one's mean roughness and step size at the end."""
    values = [step, 1.0, 7]
    values += [slot for each in momenta for slot in (each, 2 * each, 3 * each)]
    values += [np.float32(scalar) for size in step_sizes for scalar in (5.0, size)]
    return {str(number): value for number, value in enumerate(values)}


@pytest.mark.parametrize(("step", "expected"), [(50, [0.2, 4e-3]), (80, [0.1, 2e-3])])
def test_a_sampler_of_version_01_keeps_its_momenta_and_step_sizes(step, expected):
    """That version sampled, here from step 70 on, at half of the step size that it saved."""
    momenta = [np.full(shape, 0.1, "float32") for shape in ((4, 3), (3,))]
    sampler = AutoSGHMC(num_data=48, steps=100)
    sampler.build([keras.Variable(each) for each in momenta])
    sampler.load_own_variables(saved_by_version_01(step, momenta, [0.2, 4e-3]))
    assert (sampler.seed, sampler.iterations.numpy()) == (7, step)
    slots = [slot.numpy().mean() for slot in sampler.variables if slot.ndim]
    assert slots[:3] + slots[4:7] == pytest.approx([0.1, 0.2, 0.3] * 2)
    sampler.iterations.assign_add(1)  # `step_sizes` are those of the latest step.
    assert list(sampler.step_sizes.values()) == pytest.approx(expected, rel=1e-5)


def test_a_sampler_of_version_01_goes_on_to_the_exact_posterior():
    """It is past its burn-in, so the migrated step sizes must serve as they are."""
    model, zeros = problems.Constant(3000), np.zeros(3000, "float32")
    sampler = AutoSGHMC(num_data=100, steps=2000, exploration=0.25, momentum=0.8, prior=None)
    model.compile(sampler, bdl.likelihoods.Normal(1.0), steps_per_execution=50)
    sampler.build(model.trainable_weights)
    sampler.load_own_variables(saved_by_version_01(1000, [zeros], [0.01]))
    collector = bdl.callbacks.SampleCollector(every=50, burn_in=1400)
    problems.fit(model, repeated(zeros + 0.2, 100), steps_per_epoch=1000, callbacks=[collector])
    errors = 10 * (problems.weight_draws(collector.posterior) - 0.2)
    assert np.mean(errors) == pytest.approx(0, abs=0.03)
    assert np.mean(errors**2) == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 5}, ValueError, "`steps` must be an integer >= 20"),
        ({"cycles": 50}, ValueError, "`cycles` must be few enough"),
        ({"exploration": 0}, ValueError, "`exploration`"),
        ({"tolerance": 0}, ValueError, "`tolerance`"),
        ({"prior": "flat"}, ValueError, "`prior`"),
        ({"restart": 2}, ValueError, "`restart`"),
        ({"learning_rate": 0.1}, TypeError, "finds its own"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        AutoSGHMC(**{"num_data": 10, "steps": 100, **options})


def test_the_learning_rate_is_the_typical_step_size():
    sampler = AutoSGHMC(num_data=10, steps=100)
    weights = [keras.Variable(np.ones(size, "float32")) for size in (1, 3)]
    step = tf.function(lambda: sampler.apply([1e4 * weights[0], 1 * weights[1]], weights))
    for _ in range(75):
        step()
    stiff, soft = sampler.step_sizes.values()
    assert stiff < soft
    assert float(sampler.learning_rate) == pytest.approx((stiff * soft**3) ** 0.25, rel=1e-5)
    with pytest.raises(TypeError, match="finds its own"):
        sampler.learning_rate = 0.1


def test_without_steps_the_length_is_that_of_fit_and_is_saved(tmp_path):
    x, y = problems.classification()

    def run(epochs, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, use_bias=False)])
        model.compile(AutoSGHMC(num_data=48, **options), bdl.likelihoods.Categorical())
        collector = bdl.callbacks.SampleCollector()
        data = bdl.batches(x, y, batch_size=2)
        with pytest.raises(ValueError, match="would collect no sample"):  # Its length is forgotten.
            problems.fit(model, data, callbacks=[bdl.callbacks.SampleCollector(burn_in=99)])
        with pytest.warns(bdl.BayesWarning, match=r"explores for \d\d steps"):
            problems.fit(model, data, epochs=epochs, callbacks=[collector])
        return model, collector.posterior

    (model, found), (_, expected) = run(2), run(2, steps=48)
    np.testing.assert_array_equal(problems.weight_draws(found), problems.weight_draws(expected))
    assert AutoSGHMC.from_config(model.optimizer.get_config()).get_config()["steps"] == 48
    config = model.optimizer.get_config()
    assert found.settings == {
        "method": "AutoSGHMC",
        "temperature": 1.0,
        "prior": repr(*model.optimizer.prior.values()),
        "num_data": 48,
        "epochs": 2,
        "batch_size": 2,
        **{name: config[name] for name in ("cycles", "exploration", "tolerance", "full_batch")},
    }


@pytest.mark.parametrize("has_collector", [False, True])
def test_a_run_of_unknown_length_needs_steps(has_collector):
    model = problems.dense()
    model.compile(AutoSGHMC(num_data=48), bdl.likelihoods.Categorical())
    data = problems.of_unknown_length(bdl.batches(*problems.classification(), batch_size=2))
    with pytest.raises(ValueError, match="`steps` must be given, unless"):
        problems.fit(model, data, callbacks=[bdl.callbacks.SampleCollector()] * has_collector)


def test_full_batch_is_refused_on_minibatches():
    sampler = AutoSGHMC(num_data=48, steps=1000, full_batch=True)
    with pytest.raises(ValueError, match="`full_batch` must be False with batches of 1 of the 48"):
        sample(problems.Constant(1), sampler, repeated([0], 48), 1000)


def run_rule(rule, weights, state, gradient_of, temperature, steps, share=lambda index: 1):
    """The weights after each step, with a short batch's share of a step where `share` says so."""
    rng, path = np.random.default_rng(0), []
    for index in steps:
        step, part = Step(np.int64(index), None, np.float64(temperature)), share(index)
        noise = rng.normal(size=weights.shape) / np.sqrt(part)
        with ops.in_numpy():
            move, after = rule.update(state, weights, gradient_of(weights), noise, step)
        state = type(state)(*(a + part * (b - a) for a, b in zip(state, after, strict=True)))
        path.append(weights := weights + part * move)
    return np.array(path)


def small_rule(size, **options):
    settings = Automatic(100, 1000, 1, 0.5, excess_loss=100, momentum=0.9)._replace(**options)
    return settings.rule([size]), np.zeros(size)


def test_a_state_of_version_02_from_the_middle_of_optimising_goes_on_to_the_exact_posterior():
    """That version optimised with hot momenta, where there is now a mean of gradients."""
    rule, zeros = small_rule(3000)
    weights, momenta = np.random.default_rng(1).normal(0, 0.3, size=(2, 3000))
    state = type(rule.init(zeros))(momenta, weights - 0.2, zeros, roughness=zeros + 0.01)
    path = run_rule(rule, weights, state, lambda w: w - 0.2, 0.01, range(200, 1000))
    errors = 10 * (path[-400::40] - 0.2)
    assert np.mean(errors) == pytest.approx(0, abs=0.03)
    assert np.mean(errors**2) == pytest.approx(1, rel=0.04)


@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_the_step_sizes_catch_up_with_units_that_optimising_cannot_reach(unit):
    rule, zeros = small_rule(1000, steps=2000)
    path = run_rule(
        rule, zeros, rule.init(zeros), lambda w: (w / unit - 2) / unit, 0.01, range(2000)
    )
    assert np.mean((path[1200:] / unit - 2) ** 2) == pytest.approx(0.01, rel=0.04)


def test_a_short_batch_at_the_end_of_optimising_does_not_throw_the_chain():
    rule, zeros = small_rule(500)
    end = rule.lengths.optimising

    def share(index):
        return 0.3 if index == end - 1 else 1

    path = run_rule(rule, zeros, rule.init(zeros), lambda w: w, 0.01, range(end + 50), share)
    assert np.mean(path[end:] ** 2, axis=1).max() < 2 * 0.01


def test_optimising_fits_the_data_only_as_closely_as_the_temperature_allows():
    rule, zeros = small_rule(2000)
    y, steps = np.random.default_rng(1).normal(0, 0.3, 2000), range(rule.lengths.optimising)
    cold, warm = (
        run_rule(rule, zeros, rule.init(zeros), lambda w: w - y, temperature, steps)[-1] - y
        for temperature in (0, 0.01)
    )
    assert np.mean(cold**2) < 1e-5
    assert np.mean(warm**2) == pytest.approx(0.01 / 5, rel=0.3)  # The stage is cooler.


@pytest.mark.parametrize(("temperature", "left"), [(0.1, 0.1), (1e-3, 1e-3), (1, 1), (0, 1)])
def test_a_cold_stage_shrinks_an_unused_kernel_by_the_temperature_and_still_fits(temperature, left):
    """The data pulls only the first row, towards 1. There is no noise."""
    rule, _ = small_rule(4, steps=8000, exploration=0.8)
    weights = np.full((2, 2), 0.5)
    state = rule.init(weights)
    for index in range(rule.lengths.optimising):
        step = Step(np.int64(index), None, np.float64(temperature / 100), may_shrink=1.0)
        with ops.in_numpy():
            move, state = rule.update(state, weights, (weights - 1) * [[1], [0]], 0 * weights, step)
        weights = weights + move
    np.testing.assert_allclose(weights[0], 1, rtol=0.01)
    np.testing.assert_allclose(weights[1], 0.5 * left, rtol=0.35)


@pytest.mark.parametrize(
    ("own", "centre", "shrinks"),
    [("Hierarchical", 0.0, True), ("Hierarchical", 1.0, False), ("Normal", 0.0, False)],
)
def test_a_cold_run_decays_neither_a_tempered_prior_nor_a_model_with_trained_weights(
    own, centre, shrinks
):
    """The two kernels are updated apart, since their dtypes differ. Only the first is watched."""
    kernels = [keras.Variable(np.ones((2, 2), f"float{n}"), name=f"k{n}") for n in (32, 64)]
    prior = {"k32": getattr(bdl.priors, own)(1e3), "k64": bdl.priors.Hierarchical(loc=centre)}
    sampler = bdl.optimizers.AutoSGHMC(
        num_data=10**6, steps=100, prior=prior, temperature=1e-6, seed=0
    )
    for index in range(20):  # These gradients cancel, and drown the prior and the noise.
        sampler.apply([keras.ops.ones_like(k.value) * (-1) ** index for k in kernels], kernels)
    assert (kernels[0].numpy().mean() < 0.75) == shrinks


def test_optimising_does_not_depend_on_the_scale_of_the_loss():
    rule, _ = small_rule(400)
    start, y = np.random.default_rng(1).normal(size=(2, 20, 20))
    small, large = (
        run_rule(rule, start, rule.init(start), lambda w, s=s: s * (w - y), s / 100, range(30))
        for s in (2.0**-20, 2.0**20)
    )
    np.testing.assert_allclose(small, large, 1e-6, 1e-9)
    assert np.mean((small[-1] - y) ** 2) < 0.5 * np.mean((start - y) ** 2)


@pytest.mark.parametrize("shape", [(4, 10, 16), (2, 2, 4, 40)])
def test_each_chains_matrix_moves_about_equally_in_every_direction(shape):
    columns = np.geomspace(0.01, 0.1, shape[-1])
    gradient = np.random.default_rng(0).normal(size=(2, *shape)) * columns
    gradient[1] /= 10
    step, ones = Step(0, None, np.float64(0), chain_rank=1), np.ones_like(gradient)
    with ops.in_numpy():
        move, _ = descent.descend(-gradient, gradient, ones, ones, 1.0, step)
    before, after = (np.linalg.svdvals(m.reshape(2, -1, shape[-1])) for m in (gradient, move))
    assert (after[:, 0] / after[:, -1]).max() < 2 < (before[:, 0] / before[:, -1]).min() / 2
    np.testing.assert_allclose(np.sum(after**2, axis=1), np.sum(before**2, axis=1))
    assert np.vdot(move, gradient) < 0


def with_a_trained_layer(**options):
    """A classifier with more weights than examples, of which the first layer is pretrained."""
    first = keras.layers.Dense(12, name="trained")
    last = keras.layers.Dense(3, kernel_regularizer="l2", name="new")
    model = keras.Sequential([keras.Input((4,)), first, last])
    first.set_weights([np.full((4, 12), 0.3), np.full(12, 0.1)])
    model.compile(AutoSGHMC(num_data=48, **options), bdl.likelihoods.Categorical())
    return model


def settings_of(model):
    config = json.loads(json.dumps(model.optimizer.get_config()))
    return {name: value for name, value in config.items() if name not in ("name", "seed")}


@pytest.mark.filterwarnings("ignore:Each cycle", "ignore:Skipping variable loading")
def test_what_is_left_out_is_chosen_as_in_sample_and_is_kept_by_everything_stored(tmp_path):
    x, y = problems.classification()

    def train(model, epochs):
        collector = bdl.callbacks.SampleCollector(directory=tmp_path / "samples")
        callbacks = [collector, bdl.callbacks.BackupAndRestore(tmp_path / "backup")]
        data = bdl.batches(x, y, batch_size=48, seed=0)
        history = problems.fit(model, data, epochs=epochs, callbacks=callbacks)
        return collector.posterior, history.history

    model = with_a_trained_layer()
    posterior, logs = train(model, 60)
    chosen, (kernel, bias, regularized, new) = settings_of(model), model.optimizer.prior.values()
    np.testing.assert_allclose([kernel.loc.mean(), bias.loc.mean(), new.loc], [0.3, 0.1, 0], 1e-6)
    assert regularized is None
    assert posterior.settings["temperature"] == pytest.approx(chosen["temperature"])
    assert chosen["temperature"] < 1
    assert (chosen["cycles"], chosen["full_batch"], len(posterior)) == (1, True, 8)
    assert np.isnan(logs["kinetic_temperature"][0]) and logs["kinetic_temperature"][-1] > 0

    model.save(tmp_path / "model.keras")
    assert settings_of(keras.saving.load_model(tmp_path / "model.keras")) == chosen
    model.save_weights(tmp_path / "model.weights.h5")
    resumed, loaded, anew = (with_a_trained_layer() for _ in range(3))
    train(resumed, 59)
    loaded.optimizer.build(loaded.trainable_weights)
    for each in (loaded, anew):
        each.load_weights(tmp_path / "model.weights.h5")
    assert settings_of(resumed) == settings_of(loaded) == chosen
    anew.optimizer.build(anew.trainable_weights)
    assert settings_of(anew)["chosen_priors"] == chosen["chosen_priors"]


@pytest.mark.filterwarnings("ignore:Each cycle")
def test_a_backup_of_version_02_keeps_the_defaults_of_that_version(tmp_path):
    """Those defaults, given here as arguments, are stored just as that version stored them."""
    older = {"prior": bdl.priors.DEFAULT, "temperature": 1.0, "exploration": 0.7}
    older |= {"tolerance": 0.05, "full_batch": False}
    models = [with_a_trained_layer(**older), with_a_trained_layer()]
    for model in models:
        data = bdl.batches(*problems.classification(), batch_size=2, seed=0)
        problems.fit(model, data, callbacks=[bdl.callbacks.BackupAndRestore(tmp_path)])
    assert settings_of(models[1]) == settings_of(models[0])
    assert models[1].optimizer.prior is bdl.priors.DEFAULT


def test_a_model_that_fit_builds_gets_its_priors_without_a_collector():
    model = keras.Sequential([keras.layers.Dense(3)])
    model.compile(AutoSGHMC(num_data=48, steps=20), bdl.likelihoods.Categorical())
    problems.fit(model, bdl.batches(*problems.classification(), batch_size=24))
    kinds = [type(prior) for prior in model.optimizer.prior.values()]
    assert kinds == [bdl.priors.Hierarchical, bdl.priors.Normal]


def test_weights_of_version_02_keep_the_defaults_of_that_version():
    models, saved = [with_a_trained_layer(steps=10_000) for _ in range(2)], {}
    for model in models:
        model.optimizer.build(model.trainable_weights)
    models[0].optimizer.iterations.assign(5)
    models[0].optimizer.save_own_variables(saved)
    del saved["chosen"]
    models[1].optimizer.load_own_variables(saved)
    expected = {"prior": "default", "temperature": 1, "cycles": 2, "exploration": 0.7}
    assert settings_of(models[1]).items() >= expected.items()
