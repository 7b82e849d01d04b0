"""Choosing the austerity test's batch size and tolerance, from forecasts of its error and cost.

The forecasts treat batch means as normal, which `check_tails` checks on a pilot run.
"""

# ruff: noqa: SLF001

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import TensorLike, checks, configs, warn
from tfp_bdl.mcmc import _parts, _randomness
from tfp_bdl.mcmc._austerity import AusterityMetropolisHastings, check_tolerance
from tfp_bdl.mcmc._parts import ChainState, Parts

_TOLERANCES = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.05, 0.1, 0.2, 0.5)
_SMALLEST_BATCH, _NUM_BATCH_SIZES = 100, 10
_ROWS_PER_SQUARED_SKEWNESS = 25  # Cochran's rule for a mean to be nearly normal.
_HARMLESS_LOG_RATIO_ERROR = 0.1
_MERGED_LOOK_SPACING = 0.05
_MEAN_OVERSHOOT = 0.5826  # Of a Gaussian walk over a bound, in steps: -zeta(1/2) / sqrt(2 pi).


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

    def __repr__(self) -> str:
        return configs.describe(self)


class Forecast(NamedTuple):
    """What a sequential test is expected to do. Both are numbers, or arrays like the arguments.

    Attributes:
        error: From `forecast_test`, the chance of a wrong decision. From `forecast_acceptance`, the
            test's acceptance probability less the exact one.
        data_fraction: The expected share of the data that is read.
    """

    error: np.ndarray | np.float64
    data_fraction: np.ndarray | np.float64

    def __repr__(self) -> str:
        return configs.describe(self)


class Design(NamedTuple):
    """Settings for `AusterityMetropolisHastings`, and their forecast: the result of `design_test`.

    Attributes:
        batch_size: The kernel's `batch_size`.
        tolerance: The kernel's `tolerance`. 0 is the exact test.
        error: The forecast error, in the sense of `error_budget`.
        data_fraction: The expected share of the data that a step reads.
    """

    batch_size: int
    tolerance: float
    error: float
    data_fraction: float

    def __repr__(self) -> str:
        return configs.describe(self)


def design_test(
    error_budget: float,
    *,
    num_data: int | None = None,
    pilot: Pilot | None = None,
    batch_sizes: Sequence[int] | None = None,
    tolerances: Sequence[float] = _TOLERANCES,
) -> Design:
    """The batch size and tolerance that read the least data within an error budget.

    Args:
        error_budget: With `num_data`, the highest chance that a test decides wrongly, in the worst
            case. With `pilot`, the highest mean absolute error in the acceptance probabilities of
            its proposals, which takes far fewer rows to meet.
        num_data: The number of rows.
        pilot: The result of `measure_pilot`, in place of `num_data`.
        batch_sizes: The batch sizes to try. By default there are ten, from 100 to half of the data.
            With a pilot, those too small for `check_tails` are left out.
        tolerances: The tolerances to try, each in [0, 0.5].

    Returns:
        The cheapest `Design`. If no candidate keeps the budget, it is the exact test.

    Raises:
        ValueError: Unless exactly one of `num_data` and `pilot` is given.
    """
    checks.fraction("error_budget", error_budget)
    if (num_data is None) == (pilot is None):
        raise ValueError("Give either `num_data`, for the worst case, or a `pilot`.")
    size = checks.integer("num_data", num_data if pilot is None else pilot.num_data)
    if batch_sizes is None:
        spread = np.geomspace(_SMALLEST_BATCH, max(size / 2, _SMALLEST_BATCH), _NUM_BATCH_SIZES)
        batch_sizes = np.unique(np.minimum(spread.round(), size)).astype(int).tolist()
    smallest = 2 if pilot is None else _smallest_batch(pilot)

    def assess(batch_size: int, tolerance: float) -> Design:
        test: dict[str, Any] = {"num_data": size, "batch_size": batch_size, "tolerance": tolerance}
        if pilot is None:
            error, fraction = forecast_test(0.0, **test)
        else:
            error, fraction = forecast_acceptance(pilot.log_accept_ratio, pilot.stddev, **test)
        return Design(batch_size, tolerance, float(np.abs(error).mean()), float(fraction.mean()))

    designs = [Design(max(batch_sizes, default=size), 0.0, 0.0, 1.0)]
    designs += [assess(m, each) for m in batch_sizes if m >= smallest for each in tolerances]
    return min((d for d in designs if d.error <= error_budget), key=lambda d: d.data_fraction)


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
        kernel: The kernel to design. Its proposal and control variates are used, and its tolerance
            is ignored.
        states: The states that `sample_chain` returns, with a leading axis of draws.
        max_proposals: The draws are thinned evenly to about this many, over all chains.
        seed: The seed of the proposals.

    Returns:
        A `Pilot`, for `design_test`, `forecast_acceptance` and `check_tails`. Proposals whose
        density is not finite are left out.

    Raises:
        ValueError: If no proposal has a finite density.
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


def check_tails(pilot: Pilot, *, batch_size: int) -> int:
    """Warns if a batch is too small for the t-test of `AusterityMetropolisHastings` to be trusted.

    With heavy tails a batch misses the rows that matter, and the test is confidently wrong. For
    three quarters of the pilot's proposals the batch must reach 25 times the squared skewness, and
    the kurtosis; or be so large that its error in the log acceptance ratio is below 0.1.

    Args:
        pilot: The result of `measure_pilot`.
        batch_size: The batch size to check.

    Returns:
        The smallest batch size that passes.
    """
    batch_size = checks.integer("batch_size", batch_size)
    needed = _smallest_batch(pilot)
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


def forecast_test(gap: TensorLike, *, num_data: int, batch_size: int, tolerance: float) -> Forecast:
    """The chance that one test decides wrongly, and the share of the data that it reads.

    `tolerance` is the risk of one look, and a test takes many. With ten looks at 0.05:

    >>> import tfp_bdl as bdl
    >>> forecast = bdl.mcmc.forecast_test(0.0, num_data=5000, batch_size=500, tolerance=0.05)
    >>> round(float(forecast.error), 2), round(float(forecast.data_fraction), 2)
    (0.21, 0.75)

    Args:
        gap: `(mean - threshold) * sqrt(num_data - 1) / stddev`, for the examples' log-likelihood
            differences; a number or an array. 0 is the worst case.
        num_data: The number of rows.
        batch_size: The rows that the test reads between looks.
        tolerance: The chance of a wrong decision that each look allows, in [0, 0.5].

    Returns:
        A `Forecast` in the shape of `gap`. It holds if batch means are nearly normal, which
        `check_tails` checks.
    """
    looks = _count_looks(num_data, batch_size)
    gaps = np.abs(_finite("gap", gap))
    if check_tolerance(tolerance) == 0 or looks == 1:
        return Forecast(np.zeros_like(gaps)[()], np.ones_like(gaps)[()])
    shares, below, above = _first_exits(
        gaps.ravel(), batch_size / num_data, looks - 1, -special.ndtri(tolerance)
    )
    saved = (1 - shares) @ (below + above)
    return Forecast(below.sum(0).reshape(gaps.shape)[()], (1 - saved).reshape(gaps.shape)[()])


def forecast_acceptance(
    log_accept_ratio: TensorLike,
    stddev: TensorLike,
    *,
    num_data: int,
    batch_size: int,
    tolerance: float,
) -> Forecast:
    """For a proposal, the test's acceptance probability less the exact one, and the data read.

    Both are averaged over the uniform draw. If exact Metropolis-Hastings contracts total variation
    by c in a step, the chain's stationary law is off by at most `max(abs(error)) / (1 - c)`.

    Args:
        log_accept_ratio: The exact log acceptance ratio, as in a `Pilot`: a number or an array.
        stddev: The standard deviation of the examples' log-likelihood differences: a number or an
            array.
        num_data: The number of rows.
        batch_size: The rows that the test reads between looks.
        tolerance: The chance of a wrong decision that each look allows, in [0, 0.5].

    Returns:
        A `Forecast`, in the shape to which the first two arguments broadcast.
    """
    ratio, stddev = np.broadcast_arrays(
        _finite("log_accept_ratio", log_accept_ratio), _finite("stddev", stddev)
    )
    if np.any(stddev < 0):
        raise ValueError(checks.message("stddev", ">= 0", stddev))
    looks = _count_looks(num_data, batch_size)
    edges = np.append(0, np.geomspace(1e-3, 10 * math.sqrt(looks), 150))
    test = forecast_test(
        np.append((edges[1:] + edges[:-1]) / 2, edges[-1]),
        num_data=num_data,
        batch_size=batch_size,
        tolerance=tolerance,
    )
    # The gap is (ratio - log u) / scale, so these are the u at which it crosses each edge.
    scale = stddev[..., np.newaxis] * num_data / math.sqrt(max(num_data - 1, 1))
    lower, upper = (
        np.exp(np.minimum(ratio[..., np.newaxis] + sign * scale * edges, 0)) for sign in (-1, 1)
    )
    should_accept, should_reject = -np.diff(lower, append=0), np.diff(upper, append=1)
    return Forecast(
        (should_reject - should_accept) @ test.error,
        (should_reject + should_accept) @ test.data_fraction,
    )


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

    def of_chunk(rows: tf.Tensor, is_real: tf.Tensor) -> Parts:
        differences = kernel._differences(position, proposed.position, chains, rows, is_real)
        values = tf.where(is_real, differences.values, 0)
        squares = tf.square(values)
        powers = tf.stack([values, squares, squares * values, tf.square(squares)])
        return [tf.reduce_sum(powers, -1)]

    (sums,) = table.sum_in_chunks(of_chunk, [tf.zeros([4, *chains], tf.float64)])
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


def _smallest_batch(pilot: Pilot) -> int:
    """The smallest batch size that passes the rule of `check_tails`."""
    normal_from = np.maximum(_ROWS_PER_SQUARED_SKEWNESS * pilot.skewness**2, pilot.kurtosis)
    harmless_from = (pilot.num_data * pilot.stddev / _HARMLESS_LOG_RATIO_ERROR) ** 2
    needed = math.ceil(np.quantile(np.minimum(normal_from, harmless_from), 0.75))
    return min(max(needed, 2), pilot.num_data)


def _first_exits(
    gaps: np.ndarray, batch_share: float, looks: int, bound: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """When the t statistic first leaves its bounds, by dynamic programming.

    After a share p of the rows is read, call p / (1 - p) the time. The statistic times the square
    root of the time is a Brownian motion whose drift is the gap. The density of the paths still
    inside the bounds is carried forward once, without drift, on Gauss-Legendre nodes. Each gap's
    density is that one times a likelihood ratio.

    Looks within 5% in time are merged into one stage, so the cost grows as the logarithm of their
    number. A stage has narrower bounds, to be crossed as often (Broadie, Glasserman & Kou 1997).

    Returns:
        The share of the rows that is read at each stage, and the chances of first leaving below
        and above the bounds there, of shape `[stages, gaps]`.
    """
    points, weights = special.roots_legendre(
        24 + math.ceil(4 * bound / math.sqrt(_MERGED_LOOK_SPACING))
    )
    gaps, walk, mass = gaps[:, np.newaxis], np.zeros(1), np.ones(1)
    shares, below, above = [], [], []
    for previous, look in _stages(batch_share, looks):
        before, just_before, now = (_time(n * batch_share) for n in (previous, look - 1, look))
        spread = math.sqrt(now - before)
        narrowing = _MEAN_OVERSHOOT * (spread - math.sqrt(now - just_before))
        edge = max(bound * math.sqrt(now) - narrowing, 0)
        tilted = mass * np.exp(gaps * (walk - gaps * before / 2))
        mean = walk + gaps * spread**2
        shares.append(batch_share * (previous + 1 + look) / 2)
        below.append(np.sum(tilted * special.ndtr((-edge - mean) / spread), 1))
        above.append(np.sum(tilted * special.ndtr((mean - edge) / spread), 1))
        density = np.exp(-0.5 * ((edge * points[:, np.newaxis] - walk) / spread) ** 2) @ mass
        walk, mass = edge * points, density * weights * edge / (spread * math.sqrt(2 * math.pi))
    return np.array(shares), np.array(below), np.array(above)


def _stages(batch_share: float, looks: int) -> Iterator[tuple[int, int]]:
    """The looks at which each stage starts and ends."""
    look = 0
    while look < looks:
        time = _time(look * batch_share) * (1 + _MERGED_LOOK_SPACING)
        previous, look = look, min(max(int(time / (1 + time) / batch_share), look + 1), looks)
        yield previous, look


def _time(share: float) -> float:
    return share / (1 - share)


def _count_looks(num_data: int, batch_size: int) -> int:
    """The most t-tests that a decision takes. The last has all the rows, so it cannot err."""
    return -(-checks.integer("num_data", num_data) // checks.integer("batch_size", batch_size))


def _finite(name: str, values: TensorLike) -> np.ndarray:
    array = np.asarray(values, np.float64)
    if not np.isfinite(array).all():
        raise ValueError(checks.message(name, "finite", values))
    return array
