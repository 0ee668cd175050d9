"""Parsing of numbers, dates, durations and categories from formatted cells."""

import datetime
import io
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from polymlp.estimators.tabular.columns import read_columns
from polymlp.estimators.tabular.levels import LevelIndex, learn_levels
from polymlp.estimators.tabular.type_inference import ColumnParser

NAN = float("nan")
INTEGERS = np.random.default_rng(0).integers(100, 9000, 60)
AMOUNTS = np.random.default_rng(1).integers(-3e8, 3e8, 60) / 100
TIMES = pd.Timestamp("2019-03-01") + pd.to_timedelta(INTEGERS * 15541, "s")
ZONED = TIMES.tz_localize("UTC").tz_convert("America/New_York")


def make_parser(cells):
    table = cells if isinstance(cells, pl.DataFrame | pa.Table) else pd.DataFrame({"x": cells})
    return ColumnParser(read_columns(table)[0])


def parse_cells(cells):
    parser = make_parser(cells)
    kind = parser.infer_kind()
    return kind, *parser.parse(kind)


def parse_after_training(training_cells, cells):
    kind, _, cell_format = parse_cells(training_cells)
    return make_parser(cells).parse(kind, cell_format)[0]


def compute_seconds(times):
    return (times - pd.Timestamp("1970-01-01")).total_seconds()


@pytest.mark.parametrize(
    "template", ["{}", "{} €", "R$ {}", "chf{}", "{} KG", "{}%", "{}°C", "'{}"]
)
@pytest.mark.parametrize("separators", [",.", ".,", " ,", "\u202f,", "'.", "\xa0."])
def test_amounts_are_parsed_in_every_style(template, separators):
    table = str.maketrans(",.", separators)
    kind, values, _ = parse_cells([template.format(f"{a:,.2f}".translate(table)) for a in AMOUNTS])
    assert kind == "number"
    np.testing.assert_array_equal(values, AMOUNTS)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([f"{value:,}" for value in INTEGERS], INTEGERS),
        ([f"{value:,}".replace(",", ".") for value in INTEGERS], INTEGERS),
        ([f"{value / 1000:.3f}" for value in INTEGERS], INTEGERS / 1000),
        (["($1,200.50)", "-$3", "$-4", "$5-", "7"], [-1200.5, -3, -4, -5, 7]),
        (["−3", "–4", "+5", ".5", "6.", "1E3", "２"], [-3, -4, 5, 0.5, 6, 1000, 2]),
        (["Rs.500", "Rs. 1,23,456"], [500, 123456]),
        (["1.5", "?", "#DIV/0!", " n.a. ", "NULL", "--", 2], [1.5, NAN, NAN, NAN, NAN, NAN, 2]),
        (["TRUE", "false", None], [1, 0, NAN]),
        (["1st", "2nd", "23rd"], [1, 2, 23]),
        (["5 m", "1.5m"], [5, 1.5]),
        (["12 m²", "30.5 m2"], [12, 30.5]),
        (["07", "8", "120"], [7, 8, 120]),
        (["Rs. 7655/-", "Rs. 3.6e−01"], [7655, 0.36]),
        (["$ -", "$4", "$nan", "(null)", "n/d"], [0, 4, NAN, NAN, NAN]),
        ([f"Ksh {value}" for value in range(30)], range(30)),
        ([f"{value}W" for value in range(30)], range(30)),
        ([f"{value}.500 €" for value in range(5, 20)], range(5500, 20000, 1000)),
    ],
)
def test_number_spellings(cells, expected):
    kind, values, _ = parse_cells(cells)
    assert kind == "number"
    np.testing.assert_array_equal(values, expected)


def test_bounds_rank_beside_their_numbers():
    _, values, _ = parse_cells(["< 1 year", "1 year", "2 years", "10 years", "10+ years"])
    np.testing.assert_allclose(values, [1, 1, 2, 10, 10])
    assert (np.diff(values) > 0).all()


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%y-%m-%d %H:%M:%S",
        "%d.%m.%Y, %H:%M:%S",
        "%Y/%m/%d %H:%M:%S.%f",
        "%A, %B %d, %Y at %I:%M:%S%p",
        "%d-%b-%y %H:%M:%S",
        "%d%b%Y:%H:%M:%S",
        "%a %b %d %H:%M:%S EST %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%d/%b/%Y:%H:%M:%S +0200",
        "%Y%m%d %H%M%S",
        "%H:%M:%S %d/%m/%Y",
        "%Y:%m:%d %H:%M:%S",
        "%Y-%m-%d_%H-%M-%S",
        "%Y年%m月%d日 %H:%M:%S",
        "%d-%m-%Y - %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S+01:00[Europe/Paris]",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
    ],
)
def test_date_formats_give_local_time(date_format):
    kind, values, _ = parse_cells(TIMES.strftime(date_format))
    assert kind == "date"
    np.testing.assert_array_equal(values, compute_seconds(TIMES))


@pytest.mark.parametrize("cell", ["2020-03", "03/2020", "March 2020", "1st of Mar 2020", "Mar-20"])
def test_month_starts_on_its_first_day(cell):
    assert parse_cells([cell])[1] == compute_seconds(pd.Timestamp("2020-03-01"))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["13:45:10", "9:30", "12:15 AM", "3pm"], [49510, 34200, 900, 54000]),
        (["1:02:03", "18:30", "1:35.5"], [3723, 1110, 95.5]),
        (
            ["5h35", "5 hours and 35 minutes", "1.00:00:01", "0y 12m"],
            [20100, 20100, 86401, 31556952],
        ),
        (["36:15:00", "-0:30:00"], [130500, -1800]),
        (["1 days 02:00:00", "-1 days +23:00:00", "2 days, 0:00:01"], [93600, -3600, 172801]),
        (["PT1H30M", "P1DT0.5S", "P2W"], [5400, 86400.5, 1209600]),
        (["1h 30m", "45 min", "2 Hours", "N/A"], [5400, 2700, 7200, NAN]),
        ([datetime.time(1), datetime.timedelta(1)], [3600, 86400]),
    ],
)
def test_duration_spellings(cells, expected):
    kind, values, _ = parse_cells(cells)
    assert kind == "duration"
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    ("cells", "cell", "cause"),
    [
        (["1,234", "5,678"], "1,234", "decimal mark or a thousands"),
        (["1,5", "2.5"], "2.5", "another decimal mark"),
        ([f"{i} kg" for i in range(30)] + ["300 g"], "300 g", "unit"),
        ([f"${i}" for i in range(30)] + ["€5"], "€5", "unit"),
        (["1.2k", "500"], "500", "unit"),
        (["12%", "0.5"], "0.5", "unit"),
        ([*map(str, range(30)), "about 5"], "about 5", "not a number"),
        (["01/02/2024", "03/04/2024"], "01/02/2024", "DMY or MDY"),
        (["13/02/2024", "02/13/2024"], "02/13/2024", "no order"),
        (["2024-01-02", "2024-02-30"], "2024-02-30", "not a valid date"),
        ([f"13 Jan {year:02}" for year in range(100)], r"13 Jan \d\d", "century"),
        (["2024-01-02 10:00+02:00", "2024-01-02 11:00"], "2024-01-02 11:00", "time zone"),
    ],
)
def test_ambiguous_column_names_cell_and_cause(cells, cell, cause):
    with pytest.raises(ValueError, match=f"column 'x'.*'{cell}'.*{cause}.*categorical="):
        parse_cells(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["00501", "90210"],
        ["075", "0075"],
        ["18-24", "25-34", "65+"],
        ["A", "1", "B"],
        ["1", "2", "3", "more"] * 2,
        ["1.2.3", "10.0.0.1"],
        [f"{row}{letter}" for row in range(30) for letter in "AF"],
        [f"UAL {i}" for i in range(30)] * 3,
        ["32B", "34B"],
        ["3M", "6M", "1Y"],
        [f"EUR-{i}" for i in range(30)],
        [f"{i} {chr(97 + i % 26) * 3} Street" for i in range(60)],
        ["None", "Some"],
        ["", "x"],
    ],
)
def test_codes_and_bands_are_categories(cells):
    assert make_parser(cells).infer_kind() == "category"


def test_training_format_resolves_ambiguous_cells():
    assert parse_after_training(["1.234,5"], ["1.234"]) == 1234
    assert parse_after_training(["$1,234.5"], ["$1,234"]) == 1234
    assert parse_after_training(["$1,234.5"], [7.5]) == 7.5
    assert parse_after_training(["13/01/1970"], ["02/01/1970"]) == 86400
    assert parse_after_training(["01/13/1970"], ["01/02/1970"]) == 86400
    assert parse_after_training(["1:02:03", "59:30"], ["2:00"]) == 120


@pytest.mark.parametrize(
    ("training_cells", "cells"),
    [
        (["5 kg"], ["5 lb"]),
        (["5%"], [0.05]),
        ([1.5], ["many"]),
        (["14 k€"], [12000]),
        (["1,234.5"], ["0,950"]),
        (["13/01/2020"], ["03/04/2020", "03/25/2020"]),
        ([1.5], TIMES),
        (TIMES, [45000]),
        (TIMES, ["01/02/2024"]),
        (TIMES, ZONED),
        (ZONED, ZONED.tz_localize(None)),
        (ZONED.astype(str), ZONED.tz_convert("UTC")),
    ],
)
def test_changed_type_is_rejected_by_name(training_cells, cells):
    with pytest.raises(ValueError, match="column 'x' was trained on as"):
        parse_after_training(training_cells, cells)


@pytest.mark.parametrize(
    "cells",
    [
        ZONED,
        ZONED.astype(str),
        ZONED.tz_convert("Asia/Kolkata"),
        pd.Series(list(ZONED.tz_convert(zoneinfo.ZoneInfo("UTC")).to_pydatetime()), dtype=object),
        pl.DataFrame({"x": ZONED.tz_convert("UTC").to_series()}),
        pa.table({"x": ZONED}),
    ],
)
def test_zoned_times_are_read_in_training_zone(cells):
    local_seconds = compute_seconds(ZONED.tz_localize(None))
    np.testing.assert_array_equal(parse_after_training(ZONED, cells), local_seconds)
    np.testing.assert_array_equal(parse_cells(ZONED.astype(str))[1], local_seconds)


def learn_distinct_levels(cells):
    """Return a level index and codes, after training with a different target for each cell."""
    targets = np.repeat(np.arange(len(cells)), 5)[:, None] * 1.0
    levels, codes = learn_levels(make_parser(pd.Series(cells).repeat(5)), slice(None), targets)
    assert len(levels) == len(cells)
    return LevelIndex(levels), codes[::5]


@pytest.mark.parametrize(
    ("training_cells", "cells"),
    [
        (["São Paulo", "Straße"], ["SA\u0303O\xa0 PAULO ", "\ufeffSTRASSE"]),
        (["a", "A", "b"], ["a", "A", "B"]),
        (["075", "0075", "9"], ["075", "0075", 9.0]),
        (["02139", "90210"], [2139, 90210.0]),
        (np.float32([0.1, 1e-5]), np.float32([0.1, 1e-5]).tolist()),
        ([0.1, 0.25], ["0,1", "0.250"]),
        (["false", "TRUE"], [False, True]),
        (["NA", "EU"], [None, "eu"]),
        (["none", "unknown", ""], ["None", "UNKNOWN", "N/A"]),
        (["NA", None, "EU"], ["NA", NAN, "EU"]),
        (pd.to_datetime(["2020-01-01", "2020-01-02"]), [datetime.date(2020, 1, 1), "2 Jan 2020"]),
        ([2**60, 2**60 + 1], pd.array([2**60, 2**60 + 1], "Int64")),
    ],
)
def test_respelled_level_keeps_its_code(training_cells, cells):
    index, codes = learn_distinct_levels(training_cells)
    np.testing.assert_array_equal(index.find_codes(make_parser(cells)), codes)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize(
    "cells",
    [["007", "12", None], [True, False, None], ["None", "Gold"], pd.to_timedelta([1, 2], "h")],
)
def test_level_is_matched_after_csv_round_trip(cells, read_csv):
    index, codes = learn_distinct_levels(cells)
    text = pd.DataFrame({"x": cells, "other": 0}).to_csv(index=False)
    column = read_columns(read_csv(io.BytesIO(text.encode())))[0]
    np.testing.assert_array_equal(index.find_codes(ColumnParser(column)), codes)


@pytest.mark.parametrize(
    ("training_cells", "cells"),
    [
        (["075", "0075"], [75]),
        (["075", "75"], [75]),
        (["ab", "AB"], ["Ab"]),
        ([1, 2], ["north", None]),
        (["M", "F"], ["male", "female"]),
        (["north", "south"], ["1", "2"]),
    ],
)
def test_ambiguous_level_is_rejected_by_name(training_cells, cells):
    index, _ = learn_distinct_levels(training_cells)
    with pytest.raises(ValueError, match="column 'x' was trained on as"):
        index.find_codes(make_parser(cells))


def test_spellings_with_one_target_are_one_level():
    rng = np.random.default_rng(0)
    cells = rng.choice(["north", "North", " NORTH", "south"], 200)
    targets = (cells == "south") + rng.normal(size=200)
    _, codes = learn_levels(make_parser(cells), slice(None), targets[:, None])
    np.testing.assert_array_equal(codes, cells == "south")


def test_arrow_dictionary_keeps_its_nulls():
    table = pa.table({"x": pa.array([5, None, 7]).dictionary_encode()})
    assert make_parser(table).values.tolist() == [5, None, 7]
