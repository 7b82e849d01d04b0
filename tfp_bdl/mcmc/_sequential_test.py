"""The sequential t-test of whether a population's mean exceeds a threshold."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from tfp_bdl._base import TensorLike, checks

# MERGED sequential_test


_LARGEST_SQUARED_T = 1e100


class Differences(NamedTuple):
    """A batch's log-likelihoods at the proposal less those at the state, `[*chains, examples]`."""

    values: tf.Tensor
    is_real: tf.Tensor  # False for the padding of the last batch.
    is_finite: tf.Tensor
    differs: tf.Tensor  # From the batch's first example, by more than rounding.


class Decision(NamedTuple):
    """For each chain, whether the mean is above the threshold, and how the test ended."""

    is_made: tf.Tensor
    is_above: tf.Tensor
    is_finite: tf.Tensor
    num_data_used: tf.Tensor


class _Sums(NamedTuple):
    values: tf.Tensor
    squares: tf.Tensor
    has_varied: tf.Tensor


def decide(
    read: Callable[[tf.Tensor], Differences],
    threshold: tf.Tensor,
    *,
    is_finite: tf.Tensor,
    num_data: int,
    batch_size: int,
    tolerance: tf.Tensor,
) -> Decision:
    """Reads batches without replacement until every chain has decided; each keeps its first answer.

    `read(start)` gives the batch that follows the first `start` rows. Chains for which `is_finite`
    is already false read nothing.
    """
    critical = -tf.math.ndtri(tolerance)

    def look(start: tf.Tensor, sums: _Sums, old: Decision) -> tuple[tf.Tensor, _Sums, Decision]:
        differences = read(start)
        values = tf.where(differences.is_real, differences.values, 0)
        sums = _Sums(
            sums.values + tf.reduce_sum(values, -1),
            sums.squares + tf.reduce_sum(tf.square(values), -1),
            sums.has_varied | tf.reduce_any(differences.differs, -1),
        )
        seen = tf.minimum(start + batch_size, num_data)
        count = tf.cast(seen, tf.float64)
        gap = sums.values / count - threshold
        score = normal_score(_squared_t(gap, sums, count, num_data), count - 1)
        # If all the rows read are equal, their variance is 0 and any gap looks certain, though
        # rare rows still unread may differ. So the test goes on until it has seen one that does.
        is_confident = (score > critical) & sums.has_varied & tf.math.is_finite(sums.values)
        is_finite = tf.reduce_all(differences.is_finite, -1) & ~tf.math.is_nan(gap)
        new = Decision(
            is_made=is_confident | ~is_finite | tf.equal(seen, num_data),
            is_above=(gap > 0) & is_finite,
            is_finite=is_finite,
            num_data_used=tf.fill(threshold.shape, seen),
        )
        kept = (tf.where(old.is_made, a, b) for a, b in zip(old, new, strict=True))
        return seen, sums, Decision(*kept)

    zeros, no = tf.zeros_like(threshold), tf.zeros_like(is_finite)
    undecided = Decision(~is_finite, no, is_finite, tf.zeros(threshold.shape, tf.int32))
    return tf.while_loop(
        lambda _, __, decision: ~tf.reduce_all(decision.is_made),
        look,
        (tf.constant(0), _Sums(zeros, zeros, no), undecided),
        parallel_iterations=1,
    )[2]


def normal_score(squared_t: tf.Tensor, degrees: tf.Tensor) -> tf.Tensor:
    """The z whose normal tail equals Student's tail beyond t.

    This is Hill's expansion (1970, CACM algorithm 395), good to 0.1% from 3 degrees of freedom on.
    The incomplete beta function is an inner loop, which would cost more than the batch.
    """
    a = degrees - 0.5
    b = 48 * tf.square(a)
    y = a * tf.math.log1p(squared_t / degrees)
    series = (((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * tf.square(y) + 100 + b)
    return ((series + y + 3) / b + 1) * tf.sqrt(y)


def _squared_t(gap: tf.Tensor, sums: _Sums, count: tf.Tensor, num_data: int) -> tf.Tensor:
    variance = (sums.squares - tf.square(sums.values) / count) / (count - 1)
    unread_share = 1 - (count - 1) / (num_data - 1)
    squared_error = tf.maximum(variance / count * unread_share, np.finfo(np.float64).tiny)
    return tf.minimum(tf.square(gap) / squared_error, _LARGEST_SQUARED_T)


# MERGED crossings:
# The dynamic programme for when the sequential test's statistic first leaves its bounds.
#
# A look is one t-test, on the rows read so far, and the gap is as in `planning.forecast_test`. Once a
# share p of the rows is read, call p / (1 - p) the time. The statistic times the root of that time is
# a Brownian motion whose drift is the gap. So the surviving density is carried forward once, without
# drift, on Gauss-Legendre nodes; each gap's is that density times a likelihood ratio.
#
# Looks that are closer than 5% in time are merged, so the cost grows only as the logarithm of their
# number. A merged look has narrower bounds, to be crossed as often (Broadie, Glasserman & Kou 1997).


_SPACING = 0.05
_MEAN_OVERSHOOT = 0.5826  # Of a Gaussian walk over a bound, in steps: -zeta(1/2) / sqrt(2 pi).


def first_exits(
    gaps: np.ndarray, batch_share: float, looks: int, bound: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Per stage, the share read, and the chances `[stages, gaps]` of leaving below and above."""
    points, weights = special.roots_legendre(24 + math.ceil(4 * bound / math.sqrt(_SPACING)))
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
        time = _time(look * batch_share) * (1 + _SPACING)
        previous, look = look, min(max(int(time / (1 + time) / batch_share), look + 1), looks)
        yield previous, look


def _time(share: float) -> float:
    return share / (1 - share)


# MERGED planning:
# What a sequential test gets wrong and what it reads, and the cheapest test for a budget.
#
# The forecasts treat batch means as normal, which `check_tails` checks.


if TYPE_CHECKING:  # `pilot` imports the kernel, which imports this module.
    from tfp_bdl.mcmc._health import Pilot

_TOLERANCES = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.05, 0.1, 0.2, 0.5)
_SMALLEST_BATCH, _NUM_BATCH_SIZES = 100, 10
_ROWS_PER_SQUARED_SKEWNESS = 25  # Cochran's rule for a mean to be nearly normal.
_HARMLESS_LOG_RATIO_ERROR = 0.1


class Forecast(NamedTuple):
    """What a sequential test is expected to do. Both are numbers, or arrays like the arguments.

    Attributes:
        error: From `forecast_test`, the chance of a wrong decision. From `forecast_acceptance`, the
            test's acceptance probability less the exact one.
        data_fraction: The expected share of the data that is read.
    """

    error: np.ndarray | np.float64
    data_fraction: np.ndarray | np.float64


class Design(NamedTuple):
    """Settings for `AusterityMetropolisHastings`, and their forecast: the result of `design_test`.

    Attributes:
        batch_size: For the kernel's argument of that name.
        tolerance: Likewise; 0 is the exact test.
        error: The forecast error, in the sense of `error_budget`.
        data_fraction: The expected share of the data that a step reads.
    """

    batch_size: int
    tolerance: float
    error: float
    data_fraction: float


def check_tolerance(tolerance: Any) -> float:
    rule = "a number in [0, 0.5]"
    if not 0 <= checks.number("tolerance", tolerance, rule) <= 0.5:
        raise ValueError(checks.message("tolerance", rule, tolerance))
    return float(tolerance)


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
    shares, below, above = first_exits(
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
        log_accept_ratio: The exact one, as in a `Pilot`; a number or an array.
        stddev: Of the examples' log-likelihood differences; a number or an array.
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


def design_test(
    error_budget: float,
    *,
    num_data: int | None = None,
    pilot: "Pilot | None" = None,
    batch_sizes: Sequence[int] | None = None,
    tolerances: Sequence[float] = _TOLERANCES,
) -> Design:
    """The batch size and tolerance that read the least data within an error budget.

    Args:
        error_budget: With `num_data`, the most often that any test may decide wrongly: the worst
            case. With `pilot`, the mean absolute error of its proposals' acceptance probabilities,
            which is much cheaper to keep.
        num_data: The number of rows.
        pilot: Instead, the result of `measure_pilot`.
        batch_sizes: The candidates; by default ten, from 100 to half of the data. With a pilot,
            those too small for `check_tails` are left out.
        tolerances: The candidates, each in [0, 0.5].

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
    smallest = 2 if pilot is None else smallest_batch(pilot)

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


def smallest_batch(pilot: "Pilot") -> int:
    """The rule that `check_tails` describes."""
    normal_from = np.maximum(_ROWS_PER_SQUARED_SKEWNESS * pilot.skewness**2, pilot.kurtosis)
    harmless_from = (pilot.num_data * pilot.stddev / _HARMLESS_LOG_RATIO_ERROR) ** 2
    needed = math.ceil(np.quantile(np.minimum(normal_from, harmless_from), 0.75))
    return min(max(needed, 2), pilot.num_data)


def _count_looks(num_data: int, batch_size: int) -> int:
    """The most t-tests that a decision takes. The last has all the rows, so it cannot err."""
    return -(-checks.integer("num_data", num_data) // checks.integer("batch_size", batch_size))


def _finite(name: str, values: TensorLike) -> np.ndarray:
    array = np.asarray(values, np.float64)
    if not np.isfinite(array).all():
        raise ValueError(checks.message(name, "finite", values))
    return array
