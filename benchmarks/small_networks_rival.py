"""`bde` at its paper's settings, for small_networks.py. It runs in an environment of its own."""

import sys
import time

import numpy as np
from bde import BdeRegressor

path, members = sys.argv[1], int(sys.argv[2])
data = dict(np.load(path))
clock = time.process_time()
regressor = BdeRegressor(
    hidden_layers=[16] * 4,
    n_members=members,
    epochs=1200,
    patience=20,
    validation_split=0.15,
    lr=1e-3,
    weight_decay=1e-4,
    warmup_steps=50_000,
    n_samples=1000,
    n_thinning=10,
    seed=0,
).fit(data["x"], data["y"])
mean, stddev = regressor.predict(data["x_test"], mean_and_std=True)
np.savez(path, mean=mean, stddev=stddev, seconds=time.process_time() - clock)
