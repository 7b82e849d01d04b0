"""Checks that warn when a chain, or the test inside it, cannot be trusted."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import checks, rounding, warn
from tfp_bdl._rules import fisher_scoring
from tfp_bdl.mcmc import _parts, _randomness, _sequential_test
from tfp_bdl.mcmc._austerity import AusterityMetropolisHastings
from tfp_bdl.mcmc._kernel import STUCK_ADVICE
from tfp_bdl.mcmc._parts import ChainState, KernelResults, Parts

# MERGED pilot:
# Measuring, on all the data, the proposals that a chain makes.

# ruff: noqa: SLF001


_CHUNK_ROWS = 2**12


class Pilot(NamedTuple):
    """Proposals of a kernel, each measured on all the data: the result of `measure_pilot`.

    The arrays have an entry per proposal. The moments are over the rows, of the values that the
    test reads: the log-likelihood differences, less what any control variates explain.

    Attributes:
        log_accept_ratio: The exact log acceptance ratio.
        stddev: The values' standard deviation.
        skewness: Their skewness.
        kurtosis: Their kurtosis, which is 3 for normal values.
        num_data: The number of rows.
    """

    log_accept_ratio: np.ndarray
    stddev: np.ndarray
    skewness: np.ndarray
    kurtosis: np.ndarray
    num_data: int


@compiling.full_precision("`measure_pilot`")
def measure_pilot(
    kernel: AusterityMetropolisHastings,
    states: ChainState,
    *,
    max_proposals: int = 100,
    seed: int | None = None,
) -> Pilot:
    """Makes the kernel's proposal from states of a short run, and reads all the data for each.

    Args:
        kernel: The one to design. Its proposal and control variates count; its tolerance does not.
        states: As `sample_chain` returns them, with a leading axis of draws.
        max_proposals: The draws are thinned evenly to about this many, over all chains.
        seed: Sets the proposals.

    Returns:
        A `Pilot`, for `design_test`, `forecast_acceptance` and `check_tails`. Proposals whose
        density is not finite are left out.

    Raises:
        ValueError: If that leaves none.
    """
    if not isinstance(kernel, AusterityMetropolisHastings):
        raise TypeError(checks.message("kernel", "an `AusterityMetropolisHastings`", kernel))
    draws = _parts.from_state(getattr(states, "all_states", states), "states")
    if len({part.shape[:1].num_elements() for part in draws}) > 1 or not all(
        part.shape.rank and part.shape[0] for part in draws
    ):
        raise ValueError(
            "The parts of `states` must share a leading axis of draws. "
            f"Received: shapes {_parts.shapes(draws)}"
        )
    chains = kernel.bootstrap_results([part[0] for part in draws]).is_accepted.shape
    count = -(-checks.integer("max_proposals", max_proposals) // chains.num_elements())
    key = _randomness.key_from(checks.seed(seed))
    measure = tf.function(functools.partial(_power_sums, kernel, chains, key), autograph=False)
    chosen = np.unique(np.linspace(0, len(draws[0]) - 1, count).astype(np.int64))
    columns = np.concatenate(
        [np.reshape(measure([p[i] for p in draws], tf.constant(i)), (5, -1)) for i in chosen], 1
    )
    columns = columns[:, np.isfinite(columns).all(0)]
    if not columns.size:
        raise ValueError("No proposal from `states` had a finite log density.")
    return _summarize(columns[0], columns[1:], kernel._table.size)


def _power_sums(
    kernel: AusterityMetropolisHastings,
    chains: tf.TensorShape,
    key: tf.Tensor,
    state: Parts,
    step: tf.Tensor,
) -> tf.Tensor:
    """The known part of the log ratio, then the sums of the values' first four powers."""
    position, table = kernel._target.unconstrain(state), kernel._table
    proposed = kernel._propose(position, chains, step, _randomness.Randomness(key, step))
    count = min(table.size, _CHUNK_ROWS)

    def add_chunk(start: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        differences = kernel._differences(
            position, proposed.position, chains, *table.window(start, count)
        )
        values = tf.where(differences.is_real, differences.values, 0)
        squares = tf.square(values)
        powers = tf.stack([values, squares, squares * values, tf.square(squares)])
        return start + count, sums + tf.reduce_sum(powers, -1)

    zeros = tf.zeros([4, *chains], tf.float64)
    _, sums = tf.while_loop(lambda start, _: start < table.size, add_chunk, (0, zeros))
    return tf.concat([proposed.known_log_ratio[tf.newaxis], sums], 0)


def _summarize(known_log_ratio: np.ndarray, sums: np.ndarray, num_data: int) -> Pilot:
    mean, second, third, fourth = sums / num_data
    variance = np.maximum(second - mean**2, 0)
    third_central = third - 3 * mean * second + 2 * mean**3
    fourth_central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
    divisor = np.where(variance > 0, variance, np.inf)
    return Pilot(
        known_log_ratio + sums[0],
        np.sqrt(variance),
        third_central / divisor**1.5,
        fourth_central / divisor**2,
        num_data,
    )


# MERGED _health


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
    needed = _sequential_test.smallest_batch(pilot)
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
