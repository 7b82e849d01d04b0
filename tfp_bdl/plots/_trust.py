"""One figure of whether a posterior's uncertainty can be trusted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tfp_bdl._backend import late
from tfp_bdl._base import Inputs, Targets, TensorLike, Verbose, checks
from tfp_bdl._data import Groups
from tfp_bdl._decisions import Head, Predictor, scores_of_labels
from tfp_bdl.likelihoods import Prediction, Scorer, interval_covers
from tfp_bdl.metrics import unmasked
from tfp_bdl.plots._predictions import reliability, risk_coverage, wilson_errors

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 15
_PARTS_OF_THE_MEAN = ("lowest fifth", "second", "third", "fourth", "highest fifth")
_MOST_BINS = 20
_STANDARD_ERRORS = 2


def trust(
    posterior: Any,
    x: Inputs,
    y: Targets = None,
    *,
    groups: TensorLike = None,
    level: float = 0.9,
    head: str | None = None,
    verbose: Verbose = "auto",
) -> Figure:
    """Four panels that say how far to trust a posterior, from one pass over held-out data.

    They show its calibration, as `reliability` does; the coverage of its own intervals or sets in
    each group; its error against the share answered, as `risk_coverage` does; and how much of its
    uncertainty more data would remove. A group that is clearly covered too seldom is red, and
    `tfp_bdl.conformalize` corrects that if you give it `groups` or `by_class=True`. Of over 15
    groups, the least covered are shown.

    Args:
        posterior: A posterior with a likelihood, or a fitted estimator.
        x: Inputs that training has not used, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        groups: A label for each example. By default a classifier's groups are its classes, and a
            regression's are the fifths of its predicted mean.
        level: The probability of the intervals or sets. A set has the likeliest classes, until
            their probability reaches it.
        head: The name of the output to show, if the model has several.
        verbose: 1 shows a progress bar, 0 none, and `"auto"` one after two seconds.

    Returns:
        A matplotlib figure, whose `axes` are the panels.
    """
    pyplot = late.require_extra("matplotlib.pyplot", "plots")
    level = checks.fraction("level", level, zero=False, one=False)
    predictor, known = Predictor.of(posterior), None if groups is None else Groups.of(groups)
    positions = known.positions_beside(x, groups) if known else None
    shown = _chosen(predictor.read(x, y, targets=True, verbose=verbose)[0], head)
    is_covered = _is_covered(shown, level)
    if known:
        title, labels, members = "group", known.labels, shown.groups(positions)
    else:
        title, labels, members = _default_groups(shown, predictor)
    members = members.reshape(members.shape + (1,) * (is_covered.ndim - members.ndim))
    counts = unmasked(shown.prediction.mask, is_covered.shape)
    members = np.broadcast_to(members, is_covered.shape)[counts]
    figure, ((first, second), (third, fourth)) = pyplot.subplots(
        2, 2, figsize=(10, 7.5), layout="constrained"
    )
    reliability(shown.prediction, shown.y, ax=first).set_title("Is it calibrated?")
    _coverage(second, labels, members, is_covered[counts], level)
    kind = "intervals" if shown.is_regression else "sets"
    second.set(title=f"Is each {title} covered?", xlabel=f"coverage of its {100 * level:g}% {kind}")
    risk_coverage(shown.prediction, shown.y, ax=third)
    third.set(title="Does abstaining help?", xlabel="share answered, surest first")
    _split(fourth, shown.prediction)
    return figure


def _chosen(heads: list[Head | None], name: str | None) -> Head:
    by_name = {each.name: each for each in heads if each}
    if name is None and len(by_name) == 1:
        return next(iter(by_name.values()))
    return by_name[checks.one_of("head", name, list(by_name))]


def _is_covered(head: Head, level: float) -> np.ndarray:
    if head.is_regression:
        return interval_covers(*Scorer(head.prediction, head.y).tail_probabilities(), level)
    return scores_of_labels(head.probabilities(), head.targets()) < -np.log1p(-level)


def _default_groups(head: Head, predictor: Predictor) -> tuple[str, Any, np.ndarray]:
    if not head.is_regression:
        labels = map(predictor.label_of, range(head.probabilities().shape[-1]))
        return "class", list(map(str, labels)), head.targets()
    mean, parts = head.prediction.mean(), len(_PARTS_OF_THE_MEAN)
    edges = np.quantile(mean, np.arange(1, parts) / parts, axis=0)
    return "range of the mean", _PARTS_OF_THE_MEAN, np.sum(mean > edges[:, np.newaxis], axis=0)


def _coverage(
    ax: Axes, labels: Any, members: np.ndarray, is_covered: np.ndarray, level: float
) -> None:
    counts, hits = (np.bincount(members, weights) for weights in (None, is_covered))
    rows = np.flatnonzero(counts)
    errors = wilson_errors(hits[rows], counts[rows], _STANDARD_ERRORS)
    shares = hits[rows] / counts[rows]
    kept = np.sort(np.argsort(shares + errors[1], kind="stable")[:_MOST_ROWS])
    for place, index in enumerate(kept):
        colour = "tab:red" if shares[index] + errors[1, index] < level else "tab:blue"
        ax.errorbar(shares[index], place, xerr=errors[:, [index]], marker="o", color=colour)
    ax.axvline(level, color="0.6", linestyle="--", linewidth=1, zorder=1)
    names = [f"{labels[row]} ({counts[row]:,})".replace("$", r"\$") for row in rows[kept]]
    ax.set_yticks(range(len(kept)), names)
    ax.set_ylim(len(kept) - 0.5, -0.5)


def _split(ax: Axes, prediction: Prediction) -> None:
    parts = np.stack([prediction.aleatoric(), prediction.epistemic()])
    parts = parts[:, unmasked(prediction.mask, parts.shape[1:])]
    count = min(parts.shape[1], _MOST_BINS)
    bins = np.array_split(parts[:, np.argsort(parts.sum(axis=0))], count, axis=1)
    noise, doubt = np.transpose([each.mean(axis=1) for each in bins])
    shares = parts.sum(axis=1) / (parts.sum() or 1)
    style: dict[str, Any] = {"width": 1 / count, "align": "edge"}
    starts = np.arange(count) / count
    ax.bar(starts, noise, label=f"aleatoric, noise in the targets: {shares[0]:.0%}", **style)
    text = f"epistemic, for lack of data: {shares[1]:.0%}"
    ax.bar(starts, doubt, bottom=noise, label=text, **style)
    unit = "variance" if prediction.task == "regression" else "entropy (nats)"
    ax.set(title="Would more data help?", xlabel="share of examples, surest first", ylabel=unit)
    ax.legend(loc="upper left")
