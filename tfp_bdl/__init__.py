"""Bayesian deep learning for Keras 3, on TensorFlow or JAX.

`sample` takes a model, data and a likelihood, and returns a `Posterior`, which predicts, and which
`diagnostics` checks. To stay in `model.fit`, compile with a loss from `likelihoods`. Then either
train with a sampler from `optimizers` and a `callbacks.SampleCollector`, or make the model
variational with `to_mean_field` or `layers`.

The public API is what `__all__` lists, here and in the modules listed here.
"""

import sys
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
    posterior,
    priors,
    schedules,
    sklearn,
)
from tfp_bdl._backend import late as _late
from tfp_bdl._base.warning import BayesWarning
from tfp_bdl._data.batching import batches
from tfp_bdl.inference._conformal.calibration import Conformal, conformalize
from tfp_bdl.inference._laplace.call import laplace
from tfp_bdl.inference._sample import sample
from tfp_bdl.layers._mean_field.convert import to_mean_field
from tfp_bdl.posterior import Posterior, Prediction

if TYPE_CHECKING:
    from tfp_bdl import mcmc, sde

__version__ = "0.2.0"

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


def __getattr__(name: str) -> ModuleType:
    """`mcmc` and `sde` run on TensorFlow under either backend, so they are imported on demand."""
    if name not in ("mcmc", "sde"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _late.imported(f"{__name__}.{name}", f"`{__name__}.{name}`")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A pickle names a class by its module. These are modules of version 0.1, and where to look now.
sys.modules.update(
    (f"{package.__name__}.{old}", package)
    for package, modules in (
        (layers, ("_conv", "_dense")),
        (optimizers, ("_vsgd_base", "_vsgd_constant")),
        (posterior, ("_prediction",)),
    )
    for old in modules
)
