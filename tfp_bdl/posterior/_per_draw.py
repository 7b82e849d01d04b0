"""Reading a posterior draw by draw, for `diagnostics` and `plots`."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base.types import Inputs, Nest, Targets, Verbose
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.frames import Columns
from tfp_bdl._model.heads import PerHead, head_targets, head_weights, per_head
from tfp_bdl.metrics import _scores
from tfp_bdl.posterior import Posterior, Prediction
from tfp_bdl.posterior._noisy import means_of
from tfp_bdl.posterior._passes import Chunk, Passes
from tfp_bdl.posterior._posterior import draws_of, lineup_of
from tfp_bdl.posterior._predicting import predict_all, require_likelihood
from tfp_bdl.posterior._provenance import columns_of

BATCH_SIZE = 256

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


def check_posterior(posterior: Posterior) -> Posterior:
    draws_of(posterior)
    return posterior


def read(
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
        require_likelihood(posterior.likelihood)
    options: dict[str, Any] = {"verbose": verbose, "mixes_noise": mixes_noise}
    passes = _KeepingTargets(
        lineup_of(posterior), x, y, sample_weight, batch_size=batch_size, **options
    )
    outputs, predictions, reruns = predict_all(posterior.likelihood, passes, posterior.weights)
    if reruns and not mixes_noise:
        means = reruns.means
    else:
        likelihoods = per_head(posterior.likelihood, passes.head_names)
        means = list(map(means_of, outputs.values, likelihoods))
    is_scored = [targets and prediction is not None for prediction in predictions]
    y, weights = keras.tree.map_structure(arrays.join, *passes.targets) if targets else (None, None)
    names, values = passes.head_names, map(_without_padding, means, outputs.masks)
    observed = head_targets(y, names, is_scored), head_weights(weights, names)
    return ModelDraws(list(map(HeadDraws, names, values, predictions, *observed)), passes.structure)


def columns(posterior: Posterior) -> Columns:
    """Those of the data frames of training, which later ones are matched to."""
    return columns_of(lineup_of(posterior).chains)


def replayable(
    posterior: Posterior, x: Inputs, y: Targets, sample_weight: Nest, batch_size: int
) -> Batches:
    """The batches come preprocessed."""
    raw = streams.replayable(x, y, sample_weight, batch_size, columns(posterior))
    return lambda: map(lineup_of(posterior).preprocessed, raw())


def groups(labels: Iterable[Hashable]) -> list[np.ndarray]:
    """The positions that share each label, in the order that the labels first appear."""
    positions = collections.defaultdict(list)
    for position, label in enumerate(labels):
        positions[label].append(position)
    return [np.array(members) for members in positions.values()]


def chains(posterior: Posterior) -> list[np.ndarray]:
    return groups(posterior.chains)


def cycles(posterior: Posterior) -> list[np.ndarray]:
    """A chain without cycles counts as one."""
    return groups(zip(posterior.chains, posterior.cycles, strict=True))


def _without_padding(values: np.ndarray, mask: Any) -> np.ndarray:
    if mask is None:
        return values
    return np.where(_scores.unmasked(mask, values.shape[1:]), values, np.nan)
