"""`configs.describe`, which gives the public objects their `repr`."""

import collections

import keras
import numpy as np
import pytest

import tfp_bdl as bdl
from tfp_bdl._base import configs

Pair = collections.namedtuple("Pair", "first second", defaults=[0])


class Holder:
    def __init__(self, value, size=1, *, unkept=None):
        self.value, self.size = value, size


def test_arguments_come_in_the_constructors_order_without_their_defaults():
    layer = keras.layers.Conv2D(kernel_size=3, filters=4, use_bias=False)
    assert configs.describe(layer) == "Conv2D(filters=4, kernel_size=(3, 3), use_bias=False)"


def test_a_name_a_dtype_and_freezing_are_shown_only_where_the_user_chose_them():
    assert configs.describe(keras.layers.Dense(2)) == "Dense(units=2)"
    text = configs.describe(keras.layers.Dense(2, name="head", dtype="float16", trainable=False))
    assert text == "Dense(units=2, trainable=False, dtype='float16', name='head')"


def test_serialised_objects_are_shown_as_calls():
    schedule = bdl.schedules.Cyclical(0.01, steps_per_cycle=50)
    sampler = bdl.optimizers.SGLD(
        schedule, num_data=9, prior=bdl.priors.Normal(np.ones(40)), seed=1
    )
    assert configs.describe(sampler) == (
        "SGLD(learning_rate=Cyclical(peak=0.01, steps_per_cycle=50), num_data=9, "
        "prior=Normal(scale=<array of shape (40,)>), seed=1)"
    )


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(0.01), "0.01"),
        (np.array([1.0, 2.0]), "[1.0, 2.0]"),
        (np.zeros((30, 2)), "<array of shape (30, 2)>"),
        (list(range(100)), "[0, 1, 2, ... 100 in all]"),
        ({"kernel": (1,)}, "{'kernel': (1,)}"),
        (keras.activations.relu, "relu"),
        (keras.initializers.Constant(2.0), "Constant(value=2.0)"),
        (object(), "object(...)"),
        (Pair(np.ones(9)), "Pair(first=<array of shape (9,)>, second=0)"),
    ],
)
def test_an_object_without_a_config_is_described_by_its_attributes(value, text):
    assert configs.describe(Holder(value, size=1.0)) == f"Holder(value={text})"


def test_a_subclass_whose_config_raises_is_still_described():
    class Broken(Holder):
        def get_config(self):
            raise NotImplementedError

    assert configs.describe(Broken(3, size=2), value=4) == "Broken(value=4, size=2)"


def test_an_empty_tuple_is_not_taken_for_a_default_on_each_axis():
    assert configs.describe(Holder(3, size=())) == "Holder(value=3, size=())"
    assert configs.describe(Holder(3, size=(1, 1))) == "Holder(value=3)"


def test_a_subclass_with_its_own_constructor_shows_the_settings_that_it_passes_on():
    class Fixed(bdl.optimizers.SGLD):
        def __init__(self, size):
            super().__init__(0.1, num_data=size, seed=1)

    assert repr(Fixed(5)) == "Fixed(learning_rate=0.1, num_data=5, seed=1)"


def test_priors_around_a_model_show_their_family_and_scale():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    assert "1 variables: [Normal(scale=0.3, loc=<array" in repr(bdl.priors.around(model, 0.3))
