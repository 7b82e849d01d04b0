"""Which columns of a model's inputs to standardise."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from tfp_bdl._base import Nest
from tfp_bdl._data import Rows, Scaling, column_scaling, streams
from tfp_bdl._keras import keras_internals
from tfp_bdl._units import probing, wrapper
from tfp_bdl._units.wrapper import LARGEST, SMALLEST, Problem, too_far

# MERGED groups:
# Columns that meet the same weights, and so must share one shift and scale.
#
# A shared layer, a sum, or the steps of a sequence bring several columns to one input channel of a
# layer. Its weights can make up for one shift and scale there, and not for several.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One column of an input, with the `shift` and `scale` that it would have by itself.

    Attributes:
        channels: Those that get its values unchanged.
        is_by_choice: Whether the user's prior or weights hold it in its units.
        is_free: Whether nothing does.
    """

    key: str
    index: int
    values: np.ndarray
    shift: float
    scale: float
    channels: frozenset[probing.Channel]
    is_by_choice: bool
    is_free: bool


class Group:
    """Its `shift` and `scale` are 0 and 1 unless all its columns are free."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns
        self.channels = {channel for column in columns for channel in column.channels}
        self.shift, self.scale = 0.0, 1.0
        self.is_pooled = len({(column.shift, column.scale) for column in columns}) > 1
        if all(column.is_free for column in columns):
            found = Scaling(np.array([columns[0].shift]), np.array([columns[0].scale]))
            if self.is_pooled:
                found = column_scaling(np.concatenate([c.values for c in columns])[:, None])
            may_shift = all(probing.has_bias(layer) for layer, _ in self.channels)
            [self.shift], [self.scale] = found.only(found.changes, np.array([may_shift]))

    @property
    def is_scaled(self) -> bool:
        return (self.shift, self.scale) != (0, 1)


def of_columns(columns: Sequence[Column]) -> list[Group]:
    sets = DisjointSet(range(len(columns)))
    first: dict[probing.Channel, int] = {}
    for number, column in enumerate(columns):
        for channel in column.channels:
            sets.merge(number, first.setdefault(channel, number))
    return [Group([columns[number] for number in sorted(each)]) for each in sets.subsets()]


def not_absorbed(
    groups: Sequence[Group], arrivals: probing.Arrivals, paddings: Collection[float]
) -> list[Group]:
    """The scaled groups for which no change of the weights would restore the user's function."""
    scaled = [group for group in groups if group.is_scaled]
    owners = {channel: group for group in scaled for channel in group.channels}
    if arrivals.has_others:
        return scaled
    found: dict[Group, None] = {}
    for layer, (raw, new) in arrivals.inputs.items():
        for index in np.flatnonzero(~np.isclose(raw, new, 1e-5, 0, equal_nan=True).all(axis=0)):
            if (group := owners.get((layer, int(index)))) is None:
                return scaled
            is_padding = (raw[:, index] == new[:, index]) & np.isin(raw[:, index], [0, *paddings])
            kept = np.isfinite(raw[:, index]) & ~is_padding
            if not _differ_by_a_constant(layer, raw[kept, index], group.scale * new[kept, index]):
                found[group] = None
    return list(found)


def _differ_by_a_constant(layer: keras.Layer, raw: np.ndarray, rescaled: np.ndarray) -> bool:
    if not len(raw):
        return True
    rounding = 4 * probing.rounding_of(layer) * np.abs([raw, rescaled]).max()
    return bool(np.ptp(raw - rescaled) <= 1e-3 * np.ptp(raw) + rounding)


# MERGED inputs


_MOST_NUMBERS = 2**24  # Of one input, to take its statistics on.
_NEEDS_UNITS = "They cannot be standardised, since the model also reads them in other ways."


class _Input(NamedTuple):
    """Its `table` lacks the steps that `padding` marks; `leaf` is its position in the nest."""

    leaf: int
    table: np.ndarray
    padding: float | None
    found: Scaling


class InputUnits:
    """Columns that are near unit scale already are left alone, and the model is then not run.

    Attributes:
        scalings: For `Units.inputs`.
        example: The inputs of `probing.first_rows`, as the network gets them.
    """

    def __init__(self, model: keras.Layer, batches: Sequence[Rows], *, may_scale: bool) -> None:
        self._model, self._may_scale = model, may_scale
        self._one, self._raw = probing.example_of(batches[0]), probing.first_rows(batches)
        self.problems: list[Problem] = []
        self._inputs, has_large_columns = {}, False
        is_joined = any(map(streams.is_joined, batches))
        for leaf, key in enumerate(wrapper.input_keys(model, self._one)):
            table, padding = _table_of(model, [keras.tree.flatten(e.x)[leaf] for e in batches])
            if table.size:
                found = column_scaling(table)
                has_large_columns |= bool(np.hypot(*found).max() > LARGEST)
                # Integers may be indices, and one joined batch's are out of range in another.
                if not (is_joined and table.dtype.kind in "iu"):
                    self._inputs[key] = _Input(leaf, table, padding, found)
        self._standardize()
        self._check_sizes()
        self._check_precision()
        if has_large_columns and not self.problems:
            self._check_first_layer()

    def _standardize(self) -> None:
        columns = self._columns(that_change=True)
        if self._try(of_columns(columns)):
            # A column that is near unit scale may share its weights with one that is not.
            failed = self._try(of_columns(columns + self._columns(that_change=False)))
            for group in failed:
                group.shift, group.scale = 0.0, 1.0
            self._apply(self._groups)

    def _try(self, found: list[Group]) -> list[Group]:
        """Returns those whose scaling changes what the model can compute."""
        self._apply(found)
        if not self.scalings:
            return []
        paddings = {each.padding for each in self._inputs.values() if each.padding is not None}
        arrivals = probing.arrivals(self._model, self._raw, self.example)
        return not_absorbed(found, arrivals, paddings)

    def _apply(self, found: list[Group]) -> None:
        self._groups = found
        self.scalings: dict[str, dict[str, Any]] = {}
        for group in (group for group in found if group.is_scaled):
            for column in group.columns:
                if column.key not in self.scalings:
                    _, table, padding, _ = self._inputs[column.key]
                    same = Scaling(np.zeros(table.shape[1]), np.ones(table.shape[1]))
                    self.scalings[column.key] = same.as_json() | {"padding": padding}
                self.scalings[column.key]["shift"][column.index] = float(group.shift)
                self.scalings[column.key]["scale"][column.index] = float(group.scale)
        self.example = _as_arrays(wrapper.standardized(self._model, self._raw, self.scalings))

    def _columns(self, *, that_change: bool) -> list[Column]:
        columns = []
        for key, (leaf, table, _, found) in self._inputs.items():
            takes_floats = not _is_declared_as_integers(self._model, key)
            indices = np.flatnonzero((found.changes == that_change) & (takes_floats or that_change))
            uses = probing.uses(self._model, self._one, leaf, *_ends_of(table), indices)
            layers = {layer for use in uses for layer, _ in use.channels}
            is_ours = {layer: self._is_ours(layer) for layer in layers}
            for index, (channels, has_others) in zip(indices.tolist(), uses, strict=True):
                is_by_choice = not all(is_ours[layer] for layer, _ in channels)
                is_free = bool(channels) and takes_floats and not (has_others or is_by_choice)
                own = table[:, index], found.shift[index], found.scale[index], frozenset(channels)
                columns.append(Column(key, index, *own, is_by_choice, is_free))
        return columns

    def _check_sizes(self) -> None:
        """A column is judged by what a layer gets, since a difference may be near unit scale."""
        doubtful = [
            column
            for group in self._groups
            for column in group.columns
            if group.is_pooled or not group.is_scaled
            if np.hypot(column.shift, column.scale) > LARGEST or column.scale < SMALLEST
            if any(_minds_the_scale(layer) for layer, _ in column.channels)
        ]
        if not doubtful:
            return
        received = probing.arrivals(self._model, self._raw, self.example).inputs
        is_untrained = functools.cache(probing.is_untrained)
        stuck: dict[tuple[str, bool], dict[int, float]] = {}
        for column in doubtful:
            for layer, index in (each for each in column.channels if _minds_the_scale(each[0])):
                values = received[layer][1][:, index] if layer in received else column.values
                if not np.ptp(values) and column.key not in self.scalings:
                    values = column.values  # It is sparse, and these rows miss its other values.
                size, spread = np.sqrt(np.mean(np.square(values, dtype=float))), values.std()
                # A trained layer's inputs, such as a backbone's features, may well be tiny.
                is_tiny = 0 < spread < SMALLEST and is_untrained(layer)
                if size > LARGEST or is_tiny:
                    sizes = stuck.setdefault((column.key, column.is_by_choice), {})
                    sizes[column.index] = size if size > LARGEST else spread
        for (key, is_by_choice), sizes in stuck.items():
            subject = _subject(key, sorted(sizes))
            self.problems.append(too_far(subject, max(sizes.values()), _NEEDS_UNITS, is_by_choice))

    def _check_precision(self) -> None:
        """The features become float32 before they are shifted."""
        for key, found in self.scalings.items():
            table = self._inputs[key].table
            is_fine = wrapper.is_too_fine(np.array(found["shift"]), np.array(found["scale"]))
            columns = np.flatnonzero(is_fine)
            columns = columns[(table[:, columns].astype(np.float32) != table[:, columns]).any(0)]
            if varied := [index for index in columns.tolist() if np.ptp(table[:, index])]:
                self.problems.append(wrapper.too_fine(_subject(key, varied)))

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


def _subject(key: str, columns: list[int]) -> str:
    return f"The columns {columns[:8]} of the features" + f" {key!r}" * (key != "0")


def _minds_the_scale(layer: keras.Layer) -> bool:
    normalizes = isinstance(
        layer, keras.layers.BatchNormalization | keras.layers.LayerNormalization
    )
    return probing.is_affine(layer) and layer.trainable and not normalizes


def _ends_of(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two values of each column. A constant's other is its half, or 1 for 0: still a valid id."""
    low, high = table.min(axis=0).astype(np.float64), table.max(axis=0).astype(np.float64)
    other = np.where(high > low, high, np.where(low == 0, 1, np.trunc(low / 2)))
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
