"""Keras layers with a posterior over their weights: mean-field layers, and the SDE-BNN."""

from tfp_bdl.layers._convert import to_mean_field as to_mean_field
from tfp_bdl.layers._gaussian import raw_scale_of as raw_scale_of
from tfp_bdl.layers._learned import LearnedOutputs, LearnedScale
from tfp_bdl.layers._mean_field import MeanFieldLinear as MeanFieldLinear
from tfp_bdl.layers._mean_field import gaussians_of as gaussians_of
from tfp_bdl.layers._mean_field import intercepting as intercepting
from tfp_bdl.layers._mean_field import mean_field_layers as mean_field_layers
from tfp_bdl.layers._mean_field import outputs_at_mean as outputs_at_mean
from tfp_bdl.layers._mean_field import posterior_mean
from tfp_bdl.layers._mean_field import sampled_outputs as sampled_outputs
from tfp_bdl.layers._mean_field_linear import (
    MeanFieldConv1D,
    MeanFieldConv2D,
    MeanFieldConv3D,
    MeanFieldDense,
)
from tfp_bdl.layers._mean_field_wrapper import MeanField
from tfp_bdl.layers._sde_layer import SDEBNN, SDEPaths, with_solver
from tfp_bdl.layers._sde_networks import (
    conv_dynamics,
    dense_dynamics,
    sde_classifier,
    sde_regressor,
)
from tfp_bdl.layers._variational import carries_kl as carries_kl
from tfp_bdl.layers._variational import variational_layers as variational_layers

__all__ = [
    "SDEBNN",
    "LearnedOutputs",
    "LearnedScale",
    "MeanField",
    "MeanFieldConv1D",
    "MeanFieldConv2D",
    "MeanFieldConv3D",
    "MeanFieldDense",
    "SDEPaths",
    "conv_dynamics",
    "dense_dynamics",
    "posterior_mean",
    "sde_classifier",
    "sde_regressor",
    "with_solver",
]
