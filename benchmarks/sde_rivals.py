"""The gradients of sde_speed.py in torchsde and Diffrax: a round of them per line read.

Each library gets the fastest noise that is sound for backpropagation through fixed steps:
independent draws, with no tree.
"""

import sys
from typing import NamedTuple

import numpy as np

BATCH, FEATURES, HIDDEN, BOTTLENECK, STEPS = 128, 16, 64, 32, 20
PARTS = [FEATURES * HIDDEN, HIDDEN, HIDDEN * FEATURES, FEATURES]
SIZE = sum(PARTS)
SIGMA, NUM_DATA = 0.1, 60_000


class Operations(NamedTuple):
    tanh: object
    sigmoid: object
    split: object


def random_values(shapes):
    rng = np.random.default_rng(0)
    return [0.05 * rng.standard_normal(shape, np.float32) for shape in shapes]


def initial_values():
    """Of the SDE-BNN: the inputs, w(0), and the drift network's two layers."""
    shapes = [(BATCH, FEATURES), (SIZE,)]
    for rows, columns in ((SIZE, BOTTLENECK), (BOTTLENECK, SIZE)):
        shapes += [(rows, columns), *[(columns,)] * 4]
    return random_values(shapes)


def neural_values():
    """Of the neural SDE: the inputs, the drift's network and the diffusion's."""
    network = [(FEATURES, HIDDEN), (HIDDEN,), (HIDDEN, FEATURES), (FEATURES,)]
    return random_values([(BATCH, FEATURES), *network, *network])


def mlp(ops, h, first, bias, second, last_bias):
    return ops.tanh(h @ first + bias) @ second + last_bias


def neural_drift(ops, parameters, y):
    return mlp(ops, y, *parameters[:4])


def neural_diffusion(ops, parameters, y):
    return ops.sigmoid(mlp(ops, y, *parameters[4:]))


def rates(ops, phi, t, w, h):
    """The drifts of the weights, the KL and the activations, in any array library."""

    def gated(x, kernel, bias, gate_slope, gate_bias, slope):
        return (x @ kernel + bias) * ops.sigmoid(t * gate_slope + gate_bias) + t * slope

    push = gated(ops.tanh(gated(w[None], *phi[:5])), *phi[5:])[0]
    first, bias, second, last_bias = ops.split(w, PARTS)
    first, second = first.reshape((FEATURES, HIDDEN)), second.reshape((HIDDEN, FEATURES))
    flow = mlp(ops, h, first, bias, second, last_bias)
    return push - w, (push * push).sum() / (2 * SIGMA**2), flow


def torchsde_gradient(noise):
    import torch
    import torchsde

    ops = Operations(torch.tanh, torch.sigmoid, torch.split)
    x, *parameters = map(torch.tensor, initial_values() if noise == "additive" else neural_values())
    parameters = [parameter.requires_grad_() for parameter in parameters]

    class Draws:
        levy_area_approximation = "none"

        def __init__(self, like):
            self.shape, self.dtype, self.device = like.shape, like.dtype, like.device

        def __call__(self, start, end):
            return torch.randn(self.shape) * float(end - start) ** 0.5

    def solve(f, g, y):
        equation = type("Equation", (), {"noise_type": "diagonal", "sde_type": "ito"})()
        equation.f, equation.g = f, g
        times = torch.tensor([0.0, 1 - 1e-6])  # So that rounding adds no tiny extra step.
        return torchsde.sdeint(equation, y, times, Draws(y), "euler", 1 / STEPS)[-1]

    sizes = [SIZE, 1, BATCH * FEATURES]
    scales = torch.cat([torch.full([SIZE], SIGMA), torch.zeros(sum(sizes[1:]))])[None]

    def joint_drift(t, y):
        w, _, h = y[0].split(sizes)
        drifts = rates(ops, parameters[1:], t, w, h.reshape(x.shape))
        return torch.cat([drift.reshape(-1) for drift in drifts])[None]

    def additive():
        y = torch.cat([parameters[0], torch.zeros(1), x.reshape(-1)])[None]
        _, kl, h = solve(joint_drift, lambda t, y: scales, y)[0].split(sizes)
        return h.square().mean() + kl[0] / NUM_DATA

    def diagonal():
        f, g = (lambda t, y, n=n: n(ops, parameters, y) for n in (neural_drift, neural_diffusion))
        return solve(f, g, x).square().mean()

    loss = additive if noise == "additive" else diagonal
    return lambda index: torch.autograd.grad(loss(), parameters)


def diffrax_gradient(noise):
    import diffrax
    import jax
    import jax.numpy as jnp

    ops = Operations(jnp.tanh, jax.nn.sigmoid, lambda v, sizes: jnp.split(v, np.cumsum(sizes)[:-1]))
    x, *parameters = map(jnp.asarray, initial_values() if noise == "additive" else neural_values())

    class Noise(diffrax.AbstractTerm):
        """Its control is a table of increments, and `kick(t, y, args, increment)` applies one."""

        table: jax.Array
        kick: object

        def contr(self, t0, t1, **kwargs):
            return self.table[jnp.round(t0 * STEPS).astype(int)]

        def vf(self, t, y, args):
            return t, y, args

        def prod(self, vf, control):
            return self.kick(*vf, control)

    def solve(drift, kick, shape, start, args, key):
        table = jax.random.normal(key, (STEPS, *shape)) / STEPS**0.5
        terms = diffrax.MultiTerm(diffrax.ODETerm(drift), Noise(table, kick))
        return diffrax.diffeqsolve(
            terms, diffrax.Euler(), 0, 1, 1 / STEPS, start, args, max_steps=STEPS, throw=False,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=STEPS),
        ).ys  # fmt: skip

    def additive(parameters, x, key):
        _, kl, h = solve(
            lambda t, y, phi: rates(ops, phi, t, y[0], y[2]),
            lambda t, y, phi, change: (SIGMA * change, jnp.zeros([]), jnp.zeros_like(x)),
            (SIZE,), (parameters[0], jnp.zeros([]), x), parameters[1:], key,
        )  # fmt: skip
        return jnp.mean(h**2) + kl[0] / NUM_DATA

    def diagonal(parameters, x, key):
        end = solve(
            lambda t, y, args: neural_drift(ops, args, y),
            lambda t, y, args, change: neural_diffusion(ops, args, y) * change,
            x.shape, x, parameters, key,
        )  # fmt: skip
        return jnp.mean(end**2)

    of_key = jax.grad(additive if noise == "additive" else diagonal)
    gradient = jax.jit(lambda parameters, x, seed: of_key(parameters, x, jax.random.key(seed)))
    return lambda index: jax.block_until_ready(gradient(parameters, x, index))


LIBRARIES = {"torchsde": torchsde_gradient, "Diffrax": diffrax_gradient}

if __name__ == "__main__":
    library, noise = sys.argv[1].split(",")
    gradient = LIBRARIES[library](noise)
    for _ in sys.stdin:
        for index in range(int(sys.argv[2])):
            gradient(index)
        print("done", flush=True)
