"""Coverage by class and by group, and the risk of abstention, over many held-out sets.

    python -m benchmarks.guarantees FOLDER

The rows that training does not use are the population. Each held-out set is drawn from them with
replacement, so the coverage and the risk on all of those rows are exact.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import tfp_bdl as bdl

HELD_OUT, LEVEL, CONFIDENCE, TOO_SURE = 1000, 0.9, 0.9, 0.3
# For each table: the column of groups, the risk, and the tolerance of a real target.
TABLES = {"hpc_jobs": ("day", 0.05, None), "abalone": ("sex", 0.15, 2.0)}
WEEKEND = {"Sat": "weekend", "Sun": "weekend"}  # Saturday alone has too few rows.


def is_covered(conformal, x, y, tolerance, groups=None):
    if tolerance is None:
        return conformal.sets(x, LEVEL, groups=groups)[np.arange(len(y)), y]
    low, high = conformal.interval(x, LEVEL, groups=groups)
    return (low[:, 0] <= y) & (y <= high[:, 0])


def one_split(posterior, x, y, rows, table):
    column, risk, tolerance = TABLES[table]
    held_out, groups = (posterior, x.iloc[rows], y[rows]), x[column].replace(WEEKEND).to_numpy()
    plain = is_covered(bdl.conformalize(*held_out), x, y, tolerance)
    by_group = bdl.conformalize(*held_out, groups=groups[rows])
    cases = {"group, plain": (plain, groups)}
    cases["group, by group"] = is_covered(by_group, x, y, tolerance, groups), groups
    if tolerance is None:
        by_class = is_covered(bdl.conformalize(*held_out, by_class=True), x, y, tolerance)
        cases |= {"class, plain": (plain, y), "class, by class": (by_class, y)}
    coverages = {k: pd.Series(covered).groupby(by).mean() for k, (covered, by) in cases.items()}
    abstention = bdl.calibrate_abstention(*held_out, tolerance=tolerance)
    try:
        answer, abstain = map(np.ravel, abstention.decide(x, risk, CONFIDENCE))
    except ValueError:  # No threshold was shown to be safe.
        return coverages, (0, 0)
    is_wrong = np.abs(answer - y) > (tolerance or 0)
    return coverages, (is_wrong[~abstain].mean(), 1 - abstain.mean())


def most_answered(posterior, x, y, table):
    """The share that the best threshold answers, with the whole population known."""
    (_, risk, tolerance), prediction = TABLES[table], posterior.predict(x)
    mean = prediction.mean()
    if tolerance is None:
        doubts, is_wrong = -mean.max(axis=1), mean.argmax(axis=1) != y
    else:
        doubts, is_wrong = prediction.stddev()[:, 0], np.abs(mean[:, 0] - y) > tolerance
    counts = np.arange(1, len(y) + 1)
    return counts[np.cumsum(is_wrong[np.argsort(doubts)]) <= risk * counts].max(initial=0) / len(y)


def report(posterior, x, y, table, splits):
    samples = np.random.default_rng(0).integers(len(y), size=(splits, HELD_OUT))
    coverages, decisions = zip(
        *(one_split(posterior, x, y, r, table) for r in samples), strict=True
    )
    for name in coverages[0]:
        found = pd.DataFrame([each[name] for each in coverages])
        means = ", ".join(f"{label} {mean:.1%}" for label, mean in found.mean().items())
        print(f"  {name}: {means} (standard errors up to {found.sem().max():.1%})")
    errors, shares = np.transpose(decisions)
    print(
        f"  risk exceeded in {np.mean(errors > TABLES[table][1]):.1%} of the splits, refused in "
        f"{np.mean(shares == 0):.1%}; answers {shares.mean():.1%}, of at most "
        f"{most_answered(posterior, x, y, table):.1%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=200)
    args = parser.parse_args()
    for table, (_, _, tolerance) in TABLES.items():
        frame = pd.read_csv(args.folder / "tables" / f"{table}.csv.gz").sample(
            frac=1, random_state=0
        )
        x, y, half = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(), len(frame) // 2
        kind = bdl.sklearn.BayesianRegressor if tolerance else bdl.sklearn.BayesianClassifier
        if tolerance is None:
            classes, y = np.unique(y, return_inverse=True)
            print(f"The classes {classes} have the shares {np.bincount(y) / len(y)}")
        posterior = kind(random_state=0).fit(x[:half], y[:half]).posterior_[::8]
        wrong = posterior.with_likelihood(bdl.likelihoods.Tempered(posterior.likelihood, TOO_SURE))
        for name, each in (("as fitted", posterior), ("too sure", wrong)):
            print(f"{table}, {name}")
            report(each, x[half:], y[half:], table, args.splits)


if __name__ == "__main__":
    main()
