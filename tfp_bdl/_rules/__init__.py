"""The update rules of the samplers and of VSGD, as pure functions of tensors."""

from tfp_bdl._rules import fisher_scoring, vsgd
from tfp_bdl._rules.auto_sghmc import AdaptiveHamiltonian, AdaptiveState, CyclicalHamiltonian
from tfp_bdl._rules.dynamics import (
    Hamiltonian,
    Langevin,
    PreconditionedLangevin,
    Velocity,
    langevin,
)
from tfp_bdl._rules.per_variable_sghmc import PerVariableHamiltonian
from tfp_bdl._rules.rule import Cycles, NoState, Rule, Stages, Step

__all__ = [
    "AdaptiveHamiltonian",
    "AdaptiveState",
    "Cycles",
    "CyclicalHamiltonian",
    "Hamiltonian",
    "Langevin",
    "NoState",
    "PerVariableHamiltonian",
    "PreconditionedLangevin",
    "Rule",
    "Stages",
    "Step",
    "Velocity",
    "fisher_scoring",
    "langevin",
    "vsgd",
]
