"""A raw table in any form gives the clean table's encoding, or a message that names the column."""

import datetime
import decimal
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfp_bdl as bdl
from tfp_bdl._data import ENCODED, Schema, real_targets, schema
from tfp_bdl.sklearn._training import Encoded, Table

RNG, SIZE = np.random.default_rng(0), 60


def with_gaps(values):
    return pd.Series(values).where(RNG.random(SIZE) > 0.2)


CLEAN = pd.DataFrame(
    {
        "price": with_gaps(RNG.lognormal(12, 1, SIZE)),
        "rooms": with_gaps(RNG.integers(1, 6, SIZE)),
        "town": with_gaps(RNG.choice(["Åre", "Bath", "NA"], SIZE)),
        "lift": RNG.random(SIZE) > 0.5,
        "sold": with_gaps(np.datetime64("2020-01-01") + RNG.integers(0, 900, SIZE)),
        "same": 7,
        "empty": np.nan,
    }
)
Y = RNG.normal(size=(SIZE, 1))


def encoded(table, y=Y, sample_weight=None):
    read = Table.read(table, y, sample_weight)
    return Encoded.of(read, y[read.rows], for_default_network=True)


def as_objects(frame):
    return frame.astype(object).where(frame.notna(), None)


def in_polars(frame):
    return pytest.importorskip("polars").DataFrame(as_objects(frame).to_dict("list"))


FORMS = {
    "reversed": lambda f: f[f.columns[::-1]],
    "nullable": lambda f: f.convert_dtypes(),
    "objects": as_objects,
    "narrow": lambda f: f.astype({"price": "float32", "lift": "uint8", "sold": "datetime64[ns]"}),
    "categories": lambda f: f.astype({"town": "category", "lift": "category"}),
    "more categories": lambda f: f.astype(
        {"town": pd.CategoricalDtype(["Z", "NA", "Åre", "Bath"])}
    ),
    "empty text": lambda f: f.fillna({"town": ""}),
    "dates": lambda f: f.assign(sold=f["sold"].dt.date),
    "periods": lambda f: f.assign(sold=f["sold"].dt.to_period("D")),
    "numpy's scalars": lambda f: {name: list(f[name].to_numpy()) for name in f},
    "decimals": lambda f: f.assign(rooms=f["rooms"].map(decimal.Decimal, na_action="ignore")),
    "another index": lambda f: f.set_axis([3] * SIZE),
    "dict": lambda f: {name: f[name].to_numpy() for name in f},
    "lists": lambda f: as_objects(f).to_dict("list"),
    "array": lambda f: f.to_numpy(),
    "rows": lambda f: f.to_numpy().tolist(),
    "polars": in_polars,
    "polars categories": lambda f: in_polars(f).cast(
        {"town": pytest.importorskip("polars").Categorical}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_as_the_clean_table_in_training_and_after(form):
    clean, table = encoded(CLEAN), FORMS[form](CLEAN)
    np.testing.assert_array_equal(encoded(table).matrix, clean.matrix)
    stored = Schema.from_json(json.loads(json.dumps(clean.schema.as_json())))
    assert stored == clean.schema
    np.testing.assert_array_equal(stored.read(table)[ENCODED], clean.schema.read(CLEAN)[ENCODED])


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.permutations(range(SIZE)), st.lists(st.integers(1, 3), min_size=SIZE, max_size=SIZE))
def test_neither_the_rows_order_nor_a_weight_in_place_of_repeats_matters(order, weights):
    weights = np.array([0, *weights[1:]])
    repeats = np.repeat(np.arange(SIZE), weights)
    weighted = encoded(CLEAN.iloc[order], Y[order], weights[order])
    repeated = encoded(CLEAN.iloc[repeats], Y[repeats])
    assert weighted.schema == repeated.schema
    np.testing.assert_equal(weighted[1:], repeated[1:])


def test_the_encoding_of_numbers_levels_and_dates():
    days = pd.to_datetime(["2024-01-01", "2024-01-03", "2024-01-10", "2024-02-01", None])
    table = {"size": [1, 2, 3, 1e9, None], "kind": [*"abab", None], "day": days.to_numpy()}
    read = encoded(table, Y[:5]).schema
    assert {(each.column, each.cycle) for each in read.numbers} == {
        *[("size", None), ("day", None), ("day", "week")]
    }
    new = {
        "size": [2, None],
        "kind": ["b", "new"],
        "day": [datetime.date(2025, 1, 1), None],
        "y": 0,
    }
    numbers, flags, levels = read.split(read.read(new)[ENCODED])
    # 2 is the median size, and a Wednesday the median day of the week.
    for number, value in zip(read.numbers, numbers[0], strict=True):
        assert (value == 0) == (number[:2] != ("day", None))
    assert flags.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert levels.tolist() == [[2], [3]]


@pytest.mark.parametrize(("centre", "unit"), [(0, 1e-30), (0, 1e30), (1.7e12, 1), (-5e3, 1e-6)])
def test_numbers_of_any_scale_keep_their_detail(centre, unit):
    steps = np.arange(SIZE)[:, None] % 11
    wanted = encoded(steps).matrix
    found = encoded(centre + unit * steps).matrix
    np.testing.assert_allclose(np.sort(found, 0), np.sort(wanted, 0), atol=1e-5)


def test_one_instant_is_the_same_in_any_time_zone_and_a_lost_zone_is_refused():
    table = CLEAN[["sold"]].assign(sold=CLEAN["sold"].dt.tz_localize("UTC"))
    read = encoded(table).schema
    moved = table.assign(
        sold=table["sold"].dt.tz_convert(datetime.timezone(-datetime.timedelta(hours=5)))
    )
    for each in (moved, as_objects(moved)):
        np.testing.assert_array_equal(read.read(each)[ENCODED], read.read(table)[ENCODED])
    with pytest.raises(ValueError, match="'sold' must have a time zone"):
        read.read(CLEAN)


def test_beyond_the_limit_the_rarest_levels_count_as_unseen(monkeypatch):
    monkeypatch.setattr(schema, "MOST_LEVELS", 2)
    read = encoded({"kind": [*"abbccc"]}, Y[:6]).schema
    assert read.read({"kind": [*"abcd"]})[ENCODED].ravel().tolist() == [2, 0, 1, 2]


NUMBERS = RNG.uniform(1, 5000, SIZE).round(1).repeat(2)[:SIZE]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"{v}".replace(".", ",") for v in NUMBERS], "numbers as text"),
        (["1,5", "2,5"] * (SIZE // 2), "numbers as text"),
        ([f"{v} kg" for v in NUMBERS], "numbers as text"),
        ([f"${v:,}" for v in NUMBERS], "numbers as text"),
        ([f"{v}%" for v in NUMBERS], "numbers as text"),
        (["7 kg", "12 kg", "15 kg"] * (SIZE // 3), "numbers as text"),
        ([f"Rs. {v}" for v in NUMBERS], "numbers as text"),
        ([1.5, 200, "?"] * (SIZE // 3), r"numbers as text.*'\?'"),
        (CLEAN["sold"].dt.strftime("%b-%y"), "dates or times as text"),
        (CLEAN["sold"].dt.strftime("%a, %d %b %Y"), "dates or times as text"),
        (CLEAN["sold"].dt.strftime("%Y%m%dT000000"), "dates or times as text"),
        (NUMBERS.astype(str), "numbers as text"),
        ([*NUMBERS[1:], "?"], r"numbers as text.*'\?'"),
        (CLEAN["sold"].dt.strftime("%Y-%m-%d"), "dates or times as text"),
        (CLEAN["sold"].dt.strftime("%d/%m/%Y %H:%M"), "dates or times as text"),
        ([f"customer-{i}" for i in range(SIZE)], "an id"),
        ([*NUMBERS[1:], np.inf], "finite.*position 59"),
        ([[1, 2]] * SIZE, "must hold numbers"),
    ],
)
def test_a_column_that_would_be_misread_is_named(values, message):
    with pytest.raises((ValueError, TypeError), match=f"'odd'.*{message}"):
        encoded(CLEAN.assign(odd=values))


@pytest.mark.parametrize("name", ["id", "Id", "order_id", "PassengerId", "Unnamed: 0"])
def test_a_numbered_id_is_refused(name):
    with pytest.raises(ValueError, match=f"{name!r} looks like an id"):
        encoded(CLEAN.assign(**{name: RNG.permutation(10 * SIZE)[:SIZE]}))


def test_a_repeated_id_is_not_read_as_a_number():
    with pytest.raises(ValueError, match="'shop_id' is named like an id"):
        encoded(CLEAN.assign(shop_id=np.arange(SIZE) % 30))


def test_a_count_of_the_rows_may_be_a_time_step():
    with pytest.warns(bdl.BayesWarning, match="'step' counts the rows"):
        encoded(CLEAN.assign(step=range(SIZE)))


@pytest.mark.parametrize(
    "values",
    [
        ["02134", "94110", "10001"],
        ["<5", "6", "10+"],
        ["36 months", "60 months"],
        pd.Categorical([1.5, 2, 3]),
        pd.Categorical(["1,5", "2,5"]),
    ],
)
def test_codes_and_grades_are_levels(values):
    table = pd.DataFrame({"code": values}).iloc[np.arange(SIZE) % len(values)]
    assert encoded(table).schema.level_counts == [len(values) + 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="rooms"), r"lacks the columns \['rooms'\]"),
        (lambda f: f.assign(rooms="3 rooms"), "'rooms' must hold numbers.*'3 rooms'"),
        (lambda f: f.assign(town=2134), "'town' must hold text"),
        (lambda f: f.assign(sold=1.6e18), "'sold' must hold dates"),
        (lambda f: f.assign(sold=20200301), "'sold' must hold dates"),
        (lambda f: f.assign(price=-np.inf), "'price' must be finite"),
        (lambda f: pd.concat([f, f["lift"]], axis=1), r"several of \['lift'\]"),
        (lambda f: f.to_numpy()[:, 1:], "without names must have the columns"),
        (lambda f: f[:0], "not be empty"),
    ],
)
def test_a_later_table_that_differs_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        encoded(CLEAN).schema.read(change(CLEAN))


@pytest.mark.parametrize(
    ("values", "later"),
    [
        ([True, False, "unknown"], np.array([True, False])),
        (pd.Categorical([0.1, 0.2, 3]), np.float32([0.1, 0.2])),
        (pd.Categorical([2**60, 2**60 + 1, 3]), np.array([2**60, 2**60 + 1])),
        (pd.Categorical(CLEAN["sold"].dropna()[:3]), CLEAN["sold"].dropna()[:2]),
        ([1, 2, 3], pd.Categorical([1, 2])),
    ],
)
def test_a_later_column_is_read_as_in_training_whatever_its_dtype(values, later):
    table = pd.DataFrame({"x": values})
    read = encoded(table, Y[:3]).schema
    found = read.read(pd.DataFrame({"x": later}))[ENCODED]
    np.testing.assert_array_equal(found, read.read(table)[ENCODED][:2])


def test_targets_are_read_as_columns_are():
    days, rows = np.timedelta64(1, "D") * np.arange(3), np.arange(3)
    for y in (days, pd.Series(days.astype("m8[us]")), pd.DataFrame({"wait": days}), days[:, None]):
        assert real_targets(y, rows).ravel().tolist() == [0, 86_400, 172_800]
    with pytest.raises(ValueError, match="position 1"):
        real_targets(np.ma.masked_equal([1.0, -99, 2], -99), rows)


@pytest.mark.parametrize("weight", [0.1, 1500])
def test_weights_that_may_not_be_counts_are_refused(weight):
    with pytest.raises(ValueError, match="Divide the weights by their mean"):
        encoded(CLEAN, Y, np.full(SIZE, weight))


def test_one_row_of_a_file_is_read_as_in_the_whole_table_whatever_its_inferred_dtypes():
    text = "grade,size,town\n9,1.5,\nother,,Bath\n10,2,Bath\n"
    whole = pd.read_csv(io.StringIO(text))
    read = encoded(whole, Y[:3]).schema
    rows = [read.read(row)[ENCODED] for row in pd.read_csv(io.StringIO(text), chunksize=1)]
    np.testing.assert_array_equal(np.concatenate(rows), read.read(whole)[ENCODED])
