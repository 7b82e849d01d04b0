"""`sample` on the benchmark of the `bde` package: four hidden layers of 16, on airfoil and bikes.

With --validation a sixth of the training rows is held out and scored, for choosing settings.
"""

import argparse
import subprocess
import time
from pathlib import Path

import keras
import numpy as np
from scipy import stats

import tfp_bdl as bdl
from benchmarks import common


def load(folder, name, seed, validation):
    data = np.load(folder / f"{name}.npz")
    return common.split_and_standardize(data, data["test_index"], validation and 6, seed)[:2]


def network(inputs, activation="gelu"):
    hidden = [keras.layers.Dense(16, activation) for _ in range(4)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(2)])


def one_call(make, x, y, args):
    options = {"chains": args.chains, "epochs": args.epochs, "verbose": 0}
    return bdl.sample(make, x, y, likelihood=bdl.likelihoods.Normal(), **options)


def through_fit(make, x, y, args):
    posteriors = []
    for _ in range(args.chains):
        model, collector = make(), bdl.callbacks.SampleCollector(every=50)
        sampler = bdl.optimizers.AutoSGHMC(num_data=len(x))
        model.compile(sampler, bdl.likelihoods.Normal(), jit_compile=True, steps_per_execution=50)
        batches = bdl.batches(x, y, batch_size=128, drop_remainder=True).repeat()
        model.fit(batches, steps_per_epoch=30_000, callbacks=[collector], shuffle=False, verbose=0)
        posteriors.append(collector.posterior)
    return bdl.Posterior.merge(posteriors)


METHODS = {"sample": one_call, "fit": through_fit}


def report(title, mean, stddev, y, seconds):
    nll, rmse = -stats.norm.logpdf(y, mean, stddev).mean(), np.sqrt(np.mean((y - mean) ** 2))
    print(f"{title}: Gaussian NLL {nll:.3f}, RMSE {rmse:.3f}, {seconds:.0f} CPU s", flush=True)


def run_rival(name, args):
    (x, y), (x_test, y_test) = load(args.data, name, 0, args.validation)
    path = Path("build/bde.npz")
    path.parent.mkdir(exist_ok=True)
    np.savez(path, x=x, y=y, x_test=x_test)
    script = Path(__file__).with_name("small_networks_rival.py")
    subprocess.run([args.rival, script, path, str(args.chains)], check=True)
    found = np.load(path)
    report(f"{name}, bde", found["mean"], found["stddev"], y_test, found["seconds"])


def run(name, seed, args):
    keras.utils.set_random_seed(seed)
    (x, y), (x_test, y_test) = load(args.data, name, seed, args.validation)
    clock = time.process_time()
    posterior = METHODS[args.method](lambda: network(x.shape[1], args.activation), x, y, args)
    prediction = posterior.predict(x_test, batch_size=4096, verbose=0)
    title = f"{name}, seed {seed}, coverage {bdl.metrics.interval_coverage(prediction, y_test):.3f}"
    seconds = time.process_time() - clock
    report(title, prediction.mean()[:, 0], prediction.stddev()[:, 0], y_test, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of airfoil.npz and bikes.npz")
    parser.add_argument("--sets", nargs="+", default=["airfoil", "bikes"])
    parser.add_argument("--method", choices=METHODS, default="sample")
    parser.add_argument("--activation", default="gelu")
    parser.add_argument("--chains", type=int, default=4)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rival", help="instead, run `bde` with this environment's Python")
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    for name in args.sets:
        if args.rival:
            run_rival(name, args)
            continue
        for seed in args.seeds:
            run(name, seed, args)


if __name__ == "__main__":
    main()
