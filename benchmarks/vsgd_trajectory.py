"""How closely VSGD follows a trajectory of the authors' own optimizer, in float64."""

import argparse
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfp_bdl as bdl

TOLERANCE = 1e-6


def largest_error(reference, compile_step):
    weight = keras.Variable(reference["initial"], dtype="float64")
    optimizer = bdl.optimizers.VSGD(0.01, max_variance_ratio=None)
    optimizer.build([weight])
    step = compile_step(lambda gradient: optimizer.apply([gradient]))
    errors = []
    for gradient, expected in zip(reference["gradients"], reference["weights"], strict=True):
        step(tf.constant(gradient))
        errors.append(weight.numpy() - expected)
    return np.abs(errors).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds vsgd_trajectory.npz")
    reference = np.load(parser.parse_args().data / "vsgd_trajectory.npz")
    keras.config.set_floatx("float64")
    modes = {
        "eager": lambda step: step,
        "graph mode": tf.function,
        "XLA": tf.function(jit_compile=True),
    }
    for name, compile_step in modes.items():
        error = largest_error(reference, compile_step)
        print(f"{name:10} largest error in a weight: {error:.1e}")
        if not error <= TOLERANCE:
            raise SystemExit(f"That is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
