"""Both users of the one copier keep all that a model has learned, and share nothing with it."""

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._keras.keras_internals import all_layers

X = np.random.default_rng(0).normal(100, 10, (8, 2)).astype("float32")


def at_means(model):
    return bdl.to_mean_field(model, num_data=8, layers="head", use_mean=True)


@pytest.fixture(params=[bdl.layers.with_solver, at_means])
def copier(request):
    return request.param


def finished(inputs, hidden):
    block = bdl.layers.SDEBNN(keras.layers.Dense(2), num_data=8, sigma=0.0, num_steps=2)
    return keras.Model(inputs, keras.layers.Dense(1, name="head")(block(hidden)))


def assert_faithful(copy, model, x):
    np.testing.assert_allclose(copy(x), model(x), rtol=1e-6)
    assert set(all_layers(copy)).isdisjoint(all_layers(model))


def test_adapted_statistics_and_vocabularies_are_kept(copier):
    scaling, lookup = (
        keras.layers.Normalization(),
        keras.layers.IntegerLookup(output_mode="one_hot"),
    )
    codes = np.array([7, 7, 7, 3, 3, 9, 7, 3])
    scaling.adapt(X), lookup.adapt(codes)
    inputs = [keras.Input((2,)), keras.Input((), dtype="int64")]
    model = finished(inputs, scaling(inputs[0]) + keras.layers.Dense(2)(lookup(inputs[1])))
    assert_faithful(copier(model), model, [X, codes])


def test_paths_are_kept_and_a_frozen_weight_stays_frozen(copier):
    block = bdl.layers.SDEBNN(keras.layers.Dense(2), num_data=8, sigma=0.0, num_steps=2)
    layers = [keras.layers.Dense(2, name="first"), block, keras.layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((2,)), *layers], name="net")
    layers[0].bias.trainable = False
    first = copier(model).layers[0]
    assert (first.kernel.trainable, first.bias.trainable) == (True, False)
    assert first.kernel.path.endswith("first/kernel")
    assert problems.IS_OLD_KERAS or first.kernel.path == "net/first/kernel"


class Holder(keras.Layer):
    """Its config holds a function, an array or a layer as it is."""

    def __init__(self, held, **kwargs):
        super().__init__(**kwargs)
        self.held = held

    def call(self, x):
        return self.held(x) if callable(self.held) else x - np.asarray(self.held, "float32")

    def get_config(self):
        return super().get_config() | {"held": self.held}


def test_a_layer_that_two_wrappers_hold_stays_one_whatever_other_configs_hold():
    shared, inputs = keras.layers.LayerNormalization(), keras.Input((4, 2))
    hidden = Holder(X[0])(keras.layers.TimeDistributed(shared)(inputs))
    hidden = keras.layers.TimeDistributed(shared)(Holder(keras.ops.sin)(hidden))
    model = finished(inputs, hidden)
    copy = at_means(model)
    assert_faithful(copy, model, X.reshape(2, 4, 2))
    assert len({layer.layer for layer in copy.layers if hasattr(layer, "layer")}) == 1


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda layer, x: Holder(layer)(x), "would use the model's own layers"),
        (lambda layer, x: keras.layers.TimeDistributed(layer)(layer(x)), "would train alone"),
    ],
)
def test_sharing_that_cannot_be_kept_is_refused_unless_it_is_frozen(use, words):
    inputs, x, shared = keras.Input((4, 2)), X.reshape(2, 4, 2), keras.layers.Dense(2)
    model = finished(inputs, use(shared, inputs))
    with pytest.raises(ValueError, match=words):
        at_means(model)
    shared.trainable = False
    np.testing.assert_allclose(at_means(model)(x), model(x), rtol=1e-6)


def test_a_subclassed_model_keeps_its_class():
    class Scaled(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.scaling = keras.layers.Normalization()
            self.block = bdl.layers.SDEBNN(keras.layers.Dense(2), num_data=8, sigma=0.0)

        def call(self, x):
            return self.block(self.scaling(x))

    model = Scaled()
    model.scaling.adapt(X)
    model(X)
    copy = bdl.layers.with_solver(model)
    assert type(copy) is Scaled
    assert_faithful(copy, model, X)
