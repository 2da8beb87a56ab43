"""A table as a matrix of features and a vector of targets, the same on every machine."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
from numpy.typing import NDArray

import rdzv
from train.boosting.cells import Cells
from train.boosting.dates import Dates
from train.boosting.reading import open_table, tidy
from train.boosting.totals import Mask, find_totals, name_rows

MIN_ROWS = 20
MAX_CATEGORIES = 1000
MAX_WHOLE_CLASSES = 20
NEARLY_UNIQUE = 0.9
IS_TOTAL = "is_total.npy"
FEATURE_ADVICE = ", or add the column to data.categorical or data.ignore"
UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


class DoubtfulTotals(rdzv.RdzvError):
    """The table has rows that may or may not be totals."""


class DataConfig(pydantic.BaseModel):
    # Hydra parses a column named 2024, or the code -999, as a number.
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: str
    target: str
    kind: Literal["auto", "classes", "numbers"] = "auto"
    validation: float = pydantic.Field(default=0.2, ge=0, lt=1)  # the fraction held out
    ignore: list[str] = []
    categorical: list[str] = []
    missing: list[str] = []  # more spellings of "no value"
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    date_format: str | dict[str, str] | None = None  # for all columns, or by name
    totals: Literal["auto", "keep"] = "auto"


class Columns(pydantic.BaseModel):
    features: dict[str, list[str] | None]  # in matrix order; a category's code is its position, and None means numbers
    target: str
    classes: list[str] | None  # None if the target is a number
    missing: list[str] = []  # data.missing, or a code such as -999 would be a number in new rows
    # The first release stored neither of these.
    dates: dict[str, str] | None = None  # the format of each column of dates, where its order was in question
    fingerprint: str | None = None  # of the table


@dataclass(frozen=True)
class Table:
    columns: Columns
    features: Path  # .npy, float32, rows x features, with NaN for what is missing or unknown
    targets: Path  # .npy, float32; for classes, the class's position
    rows: int
    fingerprint: str
    earlier: "Table | None" = None  # as the first release read it, if that differs: with totals, and months as text
    settings: dict[str, object] = field(default_factory=dict)  # those that set its run apart from the default reading's


def read_table(config: DataConfig, folder: Path) -> Table:
    """Writes the arrays into `folder`, with the rows in the file's order."""
    with open_table(Path(config.path).expanduser(), [tidy(config.target)], folder, config.encoding) as source:
        cells = Cells(source, config.missing, config.decimal)
        totals, doubtful = find_totals(cells, cells.position(tidy(config.target), "data.target"))
        settings: dict[str, object] = {"data.date_format": config.date_format} if config.date_format else {}
        if config.totals == "auto":
            if doubtful.any():
                raise DoubtfulTotals(
                    f"Cannot tell whether these are totals or data: {name_rows(cells, doubtful)}. "
                    "Remove totals from the file, or set data.totals=keep to train on every row."
                )
            _leave_out(cells, totals, "set data.totals=keep")
        elif not doubtful.any():  # or else the default has no run, and one of the first release must be found
            settings["data.totals"] = config.totals
        dates = Dates(cells, config.date_format)
        table = replace(_read(cells, dates, config, folder), settings=settings)
        were_text = any(cells.is_text(source.names.index(name)) for name in dates.formats)
        if (totals.any() or were_text) and not settings:
            with suppress(rdzv.RdzvError):  # then no earlier run has this file
                quiet = Cells(source, config.missing, config.decimal, say=lambda _: None)
                earlier = _read(quiet, None, config, folder / "earlier")
                return table if earlier.fingerprint == table.fingerprint else replace(table, earlier=earlier)
        return table


def read_features(
    path: str,
    columns: Columns,
    folder: Path,
    decimal: str | None = None,
    encoding: str | None = None,
    date_format: str | None = None,
    totals: str = "auto",
) -> Path:
    """New rows, encoded as in training. IS_TOTAL in `folder` says which of the file's rows were left out."""
    with open_table(Path(path).expanduser(), columns.features, folder, encoding) as source:
        cells = Cells(source, columns.missing, decimal)
        is_total, doubtful = find_totals(cells)
        if totals == "keep":
            is_total[:] = False
        elif doubtful.any():  # unlike in training, such a row does the others no harm
            cells.say(f"Kept {name_rows(cells, doubtful)}. If these are totals, their predictions mean nothing.")
        _leave_out(cells, is_total, "add --totals=keep")
        np.save(folder / IS_TOTAL, is_total)
        _say_new_categories(cells, columns)
        encoded = _encode(cells, Dates(cells, date_format, columns.dates or {}), columns, "")
        return _write(folder / "new_features.npy", encoded, int((~is_total).sum()), len(columns.features))


def _leave_out(cells: Cells, totals: Mask, advice: str) -> None:
    if totals.any():
        cells.fetch("CREATE TABLE totals AS SELECT unnest(?) AS place", np.flatnonzero(totals).tolist())
        cells.condition = "place NOT IN (FROM totals)"
        cells.say(f"Left out {name_rows(cells, totals)}: totals or averages of other rows. If they are data, {advice}.")


def _say_new_categories(cells: Cells, columns: Columns) -> None:
    for name, categories in columns.features.items():
        if categories is not None:
            labels = cells.select(cells.labels(cells.position(name, "a feature of the model")))
            query = f"SELECT count(value), min(value) FROM {labels} WHERE value NOT IN (SELECT unnest(?::VARCHAR[]))"
            [(rows, example)] = cells.fetch(query, categories)
            if rows:
                cells.say(
                    f"Column {name!r} has values that the trees do not know, such as {example[:40]!r}. "
                    f"They count as missing, in {rows:,} of the rows."
                )


def _read(cells: Cells, dates: Dates | None, config: DataConfig, folder: Path) -> Table:
    folder.mkdir(exist_ok=True)
    target = tidy(config.target)
    classes, targets = _read_target(cells, dates, cells.position(target, "data.target"), config)
    features = _choose_features(cells, dates, config)
    columns = Columns(features=features, target=target, classes=classes, missing=config.missing)
    digest = hashlib.sha256(columns.model_dump_json(include={"features", "target", "classes"}).encode())
    digest.update(targets.tobytes())
    path = _write(folder / "features.npy", _encode(cells, dates, columns, FEATURE_ADVICE), len(targets), len(features))
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)  # its padding depends on NumPy's version
        hashlib.file_digest(file, lambda: digest)
    np.save(folder / "targets.npy", targets)
    columns.fingerprint = fingerprint = digest.hexdigest()[:16]
    columns.dates = dates.formats if dates else None
    return Table(columns, path, folder / "targets.npy", len(targets), fingerprint)


def _read_target(
    cells: Cells, dates: Dates | None, column: int, config: DataConfig
) -> tuple[list[str] | None, NDArray[np.float32]]:
    """Also narrows `cells` to the rows that have a target."""
    advice = ", or set data.kind=classes"
    days = dates.days(column, advice) if dates and config.kind != "classes" else None
    labelled = config.kind != "numbers" and not days and (cells.is_text(column) or "boolean" in cells.forms(column))
    labelled |= config.kind == "classes" and bool(cells.forms(column).keys() & {"text", "date", "local date"})
    value = cells.labels(column) if labelled else days or cells.numbers(column, advice)
    [(total, rows)] = cells.fetch(f"SELECT count(*), count(value) FROM {cells.select(value)}")
    if rows < MIN_ROWS:
        raise cells.error(column, f"has a value in {rows} rows. Training needs at least {MIN_ROWS}")
    if rows < total:
        cells.say(f"Left out {total - rows:,} of the {total:,} rows, which have no {config.target!r}.")
        cells.condition += f" AND {value} IS NOT NULL"
    distinct = sorted(v for (v,) in cells.fetch(f"SELECT DISTINCT * FROM {cells.select(value)} LIMIT 1001"))
    if len(distinct) == 1:
        raise cells.error(column, f"is always {distinct[0]!r}, so there is nothing to learn. Check data.target")
    few = not labelled and len(distinct) <= MAX_WHOLE_CLASSES and all(number.is_integer() for number in distinct)
    few &= not days and "date" not in cells.forms(column)
    if not (labelled or config.kind == "classes" or (config.kind == "auto" and few)):
        return None, _fetch(cells, column, value)
    if len(distinct) > min(MAX_CATEGORIES, NEARLY_UNIQUE * rows):
        raise cells.error(
            column,
            f"has too many different values for classes, such as {distinct[0]!r}. Check data.target and data.kind",
        )
    classes = distinct if labelled else [str(number + 0.0).removesuffix(".0") for number in distinct]
    if not labelled:
        return classes, _fetch(cells, column, f"list_position({list(map(str, distinct))}::DOUBLE[], {value}) - 1")
    return classes, _fetch(cells, column, _codes(cells, column, classes))


def _choose_features(cells: Cells, dates: Dates | None, config: DataConfig) -> dict[str, list[str] | None]:
    ignored = {tidy(name) for name in config.ignore}
    for name in sorted(ignored.difference(cells.source.names)):
        cells.position(name, "data.ignore")
    categorical = {cells.position(tidy(name), "data.categorical") for name in config.categorical}
    features: dict[str, list[str] | None] = {}
    for column, name in enumerate(cells.source.names):
        if name == tidy(config.target) or name in ignored:
            continue
        if UNNAMED.fullmatch(name):
            cells.say(f"Left out column {column + 1}, which has no name.")
        elif cells.is_empty(column):
            cells.say(f"Left out column {name!r}, which is empty.")
        elif column not in categorical and (
            (dates and dates.days(column, FEATURE_ADVICE)) or not cells.is_text(column)
        ):
            features[name] = None
        elif categories := _categories(cells, column, column in categorical):
            features[name] = categories
    if not features:
        raise rdzv.RdzvError(
            f"{config.path} has no column to predict {config.target!r} from. Add one, or check data.ignore."
        )
    return features


def _categories(cells: Cells, column: int, asked: bool) -> list[str]:
    """None at all for a column that is left out."""
    name = cells.source.names[column]
    top = cells.fetch(
        f"""SELECT value, count(*) OVER (), sum(count(*)) OVER () FROM {cells.select(cells.labels(column))}
        WHERE value IS NOT NULL GROUP BY value ORDER BY count(*) DESC, value LIMIT {MAX_CATEGORIES}"""
    )
    example, distinct, rows = top[0] if top else ("", 0, 0)
    if not asked and rows >= MIN_ROWS and distinct > NEARLY_UNIQUE * rows:
        cells.say(f"Left out column {name!r}, which looks like an id ({example[:40]!r}). data.categorical keeps it.")
        return []
    if distinct > MAX_CATEGORIES:
        cells.say(
            f"Column {name!r} has {distinct:,} values. All but the {MAX_CATEGORIES:,} commonest count as missing."
        )
    if not asked and len(forms := cells.forms(column)) > 1:
        cells.say(f"Column {name!r} is read as categories, since it has text such as {forms['text'].example[:40]!r}.")
    return sorted(value for value, *_ in top)


def _codes(cells: Cells, column: int, categories: list[str]) -> str:
    first: dict[str, str] = {}
    if twins := [name for name in categories if first.setdefault(name.casefold().rstrip("."), name) != name]:
        twin = first[twins[0].casefold().rstrip(".")]
        cells.say(f"Column {cells.source.names[column]!r} has {twin!r} and {twins[0]!r}, which count as different.")
    cells.fetch(f"CREATE OR REPLACE TYPE labels{column} AS ENUM (SELECT unnest(?::VARCHAR[]))", categories)
    return f"enum_code(TRY_CAST({cells.labels(column)} AS labels{column}))"


def _encode(cells: Cells, dates: Dates | None, columns: Columns, advice: str) -> Iterator[NDArray[np.float32]]:
    for name, categories in columns.features.items():
        column = cells.position(name, "a feature of the model")
        if categories is not None:
            yield _fetch(cells, column, _codes(cells, column, categories))
            continue
        days = dates.days(column, advice) if dates else None
        if days and columns.dates is not None and name not in columns.dates:
            raise cells.error(column, "has dates, but had numbers in training. Save it as it was saved then")
        yield _fetch(cells, column, days or cells.numbers(column, advice))


def _fetch(cells: Cells, column: int, value: str) -> NDArray[np.float32]:
    exact = cells.in_order(value)
    if (huge := exact[np.abs(exact) > np.finfo(np.float32).max]).size:
        raise cells.error(column, f"has {huge[0]}, which is too large. Fix that, or add it to data.missing")
    values: NDArray[np.float32] = exact.astype(np.float32)
    values[values == 0] = 0  # -0.0 would change the fingerprint
    return values


def _write(path: Path, columns: Iterable[NDArray[np.float32]], rows: int, width: int) -> Path:
    """In Fortran order, so that only one column is in memory at a time."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": True, "shape": (rows, width)})
        for values in columns:
            file.write(values.data)
    return path
