"""A small compiled model for every method, and the devices to run it on."""

import functools

import keras
import numpy as np

import tfp_bdl as bdl
from tests import problems
from tests.backends import ON_JAX, tf
from tfp_bdl import optimizers

SIZE = 24
X, Y = problems.classification(SIZE)
CYCLES = bdl.schedules.Cyclical(0.05, steps_per_cycle=4, exploration=0.5)

OPTIMIZERS = {
    "SGLD": lambda n=SIZE: optimizers.SGLD(CYCLES, num_data=n),
    "SGHMC": lambda n=SIZE: optimizers.SGHMC(CYCLES, num_data=n),
    "AutoSGHMC": lambda n=SIZE: optimizers.AutoSGHMC(num_data=n, steps=20, exploration=0.1),
    "PSGLD": lambda n=SIZE: optimizers.PSGLD(0.01, num_data=n, adaptation_steps=2),
    "SGFS": lambda n=SIZE: optimizers.SGFS(num_data=n, alpha=3.0, adaptation_steps=2),
    "SGFS-full": lambda n=SIZE: optimizers.SGFS(
        num_data=n, alpha=3.0, diagonal=False, adaptation_steps=2
    ),
    "VSGD": lambda n=SIZE: optimizers.VSGD(weight_decay=0.1),
    "ConstantVSGD": lambda n=SIZE: optimizers.ConstantVSGD(),
}


def mean_field(estimator="local"):
    return [bdl.layers.MeanFieldDense(5, num_data=SIZE, activation="tanh", estimator=estimator)]


def convolution():
    """Wide enough for the fused paths of its noise and its KL."""
    layer = bdl.layers.MeanFieldConv1D(500, 2, num_data=SIZE)
    return [keras.layers.Reshape((4, 1)), layer, keras.layers.Flatten()]


def sde(**options):
    """With a drift that is not zero, so that the KL has a gradient."""
    dynamics = bdl.layers.dense_dynamics(4, units=())
    layer = bdl.layers.SDEBNN(dynamics, num_data=SIZE, num_steps=2, drift=(), **options)
    layer.build((None, 4))
    layer.drift.weights[1].assign(np.full(layer.drift.weights[1].shape, 0.1))
    return [layer]


RANDOM_LAYERS = {
    "local": mean_field,
    "flipout": lambda: mean_field("flipout"),
    "sampling": lambda: mean_field("sampling"),
    "convolution": convolution,
    "sde": sde,
    "sde-adjoint": lambda: sde(gradient="adjoint"),
    "sde-reversible": lambda: sde(gradient="reversible"),
}


def compiled(optimizer, layers=(), *, outputs=3, **options):
    model = keras.Sequential(
        [keras.Input((4,)), *layers, keras.layers.Dense(outputs, use_bias=False)]
    )
    model.compile(optimizer, bdl.likelihoods.Categorical(), **options)
    return optimizers.SGFS.prepare(model) if isinstance(optimizer, optimizers.SGFS) else model


@functools.cache
def mirrored(replicas):
    """Several strategies in one process cannot all use collectives."""
    if ON_JAX:
        return keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:replicas])
    devices = [f"CPU:{index}" for index in range(replicas)]
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())


def assert_copies_are_identical(variables):
    for variable in variables:
        first, *others = variable.value.values
        assert others
        for other in others:
            np.testing.assert_array_equal(other, first, variable.path)


def all_weights(posterior):
    """`[draws, weights]`."""
    draws = map(posterior.get_weights, range(len(posterior)))
    return np.array([np.concatenate([np.ravel(value) for value in draw]) for draw in draws])
