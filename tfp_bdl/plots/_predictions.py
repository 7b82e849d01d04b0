"""Figures of predictions. The figures of classifiers also take arrays of probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfp_bdl import metrics
from tfp_bdl._backend import late
from tfp_bdl._base import TensorLike, checks
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import Prediction, Scorer, draw_means
from tfp_bdl.metrics import (
    NUM_BINS,
    Classified,
    PredictionOrProbabilities,
    as_classified,
    choose_score,
    require_regression,
    uncertainty_scores,
    unmasked,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIAGONAL_STYLE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1, "zorder": 1}
_MOST_POINTS = 1000
_LEVELS = np.linspace(0.05, 0.95, 19)


def reliability(
    prediction: PredictionOrProbabilities,
    y: TensorLike,
    *,
    num_bins: int = NUM_BINS,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence; for regression, the coverage of central intervals.

    Points below the diagonal are overconfident. The bars are 68% intervals, from each bin's count.
    A count at an interval's end is counted in part, so that a right model lies on the diagonal.

    Args:
        prediction: A `Prediction`, or class probabilities.
        y: The targets.
        num_bins: The number of bins of confidence, as in `metrics.calibration_error`. It is ignored
            for regression.
        label: The method's name in the legend.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    num_bins = checks.integer("num_bins", num_bins)
    if getattr(prediction, "task", None) == "regression":
        claimed, hits, counts = _interval_counts(prediction, y)
        names = {"xlabel": "level of the central interval", "ylabel": "share of targets inside"}
        score = "mean gap"
    else:
        claimed, hits, counts = _bin_counts(as_classified(prediction, y), num_bins)
        names, score = {"xlabel": "confidence", "ylabel": "accuracy"}, "ECE"
    gap = np.average(np.abs(hits / counts - claimed), weights=counts)
    ax = axes_or_new(ax)
    ax.axline((0, 0), slope=1, **_DIAGONAL_STYLE)
    style: dict[str, Any] = {"marker": "o", "markersize": 4, "elinewidth": 0.8}
    text = _legend_entry(label, f"{score} {gap:.3f}")
    ax.errorbar(claimed, hits / counts, wilson_errors(hits, counts), label=text, **style)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), **names)
    ax.legend(loc="lower right")
    return ax


def regression_bands(
    prediction: Prediction,
    x: TensorLike,
    *,
    levels: Sequence[float] = (0.5, 0.9),
    num_draws: int = 10,
    output: int | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The predictive mean, central intervals, and some draws' means, along one input.

    Look for bands that widen away from the data.

    Args:
        prediction: A regression model's `Prediction`.
        x: One number per example, in any order: the input, or a time.
        levels: The intervals to shade. They include the noise.
        num_draws: How many draws to show as thin lines, spread evenly.
        output: Which of several outputs to show, counted over all their axes.
        label: The method's name in the legend.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    require_regression(prediction)
    means = draw_means(prediction).reshape(*prediction.outputs.shape[:2], -1)
    column = _check_output(output, means.shape[2])
    x = _check_positions(x, means.shape[1])
    order = np.argsort(x)
    count = min(checks.integer("num_draws", num_draws, minimum=0), len(means))
    bands = {level: prediction.interval(level) for level in sorted(np.atleast_1d(levels))}

    def along(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(x), -1)[order, column]

    ax = axes_or_new(ax)
    (line,) = ax.plot(
        x[order], along(prediction.mean()), label=_legend_entry(label, "mean"), zorder=3
    )
    colour = line.get_color()
    for rank, (level, (low, high)) in enumerate(bands.items()):
        style: dict[str, Any] = {"color": colour, "alpha": 0.3 / (1 + rank), "linewidth": 0}
        ax.fill_between(x[order], along(low), along(high), label=f"{level:.0%} interval", **style)
    for draw in np.linspace(0, len(means) - 1, count).round().astype(int):
        ax.plot(x[order], along(means[draw]), color=colour, alpha=0.4, linewidth=0.5)
    ax.set(xlabel="input", ylabel="target")
    ax.legend()
    return ax


def entropy(
    familiar: PredictionOrProbabilities,
    unfamiliar: PredictionOrProbabilities,
    *,
    score: str | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Histograms of the uncertainty in and out of distribution, with the AUROC between them.

    The less they overlap, the better the uncertainty detects unfamiliar inputs.

    Args:
        familiar: The `Prediction`, or class probabilities, on data like the training data.
        unfamiliar: The same on data from elsewhere.
        score: `"entropy"` or `"epistemic"`, averaged over each example's outputs. By default the
            first for classifiers and the second for regression.
        label: The method's name in the legend.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    score = choose_score(familiar, score)
    values = [uncertainty_scores(prediction, score) for prediction in (familiar, unfamiliar)]
    auroc = metrics.ood_auroc(familiar, unfamiliar, score)
    together = np.concatenate(values)
    is_variance = getattr(familiar, "task", None) == "regression"
    ax = axes_or_new(ax)
    if is_variance and 0 < 10 * together.min() < together.max():
        ax.set_xscale("log")
        edges = np.geomspace(together.min(), together.max(), 31)
    else:
        edges = np.histogram_bin_edges(together, 30, (0, together.max() or 1))
    names = ("in distribution", f"out of distribution (AUROC {auroc:.3f})")
    for name, each in zip(names, values, strict=True):
        shares = np.full(len(each), 1 / len(each))
        ax.hist(each, edges.tolist(), weights=shares, alpha=0.6, label=_legend_entry(label, name))
    units = {"entropy": "predictive entropy (nats)", "epistemic": "mutual information (nats)"}
    ax.set(xlabel="epistemic variance" if is_variance else units[score], ylabel="share of examples")
    ax.legend()
    return ax


def risk_coverage(
    prediction: PredictionOrProbabilities,
    y: TensorLike,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The error on the surest predictions, against the share of them that is kept.

    Predictions are ranked by confidence for a classifier, and by standard deviation for regression.
    A good curve stays low for long. The legend gives the area under it, where lower is better.

    Args:
        prediction: A `Prediction`, or class probabilities.
        y: The targets.
        label: The method's name in the legend.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    is_regression = getattr(prediction, "task", None) == "regression"
    if is_regression:
        mean = prediction.mean()
        counts = unmasked(prediction.mask, mean.shape)
        uncertainty = prediction.stddev()[counts]
        losses = (mean - Scorer(prediction, y).real_targets())[counts] ** 2
    else:
        rows = as_classified(prediction, y)
        uncertainty, losses = -rows.probabilities.max(axis=1), ~rows.hits()
    # Equally sure predictions each get their mean error, so that their order plays no part.
    _, rank, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
    kept = np.arange(1, len(losses) + 1)
    risk = np.cumsum(np.repeat(np.bincount(rank, losses) / sizes, sizes)) / kept
    risk = np.sqrt(risk) if is_regression else risk
    shown = np.unique(np.linspace(0, len(kept) - 1, _MOST_POINTS).round().astype(int))
    ax = axes_or_new(ax)
    ax.plot(
        kept[shown] / len(kept), risk[shown], label=_legend_entry(label, f"area {risk.mean():.3g}")
    )
    ax.update_datalim([(0, 0)])
    ax.set(
        xlabel="coverage: share of predictions kept",
        ylabel="RMSE" if is_regression else "error rate",
    )
    ax.legend()
    return ax


def axes_or_new(ax: Axes | None) -> Axes:
    """matplotlib is imported only here, when a figure is first asked for."""
    if ax is None:
        return late.require_extra("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    if not isinstance(ax, late.require_extra("matplotlib.axes", "plots").Axes):
        raise TypeError(checks.message("ax", "one matplotlib `Axes`, or None", ax))
    return ax


def _legend_entry(label: str | None, text: str) -> str:
    """A legend's entry, after the user's name for the method if there is one."""
    return text if label is None else f"{label}: {text}"


def _bin_counts(rows: Classified, num_bins: int) -> tuple[np.ndarray, ...]:
    """For each bin that is not empty: its mean confidence, its hits and its size."""
    bins, confidence = rows.bins(num_bins), rows.probabilities.max(axis=1)
    counts, total, hits = (
        np.bincount(bins, weights) for weights in (None, confidence, rows.hits())
    )
    return total[counts > 0] / counts[counts > 0], hits[counts > 0], counts[counts > 0]


def _interval_counts(prediction: Prediction, y: TensorLike) -> tuple[np.ndarray, ...]:
    at_most, below = Scorer(prediction, y).tail_probabilities()
    counts = unmasked(prediction.mask, at_most.shape)
    at_most, below = at_most[counts], below[counts]

    def hits_below(probability: float) -> float:
        """A count is spread evenly over its jump in the CDF (Czado, Gneiting & Held 2009)."""
        return np.clip((probability - below) / np.maximum(at_most - below, 1e-12), 0, 1).sum()

    hits = [hits_below((1 + level) / 2) - hits_below((1 - level) / 2) for level in _LEVELS]
    return _LEVELS, np.clip(hits, 0, counts.sum()), np.full(len(_LEVELS), counts.sum())


def wilson_errors(hits: np.ndarray, counts: np.ndarray, deviate: float = 1) -> np.ndarray:
    """The error bars below and above each share. Wilson's are not zero for a bin of one."""
    added = deviate**2
    centre = (hits + added / 2) / (counts + added)
    half = deviate * np.sqrt(hits * (counts - hits) / counts + added / 4) / (counts + added)
    return np.abs(np.stack([centre - half, centre + half]) - hits / counts)


def _check_output(output: int | None, count: int) -> int:
    if output is None and count == 1:
        return 0
    if output is None or checks.integer("output", output, minimum=0) >= count:
        raise ValueError(checks.message("output", f"one of the {count} outputs, from 0", output))
    return int(output)


def _check_positions(x: TensorLike, count: int) -> np.ndarray:
    x = np.asarray(arrays.as_arrays("x", x))
    if x.shape not in ((count,), (count, 1)):
        raise ValueError(checks.message("x.shape", f"({count},): a number per example", x.shape))
    return x.ravel()
