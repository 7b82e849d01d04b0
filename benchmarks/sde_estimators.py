"""Does sticking the landing lower the gradient's variance? The SDE-BNN's three KL estimators.

The first problem observes one weight at depth 1, y ~ N(w(1), 0.5^2), and its posterior's drift is
known. The second is `examples.sde.gap`'s regression, after training.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from matplotlib import pyplot

import tfp_bdl as bdl
from examples.sde import gap

ESTIMATORS = ("standard", "full", "stl")
SIGMA, NOISE, Y, START = 0.5, 0.5, 1.0, 0.2
PATHS = 5000  # Each has its own copy of the problem, and so its own gradient.
DISTANCES = (1, 0.3, 0.1, 0.03, 0.01, 0)


class Weight(keras.Layer):
    """Dynamics with one weight for each path."""

    def build(self, state_shape):
        self.weight = self.add_weight((PATHS,), keras.initializers.Constant(START))

    def call(self, state):
        return self.weight * keras.ops.ones_like(state)


class NearPosterior(keras.Layer):
    """The posterior's drift times 1 - distance, plus sigma (a + b w), where a and b are zero."""

    def build(self, state_shape):
        self.offsets = self.add_weight((2, PATHS), "zeros")
        self.distance = self.add_weight((), "zeros", trainable=False)

    def call(self, w, t):
        decay = keras.ops.exp(t - 1)
        exact = SIGMA**2 * decay * (Y - decay * w) / (NOISE**2 + SIGMA**2 * (1 - decay**2) / 2)
        return (1 - self.distance) * exact + SIGMA * (self.offsets[0] + self.offsets[1] * w)


def variances_by_distance(estimator, num_steps):
    drift = NearPosterior()
    options = {"sigma": SIGMA, "num_steps": num_steps, "kl_estimator": estimator}
    block = bdl.layers.SDEBNN(Weight(), num_data=1, drift=drift, **options)
    block.build((None, PATHS))

    @tf.function
    def variance():
        with tf.GradientTape() as tape:
            (end,) = block.paths(np.zeros((1, PATHS)), times=[1], seed=0).weights
            loss = tf.reduce_sum((Y - end) ** 2) / (2 * NOISE**2) + block.kl(seed=0)
        return tf.reduce_sum(tf.math.reduce_variance(tape.gradient(loss, drift.offsets), 1))

    found = []
    for distance in DISTANCES:
        drift.distance.assign(distance)
        found.append(float(variance()))
    return found


def variances_after_training(seed, steps, paths=1000):
    """The total variance over paths of the gradient in the drift network, on all the data."""
    keras.utils.set_random_seed(seed)
    x, y = gap.observe(np.random.default_rng(seed))
    trained = gap.train(gap.regressor(), x, y, steps, verbose=0)
    found = {}
    for estimator in ESTIMATORS:
        model = keras.Sequential(
            [keras.Input((1,)), trained.layers[0], gap.regressor(kl_estimator=estimator)]
        )
        model.set_weights(trained.get_weights())
        gradient = gradient_of(model, trained.loss, x, y)
        found[estimator] = np.var([gradient() for _ in range(paths)], 0).sum()
    return found


def gradient_of(model, likelihood, x, y):
    @tf.function(jit_compile=True)
    def gradient():
        with tf.GradientTape() as tape:
            loss = likelihood(y, model(x)) + sum(model.losses)
        parts = tape.gradient(loss, model.trainable_weights)
        return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)

    return gradient


def report(title, variances):
    figures = "  ".join(f"{name} {variances[name]:.3g}" for name in ESTIMATORS)
    ratios = [variances[name] / variances["stl"] for name in ESTIMATORS[:2]]
    print("{:44}{}  over stl: {:.3g} and {:.3g}".format(title, figures, *ratios), flush=True)


def plot(curves, path):
    figure, axes = pyplot.subplots(figsize=(5.5, 3.4), layout="constrained")
    for name, variances in curves.items():
        axes.semilogy(list(map(str, DISTANCES)), variances, "o-", label=name)
    axes.set(xlabel="the drift's distance from the posterior's (1 is the prior)")
    axes.set(ylabel="variance of one path's gradient")
    axes.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="of training the regressor")
    parser.add_argument("--figure", type=Path)
    args = parser.parse_args()
    for num_steps in (20, 256):
        curves = {name: variances_by_distance(name, num_steps) for name in ESTIMATORS}
        for row, distance in enumerate(DISTANCES):
            at_distance = {name: curve[row] for name, curve in curves.items()}
            report(f"{num_steps} steps, at a distance of {distance}", at_distance)
    if args.figure:
        plot(curves, args.figure)
    report("sde_regressor, trained", variances_after_training(0, args.steps))


if __name__ == "__main__":
    main()
