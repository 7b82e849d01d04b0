"""Running a model's preprocessor on batches of arrays, before anything is traced.

So a tokenizer stays out of XLA and JAX, and targets that a preprocessor makes or resizes, as a
language model's or a segmenter's does, are the ones that are scored.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import keras_internals, ops
from tfp_bdl._base import seeding
from tfp_bdl._base.types import Inputs, Nest, Targets
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import adapted, preprocessing

# It marks the inputs, and leaves a batch that is marked already as it is.
Preprocess: TypeAlias = Callable[[Rows], Rows]


def preprocessor_of(
    model: keras.Layer, values: Mapping[int, Any] | None = None, seeds: Iterator[int] | None = None
) -> Preprocess:
    """It neither changes the model nor reads it later, when `fit` on JAX may have emptied it.

    `values` replace weights, by position in `model.weights`. With `seeds`, one for each batch, it
    runs as in training, where layers augment the data.
    """
    if not preprocessing.has_preprocessor(model):
        return lambda rows: rows
    preprocessing.build(layers := preprocessing.layers_of(model))
    copy, all_weights = keras_internals.shallow_copy(model), list(model.weights)
    given = {id(all_weights[i]): value for i, value in (values or {}).items()}
    weights, variables = (layers[0].weights, layers[0].variables) if layers else ([], [])
    state = [(v, np.array(given[id(v)] if id(v) in given else v.numpy())) for v in weights]
    generators = [v for v in variables if all(v is not weight for weight in weights)]
    with keras.StatelessScope(state):
        adapted.refresh_normalization(copy)

    def preprocess(rows: Rows) -> Rows:
        if preprocessing.is_marked(rows.x):
            return rows
        rng = np.random.default_rng(0 if seeds is None else next(seeds))
        seeded = [(v, ops.cast(rng.integers(2**30, size=v.shape), v.dtype)) for v in generators]
        with keras.StatelessScope(state + seeded):
            found = streams.as_batch(*preprocessing.run(copy, rows, training=seeds is not None))
        return found._replace(x=preprocessing.marked(found.x))

    return preprocess


def seeds_from(seed: int, first_step: int = 0) -> Iterator[int]:
    """For `preprocessor_of`. A run that resumes at a step augments as if it had never stopped."""
    return (seeding.derive(seed, step) for step in itertools.count(first_step))


def for_all(preprocessors: Sequence[Preprocess], rows: Rows) -> Rows:
    """A batch for several models. If they disagree on the inputs, each is to run its own."""
    first, *others = (preprocess(rows) for preprocess in preprocessors)
    if all(_are_equal(first, other) for other in others):
        return first
    keep_targets = all(_are_equal(rows[1:], each[1:]) for each in (first, *others))
    if keep_targets and not preprocessing.holds_text(rows.x):
        return rows
    raise ValueError(
        "Merged models must preprocess text and targets alike. Take `predict_draws` of each, and "
        "give the joined outputs to `Prediction`."
    )


def for_call(
    model: keras.Layer, batches: Iterable[Rows], seeds: Iterator[int] | None = None
) -> Iterator[Rows]:
    """Unmarked batches, for code that calls the model itself, as `keras.Model.fit` does."""
    found = map(preprocessor_of(model, seeds=seeds), batches)
    return (rows._replace(x=preprocessing.unmarked(rows.x)) for rows in found)


def pairs(
    model: keras.Layer, x: Inputs, y: Targets, batch_size: int
) -> Iterator[tuple[Nest, Nest]]:
    """As `streams.pairs`, with marked inputs."""
    preprocess = preprocessor_of(model)
    for pair in streams.pairs(x, y, batch_size):
        if (rows := preprocess(Rows(*pair))).sample_weight is not None:
            raise ValueError(
                "The model's preprocessor gives sample weights, which are not supported here."
            )
        yield rows.x, rows.y


def _are_equal(first: Nest, second: Nest) -> bool:
    ours, theirs = (keras.tree.flatten_with_path(tuple(each)) for each in (first, second))
    same_paths = [path for path, _ in ours] == [path for path, _ in theirs]
    return same_paths and arrays.digest(first) == arrays.digest(second)
