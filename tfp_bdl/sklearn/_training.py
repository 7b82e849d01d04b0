"""The training rows of an estimator: checked, weighted, encoded, and in an order of their own."""

import time
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils import check_array, check_consistent_length

from tfp_bdl._base import TensorLike
from tfp_bdl._data import ENCODED, Schema, Values, arrays, check_column, has_names, read_table

# Whole weights become repeated rows, up to this many in all, or twice the table's rows.
_MOST_REPEATED_ROWS = 50_000
_FAR_FROM_1 = 4.0


class Table(NamedTuple):
    """The raw columns, and which of their rows to train on.

    Attributes:
        rows: They leave out a row of weight 0, and may repeat one whose weight is a whole number,
            which makes the gradients less noisy.
        weights: For `rows`.
        given_at: When `fit` began to read it, by `time.monotonic`.
    """

    columns: dict[str, Values]
    is_array: bool
    rows: np.ndarray
    weights: np.ndarray | None
    given_at: float

    @classmethod
    def read(cls, X: Any, y: TensorLike, sample_weight: TensorLike) -> Self:
        given_at = time.monotonic()
        columns = read_table(checked_if_array(X))
        for name, values in columns.items():
            check_column(name, values, has_name=has_names(X))
        first = next(iter(columns.values())).array
        check_consistent_length(first, y)
        return cls(columns, not has_names(X), *_weighted_rows(len(first), sample_weight), given_at)


class Encoded(NamedTuple):
    """The arguments of `sample`. They do not depend on the order of the table's rows."""

    schema: Schema
    matrix: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def of(cls, table: Table, y: np.ndarray, *, for_default_network: bool) -> Self:
        """`y` has the targets of `table.rows`."""
        columns = {name: values.take(table.rows) for name, values in table.columns.items()}
        schema = Schema.of(
            columns, is_array=table.is_array, for_default_network=for_default_network
        )
        matrix = schema.read_values(columns)[ENCODED]
        order = _order_by_content(arrays.leaves([matrix, y, table.weights]))
        return cls(schema, *arrays.take((matrix, y, table.weights), order))


def checked_if_array(X: Any) -> Any:
    """With scikit-learn's own errors for a sparse, empty, complex or flat array."""
    if has_names(X) or np.ma.is_masked(X):
        return X
    dtype = object if isinstance(X, list | tuple) else None  # NumPy would turn numbers into text.
    return check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")


def _weighted_rows(count: int, sample_weight: TensorLike) -> tuple[np.ndarray, np.ndarray | None]:
    if sample_weight is None:
        return np.arange(count), None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(
            f"`sample_weight` must have the shape {(count,)}. Received: shape {weights.shape}"
        )
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            "`sample_weight` must not be negative, and not all its weights may be zero. Received: "
            f"weights from {weights.min()} to {weights.max()}"
        )
    if weights.sum() < 2:
        raise ValueError(
            "`sample_weight` says how many observations a row counts as, and must come to two or "
            f"more. Divide the weights by their mean. Received: a sum of {weights.sum():.3g}"
        )
    if not 1 / _FAR_FROM_1 <= (mean := weights[weights > 0].mean()) <= _FAR_FROM_1:
        raise ValueError(
            "`sample_weight` says how many observations a row counts as, which sets the "
            f"posterior's width, and its mean must be within a factor of {_FAR_FROM_1:g} of 1. "
            "Divide the weights by their mean or, if they are counts, repeat the rows. Received: a "
            f"mean of {mean:.3g}"
        )
    if not np.any(weights % 1) and weights.sum() <= max(_MOST_REPEATED_ROWS, 2 * count):
        return np.repeat(np.arange(count), weights.astype(int)), None
    return np.flatnonzero(weights), weights[weights > 0]


def _order_by_content(parts: list[np.ndarray]) -> np.ndarray:
    rows = np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)
    return np.argsort(np.ascontiguousarray(rows).view(f"V{4 * rows.shape[1]}")[:, 0], kind="stable")
