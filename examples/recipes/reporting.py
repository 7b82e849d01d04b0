"""The tables that a recipe ends with, in Markdown."""

import numpy as np

from examples.recipes import sources

_SHARES_OF_THE_TIME = (1 / 8, 1 / 4, 1 / 2, 1)


def report(results):
    size, methods = results["size"], finished(results)
    parts = [
        "This run: {examples:,} images of {dataset} at {side} pixels, width {width:g}, "
        "{epochs} epochs, {steps:,} steps.".format(**size)
    ]
    if diverged := [name for name in results["methods"] if name not in methods]:
        parts.append(f"Left out, because a run diverged: {', '.join(diverged)}.")
    if not methods:
        return "\n\n".join(parts)
    runs = next(iter(methods.values()))["runs"]
    for name in runs[0]["scores"]:
        parts += [f"Scores on {name}:", _scores(methods, name, name == size["dataset"])]
    if len(runs) > 1:
        parts.append(f"Each figure is the mean of {len(runs)} seeds, with its standard error.")
    if all("curve" in run for row in methods.values() for run in row["runs"]):
        parts += ["NLL by time, including the start's own:", _curves(methods)]
    for name, row in methods.items():
        if row.get("tried"):
            tried = ", ".join(f"{rate}: {100 * found:.1f}%" for rate, found in row["tried"].items())
            parts.append(f"Accuracy of {name} on held-out training images, by rate: {tried}.")
    if any(row["published"] for row in methods.values()):
        parts.append(
            "The published figures are the authors', for the full size: not measured here."
        )
        if size["dataset"] == sources.JPEG_COPY:
            parts.append(
                "They are for lossless images, and never comparable with this JPEG copy's."
            )
    return "\n\n".join(parts)


def finished(results):
    """The methods of which no run diverged."""
    rows = results["methods"].items()
    return {name: row for name, row in rows if all(run["scores"] for run in row["runs"])}


def by_seed(row, dataset, score):
    """One score of each of a method's runs. The error and the calibration error are in percent."""
    scores = [run["scores"][dataset] for run in row["runs"]]
    if score == "error":
        return np.array([100 * (1 - found["accuracy"]) for found in scores])
    return np.array([found[score] for found in scores]) * (100 if score == "ece" else 1)


def _scores(methods, dataset, is_trained_on):
    header = ["method", "rate", "draws", "error %", "NLL", "calibration error %"]
    ours, rows = next(iter(methods)), []
    for name, row in methods.items():
        error, nll, ece = (by_seed(row, dataset, score) for score in ("error", "nll", "ece"))
        # Runs of one seed share their first weights and their batches, so they are paired.
        gap = "" if name == ours else _mean(error - by_seed(methods[ours], dataset, "error"), 2)
        cells = [name, f"{row['rate']:g}", str(row["runs"][0]["draws"])]
        cells += [_mean(error, 2), _mean(nll, 3), _mean(ece, 2), *[gap] * (len(methods) > 1)]
        rows.append([*cells, (is_trained_on and row["published"]) or ""])
    return _table([*header, *[f"error minus {ours}'s"] * (len(methods) > 1), "published"], rows)


def _curves(methods):
    """Interpolated between the times at which each run was scored."""
    curves = {
        name: [np.array(run["curve"]).T for run in row["runs"]] for name, row in methods.items()
    }
    end = min(seconds[-1] for runs in curves.values() for _, seconds, _ in runs)
    times, rows = [end * share for share in _SHARES_OF_THE_TIME], []
    for name, runs in curves.items():
        cells = [name, f"{np.mean([seconds[0] for _, seconds, _ in runs]):.1f}"]
        cells.append(_mean([nll[0] for _, _, nll in runs], 3))
        for time in times:
            found = [np.interp(time, seconds, nll, left=np.nan) for _, seconds, nll in runs]
            cells.append("starting" if np.isnan(found).any() else _mean(found, 3))
        rows.append(cells)
    header = ["method", "seconds to start", "untrained", *(f"at {time:.0f} s" for time in times)]
    return _table(header, rows)


def _mean(values, digits):
    form = f".{digits}f" if abs(np.mean(values)) < 1000 else ".0e"
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{np.mean(values):{form}} ± {np.std(values, ddof=1) / len(values) ** 0.5:{form}}"


def _table(header, rows):
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
