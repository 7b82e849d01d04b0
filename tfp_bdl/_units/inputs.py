"""Which columns of a model's inputs to standardise, and which stay too far from unit scale.

A shared layer, a sum, or the steps of a sequence bring several columns to one input channel of a
layer. Its weights can make up for one shift and scale there, and not for several. So such columns
form a group, which is standardised as one.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from tfp_bdl._base import Nest
from tfp_bdl._data import ENCODED, Rows, Scaling, column_scaling, keeps_float64, streams
from tfp_bdl._keras import keras_internals
from tfp_bdl._units import probing, wrapper

# Past these sizes, a prior and initial weights near 1 cannot fit the data.
LARGEST, SMALLEST = 30.0, 0.01
_COARSEST_SPACING = 0.01  # Of float32 at a column's values, as a share of their deviation.
_CURE = (
    "Standardise them: subtract the training mean, and divide by the deviation. Or give a `prior` "
    "that suits them."
)
_MOST_NUMBERS = 2**24  # Of one input, to take its statistics on.
_NEEDS_UNITS = "They cannot be standardised, since the model also reads them in other ways."


class Problem(NamedTuple):
    """Data that stays far from unit scale.

    It `is_by_choice` if the user gave the prior or the weights, and so chose the scale.
    """

    text: str
    is_by_choice: bool
    cure: str = _CURE


def too_far(subject: str, size: float, obstacle: str, is_by_choice: bool) -> Problem:
    """`obstacle` says why the data was not standardised, if that was not by choice."""
    text = (
        f"{subject} are far from unit scale, at a size of about {size:.3g}, so a prior and "
        "initial weights near 1 do not suit them."
    )
    return Problem(text if is_by_choice else f"{text} {obstacle}", is_by_choice)


def is_too_fine(shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For each column, whether float32 would round away much of how it varies."""
    spacing = np.spacing(np.abs(shift).astype(np.float32))
    return (spacing > _COARSEST_SPACING * scale) & (not keeps_float64())


def too_fine(subject: str) -> Problem:
    text = f"{subject} vary too little, for their size, to be told apart in float32."
    return Problem(text, False, "Subtract their training mean, or any round number near it.")


class _Input(NamedTuple):
    """The input at position `leaf`. Its `table` lacks the steps that `padding` marks."""

    leaf: int
    table: np.ndarray
    padding: float | None
    scaling: Scaling


@dataclasses.dataclass(frozen=True, eq=False)
class _Column:
    """One column of an input, with the `shift` and `scale` that it would have by itself.

    Attributes:
        channels: The channels that get its values unchanged.
        is_by_choice: Whether the user's prior or weights require its units.
        can_scale: Whether nothing requires its units.
    """

    key: str
    index: int
    values: np.ndarray
    shift: float
    scale: float
    channels: frozenset[probing.Channel]
    is_by_choice: bool
    can_scale: bool


class _Group:
    """Columns that meet the same weights. Unless all can be scaled, none is."""

    def __init__(self, columns: Sequence[_Column]) -> None:
        self.columns = columns
        self.channels = {channel for column in columns for channel in column.channels}
        self.shift, self.scale = 0.0, 1.0
        self.is_pooled = len({(column.shift, column.scale) for column in columns}) > 1
        if all(column.can_scale for column in columns):
            found = Scaling(np.array([columns[0].shift]), np.array([columns[0].scale]))
            if self.is_pooled:
                found = column_scaling(np.concatenate([c.values for c in columns])[:, None])
            may_shift = all(probing.has_bias(layer) for layer, _ in self.channels)
            [self.shift], [self.scale] = found.only(found.changes, np.array([may_shift]))

    @property
    def is_scaled(self) -> bool:
        return (self.shift, self.scale) != (0, 1)


class InputUnits:
    """Chooses the units of a model's inputs.

    Columns that are near unit scale already are left alone, and the model is then not run.

    Attributes:
        scalings: For `Units.inputs`.
        problems: The inputs that stay far from unit scale.
    """

    def __init__(self, model: keras.Layer, batches: Sequence[Rows], *, may_scale: bool) -> None:
        self._model, self._batches, self._may_scale = model, batches, may_scale
        self.scalings: dict[str, dict[str, Any]] = {}
        self.problems: list[Problem] = []
        self._groups: list[_Group] = []
        self._inputs: dict[str, _Input] = {}
        has_large_columns = False
        is_joined = any(map(streams.is_joined, batches))
        for leaf, key in enumerate(wrapper.input_keys(model, batches[0].x)):
            table, padding = _table_of(model, [keras.tree.flatten(e.x)[leaf] for e in batches])
            if table.size and key != ENCODED:  # A raw table's schema has scaled it.
                found = column_scaling(table)
                has_large_columns |= bool(np.hypot(*found).max() > LARGEST)
                # Integers may be indices, and one joined batch's are out of range in another.
                if not (is_joined and table.dtype.kind in "iu"):
                    self._inputs[key] = _Input(leaf, table, padding, found)
        if any(each.scaling.changes.any() for each in self._inputs.values()):
            self._standardize()
            self._check_sizes()
            self._check_precision()
        if has_large_columns and not self.problems:
            self._check_first_layer()

    def first_rows(self) -> Nest:
        """The first few inputs, as the network gets them."""
        rows = wrapper.standardized(self._model, self._raw_rows, self.scalings)
        return keras.tree.map_structure(lambda x: None if x is None else np.asarray(x), rows)

    @functools.cached_property
    def _raw_rows(self) -> Nest:
        return probing.first_rows(self._batches)

    def _standardize(self) -> None:
        columns = self._columns(that_change=True)
        if self._try_scaling(_grouped(columns)):
            # A column that is near unit scale may share its weights with one that is not.
            failed = self._try_scaling(_grouped(columns + self._columns(that_change=False)))
            for group in failed:
                group.shift, group.scale = 0.0, 1.0
            self._set_scalings(self._groups)

    def _try_scaling(self, found: list[_Group]) -> list[_Group]:
        """Scales the groups, and returns those for which that changes what the model computes."""
        self._set_scalings(found)
        if not self.scalings:
            return []
        paddings = {each.padding for each in self._inputs.values() if each.padding is not None}
        received = probing.layer_inputs(self._model, self._raw_rows, self.first_rows())
        return _not_absorbed(found, received, paddings)

    def _set_scalings(self, found: list[_Group]) -> None:
        self._groups, self.scalings = found, {}
        for group in (group for group in found if group.is_scaled):
            for column in group.columns:
                if column.key not in self.scalings:
                    _, table, padding, _ = self._inputs[column.key]
                    same = Scaling(np.zeros(table.shape[1]), np.ones(table.shape[1]))
                    self.scalings[column.key] = same.as_json() | {"padding": padding}
                self.scalings[column.key]["shift"][column.index] = float(group.shift)
                self.scalings[column.key]["scale"][column.index] = float(group.scale)

    def _columns(self, *, that_change: bool) -> list[_Column]:
        """The columns that are far from unit scale by themselves, or else the others."""
        columns, example = [], probing.example_of(self._batches[0])
        for key, (leaf, table, _, found) in self._inputs.items():
            takes_floats = not _is_declared_as_integers(self._model, key)
            indices = np.flatnonzero((found.changes == that_change) & (takes_floats or that_change))
            uses = probing.column_uses(self._model, example, leaf, *_probe_values(table), indices)
            layers = {layer for use in uses for layer, _ in use.channels}
            may_rescale = {layer: self._may_rescale(layer) for layer in layers}
            for index, (channels, has_other_uses) in zip(indices.tolist(), uses, strict=True):
                is_by_choice = not all(may_rescale[layer] for layer, _ in channels)
                can_scale = bool(channels) and takes_floats and not (has_other_uses or is_by_choice)
                own = table[:, index], found.shift[index], found.scale[index], frozenset(channels)
                columns.append(_Column(key, index, *own, is_by_choice, can_scale))
        return columns

    def _check_sizes(self) -> None:
        """A column is judged by what a layer gets, since a difference may be near unit scale."""
        suspects = [
            column
            for group in self._groups
            for column in group.columns
            if group.is_pooled or not group.is_scaled
            if np.hypot(column.shift, column.scale) > LARGEST or column.scale < SMALLEST
            if any(_depends_on_scale(layer) for layer, _ in column.channels)
        ]
        if not suspects:
            return
        received = probing.layer_inputs(self._model, self._raw_rows, self.first_rows()).of_affine
        is_untrained = functools.cache(probing.is_untrained)
        far: dict[tuple[str, bool], dict[int, float]] = {}
        for column in suspects:
            for layer, index in (each for each in column.channels if _depends_on_scale(each[0])):
                values = received[layer][1][:, index] if layer in received else column.values
                if not np.ptp(values) and column.key not in self.scalings:
                    values = column.values  # It is sparse, and these rows miss its other values.
                size, spread = np.sqrt(np.mean(np.square(values, dtype=float))), values.std()
                # A trained layer's inputs, such as a backbone's features, may well be tiny.
                is_tiny = 0 < spread < SMALLEST and is_untrained(layer)
                if size > LARGEST or is_tiny:
                    sizes = far.setdefault((column.key, column.is_by_choice), {})
                    sizes[column.index] = size if size > LARGEST else spread
        for (key, is_by_choice), sizes in far.items():
            subject = _subject(key, sorted(sizes))
            self.problems.append(too_far(subject, max(sizes.values()), _NEEDS_UNITS, is_by_choice))

    def _check_precision(self) -> None:
        """The features become float32 before they are shifted."""
        for key, found in self.scalings.items():
            table = self._inputs[key].table
            is_fine = is_too_fine(np.array(found["shift"]), np.array(found["scale"]))
            columns = np.flatnonzero(is_fine)
            columns = columns[(table[:, columns].astype(np.float32) != table[:, columns]).any(0)]
            if varied := [index for index in columns.tolist() if np.ptp(table[:, index])]:
                self.problems.append(too_fine(_subject(key, varied)))

    def _check_first_layer(self) -> None:
        """Large columns can also reach the first layer indirectly, as through a sum or a power."""
        if (found := probing.first_reader(self._model, self.first_rows())) is None:
            return
        layer, received = found
        if _depends_on_scale(layer) and (size := np.sqrt(np.mean(received**2))) > LARGEST:
            subject = f"The features that reach the layer {layer.name!r}"
            self.problems.append(too_far(subject, size, _NEEDS_UNITS, not self._may_rescale(layer)))

    def _may_rescale(self, layer: keras.Layer) -> bool:
        """Trained or frozen weights need the units that they were made for."""
        return self._may_scale and layer.trainable and probing.is_untrained(layer)


def _grouped(columns: Sequence[_Column]) -> list[_Group]:
    sets = DisjointSet(range(len(columns)))
    first: dict[probing.Channel, int] = {}
    for number, column in enumerate(columns):
        for channel in column.channels:
            sets.merge(number, first.setdefault(channel, number))
    return [_Group([columns[number] for number in sorted(each)]) for each in sets.subsets()]


def _not_absorbed(
    groups: Sequence[_Group], received: probing.LayerInputs, paddings: Collection[float]
) -> list[_Group]:
    """The scaled groups for which no change of the weights would restore the user's function."""
    scaled = [group for group in groups if group.is_scaled]
    owners = {channel: group for group in scaled for channel in group.channels}
    if received.differ_elsewhere:
        return scaled
    found: dict[_Group, None] = {}
    for layer, (raw, new) in received.of_affine.items():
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


def _subject(key: str, columns: list[int]) -> str:
    features = "the features" if key == "0" else f"the features {key!r}"
    return f"The columns {columns[:8]} of {features}"


def _depends_on_scale(layer: keras.Layer) -> bool:
    normalizers = keras.layers.BatchNormalization | keras.layers.LayerNormalization
    return probing.is_affine(layer) and layer.trainable and not isinstance(layer, normalizers)


def _probe_values(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two values of each column. A constant is paired with its half, or 0 with 1: a valid id."""
    low, high = table.min(axis=0).astype(np.float64), table.max(axis=0).astype(np.float64)
    other = np.where(high > low, high, np.where(low == 0, 1, np.trunc(low / 2)))
    return np.minimum(low, other), np.maximum(low, other)


def _table_of(model: keras.Layer, parts: list[Any]) -> tuple[np.ndarray, float | None]:
    """An input as `[rows, columns]` without its padded steps, and the value that marks those."""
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
