"""Does a tighter tolerance buy accuracy? Trained SDE-BNNs on Fashion-MNIST, under other solvers.

`sde_fashion_mnist --model FILE` writes the models.
"""

import argparse
from pathlib import Path

import keras
from matplotlib import pyplot

import tfp_bdl as bdl
from benchmarks import common
from benchmarks.sde_fashion_mnist import score

SOLVERS = {
    "Euler, 2 steps": {"num_steps": 2, "method": "euler"},
    "Euler, 3 steps": {"num_steps": 3, "method": "euler"},
    "ShARK, 3 steps": {"num_steps": 3, "method": "shark"},
    "Euler, 20 steps": {"num_steps": 20, "method": "euler"},
    "rtol=0.1": {"rtol": 0.1, "method": "shark"},
    "rtol=0.02": {"rtol": 0.02, "method": "shark"},
}


def scores_by_solver(path, x, y, num_draws):
    model, found = keras.saving.load_model(path), []
    if isinstance(model.layers[-1], keras.layers.Dense):  # The network without noise.
        num_draws = 1
    for name, settings in SOLVERS.items():
        solved = bdl.layers.with_solver(model, **settings)
        posterior = bdl.Posterior.from_model(solved, num_draws=num_draws, seed=0)
        found.append(score(f"{path.stem}: {name}", posterior, x, y))
    return found


def plot(results, path):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    labels = [name.replace(", ", "\n") for name in SOLVERS]
    for name, rows in results.items():
        left.plot(labels, [100 * row["accuracy"] for row in rows], "o-", label=name)
        right.plot(labels, [row["nll"] for row in rows], "o-")
    for axes, label in ((left, "accuracy, %"), (right, "NLL")):
        axes.set(ylabel=label, xlabel="solver at prediction, from cheapest to most accurate")
        axes.tick_params(labelsize=8)
    left.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="the names label the curves")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--validation", action="store_true", help="use held-out training images")
    parser.add_argument("--figure", type=Path)
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args()
    _, held_out = common.load_fashion_mnist(args.fashion_mnist, validation=args.validation)
    x, y = (part[: args.images] for part in held_out)
    results = {p.stem.replace("_", " "): scores_by_solver(p, x, y, args.draws) for p in args.models}
    if args.figure:
        plot(results, args.figure)


if __name__ == "__main__":
    main()
