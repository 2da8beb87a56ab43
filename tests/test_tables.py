import subprocess
import sys

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rdzv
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
    r"'01/02/2024'.*YYYY-MM-DD": column("01/02/2024"),
    r"'2024-02-30', which is no date": column("2024-02-30"),
    r"inf, which is too large": column("1", "inf"),
    r"Line 26 .* 5 values: '1,2'": PLAIN + "1,2\n" + ROWS,
    r"Line 26 .* 5 values: '1,2,3,4,5,6'": PLAIN + "1,2,3,4,5,6\n",
    r"Line 26 .*open": PLAIN + '1,Bern,true,,"open\n' + ROWS,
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


def test_new_rows_are_encoded_as_in_training(read, tmp_path):
    columns = Columns.model_validate_json(read(PLAIN, missing=[-999]).columns.model_dump_json())
    new = tmp_path / "new.csv"
    new.write_text("day;note;city;new;size\n1970-01-02;a;Oslo;False;2,5\n;;;;\n;b;Bern;;-999\n")
    expected = [[2.5, NAN, 0, 1], [NAN] * 4, [NAN, 0, NAN, NAN]]
    assert_array_equal(np.load(read_features(str(new), columns, tmp_path)), expected)
    new.write_text("day,city,new,size\n,Bern,true,big\n")
    with pytest.raises(rdzv.RdzvError, match=r"'size'.*'big'"):
        read_features(str(new), columns, tmp_path)


def test_reading_needs_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, train.boosting.table; assert 'torch' not in sys.modules"], check=True
    )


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
