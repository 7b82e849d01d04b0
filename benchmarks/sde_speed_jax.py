"""The two gradients of sde_speed.py on the JAX backend, beside Diffrax's. Install diffrax."""

import argparse
import functools

import jax
from jax import numpy as jnp

import tfp_bdl as bdl
from benchmarks import common, sde_rivals
from benchmarks.sde_rivals import STEPS
from benchmarks.sde_timing import COUNT, block, report


def diagonal():
    ops = sde_rivals.Operations(jnp.tanh, jax.nn.sigmoid, None)
    x, *parameters = map(jnp.asarray, sde_rivals.neural_values())

    def loss(parameters, x, seed):
        results = bdl.sde.solve(
            lambda t, y: sde_rivals.neural_drift(ops, parameters, y),
            lambda t, y: sde_rivals.neural_diffusion(ops, parameters, y),
            x,
            noise="diagonal",
            method="euler",
            step_size=1 / STEPS,
            seed=seed,
        )
        return jnp.mean(results.states**2)

    gradient = jax.jit(jax.grad(loss))
    return lambda index: gradient(parameters, x, index)


def additive():
    layer = block()
    x = jnp.asarray(sde_rivals.initial_values()[0])
    weights, others = (
        [v.value for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    )

    def loss(weights, others, x):
        outputs, _, losses = layer.stateless_call(weights, others, x, return_losses=True)
        return jnp.mean(outputs**2) + sum(losses)

    gradient = jax.jit(jax.grad(loss))
    return lambda index: gradient(weights, others, x)


def one_round(gradient):
    for index in range(COUNT):
        jax.block_until_ready(gradient(index))


def main():
    problems = {"diagonal": diagonal, "additive": additive}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("noise", choices=problems)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    gradients = {"ours": problems[args.noise](), "Diffrax": sde_rivals.diffrax_gradient(args.noise)}
    functions = {name: functools.partial(one_round, each) for name, each in gradients.items()}
    report(common.time_side_by_side(functions, rounds=args.rounds))


if __name__ == "__main__":
    main()
