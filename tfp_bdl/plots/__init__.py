"""Figures of predictions and posteriors. They need matplotlib, from the extra `plots`.

`trust` gives an overview, as a whole figure. Each other function draws on `ax`, or on a new figure
if that is None, and returns the axes. Calling one again on the same axes, with a `label`, adds
another method for comparison.
"""

from tfp_bdl.plots._predictions import entropy, regression_bands, reliability, risk_coverage
from tfp_bdl.plots._trust import trust
from tfp_bdl.plots._weights import interpolation, schedule, weight_space

__all__ = [
    "entropy",
    "interpolation",
    "regression_bands",
    "reliability",
    "risk_coverage",
    "schedule",
    "trust",
    "weight_space",
]
