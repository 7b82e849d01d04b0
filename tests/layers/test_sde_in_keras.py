"""The SDE-BNN as a Keras layer: its loss, its draws, saving, precision and errors."""

import re

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import methods
from tests import tensors as xp
from tests.backends import only_jax, only_tensorflow, tf
from tests.sde_blocks import Field, block, constant, regression, small_block

X, Y = regression()
KL = 2 * 0.3**2 / (2 * 0.5**2)


def known_block(**options):
    """Its KL is `KL` on every path, and it adds the same random amount to every example."""
    settings = {"sigma": 0.5, "kl_estimator": "standard", "num_data": len(X), "num_steps": 2}
    return block(constant([0, 0]), 2, drift=constant([0.3, 0.3]), **settings | options)


def compiled(*layers, **options):
    model = keras.Sequential([keras.Input((2,)), *layers])
    model.compile(keras.optimizers.SGD(0.0), bdl.likelihoods.Normal(1.0), **options)
    return model


def test_logs_show_the_kl_beside_a_mean_field_layers_and_annealing_drives_it():
    head = bdl.layers.MeanFieldDense(2, num_data=len(X))
    model, annealing = compiled(known_block(), head), bdl.callbacks.KLAnnealing(lambda step: 0.25)
    history = model.fit(X, Y, batch_size=8, callbacks=[annealing], verbose=0).history
    np.testing.assert_allclose(history["kl"], (KL + head.kl()) / len(X), rtol=1e-5)
    np.testing.assert_allclose(history["loss"][0], history["nll"][0] + history["kl"][0] / 4, 1e-5)


def test_a_shared_layer_counts_once_and_has_one_path_in_a_pass():
    layer, inputs = known_block(), keras.Input((2,))
    model = keras.Model(inputs, [layer(inputs), layer(layer(inputs))])
    once, twice = model(X)
    np.testing.assert_allclose(twice - X, 2 * (once - X), atol=1e-6)
    np.testing.assert_allclose(sum(model.losses), KL / len(X), rtol=1e-5)
    assert np.abs(model(X)[0] - once).min() > 1e-3


def test_time_distributed_counts_once_and_has_one_path():
    model = keras.layers.TimeDistributed(known_block())
    outputs = model(np.zeros((3, 4, 2), "float32"))
    np.testing.assert_allclose(outputs, np.broadcast_to(outputs[0, 0], (3, 4, 2)))
    np.testing.assert_allclose(sum(model.losses), KL / len(X), rtol=1e-5)


def test_a_frozen_layer_adds_no_kl_and_is_the_same_process():
    layer = small_block()
    layer.trainable = False
    copy = bdl.layers.with_solver(layer)
    np.testing.assert_array_equal(copy(X), layer(X))
    assert layer.losses == copy.losses == []


def test_the_dynamics_may_be_frozen_alone_but_not_the_drift():
    assert not compiled(known_block(trainable=False)).trainable_weights
    layer = known_block()
    layer.dynamics.trainable = False
    layer(X)
    np.testing.assert_allclose(sum(layer.losses), KL / len(X), rtol=1e-5)
    layer.dynamics.trainable, layer.drift.trainable = True, False
    with pytest.raises(ValueError, match="would lose the KL"):
        layer(X)


def test_a_regularizer_of_the_users_is_kept():
    class One(keras.Regularizer):
        def __call__(self, bias):
            return 1.0

    dynamics = keras.layers.Dense(2, kernel_initializer="ones", kernel_regularizer="l2")
    drift = keras.layers.Dense(6, kernel_initializer="zeros", bias_regularizer=One())
    layer = block(dynamics, 2, drift=drift)
    layer(X)
    np.testing.assert_allclose(sum(layer.losses), 1.04, rtol=1e-6)


@only_tensorflow
def test_losses_after_a_traced_call_are_those_of_its_path():
    layer, twin = small_block(), small_block()
    tf.function(layer)(X), twin(X)
    np.testing.assert_allclose(sum(layer.losses), sum(twin.losses), rtol=1e-5)


def test_a_stateless_call_returns_the_kl_and_the_next_noise():
    layer = known_block()
    state = layer.trainable_variables, layer.non_trainable_variables
    first, moved, losses = layer.stateless_call(*state, X, return_losses=True)
    np.testing.assert_allclose(sum(losses), KL / len(X), rtol=1e-5)
    assert np.all(layer.stateless_call(state[0], moved, X)[0] != first)


@only_tensorflow
def test_training_inside_a_while_loop_is_refused():
    layer = known_block()

    def loss(x):
        tf.map_fn(layer, x[tf.newaxis])
        return sum(layer.losses)

    with pytest.raises(ValueError, match="must not be trained inside"):
        tf.function(loss)(X)


def test_training_inside_a_recurrent_cell_is_refused():
    class Cell(keras.Layer):
        state_size = 2

        def __init__(self):
            super().__init__()
            self.block = known_block()

        def call(self, inputs, states):
            return (outputs := self.block(inputs + states[0])), [outputs]

    model = compiled(keras.layers.RepeatVector(3), keras.layers.RNN(Cell()))
    with pytest.raises(Exception, match=r"must not be trained inside|an unexpected tracer"):
        model.fit(X, Y, verbose=0)


@only_jax
@pytest.mark.parametrize(
    "options", [{}, {"gradient": "reversible"}, {"rtol": 0.1, "max_steps": 50}]
)
def test_training_on_two_devices_is_that_on_one(options):
    def trained(distribution):
        with distribution.scope():
            model = keras.Sequential([keras.Input((2,)), small_block(num_data=len(X), **options)])
            model.compile(keras.optimizers.SGD(0.1), bdl.likelihoods.Normal(1.0))
            start = model.trainable_weights[0].numpy()
            model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
        return model.trainable_weights[0].numpy() - start

    moved = trained(methods.mirrored(2))
    assert np.abs(moved).max() > 1e-3
    np.testing.assert_allclose(moved, trained(methods.mirrored(1)), atol=1e-5)


def test_a_draw_is_one_function_and_leaves_the_model_alone():
    model = compiled(known_block(num_steps=8))
    weights, posterior = model.get_weights(), bdl.Posterior.from_model(model, num_draws=400, seed=0)
    shifts = posterior.predict_draws(X, verbose=0) - X
    few = posterior[:3].predict_draws(X[5:], batch_size=4, verbose=0)
    np.testing.assert_allclose(few, X[5:] + shifts[:3, :1], atol=1e-6)
    # Euler's h(1) sums the weights, so each step's noise counts by how long it then lasts.
    variance = 0.5**2 / 8 * np.sum((1 - (7 / 8) ** np.arange(8)) ** 2)
    assert np.var(shifts[:, 0]) == pytest.approx(variance, rel=0.2)
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_posterior_keeps_all_the_dynamics_weights():
    dynamics = Field(lambda weight, state, time: weight + dynamics.offset, [0, 0])
    dynamics.offset = dynamics.add_weight((), "ones", trainable=False)
    posterior = bdl.Posterior.from_model(compiled(block(dynamics, 2, sigma=0)), num_draws=1)
    dynamics.offset.assign(5.0)
    np.testing.assert_allclose(posterior.predict_draws(X, verbose=0)[0], X + 1, atol=1e-5)


def test_paths_run_from_the_inputs_and_the_learned_weights():
    layer = small_block(augment=1)
    paths = layer.paths(X, seed=0)
    np.testing.assert_allclose(paths.times, [0, 1 / 3, 2 / 3, 1])
    np.testing.assert_array_equal(paths.activations[0], np.pad(X, [(0, 0), (0, 1)]))
    np.testing.assert_equal([np.array(p[0]) for p in paths.weights], layer.dynamics.get_weights())


def test_another_solver_gives_a_copy_with_the_same_weights_and_likelihood():
    model = compiled(small_block(sigma=0))
    fine = bdl.layers.with_solver(model, num_steps=10, method="shark")
    adaptive = bdl.layers.with_solver(model, rtol=1e-3)
    np.testing.assert_allclose(adaptive(X), fine(X), atol=2e-3)
    assert np.abs(model(X) - fine(X)).max() > 0.02
    np.testing.assert_array_equal(bdl.layers.with_solver(adaptive, num_steps=3)(X), model(X))
    assert bdl.Posterior.from_model(fine, num_draws=1).likelihood is model.loss
    with pytest.raises(AttributeError, match=r"with_solver\(model, num_steps=5\)"):
        model.layers[0].num_steps = 5


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_failed_solve_is_never_silent(jit_compile):
    # These activations stay finite, though the weights do not.
    dynamics = Field(lambda weight, state, time: 0 * state, [0, 0])
    layer = block(dynamics, 2, drift=constant([np.inf, 0]), num_steps=1)
    state = [
        [v.value + 0 for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    ]

    def run(x):
        outputs, _, losses = layer.stateless_call(*state, x, return_losses=True)
        return outputs, sum(losses)

    if jit_compile:
        assert all(np.isnan(part).all() for part in xp.xla(run)(X))
    else:
        with pytest.raises(xp.SolveError, match="not finite"):
            xp.raising(run)(X)


@only_tensorflow
def test_a_backward_sweep_leaves_xla_free_to_take_other_inputs():
    layer, x = small_block(gradient="reversible"), xp.tensor(X)
    gradient = xp.xla(lambda x: xp.gradient(layer, x))
    [entry] = re.findall(r"ENTRY .*->", gradient.experimental_get_compiler_ir(x)("hlo"))
    assert "f32[16,2]" in entry  # Otherwise it is a constant, and each new one is compiled for.


def test_one_bad_example_leaves_the_others_alone():
    layer, x = small_block(sigma=0), np.float32([[np.inf, 0], *X[:2]])
    state = [
        [v.value + 0 for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    ]
    outputs = xp.xla(lambda x: layer.stateless_call(*state, x)[0])(x)
    np.testing.assert_allclose(outputs, [[np.nan] * 2, *layer(X[:2])], atol=1e-6)


def test_a_posterior_whose_solve_fails_raises():
    posterior = bdl.Posterior.from_model(compiled(small_block(rtol=1e-6, max_steps=3)), num_draws=1)
    with pytest.raises((RuntimeError, xp.SolveError), match="max_steps"):
        posterior.predict(X, verbose=0)


@only_jax
def test_a_jit_around_a_plain_call_is_refused_and_spoils_nothing():
    layer = known_block()
    with pytest.raises(ValueError, match="stateless_call"):
        xp.graph(layer)(X)
    assert np.isfinite(layer(X)).all()


def test_running_out_of_steps_is_an_error():
    with pytest.raises(xp.SolveError, match="ran out of steps"):
        small_block(rtol=1e-6, max_steps=3)(X)


@pytest.mark.parametrize(
    ("policy", "mode"), [("mixed_bfloat16", "reversible"), ("mixed_float16", "backprop")]
)
def test_mixed_precision_keeps_the_weights_and_the_kl_in_float32(policy, mode):
    def run():
        layer = small_block(gradient=mode)

        def loss():
            outputs, kl = layer(X), sum(layer.losses)
            return keras.ops.mean(keras.ops.cast(outputs, "float32") ** 2) + kl, (outputs, kl)

        (gradient,), rest = xp.gradient_in_variables(loss, layer.dynamics.weights[:1])
        return *rest, gradient

    _, exact_kl, exact_gradient = run()
    keras.config.set_dtype_policy(policy)
    outputs, kl, gradient = run()
    assert f"mixed_{outputs.dtype.name}" == policy
    np.testing.assert_array_equal(kl, exact_kl)
    np.testing.assert_allclose(gradient, exact_gradient, atol=0.03)


def test_the_reprs_show_the_settings_and_no_arrays():
    layer = small_block()
    assert repr(layer) == (
        "SDEBNN(dynamics=Functional(...), num_data=1, sigma=0.5, num_steps=3, drift=(2,), seed=0)"
    )
    assert repr(layer.paths(X)) == (
        "<SDEPaths at 4 depths: activations of shape (4, 16, 2), and 4 weight tensors>"
    )


@pytest.mark.slow
@only_tensorflow
def test_an_exported_model_still_samples(tmp_path):
    compiled(known_block()).export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    assert np.all(served.serve(X) != served.serve(X))


def test_the_classifier_folds_patches_into_channels_between_scales():
    model = bdl.layers.sde_classifier((4, 4, 1), 3, num_data=1, blocks=(1, 0, 2), filters=2, seed=7)
    blocks = [layer for layer in model.layers if isinstance(layer, bdl.layers.SDEBNN)]
    assert [layer.output.shape[1:] for layer in blocks] == [(4, 4, 3), (1, 1, 48), (1, 1, 48)]
    assert [layer.seed for layer in blocks] == [7, 8, 9]
    images = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype("float32")
    folded = keras.Model(blocks[0].output, blocks[1].input)(images)
    patches = images.reshape(2, 2, 2, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5)
    np.testing.assert_array_equal(folded, patches.reshape(2, 1, 1, 48))


@pytest.mark.parametrize(
    ("dynamics", "options", "culprit"),
    [
        (lambda: keras.layers.Dense(1), {}, r"shape \(None, 2\).*outputs \(None, 1\)"),
        (lambda: bdl.layers.dense_dynamics(2), {"augment": 1}, r"shape \(None, 3\).*inputs"),
        (lambda: keras.layers.Activation("tanh"), {}, "a model with weights"),
        (lambda: keras.layers.Dropout(0.5), {}, "a random layer"),
        (lambda: bdl.layers.MeanFieldDense(2, num_data=1), {}, "a random layer"),
        (lambda: keras.layers.Dense(2, activity_regularizer="l2"), {}, "activity regularizer"),
        (lambda: keras.Sequential([keras.layers.BatchNormalization()]), {}, "LayerNormalization"),
        (lambda: xp.tanh, {}, "a Keras model"),
        *(
            (lambda: keras.layers.Dense(2), {name: value}, name)
            for name, value in {
                "num_data": 0,
                "sigma": -1,
                "num_steps": 0,
                "augment": -1,
                "gradient": "exact",
                "kl_estimator": "landing",
                "drift": 32,
            }.items()
        ),
    ],
)
def test_bad_arguments_are_named(dynamics, options, culprit):
    with pytest.raises((TypeError, ValueError), match=culprit):
        block(dynamics(), 2, **options)
