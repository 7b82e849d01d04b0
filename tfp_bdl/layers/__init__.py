"""Keras layers with a posterior over their weights: mean-field layers, and the SDE-BNN."""

from tfp_bdl._backend import late
from tfp_bdl.layers._learned_outputs import LearnedOutputs
from tfp_bdl.layers._learned_scale import LearnedScale
from tfp_bdl.layers._mean_field.conv import MeanFieldConv1D, MeanFieldConv2D, MeanFieldConv3D
from tfp_bdl.layers._mean_field.dense import MeanFieldDense
from tfp_bdl.layers._mean_field.factorised import posterior_mean
from tfp_bdl.layers._mean_field.wrapper import MeanField

if late.ON_TENSORFLOW:
    from tfp_bdl.layers._sde.layer import SDEBNN, SDEPaths
    from tfp_bdl.layers._sde.networks import conv_dynamics, dense_dynamics, sde_classifier
    from tfp_bdl.layers._sde.regressor import sde_regressor
    from tfp_bdl.layers._sde.solver_change import with_solver
else:
    globals().update(
        (name, late.stand_in(__name__, name))
        for name in (
            *("SDEBNN", "SDEPaths", "conv_dynamics", "dense_dynamics", "sde_classifier"),
            *("sde_regressor", "with_solver"),
        )
    )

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
