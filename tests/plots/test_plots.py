"""Each figure holds the numbers that it claims to."""

import sys

import keras
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.spatial import distance

import tfp_bdl as bdl
from tests import synthetic
from tfp_bdl import plots

PROBABILITIES = [[0.95, 0.05], [0.05, 0.95], [0.4, 0.6], [0.6, 0.4]]
LABELS = [0, 1, 1, 1]


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_reliability_of_a_classifier(ax):
    assert plots.reliability(PROBABILITIES, LABELS, label="a", ax=ax) is ax
    np.testing.assert_allclose(ax.containers[0][0].get_xydata(), [[0.6, 0.5], [0.95, 1]])
    assert legend(ax) == [f"a: ECE {bdl.metrics.calibration_error(PROBABILITIES, LABELS):.3f}"]


def test_reliability_of_intervals_half_as_wide_as_they_should_be(ax):
    y = 2 * stats.norm.ppf((np.arange(500) + 0.5) / 500)
    plots.reliability(bdl.Prediction(np.zeros((1, 500, 1)), synthetic.NORMAL), y, ax=ax)
    levels, shares = ax.containers[0][0].get_xydata().T
    exact = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) / 2) - 1
    np.testing.assert_allclose(shares, exact, atol=0.005)


def test_a_right_model_of_counts_lies_on_the_diagonal(ax):
    y = stats.poisson.ppf((np.arange(2000) + 0.5) / 2000, 1)
    plots.reliability(bdl.Prediction(np.zeros((1, 2000, 1)), bdl.likelihoods.Poisson()), y, ax=ax)
    np.testing.assert_allclose(*ax.containers[0][0].get_xydata().T, atol=0.002)


def test_bands_follow_the_sorted_input(ax):
    prediction = bdl.Prediction([[[0.0, 20.0], [0.0, 10.0]]], synthetic.NORMAL)
    plots.regression_bands(prediction, [2, 1], levels=[0.9], output=1, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 10], [2, 20]])
    heights = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
    np.testing.assert_allclose(heights, [8.355, 11.645, 18.355, 21.645], atol=1e-3)


def test_entropy_of_a_classifier(ax):
    plots.entropy(PROBABILITIES[:2], PROBABILITIES[2:], ax=ax)
    inside, outside = (np.array([bar.get_height() for bar in bars]) for bars in ax.containers)
    assert (inside[8], outside[-1]) == (1, 1)  # 0.199 and 0.673 nats, in 30 bins.
    assert "AUROC 1.000" in legend(ax)[1]


def test_a_regression_s_variances_get_a_log_axis(ax):
    near, far = (bdl.Prediction([[[-s]], [[s]]], synthetic.NORMAL) for s in (0.1, 10.0))
    plots.entropy(near, far, ax=ax)
    assert (ax.get_xscale(), ax.get_xlabel()) == ("log", "epistemic variance")
    assert [sum(bar.get_height() for bar in bars) for bars in ax.containers] == [1, 1]


def test_risk_shares_errors_among_ties_and_ranks_a_regression_by_its_spread(ax):
    plots.risk_coverage(PROBABILITIES, LABELS, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [0, 0, 1 / 6, 1 / 4])
    prediction = bdl.Prediction([[[0.0, 5.0], [0.0, -5.0]]], bdl.likelihoods.Normal())
    plots.risk_coverage(prediction, [7, 1], ax=ax)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.5, 1], [1, 5]])


def test_schedules(ax):
    cycles = bdl.schedules.Cyclical(0.5, steps_per_cycle=100)
    plots.schedule(keras.optimizers.SGD(cycles), synthetic.posterior(np.eye(8)[:2]), ax=ax)
    np.testing.assert_allclose(
        ax.lines[0].get_xydata()[[0, 50, 100]], [[1, 0.5], [51, 0.25], [101, 0.5]], 1e-6
    )
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[100, 0.1], [200, 0.1]])
    stages = [path.vertices[:, 0] for path in ax.collections[0].get_paths()]
    assert [(stage.min(), stage.max()) for stage in stages] == [(81, 100), (181, 200)]
    plots.schedule(keras.optimizers.schedules.PolynomialDecay(1.0, 20, 0.0), steps=21, ax=ax)
    np.testing.assert_allclose(ax.lines[2].get_ydata(), np.linspace(1, 0, 21), atol=1e-6)


def test_a_sampler_that_adapts_has_stages_but_no_curve(ax):
    plots.schedule(bdl.optimizers.AutoSGHMC(num_data=5, steps=200, cycles=2), steps=200, ax=ax)
    assert legend(ax) == ["sampling stage"]


def test_weights_that_lie_in_a_plane_keep_their_distances(ax, monkeypatch):
    monkeypatch.setattr(plots._weights, "_BLOCK_BYTES", 8 * 12 * 3)
    rng = np.random.default_rng(0)
    kernels = 5 + rng.normal(size=(12, 2)) @ rng.normal(size=(2, 8))
    chains = [synthetic.posterior(part, per_cycle=2) for part in np.split(kernels, 2)]
    plots.weight_space(bdl.Posterior.merge(chains), ax=ax)
    points = np.concatenate([dots.get_offsets() for dots in ax.collections])
    np.testing.assert_allclose(distance.pdist(points), distance.pdist(kernels), atol=1e-4)
    assert legend(ax) == ["chain 0", "chain 1"]


def test_the_error_along_a_line(ax):
    posterior = synthetic.posterior(np.outer([-1, 9, 3], np.ones(8)))
    plots.interpolation(posterior, iter([(np.eye(8), np.zeros(8))]), num_points=5, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1, 0, 1, 2, 3], atol=1e-6)
    assert (ax.get_ylabel(), legend(ax)) == ("rmse", ["draw 0 to draw 2"])


def test_without_axes_there_is_a_new_figure():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    first, second = (plots.schedule(0.1, steps=5) for _ in range(2))
    assert first.figure is not second.figure
    pyplot.close("all")


def test_bad_input_is_named(monkeypatch):
    posterior = synthetic.posterior(np.eye(8)[:2])
    prediction = bdl.Prediction(np.zeros((1, 3, 2)), synthetic.NORMAL)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    for call, message in [
        (lambda: plots.regression_bands(prediction, [1, 2, 3]), "one of the 2 outputs"),
        (lambda: plots.regression_bands(prediction, [1, 2], output=0), "a number per example"),
        (lambda: plots.schedule(0.1), "`steps`"),
        (lambda: plots.weight_space(posterior), "3 to 2000 draws"),
        (lambda: plots.weight_space(bdl.Posterior.from_model(model, num_draws=3)), "their weights"),
        (lambda: plots.interpolation(posterior, np.eye(8), between=(0, 2)), "`between`"),
        (lambda: plots.reliability(PROBABILITIES, LABELS, ax=Figure()), "`ax`"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plots.reliability(PROBABILITIES, LABELS)
