"""R-hat and effective sample size, on predictions.

A network's weights have symmetries, so chains that agree on every prediction can differ in every
weight. Both statistics are taken on ranks (Vehtari et al. 2021): probabilities have heavy tails.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from tfp_bdl.posterior._per_draw import HeadDraws

FEWEST_DRAWS = 4
LARGEST_R_HAT = 1.1
_MOST_PREDICTIONS = 2000


def columns(heads: list[HeadDraws]) -> np.ndarray:
    """`[draws, predictions]`, without the masked ones, and thinned if there are very many."""
    values = np.concatenate([head.values.reshape(len(head.values), -1) for head in heads], axis=1)
    kept = np.flatnonzero(~np.isnan(values).all(axis=0))
    kept = np.random.default_rng(0).permutation(kept)[:_MOST_PREDICTIONS]
    return values[:, kept].astype(np.float64)


def median(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else np.nan


def split_r_hat(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    """`values` is `[draws, ...]`, and `chains` holds each chain's positions in it."""
    centre = np.median(values[_halves(chains).ravel()], axis=0)
    # The distance from the median shows chains that agree in location, but not in spread.
    return np.fmax(_bulk_r_hat(values, chains), _bulk_r_hat(np.abs(values - centre), chains))


def _bulk_r_hat(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    scores = _normal_scores(values, chains)
    within = scores.var(axis=0, ddof=1).mean(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):  # Of a prediction that never changes.
        return np.sqrt(_pooled_variance(scores) / within)


def bulk_size(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    scores = _normal_scores(values, chains)
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = scores.shape[0] * scores.shape[1] / _autocorrelation_time(scores)
    # A short chain's estimate of its autocorrelation time can be near zero, or below it.
    count = scores.shape[0] * scores.shape[1]
    most = count * max(np.log10(count), 1)
    sizes = np.where(sizes <= 0, most, np.minimum(sizes, most))
    return np.where(np.ptp(scores, axis=(0, 1)) > 0, sizes, np.nan)


def _pooled_variance(scores: np.ndarray) -> np.ndarray:
    """Within the chains and between them, which overstates the posterior's until they mix."""
    return scores.var(axis=0).mean(axis=0) + scores.mean(axis=0).var(axis=0, ddof=1)


def _autocorrelation_time(scores: np.ndarray) -> np.ndarray:
    """Summed over pairs of lags, until a pair's is negative (Geyer 1992)."""
    length = len(scores)
    spectrum = np.abs(np.fft.rfft(scores - scores.mean(axis=0), 2 * length, axis=0)) ** 2
    products = np.fft.irfft(spectrum, axis=0)[:length].mean(axis=1)
    terms = np.arange(length, 0, -1).reshape(-1, *[1] * (products.ndim - 1))
    correlations = 1 - (products[0] / length - products / terms) / _pooled_variance(scores)

    def pairs(each: np.ndarray) -> np.ndarray:
        return each[0 : length - 1 : 2] + each[1::2]

    counts = np.cumsum(pairs(correlations) < 0, axis=0) == 0
    return 2 * np.sum(pairs(correlations * terms / length) * counts, axis=0) - 1


def _halves(chains: Sequence[np.ndarray]) -> np.ndarray:
    """The positions of the draws that count, `[halves of chains, draws]`."""
    half = min(len(chain) for chain in chains) // 2
    return np.concatenate([chain[-2 * half :] for chain in chains]).reshape(-1, half)


def _normal_scores(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    """`[draws, halves of chains, ...]`."""
    rows = _halves(chains)
    ranks = stats.rankdata(values[rows.ravel()], axis=0).astype(np.float64)
    scores = special.ndtri((ranks - 3 / 8) / (rows.size + 1 / 4))
    return scores.reshape(*rows.shape, *values.shape[1:]).swapaxes(0, 1)
