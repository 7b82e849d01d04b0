import keras
import numpy as np
import pytest
from keras import layers

import tfp_bdl as bdl
from tests import problems, variational
from tfp_bdl.layers import mean_field_layers

X = np.random.default_rng(0).normal(size=(8, 4, 2)).astype("float32")


def pretrained():
    """With a branch, a bare operation, statistics, and a layer shared with a nested model."""
    shared = layers.Dense(3, "tanh", name="shared")
    inputs = keras.Input((4, 2))
    h = layers.Normalization()
    h.adapt(3 * X + 1)
    h = layers.BatchNormalization()(layers.Conv1D(3, 2, name="conv")(h(inputs)))
    h = shared(h) + keras.Sequential([shared, layers.Lambda(lambda t: 2 * t)], name="inner")(h)
    model = keras.Model({"x": inputs}, {"y": layers.Dense(2, name="last")(layers.Flatten()(h))})
    model({"x": X}, training=True)
    return model


def names(model):
    return sorted(layer.name for layer in mean_field_layers(model))


def test_the_copy_keeps_the_predictions_and_shares_nothing():
    model = pretrained()
    copy = bdl.to_mean_field(model, num_data=8)
    assert names(copy) == ["conv", "last", "shared"]
    assert len({layer.seed for layer in mean_field_layers(copy)}) == 3
    assert not {id(v) for v in model.weights} & {id(v) for v in copy.weights}
    with bdl.layers.posterior_mean(copy):
        np.testing.assert_allclose(copy({"x": X})["y"], model({"x": X})["y"], atol=1e-5)


def test_layers_are_chosen_by_object_name_model_or_function():
    model = pretrained()
    for choice, expected in [
        (model.layers[-1], ["last"]),
        (["conv", "inner"], ["conv", "shared"]),
        (lambda layer: isinstance(layer, layers.Dense), ["last", "shared"]),
    ]:
        assert names(bdl.to_mean_field(model, num_data=8, layers=choice)) == expected


def test_a_frozen_backbone_stays_frozen_and_deterministic():
    backbone = problems.dense()
    backbone.trainable = False
    copy = bdl.to_mean_field(keras.Sequential([backbone, layers.Dense(2, name="head")]), num_data=8)
    assert names(copy) == ["head"]
    assert len(copy.trainable_weights) == 4
    variational.assert_weights_equal(copy.layers[0], backbone.get_weights())


def test_a_dict_of_priors_is_matched_across_the_model():
    wide, narrow = bdl.priors.Normal(5), bdl.priors.Normal(0.5)
    copy = bdl.to_mean_field(pretrained(), num_data=8, prior={"last/bias": wide, ".*": narrow})
    last, conv = copy.get_layer("last"), copy.get_layer("conv")
    scales = [np.mean(p.stddev()) for p in (last.bias_prior, last.kernel_prior, conv.bias_prior)]
    assert scales == [5, 0.5, 0.5]


def test_a_regularizer_gives_way_only_to_a_prior_that_is_given():
    first = layers.TimeDistributed(layers.Dense(2, kernel_regularizer="l2"))
    for body in ([first], [layers.Dense(1, kernel_regularizer="l2")]):
        model = keras.Sequential([keras.Input((4, 2)), *body])
        with pytest.raises(ValueError, match="takes the place of the regularizers"):
            bdl.to_mean_field(model, num_data=8)
        copy = bdl.to_mean_field(model, num_data=8, prior=bdl.priors.Normal(1.0))
        np.testing.assert_allclose(sum(copy.losses), copy.layers[0].kl() / 8, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "options", "match"),
    [
        (lambda: problems.Constant(1), {}, "subclassed"),
        (lambda: keras.Sequential([layers.Dense(1)]), {}, "built"),
        (problems.dense, {"layers": ["missing"]}, "'missing'"),
        (problems.dense, {"layers": []}, "at least one"),
    ],
)
def test_what_cannot_be_converted_is_refused(build, options, match):
    with pytest.raises(ValueError, match=match):
        bdl.to_mean_field(build(), num_data=8, **options)


def test_a_fine_tuned_layer_of_a_frozen_model_and_an_adapted_vocabulary_are_kept():
    words, lookup = np.array([[7], [9], [9]]), layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(words)
    inputs = keras.Input((1,), dtype="int64")
    base = keras.Model(inputs, layers.Dense(2)(lookup(inputs)))
    base.trainable = False
    base.layers[-1].trainable = True
    copy = bdl.to_mean_field(keras.Sequential([inputs, base]), num_data=3)
    assert len(copy.trainable_weights) == 4
    with bdl.layers.posterior_mean(copy):
        np.testing.assert_allclose(copy(words), base(words), atol=1e-6)
