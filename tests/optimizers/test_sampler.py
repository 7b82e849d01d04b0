"""What every sampler does as a Keras optimizer."""

import itertools

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, problems
from tests.backends import ON_JAX, tf
from tfp_bdl._chain import ChainState, Dynamics, step
from tfp_bdl._rules import Automatic, Hamiltonian
from tfp_bdl.optimizers import PSGLD, SGHMC, SGLD

X, Y = problems.classification()
CYCLES = bdl.schedules.Cyclical(0.01, steps_per_cycle=4, exploration=0.5)
each_sampler = pytest.mark.parametrize("sampler", [SGLD, SGHMC, PSGLD])


def data(**options):
    return bdl.batches(X, Y, batch_size=16, seed=0, **options)


def compiled(optimizer, **options):
    keras.utils.set_random_seed(1)
    model = problems.dense()
    model.compile(optimizer, bdl.likelihoods.Categorical(), **options)
    return model


def trained_kernel(optimizer, **options):
    model = compiled(optimizer, **options)
    problems.fit(model, data(), epochs=2)
    assert model.jit_compile == options.get("jit_compile", ON_JAX)
    return model.get_weights()[0]


def test_sghmc_at_temperature_zero_is_sgd_with_momentum():
    ours = trained_kernel(SGHMC(0.1, num_data=48, prior=None, temperature=0))
    np.testing.assert_allclose(ours, trained_kernel(keras.optimizers.SGD(0.1, 0.9)), atol=1e-6)


@each_sampler
def test_the_same_chain_in_fit_and_a_tape_loop_eager_graph_and_xla(sampler):
    model = compiled(sampler(CYCLES, num_data=48, seed=3))
    for x, y in data().repeat(2):
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
    for mode in ({}, {"run_eagerly": True}, {"jit_compile": True}):
        kernel = trained_kernel(sampler(CYCLES, num_data=48, seed=3), **mode)
        np.testing.assert_allclose(kernel, model.get_weights()[0], atol=1e-5)


def test_seeds():
    assert (
        np.abs(
            trained_kernel(SGLD(0.1, num_data=48)) - trained_kernel(SGLD(0.1, num_data=48, seed=1))
        ).min()
        > 0
    )
    seeds = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        seeds.append([SGLD(0.1, num_data=1).seed, SGLD(0.1, num_data=1).seed])
    assert seeds[0] == seeds[1]
    assert seeds[0][0] != seeds[0][1]


@pytest.mark.parametrize("size", [100, 20_000])
def test_noise_comes_only_in_sampling_stages_and_follows_the_temperature(size):
    variables = [keras.Variable(np.zeros(size, "float32")) for _ in range(2)]
    optimizer = SGLD(CYCLES, num_data=1, prior=None)
    optimizer.build(variables)
    take_step = tf.function(lambda: optimizer.apply([tf.zeros(size), None]))
    moved = []
    for index in range(8):
        optimizer.temperature = 0 if index == 6 else 1
        before = variables[1].numpy()
        take_step()
        moved.append(bool((variables[1].numpy() != before).any()))
    assert moved == [False, False, True, True, False, False, False, True]
    assert abs(np.corrcoef(variables[0].numpy(), variables[1].numpy())[0, 1]) < 4 / size**0.5


SHAPES = [(4, 3), (3,), (), (3, 4), (3,)]


def after_steps(optimizer, groups, dtypes=("float32",)):
    """Each group of variables is updated by a call of its own, all at the same step."""
    rng = np.random.default_rng(0)
    variables = [
        keras.Variable(rng.normal(size=shape), dtype=dtype, name=f"v{number}")
        for number, (shape, dtype) in enumerate(zip(SHAPES, itertools.cycle(dtypes)))
    ]
    optimizer.build(variables)
    for index in range(4):
        for group in groups:
            optimizer.iterations.assign(index)
            own = [variables[number] for number in group]
            optimizer.apply([(1 + index) * keras.ops.sin(each) for each in own], own)
    return np.concatenate([np.ravel(each) for each in (*variables, *optimizer.variables)])


def test_variables_move_alike_in_a_bundle_and_alone():
    def sampler():
        prior = {"v[01]": bdl.priors.Hierarchical(), "v2": None, ".*": bdl.priors.Laplace()}
        return bdl.optimizers.AutoSGHMC(num_data=10, steps=20, prior=prior, seed=0)

    together = after_steps(sampler(), [[4, 2, 0, 1, 3]])
    np.testing.assert_allclose(
        together, after_steps(sampler(), [[0], [1], [2], [3, 4]]), 1e-4, 1e-6
    )


@pytest.mark.skipif(not ON_JAX, reason="needs jax.vmap")
def test_a_step_maps_over_chains_with_their_own_seeds_and_temperatures():
    weights = [keras.ops.ones(shape) for shape in SHAPES]
    rule = Automatic(10, 20).checked().rule([each.size for each in weights])
    dynamics = Dynamics(rule, weights, [bdl.priors.Normal()] * len(weights), num_data=10)

    @backends.jax.jit
    def moved(seed, temperature):
        states, index = dynamics.join(list(map(rule.init, weights))), keras.ops.array(0)
        chain = step(dynamics, ChainState(weights, states, index, seed, temperature), weights)
        return step(dynamics, chain, chain.weights).weights[0]

    seeds, temperatures = np.uint32([1, 2, 2]), np.float32([1, 1, 0.1])
    together = backends.jax.vmap(moved)(seeds, temperatures)
    np.testing.assert_allclose(together, list(map(moved, seeds, temperatures)), rtol=1e-6)
    assert len(np.unique(together, axis=0)) == 3


def test_optimizers_that_differ_in_one_setting_do_not_share_an_update():
    def sampler(prior=1.0, **options):
        prior = bdl.priors.Normal(prior)
        return SGLD(**{"learning_rate": 0.01, "num_data": 5, "seed": 0} | options, prior=prior)

    def path(optimizer):
        variable = keras.Variable(np.ones(3, "float32"))
        optimizer.apply([keras.ops.zeros(3)], [variable])
        return tuple(variable.numpy())

    settings = [
        {},
        {"num_data": 6},
        {"seed": 1},
        {"temperature": 2},
    ]
    cycles = (bdl.schedules.Cyclical(0.01, steps_per_cycle=4, exploration=e) for e in (0.0, 0.5))
    settings += [{"learning_rate": each, "seed": 2} for each in cycles]
    settings += [{"prior": scale} for scale in (2.0, np.full(3, 3.0), np.full(3, 4.0))]
    assert len({path(sampler(**options)) for options in settings}) == len(settings)


def test_a_users_rule_shares_no_update():
    class Scaled(Hamiltonian):
        """It inherits an `__eq__` that ignores `factor`."""

        def update(self, *arguments):
            displacement, state = super().update(*arguments)
            return self.factor * displacement, state

    def move(factor):
        optimizer, variable = SGHMC(0.1, num_data=5, seed=0), keras.Variable(np.zeros(3, "float32"))
        optimizer._rule = Scaled(0.9)
        optimizer._rule.factor = factor
        optimizer.apply([keras.ops.ones(3)], [variable])
        return variable.numpy()

    np.testing.assert_allclose(move(2.0), 2 * move(1.0), 1e-6)


@backends.only_tensorflow
@pytest.mark.parametrize("sampler", [SGLD, SGHMC])
def test_an_equal_optimizer_compiles_nothing_new(sampler, monkeypatch):
    """TensorFlow never frees compiled code, so each fit would leak several megabytes."""
    first, second = (sampler(0.1, num_data=7, seed=0) for _ in range(2))
    expected = after_steps(first, [range(5)], ("float32", "float64"))
    monkeypatch.setattr(type(first._rule), "update", None)
    found = after_steps(second, [range(5)], ("float32", "float64"))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (lambda: SGLD(0.1, num_data=5, seed=1), "SGLD(learning_rate=0.1, num_data=5, seed=1)"),
        (
            lambda: SGHMC(CYCLES, num_data=5, prior=None, seed=1),
            "SGHMC(learning_rate=Cyclical(peak=0.01, steps_per_cycle=4, exploration=0.5), "
            "num_data=5, prior=None, seed=1)",
        ),
        (lambda: bdl.optimizers.AutoSGHMC(num_data=5, seed=1), "AutoSGHMC(num_data=5, seed=1)"),
        (lambda: bdl.optimizers.VSGD(kappa_1=0.7), "VSGD(kappa_1=0.7, max_variance_ratio=30.0)"),
        (lambda: bdl.optimizers.ConstantVSGD(0.1), "ConstantVSGD(learning_rate=0.1)"),
        (lambda: bdl.schedules.Polynomial(0.1, offset=9), "Polynomial(initial=0.1, offset=9.0)"),
    ],
)
def test_the_repr_shows_the_settings(optimizer, expected):
    assert repr(optimizer()) == expected


def test_repeated_indices_add_up():
    variable = tf.Variable([0.0, 0.0])
    gradient = tf.IndexedSlices(tf.ones(2), tf.constant([1, 1]), tf.constant([2]))
    optimizer = PSGLD(0.1, num_data=1, prior=None, temperature=0, rho=0.75)
    optimizer.apply([gradient], [variable])
    np.testing.assert_allclose(optimizer.variables[-1], [0, 1])
    np.testing.assert_allclose(variable, [0, -0.2], rtol=1e-4)


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("float64", 1e-5), ("mixed_bfloat16", 0.02), ("mixed_float16", 0.01)]
)
def test_other_precisions_follow_the_float32_chain(policy, tolerance):
    start, posteriors = problems.dense().get_weights(), []
    for name in ("float32", policy):
        keras.config.set_dtype_policy(name)
        model = problems.dense()
        model.set_weights(start)
        optimizer = SGHMC(CYCLES, num_data=48, seed=0)
        loss = bdl.likelihoods.Categorical()
        posteriors.append(
            problems.collect(model, X, Y, loss, optimizer=optimizer, epochs=3).posterior
        )
    assert posteriors[1].steps == [3, 4, 7, 8]
    np.testing.assert_allclose(*(p.predict(X).mean() for p in posteriors), atol=tolerance)


def test_it_starts_from_the_weights_that_adam_trained():
    model = compiled(keras.optimizers.Adam(0.1))
    problems.fit(model, data(), epochs=5)
    trained = model.get_weights()[0]
    collector = problems.collect(model, X, Y, model.loss, optimizer=SGLD(1e-8, num_data=48))
    np.testing.assert_allclose(collector.posterior.get_weights(0)[0], trained, atol=1e-3)


def test_a_class_weight_multiplies_the_log_likelihood():
    weighted = compiled(SGLD(0.1, num_data=48, prior=None, temperature=0))
    problems.fit(weighted, data(), epochs=2, class_weight={0: 2, 1: 2, 2: 2})
    doubled = trained_kernel(SGLD(0.2, num_data=48, prior=None, temperature=0))
    np.testing.assert_allclose(weighted.get_weights()[0], doubled, atol=1e-6)


@each_sampler
def test_five_steps_a_reload_and_five_more_equal_ten(sampler, tmp_path):
    batches = list(itertools.islice(data().repeat(), 10))
    whole, halted = (compiled(sampler(CYCLES, num_data=48, seed=9)) for _ in range(2))
    problems.fit(whole, (batch for batch in batches))
    problems.fit(halted, (batch for batch in batches[:5]))
    halted.save(tmp_path / "model.keras")
    resumed = keras.saving.load_model(tmp_path / "model.keras")
    problems.fit(resumed, (batch for batch in batches[5:]))
    np.testing.assert_array_equal(resumed.get_weights()[0], whole.get_weights()[0])


def test_loading_weights_never_replaces_the_temperature_or_a_given_seed(tmp_path):
    path, saved = tmp_path / "a.weights.h5", compiled(SGLD(0.1, num_data=48, temperature=0.1))
    saved.optimizer.build(saved.trainable_weights)
    saved.optimizer.iterations.assign(7)
    saved.save_weights(path)
    with pytest.raises(ValueError, match=r"saved with a sampler at temperature 0\.1"):
        compiled(SGLD(0.1, num_data=48)).load_weights(path)
    for seed, expected in [(None, saved.optimizer.seed), (3, 3)]:
        model = compiled(SGLD(0.1, num_data=48, temperature=0.1, seed=seed))
        model.optimizer.build(model.trainable_weights)
        model.load_weights(path)
        assert (model.optimizer.seed, model.optimizer.iterations.numpy()) == (expected, 7)


def test_a_new_schedule_brings_its_own_stages():
    variable, optimizer = tf.Variable([0.0]), SGLD(CYCLES, num_data=1, prior=None)
    optimizer.apply([tf.zeros(1)], [variable])
    assert variable[0] == 0
    optimizer.learning_rate = bdl.schedules.Cyclical(0.01, steps_per_cycle=4, exploration=0)
    optimizer.apply([tf.zeros(1)], [variable])
    assert variable[0] != 0


def test_priors_stay_with_their_variables_when_automatic_names_change():
    first, second = problems.dense(), problems.dense()
    prior = {f"{first.layers[0].name}/kernel": bdl.priors.Normal(1.0), ".*": None}
    optimizer = SGLD(0.5, num_data=1, prior=prior, temperature=0)
    optimizer.build(first.weights)
    second.set_weights([np.ones((4, 3)), np.ones(3)])
    SGLD.from_config(optimizer.get_config()).apply([0 * w for w in second.weights], second.weights)
    assert [weight.mean() for weight in second.get_weights()] == [0.5, 1]


def test_divergence_is_an_error_even_without_a_collector():
    model = problems.dense(1)
    model.compile(SGLD(1e6, num_data=48), bdl.likelihoods.Normal(0.1))
    with pytest.raises(FloatingPointError, match="lower `learning_rate`"):
        problems.fit(model, data(), epochs=4)


@pytest.mark.parametrize(
    "bad",
    [
        {"num_data": 0},
        {"num_data": 1.5},
        {"num_data": None},
        {"learning_rate": -0.1},
        {"temperature": -1},
        {"momentum": 1},
        {"seed": 2**32},
        {"weight_decay": 0.1},
        {"use_ema": True},
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_bad_arguments(bad):
    [(name, value)] = bad.items()
    with pytest.raises((ValueError, TypeError), match=f"`{name}` must be .*{name}={value}"):
        SGHMC(**{"learning_rate": 0.1, "num_data": 10, **bad})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_constraint": "non_neg"}, "no constraint"),
        ({"dtype": "bfloat16"}, "float32 or float64"),
    ],
)
def test_variables_that_cannot_be_sampled(options, message):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, **options)])
    with pytest.raises(ValueError, match=message):
        SGLD(0.1, num_data=10).build(model.weights)
