"""Keras optimizers: samplers of the posterior over the weights, and VSGD.

A `Sampler` needs a loss from `tfp_bdl.likelihoods`, and `callbacks.SampleCollector` keeps its
samples. Start with `AutoSGHMC`. `VSGD` and `ConstantVSGD` find one set of weights, as Adam does.
"""

from tfp_bdl.optimizers._automatic import AutoSGHMC
from tfp_bdl.optimizers._rule_optimizer import join_fit as join_fit
from tfp_bdl.optimizers._sampler import Sampler
from tfp_bdl.optimizers._sampler import sampling_of as sampling_of
from tfp_bdl.optimizers._sampling import Sampling as Sampling
from tfp_bdl.optimizers._sampling import Training as Training
from tfp_bdl.optimizers._sgfs import SGFS
from tfp_bdl.optimizers._sgmcmc import PSGLD, SGHMC, SGLD
from tfp_bdl.optimizers._vsgd import VSGD, ConstantVSGD, GradientEstimate

__all__ = [
    "PSGLD",
    "SGFS",
    "SGHMC",
    "SGLD",
    "VSGD",
    "AutoSGHMC",
    "ConstantVSGD",
    "GradientEstimate",
    "Sampler",
]
