import re
import subprocess
import sys
from datetime import date, datetime, timedelta

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rdzv
from tests.workload.tables import as_csv, sales, summary
from train.boosting import reading
from train.boosting.table import Columns, DataConfig, read_features, read_table

NAN = float("nan")
ROWS = "1.5,Zürich,true,1970-01-03,yes\n,Bern,false,1970-02-01,no\n-2000.25,,true,,no\n" * 8
PLAIN = "size,city,new,day,y\n" + ROWS
MATRIX = [[1.5, 1, 1, 2], [NAN, 0, 0, 31], [-2000.25, NAN, 1, NAN]] * 8


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(DataConfig(**{"path": str(tmp_path / name), "target": "y", **settings}), tmp_path / "out")

    return read


def column(*values, delimiter=";", repeat=20):
    return f"x{delimiter}y\n" + "".join(f"{v}{delimiter}{i % 2}\n" for i, v in enumerate(values * repeat))


def targets(*values):
    return "x;y\n" + "".join(f"1;{value}\n" for value in values * 20)


SAVED = {
    "plain": PLAIN,
    "bom and crlf": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 and tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no bom": PLAIN.encode("utf-16-le"),
    "windows-1252": PLAIN.encode("cp1252"),
    "decomposed": PLAIN.replace("ü", "u\u0308"),
    "german excel": "sep=;\n" + PLAIN.replace(",", ";").replace(".", ",").replace("2000", "2.000"),
    "titles and gaps": 'Report,,,,\n\n"Two\nlines"\n\n' + PLAIN.replace("yes\n", "yes\n\n  \n,,,,\n"),
    "padded": PLAIN.replace(",", " , ").replace("true", "TRUE"),
    "missing": PLAIN.replace("\n,", "\n#N/A,").replace(",,true,,", ",null,true,?,"),
    "pandas": ",size,city,new,day,y\n" + "".join(f"{i},{row}\n" for i, row in enumerate(ROWS.splitlines())),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_was_saved(read, way):
    table = read(SAVED[way])
    assert table.columns.features == {"size": None, "city": ["Bern", "Zürich"], "new": None, "day": None}
    assert (table.columns.classes, table.rows, table.fingerprint) == (["no", "yes"], 24, "d39eca83ab8ccca8")
    assert_array_equal(np.load(table.features), np.float32(MATRIX), strict=True)
    assert_array_equal(np.load(table.targets), [1, 0, 0] * 8)


@pytest.mark.slow
def test_parquet_has_the_fingerprint_of_its_csv_and_names_stay_text(read, tmp_path):
    text = PLAIN.replace("size", "a'); --*").replace("Bern", "d'Or $$")
    expected = read(text).fingerprint
    types = ["FLOAT", "VARCHAR", "BOOLEAN", "DATE", "VARCHAR"]
    duckdb.read_csv(str(tmp_path / "table.csv"), dtype=types, quotechar='"').to_parquet(str(tmp_path / "it's [1].pq"))
    (tmp_path / "it's 1.pq").write_text("what the name matches as a pattern")
    assert read(None, "it's [1].pq").fingerprint == expected
    assert read(text.replace("1.5", "1.6", 1)).fingerprint != expected


@pytest.mark.parametrize(
    ("content", "settings", "expected"),
    [
        (column("1.234", "0.5"), {}, [1.234, 0.5]),
        (column("1.234", "0,5"), {}, [1234, 0.5]),
        (column("1,234", "1,234,567.5"), {}, [1234, 1234567.5]),
        (column("1.234", delimiter=","), {}, [1.234]),
        (column("1.234", "1,234"), {"decimal": ","}, [1234, 1.234]),
        ("x;z;y\n" + "1.234;0,5;0\n1.234;0,5;1\n" * 10, {}, [1234]),
        (column("1 234", "1'234,5", "1e3", "\u22122"), {}, [1234, 1234.5, 1000, -2]),
        (column("$1,200.50", "($3)", "50%"), {}, [1200.5, -3, 0.5]),
        (column("-999.0", "gone", "-", "3"), {"missing": [-999, "Gone"]}, [NAN, NAN, NAN, 3]),
        (column("1970-01-02T13:00:00+01:00", "1970-01-02 06:00"), {}, [1.5, 1.25]),
        (column("10", "9.0", "02"), {"categorical": ["x"]}, [1, 2, 0]),
    ],
    ids=range(11),
)
def test_values(read, content, settings, expected):
    assert_array_equal(np.load(read(content, **settings).features)[: len(expected), 0], np.float32(expected))


@pytest.mark.parametrize(
    ("values", "kind", "classes", "expected"),
    [
        (("10", "2.0", "-1"), "auto", ["-1", "2", "10"], [2, 1, 0]),
        (("10", "2"), "numbers", None, [10, 2]),
        (("0.5", "2"), "auto", None, [0.5, 2]),
        (("0.5", "2"), "classes", ["0.5", "2"], [0, 1]),
        (tuple(range(21)), "auto", None, [0, 1, 2]),
        (("1970-01-02", "1970-01-04"), "auto", None, [1, 3]),
        (("True", "FALSE"), "auto", ["false", "true"], [1, 0]),
        (("Mild", "NA", "None"), "auto", ["Mild", "None"], [0, 1, 0]),
    ],
)
def test_targets(read, values, kind, classes, expected):
    table = read(targets(*values), kind=kind)
    assert table.columns.classes == classes
    assert np.load(table.targets)[: len(expected)].tolist() == expected


REFUSED = {
    r"'x'.*'1\.234'.*data\.decimal": column("1.234"),
    r"'x'.*'1,234'.*data\.decimal": column('"1,234"', delimiter=","),
    r"both '1\.5' and '2,5'": column("1.5", "2,5"),
    r"'x'.*'oops'.*data\.missing": column(*range(9), "oops"),
    r"'y'.*'oops'.*data\.kind": targets(*range(9), "oops"),
    r"'01/02/2024'.*date_format=%d/%m/%Y.*date_format=%m/%d/%Y": column("01/02/2024"),
    r"date_format=%d-%m-%y.*date_format=%y-%m-%d": column("24-04-13", "24-04-30"),
    r"both '13.01.2024' and '01.13.2024'": column("13.01.2024", "01.13.2024"),
    r"'31/02/2024', which is no date": column("13/01/2024", "31/02/2024"),
    r"'soon', which is no date.*data\.missing": column(*(f"{day}-Apr-24" for day in range(1, 10)), "soon"),
    r"'2024-02-30', which is no date": column("2024-02-30"),
    r"inf, which is too large": column("1", "inf"),
    r"Line 26 .* 5 values: '1,2'": PLAIN + "1,2\n" + ROWS,
    r"Line 26 .* 5 values: '1,2,3,4,5,6'": PLAIN + "1,2,3,4,5,6\n",
    r"Line 26 .*open": PLAIN + '1,Bern,true,,"open\n' + ROWS,
    r"'size'.* has '1\\x005'": PLAIN + "1\x005,Bern,true,,no\n",
    r"Line 26 .* 5 values: '\\x00'": PLAIN + "\0",
    r"spreadsheet.*as CSV": b"PK\x03\x04\0\0",
    r"Cannot read .*Copy it again": b"PAR1\0cut short",
    r"Did you mean 'Y'": SAVED["pandas"].replace(",y\n", ",Y\n"),
    r"header has: 'age', 'city'": "Title\nage;city\n" + "1,5;a, b, c\n2;b\n" * 10,
    r"'--3'": column(*range(9), "--3"),
    r"2 columns named 'size'": PLAIN.replace("day", "size"),
    r"always 'a'": targets("a"),
    r"in 19 rows": column("1", repeat=19),
    r"is empty": "",
    r"Name a CSV or Parquet file": None,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_misread_is_refused(read, message):
    with pytest.raises(rdzv.RdzvError, match=message):
        read(REFUSED[message])


def test_what_is_left_out_is_said(read, capsys):
    rows = [f"id{i},v{i % 1200:04},{i},{i % 2}\n" for i in [*range(2400), 3599]]
    table = read("id,shop,leak,2024\n" + "".join(rows) + "a,v1198,0,\n", target=2024, ignore=["leak"])
    assert table.columns.features == {"shop": [f"v{i:04}" for i in [*range(999), 1199]]}
    assert np.isnan(np.load(table.features)[999, 0])
    said = capsys.readouterr().err
    assert "1 of the 2,402 rows" in said and "column 'id'" in said and "1,200 values" in said


def test_empty_columns_and_labels_spelled_two_ways_are_said(read, capsys):
    table = read("x,note,y\n" + "1,,yes\n2,NA,Yes\n" * 10)
    assert (table.columns.features, table.columns.classes) == ({"x": None}, ["Yes", "yes"])
    said = capsys.readouterr().err
    assert "'note', which is empty" in said and "'Yes' and 'yes'" in said


def test_new_rows_are_encoded_as_in_training(read, tmp_path, capsys):
    columns = Columns.model_validate_json(read(PLAIN, missing=[-999]).columns.model_dump_json())
    new = tmp_path / "new.csv"
    new.write_text("day;note;city;new;size\n1970-01-02;a;Oslo;False;2,5\n;;;;\n;b;Bern;;-999\n")
    expected = [[2.5, NAN, 0, 1], [NAN] * 4, [NAN, 0, NAN, NAN]]
    assert_array_equal(np.load(read_features(str(new), columns, tmp_path)), expected)
    assert "do not know, such as 'Oslo'. They count as missing, in 1 of" in capsys.readouterr().err
    new.write_text("day,city,new,size\n,Bern,true,big\n")
    with pytest.raises(rdzv.RdzvError, match=r"'size'.*'big'"):
        read_features(str(new), columns, tmp_path)


def test_reading_needs_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, train.boosting.table; assert 'torch' not in sys.modules"], check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_the_columns_of_a_table_that_several_threads_read_stay_in_step(tmp_path, monkeypatch, form):
    monkeypatch.setitem(reading.SETTINGS, "threads", "4")
    number = np.random.RandomState(0).randint(6, size=260_000)
    columns = {"number": number, "word": np.array(list("abc"), object)[number % 3], "odd": number % 2 == 1}
    with duckdb.connect() as database:
        database.register("columns", columns)
        getattr(database.table("columns"), f"write_{form}")(str(tmp_path / "table"))
    table = read_table(DataConfig(path=str(tmp_path / "table"), target="odd"), tmp_path)
    assert np.array_equal(np.load(table.features), np.column_stack([number, number % 3]))
    assert np.array_equal(np.load(table.targets), number % 2)


SALES = sales()
BY_CITY = [[row for row in SALES if row[0] == city] for city in sorted({row[0] for row in SALES})]
TOTAL = summary("Total", SALES)


def with_subtotals(label, of=np.sum):
    return [row for rows in BY_CITY for row in [*rows, summary(label.format(rows[0][0]), rows, of)]]


TOTALS = {
    "Total": [*SALES, TOTAL],
    "another language": [*SALES, summary("Kokku", SALES)],
    "an empty label": [*SALES, summary("", SALES)],
    "one sum alone": [*SALES, ["", "", "", TOTAL[3]]],
    "the label among numbers": [*SALES, ["", "", "TOTAL:", TOTAL[3]]],
    "thousands separators": [*SALES, summary("Grand total", SALES, spelled="{:,.0f}".format)],
    "rounded": [*SALES, summary("Sum", SALES, spelled="{:.2E}".format)],
    "on top": [summary("Gesamt", SALES), *SALES],
    "an average": [*SALES, summary("Average", SALES, np.mean)],
    "sums and averages in one row": [*SALES, [*summary("Total", SALES, np.mean)[:3], TOTAL[3]]],
    "a total and an average": [*SALES, TOTAL, summary("Average", SALES, np.mean)],
    "subtotals above their groups": [row for rows in BY_CITY for row in [summary("Subtotal", rows), *rows]],
    "two levels of subtotals": [
        row
        for rows in BY_CITY
        for row in [*rows[:40], summary("Sum", rows[:40]), *rows[40:], summary("Sum", rows[40:]), summary("Sum", rows)]
    ],
    "subtotals": [*with_subtotals("{} Total"), summary("Grand Total", SALES)],
    "subtotals with no label": [*with_subtotals(""), summary("", SALES)],
    "averages of groups": with_subtotals("{} Average", np.mean),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    (path := tmp_path_factory.mktemp("clean") / "table.csv").write_text(as_csv(SALES), encoding="utf-8")
    return read_table(DataConfig(path=str(path), target="price"), path.parent)


@pytest.mark.slow
@pytest.mark.parametrize("way", TOTALS)
def test_totals_are_left_out_with_a_note(read, clean, capsys, way):
    assert read(as_csv(TOTALS[way]), target="price").fingerprint == clean.fingerprint
    assert "totals or averages of other rows" in capsys.readouterr().err


def test_totals_in_german_in_parquet_and_on_request(read, clean, tmp_path, capsys):
    german = as_csv([*SALES, summary("Summe", SALES, spelled="{:_.0f}".format)], delimiter=";")
    assert read(german.replace(".", ",").replace("_", "."), target="price").fingerprint == clean.fingerprint
    assert "Left out row 301 ('Summe, " in capsys.readouterr().err
    assert read(as_csv(TOTALS["Total"]), target="price", totals="keep").rows == 301
    duckdb.read_csv(str(tmp_path / "table.csv")).to_parquet(str(tmp_path / "table.pq"))
    assert read(None, "table.pq", target="price").fingerprint == clean.fingerprint
    assert read(None, "table.pq", target="city").columns.classes == ["Oslo", "São Paulo", "Zürich"]


DOUBTFUL = {  # the rows, and the first that the error names
    "out of date": ([*SALES, summary("Итого", SALES[:200])], "301 ('Итого, "),
    "out of date, in the middle": ([*SALES[:200], summary("Total", SALES[:150]), *SALES[200:]], "201 ('Total, "),
    "out of date, with no label": ([*SALES, summary("", SALES[:200])], "301 (', "),
    "an average with no label": ([*SALES, summary("", SALES, np.mean)], "301 (', "),
    "a block": (
        [*SALES, *(summary(f.__name__, SALES, f) for f in (np.mean, np.sum, np.min, np.median, np.max))],
        "301 ('mean, ",
    ),
    "subtotals at the end": (
        [*SALES, *(summary(f"Summe {rows[0][0]}", rows) for rows in BY_CITY), TOTAL],
        "301 ('Summe Oslo, ",
    ),
    "subtotals with a number of their own": (
        [row for i in range(0, 300, 2) for row in [*SALES[i : i + 2], [*summary("Sum", SALES[i : i + 2])[:3], 7]]],
        "3 ('Sum, ",
    ),
    "one home in Total, in the last row": ([*SALES, ["Total", 80, 2, 200000]], "301 ('Total, 80, 2, 200000')"),
    "one number that may add up by chance": (
        [*SALES[:2], ["", "", "", SALES[0][3] + SALES[1][3]], *SALES[2:]],
        "3 (', , , ",
    ),
    "a price that equals the sum": ([*SALES, ["Oslo", 80, 2, TOTAL[3]]], "301 ('Oslo, "),
    "the largest of each column": ([*SALES, summary("Max", SALES, np.max)], "301 ('Max, "),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", DOUBTFUL)
def test_what_may_be_a_total_is_refused_by_name(read, way):
    rows, named = DOUBTFUL[way]
    with pytest.raises(rdzv.RdzvError, match=rf"rows? {re.escape(named)}.*data\.totals=keep"):
        read(as_csv(rows), target="price")
    assert read(None, target="price", totals="keep").rows == len(rows)


CALLED_TOTAL = [["Total", *row[1:]] if row[0] == "Zürich" else row for row in SALES]
GENUINE = {  # the rows, and how many of them are data
    "a city called Total": (CALLED_TOTAL, 300),
    "the same above a total": ([*CALLED_TOTAL, TOTAL], 300),
    "one home there": ([*SALES[:150], ["Total", 80, 2, 200000], *SALES[150:]], 301),
    "the dearest home is Max's": ([*SALES[:150], summary("Max", SALES, np.max), *SALES[150:]], 301),
    "an average home": ([*SALES, summary("Oslo", SALES, np.mean)], 301),
    "no city": ([*SALES, ["", 80, 2, 200000]], 301),
    "a home listed again with no city": ([*SALES, ["", *SALES[-1][1:]]], 301),
    "a third home as large as the first two": ([*SALES[:2], summary("Oslo", SALES[:2]), *SALES[2:]], 301),
    "ratings": ([[label, n, n, n] for n, label in enumerate(["Poor", "Average", "Good"], 1)] * 20, 60),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", GENUINE)
def test_rows_that_only_resemble_totals_are_kept(read, way):
    rows, count = GENUINE[way]
    assert read(as_csv(rows), target="price").rows == count


def test_new_rows_that_may_be_totals_are_predicted_with_a_note(clean, tmp_path, capsys):
    (new := tmp_path / "new.csv").write_text(as_csv([*SALES[:5], summary("Total", SALES)]), encoding="utf-8")
    assert len(np.load(read_features(str(new), clean.columns, tmp_path))) == 6
    assert "Kept row 6 ('Total, " in capsys.readouterr().err
    new.write_text(as_csv([]))
    assert len(np.load(read_features(str(new), clean.columns, tmp_path))) == 0


DAYS = [date(2024, 4, 1), date(2022, 11, 1), date(1999, 5, 23)]
MONTHS = [day.replace(day=1) for day in DAYS]
TIMES = [datetime(2024, 4, 1, 15), datetime(2022, 11, 23, 6)]


def since_1970(moments):
    return np.float32([(datetime.fromisoformat(str(each)) - datetime(1970, 1, 1)) / timedelta(1) for each in moments])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "expected", "date_format"),
    [
        (("01-Apr-24", "1-NOV-22", "23-May-99"), DAYS, None),
        (("April 01, 2024", "Tuesday, November 1st, 2022", "May 23 1999"), DAYS, None),
        (("4/1/2024", "11/1/2022", "5/23/1999"), DAYS, None),
        (("01.04.24", "01.11.22", "23.05.99"), DAYS, None),
        (("2024-04-01", "1/11/2022", "23/5/1999"), DAYS, None),
        (("2024.04.01", "2022年11月1日", "23 de mayo de 1999"), DAYS, None),
        (("1. März 1955", "1er août 2022", "1 Mrz 55"), ["1955-03-01", "2022-08-01", "1955-03-01"], None),
        (("2024-04", "2022/11", "05/1999"), MONTHS, None),
        (("Apr-24", "November 2022", "2022Q4"), [*MONTHS[:2], "2022-10-01"], None),
        (("4/1/2024 3:00 PM", "11/23/2022 07:00 +01:00"), TIMES, None),
        (("2024-04-01 3:00:00 p.m.", "2022-11-23T06:00:00Z"), TIMES, None),
        (("1/1/2024", "2/2/2024"), ["2024-01-01", "2024-02-02"], None),
        (("1/4/2024", "1.11.22"), DAYS[:2], "%d/%m/%Y"),
        (("20240401", "20221101"), DAYS[:2], {"x": "%Y%m%d"}),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_dates(read, values, expected, date_format):
    table = read(column(*values, "-", "NA"), date_format=date_format)
    assert_array_equal(np.load(table.features)[: len(values) + 2, 0], [*since_1970(expected), NAN, NAN])


@pytest.mark.parametrize(
    "values", [("2011-12", "2012-13", "2010-11"), ("1001-01", "1002-02"), ("May", "June"), ("Apr 24", "May 12")]
)
def test_what_only_resembles_dates_stays_categories(read, values):
    assert read(column(*values)).columns.features == {"x": sorted(values)}


@pytest.mark.parametrize(
    ("date_format", "message"),
    [("DD/MM/YYYY", "no format of a date"), ("%m/%d/%Y", "'13/01/2024', which does not fit"), ({"z": "%Y"}, "'z'")],
)
def test_a_wrong_date_format_is_explained(read, date_format, message):
    with pytest.raises(rdzv.RdzvError, match=message):
        read(column("13/01/2024"), date_format=date_format)


@pytest.mark.slow
def test_new_dates_are_read_in_the_order_of_training(read, tmp_path):
    def new(trained, value, **options):
        columns = Columns.model_validate_json(trained.columns.model_dump_json())
        (tmp_path / "new.csv").write_text(f"x\n{value}\n")
        return np.load(read_features(str(tmp_path / "new.csv"), columns, tmp_path, **options))[0, 0]

    day_first, month_first, iso, numbers = (read(column(each)) for each in ("23/5/1999", "5/23/1999", "1999-05-23", 7))
    april = since_1970(DAYS)[0]
    assert new(day_first, "1/4/2024") == new(month_first, "4/1/24") == new(day_first, "2024-04-01") == april
    assert new(day_first, "4/30/2024") == april + 29
    assert np.isnan(new(day_first, "NA"))
    assert new(iso, "1/4/2024", date_format="%d/%m/%Y") == april
    for trained, value, message in [
        (iso, "1/4/2024", "--date-format=%d/%m/%Y"),
        (iso, "45383", "'45383', which is no date"),
        (numbers, "2024-04-01", "had numbers in training"),
    ]:
        with pytest.raises(rdzv.RdzvError, match=message):
            new(trained, value)
