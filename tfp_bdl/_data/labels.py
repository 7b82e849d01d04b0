"""The labels of a data frame's columns and of its categories, as text."""

from typing import Any

import numpy as np

# How pandas and polars label the columns of a frame that was made from an array.
_DEFAULT_LABELS = ("{}", "column_{}")


def labels_of(data: Any) -> list[str]:
    """A frame's column labels, or else none. An Arrow table has them as `column_names`."""
    names = (name for name in ("column_names", "columns") if hasattr(type(data), name))
    return list(map(as_text, getattr(data, next(names, ""), ())))


def are_default(labels: list[str]) -> bool:
    return any(labels == list(map(form.format, range(len(labels)))) for form in _DEFAULT_LABELS)


def as_text(label: Any) -> str:
    """Equal labels give equal text, whatever their types: 2020, `np.int64(2020)` and 2020.0."""
    if isinstance(label, tuple):
        return repr(tuple(map(as_text, label)))
    if isinstance(label, bytes):
        return label.decode()
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if is_whole else label)
