import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfp_bdl as bdl
from tests import problems
from tests.backends import only_tensorflow, tf
from tfp_bdl._data import column_scaling

ROWS = np.arange(40)


def order(dataset):
    return np.concatenate([x for x, _ in dataset]).tolist()


def test_it_shows_its_sizes():
    dataset = bdl.batches(ROWS, batch_size=8, seed=1)
    assert repr(dataset) == str(dataset) == "<batches of 8, from 40 examples>"
    assert repr(dataset.map(lambda *parts: parts)).endswith("examples, mapped>")


@settings(max_examples=10)
@given(st.integers(1, 30), st.integers(1, 40))
def test_an_epoch_holds_each_pair_once(size, batch_size):
    dataset = bdl.batches(ROWS[:size], -ROWS[:size], batch_size=batch_size)
    pairs = [tuple(map(np.asarray, pair)) for pair in dataset]
    assert len(pairs) == len(dataset)
    assert sorted(np.concatenate([x for x, _ in pairs])) == list(range(size))
    assert all((x == -y).all() for x, y in pairs)


def test_order_is_a_function_of_seed_and_epoch():
    dataset = bdl.batches(ROWS, ROWS, batch_size=8, seed=1)
    next(iter(dataset))  # A peek changes nothing.
    epochs = [order(dataset) for _ in range(3)]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert order(bdl.batches(ROWS, ROWS, batch_size=7, seed=1, initial_epoch=2)) == epochs[2]
    assert order(bdl.batches(ROWS, ROWS, batch_size=8, seed=2)) != epochs[0]
    repeated = bdl.batches(ROWS, ROWS, batch_size=8, seed=1).repeat(3).prefetch(4)
    assert order(repeated) == epochs[0] + epochs[1] + epochs[2]


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_fit_sees_those_orders(steps_per_execution):
    seen = []

    def loss(y, outputs):
        tf.numpy_function(lambda rows: seen.extend(rows.ravel().tolist()), [y], [])
        return outputs

    model = problems.dense(1, inputs=1)
    model.compile("sgd", loss, steps_per_execution=steps_per_execution)
    problems.fit(model, bdl.batches(ROWS[:, None], ROWS, batch_size=8, seed=1), epochs=3)
    assert seen == order(bdl.batches(ROWS, ROWS, batch_size=8, seed=1).repeat(3))


@only_tensorflow
def test_dropping_the_remainder_makes_shapes_static():
    dataset = bdl.batches({"a": ROWS, "b": ROWS / 2}, batch_size=16, drop_remainder=True)
    assert len(dataset) == 2
    assert dataset.element_spec["b"] == tf.TensorSpec([16], tf.float32)


def test_a_pipeline_built_on_it_runs_without_the_tuner_that_can_stall_fit():
    dataset = bdl.batches(ROWS, batch_size=16).map(tf.negative, tf.data.AUTOTUNE).repeat(2)
    dataset = dataset.prefetch(tf.data.AUTOTUNE)
    assert dataset.options().autotune.enabled is False
    assert sorted(-np.concatenate(list(dataset))) == sorted([*ROWS, *ROWS])


def test_pandas_with_mixed_columns_and_a_shuffled_index():
    frame = pd.DataFrame({"a": [1, 2], "b": [True, False], "y": [0.5, 1.5]}, index=[7, 3])
    [(x, y)] = bdl.batches(frame[["a", "b"]], frame["y"], batch_size=2)
    assert sorted(np.column_stack([x, y]).tolist()) == [[1, 1, 0.5], [2, 0, 1.5]]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([1.0, np.nan], [0, 1], {}, r"`x` must be finite.*nan at index \(1,\)"),
        ([1.0, 2.0], [0, np.inf], {}, "`y` must be finite"),
        (pd.Series([1, None], dtype="Int64"), [0, 1], {}, "`x` must be finite"),
        ([], [], {}, "must not be empty"),
        ([1, 2, 3], [0, 1], {}, "equally many examples"),
        ([[1, 2], [3]], [0, 1], {}, "rectangular"),
        ([1], [0], {"batch_size": 0}, "batch_size=0"),
        ([1], [0], {"drop_remainder": True}, "at most the 1 examples"),
        ([1], [0], {"seed": -1}, "seed=-1"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        bdl.batches(x, y, **{"batch_size": 2, **options})


def test_a_backbones_features_share_one_scale_but_a_column_in_tiny_units_does_not():
    table = np.random.default_rng(0).normal(size=(200, 100)) * np.geomspace(0.01, 1, 100)
    table[:, 0] *= 1e-4
    assert np.flatnonzero(column_scaling(table).changes).tolist() == [0]
    assert len(set(column_scaling(table / 10).scale[1:])) == 1
    assert len(set(column_scaling(table * 1000).scale)) > 50
