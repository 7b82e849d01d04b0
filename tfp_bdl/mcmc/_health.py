"""Checks that warn when a chain, or the test inside it, cannot be trusted."""

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks, rounding
from tfp_bdl._base.warning import warn
from tfp_bdl.mcmc._aliases import KernelResults
from tfp_bdl.mcmc._austerity import planning
from tfp_bdl.mcmc._austerity.pilot import Pilot
from tfp_bdl.mcmc._kernel import STUCK_ADVICE
from tfp_bdl.updates import fisher_scoring

_HARMLESS_NON_FINITE_SHARE = 0.01


def check_tails(pilot: Pilot, *, batch_size: int) -> int:
    """Warns if a batch is too small for the t-test of `AusterityMetropolisHastings` to be trusted.

    With heavy tails a batch misses the rows that matter, and the test is confidently wrong. For
    three quarters of the pilot's proposals the batch must reach 25 times the squared skewness, and
    the kurtosis; or be so large that its error in the log acceptance ratio is below 0.1.

    Args:
        pilot: The result of `measure_pilot`.
        batch_size: The one to check.

    Returns:
        The smallest batch size that passes.
    """
    batch_size = checks.integer("batch_size", batch_size)
    needed = planning.smallest_batch(pilot)
    if batch_size < needed:
        warn(
            "The log-likelihood differences have heavy tails (median kurtosis "
            f"{np.median(pilot.kurtosis):.0f}), so the test will err more often than forecast. Use "
            f"a `batch_size` of at least {needed}, or move the few rows that matter most "
            "(outliers, rare categories) out of `data`, and their log-likelihood into "
            "`log_prior_fn`. "
            f"Received: batch_size={batch_size}"
        )
    return needed


def check_chain(results: KernelResults) -> bool:
    """Warns of a chain that never moved, or met a NaN or infinite density in over 1% of its steps.

    For Fisher scoring it also checks that the steps do not overshoot. Given all that `sample_chain`
    returns, it checks that the states' precision is fine enough for their spread.

    Args:
        results: The results of one of these kernels: the final ones, or all as traced, or what
            `sample_chain` returns with `return_final_kernel_results=True`.

    Returns:
        True if it found nothing to warn of.
    """
    states = tf.nest.flatten(getattr(results, "all_states", []))
    results = getattr(results, "final_kernel_results", getattr(results, "trace", results))
    if not hasattr(results, "num_non_finite"):
        raise TypeError(
            "`results` must be the results of a kernel of `tfp_bdl.mcmc`; pass "
            f"`return_final_kernel_results=True` to `sample_chain`. Received: {type(results)}"
        )
    if np.ndim(results.step):
        results = tf.nest.map_structure(lambda trace: trace[-1], results)
    steps, accepted = int(results.step), np.asarray(results.num_accepted)
    stuck, non_finite = np.sum(accepted == 0), np.max(results.num_non_finite)
    faults = []
    if stuck:
        faults.append(f"{stuck} of {accepted.size} chains never moved in {steps} steps.")
    if non_finite > _HARMLESS_NON_FINITE_SHARE * steps:
        faults.append(
            f"Up to {non_finite} of a chain's {steps} proposals had a NaN or infinite log density; "
            "if the state has bounds, give a `bijector`."
        )
    if faults:
        faults.append(STUCK_ADVICE)
    elif hasattr(results, "fisher"):
        faults += filter(None, [fisher_scoring.describe_overshoot(results.fisher.overshoot)])
    faults += filter(None, [rounding.problem_in_draws(states)])
    if faults:
        warn(" ".join(faults))
    return not faults
