"""What the cells of a column mean, as SQL that gives numbers or labels."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import rdzv
from train.boosting.reading import Source

MISSING = ["", "na", "n/a", "n.a.", "nan", "null", "?", "#n/a", "#na", "<na>", "nat", "\\n"]
NO_NUMBER = ["none", "nil", "-", "--", "\u2013", "\u2014", "."]  # among labels, these are labels
NUMERIC_TYPES = ("INT", "FLOAT", "DOUBLE", "DECIMAL")
MOSTLY = 0.8
MINUS = "\u2212"
GAP = r" '\x{2019}\x{a0}\x{202f}\x{2009}"


def _number(decimal: str, thousands: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}([{thousands}{GAP}]\d{{2,3}})*[{thousands}{GAP}]\d{{3}}"
    return _signed(rf"(({whole})([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?")


def _signed(digits: str) -> str:
    sign, currency, amount = f"[-+{MINUS}]?", r"(\p{Sc}\pZ?)?", rf"({digits})(\pZ?[%\p{{Sc}}])?"
    return rf"({sign}{currency}|{currency}{sign}){amount}|\({currency}{amount}\)"


FORMS = {  # the first that fits counts
    "whole": _signed(rf"\d+(e[-+]?\d+)?|\d{{1,3}}([{GAP}]\d{{3}})+|inf|infinity"),
    "1.234": _signed(r"[1-9]\d{0,2}\.\d{3}"),
    "1,234": _signed(r"[1-9]\d{0,2},\d{3}"),
    ".": _number(".", ","),
    ",": _number(",", "."),
    "boolean": "true|false",
    "date": r"\d{4}[-/]\d\d?[-/]\d\d?([ t]\d.*)?",
    "local date": r"\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{2,4}( .*)?|[a-z]{3,9} \d\d?, \d{4}",
}
NUMBERS = {"whole", "1.234", "1,234", ".", ","}


class Tally(NamedTuple):
    rows: int
    example: str


class Cells:
    def __init__(
        self, source: Source, missing: Sequence[str], decimal: str | None, say: Callable[[str], None] = rdzv.say
    ) -> None:
        self.source = source
        self.say = say
        self._decimal = decimal
        self._types = [str(kind) for kind in source.database.sql("FROM file").types[:-1]]
        self._tallies: dict[str, dict[str, Tally]] = {}
        self.condition = "true"  # which rows count
        source.database.execute("SET VARIABLE missing = ?", [MISSING + [word.strip().lower() for word in missing]])

    def select(self, value: str) -> str:
        return f"(SELECT {value} AS value FROM file WHERE {self.condition})"

    def in_order(self, value: str) -> NDArray[np.float64]:
        """Some expressions become joins, whose threads hand their rows over in any order."""
        query = f"SELECT place, ({value})::DOUBLE AS value FROM file WHERE {self.condition}"
        found = self.source.database.sql(query).fetchnumpy()
        values: NDArray[np.float64] = np.ma.filled(found["value"], np.nan)
        return values[np.argsort(found["place"], kind="stable")]

    def fetch(self, query: str, *parameters: object) -> list[Any]:
        return self.source.database.execute(query, parameters).fetchall()

    def position(self, name: str, role: str) -> int:
        names, path = self.source.names, self.source.path
        if names.count(name) > 1:
            raise rdzv.RdzvError(f"{path} has {names.count(name)} columns named {name!r}. Rename all but one.")
        if name not in names:
            lowered = {other.lower(): other for other in names}
            close = difflib.get_close_matches(name.lower(), lowered, n=1)
            hint = f"Did you mean {lowered[close[0]]!r}?" if close else f"Its header has: {str(names[:30])[1:-1]}."
            raise rdzv.RdzvError(f"{path} has no column {name!r} ({role}). {hint}")
        return names.index(name)

    def labels(self, column: int) -> str:
        """Respelled so that 1.0 and True, as pandas writes them, are the labels 1 and true."""
        label = rf"regexp_replace({self.text(column)}, '^(-?\d+)[.,]00?$', '\1')"
        return (
            f"CASE WHEN list_contains(getvariable('missing'), lower({label})) THEN NULL "
            f"WHEN lower({label}) IN ('true', 'false') THEN lower({label}) ELSE {label} END"
        )

    def forms(self, column: int) -> dict[str, Tally]:
        """How often each of FORMS, or "text", occurs."""
        if self._is_numeric(column):
            return {}
        cases = " ".join(f"WHEN regexp_full_match(value, $${form}$$, 'i') THEN '{n}'" for n, form in FORMS.items())
        query = f"""SELECT CASE {cases} WHEN NOT list_contains(?, lower(value)) THEN 'text' END, count(*), min(value)
            FROM {self.select(self.text(column))} GROUP BY 1 ORDER BY 1"""
        if query not in self._tallies:
            self._tallies[query] = {form: Tally(*tally) for form, *tally in self.fetch(query, NO_NUMBER) if form}
        return self._tallies[query]

    def is_empty(self, column: int) -> bool:
        value = f"nullif(c{column}::DOUBLE, 'nan')" if self._is_numeric(column) else self.text(column)
        return not self.fetch(f"FROM {self.select(value)} WHERE value IS NOT NULL LIMIT 1")

    def has_words(self, column: int) -> bool:
        return bool(self.forms(column).keys() - NUMBERS)

    def is_mostly_numbers(self, column: int) -> bool:
        rows = [tally.rows if form in NUMBERS else -tally.rows for form, tally in self.forms(column).items()]
        return self._is_numeric(column) or sum(rows) > 0

    def is_text(self, column: int) -> bool:
        """False for numbers with a few stray texts, so that these are reported and do not make categories."""
        forms = self.forms(column)
        if "text" not in forms or len(forms) == 1:
            return "text" in forms
        [(rows, distinct)] = self.fetch(
            f"""SELECT count(value), count(DISTINCT value) FILTER (regexp_full_match(value, ?, 'i'))
            / count(DISTINCT value) FROM {self.select(self.text(column))}""",
            "|".join(FORMS.values()),
        )
        return bool(max(1 - forms["text"].rows / rows, distinct) < MOSTLY)

    def numbers(self, column: int, otherwise: str) -> str:
        """A boolean is 0 or 1, and a date is days since 1970. `otherwise` ends the advice in an error."""
        value = f"c{column}" if self._is_numeric(column) else self._parse(column, otherwise)
        kind = "FLOAT" if self._types[column] == "FLOAT" else "DOUBLE"
        codes = self.fetch(f"SELECT TRY_CAST(unnest(getvariable('missing')[{len(MISSING) + 1}:]) AS {kind})")
        for code in ["nan", *(code for (code,) in codes if code is not None)]:
            value = f"nullif({value}, '{code}'::DOUBLE)"
        return f"{value}::DOUBLE"

    def rough_numbers(self, column: int) -> str:
        """Never an error: what is no number is NULL, and the decimal mark is the likelier one."""
        if self._is_numeric(column):
            return f"c{column}"
        rows = {form: tally.rows for form, tally in self.forms(column).items()}
        commas = rows.get(",", 0) or ("1.234" in rows and self.source.delimiter not in (",", None))
        return self._with_mark(column, self._decimal or ("," if commas > rows.get(".", 0) else "."))

    def error(self, column: int, problem: str) -> rdzv.RdzvError:
        return rdzv.RdzvError(f"Column {self.source.names[column]!r} of {self.source.path} {problem}.")

    def _is_numeric(self, column: int) -> bool:
        kind = self._types[column].split("(")[0].removesuffix("EGER")
        return kind.endswith(NUMERIC_TYPES) and not self._types[column].endswith("]")

    def text(self, column: int) -> str:
        text = f"nfc_normalize(trim(c{column}::VARCHAR, ' \t\n\r\u00a0\u202f\u3000'))"
        return (
            rf"CASE WHEN regexp_full_match(c{column}::VARCHAR, '-?\d+([.,]\d+)?') THEN c{column}::VARCHAR "  # for speed
            f"WHEN NOT list_contains(getvariable('missing'), lower({text})) THEN {text} END"
        )

    def _parse(self, column: int, otherwise: str) -> str:
        forms, text = self.forms(column), self.text(column)
        rows = {form: tally.rows for form, tally in forms.items() if form != "text"}
        usual = max(NUMBERS, {"boolean"}, {"date"}, key=lambda kind: sum(rows.get(form, 0) for form in kind))
        if strays := [tally for form, tally in forms.items() if form not in usual]:
            raise self.error(
                column,
                f"should hold {'numbers' if usual == NUMBERS else f'{min(usual)}s'}, but has {strays[0].example!r}. "
                f'Fix that, or if it means "no value", add it to data.missing{otherwise}',
            )
        if "boolean" in usual:
            return f"TRY_CAST({text} AS BOOLEAN)::INT"
        if "date" in usual:
            days = f"epoch(TRY_CAST({text} AS TIMESTAMPTZ)) / 86400"
            bad = f"FROM {self.select(f'if({days} IS NULL, {text}, NULL)')} WHERE value GLOB '[0-9]*' LIMIT 1"
            if found := self.fetch(bad):
                [(value,)] = found
                raise self.error(column, f"has {value!r}, which is no date. Write it as YYYY-MM-DD HH:MM{otherwise}")
            return days
        return self._with_mark(column, self._decimal_mark(column))

    def _with_mark(self, column: int, mark: str) -> str:
        text = self.text(column)
        pointed = f"replace(replace({text}, '.', ''), ',', '.')" if mark == "," else text
        digits = rf"regexp_replace(translate({pointed}, '({MINUS}', '--'), $$[{GAP}\pZ\p{{Sc}}%,)]$$, '', 'g')"
        number = f"TRY_CAST({digits} AS DOUBLE) / if(contains(c{column}::VARCHAR, '%'), 100, 1)"
        return f"coalesce(TRY_CAST({pointed} AS DOUBLE), {number})"

    def _decimal_mark(self, column: int) -> str:
        """As set, or else as the column shows, or else as the other columns of numbers show."""
        forms = self.forms(column)
        marks = forms.keys() & {".", ","}
        if self._decimal:
            if wrong := marks - {self._decimal}:
                raise self.error(column, f"has {forms[wrong.pop()].example!r}, but data.decimal is {self._decimal!r}")
            return self._decimal
        if len(marks) == 2:
            raise self.error(
                column, f"has both {forms['.'].example!r} and {forms[','].example!r}. Use one decimal mark"
            )
        if marks or not (unclear := forms.get("1,234") or forms.get("1.234")):
            return min(marks, default=".")
        others = [found.keys() for found in map(self.forms, range(len(self._types))) if found.keys() <= NUMBERS]
        marks = {mark for mark in ".," if any(mark in found for found in others)}
        if len(marks) == 1:
            return marks.pop()
        if "1,234" not in forms and not marks and self.source.delimiter in (",", None):
            return "."  # whoever writes decimal commas does not also put commas between values
        raise self.error(
            column,
            f"has {unclear.example!r}, where the mark may set off decimals or thousands. "
            "Name the decimal mark: data.decimal=. or \"data.decimal=','\"",
        )
