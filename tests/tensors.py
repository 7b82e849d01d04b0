"""Each backend's own operations, tracing and gradients, as its users would write an SDE."""

import contextlib

import keras
import numpy as np
import pytest

from tests.backends import ON_JAX

if ON_JAX:
    import jax
    from jax import numpy as jnp

    sin, cos, exp, tanh, sign, sqrt = jnp.sin, jnp.cos, jnp.exp, jnp.tanh, jnp.sign, jnp.sqrt
    where, stack, einsum, concat, total = jnp.where, jnp.stack, jnp.einsum, jnp.concatenate, jnp.sum
    SolveError, SecondDerivativeError = RuntimeError, NotImplementedError
else:
    import tensorflow as tf

    sin, cos, exp, tanh, sign, sqrt = tf.sin, tf.cos, tf.exp, tf.tanh, tf.sign, tf.sqrt
    where, stack, einsum, concat, total = tf.where, tf.stack, tf.einsum, tf.concat, tf.reduce_sum
    SolveError, SecondDerivativeError = tf.errors.InvalidArgumentError, LookupError


def tensor(value, dtype="float32"):
    return keras.ops.convert_to_tensor(np.asarray(value, dtype), dtype)


def zeros(shape, dtype="float32"):
    return tensor(np.zeros(shape), dtype)


def ones(shape, dtype="float32"):
    return tensor(np.ones(shape), dtype)


def graph(function, *shapes, xla=False):
    """On TensorFlow, one trace serves all float32 arguments of the `shapes`, if there are any."""
    if ON_JAX:
        jitted = jax.jit(function)
        return (lambda *given: jitted(*map(tensor, given))) if shapes else jitted
    specs = [tf.TensorSpec(shape) for shape in shapes] or None
    return tf.function(function, specs, jit_compile=xla, autograph=False)


def xla(function, *shapes):
    return graph(function, *shapes, xla=True)


def raising(function, *shapes):
    """The fastest way to run a function that can still raise: on JAX, that is eagerly."""
    return function if ON_JAX else graph(function, *shapes)


def gradient_with_aux(function, at):
    """`function(at)` returns a value and more. This gives the gradient of its sum, and the rest."""
    if ON_JAX:
        value, pull_back, rest = jax.vjp(function, at, has_aux=True)
        return pull_back(jnp.ones_like(value))[0], rest
    with tf.GradientTape() as tape:
        tape.watch(at)
        value, rest = function(at)
    found = tape.gradient(value, at, unconnected_gradients="zero")
    return tf.nest.map_structure(tf.convert_to_tensor, found), rest


def gradient(function, at):
    return gradient_with_aux(lambda at: (function(at), None), at)[0]


def gradient_in_variables(function, variables):
    """As `gradient_with_aux`, for a function that reads Keras's variables."""
    if not ON_JAX:
        with tf.GradientTape() as tape:
            value, rest = function()
        return tape.gradient(value, variables), rest

    def at(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function()

    return gradient_with_aux(at, [variable.value for variable in variables])


def with_64_bits():
    return jax.enable_x64(True) if ON_JAX else contextlib.nullcontext()


needs_64_bits = pytest.mark.usefixtures("has_64_bits")
