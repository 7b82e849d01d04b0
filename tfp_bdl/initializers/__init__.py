"""Initialisers for a model's mean-field layers: I-BLM, and the baselines it is compared with.

Each function takes a model and sets its trainable mean-field layers in place. If it fails, the
weights are as they were. The baselines give a bias the mean 0 and its kernel's variance, except
`map_estimate`, which trains it.
"""

from tfp_bdl.initializers._baselines import (
    heuristic,
    lsuv,
    map_estimate,
    orthogonal,
    uninformative,
    xavier,
)
from tfp_bdl.initializers._iblm import DEFAULT_ALPHA as DEFAULT_ALPHA
from tfp_bdl.initializers._iblm import DEFAULT_NOISE_VARIANCE as DEFAULT_NOISE_VARIANCE
from tfp_bdl.initializers._iblm import iblm
from tfp_bdl.initializers._iblm import iblm_on_new_layers as iblm_on_new_layers
from tfp_bdl.initializers._layer_regressions import IBLMSettings as IBLMSettings

__all__ = ["heuristic", "iblm", "lsuv", "map_estimate", "orthogonal", "uninformative", "xavier"]
