"""What the SDE's speed benchmarks share between the backends."""

import keras
import numpy as np

import tfp_bdl as bdl
from benchmarks import common, sde_rivals
from benchmarks.sde_rivals import FEATURES, HIDDEN, NUM_DATA, SIGMA, STEPS

COUNT = 20  # Gradients in a round.


def block(**options):
    dense = [keras.layers.Dense(HIDDEN, "tanh"), keras.layers.Dense(FEATURES)]
    options = {"sigma": SIGMA, "num_steps": STEPS, "kl_estimator": "standard"} | options
    layer = bdl.layers.SDEBNN(keras.Sequential(dense), num_data=NUM_DATA, **options)
    layer.build((None, FEATURES))
    layer.drift.set_weights(sde_rivals.initial_values()[2:])
    return layer


def report(seconds):
    for name, values in seconds.items():
        ratio = common.median_ratio(seconds, name, "ours")
        print(f"{name:20}{1e3 * np.median(values) / COUNT:7.2f} ms{ratio:7.2f} times ours")
