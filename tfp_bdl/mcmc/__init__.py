"""Kernels for `tfp.mcmc.sample_chain` that read a minibatch of the data in each step.

They follow TFP's conventions: summed log densities, a `step_size`, a tensor or a list of them as
the state, and leading axes as chains. The target is given in three parts:

- `log_prior_fn(*state_parts)` returns `[*chains]`, or a Python number for a flat prior;
- `log_likelihood_fn(*state_parts, batch)` returns `[*chains, examples]`;
- `data` is a nest of equally long arrays, and `batch` is some of its rows, in its structure.

`data` keeps its dtypes, and has at most 2**30 rows, in any order. The chains of one run read the
same rows, so they are not quite independent. A move to a NaN or infinite log density is rejected
and counted; `check_chain` reads the counts. `sample_chain` warns that a kernel "is not calibrated",
which is true of every kernel except the austerity kernel at tolerance 0. Run chains in a
`tf.function`, since eager execution is many times slower.
"""

from tfp_bdl.mcmc._austerity import AusterityMetropolisHastings, AusterityResults, LangevinProposal
from tfp_bdl.mcmc._control_variates import Mode, find_mode
from tfp_bdl.mcmc._design import (
    Design,
    Forecast,
    Pilot,
    check_tails,
    design_test,
    forecast_acceptance,
    forecast_test,
    measure_pilot,
)
from tfp_bdl.mcmc._fisher_scoring import FisherScoringResults, StochasticGradientFisherScoring
from tfp_bdl.mcmc._gradient_kernels import (
    AutomaticHamiltonianMonteCarlo,
    StochasticGradientHamiltonianMonteCarlo,
    StochasticGradientLangevinDynamics,
    StochasticGradientResults,
)
from tfp_bdl.mcmc._kernel import check_chain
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
