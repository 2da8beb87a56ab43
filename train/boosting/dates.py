"""A column of dates as days since 1970, however they are spelled. DuckDB parses; this chooses the formats."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import cast

import duckdb
import numpy as np

import rdzv
from train.boosting.cells import FORMS, NO_NUMBER, Cells
from train.boosting.reading import tidy

MONTHS = [  # English, German, French, Spanish, Italian, Portuguese and Dutch, without accents
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
]
CLOCK = r"(?:t|_|,? +(?:at )?)(\d\d?:\d\d.*)$"
FILLERS = r"^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(of|de)\b"
SEPARATORS = r"[-/.,\pZ\x{5e74}\x{6708}\x{65e5}]+"  # the last three are year, month and day in Chinese and Japanese
FIELDS = {"%d": r"\d\d?", "%m": r"\d\d?", "%b": "[A-Z]{3}", "%Y": r"[12]\d{3}|9999", "%y": r"\d\d"}
MONTH_FIELDS = FIELDS | {"%Y": r"(19|20)\d\d"}  # 1001-01 is a code
CLEAR = ["%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y"]
CLEAR += ["%Y %m", "%m %Y", "%Y %b", "%b %Y", "%b %y"]
ORDERS = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"], "ymd": ["%y %m %d"]}
ANY_DAY = "coalesce(given, dmy, mdy, ymd)"
SAMPLE_ROWS = 200
FIRST_YEAR = 1950  # of the hundred that two digits stand for


class Dates:
    """Finds the columns of dates, and the order of day and month in each."""

    def __init__(
        self, cells: Cells, setting: str | Mapping[str, str] | None, trained: Mapping[str, str] | None = None
    ) -> None:
        """`setting` is data.date_format. `trained` is `formats` from training, if these are new rows."""
        self._cells = cells
        self._general = setting if isinstance(setting, str) else ""
        self._named = {tidy(name): each for name, each in setting.items()} if isinstance(setting, Mapping) else {}
        self._trained = trained or {}
        self._option = "data.date_format" if trained is None else "--date-format"
        self._days: dict[int, str | None] = {}
        self.formats: dict[str, str] = {}  # of each column of dates; empty where no order had to be chosen
        for name in self._named:
            cells.position(name, self._option)
        for each in filter(None, [self._general, *self._named.values()]):
            self._check(each)

    def days(self, column: int, otherwise: str) -> str | None:
        """As SQL, or None if the column holds no dates. `otherwise` ends the advice in an error."""
        if column not in self._days:
            self._days[column] = self._read(column, otherwise)
        return self._days[column]

    def _check(self, date_format: str) -> None:
        try:
            self._cells.fetch("SELECT try_strptime('', ?) IS NULL", date_format)
            is_format = bool(re.search("%[YyG]", date_format))
        except duckdb.Error:
            is_format = False
        if not is_format:
            raise rdzv.RdzvError(
                f"{self._option} has {date_format!r}, which is no format of a date. "
                "Write it as for strptime: %d/%m/%Y reads 31/12/2024, and %Y%m%d reads 20241231."
            )

    def _read(self, column: int, otherwise: str) -> str | None:
        cells, name = self._cells, self._cells.source.names[column]
        forms, asked = cells.forms(column), self._named.get(name, self._general)
        date_format = asked or self._trained.get(name, "")
        if forms.keys() == {"date"} and not date_format:
            with suppress(rdzv.RdzvError):  # DuckDB's own cast is faster, but knows fewer times of day
                days, self.formats[name] = cells.numbers(column, otherwise), ""
                return days
        dated = sum(tally.rows if "date" in form else -tally.rows for form, tally in forms.items() if form != "text")
        must_be = name in self._named or name in self._trained or (dated > 0 and not cells.is_text(column))
        text, table = cells.text(column), f"dates{column}"
        values = f"(FROM {cells.select(text)} WHERE value IS NOT NULL AND NOT list_contains({NO_NUMBER}, lower(value)))"
        if not must_be and not self._starts_with_dates(column, values, date_format):
            return None
        _parse(cells, values, table, date_format)
        if stray := self._first(table, f"{ANY_DAY} IS NULL"):
            fix = 'If it means "no value", add it to data.missing'
            if must_be:
                advice = f"{fix}. Otherwise fix it, or name its format with {self._option}{otherwise}"
                raise cells.error(column, f"has {stray!r}, which is no date. {advice}")
            if cells.is_text(column):
                cells.say(f"Column {name!r} is not read as dates, since it has {stray[:40]!r}. {fix}.")
            return None
        day, self.formats[name] = self._choose(column, table, date_format, is_asked=bool(asked))
        self._describe(name, table, day)
        return f"(SELECT {day} FROM {table} WHERE text = {text})"

    def _first(self, table: str, condition: str) -> str | None:
        [(text,)] = self._cells.fetch(f"SELECT min(text) FROM {table} WHERE {condition}")
        return cast(str | None, text)

    def _starts_with_dates(self, column: int, values: str, date_format: str) -> bool:
        if not date_format and not self._cells.has_words(column):
            return False
        [(sample,)] = self._cells.fetch(f"SELECT list(value) FROM ({values} LIMIT {SAMPLE_ROWS})")
        if not any(re.search(r"\d\d", value) for value in sample or ()):
            return False
        _parse(self._cells, f"({values} LIMIT {SAMPLE_ROWS})", "sample", date_format)
        [(rows,)] = self._cells.fetch(f"SELECT sum(rows) FROM sample WHERE {ANY_DAY} IS NOT NULL")
        return (rows or 0) > len(sample) / 2

    def _choose(self, column: int, table: str, date_format: str, is_asked: bool) -> tuple[str, str]:
        """The SQL for a day in `table`, and the format to remember."""
        cells, name = self._cells, self._cells.source.names[column]
        first = partial(self._first, table)
        preferred = _order_of(date_format)
        day = f"coalesce(given, {preferred})" if preferred in ORDERS else "given"
        unclear = first("dmy IS DISTINCT FROM mdy OR dmy IS DISTINCT FROM ymd AND ymd IS NOT NULL")
        if date_format and not (misfit := first(f"{day} IS NULL")):
            if unclear and not is_asked:
                cells.say(f"Column {name!r} is read as {date_format}, as in training.")
            return day, date_format
        if not unclear:
            return "coalesce(given, dmy)", date_format if first("dmy IS NULL") else ""
        if is_asked:
            raise cells.error(
                column,
                f"has {misfit!r}, which does not fit {self._option}={date_format}. Fix one of them. "
                'In training, each column can have its own: "data.date_format={COLUMN:FORMAT}"',
            )
        misfits = {order: first(f"{order} IS NULL") for order in ORDERS}
        orders = [order for order in ORDERS if not misfits[order]]
        if not orders:
            both = f"has both {misfits['mdy']!r} and {misfits['dmy']!r}"
            raise cells.error(column, f"{both}. Put the day and the month in the same order in all rows")
        # 13/01/22 could be in 2013. But years come last, unless the first number changes less than the last does.
        [(year_may_lead,)] = cells.fetch(
            f"SELECT count(DISTINCT fields[:2]) < count(DISTINCT fields[-2:]) FROM {table} "
            "WHERE ymd <> dmy OR ymd <> mdy"
        )
        if orders != ["ymd"] and not year_may_lead:
            orders = [order for order in orders if order != "ymd"]
        if len(orders) > 1 and (example := first(" OR ".join(f"{orders[0]} <> {other}" for other in orders[1:]))):
            choices = " or ".join(f'"{self._option}={_format_like(example, order)}"' for order in orders)
            raise cells.error(column, f"has dates such as {example!r}, and none of them shows the order. Add {choices}")
        return orders[0], _format_like(unclear, orders[0]) if len(orders) == 1 else ""

    def _describe(self, name: str, table: str, day: str) -> None:
        """The latest date shows the order, and also the century of a year that has two digits."""
        if found := self._cells.fetch(f"SELECT text, {day} FROM {table} ORDER BY 2 DESC, 1 LIMIT 1"):
            [(text, days)] = found
            latest = np.datetime64(math.floor(days), "D")
            self._cells.say(f"Column {name!r} is read as dates. The latest, {text!r}, is {latest}.")


def _order_of(date_format: str) -> str:
    return "".join(re.findall(r"%-?([dmy])", re.sub("%[bB]", "%m", date_format).replace("%Y", "%y")))


def _format_like(example: str, order: str) -> str:
    """The format of `example`, if its three numbers are in this order."""
    mark = found[1] if (found := re.search(r"\d([-/. ])", example)) else "/"
    year = "%Y" if re.search(r"\d[/. -]+\d\d?[/. -]+\d{4}", example) else "%y"
    return mark.join(year if letter == "y" else f"%{letter}" for letter in order)


def _by_format(text: str, date_format: str) -> str:
    """%Y alone would take 22 for the year 22."""
    quoted = date_format.replace("'", "''")
    moment = _in_century(f"try_strptime({text}, '{quoted}')", date_format)
    return f"if(year({moment}) >= 1000, epoch({moment}) / 86400, NULL)"


def _in_century(moment: str, date_format: str) -> str:
    if "%y" not in date_format:
        return moment
    return f"({moment} - to_years(if(year({moment}) >= {FIRST_YEAR + 100}, 100, 0)))"


def _parse(cells: Cells, values: str, table: str, date_format: str) -> None:
    """Makes `table`, with each value once, and its day by the `given` format and in each of ORDERS."""
    iso = f"regexp_full_match(text, '{FORMS['date']}', 'i')"
    by_twelve = "try_strptime(clock, ['%I:%M%p', '%I:%M:%S%p', '%I:%M:%S.%f%p'])::TIME::VARCHAR"
    steps = {
        "given": f"{_by_format('text', date_format) if date_format else 'NULL'}::DOUBLE",
        "iso": f"if({iso}, epoch(TRY_CAST(text AS TIMESTAMPTZ)) / 86400, NULL)",
        "plain": r"regexp_replace(lower(strip_accents(text)), '\pZ+', ' ', 'g')",
        "clock": rf"upper(regexp_replace(regexp_extract(plain, '{CLOCK}', 1), ' ([-+ap])\.?(m?)\.?', '\1\2', 'g'))",
        "time_of_day": rf"coalesce({by_twelve}, regexp_replace(clock, '^(\d+:\d+)([-+]|$)', '\1:00\2'))",
        "day": f"regexp_replace(regexp_replace(plain, '{CLOCK}', ''), '{FILLERS}', '', 'g')",
        "bare": r"regexp_replace(day, '(\d)(st|nd|rd|th|er)\b', '\1')",
        "word": "regexp_extract(bare, 'q[1-4]|[a-z]+')",
        "month": "coalesce((SELECT short FROM months WHERE name = word), '?')",
        "spaced": f"trim(regexp_replace(replace(bare, word, ' ' || month || ' '), '{SEPARATORS}', ' ', 'g'))",
        # Excel writes April 2024 as Apr-24, but Apr 24 is a day of no year.
        "fields": r"if(regexp_full_match(plain, '[a-z]+\.? \d\d'), '', spaced)",
        "clear": f"coalesce(iso, {_days(CLEAR)})",
    }
    # One table for each step, since DuckDB would otherwise write a step out anew wherever it is used.
    chain = "".join(
        f", step{i + 1} AS MATERIALIZED (SELECT *, {value} AS {name} FROM step{i})"
        for i, (name, value) in enumerate(steps.items())
    )
    days = ", ".join(f"coalesce(clear, {_days(formats)}) AS {order}" for order, formats in ORDERS.items())
    months = _month_names()
    cells.fetch(
        f"""CREATE OR REPLACE TABLE {table} AS
        WITH months AS (SELECT unnest(split(?, ' ')) AS name, unnest(split(?, ' ')) AS short),
        step0 AS (SELECT value AS text, count(*) AS rows FROM {values} GROUP BY value){chain}
        SELECT text, rows, fields, given, {days} FROM step{len(steps)}""",
        " ".join(months),
        " ".join(months.values()),
    )


def _month_names() -> dict[str, str]:
    """Each name, and each start of one that no other month shares. A quarter stands for its first month."""
    starts = {
        (name[:length], names[:3].upper())
        for names in MONTHS
        for name in names.split()
        for length in range(3, len(name) + 1)
    }
    uses = Counter(start for start, _ in starts)
    quarters = {f"q{number + 1}": MONTHS[3 * number][:3].upper() for number in range(4)}
    return {start: month for start, month in sorted(starts) if uses[start] == 1} | quarters


def _days(formats: Iterable[str]) -> str:
    cases = []
    for each in formats:
        shape = " ".join(f"({(FIELDS if '%d' in each else MONTH_FIELDS)[field]})" for field in each.split())
        day = _in_century(f"try_strptime(fields, '{each}')", each)
        cases.append(f"WHEN regexp_full_match(fields, '{shape}') THEN {day}")
    moment = f"(CASE {' '.join(cases)} END)::DATE::VARCHAR || rtrim(' ' || time_of_day)"
    return f"epoch(TRY_CAST({moment} AS TIMESTAMPTZ)) / 86400"
