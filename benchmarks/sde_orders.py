"""Strong errors of each method, against the exact or a fine solution on the same paths.

The additive equation is dy = (sin 2y - y + cos 3t) dt + dB. The other is geometric Brownian motion,
dy = 0.3 y dt + 0.7 y dB, in each calculus.
"""

import functools

import numpy as np
import tensorflow as tf

from tfp_bdl import sde

PATHS = 1000
STEP_SIZES = 2.0 ** -np.arange(4, 9)
TREE = sde.BrownianTree(seed=0)
RATE, VOLATILITY = 0.3, 0.7


def solve(drift, diffusion, start, **options):
    start = np.full(PATHS, start)
    return tf.function(lambda: sde.solve(drift, diffusion, start, brownian=TREE, **options))()


def report(title, run, reference, methods):
    def error(results):
        return np.sqrt(np.mean((results.states - reference) ** 2))

    print(title)
    for method in methods:
        errors = [error(run(method=method, step_size=size)) for size in STEP_SIZES]
        order = np.polyfit(np.log(STEP_SIZES), np.log(errors), 1)[0]
        print(f"  {method:16} order {order:.2f}, errors {errors[0]:.1e} to {errors[-1]:.1e}")
    for rtol in (1e-2, 1e-3, 1e-4):
        results = run(rtol=rtol)
        steps = f"{results.num_steps} steps and {results.num_rejected_steps} rejected"
        print(f"  the default, rtol {rtol:g}: error {error(results):.1e} in {steps}")


def main():
    tf.get_logger().setLevel("ERROR")  # Each solve is traced anew, which TensorFlow remarks on.
    wavy = functools.partial(solve, lambda t, y: tf.sin(2 * y) - y + tf.cos(3 * t), 1.0, 0.3)
    report("Additive", wavy, wavy(step_size=2**-11).states, ["euler", "reversible_heun", "shark"])
    motion = TREE.increment(0, 1, like=np.zeros(PATHS)).change
    for calculus, growth, own in [
        ("ito", RATE - VOLATILITY**2 / 2, "euler"),
        ("stratonovich", RATE, "reversible_heun"),
    ]:
        terms = (lambda t, y: RATE * y), (lambda t, y: VOLATILITY * y)
        run = functools.partial(solve, *terms, 1.0, noise="diagonal", calculus=calculus)
        exact = np.exp(growth + VOLATILITY * motion)
        report(f"Geometric, {calculus}", run, exact, [own, "milstein", "heun"])


if __name__ == "__main__":
    main()
