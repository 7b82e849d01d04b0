import numpy as np
import pandas as pd
import pytest

import tfp_bdl as bdl
from tests.held_out import holds, is_inside, reading, skewed_data
from tfp_bdl import likelihoods

SPLITS = 500


def logits_of(rng, y):
    """Too sure, and slanted towards the first class."""
    return 3 * (rng.normal(size=(*y.shape, 3)) + np.eye(3)[y] + np.array([1, 0, -1]))


def labels(*counts):
    return np.tile(np.repeat(range(3), counts)[:, np.newaxis], SPLITS)


def test_each_class_is_covered_at_its_level():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Categorical(), [SPLITS, 3])
    y, y_new = labels(199, 19, 9), labels(60, 60, 60)
    x, x_new = logits_of(rng, y), logits_of(rng, y_new)

    def coverages(**options):
        sets = bdl.conformalize(posterior, x, y, **options).sets(x_new, 0.9)
        assert sets.any(axis=-1).all()
        return [holds(sets, y_new)[y_new == each].mean() for each in range(3)]

    assert coverages(by_class=True) == pytest.approx([0.9] * 3, abs=0.015)
    assert coverages()[2] < 0.4


def test_each_class_is_covered_within_each_group():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Categorical(), [SPLITS, 3])
    y, groups = np.tile(labels(19, 19, 19), (2, 1)), np.repeat(["near", "far"], 57)
    x, x_new = (logits_of(rng, y) * np.repeat([1, 0.2], 57)[:, None, None] for _ in range(2))
    conformal = bdl.conformalize(posterior, x, y, by_class=True, groups=groups)
    covered = holds(conformal.sets(x_new, 0.9, groups=groups), y)
    np.testing.assert_allclose(covered.reshape(6, -1).mean(axis=1), 0.9, atol=0.02)


def test_each_group_is_covered_at_its_level():
    rng, posterior = np.random.default_rng(0), reading(likelihoods.Normal(), [2 * SPLITS])

    def data(*counts):
        groups = rng.permutation(np.repeat([7, -2, 30], counts))
        x, y = skewed_data(rng, len(groups), SPLITS)
        return x, y + 40 * (groups == 30)[:, np.newaxis] * rng.normal(size=y.shape), groups

    (x, y, groups), (x_new, y_new, new) = data(99, 14, 9), data(60, 60, 60)
    conformal = bdl.conformalize(posterior, x, y, groups=groups)
    covered = is_inside(conformal.interval(x_new, 0.9, groups=new), y_new)
    found = [covered[new == each].mean() for each in (7, -2, 30)]
    assert found == pytest.approx([0.9, 14 / 15, 0.9], abs=0.015)
    pooled = is_inside(bdl.conformalize(posterior, x, y).interval(x_new, 0.9), y_new)
    assert pooled[new == 30].mean() < 0.6


def test_groups_may_come_in_any_form():
    (x, y), groups = skewed_data(np.random.default_rng(0), 40, 1), np.arange(40) % 2 * 10
    conformal = bdl.conformalize(reading(likelihoods.Normal(), [2]), x, y, groups=groups)
    expected = conformal.interval(x, groups=groups)
    series = pd.Series(groups, index=range(40, 0, -1))
    forms = [list(groups), tuple(groups), groups + 0.0, groups.astype(str), groups[:, np.newaxis]]
    for form in [*forms, series, series.astype("category"), series.to_frame()]:
        np.testing.assert_array_equal(conformal.interval(x, groups=form), expected)


def test_a_group_that_cannot_be_covered_is_named():
    x, y = skewed_data(np.random.default_rng(0), 25, 1)
    posterior, groups = reading(likelihoods.Normal(), [2]), ["north"] * 20 + ["isles"] * 5
    conformal = bdl.conformalize(posterior, x, y, groups=groups)
    assert np.isfinite(conformal.interval(x[:3], groups=groups[:3])).all()
    for call, text in [
        (lambda: conformal.interval(x, groups=groups), "9 held-out .* 5 in the group 'isles'"),
        (conformal.as_model, "5 in the group 'isles'"),
        (lambda: conformal.interval(x[:1], groups=["west"]), "Received: 'west'"),
        (lambda: conformal.update(x[:1], y[:1], groups=["west"]), "Received: 'west'"),
        (lambda: conformal.interval(x[:2], groups=["north", None]), "first at position 1"),
        (lambda: conformal.interval(x[:2], groups=["north"]), "each of the 2 examples"),
        (lambda: conformal.interval(x), "`groups` must be given"),
        (lambda: conformal.update(bdl.batches(x, y, batch_size=5), groups=groups), "another order"),
        (lambda: conformal.interval(pd.DataFrame(x), groups=pd.Series(groups)[::-1]), "x.index"),
        (lambda: bdl.conformalize(posterior, x, y, groups=x[:, 0]), "25 labels for 25 examples"),
        (lambda: bdl.conformalize(posterior, x, y).interval(x, groups=groups), "only if"),
        (lambda: bdl.conformalize(posterior, x, y, by_class=True), "for classifiers"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    with pytest.raises(TypeError, match="a label for each example"):
        bdl.conformalize(posterior, x, y, groups="region")


def test_a_class_that_cannot_be_covered_is_named():
    posterior, y = reading(likelihoods.Categorical(), [3]), np.repeat(range(3), [20, 20, 4])
    x = logits_of(np.random.default_rng(0), y)
    conformal = bdl.conformalize(posterior, x, np.eye(3)[y], by_class=True)
    assert conformal.sets(x, 0.8).shape == (44, 3)
    with pytest.raises(ValueError, match="Received: 4 of the class 2 in"):
        conformal.sets(x, 0.9)
    with pytest.raises(ValueError, match="no example of the class 2"):
        bdl.conformalize(posterior, x[:40], y[:40], by_class=True)
