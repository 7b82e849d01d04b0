"""The gradient of an SDE, beside a hand-written loop and, with `--rivals`, torchsde and Diffrax.

Each has a state of 128x16 and takes 20 Euler steps. With diagonal noise it is a neural SDE, whose
drift and diffusion are 16-64-16. With additive noise it is an SDE-BNN, with dynamics 16-64-16, a
drift 2128-32-2128 and the standard KL estimator.
"""

import argparse

import tensorflow as tf

import tfp_bdl as bdl
from benchmarks import common, sde_rivals
from benchmarks.sde_rivals import FEATURES, HIDDEN, NUM_DATA, PARTS, SIGMA, SIZE, STEPS
from benchmarks.sde_timing import COUNT, block, report


def gradient_of(layer, jit_compile=True):
    @tf.function(jit_compile=jit_compile)
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(x) ** 2) + sum(layer.losses)
        return tape.gradient(loss, layer.trainable_weights)

    return gradient


def by_hand(jit_compile=True):
    start, *phi = parameters = [tf.Variable(value) for value in sde_rivals.initial_values()[1:]]
    calls = tf.Variable(0)

    def gated(t, x, kernel, bias, gate_slope, gate_bias, slope):
        return (x @ kernel + bias) * tf.sigmoid(t * gate_slope + gate_bias) + t * slope

    def loss(x):
        values, dt = [tf.identity(variable) for variable in phi], 1 / STEPS
        seed = [0, calls.assign_add(1)]
        noise = tf.random.stateless_normal([STEPS, SIZE], seed, 0, SIGMA * dt**0.5, alg="philox")

        def step(index, w, kl, h):
            t = tf.cast(index, tf.float32) * dt
            push = tf.reshape(gated(t, tf.tanh(gated(t, w[None], *values[:5])), *values[5:]), [-1])
            first, bias, second, last_bias = tf.split(w, PARTS)
            hidden = tf.tanh(h @ tf.reshape(first, [FEATURES, HIDDEN]) + bias)
            flow = hidden @ tf.reshape(second, [HIDDEN, FEATURES]) + last_bias
            kl += dt * tf.reduce_sum(tf.square(push)) / (2 * SIGMA**2)
            return index + 1, w + dt * (push - w) + tf.gather(noise, index), kl, h + dt * flow

        state = (0, tf.identity(start), 0.0, x)
        _, _, kl, h = tf.while_loop(lambda i, *_: i < STEPS, step, state, maximum_iterations=STEPS)
        return tf.reduce_mean(h**2) + kl / NUM_DATA

    @tf.function(jit_compile=jit_compile)
    def gradient(x):
        with tf.GradientTape() as tape:
            value = loss(x)
        return tape.gradient(value, parameters)

    return gradient


def neural_gradient(solve, jit_compile=True):
    """`solve(drift, diffusion, x, seed)` gives the last state."""
    parameters = [tf.Variable(value) for value in sde_rivals.neural_values()[1:]]
    ops, calls = sde_rivals.Operations(tf.tanh, tf.sigmoid, tf.split), tf.Variable(0)

    @tf.function(jit_compile=jit_compile, autograph=False)
    def gradient(x):
        with tf.GradientTape() as tape:
            values = [tf.identity(variable) for variable in parameters]
            end = solve(
                lambda t, y: sde_rivals.neural_drift(ops, values, y),
                lambda t, y: sde_rivals.neural_diffusion(ops, values, y),
                x,
                calls.assign_add(1),
            )
            loss = tf.reduce_mean(end**2)
        return tape.gradient(loss, parameters)

    return gradient


def solver(**options):
    options = {"noise": "diagonal", "method": "euler", "step_size": 1 / STEPS} | options
    return lambda f, g, x, seed: bdl.sde.solve(f, g, x, seed=seed, **options).states[-1]


def euler_by_hand(drift, diffusion, x, seed):
    dt = 1 / STEPS
    noise = tf.random.stateless_normal([STEPS, *x.shape], [0, seed], 0, dt**0.5, alg="philox")

    def step(index, y):
        t = tf.cast(index, tf.float32) * dt
        return index + 1, y + dt * drift(t, y) + diffusion(t, y) * tf.gather(noise, index)

    return tf.while_loop(lambda i, _: i < STEPS, step, (0, x), maximum_iterations=STEPS)[1]


def diagonal_gradients(brief):
    gradients = {"ours": neural_gradient(solver()), "by hand": neural_gradient(euler_by_hand)}
    if brief:
        return gradients
    reversible = solver(method=None, calculus="stratonovich", gradient="reversible")
    return gradients | {
        "ours, no XLA": neural_gradient(solver(), jit_compile=False),
        "by hand, no XLA": neural_gradient(euler_by_hand, jit_compile=False),
        "ours, Milstein": neural_gradient(solver(method="milstein")),
        "ours, Heun": neural_gradient(solver(method="heun")),
        "ours, adjoint": neural_gradient(solver(gradient="adjoint")),
        "ours, reversible": neural_gradient(reversible),
    }


def additive_gradients(brief):
    gradients = {"ours": gradient_of(block()), "by hand": by_hand()}
    if brief:
        return gradients
    return gradients | {
        "ours, no XLA": gradient_of(block(), jit_compile=False),
        "by hand, no XLA": by_hand(jit_compile=False),
        "ours, stl": gradient_of(block(kl_estimator="stl")),
        "ours, adjoint": gradient_of(block(gradient="adjoint")),
        "ours, reversible": gradient_of(block(gradient="reversible")),
    }


def main():
    problems = {"diagonal": diagonal_gradients, "additive": additive_gradients}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", choices=problems)
    parser.add_argument("--rivals", help="the Python of an environment with torchsde and diffrax")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--brief", action="store_true", help="leave out our other modes")
    args = parser.parse_args()
    x = tf.constant(sde_rivals.initial_values()[0])
    functions = {
        name: lambda gradient=gradient: [gradient(x)[0].numpy() for _ in range(COUNT)]
        for name, gradient in problems[args.noise](args.brief).items()
    }
    for library in sde_rivals.LIBRARIES if args.rivals else ():
        problem = f"{library},{args.noise}"
        functions[library] = common.rival(args.rivals, sde_rivals.__file__, problem, COUNT)
    report(common.time_side_by_side(functions, rounds=args.rounds))


if __name__ == "__main__":
    main()
