"""What each draw of a posterior predicts, and how well the chains agree on that.

A network's weights have symmetries, so chains that agree on every prediction can differ in every
weight. So R-hat and the effective sample size are computed on predictions. Both use ranks (Vehtari
et al. 2021), because probabilities have heavy tails.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import special, stats

from tfp_bdl._base import Inputs, Nest, Targets, Verbose
from tfp_bdl._data import arrays, streams
from tfp_bdl._model import PerHead, head_targets, head_weights
from tfp_bdl._posterior.noise import Reruns, means_of
from tfp_bdl._posterior.posterior import Posterior, draws_of
from tfp_bdl._posterior.predicting import Chunk, Passes, require_posterior_likelihood
from tfp_bdl.likelihoods import Prediction
from tfp_bdl.metrics import unmasked

FEWEST_DRAWS = 4
LARGEST_R_HAT = 1.1
_MOST_PREDICTIONS = 2000

Batches = Callable[[], Iterator[streams.Rows]]


class HeadDraws(NamedTuple):
    """What each draw predicts for one output of the model."""

    name: str
    values: np.ndarray  # [draws, examples, ...], NaN where masked.
    prediction: Prediction | None  # None without a likelihood: then the values are raw outputs.
    y: np.ndarray | None
    sample_weight: np.ndarray | None


class ModelDraws(NamedTuple):
    heads: list[HeadDraws]
    structure: Nest

    def pack(self, results: Iterable[Any]) -> PerHead:
        """A result per head, in the structure of the model's outputs."""
        return keras.tree.pack_sequence_as(self.structure, list(results))


class _KeepingTargets(Passes):
    """A dataset can be read only once, so its targets are kept as they go by."""

    def __iter__(self) -> Iterator[Chunk]:
        self.targets: list[Any] = []
        for chunk in super().__iter__():
            self.targets.append((chunk.y, chunk.sample_weight))
            yield chunk


def held_in_memory(posterior: Posterior) -> Posterior:
    """The same posterior, which no longer needs its store."""
    chains = {
        chain: dataclasses.replace(chain, optimized=chain.optimized())
        for chain in draws_of(posterior).chains
        if callable(chain.optimized)
    }
    draws = [
        dataclasses.replace(draw, chain=chains.get(draw.chain, draw.chain), values=draw.read())
        for draw in draws_of(posterior)
    ]
    return Posterior(draws, posterior.likelihood)


def read_draws(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    sample_weight: Nest = None,
    *,
    batch_size: int,
    targets: bool = False,
    verbose: Verbose = "auto",
    mixes_noise: bool = False,
) -> ModelDraws:
    """One pass of every draw over the data. With `targets`, a scored head must have them.

    For a model with noise of its own, the values are averaged over that. With `mixes_noise` the
    predictions are those of `Posterior.predict` instead, and there is a value for each component.
    """
    if targets:
        require_posterior_likelihood(posterior.likelihood)
    options: dict[str, Any] = {"batch_size": batch_size, "verbose": verbose}
    draws, likelihood = draws_of(posterior), posterior.likelihood
    passes = _KeepingTargets(
        draws, likelihood, x, y, sample_weight, mixes_noise=mixes_noise, **options
    )
    outputs = passes.run_all()
    if passes.has_noise:
        reruns = Reruns(passes, posterior.weights)
        predictions = reruns.predictions(passes, outputs)
    else:
        predictions = passes.predictions(outputs, posterior.weights)
    if passes.has_noise and not mixes_noise:
        means = reruns.means
    else:
        means = list(map(means_of, outputs.values, passes.likelihoods))
    is_scored = [targets and prediction is not None for prediction in predictions]
    y, weights = keras.tree.map_structure(arrays.join, *passes.targets) if targets else (None, None)
    names, values = passes.head_names, map(_without_padding, means, outputs.masks)
    observed = head_targets(y, names, is_scored), head_weights(weights, names)
    return ModelDraws(list(map(HeadDraws, names, values, predictions, *observed)), passes.structure)


def replayable_inputs(
    posterior: Posterior, x: Inputs, y: Targets, sample_weight: Nest, batch_size: int
) -> Batches:
    """A function that iterates over the preprocessed batches again at each call."""
    raw = streams.replayable(x, y, sample_weight, batch_size, draws_of(posterior).columns)
    return lambda: map(draws_of(posterior).preprocessed, raw())


def draw_groups(labels: Iterable[Hashable]) -> list[np.ndarray]:
    """The positions that share each label, in the order that the labels first appear."""
    positions = collections.defaultdict(list)
    for position, label in enumerate(labels):
        positions[label].append(position)
    return [np.array(members) for members in positions.values()]


def chain_labels(posterior: Posterior) -> list[np.ndarray]:
    """The positions of each chain's draws."""
    return draw_groups(posterior.chains)


def cycle_labels(posterior: Posterior) -> list[np.ndarray]:
    """The positions of each cycle's draws. A chain without cycles counts as one cycle."""
    return draw_groups(zip(posterior.chains, posterior.cycles, strict=True))


def scalar_columns(heads: list[HeadDraws]) -> np.ndarray:
    """`[draws, predictions]`, without the masked ones, and thinned if there are very many."""
    values = np.concatenate([head.values.reshape(len(head.values), -1) for head in heads], axis=1)
    kept = np.flatnonzero(~np.isnan(values).all(axis=0))
    kept = np.random.default_rng(0).permutation(kept)[:_MOST_PREDICTIONS]
    return values[:, kept].astype(np.float64)


def median_of_finite(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if known.size else np.nan


def split_r_hat(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    """`values` is `[draws, ...]`, and `chains` holds each chain's positions in it."""
    centre = np.median(values[_halves(chains).ravel()], axis=0)
    # The distance from the median shows chains that agree in location, but not in spread.
    return np.fmax(_bulk_r_hat(values, chains), _bulk_r_hat(np.abs(values - centre), chains))


def bulk_size(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    """The effective sample size of each prediction. The arguments are as in `split_r_hat`."""
    scores = _normal_scores(values, chains)
    with np.errstate(divide="ignore", invalid="ignore"):
        sizes = scores.shape[0] * scores.shape[1] / _autocorrelation_time(scores)
    # A short chain's estimate of its autocorrelation time can be near zero, or below it.
    count = scores.shape[0] * scores.shape[1]
    most = count * max(np.log10(count), 1)
    sizes = np.where(sizes <= 0, most, np.minimum(sizes, most))
    return np.where(np.ptp(scores, axis=(0, 1)) > 0, sizes, np.nan)


def _without_padding(values: np.ndarray, mask: Any) -> np.ndarray:
    if mask is None:
        return values
    return np.where(unmasked(mask, values.shape[1:]), values, np.nan)


def _bulk_r_hat(values: np.ndarray, chains: Sequence[np.ndarray]) -> np.ndarray:
    scores = _normal_scores(values, chains)
    within = scores.var(axis=0, ddof=1).mean(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):  # Of a prediction that never changes.
        return np.sqrt(_pooled_variance(scores) / within)


def _pooled_variance(scores: np.ndarray) -> np.ndarray:
    """The variance within and between chains. It overstates the posterior's until they mix."""
    return scores.var(axis=0).mean(axis=0) + scores.mean(axis=0).var(axis=0, ddof=1)


def _autocorrelation_time(scores: np.ndarray) -> np.ndarray:
    """Sums the autocorrelations over pairs of lags, until a pair is negative (Geyer 1992)."""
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
