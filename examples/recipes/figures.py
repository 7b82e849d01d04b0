"""Draws the `results.json` of a comparison: its learning curves or rates, and each seed."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from examples.recipes import reporting


def draw(results):
    methods, dataset = reporting.finished(results), results["size"]["dataset"]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    ours = next(iter(methods.values()))
    if "curve" in ours["runs"][0]:
        _curves(left, methods)
    elif all(row["tried"] for row in methods.values()):
        _rates(left, methods)
    else:
        _seeds(left, methods, dataset, "nll", "test NLL")
    _seeds(right, methods, dataset, "error", "test error (%)")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves(axes, methods):
    lowest = np.inf
    for name, row in methods.items():
        _, seconds, nll = np.mean([run["curve"] for run in row["runs"]], axis=0).T
        axes.plot(seconds, nll, marker=".", label=name)
        lowest = min(lowest, nll.min())
    # A poor start's NLL can be in the millions, which would flatten the other curves.
    ends = [row["runs"][0]["curve"][-1][2] for row in methods.values()]
    axes.set(xlabel="seconds, including the start's own", ylabel="test NLL")
    axes.set_ylim(0.95 * lowest, 1.15 * max(np.median(ends), lowest))
    axes.figure.legend(fontsize="small", ncols=8, frameon=False, loc="outside upper center")


def _rates(axes, methods):
    for name, row in methods.items():
        rates, accuracies = np.array(list(row["tried"].items()), float).T
        axes.semilogx(rates, 100 * (1 - accuracies), marker="o", label=name)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set(xlabel="learning rate", ylabel="validation error (%)")
    axes.legend(frameon=False)


def _seeds(axes, methods, dataset, score, label):
    for place, row in enumerate(methods.values()):
        values = reporting.by_seed(row, dataset, score)
        axes.plot(values, [place] * len(values), "o", color=f"C{place}", alpha=0.6)
        axes.plot(values.mean(), place, "|", color=f"C{place}", markersize=20)
    axes.set_yticks(range(len(methods)), list(methods))
    axes.set(xlabel=f"{label}: each seed, and the mean", ylim=(len(methods) - 0.5, -0.5))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a comparison's --output")
    parser.add_argument("image", type=Path, help="the file to write, such as a .png")
    args = parser.parse_args(argv)
    draw(json.loads((args.output / "results.json").read_text())).savefig(args.image, dpi=90)


if __name__ == "__main__":
    main()
