"""The zoo's stored results, as tables in Markdown and as a figure."""

import json

import numpy as np

from benchmarks.zoo import problems


def print_tables(folder):
    _print_header(
        *("row", "NLL", "rival's", "accuracy or coverage", "rival's", "chains x epochs; in all"),
        *("temperature", "rival", "CPU seconds", "of the rival's one network", "seeds"),
    )
    for title, ours, theirs in _pairs(folder):
        other = "accuracy" if "accuracy" in theirs[0] else "coverage"
        cells = [
            title,
            *(f"{_mean(runs, 'nll'):.3f}" for runs in (ours, theirs)),
            f"{_mean(ours, other if other == 'accuracy' else 'coverage_90'):.1%}",
            f"{_mean(theirs, other):.1%}",
            "{chains} x {epochs}; {epochs_in_all}".format(**ours[0]),
            ", ".join(dict.fromkeys(f"{run['temperature']:g}" for run in ours)),
            "{networks} x {epochs}, {optimizer}".format(**theirs[0]),
            f"{_mean(ours, 'cpu_seconds'):.0f}",
            f"{_mean(theirs, 'seconds_of_one'):.0f}",
            len(ours),
        ]
        print("|", " | ".join(map(str, cells)), "|")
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
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for title, ours, theirs in pairs:
        gains = [rival["nll"] - run["nll"] for run, rival in zip(ours, theirs, strict=True)]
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
    """Each row and budget's title, with our runs and the rival's for the seeds that both have."""
    for name, row in problems.ROWS.items():
        found = (path.name.split("-")[1] for path in folder.glob(f"{name}-*"))
        for budget in sorted(set(found), key=lambda each: (each != "default", each)):
            ours, theirs = (_runs(folder, f"{name}-{budget}", m) for m in ("sample", "rival"))
            title = name + (" (untuned)" if row in problems.UNTUNED else "")
            title += "" if budget == "default" else f", {budget.replace('x', ' x ')}"
            if seeds := sorted(ours.keys() & theirs.keys()):
                yield title, [ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]


def _runs(folder, prefix, method):
    paths = folder.glob(f"{prefix}-{method}-*.json")
    return {int(path.stem.split("-")[-1]): json.loads(path.read_text()) for path in paths}


def _mean(runs, name):
    return np.mean([run[name] for run in runs])
