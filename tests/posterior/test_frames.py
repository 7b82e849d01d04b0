"""A data frame's columns are matched by label to those of training."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

import tfp_bdl as bdl
from tests import problems
from tfp_bdl._data import arrays
from tfp_bdl._keras.datasets import Ordered

X = pd.DataFrame(problems.classification()[0], columns=list("abcd"))
Y = pd.DataFrame({"u": X.a, "v": 2 * X.b})
PAIRS = np.random.default_rng(0).normal(size=(16, 2))
LIKELIHOOD = bdl.likelihoods.Normal(1.0)


def collected(x=X):
    return problems.collect(problems.dense(2), x, Y, LIKELIHOOD).posterior


def fitted_on_frames():
    model, collector = problems.dense(2), bdl.callbacks.SampleCollector()
    model.compile("sgd", LIKELIHOOD)
    model.fit(X, Y, validation_split=0.25, callbacks=[collector], verbose=0)
    return collector.posterior


def sampled():
    options = {"chains": 1, "epochs": 1700, "verbose": 0}
    return bdl.sample(problems.dense(2), X, Y, likelihood=LIKELIHOOD, **options)[-2:]


@pytest.mark.parametrize("make", [collected, fitted_on_frames, sampled])
def test_another_order_gives_the_same_numbers(make, tmp_path):
    make().save(tmp_path)
    posterior, x, y = bdl.Posterior.load(tmp_path), X[list("dabc")], Y[["v", "u"]]
    expected = posterior.evaluate(X.to_numpy(), Y.to_numpy())
    assert posterior.evaluate(x, y) == pytest.approx(expected)
    assert posterior.evaluate(iter([(x, y)])) == pytest.approx(expected)


def fitted_exactly(x, y=None):
    """Its first output is three times the first column, and its second is the second."""
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.diag([3.0, 1.0])])
    y = PAIRS * [3, 1] if y is None and not isinstance(x, Ordered) else y
    return bdl.laplace(model, x, y, likelihood=bdl.likelihoods.Normal(0.01), num_draws=2)


def pandas_frame(values, labels):
    return pd.DataFrame(values, columns=labels)


def polars_frame(values, labels):
    return pytest.importorskip("polars").DataFrame(values, schema=labels)


def arrow_table(values, labels):
    return pytest.importorskip("pyarrow").table(list(values.T), names=labels)


@pytest.mark.parametrize(
    "labels",
    [
        pd.RangeIndex(2),
        [True, False],
        ["age", 0.5],
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
        pd.MultiIndex.from_arrays([["sales"] * 2, np.array([1, 2])]),
    ],
)
def test_labels_of_any_type_are_matched_after_a_trip_through_json(labels):
    columns = json.loads(json.dumps(arrays.columns_of(x=pandas_frame(PAIRS, labels))))
    found = arrays.match_columns("x", pandas_frame(PAIRS[:, ::-1], labels[::-1]), columns)
    np.testing.assert_array_equal(found, PAIRS)


@pytest.mark.parametrize(
    ("frame", "labels"),
    [(pandas_frame, [2020, 2021]), (polars_frame, ["a", "b"]), (arrow_table, ["a", "b"])],
)
def test_each_kind_of_frame_is_matched_also_after_saving(frame, labels, tmp_path):
    fitted_exactly(frame(PAIRS, labels)).save(tmp_path)
    found = bdl.Posterior.load(tmp_path).predict(frame(PAIRS[:, ::-1], labels[::-1])).mean()
    np.testing.assert_allclose(found, PAIRS * [3, 1], atol=0.05)


@pytest.mark.parametrize(
    ("trained", "given", "order"),
    [
        (["a", "b"], [0, 1], [0, 1]),
        ([0, 1], ["a", "b"], [0, 1]),
        (["a", "b"], ["column_0", "column_1"], [0, 1]),
        ([1, 0], [0, 1], [1, 0]),
        ([2020, 2021], [2021.0, 2020.0], [1, 0]),
        ([2020, 2021], ["2021", "2020"], [1, 0]),
        (["a", "a"], ["a", "a"], [0, 1]),
        (["a", "b"], ["B", "A"], None),
        (["a", "b"], ["a", "c"], None),
        (["a", "b"], ["b", "b"], None),
        (["a", "b"], ["a", "b", "c"], None),
        ([0, 1], [1, 2], None),
        (["a", "a", "b"], ["a", "b", "a"], None),
    ],
)
def test_other_labels_are_refused_unless_they_are_a_frames_defaults(trained, given, order):
    columns = arrays.columns_of(x=pd.DataFrame(columns=trained))
    frame = pd.DataFrame([range(len(given))], columns=given)
    if order is None:
        with pytest.raises(ValueError, match="`x` must have the columns"):
            arrays.match_columns("x", frame, columns)
    else:
        assert np.asarray(arrays.match_columns("x", frame, columns)).tolist() == [order]


def test_chains_and_batches_with_other_labels_are_refused():
    posterior = fitted_exactly(bdl.batches(pandas_frame(PAIRS, ["a", "b"]), PAIRS, batch_size=8))
    for labels, message in ((["b", "a"], "in one order"), (["B", "A"], "must have the columns")):
        other = pandas_frame(PAIRS, labels)
        with pytest.raises(ValueError, match=message):
            posterior.merge(fitted_exactly(other))
        with pytest.raises(ValueError, match=message):
            posterior.predict(bdl.batches(other, batch_size=8))


def test_a_prediction_matches_the_columns_of_its_targets_and_their_weights():
    y = pandas_frame(PAIRS * [3, 1], ["u", "v"])
    prediction = (posterior := fitted_exactly(PAIRS, y)).predict(PAIRS)
    np.testing.assert_allclose(prediction.log_prob(y[["v", "u"]]), prediction.log_prob(y))
    assert bdl.metrics.rmse(prediction, y[["v", "u"]]) < 0.05
    only_u = pandas_frame(np.ones_like(PAIRS) * [1, 0], ["u", "v"])
    scores = posterior.evaluate(PAIRS, y.assign(v=9)[["v", "u"]], sample_weight=only_u)
    assert scores["rmse"] < 0.05


def test_the_later_frames_of_a_generator_are_matched_to_its_first():
    first = pandas_frame(PAIRS, ["a", "b"])
    found = fitted_exactly(PAIRS).predict(iter([first, first[["b", "a"]]])).mean()
    np.testing.assert_allclose(*np.split(found, 2), atol=1e-5)


def test_frames_that_are_already_batches_must_keep_the_order():
    model, reordered = problems.dense(2), bdl.batches(X[list("dabc")], Y, batch_size=16)
    collector = problems.collect(model, X, Y, LIKELIHOOD)
    with pytest.raises(ValueError, match="in one order"):
        collector.posterior.evaluate(reordered)
    with pytest.raises(ValueError, match="in one order"):
        problems.fit(model, reordered, callbacks=[collector])
