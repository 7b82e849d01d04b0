"""A data frame's columns are matched by name to those of training."""

import numpy as np
import pandas as pd
import pytest

import tfp_bdl as bdl
from tests import problems

X = pd.DataFrame(problems.classification()[0], columns=list("abcd"))
Y = pd.DataFrame({"u": X.a, "v": 2 * X.b})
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


def test_other_names_are_pointed_out_or_refused():
    posterior = collected()
    with pytest.warns(bdl.BayesWarning, match="read by position"):
        renamed = posterior.predict_draws(X.rename(columns={"a": "A"}))
    np.testing.assert_array_equal(renamed, posterior.predict_draws(X))
    with pytest.raises(ValueError, match="had the columns"):
        posterior.predict(X.set_axis(list("bcde"), axis=1))
    with pytest.raises(ValueError, match="in one order"):
        posterior.merge(collected(X[list("dabc")]))


def test_frames_that_are_already_batches_must_keep_the_order():
    model, reordered = problems.dense(2), bdl.batches(X[list("dabc")], Y, batch_size=16)
    collector = problems.collect(model, X, Y, LIKELIHOOD)
    with pytest.raises(ValueError, match="in one order"):
        collector.posterior.evaluate(reordered)
    with pytest.raises(ValueError, match="in one order"):
        problems.fit(model, reordered, callbacks=[collector])
