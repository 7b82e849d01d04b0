"""The time and the peak memory of `fit` on a synthetic table, and one row through its export.

python -m benchmarks.tables.scale --rows 5000 --numbers 40 --categories 40
"""

import argparse
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import tfp_bdl as bdl

NOISE = 0.5
SERVE = """
import pickle, sys, timeit
import numpy as np, tensorflow as tf

served = tf.saved_model.load(sys.argv[1])
row, wanted = pickle.load(sys.stdin.buffer)
answer = served.serve(row)
difference = max(np.abs(answer[name] / wanted[name] - 1).max() for name in wanted)
print(f"The export's relative difference from `predict_distribution`: {difference:.0e}")

signature = served.signatures["serving_default"]
specs = signature.structured_input_signature[1]
tensors = {name: tf.constant(row[name], spec.dtype) for name, spec in specs.items()}
calls = {"`serve`, on arrays": lambda: served.serve(row), "signature": lambda: signature(**tensors)}
for name, call in calls.items():
    seconds = np.median(timeit.repeat(lambda: call()["mean"].numpy(), number=1, repeat=200))
    print(f"One row through its {name}: {1e3 * seconds:.1f} ms")
assert "tfp_bdl" not in sys.modules
"""


def make_table(rows, numbers, categories, seed):
    """The first column of levels has 2,000 of them, and the others have 8."""
    rng = np.random.default_rng(seed)
    x, codes = rng.normal(size=(numbers, rows)), rng.integers(2000, size=(categories, rows))
    codes[1:] %= 8
    table = pd.DataFrame({f"number_{i}": np.exp(each) for i, each in enumerate(x)})
    for i, each in enumerate(codes):
        table[f"category_{i}"] = pd.Categorical.from_codes(each, [f"c{j}" for j in range(2000)])
    mean = 10 + np.sin(2 * x[0]) + x[1] * x[2] + 0.3 * np.cos(codes[0]) + 0.2 * codes[1]
    return table, rng.normal(mean, NOISE)


def time_served_row(regressor, row):
    prediction = regressor.predict_distribution(row)
    wanted = dict(zip(("low", "high"), prediction.interval(0.9), strict=True))
    wanted |= {"mean": prediction.mean(), "stddev": prediction.stddev()}
    with tempfile.TemporaryDirectory() as folder:
        regressor.as_model().export(Path(folder, "served"), verbose=False)
        columns = {name: np.array(values) for name, values in row.to_dict("list").items()}
        command = [sys.executable, "-c", SERVE, Path(folder, "served")]
        subprocess.run(command, input=pickle.dumps((columns, wanted)), check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--numbers", type=int, default=10)
    parser.add_argument("--categories", type=int, default=5)
    args = parser.parse_args()
    table, y = make_table(args.rows, args.numbers, args.categories, seed=0)
    start = time.perf_counter()
    regressor = bdl.sklearn.BayesianRegressor(random_state=0).fit(table, y)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{args.rows} rows: {seconds:.0f} s, and a peak of {peak / 1e6:.2f} GB")
    new, y = make_table(2000, args.numbers, args.categories, seed=1)
    scores = regressor.posterior_.evaluate(new, y, verbose=0)
    print(
        f"RMSE {scores['rmse']:.3f}, where the noise is {NOISE}; coverage {scores['coverage_90']}"
    )
    time_served_row(regressor, new[:1])


if __name__ == "__main__":
    main()
