"""Posteriors made from given weights, so that a test knows every draw."""

import functools

import keras
import numpy as np

import tfp_bdl as bdl
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._store import Chain, Draw, Record

NORMAL = bdl.likelihoods.Normal(1.0)


@functools.cache
def linear(inputs, outputs):
    """Shared, so that it is traced once."""
    layers = [keras.Input((inputs,)), keras.layers.Dense(outputs, use_bias=False, name="linear")]
    return ModelFunction(keras.Sequential(layers, name="model"))


def posterior(kernels, likelihood=NORMAL, *, per_cycle=None, priors=None, **record):
    """One chain of a linear model, from `[draws, inputs]` or `[draws, inputs, outputs]`."""
    kernels = np.atleast_3d(np.asarray(kernels, "float32"))
    chain = Chain(linear(*kernels.shape[1:]), {}, priors=priors)
    records = [
        Record(100 * (i + 1), per_cycle and i // per_cycle, 0.1, **record)
        for i in range(len(kernels))
    ]
    draws = [Draw(chain, r, {0: k}) for r, k in zip(records, kernels, strict=True)]
    return bdl.Posterior(draws, likelihood)


def autoregressive(rng, correlation, draws, size):
    """A stationary series of unit variance, `[draws, size]`."""
    series = rng.normal(size=(draws, size))
    for index in range(1, draws):
        series[index] = (
            correlation * series[index - 1] + (1 - correlation**2) ** 0.5 * series[index]
        )
    return series


class Regression:
    """Unit noise and the prior N(0, 1), with exact draws from its posterior."""

    PRIORS = ((0, keras.saving.serialize_keras_object(bdl.priors.Normal(1.0))),)

    def __init__(self, size=100, inputs=8):
        self.rng = np.random.default_rng(0)
        self.x = self.rng.normal(size=(size, inputs)).astype("float32")
        self.y = self.rng.normal(self.x @ self.rng.normal(size=inputs))
        self.covariance = np.linalg.inv(self.x.T @ self.x + np.eye(inputs))
        self.mean = self.covariance @ self.x.T @ self.y

    def chain(self, draws, *, variance=1.0, correlation=0.0, shift=0.0, **record):
        """`variance` and `shift` are in units of the posterior's."""
        white = autoregressive(self.rng, correlation, draws, len(self.mean)) * variance**0.5 + shift
        kernels = self.mean + white @ np.linalg.cholesky(self.covariance).T
        record = {"temperature": 1.0, "num_data": len(self.x), "priors": self.PRIORS, **record}
        return posterior(kernels, **record)
