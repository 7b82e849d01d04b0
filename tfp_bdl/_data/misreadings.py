"""Columns that a model would misread: numbers or dates that are stored as text, and ids."""

import re

import numpy as np

from tfp_bdl._base import warn
from tfp_bdl._data.tables import MISSING_LEVEL, Values

_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_WITH_SEPARATORS = re.compile(r"\s*[-+]?\d+([.,'\s]\d{3})*([.,]\d+)?\s*")
_CURRENCY = r"[A-Z]{1,3}\$|(?i:usd|eur|gbp|chf|inr|jpy|cny|cad|aud|rs|kr|fr)\.?\s?"
# A number with a currency or a sign before it, or a unit after it: "$1,200", "(3.5)", "12 kg".
_QUANTITY = re.compile(rf"(?:[^\w<>]{{0,4}}|{_CURRENCY})\d[\d.,'\s]*(\D{{0,20}}[23]?)")
_STANDS_FOR_MISSING = re.compile(r"\W*(n/?a|nan|null|none|missing)?\W*", re.IGNORECASE)
_CODE = re.compile(r"\s*0\d+\s*")  # A leading zero marks a code, such as a postcode.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2020-04-01
    r"\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?",  # 1/4/20
    r"\d{4}-[01]\d",  # 2020-04
    rf"(\d\d?[-\s]?)?{_MONTH}[-\s]?(\d\d?,?\s)?\d{{2,4}}",  # 01Apr2020, Apr-20, April 1, 2020
)
_TIMES = (r"\d{8}T\d{4,}Z?", r"\d\d?:\d\d[\d:.\s]*([ap]m)?", r"\d+\s?h\w*\s?\d+\s?m\w*")
_DATE = re.compile(
    rf"\s*(([a-z]+,?\s)?({'|'.join(_DAYS)})([\sT,]+\d\d?:\d\d.*)?|{'|'.join(_TIMES)})\s*",
    re.IGNORECASE,
)
_NAME_OF_AN_ID = re.compile(r"(?i:(.*[\W_])?(id|key|uuid)|index|unnamed: \d+|)|.*[a-z](Id|ID)")

# So few levels, such as "<5", "6" and "10+", are refused only if all are numbers of one unit.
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
    elif values.kind == "number" and has_name and not np.any(present % 1):
        _check_whole_numbers(name, present)


def _check_whole_numbers(name: str, numbers: np.ndarray) -> None:
    distinct, is_named_an_id = len(np.unique(numbers)), _NAME_OF_AN_ID.fullmatch(name)
    are_distinct = distinct == len(numbers) >= _FEWEST_ROWS_FOR_AN_ID
    if is_named_an_id and are_distinct:
        raise _id_error(name, distinct, len(numbers))
    if is_named_an_id and distinct > _FEW_LEVELS:
        raise ValueError(
            f"The column {name!r} is named like an id, but its values would be read as numbers, "
            f"whose order matters. {_IF_CATEGORIES} If they are quantities, rename it."
        )
    if are_distinct and np.ptp(numbers) < 2 * distinct:
        warn(
            f"The column {name!r} counts the rows, as an id does. It is read as a number, which "
            "suits a time step. If it is an id, drop it."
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
    if _are_numbers([text for text in texts if not _STANDS_FOR_MISSING.fullmatch(text)]):
        odd_first = sorted(texts, key=lambda text: bool(_PLAIN_NUMBER.fullmatch(text)))
        raise ValueError(
            f"The column {name!r} holds numbers as text. Convert them to numbers, with NaN for a "
            f"missing one. {_IF_CATEGORIES} Received: {odd_first[:3]}"
        )


def _are_numbers(texts: list[str]) -> bool:
    plain = [t for t in texts if _PLAIN_NUMBER.fullmatch(t) or _WITH_SEPARATORS.fullmatch(t)]
    units = [found[1].strip() for found in map(_QUANTITY.fullmatch, texts) if found]
    if len(texts) <= _FEW_LEVELS:
        share_a_unit = len(units) == len(texts) > 2 and len(set(units)) == 1
        return share_a_unit or 0 < len(plain) == len(texts)
    are_quantities = len(units) >= _MOST * len(texts) and len(set(units)) <= _MOST_UNITS
    return are_quantities or len(plain) >= _MOST * len(texts)


def _id_error(name: str, distinct: int, rows: int) -> ValueError:
    return ValueError(
        f"The column {name!r} looks like an id or free text, which says nothing about new rows. "
        f"Drop it. Received: {distinct} different values in {rows} rows"
    )
