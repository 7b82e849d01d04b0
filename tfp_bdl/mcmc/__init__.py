"""Kernels for `tfp.mcmc.sample_chain` that read a sliver of the data in each step.

They follow TFP's conventions: summed log densities, a `step_size`, a tensor or a list of them as
the state, and leading axes as chains. The target is given in three parts:

- `log_prior_fn(*state_parts)` returns `[*chains]`, or a Python number for a flat prior;
- `log_likelihood_fn(*state_parts, batch)` returns `[*chains, examples]`;
- `data` is a nest of equally long arrays, and `batch` is some of its rows, in its structure.

`data` keeps its dtypes, and has at most 2**30 rows, in any order. The chains of one run read the
same rows, so they are not quite independent. A move to a NaN or infinite log density is rejected
and counted; `check_chain` reads the counts. `sample_chain` warns that a kernel "is not calibrated",
which is true of all but austerity at tolerance 0. Run eagerly, a chain is many times slower than in
a `tf.function`.
"""

import sys

from tfp_bdl.mcmc._austerity.metropolis import AusterityMetropolisHastings, AusterityResults
from tfp_bdl.mcmc._austerity.pilot import Pilot, measure_pilot
from tfp_bdl.mcmc._austerity.planning import (
    Design,
    Forecast,
    design_test,
    forecast_acceptance,
    forecast_test,
)
from tfp_bdl.mcmc._austerity.proposals import LangevinProposal
from tfp_bdl.mcmc._automatic import AutomaticHamiltonianMonteCarlo
from tfp_bdl.mcmc._fisher_scoring import FisherScoringResults, StochasticGradientFisherScoring
from tfp_bdl.mcmc._gradient_kernels import (
    StochasticGradientHamiltonianMonteCarlo,
    StochasticGradientLangevinDynamics,
    StochasticGradientResults,
)
from tfp_bdl.mcmc._health import check_chain, check_tails
from tfp_bdl.mcmc._mode import Mode, find_mode
from tfp_bdl.mcmc._model_target import ModelTarget

__all__ = [
    "AusterityMetropolisHastings",
    "AusterityResults",
    "AutomaticHamiltonianMonteCarlo",
    "Design",
    "FisherScoringResults",
    "Forecast",
    "LangevinProposal",
    "Mode",
    "ModelTarget",
    "Pilot",
    "StochasticGradientFisherScoring",
    "StochasticGradientHamiltonianMonteCarlo",
    "StochasticGradientLangevinDynamics",
    "StochasticGradientResults",
    "check_chain",
    "check_tails",
    "design_test",
    "find_mode",
    "forecast_acceptance",
    "forecast_test",
    "measure_pilot",
]

# A pickle names a class by its module. These are modules of version 0.1.
for _old in ("_design", "_pilot", "_proposals", "_sgmcmc"):
    sys.modules[f"{__name__}.{_old}"] = sys.modules[__name__]
