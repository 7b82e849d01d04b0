"""The preprocessor of a keras-hub task, which runs in its `fit` and `predict` but not its `call`.

`substitution` runs it before every call of a model. It can also run earlier, on the host, as text
and targets need. The inputs are then marked, so that it never runs twice.

A model has one if it has `preprocess_samples` and its `preprocessor` is not None. As in Keras, a
task that is nested in another model has none, unless that model hands on those two attributes.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, silenced
from tfp_bdl._data import Rows, arrays
from tfp_bdl._keras import keras_internals

_MARK = "tfp_bdl_preprocessed"


def has_preprocessor(model: keras.Layer) -> bool:
    has_method = callable(getattr(model, "preprocess_samples", None))
    return has_method and getattr(model, "preprocessor", model) is not None


def preprocessor_layers(model: keras.Layer) -> list[keras.Layer]:
    """The preprocessor and the layers in it."""
    preprocessor = getattr(model, "preprocessor", None) if has_preprocessor(model) else None
    return keras_internals.all_layers(preprocessor) if isinstance(preprocessor, keras.Layer) else []


def build(layers: list[keras.Layer]) -> None:
    """keras-hub builds a preprocessor at its first call, and a shallow copy cannot build itself."""
    for layer in reversed(layers):
        if not layer.built:  # One that needs its input's shape is left for that call.
            with contextlib.suppress(TypeError, ValueError, AttributeError), silenced():
                layer.build(None)


def mark_preprocessed(x: Nest) -> Nest:
    return {_MARK: x}


def is_marked(x: Nest) -> bool:
    return isinstance(x, Mapping) and _MARK in x


def unmark_preprocessed(x: Nest) -> Nest:
    return x[_MARK] if is_marked(x) else x


def batch_for(model: keras.Layer, rows: Rows, *, training: bool) -> Rows:
    """What the model's `call` and its loss take, from a batch whose inputs are raw or marked."""
    is_raw = has_preprocessor(model) and not is_marked(rows.x)
    return (
        run(model, rows, training=training)
        if is_raw
        else rows._replace(x=unmark_preprocessed(rows.x))
    )


def inputs_for(model: keras.Layer, x: Nest, *, training: bool) -> Nest:
    return batch_for(model, Rows(x), training=training).x


def run(model: keras.Layer, raw: Rows, *, training: bool) -> Rows:
    """On arrays or tensors. Layers that augment the data act only in training."""
    with keras_internals.in_mode(training=training):
        found = model.preprocess_samples(keras.tree.map_structure(_as_taken, raw.x), *raw[1:])
    return Rows(*keras.utils.unpack_x_y_sample_weight(found))


def holds_text(x: Nest) -> bool:
    return any(map(_is_text, arrays.leaves(x)))


def _as_taken(part: Any) -> Any:
    """A column of texts, as pandas gives, is a text for each example."""
    if part is None or not _is_text(part):
        return part
    part = part[:, 0] if tuple(part.shape[1:]) == (1,) else part
    if not isinstance(part, np.ndarray):
        return part
    decode = np.vectorize(lambda text: text.decode() if isinstance(text, bytes) else text, "O")
    return decode(part).tolist()


def _is_text(part: Any) -> bool:
    if isinstance(part, np.ndarray):
        return part.dtype.kind in "OSU"
    return ops.is_tensor(part) and ops.dtype_of(part) == "string"
