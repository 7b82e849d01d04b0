"""All of scikit-learn's estimator checks, and MAPIE. They fit too often for the test suite."""

import argparse
import collections
import warnings

import numpy as np
from sklearn.datasets import load_diabetes, load_wine
from sklearn.utils.estimator_checks import check_estimator

import tfp_bdl as bdl

OPTIONS = {"chains": 1, "epochs": 300, "random_state": 0}


def run_checks(name):
    results = check_estimator(getattr(bdl.sklearn, name)(**OPTIONS), on_fail=None, on_skip=None)
    for result in results:
        if result["status"] != "passed":
            print(result["status"], result["check_name"], str(result["exception"])[:300])
    print(name, dict(collections.Counter(result["status"] for result in results)), flush=True)


def thirds(load):
    x, y = load(return_X_y=True)
    rows = np.array_split(np.random.default_rng(0).permutation(len(x)), 3)
    return [(x[each], y[each]) for each in rows]


def run_mapie():
    from mapie.classification import SplitConformalClassifier
    from mapie.regression import SplitConformalRegressor

    training, held_out, (x, y) = thirds(load_diabetes)
    regressor = SplitConformalRegressor(bdl.sklearn.BayesianRegressor(**OPTIONS), prefit=False)
    bounds = regressor.fit(*training).conformalize(*held_out).predict_interval(x)[1][..., 0]
    print(f"MAPIE's 90% intervals cover {np.mean((bounds[:, 0] < y) & (y < bounds[:, 1])):.0%}")
    training, held_out, (x, y) = thirds(load_wine)
    classifier = SplitConformalClassifier(bdl.sklearn.BayesianClassifier(**OPTIONS), prefit=False)
    sets = classifier.fit(*training).conformalize(*held_out).predict_set(x)[1][..., 0]
    print(f"MAPIE's 90% sets cover {sets[np.arange(len(y)), y].mean():.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=[*bdl.sklearn.__all__, "mapie"])
    warnings.filterwarnings("ignore", "Each chain", bdl.BayesWarning)  # The runs are short.
    for part in parser.parse_args().parts:
        run_mapie() if part == "mapie" else run_checks(part)


if __name__ == "__main__":
    main()
