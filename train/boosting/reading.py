"""A CSV or Parquet file as the DuckDB view `file`, the same however it was saved."""

import csv
import glob
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb

import rdzv

SETTINGS = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "memory_limit": "1GB"}
SIGNATURES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet or a zip archive. Save the table in it as CSV or Parquet",
    (b"\x1f\x8b",): "compressed. Unpack it first",
}
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50


@dataclass(frozen=True)
class Source:
    path: Path
    database: duckdb.DuckDBPyConnection
    names: list[str]  # the view's columns are c0, c1..., so that no name becomes SQL, and the row's place
    delimiter: str | None  # None for Parquet


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


@contextmanager
def open_table(path: Path, expected: Collection[str], folder: Path, encoding: str | None) -> Iterator[Source]:
    """The `expected` column names tell the header from the titles above it."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise rdzv.RdzvError(
            f"Cannot read {path.absolute()}: {error.strerror}. Name a CSV or Parquet file on this machine."
        ) from error
    for signatures, what in SIGNATURES.items():
        if start.startswith(signatures):
            raise rdzv.RdzvError(f"{path} is {what}.")
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        duckdb.connect(config={**SETTINGS, "temp_directory": scratch}) as database,
    ):
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        try:
            if start.startswith(b"PAR1") and b"\0" in start:
                rows = database.read_parquet(_literal(path), hive_partitioning=False, file_row_number=True)
                names, delimiter = rows.columns[:-1], None
                columns = ", ".join(f"#{i + 1} AS c{i}" for i in range(len(names)))
                rows.select(f"{columns}, file_row_number AS place").create_view("file")
            else:
                copy = Path(scratch, "table.csv")
                _copy_as_utf8(path, copy, start, encoding)
                names, delimiter = _load_csv(database, path, copy, expected)
            yield Source(path, database, [tidy(name) for name in names], delimiter)
        except (duckdb.Error, csv.Error) as error:
            raise rdzv.RdzvError(
                f"Cannot read {path}: {str(error).splitlines()[0]}. Copy it again, or save it again as CSV or Parquet."
            ) from error


def _literal(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _copy_as_utf8(path: Path, copy: Path, start: bytes, encoding: str | None) -> None:
    if not encoding:
        with suppress(UnicodeDecodeError):  # first, so that a large table in UTF-8 need not fit in memory
            if start.count(b"\0") <= len(start) / 10:  # UTF-16 has far more
                return _recode(path, copy, "utf-8")
        if not (encoding := rdzv.guess_encoding(path.read_bytes())):
            raise rdzv.RdzvError(f"{path} is not CSV or Parquet. If it is CSV, name its encoding: data.encoding=NAME")
        if encoding == "cp1252":
            rdzv.say(f"{path} is not Unicode, so it is read as Windows-1252. If that is wrong, set data.encoding.")
    try:
        return _recode(path, copy, encoding)
    except (LookupError, UnicodeError) as error:
        raise rdzv.RdzvError(f"Cannot read {path} with data.encoding={encoding}: {error}") from error


def _recode(path: Path, copy: Path, encoding: str) -> None:
    with path.open(encoding=encoding) as lines, copy.open("w", encoding="utf-8", newline="") as out:
        out.writelines("\n" if line.isspace() else line.lstrip("\ufeff") for line in lines)


def _find_header(copy: Path, expected: Collection[str]) -> tuple[int, list[str], str]:
    """The number of rows above the header, its cells and its delimiter.

    DuckDB's sniffer takes a padded title for the header, and can take all rows above a ragged one for titles.
    """
    with copy.open(encoding="utf-8") as file:
        lines = list(islice(file, HEADER_WITHIN_LINES))
    declared = re.match(r'"?sep=(.)', "".join(lines[:1]), re.IGNORECASE)
    candidates = [
        (above, cells, delimiter)
        for delimiter in (declared[1] if declared else DELIMITERS)
        for above, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    ]
    shapes = Counter((len(cells), delimiter) for _, cells, delimiter in candidates if len(cells) > 1)

    def likeness(candidate: tuple[int, list[str], str]) -> tuple[int, int, int]:
        _, cells, delimiter = candidate
        names = [tidy(cell) for cell in cells]
        filled = sum(map(bool, names[1:]))  # pandas leaves the first name empty
        return len(set(expected).intersection(names)), shapes[len(cells), delimiter], filled

    return max(candidates, key=likeness, default=(0, [], ","))


def _load_csv(
    database: duckdb.DuckDBPyConnection, path: Path, copy: Path, expected: Collection[str]
) -> tuple[list[str], str]:
    above, names, delimiter = _find_header(copy, expected)
    if not names:
        raise rdzv.RdzvError(f"{path} is empty. It needs a line of column names, and then a line for each row.")
    database.execute(
        """CREATE TABLE lines AS FROM read_csv(?, columns = ?, delim = ?, skip = ?, header = true, quote = '"',
        escape = '"', auto_detect = false, hive_partitioning = false, store_rejects = true, rejects_limit = 100)""",
        [_literal(copy), {f"c{i}": "VARCHAR" for i in range(len(names))}, delimiter, above],
    )
    if rejected := database.execute("SELECT line, csv_line FROM reject_errors ORDER BY line LIMIT 1").fetchone():
        line, text = rejected
        raise rdzv.RdzvError(
            f"Line {line} of {path} does not have the header's {len(names)} values: {text.strip()[:100]!r}. "
            f"Fix or remove it. A value with {delimiter!r} in it needs double quotes around it."
        )
    database.execute("CREATE VIEW file AS SELECT *, rowid AS place FROM lines")
    return names, delimiter
