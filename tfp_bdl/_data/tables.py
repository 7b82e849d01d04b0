"""A raw table, from any data frame, a dict of columns or an array, as columns of three kinds."""

import datetime
import decimal
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from tfp_bdl._data.labels import are_default, as_text, labels_of

Kind: TypeAlias = Literal["number", "date", "level"]
MISSING_LEVEL = ""

_EPOCH = datetime.datetime(1970, 1, 1)
_SECOND = np.timedelta64(1, "s")
_NUMBERS = numbers.Real | np.bool_ | decimal.Decimal
_IN_SECONDS: list[tuple[Kind, Any]] = [
    ("date", datetime.date),
    ("number", datetime.time | datetime.timedelta),
]


class Values(NamedTuple):
    """One column's values.

    Attributes:
        array: Numbers, or a date's seconds since 1970, with NaN for a missing one; or positions in
            `levels`, where a missing value is `MISSING_LEVEL`.
        is_declared: Whether the column's dtype says that it holds categories.
        were_numbers: Whether the levels were given as numbers.
        has_zone: Whether the dates have a time zone. They are then in UTC.
    """

    kind: Kind
    array: np.ndarray
    levels: Sequence[str] = ()
    is_declared: bool = False
    were_numbers: bool = False
    has_zone: bool = False

    @property
    def is_missing(self) -> np.ndarray:
        if self.kind != "level":
            return np.isnan(self.array)
        return np.array([level == MISSING_LEVEL for level in self.levels], bool)[self.array]

    def example(self) -> Any:
        first = self.array[~self.is_missing][0]
        if self.kind == "date":
            return str(np.datetime64(int(first), "s"))
        return self.levels[first] if self.kind == "level" else float(first)

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(array=self.array[rows])


def _is_frame(data: Any) -> bool:
    return nw.dependencies.is_into_dataframe(data)


def has_names(data: Any) -> bool:
    return _is_dict(data) or _is_frame(data)


def read_table(data: Any, wanted: Mapping[str, Kind] | None = None) -> dict[str, Values]:
    """The columns by name. An array's are named `x0`, `x1` and so on.

    `wanted` has the columns of training. Other columns are then left unread, and a table without
    names is read by position.
    """
    columns = _named_columns(data, None if wanted is None else list(wanted))
    if missing := [name for name in wanted or () if name not in columns]:
        raise ValueError(
            f"The table lacks the columns {missing}, which it had in training. Received: the "
            f"columns {list(columns)}"
        )
    kinds: Mapping[str, Kind | None] = wanted or dict.fromkeys(columns)
    table = {name: _read_column(name, columns[name], kind) for name, kind in kinds.items()}
    lengths = {name: len(values.array) for name, values in table.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        raise ValueError(
            f"The table must have columns of one length, and not be empty. Received: {lengths}"
        )
    return table


def _named_columns(data: Any, wanted: Sequence[str] | None) -> dict[str, Any]:
    if _is_dict(data):
        return {as_text(name): column for name, column in data.items()}
    if _is_frame(data):
        names = labels_of(data)
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"Each column must have its own name. Received: several of {repeated}")
        columns = list(nw.from_native(data, eager_only=True).iter_columns())
        if wanted is None or set(wanted) & set(names) or not _either_is_unnamed(names, wanted):
            return dict(zip(names, columns, strict=True))
    else:
        array = np.array(data, object) if isinstance(data, list | tuple) else np.asanyarray(data)
        if array.ndim != 2:
            raise ValueError(
                "A table must be a data frame, a dict of columns or an array `[rows, columns]`. "
                f"Received: {type(data).__name__} of shape {array.shape}"
            )
        columns = list(array.T)
    if wanted is not None and len(wanted) != len(columns):
        raise ValueError(
            f"A table without names must have the columns {list(wanted)}, in that order. Received: "
            f"{len(columns)} columns"
        )
    return dict(zip(wanted or array_names(len(columns)), columns, strict=True))


def _is_dict(data: Any) -> bool:
    return isinstance(data, Mapping) and not sparse.issparse(data)


def array_names(count: int) -> list[str]:
    return [f"x{position}" for position in range(count)]


def _either_is_unnamed(given: list[str], wanted: Sequence[str]) -> bool:
    return are_default(given) or are_default([*wanted]) or [*wanted] == array_names(len(wanted))


def _read_column(name: str, column: Any, kind: Kind | None) -> Values:
    """`kind` is the column's in training, which outweighs its dtype. A mismatch is not refused."""
    series = nw.from_native(column, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        values = _of_series(name, series, kind)
    else:
        array = np.array(column, object) if isinstance(column, list) else np.asanyarray(column)
        if array.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"The column {name!r} must have one value a row. Received: shape {array.shape}"
            )
        is_present, array = ~np.ma.getmaskarray(array).ravel(), np.asarray(array).ravel()
        values = _with_gaps(_of_array(name, array[is_present], kind == "level"), is_present)
    if values.kind != "level" and (infinite := np.flatnonzero(np.isinf(values.array))).size:
        raise ValueError(
            f"The column {name!r} must be finite. Replace an infinite value by NaN, or by a large "
            f"number. Received: {values.array[infinite[0]]} in the row at position {infinite[0]}"
        )
    return values


def _of_series(name: str, series: Any, kind: Kind | None) -> Values:
    if has_zone := isinstance(series.dtype, nw.Datetime) and series.dtype.time_zone is not None:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    # Without its missing values, a nullable column converts to an array of its own type.
    is_present = ~series.is_null()
    present = series.filter(is_present).to_numpy()
    is_declared = kind is None and series.dtype in (nw.Categorical, nw.Enum)
    is_declared = is_declared and not _all_are(present, bool | np.bool_)
    values = _of_array(name, present, is_declared or kind == "level")
    values = values._replace(is_declared=is_declared, has_zone=has_zone or values.has_zone)
    return _with_gaps(values, is_present.to_numpy().astype(bool))


def _with_gaps(values: Values, is_present: np.ndarray) -> Values:
    """`values` are those of the rows `is_present`."""
    filler = values.levels.index(MISSING_LEVEL) if values.kind == "level" else np.nan
    array = np.full(len(is_present), filler)
    array[is_present] = values.array
    return values._replace(array=array)


def _of_array(name: str, array: np.ndarray, as_levels: bool) -> Values:
    if array.ndim > 1 or array.dtype.kind in "cV":
        raise _unreadable(name, array[:1])
    if as_levels or array.dtype.kind not in "biufmM":
        objects = list(array) if array.dtype.kind in "mM" else array.tolist()
        return _of_objects(name, objects, as_levels)
    if array.dtype.kind == "M":
        return Values("date", (array - np.datetime64(_EPOCH, "s")) / _SECOND)
    return Values("number", array / _SECOND if array.dtype.kind == "m" else array.astype(float))


def _of_objects(name: str, objects: list[Any], as_levels: bool) -> Values:
    seen: dict[Any, int] = {}
    try:
        positions = np.array([seen.setdefault(each, len(seen)) for each in objects], np.int64)
    except TypeError:
        nested = next(each for each in objects if not isinstance(each, Hashable))
        raise _unreadable(name, nested) from None
    distinct = list(map(_plain, seen))
    present = [each for each in distinct if each is not None]
    if not as_levels and _all_are(present, _NUMBERS):
        return Values("number", np.array(distinct, np.float64)[positions])
    for kind, types in () if as_levels else _IN_SECONDS:
        if _all_are(present, types):
            seconds = np.array([np.nan if each is None else _seconds(each) for each in distinct])
            has_zone = any(getattr(each, "tzinfo", None) for each in present)
            return Values(kind, seconds[positions], has_zone=has_zone)
    texts = list(map(_level_of, distinct))  # 1 and "1" are one level.
    levels = sorted({MISSING_LEVEL, *texts})
    place = {level: position for position, level in enumerate(levels)}
    array = np.array([place[text] for text in texts], np.int64)[positions]
    return Values("level", array, levels, were_numbers=_all_are(present, _NUMBERS))


def _plain(value: Any) -> Any:
    """None for a missing value, and Python's own type for a time of NumPy's or a pandas period."""
    differs = value != value  # As NaN and NaT do. pandas's NA will not say whether it does.
    if not isinstance(differs, bool | np.bool_) or differs:
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, str | bytes):
        return value or None
    return getattr(value, "start_time", value)


def _level_of(value: Any) -> str:
    if isinstance(value, float | np.floating) and not float(value).is_integer():
        return str(np.float32(value))  # The same in either precision.
    return MISSING_LEVEL if value is None else as_text(value)


def _seconds(value: datetime.date | datetime.time | datetime.timedelta) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(_EPOCH, value)
    elif not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()


def _all_are(values: Iterable[Any], types: Any) -> bool:
    return all(isinstance(each, types) for each in values)


def _unreadable(name: str, value: Any) -> TypeError:
    return TypeError(
        f"The column {name!r} must hold numbers, booleans, dates, durations or text, one in each "
        f"row. Received: {value!r}"
    )
