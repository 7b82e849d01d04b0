"""Checks of a posterior. Start with `summary`, which says what looks wrong and what to change."""

from tfp_bdl.diagnostics._arviz import to_arviz
from tfp_bdl.diagnostics._mixing import Diversity, cycle_diversity, effective_sample_size, r_hat
from tfp_bdl.diagnostics._report import Finding, Summary
from tfp_bdl.diagnostics._scaling import scale_temperature
from tfp_bdl.diagnostics._summary import summary
from tfp_bdl.diagnostics._temperatures import configurational_temperature, kinetic_temperature

__all__ = [
    "Diversity",
    "Finding",
    "Summary",
    "configurational_temperature",
    "cycle_diversity",
    "effective_sample_size",
    "kinetic_temperature",
    "r_hat",
    "scale_temperature",
    "summary",
    "to_arviz",
]
