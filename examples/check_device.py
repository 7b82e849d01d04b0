"""Checks every method against an exact posterior on the devices at hand, and times it.

    python -m examples.check_device                       # TensorFlow: its first GPU, or the CPU
    KERAS_BACKEND=jax python -m examples.check_device     # JAX: all of its GPUs or TPU cores

The problem is a linear regression with many outputs, each a chain of its own. A method passes if
its mean, and its spread if it claims one, are the exact ones. The exit status counts the failures.
"""

import argparse
import sys
import time

import keras
import numpy as np

import tfp_bdl as bdl

SIZE, OUTPUTS, BATCH = 256, 200, 128
ON_JAX = keras.backend.backend() == "jax"
NORMAL = bdl.likelihoods.Normal(1.0)

rng = np.random.default_rng(0)
X = (np.linalg.qr(rng.normal(size=(SIZE, 4)))[0] * SIZE**0.5).astype("float32")
Y = (X @ rng.normal(size=(4, OUTPUTS)) + rng.normal(size=(SIZE, OUTPUTS))).astype("float32")
# With orthogonal inputs and a standard normal prior, the weights are independent.
MEAN, SD = np.float64(X).T @ Y / (SIZE + 1), (SIZE + 1) ** -0.5


def linear(layer=keras.layers.Dense, **options):
    return keras.Sequential([keras.Input((4,)), layer(OUTPUTS, use_bias=False, **options)])


def fitted(model, optimizer, *callbacks, steps=3000, batch_size=BATCH):
    model.compile(optimizer, NORMAL, steps_per_execution=50)
    data = bdl.batches(X, Y, batch_size=batch_size, seed=0).repeat()
    model.fit(data, steps_per_epoch=steps, callbacks=list(callbacks), shuffle=False, verbose=0)
    return model


def weights_of(posterior):
    """The draws, read through the exported model: their mean, and their standard deviation."""
    found = posterior.as_model()(np.eye(4, dtype="float32"))
    correction = len(posterior) / max(len(posterior) - 1, 1)
    return np.asarray(found["mean"]), np.sqrt(correction * np.asarray(found["epistemic"]))


def sampled(sampler):
    collector = bdl.callbacks.SampleCollector(burn_in=1000, every=50)
    fitted(linear(), sampler, collector)
    return weights_of(collector.posterior)


def optimised(kind):
    rate = keras.optimizers.schedules.CosineDecay(0.05, 3000)
    return fitted(linear(), kind(rate)).get_weights()[0], None


def mean_field():
    model = linear(bdl.layers.MeanFieldDense, num_data=SIZE)
    rate = keras.optimizers.schedules.CosineDecay(0.01, 1000)
    fitted(model, keras.optimizers.Adam(rate), bdl.callbacks.IBLM(X, Y), steps=1000)
    return weights_of(bdl.Posterior.from_model(model, num_draws=100))


def laplace():
    model = fitted(linear(), keras.optimizers.SGD(0.5), steps=50, batch_size=SIZE)
    return weights_of(bdl.laplace(model, X, Y, prior=bdl.priors.Normal(1.0), verbose=0))


def swag():
    callback = bdl.callbacks.SWAG(burn_in=500, every=50)
    fitted(linear(), keras.optimizers.SGD(0.1), callback, steps=1500)
    return weights_of(callback.posterior())[0], None


def one_call():
    options = {"likelihood": NORMAL, "prior": bdl.priors.Normal(1.0), "chains": 2, "verbose": 0}
    return weights_of(bdl.sample(linear, X, Y, epochs=3000, **options))


def fisher_scoring():
    model, collector = linear(), bdl.callbacks.SampleCollector(burn_in=1000, every=50)
    sampler = bdl.optimizers.SGFS(num_data=SIZE, alpha=2.0, adaptation_steps=500)
    fitted(bdl.optimizers.SGFS.prepare(model), sampler, collector, batch_size=32)
    return weights_of(collector.posterior)


def austerity():
    import tensorflow as tf
    import tensorflow_probability as tfp

    def log_likelihood(w, batch):
        return -((batch[1] - tf.linalg.matvec(batch[0], w)) ** 2) / 2

    target = lambda w: -tf.reduce_sum(w**2, -1) / 2, log_likelihood, (X, Y[:, 0])
    mode = bdl.mcmc.find_mode(*target, tf.zeros(4))
    options = {"control_variate_state": mode.state, "new_state_fn": mode.random_walk_fn()}
    kernel = bdl.mcmc.AusterityMetropolisHastings(*target, batch_size=32, tolerance=0.05, **options)
    run = tf.function(tfp.mcmc.sample_chain, autograph=False)
    draws = run(4000, mode.state, kernel=kernel, trace_fn=None).numpy()
    return draws.mean(0)[:, None], draws.std(0)[:, None]


def langevin_sde():
    """The solver of the SDE-BNN, on the diffusion whose equilibrium is the posterior."""
    mean = np.float32(MEAN)
    paths = bdl.sde.solve(
        lambda t, w: 8 * (mean - w), 4 * SD, np.zeros((50, *mean.shape), "float32"), step_size=0.01
    )
    return np.mean(paths.states[-1], 0), np.std(paths.states[-1], 0, ddof=1)


METHODS = {
    "sample": one_call,
    "AutoSGHMC": lambda: sampled(bdl.optimizers.AutoSGHMC(num_data=SIZE, exploration=0.3)),
    "SGLD": lambda: sampled(bdl.optimizers.SGLD(0.03, num_data=SIZE)),
    "SGHMC": lambda: sampled(bdl.optimizers.SGHMC(0.003, num_data=SIZE)),
    "PSGLD": lambda: sampled(bdl.optimizers.PSGLD(0.005, num_data=SIZE)),
    "SGFS": fisher_scoring,
    "VSGD": lambda: optimised(lambda rate: bdl.optimizers.VSGD(rate, max_variance_ratio=30)),
    "ConstantVSGD": lambda: optimised(bdl.optimizers.ConstantVSGD),
    "mean-field": mean_field,
    "laplace": laplace,
    "SWAG": swag,
    "sde": langevin_sde,
}
if not ON_JAX:
    METHODS |= {"austerity": austerity}


def check(name):
    start = time.perf_counter()
    mean, sd = METHODS[name]()
    seconds = time.perf_counter() - start
    error = np.sqrt(np.mean((mean - MEAN[:, : mean.shape[1]]) ** 2)) / SD
    ratio = None if sd is None else np.sqrt(np.mean(sd**2)) / SD
    passed = bool(error < 0.5 and (ratio is None or abs(ratio - 1) < 0.12))
    spread = "" if ratio is None else f"{ratio:.2f}"
    print(f"{name:14}{error:12.2f}{spread:>12}{seconds:10.1f}  {'ok' if passed else 'WRONG'}")
    return passed


def begin():
    """Takes all the devices, and prints them and the heading of `check`'s lines."""
    if ON_JAX:
        devices = keras.distribution.list_devices()
        if len(devices) > 1:
            keras.distribution.set_distribution(keras.distribution.DataParallel(devices=devices))
    else:
        devices = [keras.ops.ones(1).device]
    print(f"Keras {keras.__version__} on {keras.backend.backend()}: {', '.join(devices)}")
    print(f"{'':14}{'error / sd':>12}{'sd / exact':>12}{'seconds':>10}")
    keras.utils.set_random_seed(0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("methods", nargs="*", help=f"by default all of {list(METHODS)}")
    names = parser.parse_args(arguments).methods or list(METHODS)
    begin()
    return sum(not check(name) for name in names)


if __name__ == "__main__":
    sys.exit(main())
