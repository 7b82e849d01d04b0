"""Bayesian deep learning for Keras 3 and TensorFlow Probability.

`sample` takes a model, data and a likelihood, and returns a `Posterior`, which predicts, and which
`diagnostics` checks. To stay in `model.fit`, compile with a loss from `likelihoods`. Then either
train with a sampler from `optimizers` and a `callbacks.SampleCollector`, or make the model
variational with `to_mean_field` or `layers`.

The public API is what `__all__` lists, here and in the modules listed here.
"""

import sys

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        "tfp_bdl needs Keras's TensorFlow backend: set KERAS_BACKEND=tensorflow before "
        f"importing Keras. Received: backend={keras.backend.backend()!r}"
    )

from tfp_bdl import (
    callbacks,
    diagnostics,
    distribute,
    initializers,
    layers,
    likelihoods,
    mcmc,
    metrics,
    optimizers,
    plots,
    posterior,
    priors,
    schedules,
    sde,
    sklearn,
)
from tfp_bdl._base.warning import BayesWarning
from tfp_bdl._data.batching import batches
from tfp_bdl.inference._conformal.calibration import Conformal, conformalize
from tfp_bdl.inference._laplace.call import laplace
from tfp_bdl.inference._sample import sample
from tfp_bdl.layers._mean_field.convert import to_mean_field
from tfp_bdl.posterior import Posterior, Prediction

__version__ = "0.1.0"

__all__ = [
    "BayesWarning",
    "Conformal",
    "Posterior",
    "Prediction",
    "batches",
    "callbacks",
    "conformalize",
    "diagnostics",
    "distribute",
    "initializers",
    "laplace",
    "layers",
    "likelihoods",
    "mcmc",
    "metrics",
    "optimizers",
    "plots",
    "priors",
    "sample",
    "schedules",
    "sde",
    "sklearn",
    "to_mean_field",
]

# A pickle names a class by its module. These are modules of version 0.1, and where to look now.
sys.modules.update(
    (f"{package.__name__}.{old}", package)
    for package, modules in (
        (layers, ("_conv", "_dense")),
        (mcmc, ("_design", "_pilot", "_proposals", "_sgmcmc")),
        (optimizers, ("_vsgd_base", "_vsgd_constant")),
        (posterior, ("_prediction",)),
    )
    for old in modules
)
