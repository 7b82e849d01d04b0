"""Peak memory of sde_speed.py's gradient at 20 and 1,000 steps, each in a process of its own."""

import argparse
import resource
import subprocess
import sys

import tensorflow as tf

from benchmarks import sde_rivals, sde_speed, sde_timing


def peak_megabytes(gradient, num_steps, batch_size, jit_compile):
    layer = sde_timing.block(gradient=gradient, num_steps=num_steps, kl_estimator="stl")
    x = tf.random.stateless_normal([batch_size, sde_rivals.FEATURES], [0, 0])
    for part in sde_speed.gradient_of(layer, jit_compile)(x):
        tf.debugging.assert_all_finite(part, "The gradient failed.")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--no-xla", action="store_true")
    parser.add_argument("--only", nargs=2, help="a gradient and a number of steps")
    args = parser.parse_args()
    if args.only:
        gradient, steps = args.only
        return print(peak_megabytes(gradient, int(steps), args.batch_size, not args.no_xla))
    command = [sys.executable, "-m", "benchmarks.sde_memory", *sys.argv[1:], "--only"]
    for gradient in ("adjoint", "reversible", "backprop"):
        few, many = (
            float(subprocess.check_output([*command, gradient, n])) for n in ("20", "1000")
        )
        print(f"{gradient:12}{few:6.0f} MB{many:6.0f} MB{many / few:6.2f}", flush=True)


if __name__ == "__main__":
    main()
