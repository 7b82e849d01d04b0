"""What makes an SDE-BNN's draws spread in a gap: four networks on `examples.sde.gap`'s data."""

import argparse

import keras
import numpy as np

import tfp_bdl as bdl
from examples.sde import gap


def learned_head():
    dynamics = bdl.layers.dense_dynamics(3, units=[32])
    block = bdl.layers.SDEBNN(dynamics, num_data=gap.NUM_DATA, augment=2)
    return keras.Sequential([block, keras.layers.Dense(1)])


def learned_start():
    network = gap.regressor()
    network.layers[1].dynamics.trainable = True
    return network


NETWORKS = {
    "dense_dynamics and a learned head": learned_head,
    "sde_regressor, standardize=False": lambda: gap.regressor(standardize=False),
    "sde_regressor, w(0) learned": learned_start,
    "sde_regressor": gap.regressor,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[2, 3, 4])
    parser.add_argument("--steps", type=int, default=8000)
    args = parser.parse_args()
    for name, make in NETWORKS.items():
        rows = []
        for seed in args.seeds:
            keras.utils.set_random_seed(seed)
            x, y = gap.observe(np.random.default_rng(seed))
            draws = gap.draw(gap.train(make(), x, y, args.steps, verbose=0))
            mean = np.interp(4, gap.GRID[:, 0], draws.mean(axis=0))
            rows.append([*gap.spreads(draws, x), abs(mean - np.cos(4))])
        at_data, in_gap, error = np.mean(rows, axis=0)
        spreads = f"{at_data:.2f} at the data and {in_gap:.2f} in the gap"
        print(f"{name:36} spread {spreads}, where the mean errs by {error:.2f}", flush=True)


if __name__ == "__main__":
    main()
