"""The zoo's stored results, as tables in Markdown and as a figure."""

import json

import numpy as np

from benchmarks.zoo import problems


def print_tables(folder):
    _print_header(
        *("row", "NLL", "range over seeds", "rival's NLL", "accuracy or coverage", "rival's"),
        *("temperatures", "rival", "CPU seconds", "of one rival network"),
    )
    for title, ours, rival in _pairs(folder):
        other = "accuracy" if "accuracy" in rival else "coverage"
        nlls = sorted(run["nll"] for run in ours)
        cells = [
            title,
            f"{np.mean(nlls):.3f}",
            f"{nlls[0]:.3f} to {nlls[-1]:.3f}" if nlls[1:] else "one seed",
            f"{rival['nll']:.3f}",
            f"{_mean(ours, other if other == 'accuracy' else 'coverage_90'):.1%}",
            f"{rival[other]:.1%}",
            ", ".join(f"{each:g}" for each in sorted({run["temperature"] for run in ours})),
            "{networks} x {epochs}, {optimizer}".format(**rival),
            f"{_mean(ours, 'cpu_seconds'):.0f}",
            f"{rival['seconds_of_one']:.0f}",
        ]
        print("|", " | ".join(cells), "|")
    print()
    _print_header("row", "network's NLL", "`laplace`'s", "AUROC", "plain Gaussian's NLL", "AUROC")
    for name in problems.ROWS:
        for run in _runs(folder, f"{name}-default", "laplace").values():
            figures = [value for each in run.values() for value in each.values()]
            print(f"| {name} |", " | ".join(f"{value:.3f}" for value in figures), "|")


def draw(folder, path):
    """Each row's gain in NLL over its rival, with a dot for each seed."""
    from matplotlib import pyplot as plt

    pairs = [pair for pair in _pairs(folder) if "," not in pair[0]][::-1]
    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for title, ours, rival in pairs:
        gains = [rival["nll"] - run["nll"] for run in ours]
        label = title.replace("_", " ")
        axes.barh(label, np.mean(gains), color="C0" if np.mean(gains) > 0 else "C3")
        axes.plot(gains, [label] * len(gains), "k.", markersize=3)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_xlabel("The tuned ensemble's test NLL minus bdl.sample's (right is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _print_header(*names):
    print("|", " | ".join(names), "|\n" + "|---" * len(names) + "|")


def _pairs(folder):
    """Each row and budget's title, with our runs and the rival's one."""
    for name, row in problems.ROWS.items():
        found = (path.name.split("-")[1] for path in folder.glob(f"{name}-*"))
        for budget in sorted(set(found), key=lambda each: (each != "default", each)):
            ours, theirs = (_runs(folder, f"{name}-{budget}", m) for m in ("sample", "rival"))
            title = name + (" (untuned)" if row in problems.UNTUNED else "")
            title += "" if budget == "default" else f", {budget.replace('x', ' x ')}"
            if ours and theirs:
                yield title, list(ours.values()), theirs[0]


def _runs(folder, prefix, method):
    paths = folder.glob(f"{prefix}-{method}-*.json")
    return {int(path.stem.split("-")[-1]): json.loads(path.read_text()) for path in paths}


def _mean(runs, name):
    return np.mean([run[name] for run in runs])
