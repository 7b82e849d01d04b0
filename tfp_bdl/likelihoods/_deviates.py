"""A mixture's central intervals, measured as a normal's are: by the deviate z that they reach.

The interval at z lies between the mixture's quantiles at Phi(-z) and Phi(z), so for a normal it is
the mean, plus or minus z standard deviations. A posterior that is too sure may need a z whose
probability underflows. So past `_FARTHEST`, each end moves on at the rate that it had there.
No rate reaches zero in the logarithm, so there the low end of an amount that may be zero is zero.
"""

# ruff: noqa: SLF001

from collections.abc import Callable

import numpy as np
from scipy import special

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike
from tfp_bdl.likelihoods._count_distributions import LOG_OF_ZERO
from tfp_bdl.likelihoods._mixture import Mixture
from tfp_bdl.likelihoods._prediction import Prediction, Scorer
from tfp_bdl.likelihoods._quantiles import Levels
from tfp_bdl.likelihoods._special import student_tail

_FARTHEST = 4.0
_QUANTILES = 4
# A target whose own deviate is the one asked for must not be left out by rounding. Where the CDF
# jumps, that would move an end by the whole jump, so there the leeway covers float32's rounding.
_LEEWAY, _LEEWAY_AT_JUMPS = 1e-7, 1e-3
_LEAST_RATE = 1e-9
_LARGEST = 1e38


def deviates_of_targets(prediction: Prediction, y: TensorLike) -> np.ndarray:
    """For each target, the least deviate whose interval holds it."""
    scorer = Scorer(prediction, y)
    scorer.checked_targets()
    y = scorer.real_targets()  # The checked ones are rounded to the likelihood's dtype.
    tails = _by_block(prediction, Mixture.tail_probabilities, y)
    at_most, below = np.clip(tails.swapaxes(0, 1), 0, 1)
    found = np.maximum(np.maximum(-special.ndtri(at_most), special.ndtri(below)), 0)
    is_far = found > _FARTHEST
    if (rows := is_far.reshape(len(found), -1).any(axis=1)).any():
        beyond = _by_block(prediction[rows], _beyond_farthest, y[rows])
        found[is_far] = _FARTHEST + beyond[is_far[rows]]
    return found


def interval_at(prediction: Prediction, deviates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends for a deviate of each target."""

    def stacked(mixture: Mixture, own: np.ndarray) -> Tensor:
        return ops.stack(ends_at(mixture, own, largest=own.max()), 1)

    ends = _by_block(prediction, stacked, deviates)
    return ends[:, 0], ends[:, 1]


def ends_at(mixture: Mixture, deviates: Tensor, *, largest: float) -> tuple[Tensor, Tensor]:
    """As `interval_at`, but it can be traced. No deviate is above `largest`."""
    if logarithms := mixture.of_logarithms():
        low, high = ends_at(logarithms, deviates, largest=largest)
        if mixture.has_jumps:
            low = ops.where(deviates >= _FARTHEST, LOG_OF_ZERO, low)
        return ops.exp(low), ops.exp(ops.minimum(high, float(np.log(_LARGEST))))
    leeway = _LEEWAY_AT_JUMPS if mixture.has_jumps else _LEEWAY
    deviates = ops.cast(deviates, mixture.dtype) * (1 + _LEEWAY) + leeway
    within = ops.minimum(deviates, _FARTHEST)
    if largest + 2 * leeway < _FARTHEST:
        low, high = _quantiles(mixture, within)
        return low, high
    low, high, low_rate, high_rate = _ends_and_rates(mixture, within)
    low, high = low - (deviates - within) * low_rate, high + (deviates - within) * high_rate
    if mixture.is_discrete:
        low, high = ops.maximum(ops.ceil(low), 0.0), ops.floor(high)
    return ops.maximum(low, -_LARGEST), ops.minimum(high, _LARGEST)


def _beyond_farthest(mixture: Mixture, y: np.ndarray) -> Tensor:
    if logarithms := mixture.of_logarithms():
        if mixture.has_jumps:  # The low end is then 0, which leaves out no target.
            y = np.maximum(y, np.asarray(mixture.quantiles([0.5]))[:, 0])
        return _beyond_farthest(logarithms, np.maximum(np.log(y), LOG_OF_ZERO))
    farthest = ops.cast(np.full(y.shape, _FARTHEST), mixture.dtype)
    low, high, low_rate, high_rate = map(np.asarray, _ends_and_rates(mixture, farthest))
    return np.maximum(np.maximum((low - y) / low_rate, (y - high) / high_rate), 0)


def _ends_and_rates(mixture: Mixture, deviates: Tensor) -> tuple[Tensor, ...]:
    """The rates are for deviates at `_FARTHEST`: how far each end moved over the last unit."""
    low, high, inner_low, inner_high = _quantiles(mixture, deviates, _FARTHEST - 1)
    least = 1.0 if mixture.is_discrete else _LEAST_RATE * (ops.abs(high - low) + _LEAST_RATE)
    return low, high, ops.maximum(inner_low - low, least), ops.maximum(high - inner_high, least)


def _quantiles(mixture: Mixture, deviates: Tensor, *fixed: float) -> list[Tensor]:
    """The low and the high end at each target's deviate, and then at each `fixed` one."""
    rows = [[side, i == 0, each] for i, each in enumerate([0, *fixed]) for side in (-1, 1)]
    signs, is_own, others = (ops.cast(each, mixture.dtype) for each in np.transpose([rows]))
    sizes = is_own * ops.reshape(deviates, [1, -1]) + others
    levels = Levels((signs + 1) / 2, -signs * student_tail(sizes, np.inf)[0], signs * sizes)
    return ops.unstack(mixture.quantiles_at(levels), len(rows), 1)


def _by_block(
    prediction: Prediction, summary: Callable[..., Tensor], per_target: np.ndarray
) -> np.ndarray:
    def of_rows(rows: slice) -> np.ndarray:
        return prediction._of_rows(summary, rows, per_target[rows])

    return prediction._by_block(of_rows, _QUANTILES * prediction._blocks_per_cdf)
