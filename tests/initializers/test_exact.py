"""I-BLM against regressions solved in closed form."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems, variational
from tests.layers.test_mean_field import CONVOLUTIONS
from tests.variational import assert_fitted, dense, optimum, regression, stack
from tfp_bdl.initializers import _regression, iblm

LIKELIHOODS = bdl.likelihoods


def transformed(indicators, alpha=0.01):
    variance = np.log(1 + 1 / (indicators + alpha))
    return np.log(indicators + alpha) - variance / 2, variance


@pytest.mark.parametrize(("size", "features"), [(64, 3), (10, 25), (20_000, 2)])
def test_a_linear_layer_starts_at_the_elbos_optimum(size, features):
    x, y = regression(size, features, targets=2)
    layer = dense(2, size, prior=bdl.priors.Normal(0.3))
    iblm(stack((features,), layer), x, y)
    assert_fitted(layer, optimum(x, y, prior_scale=0.3))


def test_a_sample_of_the_data_counts_for_all_of_it():
    x, y = regression()
    iblm(stack((3,), layer := dense(1, num_data=640)), x, y)
    assert_fitted(layer, optimum(np.tile(x, (10, 1)), np.tile(y, (10, 1))))


@pytest.mark.parametrize("size", [64, 9, 4])
@pytest.mark.parametrize(
    ("activation", "loss"),
    [(None, LIKELIHOODS.Categorical()), ("softmax", "categorical_crossentropy")],
)
def test_classes_are_regressed_through_the_dirichlet_transform(size, activation, loss):
    x, labels = problems.classification(size)
    layer = dense(3, size, activation=activation)
    iblm(stack((4,), layer, loss=loss), x, np.eye(3)[labels] if activation else labels, alpha=0.01)
    assert_fitted(layer, optimum(x, *transformed(np.eye(3)[labels])))


@pytest.mark.parametrize("labels", [1, 2], ids=["binary", "multi-label"])
def test_a_logit_is_the_difference_of_two_classes(labels):
    x, y = regression(targets=labels)
    iblm(stack((3,), layer := dense(labels), loss=LIKELIHOODS.Bernoulli()), x, y > 0, alpha=0.01)
    yes, no = (optimum(x, *transformed(side), 0.5**0.5) for side in (y > 0, y <= 0))
    assert_fitted(layer, (yes[0] - no[0], np.hypot(yes[1], no[1])))


@pytest.mark.parametrize(("kind", "shape", "options"), CONVOLUTIONS)
def test_a_convolution_is_the_regression_on_its_patches(kind, shape, options):
    options, rng = options | {"use_bias": True}, np.random.default_rng(0)
    layer = kind(4, num_data=5, **options)
    model = stack(shape, layer)
    x, y = rng.normal(size=(5, *shape)), rng.normal(size=(5, *model.output_shape[1:]))
    iblm(model, x, y)
    # Keras's own convolution picks out the patches, with a filter for each weight.
    size, groups = np.prod(layer.kernel.shape[:-1]), layer.groups
    picker = kind._stock_class(int(size) * groups, **options)
    picker.build(x.shape)
    picker.kernel.assign(np.tile(np.eye(size), groups).reshape(picker.kernel.shape))
    axis = 1 if "data_format" in options else -1
    patches, targets = (np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis]) for a in (picker(x), y))
    fits = map(optimum, np.hsplit(patches, groups), np.hsplit(targets, groups))
    assert_fitted(layer, [np.hstack(parts) for parts in zip(*fits, strict=True)])


def test_a_hidden_convolution_that_sees_one_patch_is_a_hidden_dense_layer():
    x, y = regression(features=4)
    conv, flat = bdl.layers.MeanFieldConv1D(5, 2, num_data=64), dense(5)
    images = stack((2, 2), conv, keras.layers.Flatten(), dense(1))
    iblm(images, x.reshape(-1, 2, 2), y, seed=0, rescale_filters=False)
    iblm(stack((4,), flat, dense(1)), x, y, seed=0)
    assert_fitted(conv, variational.fitted(flat))
    iblm(images, x.reshape(-1, 2, 2), y)
    np.testing.assert_allclose((x @ conv.kernel.numpy().reshape(4, 5)).std(axis=0), 1, rtol=1e-4)


def test_a_pooled_convolution_regresses_on_its_mean_patch():
    x, y = np.random.default_rng(0).normal(size=(64, 5, 3)), regression()[1]
    layer = bdl.layers.MeanFieldConv1D(1, 1, num_data=64)
    iblm(stack((5, 3), layer, keras.layers.GlobalAveragePooling1D()), x, y)
    assert_fitted(layer, optimum(x.mean(axis=1), y))


def test_what_the_model_adds_to_its_output_layer_or_multiplies_it_by_is_allowed_for():
    (x, y), inputs, layer = regression(), keras.Input((3,)), dense(1)
    model = keras.Model(inputs, 3 * layer(inputs) + inputs[:, :1])
    iblm(model, x, y, likelihood=LIKELIHOODS.Laplace(0.5))
    assert_fitted(layer, optimum(x, (y - x[:, :1]) / 3, 2 * 0.5**2 / 9))


def test_every_call_of_a_time_distributed_layer_gives_rows():
    (x, y), layer = regression(), dense(1, num_data=16)
    iblm(stack((4, 3), keras.layers.TimeDistributed(layer)), x.reshape(16, 4, 3), y.reshape(16, 4))
    assert_fitted(layer, optimum(x, y))


def test_every_step_is_a_row_but_for_padding():
    x, y = regression()
    x[3::4], y[3::4], layer = 0, 100, dense(1, num_data=16)
    iblm(stack((4, 3), keras.layers.Masking(), layer), x.reshape(16, 4, 3), y.reshape(16, 4))
    assert_fitted(layer, optimum(x[x.any(axis=1)], y[x.any(axis=1)]))


def test_each_head_gets_its_own_target():
    (x, y), inputs = regression(), keras.Input((3,))
    labels, value, kind = x.argmax(axis=1), dense(1, name="value"), dense(3, name="kind")
    model = keras.Model({"x": inputs}, {"value": value(inputs), "kind": kind(inputs)})
    model.compile(loss={"value": LIKELIHOODS.Normal(0.5), "kind": LIKELIHOODS.Categorical()})
    iblm(model, {"x": x}, {"kind": labels, "value": y}, alpha=0.01)
    assert_fitted(value, optimum(x, y))
    assert_fitted(kind, optimum(x, *transformed(np.eye(3)[labels])))


@pytest.mark.parametrize("kind", ["learned", "one layer", "two layers"])
def test_a_noise_that_the_model_learns_starts_at_the_residuals(kind):
    (x, y), inputs = regression(2000, targets=2), keras.Input((3,))
    first = dense(4 if kind == "one layer" else 2, 2000)
    outputs = first(inputs)
    if kind == "learned":
        outputs = bdl.layers.LearnedScale(5.0)(outputs)
    elif kind == "two layers":
        outputs = keras.layers.Concatenate()([outputs, dense(2, 2000)(inputs)])
    iblm(model := keras.Model(inputs, outputs), x, y * [1, 3], likelihood=LIKELIHOODS.Normal())
    np.testing.assert_allclose(keras.ops.softplus(model(x)[:9, 2:]), [[0.5, 1.5]] * 9, rtol=0.08)
    scales = variational.fitted(first)[1][:, :2]
    np.testing.assert_allclose(scales, optimum(x, y, np.square([0.5, 1.5]))[1], rtol=0.05)


@pytest.mark.parametrize(
    ("features", "units", "size"), [(3, 4, 1.0), (20, 4, 1.0), (20, 40, 1.0), (20, 4, 1e4)]
)
def test_units_on_their_own_batches_in_the_primal_and_dual_forms(features, units, size):
    rng = np.random.default_rng(0)
    x = (size * rng.normal(size=(30, features))).astype("float32")
    x[:, -1] = 1
    rows = rng.integers(30, size=(units, 8))
    y, w = rng.normal(size=rows.shape), rng.uniform(1, 4, rows.shape)
    found = _regression.on_own_batches(x, rows, y, w, prior_precision=4.0)
    for unit, own in enumerate(rows):
        mean, scale = optimum(x[own, :-1], y[unit, :, None], 1 / w[unit, :, None], 0.5)
        np.testing.assert_allclose(found.mean[:, [unit]], mean, rtol=1e-3, atol=1e-5 / size)
        np.testing.assert_allclose(found.variance[:, [unit]], scale**2, rtol=1e-4)


def test_a_sample_too_small_for_the_features_counts_once():
    x, y = regression(10, 25)
    iblm(stack((25,), layer := dense(1, num_data=1000)), x, y)
    assert_fitted(layer, optimum(x, y))


def test_a_filter_does_not_magnify_the_noise_between_nearly_equal_pixels():
    """With equal pixels of variance 1, the shortest filter of four taps has 1/4 in each."""
    rng = np.random.default_rng(0)
    level = rng.normal(size=(512, 1, 1))
    x, y = (
        level + 0.01 * rng.normal(size=(512, 32, 1)),
        0.3 * level[:, 0] + rng.normal(size=(512, 1)),
    )
    conv = bdl.layers.MeanFieldConv1D(8, 4, activation="relu", num_data=512)
    model = keras.Sequential(
        [
            keras.Input((32, 1)),
            conv,
            keras.layers.Flatten(),
            bdl.layers.MeanFieldDense(1, num_data=512),
        ]
    )
    model.compile("adam", bdl.likelihoods.Normal(1.0))
    bdl.initializers.iblm(model, x, y, seed=0, verbose=0)
    np.testing.assert_allclose(np.abs(conv.kernel.numpy()), 0.25, rtol=0.15)
