"""`sample`, with nothing set per data set, on the standard splits of five UCI regression sets.

With --validation an eighth of each training split is held out and scored, for choosing settings.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common

# Test log-likelihood of MC dropout tuned per split: github.com/yaringal/DropoutUncertaintyExps.
PUBLISHED = {"concrete": -2.93, "energy": -1.21, "yacht": -1.25, "wine": -0.93, "power": -2.80}


def network(inputs):
    layers = keras.layers.Dense(50, "relu"), keras.layers.Dense(1), bdl.layers.LearnedScale()
    return keras.Sequential([keras.Input((inputs,)), *layers])


def measure(name, split, args):
    """Log-likelihood and RMSE in the target's units, and 90% coverage."""
    data = np.load(args.data / f"{name}.npz")
    (x, y), held_out, unit = common.split_and_standardize(
        data, data["test_index"][split], args.validation and 8, split
    )
    options = {"chains": args.chains, "epochs": args.epochs, "seed": split, "verbose": 0}
    likelihood = bdl.likelihoods.StudentT()
    posterior = bdl.sample(lambda: network(x.shape[1]), x, y, likelihood=likelihood, **options)
    scores = posterior.evaluate(*held_out, batch_size=1024, verbose=0)
    return -scores["nll"] - np.log(unit), scores["rmse"] * unit, scores["coverage_90"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of concrete.npz and the others")
    parser.add_argument("--sets", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    for name in args.sets:
        clock = time.process_time()
        rows = np.array([measure(name, split, args) for split in range(args.splits)])
        means, errors = rows.mean(axis=0), rows.std(axis=0, ddof=1) / np.sqrt(len(rows))
        cells = zip(("log-likelihood", "RMSE", "coverage"), means, errors, strict=True)
        print(
            f"{name:9}",
            ", ".join(f"{title} {mean:.3f} +-{error:.3f}" for title, mean, error in cells),
            f"(MC dropout {PUBLISHED[name]}),",
            f"{(time.process_time() - clock) / len(rows):.0f} s a split",
            flush=True,
        )


if __name__ == "__main__":
    main()
