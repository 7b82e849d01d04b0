"""A Markov chain: its state, its step, and the recording of its draws."""

from tfp_bdl._chain.old_bundles import Bundle, bundle_variables
from tfp_bdl._chain.plan import Executions, Plan, Selection
from tfp_bdl._chain.stepping import (
    ChainState,
    Dynamics,
    KineticEnergy,
    check_can_sample,
    group_into_bundles,
    kinetic_energy,
    step,
)
from tfp_bdl._rules import Automatic

__all__ = [
    "Automatic",
    "Bundle",
    "ChainState",
    "Dynamics",
    "Executions",
    "KineticEnergy",
    "Plan",
    "Selection",
    "bundle_variables",
    "check_can_sample",
    "group_into_bundles",
    "kinetic_energy",
    "step",
]
