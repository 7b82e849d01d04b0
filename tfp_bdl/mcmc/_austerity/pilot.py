"""Measuring, on all the data, the proposals that a chain makes."""

# ruff: noqa: SLF001

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import precision
from tfp_bdl._base import checks
from tfp_bdl.mcmc import _parts, _randomness
from tfp_bdl.mcmc._aliases import ChainState
from tfp_bdl.mcmc._austerity.metropolis import AusterityMetropolisHastings
from tfp_bdl.mcmc._parts import Parts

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


@precision.full("`measure_pilot`")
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
