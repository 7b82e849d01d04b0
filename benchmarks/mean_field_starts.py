"""Held-out NLL and error against time, for I-BLM's variants and the layers' default start.

The recipe `examples.recipes.iblm` compares I-BLM with its paper's baselines.

Times are CPU seconds, and include the start's own. Scoring and tracing the training step, which are
the same for every start, are left out. Every start gets the same time, which `--scale` multiplies;
0 scores only the untrained networks.
"""

import argparse
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfp_bdl as bdl
from benchmarks import common
from tfp_bdl import initializers
from tfp_bdl._model import ModelFunction

STARTS = ("iblm", "literal", "he")
IBLM_OPTIONS = {
    "iblm": {},
    "literal": {"literal": True, "batch_size": 128},
    "unscaled": {"rescale_filters": False},
}
BATCH_SIZE = 128
POWER_NOISE = 0.25  # In standardised units; about the residual of the best published networks.
CHECKPOINTS = {"power": (2,), "mlp": (3, 6), "lenet5": (6, 12), "convnet": (12,)}  # Seconds.


def deep_mlp(inputs=784, outputs=10):
    """Five hidden layers of 100."""
    hidden = [keras.layers.Dense(100, activation="relu") for _ in range(5)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


def convnet():
    """Six 3x3 convolutions and two dense layers."""
    layers = [keras.Input((28, 28, 1))]
    for filters in (8, 16, 32):
        layers += [keras.layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in "ab"]
        layers.append(keras.layers.MaxPooling2D())
    dense = [keras.layers.Dense(100, activation="relu"), keras.layers.Dense(10)]
    return keras.Sequential([*layers, keras.layers.Flatten(), *dense])


def load_power(folder):
    """Split 0, standardised by its training rows."""
    data = np.load(Path(folder) / "power.npz")
    is_test = np.isin(np.arange(len(data["x"])), data["test_index"][0])
    x, y = (
        ((a - a[~is_test].mean(axis=0)) / a[~is_test].std(axis=0)).astype("float32")
        for a in (data["x"], data["y"].reshape(-1, 1))
    )
    return (x[~is_test], y[~is_test]), (x[is_test], y[is_test])


def load(problem, args):
    """The stock network, the likelihood, and the training and held-out data."""
    if problem == "power":
        return deep_mlp(4, 1), bdl.likelihoods.Normal(POWER_NOISE), *load_power(args.uci)
    parts = common.load_fashion_mnist(args.fashion_mnist, validation=args.validation)
    if problem == "mlp":
        parts = [(x.reshape(-1, 784), y) for x, y in parts]
    build = {"mlp": deep_mlp, "lenet5": common.lenet5, "convnet": convnet}[problem]
    return build(), bdl.likelihoods.Categorical(), *parts


def step_seconds(model, likelihood, train, steps=30):
    model.compile(keras.optimizers.Adam(1e-3), likelihood)
    model.make_train_function()
    iterator = iter(bdl.batches(*train, batch_size=BATCH_SIZE, drop_remainder=True).repeat())
    for _ in range(2):  # The first round traces.
        clock = time.process_time()
        for _ in range(steps):
            model.train_function(iterator)
    return (time.process_time() - clock) / steps


class Runs:
    """One model, traced once, and put back to a new layer's state before each run."""

    def __init__(self, stock, likelihood, train, test, args):
        self.stock, self.train, self.test, self.args = stock, train, test, args
        self.model = self.convert(seed=0)
        self.model.compile(keras.optimizers.Adam(1e-3), likelihood)
        self.model.make_train_function()
        # What `Posterior` runs, traced only once.
        self.function = tf.function(ModelFunction(self.model).forward)
        self.stock_step_seconds = step_seconds(stock, likelihood, train)

    def convert(self, seed):
        size = len(self.train[0])
        return bdl.to_mean_field(self.stock, num_data=size, initial_scale=0.001**0.5, seed=seed)

    def reset(self, seed):
        """He means with a small variance, and an optimizer that has taken no step."""
        self.model.set_weights(self.convert(seed).get_weights())
        for index, layer in enumerate(self.model.layers):
            if hasattr(layer, "kernel"):
                he = keras.initializers.HeNormal(seed=100 * seed + index)
                layer.kernel.assign(he(layer.kernel.shape))
        for variable in self.model.optimizer.variables:
            if variable.name != "learning_rate":
                variable.assign(tf.zeros(variable.shape, variable.dtype))

    def score(self):
        """Of the mixture over draws of the weights."""
        x, y = (part[: self.args.examples] for part in self.test)
        parts = np.array_split(x, -(-len(x) // 500))
        weights = [tf.convert_to_tensor(variable) for variable in self.model.weights]
        draws = [
            np.concatenate(
                [
                    self.function(weights, tf.constant(p), tf.constant([0, i], tf.uint32)).values[0]
                    for p in parts
                ]
            )
            for i in range(self.args.draws)
        ]
        prediction = bdl.Prediction(np.stack(draws), self.model.loss)
        if isinstance(self.model.loss, bdl.likelihoods.Categorical):
            return bdl.metrics.nll(prediction, y), 1 - bdl.metrics.accuracy(prediction, y)
        return bdl.metrics.nll(prediction, y), bdl.metrics.rmse(prediction, y)

    def curve(self, name, seed, checkpoints):
        """Rows of step, seconds, NLL and error: untrained, and then at each of the given times."""
        data = bdl.batches(*self.train, batch_size=BATCH_SIZE, drop_remainder=True, seed=seed)
        iterator = iter(data.repeat())
        self.model.train_function(iterator)  # The first call traces.
        self.reset(seed)
        clock = time.process_time()
        if name != "he":
            initializers.iblm(self.model, *self.train, seed=seed, verbose=0, **IBLM_OPTIONS[name])
        seconds, rows, step = time.process_time() - clock, [], 0
        rows.append([step, seconds, *self.score()])
        for checkpoint in checkpoints:
            clock = time.process_time() - seconds
            while (seconds := time.process_time() - clock) < checkpoint:
                self.model.train_function(iterator)
                step += 1
            rows.append([step, seconds, *self.score()])
        return rows


def report(name, curves):
    """Means over the seeds, and the standard deviation of the NLL."""
    means, spreads = np.mean(curves, axis=0), np.std(curves, axis=0)
    cells = [
        f"step {step:.0f}: {seconds:5.1f} s, {nll:.3f} +-{spread:.3f} / {error:.3f}"
        for (step, seconds, nll, error), spread in zip(means, spreads[:, 2], strict=True)
    ]
    print(f"  {name:14}", " | ".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=CHECKPOINTS)
    parser.add_argument("--starts", nargs="+", default=STARTS, choices=(*STARTS, "unscaled"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--draws", type=int, default=16)
    parser.add_argument("--examples", type=int, help="score on this many (default: all)")
    parser.add_argument("--validation", action="store_true", help="hold out training images")
    parser.add_argument("--uci", type=Path, help="folder of power.npz")
    common.add_fashion_mnist_argument(parser)
    args = parser.parse_args()
    if "power" in args.problems and args.uci is None:
        parser.error("power needs --uci")
    for problem in args.problems:
        keras.utils.set_random_seed(0)
        runs = Runs(*load(problem, args), args)
        checkpoints = [seconds * args.scale for seconds in CHECKPOINTS[problem] if args.scale]
        epoch = runs.stock_step_seconds * len(runs.train[0]) / BATCH_SIZE
        print(f"{problem} (NLL / error); an epoch of the stock network takes {epoch:.1f} s")
        for name in args.starts:
            curves = [runs.curve(name, seed, checkpoints) for seed in range(args.seeds)]
            report(name, curves)


if __name__ == "__main__":
    main()
