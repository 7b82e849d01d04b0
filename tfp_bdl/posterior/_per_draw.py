"""Reading a posterior draw by draw, for `diagnostics` and `plots`."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base.types import Inputs, Nest, Targets, Verbose
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.frames import Columns
from tfp_bdl._model.heads import PerHead, head_targets, head_weights
from tfp_bdl.likelihoods._prediction import draw_means
from tfp_bdl.metrics import _scores
from tfp_bdl.posterior import Posterior, Prediction
from tfp_bdl.posterior._passes import Chunk, Passes
from tfp_bdl.posterior._posterior import draws_of, lineup_of
from tfp_bdl.posterior._predicting import predictor, require_likelihood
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
) -> ModelDraws:
    """One pass of every draw over the data. With `targets`, a scored head must have them."""
    lineup = lineup_of(posterior)
    if targets:
        require_likelihood(posterior.likelihood)
    passes = _KeepingTargets(lineup, x, y, sample_weight, batch_size=batch_size, verbose=verbose)
    predict = predictor(posterior.likelihood, passes)
    outputs = passes.run_all()
    predictions = predict(outputs, posterior.weights)
    is_scored = [targets and prediction is not None for prediction in predictions]
    y, weights = keras.tree.map_structure(arrays.join, *passes.targets) if targets else (None, None)
    names, values = passes.head_names, map(_per_draw, predictions, *outputs)
    observed = head_targets(y, names, is_scored), head_weights(weights, names)
    return ModelDraws(list(map(HeadDraws, names, values, predictions, *observed)), passes.structure)


def columns(posterior: Posterior) -> Columns:
    """Those of the data frames of training, which later ones are matched to."""
    return columns_of(lineup_of(posterior).chains)


def replayable(
    posterior: Posterior, x: Inputs, y: Targets, sample_weight: Nest, batch_size: int
) -> Batches:
    return streams.replayable(x, y, sample_weight, batch_size, columns(posterior))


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


def _per_draw(prediction: Prediction | None, outputs: np.ndarray, mask: Any) -> np.ndarray:
    try:
        values = outputs if prediction is None else draw_means(prediction)
    except NotImplementedError:  # A user's distribution may have no mean.
        values = outputs
    return (
        values
        if mask is None
        else np.where(_scores.unmasked(mask, values.shape[1:]), values, np.nan)
    )
