"""The rows of a JSONL, JSON, CSV or Parquet file, each with its place in the file."""

import csv
import glob
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import rdzv

FORMATS = "JSONL, JSON, CSV or Parquet"
DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
LONGEST_CELL = 2**31 - 1  # the most that Windows takes
BETWEEN_JSON_ROWS = re.compile(r"[\s,\ufeff]*")


class Row(NamedTuple):
    place: str  # such as "line 3 of chats.jsonl"
    value: Any


def read_rows(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    """The content decides the format. `known_columns` tell a CSV file's header from the titles above it."""
    if path.is_dir():
        raise rdzv.RdzvError(f"{path} is a folder. Name one {FORMATS} file.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise rdzv.RdzvError(
            f"Cannot read {path.absolute()}: {error.strerror}. `rdzv share` takes a file to the PCs."
        ) from error
    if content.startswith(b"PAR1"):
        return _parquet_rows(path)
    if not (encoding := rdzv.guess_encoding(content)):
        raise rdzv.RdzvError(f"{path} is not {FORMATS}. Unpack it, or save it as one of those, in UTF-8.")
    if encoding == "cp1252":
        rdzv.say(f"{path} is not Unicode, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")
    text = io.StringIO(content.decode(encoding).lstrip("\ufeff"), newline=None).read()
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "[")):
        return _json_rows(path, text)
    return _csv_rows(path, text, known_columns)


def column_name(name: str) -> str:
    return name.strip().lower()


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Values one after the other, or in one list. `json.loads` would not tell the line of each."""
    decoder = json.JSONDecoder(strict=False)
    is_list = _is_one_list(text)
    if is_list and not text.rstrip().endswith("]"):
        raise rdzv.RdzvError(f"{path} starts a list with [ and does not end with ]. Copy it again, or add the ].")
    end = 0
    if is_list:
        end, text = text.index("[") + 1, text.rstrip()[:-1]
    line, counted, number = 1, 0, 0
    while (start := _next_row(text, end)) < len(text):
        line, counted, number = line + text.count("\n", counted, start), start, number + 1
        place = f"line {line} (row {number}) of {path}" if is_list else f"line {line} of {path}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise rdzv.RdzvError(
                f"The row at {place} is not valid JSON: {error.msg.removesuffix(' at')} "
                f"at line {error.lineno}, column {error.colno}. Fix or remove it."
            ) from error
        yield Row(place, value)


def _is_one_list(text: str) -> bool:
    """A list of rows, where JSONL could have a list of messages on each line."""
    return bool(re.match(r"\s*\[", text)) and not re.search(r"\][ \t]*\n\s*\[", text)


def _next_row(text: str, position: int) -> int:
    gap = BETWEEN_JSON_ROWS.match(text, position)
    return gap.end() if gap else position


def _csv_rows(path: Path, text: str, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_CELL)
    lines = io.StringIO(text).readlines()
    if not text.strip():
        return
    above, delimiter, names = _find_header(path, lines, known_columns)
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"line {above + 2 + reader.line_num} of {path}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise rdzv.RdzvError(
                f'The row at {place} has a stray double quote ({error}). Inside a quoted value, write it twice: "".'
            ) from error
        if cells is None:
            return
        if not "".join(cells).strip() or list(map(column_name, cells)) == names:  # joined files repeat the header
            continue
        if "".join(cells[len(names) :]).strip() or any(name in known_columns for name in names[len(cells) :]):
            raise rdzv.RdzvError(
                f"The row at {place} has {len(cells)} values, and the header has {len(names)}. Fix or remove it. "
                f"A value with {delimiter!r} or a line break in it needs double quotes around it."
            )
        yield Row(place, dict(zip(names, cells, strict=False)))


def _find_header(path: Path, lines: list[str], known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The number of lines above it, its delimiter and its names."""
    for above, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in DELIMITERS:
            names = list(map(column_name, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
            if any(name in known_columns for name in names):
                return above, delimiter, names
    raise rdzv.RdzvError(
        f"{path} is not JSON, and no line at its top names known columns. Its first line is {lines[0][:100]!r}. "
        "A CSV file needs a header such as: prompt,completion"
    )


def _parquet_rows(path: Path) -> Iterator[Row]:
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": "false"}) as database:
            table = database.read_parquet(glob.escape(str(path.absolute())), hive_partitioning=False)
            # As JSON, so that no column's type needs another library.
            rows = table.set_alias("whole_row").select("to_json(whole_row)").fetchall()
    except duckdb.Error as error:
        raise rdzv.RdzvError(f"Cannot read {path}: {str(error).splitlines()[0]}. Copy it again.") from error
    for number, (row,) in enumerate(rows, 1):
        yield Row(f"row {number} of {path}", json.loads(row))
