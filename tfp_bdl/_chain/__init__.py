"""A Markov chain: its state, its step, and the recording of its draws."""

from tfp_bdl._chain.automatic import FIRST_STEP_SIZE, Automatic
from tfp_bdl._chain.kinetic import KineticEnergy, kinetic_energy, unit_velocity_variance
from tfp_bdl._chain.plan import Executions, Plan, Selection
from tfp_bdl._chain.stepping import Bundle, bundle_variables

__all__ = [
    "FIRST_STEP_SIZE",
    "Automatic",
    "Bundle",
    "Executions",
    "KineticEnergy",
    "Plan",
    "Selection",
    "bundle_variables",
    "kinetic_energy",
    "unit_velocity_variance",
]
