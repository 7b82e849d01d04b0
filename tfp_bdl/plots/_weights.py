"""Figures of a sampler's run: its step sizes, and where its draws lie in weight space."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from scipy import linalg

from tfp_bdl import schedules
from tfp_bdl._base import Inputs, Targets, checks
from tfp_bdl._posterior import (
    BATCH_SIZE,
    Posterior,
    chain_labels,
    draws_of,
    replayable_inputs,
)
from tfp_bdl._rules import Cycles
from tfp_bdl._store import Draw, Record
from tfp_bdl.optimizers import sampling_of
from tfp_bdl.plots._predictions import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000
_MOST_DRAWS = 2000
_BLOCK_BYTES = 128 * 2**20
_MARKERS = "osD^vP*X"
_STAGE_STYLE: dict[str, Any] = {"label": "sampling stage", "color": "0.9", "lw": 0, "zorder": 0}


def schedule(
    learning_rate: float | keras.optimizers.schedules.LearningRateSchedule | keras.Optimizer,
    posterior: Posterior | None = None,
    *,
    steps: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The step size over a run, with its sampling stages shaded and its samples marked.

    Args:
        learning_rate: A schedule or a number, or the optimizer that holds it. `AutoSGHMC` has
            no curve to draw: only its stages, and its samples' typical step sizes.
        posterior: The samples to mark.
        steps: How many steps to show; by default up to the last sample, or three cycles. With
            neither samples nor cycles it must be given.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    cycles: Cycles | None = schedules.cycles_of(learning_rate)
    is_adaptive = False
    if isinstance(learning_rate, keras.Optimizer):
        sampling = sampling_of(learning_rate)
        learning_rate, cycles = sampling.schedule, sampling.stages().cycles
        is_adaptive = learning_rate is None
    taken, sizes = ([], []) if posterior is None else _samples_of(posterior)
    if steps is None:
        steps = max(taken, default=3 * cycles.steps_per_cycle if cycles else None)
    steps = checks.integer("steps", steps)
    grid = np.unique(np.linspace(0, steps - 1, _MOST_POINTS).round().astype(int))
    rates = np.empty(0) if is_adaptive else _rates(learning_rate, grid)
    ax = axes_or_new(ax)
    if not is_adaptive:
        ax.plot(grid + 1, rates, label="step size")
    if cycles is not None:
        stages, full_height = cycles.is_sampling(grid), ax.get_xaxis_transform()
        ax.fill_between(grid + 1, 0, 1, stages, transform=full_height, **_STAGE_STYLE)
    if taken:
        ax.plot(taken, sizes, "o", markersize=4, label="samples")
    top = max([*rates, *sizes], default=1)
    ax.set(xlabel="step", ylabel="learning rate", ylim=(-0.04 * top, 1.15 * top))
    ax.legend(loc="upper center", ncols=3, framealpha=1, columnspacing=1, fontsize="small")
    return ax


def weight_space(posterior: Posterior, *, ax: Axes | None = None) -> Axes:
    """The draws' trainable weights in a plane, by classical multidimensional scaling.

    Colour is the cycle, or else the order of the draws; each chain has its own marker. The axes say
    what share of the weights' variance they show. A random walk in many dimensions draws a
    horseshoe, so read clusters, not curves: look for one for each cycle. It takes up to 2,000
    draws, in bounded memory.

    Args:
        posterior: Three draws or more of one architecture, from samplers or an ensemble.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    draws = draws_of(posterior)
    if not 3 <= len(draws) <= _MOST_DRAWS:
        rule = f"of 3 to {_MOST_DRAWS} draws; `posterior[::10]` thins it"
        raise ValueError(checks.message("posterior", rule, posterior))
    points, shares = _embed(draws)
    chains, has_cycles = chain_labels(posterior), None not in posterior.cycles
    shades = np.array(posterior.cycles if has_cycles else np.zeros(len(draws)))
    if not has_cycles:
        for rows in chains:
            shades[rows] = np.arange(len(rows))
    ax = axes_or_new(ax)
    for index, rows in enumerate(chains):
        ax.plot(*points[rows].T, color="0.8", linewidth=0.7, zorder=1)
        style: dict[str, Any] = {
            "marker": _MARKERS[index % len(_MARKERS)],
            "vmin": shades.min(),
            "vmax": shades.max(),
        }
        first, second = points[rows].T
        dots = ax.scatter(first, second, c=shades[rows], s=22, label=f"chain {index}", **style)
    if np.ptp(shades):
        bar = ax.figure.colorbar(dots, ax=ax, label="cycle" if has_cycles else "draw")
        ticks: Any = bar.ax.yaxis.get_major_locator()
        ticks.set_params(integer=True)
    if 1 < len(chains) <= len(_MARKERS):
        ax.legend()
    ax.set(xlabel=f"first axis ({shares[0]:.0%})", ylabel=f"second axis ({shares[1]:.0%})")
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def interpolation(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    between: tuple[int, int] = (0, -1),
    metric: str | None = None,
    num_points: int = 21,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The error along the straight line between two draws. A hump shows two separate modes.

    BatchNorm's statistics are interpolated too, not measured anew, which can add to the hump.

    Args:
        posterior: A posterior from samplers, or an ensemble of one architecture.
        x: The inputs to score on, or a dataset with their targets.
        y: Their targets; None with a dataset.
        between: The two draws' positions.
        metric: `"error"` or a key of `Posterior.evaluate`. By default the error rate, or else the
            RMSE, or else the NLL.
        num_points: How many points of the line to score, the ends included.
        label: The line's name in the legend.
        ax: The matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    count = len(draws_of(posterior))
    if np.shape(between) != (2,) or not all(each in range(-count, count) for each in between):
        raise ValueError(checks.message("between", f"two positions among {count} draws", between))
    ends = [draws_of(posterior)[int(position)] for position in between]
    _require_weights(ends)
    fractions = np.linspace(0, 1, checks.integer("num_points", num_points, minimum=2))
    batches, values = replayable_inputs(posterior, x, y, None, BATCH_SIZE), []
    for fraction in fractions:
        blend = Posterior([_blend(*ends, fraction=fraction)], posterior.likelihood)
        metric, value = _pick(blend.evaluate(batches(), verbose=0), metric)
        values.append(value)
    ax = axes_or_new(ax)
    text = label or "draw {} to draw {}".format(*(position % count for position in between))
    ax.plot(fractions, values, marker="o", markersize=3, label=text)
    ax.set(xlabel="position between the two draws", ylabel=metric)
    ax.legend()
    return ax


def _samples_of(posterior: Posterior) -> tuple[list[Any], list[Any]]:
    if any(None in (draw.record.step, draw.record.step_size) for draw in draws_of(posterior)):
        raise ValueError(checks.message("posterior", "one that records its steps", posterior))
    return posterior.steps, posterior.step_sizes


def _rates(learning_rate: Any, steps: np.ndarray) -> np.ndarray:
    if isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        return schedules.rates_at(learning_rate, steps, anchors=np.append(steps[::10], steps[-1]))
    rule = "a schedule, a number or an optimizer"
    return np.full(len(steps), checks.number("learning_rate", learning_rate, rule))


def _require_weights(draws: Sequence[Draw]) -> None:
    chains = {draw.chain for draw in draws}
    layouts = {tuple(tuple(v.shape) for v in chain.function.variables) for chain in chains}
    if len(layouts) > 1:
        raise ValueError(f"The draws must be of one architecture. Received: weights {layouts}")
    if len(chains) == 1 and draws[0].own_key:
        raise ValueError(
            "The draws must differ in their weights, as a sampler's or an ensemble's do. Received: "
            "draws of one model, which differ in what its layers draw"
        )


def _embed(draws: Sequence[Draw]) -> tuple[np.ndarray, np.ndarray]:
    """Points whose distances best match the weights', and each axis's share of the variance."""
    _require_weights(draws)
    products = sum(block @ block.T for block in _centred_blocks(draws))
    variances, axes = linalg.eigh(products, subset_by_index=[len(draws) - 2, len(draws) - 1])
    variances = np.maximum(variances[::-1], 0)
    return axes[:, ::-1] * np.sqrt(variances), variances / (np.trace(products) or 1)


def _centred_blocks(draws: Sequence[Draw]) -> Iterator[np.ndarray]:
    """`[draws, some of the weights]`, until all have been seen."""
    variables = draws[0].chain.function.variables
    moving = [index for index, variable in enumerate(variables) if variable.trainable]

    def flat(draw: Draw) -> np.ndarray:
        weights = draw.weights()
        return np.concatenate([weights[index].ravel() for index in moving or range(len(weights))])

    first = flat(draws[0])
    width, shape = max(_BLOCK_BYTES // (8 * len(draws)), 1), (len(draws), len(first))
    # Each draw is read once. If they do not fit in one block, they wait in a temporary file.
    with tempfile.TemporaryFile() as file:
        fits = len(first) <= width
        table = np.empty(shape) if fits else np.memmap(file, first.dtype, "w+", shape=shape)
        table[0] = first
        for row, draw in enumerate(draws[1:], 1):
            table[row] = flat(draw)
        for start in range(0, len(first), width):
            block = np.asarray(table[:, start : start + width], np.float64)
            yield block - block.mean(axis=0)


def _blend(first: Draw, second: Draw, *, fraction: float) -> Draw:
    values = {
        index: a + fraction * (b - a) if np.issubdtype(a.dtype, np.floating) else a
        for index, (a, b) in enumerate(zip(first.weights(), second.weights(), strict=True))
    }
    return Draw(first.chain, Record(), values, first.key())


def _pick(scores: dict[str, float], metric: str | None) -> tuple[str, float]:
    if "accuracy" in scores:
        scores["error"] = 1 - scores["accuracy"]
    if metric is None:
        metric = next(name for name in ("error", "rmse", "nll") if name in scores)
    return metric, scores[checks.one_of("metric", metric, scores)]
