"""The targets of a model's heads, as far as they are read."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._backend import keras_internals
from tfp_bdl._data import excerpts, weighting
from tfp_bdl._data.streams import Rows
from tfp_bdl._model.heads import head_names, head_targets, head_weights, per_head
from tfp_bdl._model.units import probing
from tfp_bdl.likelihoods._likelihood import Likelihoods

_MOST_MASKED_EXAMPLES = 2048  # Their masks take a pass of the model.
CLASSIFIERS = likelihoods.Categorical | likelihoods.Bernoulli | likelihoods.Ordinal


class RealHead(NamedTuple):
    """An output that has a likelihood, and its targets, which are NaN where they are not read."""

    position: int
    name: str
    likelihood: likelihoods.Likelihood
    y: np.ndarray
    width: int


def real_heads(
    model: keras.Layer, likelihood: Likelihoods, batches: Sequence[Rows]
) -> list[RealHead]:
    """Those whose targets may have units."""
    given = [each for each in keras.tree.flatten(likelihood) if each is not None]
    if batches[0].y is None or all(isinstance(each, CLASSIFIERS) for each in given):
        return []
    outputs = probing.nested_outputs(model, probing.example_of(batches[0]))
    names, flat = head_names(model, outputs), keras.tree.flatten(outputs)
    if is_masked := any(keras_internals.mask_of(head) is not None for head in flat):
        batches = batches[: -(-_MOST_MASKED_EXAMPLES // excerpts.length(batches[0]))]
    read = [_targets_of(model, rows, names, is_masked=is_masked) for rows in batches]
    return [
        RealHead(
            index, names[index], each, _joined([y[index] for y in read]), flat[index].shape[-1]
        )
        for index, each in enumerate(per_head(likelihood, names))
        if each is not None and not isinstance(each, CLASSIFIERS) and len(flat[index].shape) > 1
    ]


def _targets_of(
    model: keras.Layer, rows: Rows, names: list[str], *, is_masked: bool
) -> list[np.ndarray]:
    targets = head_targets(rows.y, names, [False] * len(names))
    masks = [None] * len(names)
    if is_masked:
        masks = list(map(keras_internals.mask_of, probing.outputs(model, rows.x)))
    found = []
    for y, *weights in zip(targets, head_weights(rows.sample_weight, names), masks, strict=True):
        y = np.array(np.nan if y is None else y, np.float64)
        for each in (np.asarray(each) for each in weights if each is not None and y.ndim):
            y = np.ma.filled(weighting.without_missing(y, each), np.nan)
        found.append(y)
    return found


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Batches of sequences can differ in length, so the steps become rows."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.concatenate([part.reshape(-1, *part.shape[2:]) for part in parts])
