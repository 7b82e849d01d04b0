"""R-hat and effective sample size, on predictions.

A network's weights have symmetries, so chains that agree on every prediction can differ in every
weight. Both statistics are taken on ranks (Vehtari et al. 2021): probabilities have heavy tails.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from scipy import special, stats
from tensorflow_probability import mcmc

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
    length, count = scores.shape[:2]
    corrected = mcmc.potential_scale_reduction(scores).numpy()
    # TFP gives the square, with a correction for few chains. Stan and ArviZ report neither.
    return np.sqrt((corrected + (length - 1) / (count * length)) * count / (count + 1))


def bulk_size(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    scores = _normal_scores(values, chains)
    with _ignoring_complex_casts():
        sizes = mcmc.effective_sample_size(
            scores, filter_beyond_positive_pairs=True, cross_chain_dims=1
        ).numpy()
    # A short chain's estimate of its autocorrelation time can be near zero, or below it.
    count = scores.shape[0] * scores.shape[1]
    most = count * max(np.log10(count), 1)
    sizes = np.where(sizes <= 0, most, np.minimum(sizes, most))
    return np.where(np.ptp(scores, axis=(0, 1)) > 0, sizes, np.nan)


@contextlib.contextmanager
def _ignoring_complex_casts() -> Iterator[None]:
    """TensorFlow logs a warning each time that TFP takes the real part of an autocorrelation."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "casting an input of type complex" not in str(record.msg)

    tf.get_logger().addFilter(is_wanted)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_wanted)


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
