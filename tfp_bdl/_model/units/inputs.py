"""Which columns of a model's inputs to standardise."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import keras_internals
from tfp_bdl._base.types import Nest
from tfp_bdl._data import scaling, streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model.units import probing, wrapper
from tfp_bdl._model.units.problems import LARGEST, Problem, too_far

_MOST_NUMBERS = 2**24  # Of one input, to take its statistics on.
_NEEDS_UNITS = "They cannot be standardised, since the model also reads them in other ways."


class InputUnits:
    """Columns that are near unit scale already are left alone, and the model is then not run.

    Attributes:
        scalings: For `Units.inputs`.
        example: Some inputs as the network gets them.
    """

    def __init__(self, model: keras.Layer, batches: Sequence[Rows], *, may_scale: bool) -> None:
        self._model, self._may_scale = model, may_scale
        self.scalings: dict[str, dict[str, Any]] = {}
        self.problems: list[Problem] = []
        self.example, self._has_large_columns = probing.example_of(batches[0]), False
        self._is_joined = any(map(streams.is_joined, batches))
        for leaf, key in enumerate(wrapper.input_keys(model, self.example)):
            self._add(leaf, key, [keras.tree.flatten(rows.x)[leaf] for rows in batches])
        self.example = _as_arrays(wrapper.standardized(model, self.example, self.scalings))
        if self._has_large_columns and not self.problems:
            self._check_first_layer()

    def _add(self, leaf: int, key: str, parts: list[Any]) -> None:
        table, padding = _table_of(self._model, parts)
        if not table.size or not (found := scaling.of_columns(table)).changes.any():
            return
        columns, sizes = np.flatnonzero(found.changes), np.hypot(found.shift, found.scale)
        if self._is_joined and table.dtype.kind in "iu":
            # They may be indices, and those of one batch are out of range in another.
            self._has_large_columns |= bool(sizes.max() > LARGEST)
            return
        uses = probing.uses(self._model, self.example, leaf, *_ends_of(table), columns)
        layers = {layer for use in uses for layer in use.layers}
        is_ours = {layer: self._is_ours(layer) for layer in layers}
        takes_floats = not _is_declared_as_integers(self._model, key)
        is_scaled, may_shift = np.zeros((2, len(sizes)), bool)
        stuck: dict[bool, list[int]] = {}
        for column, (readers, has_others) in zip(columns.tolist(), uses, strict=True):
            is_by_choice = not all(map(is_ours.get, readers))
            is_scaled[column] = bool(readers) and takes_floats and not (has_others or is_by_choice)
            may_shift[column] = all(map(probing.has_bias, readers))
            if sizes[column] > LARGEST and not is_scaled[column]:
                self._has_large_columns = True
                if any(map(_minds_the_scale, readers)):
                    stuck.setdefault(is_by_choice, []).append(column)
        if is_scaled.any():
            self.scalings[key] = found.only(is_scaled, may_shift).as_json() | {"padding": padding}
        for is_by_choice, some in stuck.items():
            subject = f"The columns {some[:8]} of the features" + f" {key!r}" * (key != "0")
            self.problems.append(too_far(subject, sizes[some].max(), _NEEDS_UNITS, is_by_choice))

    def _check_first_layer(self) -> None:
        """Large columns can also reach it through a sum, say, or a power."""
        if (found := probing.first_reader(self._model, self.example)) is None:
            return
        layer, received = found
        if _minds_the_scale(layer) and (size := np.sqrt(np.mean(received**2))) > LARGEST:
            subject = f"The features that reach the layer {layer.name!r}"
            self.problems.append(too_far(subject, size, _NEEDS_UNITS, not self._is_ours(layer)))

    def _is_ours(self, layer: keras.Layer) -> bool:
        """Trained or frozen weights go with the units that they have."""
        return self._may_scale and layer.trainable and probing.is_untrained(layer)


def _minds_the_scale(layer: keras.Layer) -> bool:
    normalizes = isinstance(
        layer, keras.layers.BatchNormalization | keras.layers.LayerNormalization
    )
    return probing.is_affine(layer) and layer.trainable and not normalizes


def _ends_of(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two values of each column. A constant's other is its half, which is a valid id if it is."""
    low, high = table.min(axis=0).astype(np.float64), table.max(axis=0).astype(np.float64)
    other = np.where(high > low, high, low // 2)
    return np.minimum(low, other), np.maximum(low, other)


def _as_arrays(x: Nest) -> Nest:
    return keras.tree.map_structure(lambda leaf: leaf if leaf is None else np.asarray(leaf), x)


def _table_of(model: keras.Layer, parts: list[Any]) -> tuple[np.ndarray, float | None]:
    """An input's rows of columns without its padding, and the value that marks that."""
    if parts[0] is None or parts[0].dtype.kind not in "fiu":
        return np.zeros((0, 0)), None
    parts = parts[: _MOST_NUMBERS // max(parts[0].size, 1) + 1]
    width = parts[0].shape[-1] if parts[0].ndim > 1 else 1
    if any(part.ndim > 1 and part.shape[-1] != width for part in parts):
        width = 1  # Sequences of single numbers, padded batch by batch.
    table = np.concatenate([part.reshape(-1, width) for part in parts])
    for layer in keras_internals.all_layers(model):
        if isinstance(layer, keras.layers.Masking) and parts[0].ndim > 2:
            return table[(table != layer.mask_value).any(axis=1)], float(layer.mask_value)
    return table, None


def _is_declared_as_integers(model: keras.Layer, key: str) -> bool:
    """Keras would round a standardised input to the integers that the model declares."""
    declared = getattr(model, "inputs", None) or []
    keys = wrapper.input_keys(model, model.input) if isinstance(model, keras.Function) else ["0"]
    return any(k == key and "float" not in t.dtype for k, t in zip(keys, declared, strict=False))
