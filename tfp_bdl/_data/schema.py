"""What a table's columns were in training, and how any later table becomes a model's input.

That input is a matrix with three blocks of columns: the scaled numbers, with 0 for a missing one; a
flag for each, which is 1 where it is missing; and the position of each level.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._data.scaling import is_binary
from tfp_bdl._data.tables import MISSING_LEVEL, Kind, Values, array_names, read_table

ENCODED = "tfp_bdl_table"  # The one key of a model's input. It keeps a table from being read twice.
MOST_LEVELS = 10_000

_ROWS_AT_A_TIME = 2**14
_DAY = 86_400.0
# A date also gives its place in the day, the week and the year: each one's seconds, and its start.
_CYCLES = {"day": (_DAY, 0.0), "week": (7 * _DAY, 4 * _DAY), "year": (365.2425 * _DAY, 0.0)}
_LEAST_SECONDS, _MOST_SECONDS = 1e8, 1e11  # Any other number for a date is not in seconds.
_FINEST_IN_FLOAT32 = 1e-3  # The least spread, as a share of the centre.
_QUARTILES_OF_A_NORMAL = 1.349
_LARGEST = 1e15  # A scaled number's square is still finite in float32.


class Column(NamedTuple):
    """A column of the raw table.

    Attributes:
        dtype: That of its input in a served model. Numbers are rounded to it when they are read.
        levels: Those seen in training. Any other has the position after the last.
        has_zone: Whether its dates had a time zone.
    """

    name: str
    kind: Kind
    dtype: str
    levels: tuple[str, ...] = ()
    has_zone: bool = False


class Number(NamedTuple):
    """A number that the model takes: a column's value, or a date's place in one of `_CYCLES`."""

    column: str
    cycle: str | None
    centre: float
    scale: float
    may_be_missing: bool


@dataclasses.dataclass(frozen=True)
class Schema:
    """Reads tables as the training table was read.

    Attributes:
        columns: In the training table's order, by which an array is read.
        numbers: In the model's order.
        categories: The names of the columns of levels, in the model's order.
        is_array: Whether the training table was an array of numbers.
    """

    columns: Sequence[Column]
    numbers: Sequence[Number]
    categories: Sequence[str]
    is_array: bool

    @classmethod
    def of(cls, table: Mapping[str, Values], *, is_array: bool, for_default_network: bool) -> Self:
        """The default network takes robustly scaled columns, in an order that their values set.

        Any other takes standardised ones, in the table's order.
        """
        columns = [_column(name, values) for name, values in table.items()]
        if is_array := is_array and all(each.kind == "number" for each in columns):
            widest = max(each.dtype for each in columns)
            columns = [each._replace(dtype=widest) for each in columns]
        seen = {each.name: np.sort(_as_read(each, table[each.name])) for each in columns}
        ordered = columns
        if for_default_network:
            digests = {name: hashlib.sha256(each.data).digest() for name, each in seen.items()}
            ordered = sorted(columns, key=lambda each: (digests[each.name], each.name))
        numbers = [
            number
            for each in ordered
            if each.kind != "level"
            for number in _numbers(each, seen[each.name], is_robust=for_default_network)
        ]
        categories = [each.name for each in ordered if each.kind == "level"]
        if not numbers and not categories:
            raise ValueError("The table must hold some value. Received: only missing ones")
        return cls(columns, numbers, categories, is_array)

    @classmethod
    def of_scaled_numbers(cls, names: Any, centres: np.ndarray, scales: np.ndarray) -> Self:
        """For a table whose scaling is known. `names` is None for an array."""
        labels = array_names(len(centres)) if names is None else list(names)
        triples = zip(labels, centres.tolist(), scales.tolist(), strict=True)
        numbers = [Number(name, None, centre, scale, False) for name, centre, scale in triples]
        return cls(
            [Column(each, "number", "float64") for each in labels], numbers, [], names is None
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        columns = [Column(**{**e, "levels": tuple(e["levels"])}) for e in stored["columns"]]
        numbers = [Number(**each) for each in stored["numbers"]]
        return cls(columns, numbers, list(stored["categories"]), stored["is_array"])

    def as_json(self) -> dict[str, Any]:
        columns = [each._asdict() | {"levels": list(each.levels)} for each in self.columns]
        numbers = [each._asdict() for each in self.numbers]
        plain = {"categories": list(self.categories), "is_array": self.is_array}
        return {"columns": columns, "numbers": numbers} | plain

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.columns]

    @property
    def width(self) -> int:
        return 2 * len(self.numbers) + len(self.categories)

    @property
    def level_counts(self) -> list[int]:
        """For each of `categories`, with one for the levels that training did not have."""
        counts = {each.name: len(each.levels) + 1 for each in self.columns}
        return [counts[name] for name in self.categories]

    def read(self, data: Any) -> dict[str, np.ndarray]:
        """A model's input, from a raw table."""
        if isinstance(data, Mapping) and ENCODED in data:
            return dict(data)
        return self.read_values(read_table(data, {each.name: each.kind for each in self.columns}))

    def read_values(self, table: Mapping[str, Values]) -> dict[str, np.ndarray]:
        used = self.used_columns()
        values = {each.name: _as_read(each, table[each.name]) for each in used}
        for number in self.numbers:
            if not number.may_be_missing and np.isnan(values[number.column]).any():
                raise ValueError(
                    f"The column {number.column!r} must have no missing value, since it had none "
                    "in training, and so `model` has no input for one. Received: NaN"
                )
        matrix = np.empty((len(values[used[0].name]), self.width), keras.config.floatx())
        for start in range(0, len(matrix), _ROWS_AT_A_TIME):
            rows = slice(start, start + _ROWS_AT_A_TIME)
            with ops.in_numpy(), np.errstate(over="ignore"):
                matrix[rows] = self.encode({k: v[rows] for k, v in values.items()})[ENCODED]
        return {ENCODED: matrix}

    def used_columns(self) -> list[Column]:
        """All but those that were empty in training."""
        used = {*self.categories, *(number.column for number in self.numbers)}
        return [each for each in self.columns if each.name in used]

    def encode(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A model's input, from each column's numbers, seconds or positions of levels."""
        blocks = []
        if self.numbers:
            found = [_in_cycle(values[each.column], each.cycle) for each in self.numbers]
            widest = max(map(ops.dtype_of, found))
            numbers = ops.stack([ops.cast(each, widest) for each in found], 1)
            centres = ops.cast(np.array([each.centre for each in self.numbers]), widest)
            scales = ops.cast(np.array([each.scale for each in self.numbers]), widest)
            is_missing = ops.isnan(numbers)
            scaled = (ops.where(is_missing, centres, numbers) - centres) / scales
            blocks += [ops.clip(scaled, -_LARGEST, _LARGEST), is_missing]
        if self.categories:
            blocks.append(ops.stack([values[name] for name in self.categories], 1))
        return {ENCODED: ops.concatenate([ops.cast(e, keras.config.floatx()) for e in blocks], 1)}

    def split(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The three blocks of a model's input."""
        count = len(self.numbers)
        return matrix[:, :count], matrix[:, count : 2 * count], matrix[:, 2 * count :]

    def require_order(self, labels: list[str]) -> None:
        """For a frame that has become an array already."""
        if labels != self.names:
            raise ValueError(f"The columns must be {self.names}, in order. Received: {labels}")


def _column(name: str, values: Values) -> Column:
    if values.kind == "level":
        counts = np.bincount(values.array, minlength=len(values.levels))
        commonest = np.sort(np.argsort(-counts, kind="stable")[:MOST_LEVELS])
        return Column(
            name, "level", "string", tuple(values.levels[i] for i in commonest if counts[i])
        )
    present = np.sort(values.array[~values.is_missing])
    fits = values.kind == "number" and keras.config.floatx() != "float64" and _fits_float32(present)
    return Column(name, values.kind, "float32" if fits else "float64", has_zone=values.has_zone)


def _fits_float32(ordered: np.ndarray) -> bool:
    if not len(ordered):
        return True
    centre, scale = _robust_scaling(ordered)
    if scale < 1 / _LARGEST or np.abs(ordered[[0, -1]]).max() > _LARGEST:
        return False
    is_exact = np.abs(centre) < 2**20 and np.array_equal(ordered, ordered.astype(np.float32))
    return bool(is_exact or scale >= _FINEST_IN_FLOAT32 * abs(centre))


def _numbers(column: Column, ordered: np.ndarray, *, is_robust: bool) -> list[Number]:
    """`ordered` has the column's values, sorted, so that the rows' order changes no rounding."""
    present = ordered[~np.isnan(ordered)]
    if not len(present):
        return []
    may_be_missing = is_robust or len(present) < len(ordered)
    scaling, found = _robust_scaling if is_robust else _standard_scaling, []
    for cycle in (None, *_CYCLES) if column.kind == "date" else (None,):
        with ops.in_numpy():
            values = np.sort(_in_cycle(present, cycle))
        if cycle is None or (np.ptp(values) and np.ptp(present) > _CYCLES[cycle][0]):
            found.append(Number(column.name, cycle, *scaling(values), may_be_missing))
    return found


def _in_cycle(seconds: Tensor, cycle: str | None) -> Tensor:
    if cycle is None:
        return seconds
    length, start = _CYCLES[cycle]
    return seconds - start - length * ops.floor((seconds - start) / length)


def _standard_scaling(values: np.ndarray) -> tuple[float, float]:
    if is_binary(values):
        return 0.0, 1.0
    return float(values.mean()), float(values.std()) if np.ptp(values) else 1.0


def _robust_scaling(ordered: np.ndarray) -> tuple[float, float]:
    """The median, and a spread that neither outliers nor a common value mislead."""
    low, centre, high = np.quantile(ordered, [0.25, 0.5, 0.75], method="inverted_cdf")
    distances = np.abs(ordered[ordered != centre] - centre)
    if not len(distances):
        return float(centre), float(abs(centre)) or 1.0
    return float(centre), float(max((high - low) / _QUARTILES_OF_A_NORMAL, np.median(distances)))


def _as_read(column: Column, values: Values) -> np.ndarray:
    """The numbers or the seconds in float64, or else the positions of the levels."""
    if column.kind == "level":
        return _positions(column, values)
    if values.is_missing.all():
        return np.full(len(values.array), np.nan)
    if column.kind == "date" and values.kind == "date" and values.has_zone != column.has_zone:
        had = "a time zone" if column.has_zone else "no time zone"
        raise ValueError(
            f"The dates of the column {column.name!r} must have {had}, as in training."
        )
    are_seconds = (
        values.kind == "number" and _LEAST_SECONDS < np.nanmax(np.abs(values.array)) < _MOST_SECONDS
    )
    if values.kind != column.kind and not (column.kind == "date" and are_seconds):
        raise _kind_error(column, values)
    largest = np.finfo(column.dtype).max
    return np.clip(values.array, -largest, largest).astype(column.dtype).astype(np.float64)


def _positions(column: Column, values: Values) -> np.ndarray:
    known = {level: i for i, level in enumerate(column.levels)}
    # Codes that were text may have lost a leading zero on their way to being numbers.
    is_new = any(level not in known and level != MISSING_LEVEL for level in values.levels)
    if values.were_numbers and is_new and not all(map(_is_a_numbers_label, column.levels)):
        raise _kind_error(column, values)
    return np.array([known.get(level, len(known)) for level in values.levels])[values.array]


def _is_a_numbers_label(level: str) -> bool:
    digits = level.removeprefix("-").replace(".", "", 1)
    has_leading_zero = digits[1:] and level[0] == "0" and level[1] != "."
    return level == MISSING_LEVEL or (digits.isdigit() and not has_leading_zero)


def _kind_error(column: Column, values: Values) -> ValueError:
    held = {"number": "numbers", "date": "dates", "level": "text"}[column.kind]
    return ValueError(
        f"The column {column.name!r} must hold {held}, as it did in training. Received: "
        f"{values.example()!r}"
    )
