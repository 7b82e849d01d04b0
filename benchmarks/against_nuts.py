"""`sample` against NUTS: the posterior of a small network's output on UCI concrete."""

import argparse
import time
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl

PRIOR, LIKELIHOOD = bdl.priors.Normal(0.5), bdl.likelihoods.Normal(0.25)


def network():
    return keras.Sequential([keras.layers.Dense(50, "tanh"), keras.layers.Dense(1)])


def measure(reference, **options):
    x, y, clock = reference["x_train"], reference["y_train"], time.process_time()
    posterior = bdl.sample(network, x, y, likelihood=LIKELIHOOD, prior=PRIOR, verbose=0, **options)
    prediction = posterior.predict(reference["x_test"], verbose=0)
    mean, stddev = reference["f_mean"].ravel(), reference["f_stddev"].ravel()
    z = (prediction.mean().ravel() - mean) / stddev
    ratio = np.median(np.sqrt(prediction.epistemic()).ravel() / stddev)
    seconds = time.process_time() - clock
    print(f"rms z {np.sqrt(np.mean(z**2)):.3f}, median sd ratio {ratio:.3f}, {seconds:.0f} CPU s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds concrete_nuts.npz")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    reference = np.load(args.data / "concrete_nuts.npz")
    for seed in args.seeds:
        measure(reference, epochs=args.epochs, batch_size=args.batch_size, seed=seed)


if __name__ == "__main__":
    main()
