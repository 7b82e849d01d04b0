"""Running a model's preprocessor on batches of arrays, before anything is traced.

So a tokenizer stays out of XLA and JAX, and targets that a preprocessor makes or resizes, as a
language model's or a segmenter's does, are the ones that are scored.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from tfp_bdl._backend import datasets, keras_internals
from tfp_bdl._base.types import Inputs, Nest
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import adapted, preprocessing

# It marks the inputs, and leaves a batch that is marked already as it is.
Preprocess: TypeAlias = Callable[[Rows], Rows]


def preprocessor_of(
    model: keras.Layer, values: Mapping[int, Any] | None = None, *, training: bool = False
) -> Preprocess:
    """It changes nothing in the model. `values` replace weights, by position in `model.weights`."""
    if not preprocessing.has_preprocessor(model):
        return lambda rows: rows
    preprocessing.build(layers := preprocessing.layers_of(model))
    copy, own = keras_internals.shallow_copy(model), {id(v) for e in layers for v in e.weights}
    weights = list(model.weights)
    state = [(weights[i], value) for i, value in (values or {}).items() if id(weights[i]) in own]
    with keras.StatelessScope(state):
        adapted.refresh_normalization(copy)

    def preprocess(rows: Rows) -> Rows:
        if preprocessing.is_marked(rows.x):
            return rows
        with keras.StatelessScope(state):
            found = streams.as_batch(*preprocessing.run(copy, rows, training=training))
        return found._replace(x=preprocessing.marked(found.x))

    return preprocess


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


def for_fit(model: keras.Model, data: Inputs) -> Inputs:
    """Batches for `keras.Model.fit(model, ...)`, which runs no preprocessor.

    A task's own `fit` does, but it takes no generator or `PyDataset`.
    """

    def preprocess(*batch: Nest) -> Nest:
        rows = preprocessing.run(model, Rows(*batch), training=True)
        return keras.utils.pack_x_y_sample_weight(*rows)

    preprocessing.build(preprocessing.layers_of(model))
    if datasets.is_tf_dataset(data):
        return data.map(preprocess)
    unpack = keras.utils.unpack_x_y_sample_weight
    return (preprocess(*streams.as_batch(*unpack(batch))) for batch in data)


def _are_equal(first: Nest, second: Nest) -> bool:
    ours, theirs = (keras.tree.flatten_with_path(tuple(each)) for each in (first, second))
    same_paths = [path for path, _ in ours] == [path for path, _ in theirs]
    return same_paths and arrays.digest(first) == arrays.digest(second)
