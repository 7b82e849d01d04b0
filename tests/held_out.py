"""Posteriors whose predictions a test sets directly, and data for which they are wrong.

Each output is calibrated alone, so each column of the data is a split of its own.
"""

import keras
import numpy as np

import tfp_bdl as bdl


def reading(likelihood, width):
    """A posterior whose outputs are its inputs."""
    model = keras.Sequential([keras.Input((*width,)), keras.layers.Identity()])
    return bdl.Posterior.from_model(model, num_draws=1, likelihood=likelihood)


def skewed_data(rng, rows, columns):
    """Means and raw scales, and targets whose noise is neither normal nor of that size."""
    mean, raw = rng.normal(size=(2, rows, columns))
    y = mean + np.logaddexp(0, raw) * 3 * rng.lognormal(size=mean.shape)
    return np.concatenate([mean, raw], axis=1).astype("float32"), y


def is_inside(interval, y):
    return (interval[0] <= y) & (y <= interval[1])


def holds(sets, y):
    return np.take_along_axis(sets, y[..., np.newaxis], -1)[..., 0]
