"""Likelihoods: Keras losses that are the negative log density of a TFP distribution.

The loss is the batch mean of each example's negative log-likelihood, summed over its outputs. A
sample or class weight multiplies the log-likelihood of its example or target. Masked steps count
for nothing, and neither they nor targets of weight 0 are read.
"""

from tfp_bdl.likelihoods._families import (
    Bernoulli,
    Categorical,
    Laplace,
    LogNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
)
from tfp_bdl.likelihoods._likelihood import Likelihood
from tfp_bdl.likelihoods._multivariate import MultivariateNormal
from tfp_bdl.likelihoods._ordinal import Ordinal
from tfp_bdl.likelihoods._tempered import Tempered
from tfp_bdl.likelihoods._wrappers import Censored, ZeroInflated

__all__ = [
    "Bernoulli",
    "Categorical",
    "Censored",
    "Laplace",
    "Likelihood",
    "LogNormal",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "StudentT",
    "Tempered",
    "ZeroInflated",
]
