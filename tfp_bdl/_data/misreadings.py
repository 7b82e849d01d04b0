"""Columns that a model would misread: numbers or dates that are stored as text, and ids."""

import re

import numpy as np

from tfp_bdl._base import warn
from tfp_bdl._data.tables import MISSING_LEVEL, Values

_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_WITH_SEPARATORS = re.compile(r"\s*[-+]?\d+([.,'\s]\d{3})*([.,]\d+)?\s*")
# A number with a currency or a sign before it, or a unit after it: "$1,200", "(3.5)", "12 kg".
_QUANTITY = re.compile(r"([^\w]{0,4}|[A-Z]{1,3}\$|[A-Z]{3}\s)\d[\d.,'\s]*(\D{0,8}[23]?)")
_CODE = re.compile(r"\s*0\d+\s*")  # A leading zero marks a code, such as a postcode.
_TIME = r"\d{1,2}:\d\d"
_DATE = re.compile(
    rf"\s*(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[-\s][a-z]{{3,9}}[-\s]\d{{2,4}}"
    rf"|[a-z]{{3,9}}\.?\s\d\d?,?\s\d{{4}}|\d{{4}}-[01]\d)([\sT,]+{_TIME}.*)?\s*|\s*{_TIME}[\d:.\s]*([ap]m)?",
    re.IGNORECASE,
)
_NAME_OF_AN_ID = re.compile(r"(?i:(.*[\W_])?(id|key|uuid)|index|unnamed: \d+|)|.*[a-z](Id|ID)")

# So few levels, such as grades or "36 months" and "60 months", lose nothing as categories.
_FEW_LEVELS = 12
_MOST_UNITS = 4
_MOST = 0.8  # Of the distinct values. The rest may stand for missing ones, as "?" does.
_LEVELS_TO_LOOK_AT = 2000
_FEWEST_ROWS_FOR_AN_ID, _SHARE_DISTINCT_IN_AN_ID = 20, 0.95
_IF_CATEGORIES = "If they are categories, give the column a categorical dtype."


def check_column(name: str, values: Values, *, has_name: bool) -> None:
    """`has_name` is False for a column of an array."""
    present = values.array[~values.is_missing]
    if values.kind == "level":
        distinct = np.unique(present)
        if not values.is_declared:
            looked_at = distinct[:: len(distinct) // _LEVELS_TO_LOOK_AT + 1]
            _refuse_other_kinds(name, [values.levels[i] for i in looked_at])
        is_distinct = len(distinct) >= _SHARE_DISTINCT_IN_AN_ID * len(present)
        if is_distinct and len(present) >= max(_FEWEST_ROWS_FOR_AN_ID, len(values.array) / 2):
            raise _id_error(name, len(distinct), len(present))
    elif values.kind == "number" and has_name and _are_distinct_integers(present):
        if _NAME_OF_AN_ID.fullmatch(name):
            raise _id_error(name, len(present), len(present))
        if np.ptp(present) < 2 * len(present):
            warn(
                f"The column {name!r} counts the rows, as an id does. It is read as a number, "
                "which suits a time step. If it is an id, drop it."
            )


def _refuse_other_kinds(name: str, texts: list[str]) -> None:
    texts = [text for text in texts if text != MISSING_LEVEL]
    if not texts or (any(map(_CODE.fullmatch, texts)) and all(t.strip().isdigit() for t in texts)):
        return
    if len(dates := list(filter(_DATE.fullmatch, texts))) >= _MOST * len(texts):
        raise ValueError(
            f"The column {name!r} holds dates or times as text. Convert them, as `pd.to_datetime` "
            f"does. {_IF_CATEGORIES} Received: {dates[:3]}"
        )
    is_plain = [bool(_PLAIN_NUMBER.fullmatch(text)) for text in texts]
    are_numbers = all(
        p or _WITH_SEPARATORS.fullmatch(t) for p, t in zip(is_plain, texts, strict=True)
    )
    units = [found[2].strip() for found in map(_QUANTITY.fullmatch, texts) if found]
    are_quantities = len(units) >= _MOST * len(texts) and len(set(units)) <= _MOST_UNITS
    if are_numbers or (len(texts) > _FEW_LEVELS and (are_quantities or np.mean(is_plain) >= _MOST)):
        odd_first = [texts[i] for i in np.argsort(is_plain, kind="stable")]
        raise ValueError(
            f"The column {name!r} holds numbers as text. Convert them to numbers, with NaN for a "
            f"missing one. {_IF_CATEGORIES} Received: {odd_first[:3]}"
        )


def _are_distinct_integers(numbers: np.ndarray) -> bool:
    is_whole = len(numbers) >= _FEWEST_ROWS_FOR_AN_ID and not np.any(numbers % 1)
    return is_whole and len(np.unique(numbers)) == len(numbers)


def _id_error(name: str, distinct: int, rows: int) -> ValueError:
    return ValueError(
        f"The column {name!r} looks like an id or free text, which says nothing about new rows. "
        f"Drop it. Received: {distinct} different values in {rows} rows"
    )
