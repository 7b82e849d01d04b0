"""The layers' samples, against their exact moments and the stock layers."""

from unittest import mock

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import backends, problems, processes, variational
from tests.backends import tf
from tests.variational import dense, stack
from tfp_bdl.layers import MeanFieldConv1D, MeanFieldConv2D, MeanFieldConv3D, _gaussian

ESTIMATORS = ["local", "flipout", "sampling"]
CONVOLUTIONS = [
    (MeanFieldConv1D, (9, 2), {"kernel_size": 3, "padding": "causal", "dilation_rate": 2}),
    (MeanFieldConv1D, (2, 9), {"kernel_size": 2, "data_format": "channels_first"}),
    (MeanFieldConv2D, (6, 7, 2), {"kernel_size": (3, 2), "strides": 2, "padding": "same"}),
    (MeanFieldConv2D, (5, 5, 4), {"kernel_size": 2, "groups": 2}),
    (MeanFieldConv3D, (4, 4, 4, 1), {"kernel_size": 2, "strides": (1, 2, 1), "use_bias": False}),
]


def randomised(layer, shape):
    layer.build((None, *shape))
    rng = np.random.default_rng(1)
    for variable in layer.trainable_weights:
        variable.assign(rng.normal(size=variable.shape))
    return layer


def draws_of(layer, x, count):
    """As in Keras's own step. In any other trace, the local estimator gives way to sampling."""
    with mock.patch.object(_gaussian, "may_be_differentiated", return_value=False):
        return backends.scan(lambda _: layer(x), layer.variables, keras.ops.zeros(count))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("units", [2, 350], ids=["plain", "fused"])
def test_outputs_have_the_exact_mean_and_variance(estimator, units):
    layer = randomised(dense(units, estimator=estimator), (3,))
    x = np.array([[1, -2, 0.5], [1, -2, 0.5], [0, 0, 0]], "float32")
    means, scales = variational.fitted(layer)
    features = np.column_stack([x, np.ones(3)])
    z = (draws_of(layer, np.float32(x), 2000) - features @ means) / np.sqrt(features**2 @ scales**2)
    assert np.abs(z.mean(axis=0)).max() < 0.1
    np.testing.assert_allclose(z.var(axis=0), 1, atol=0.14)
    # Only plain sampling gives two equal examples the same weights.
    assert np.mean(z[:, 0] * z[:, 1]) == pytest.approx(float(estimator == "sampling"), abs=0.07)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_convolution_has_the_exact_variance_and_its_estimators_correlation(estimator):
    layer = MeanFieldConv1D(2, 2, num_data=1, estimator=estimator)
    _, scales = variational.fitted(randomised(layer, (3, 1)))
    draws = draws_of(layer, np.full((1, 3, 1), 2, "float32"), 2000)[:, 0]
    np.testing.assert_allclose(draws.var(axis=0), [[4, 4, 1] @ scales**2] * 2, rtol=0.12)
    correlation = np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1]
    assert correlation == pytest.approx(float(estimator != "local"), abs=0.08)


@pytest.mark.parametrize(("kind", "shape", "options"), CONVOLUTIONS)
def test_at_its_means_a_convolution_is_the_stock_one(kind, shape, options):
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    stock = randomised(kind._stock_class(4, activation="softmax", **options), shape)
    model = bdl.to_mean_field(keras.Sequential([keras.Input(shape), stock]), num_data=2)
    assert type(model.layers[0]) is kind
    # On a CPU without oneDNN, Keras 3.13 runs `channels_first` only under XLA.
    expected = tf.function(stock, jit_compile=True)(x)
    assert model.output_shape[1:] == expected.shape[1:]
    with bdl.layers.posterior_mean(model):
        np.testing.assert_allclose(model(x), expected, atol=1e-5)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_mean_mode_reaches_a_traced_function_and_ends(estimator):
    model, x = stack((3,), dense(2, estimator=estimator)), np.ones((1, 3), "float32")
    assert (model.predict_on_batch(x) != model.predict_on_batch(x)).all()
    with bdl.layers.posterior_mean(model):
        np.testing.assert_allclose(model.predict_on_batch(x), x @ model.weights[0].numpy(), 1e-6)
    assert (model.predict_on_batch(x) != model.predict_on_batch(x)).all()


@pytest.mark.parametrize(
    ("batch_size", "estimator"), [(8, "local"), (32, "flipout"), (64, "sampling")]
)
def test_training_reaches_the_elbos_optimum_at_any_batch_size(batch_size, estimator):
    x, y = variational.regression()
    layer, steps = dense(1, prior=bdl.priors.Normal(0.2), estimator=estimator), 4000
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.015, steps))
    model = stack((3,), layer, optimizer=optimizer, steps_per_execution=steps, jit_compile=False)
    rows = np.argsort(np.random.default_rng(0).random((steps, 64)))[:, :batch_size]
    problems.fit(model, tf.data.Dataset.from_tensor_slices((x[rows], y[rows])))
    means, scales = variational.fitted(layer)
    best, best_scales = variational.optimum(x, y, 0.25, 0.2)
    np.testing.assert_array_less(np.abs(means - best), 0.25 * best_scales)
    np.testing.assert_allclose(scales, best_scales, rtol=0.08)


def test_a_seed_sets_the_means_and_the_noise():
    x = keras.ops.ones((2, 3))
    first, same, other = (dense(2, seed=seed)(x) for seed in (2**32 - 1, 2**32 - 1, 0))
    np.testing.assert_array_equal(first, same)
    assert np.not_equal(first, other).all()


def test_sampling_leaves_batch_norms_statistics_alone():
    model = stack((3,), dense(2), keras.layers.BatchNormalization())
    before = model.layers[1].get_weights()
    assert (np.array(model(np.ones((4, 3)))).std(axis=0) > 0).all()
    variational.assert_weights_equal(model.layers[1], before)


@pytest.mark.parametrize(
    ("policy", "jit_compile"),
    [("float32", True), ("float64", False), ("mixed_bfloat16", False), ("mixed_float16", False)],
)
def test_it_trains_in_every_precision_and_under_xla(policy, jit_compile):
    keras.config.set_dtype_policy(policy)
    x, y = variational.regression()
    body = dense(64), dense(1, use_bias=False)  # Only the first is wide enough for fused noise.
    model = stack((3,), *body, optimizer=keras.optimizers.SGD(0.005), jit_compile=jit_compile)
    nll = problems.fit(model, bdl.batches(x, y, batch_size=8), epochs=6).history["nll"]
    assert nll[-1] < 0.5 * nll[0]


def test_sequences_keep_their_mask():
    inputs = keras.Input((None,), dtype="int32")
    steps = keras.layers.Embedding(5, 2, mask_zero=True)(inputs)
    model = keras.Model(inputs, dense(1)(steps))
    model.compile("adam", bdl.likelihoods.Normal(1.0))
    logs = model.train_on_batch(np.array([[1, 2, 0]]), np.array([[0, 0, 1e3]]), return_dict=True)
    assert logs["nll"] < 10


def test_it_runs_under_time_distributed_at_any_length():
    model = stack((None, 2), keras.layers.TimeDistributed(layer := dense(1)))
    logs = model.test_on_batch(np.ones((2, 5, 2)), np.ones((2, 5, 1)), return_dict=True)
    assert logs["kl"] == pytest.approx(float(layer.kl()) / 64)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"num_data": 0}, "`num_data`"),
        ({"kl_weight": -1}, "`kl_weight`"),
        ({"estimator": "other"}, "`estimator`"),
        ({"initial_scale": 0}, "`initial_scale`"),
        ({"prior": None}, "`prior`"),
        ({"prior": 1.0}, "`prior`"),
        ({"kernel_regularizer": "l2"}, "`prior` takes its place"),
    ],
)
def test_bad_arguments_are_named(options, match):
    with pytest.raises((TypeError, ValueError), match=match):
        dense(1, **options)


def test_bad_geometry_is_named():
    with pytest.raises(ValueError, match="padding"):
        MeanFieldConv2D(2, 3, padding="causal", num_data=1)
    with pytest.raises(ValueError, match="`groups`"):
        MeanFieldConv2D(2, 3, groups=2, num_data=1).build((None, 4, 4, 3))


def test_the_repr_shows_the_arguments_that_were_given():
    assert repr(dense(2, seed=1)) == "MeanFieldDense(units=2, num_data=64, seed=1)"
    options = {"prior": bdl.priors.Laplace(2), "kernel_initializer": "ones", "seed": 1}
    assert repr(MeanFieldConv1D(2, 3, num_data=4, name="first", **options)) == (
        "MeanFieldConv1D(filters=2, kernel_size=(3,), num_data=4, prior=Laplace(scale=2.0), "
        "kernel_initializer=Ones(), seed=1, name='first')"
    )


def of_every_kind(units):
    by_name = {"bias": bdl.priors.Laplace(2), "kernel": bdl.priors.Normal(0.5)}
    return stack(
        (2, 2, 2, 1),
        MeanFieldConv3D(2, 1, num_data=4, prior=by_name),
        keras.layers.Reshape((4, 2, 2)),
        MeanFieldConv2D(2, 2, num_data=4, estimator="flipout", activation="tanh"),
        keras.layers.Reshape((3, 2)),
        MeanFieldConv1D(2, 3, num_data=4, estimator="sampling", kl_weight=0.5),
        dense(units),
        run_eagerly=True,
    )


@backends.only_tensorflow  # JAX would compile each operation of an eager step.
def test_a_saved_model_carries_on_exactly(tmp_path):
    model, x, y = of_every_kind(2), np.ones((4, 2, 2, 2, 1), "float32"), np.ones((4, 1, 2))
    model.train_on_batch(x, y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    for each in (model, loaded):
        each.train_on_batch(x, y)
    np.testing.assert_array_equal(loaded(x), model(x))


SERVE = """
import sys, numpy as np, tensorflow as tf
exported, x = tf.saved_model.load(sys.argv[1]), np.ones((4, 2, 2, 2, 1), "float32")
assert np.all(exported.serve(x) != exported.serve(x))
"""


@pytest.mark.slow
@backends.only_tensorflow
def test_an_exported_model_samples_in_another_process(tmp_path):
    of_every_kind(64).export(tmp_path / "exported", verbose=False)
    result = processes.run_python(SERVE, tmp_path / "exported")
    assert result.returncode == 0, result.stderr
