"""The update rules of the samplers and of VSGD, as pure functions of tensors."""

from tfp_bdl._rules import fisher_scoring, vsgd
from tfp_bdl._rules.auto_sghmc import (
    AdaptiveHamiltonian,
    AdaptiveState,
    Automatic,
    Lengths,
)
from tfp_bdl._rules.dynamics import (
    Hamiltonian,
    Langevin,
    PreconditionedLangevin,
    Velocity,
    langevin,
)
from tfp_bdl._rules.rule import Cycles, NoState, Rule, Stages, Step
