"""The update rules of the samplers and of VSGD, as pure functions of tensors.

The module `fisher_scoring` is exported too, but is not imported here, since it needs TensorFlow.
"""

from tfp_bdl._rules import vsgd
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
