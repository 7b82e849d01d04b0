"""The estimators, with nothing set, on ten raw tables, beside what `rivals` has scored.

    python -m benchmarks.tables FOLDER

A run adds to its file of results, and skips what is there. Tune only with `--splits validation`,
on the tables of `data.TUNED`.
"""

import itertools
import time

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import tfp_bdl as bdl
from benchmarks.tables import data

OURS = "tfp_bdl"


def score(split, seed):
    kind = bdl.sklearn.BayesianClassifier if split.has_classes else bdl.sklearn.BayesianRegressor
    start = time.perf_counter()
    estimator = kind(random_state=seed).fit(split.x, split.y)
    cost = {"seconds": time.perf_counter() - start, "rows": len(split.x)}
    if split.has_classes:
        probabilities = estimator.predict_proba(split.x_test)
        return cost | {"loss": log_loss(split.y_test, probabilities, labels=estimator.classes_)}
    prediction = estimator.predict_distribution(split.x_test)
    low, high = (end[:, 0] for end in prediction.interval(0.9))
    coverage = float(split.y_test.between(low, high).mean())
    return cost | {"loss": bdl.metrics.crps(prediction, split.y_test), "coverage": coverage}


def report(results):
    """Means over the splits that we have run."""
    ours = results[results["method"] == OURS]
    results = results.merge(ours[["table", "split"]])
    means = results.groupby(["table", "method"]).mean(numeric_only=True).unstack()
    print(means["loss"].to_string(float_format="{:.5g}".format))
    print(means["coverage"].dropna(how="all").round(3).to_string())
    print(means["seconds"].assign(rows=means["rows"][OURS]).round().to_string())
    if not (rivals := means["loss"].drop(columns=OURS)).empty:
        ratios = means["loss"][OURS] / rivals.min(axis=1)
        print("Over the best rival:", ratios.round(3).to_string(), sep="\n")
        for name, tables in (("all", ratios.index), ("untuned", data.UNTUNED)):
            mean = np.exp(np.log(ratios.filter(tables)).mean())
            print(f"Geometric mean, {name}: {mean:.3f}")


def main():
    args = data.parse_arguments(__doc__)
    for number, table in itertools.product(args.splits, args.tables):
        key = {"table": table, "split": number, "method": OURS}
        if not data.has_result(args.results, **key):
            seed = 0 if number == data.VALIDATION else int(number)
            data.add_result(
                args.results, **key, **score(data.load(args.folder, table, number), seed)
            )
    results = pd.DataFrame(data.read_results(args.results))
    report(results[results["split"].isin(args.splits)])


if __name__ == "__main__":
    main()
