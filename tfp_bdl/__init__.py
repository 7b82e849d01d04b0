"""Bayesian deep learning for Keras 3, on TensorFlow or JAX.

`sample` takes a model, data and a likelihood, and returns a `Posterior`, which predicts, and which
`diagnostics` checks. To stay in `model.fit`, compile with a loss from `likelihoods`. Then either
train with a sampler from `optimizers` and a `callbacks.SampleCollector`, or make the model
variational with `to_mean_field` or `layers`.

The public API is what `__all__` lists, here and in the modules listed here.
"""

from types import ModuleType
from typing import TYPE_CHECKING

from tfp_bdl import (
    callbacks,
    diagnostics,
    distribute,
    initializers,
    layers,
    likelihoods,
    metrics,
    optimizers,
    plots,
    priors,
    schedules,
    sde,
    sklearn,
)
from tfp_bdl._backend import late as _late
from tfp_bdl._base import BayesWarning
from tfp_bdl._data import batches
from tfp_bdl._decisions import Abstention, Conformal, calibrate_abstention, conformalize
from tfp_bdl._inference import laplace, sample
from tfp_bdl._posterior import Posterior
from tfp_bdl.layers import to_mean_field
from tfp_bdl.likelihoods import Prediction

if TYPE_CHECKING:
    from tfp_bdl import mcmc

__version__ = "0.2.0"

__all__ = [
    "Abstention",
    "BayesWarning",
    "Conformal",
    "Posterior",
    "Prediction",
    "batches",
    "calibrate_abstention",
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


def __getattr__(name: str) -> ModuleType:
    """`mcmc` runs on TensorFlow under either backend, so it is imported on demand."""
    if name != "mcmc":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _late.imported(f"{__name__}.{name}", f"`{__name__}.{name}`")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
