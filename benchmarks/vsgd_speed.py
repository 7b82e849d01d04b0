"""The cost of VSGD's training step against Adam's, on the MLP 784-400-400-10."""

import argparse

import keras

import tfp_bdl as bdl
from benchmarks import common, sampler_speed


def against_adam(jit_compile, rounds):
    # So small a rate never fits the one batch, whose gradients would then vanish.
    optimizers = {
        "Adam": keras.optimizers.Adam(1e-6),
        "VSGD": bdl.optimizers.VSGD(1e-6, max_variance_ratio=None),
        "Constant VSGD": bdl.optimizers.ConstantVSGD(1e-6),
    }
    steppers = {
        name: sampler_speed.stepper(common.mlp, optimizer, jit_compile)
        for name, optimizer in optimizers.items()
    }
    seconds = common.time_side_by_side(steppers, rounds=rounds)
    sampler_speed.report("XLA" if jit_compile else "graph mode", seconds, "Adam")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    keras.utils.set_random_seed(0)
    for jit_compile in (True, False):
        against_adam(jit_compile, args.rounds)


if __name__ == "__main__":
    main()
