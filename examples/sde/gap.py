"""An SDE-BNN on 1-D data with a gap: its uncertainty widens where it has seen nothing."""

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tfp_bdl as bdl
from examples.mcmc import common

NUM_DATA = 40
NOISE = 0.1
GRID = np.linspace(-1, 9, 201, dtype="float32")[:, np.newaxis]


def observe(rng):
    x = np.concatenate([rng.uniform(0, 2, NUM_DATA // 2), rng.uniform(6, 8, NUM_DATA // 2)])
    y = np.cos(x) + NOISE * rng.normal(size=NUM_DATA)
    return x.astype("float32")[:, np.newaxis], y.astype("float32")[:, np.newaxis]


def regressor(**options):
    return bdl.layers.sde_regressor(1, num_data=NUM_DATA, units=32, **options)


def train(network, x, y, steps, verbose=2):
    standardize = keras.layers.Normalization(mean=x.mean(), variance=x.var())
    model = keras.Sequential([keras.Input((1,)), standardize, network])
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))
    likelihood = bdl.likelihoods.Normal(NOISE)
    model.compile(optimizer, likelihood, jit_compile=True, steps_per_execution=100)
    data = tf.data.Dataset.from_tensors((x, y)).repeat()
    model.fit(data, epochs=4, steps_per_epoch=steps // 4, shuffle=False, verbose=verbose)
    return model


def draw(model):
    return bdl.Posterior.from_model(model, num_draws=200).predict_draws(GRID, verbose=0)[..., 0]


def spreads(draws, x):
    """The draws' standard deviation at the data, and in the middle of the gap."""
    spread = draws.std(axis=0)
    return np.interp(x, GRID[:, 0], spread).mean(), np.interp(4, GRID[:, 0], spread)


def main(arguments=None):
    args = common.parse(__doc__, "sde_gap", arguments)
    keras.utils.set_random_seed(0)
    x, y = observe(np.random.default_rng(0))
    draws = draw(train(regressor(), x, y, steps=3000 if args.quick else 20_000))
    at_data, in_gap = spreads(draws, x)
    print(f"The draws' standard deviation: {at_data:.3f} at the data, {in_gap:.3f} in the gap")

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(GRID[:, 0], *np.quantile(draws, [0.05, 0.95], axis=0), alpha=0.25)
    axes.plot(GRID, draws[:12].T, color="C0", linewidth=0.5)
    axes.plot(GRID, np.cos(GRID), "k--", x, y, "k.")
    axes.set(title="Twelve draws, the band that holds 90%, and the truth", xlabel="x", ylabel="y")
    common.save(figure, args.figure)
    return at_data, in_gap


if __name__ == "__main__":
    main()
