"""Reading text that a person saved. This is the only place that guesses an encoding."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import charset_normalizer

# What editors, Excel and PowerShell write. With more code pages to choose from, a short file is guessed wrong.
USUAL_ENCODINGS = ("ascii", "utf_8", "utf_16", "utf_32", "cp1252")
WITHOUT_BOM = ("utf_16_le", "utf_16_be")  # a line or two of Windows-1252 can pass for these


def guess_encoding(content: bytes, among: Sequence[str] = USUAL_ENCODINGS + WITHOUT_BOM) -> str | None:
    """A name for `bytes.decode`, or None if this is not text. A run's data depends on it, so it must not change."""
    with suppress(UnicodeDecodeError):  # first, since the library takes some good UTF-8 for Windows-1252
        if "\0" not in content.decode():
            return "utf_8"
    guess = charset_normalizer.from_bytes(content, cp_isolation=list(among), preemptive_behaviour=False).best()
    return guess.encoding if guess and "\0" not in str(guess) else None


def read_text(path: str | Path) -> str:
    """A small file in UTF-8, UTF-16, UTF-32 or Windows-1252, with no BOM, and with `\\n` for each line ending."""
    content = Path(path).read_bytes()
    text = content.decode(guess_encoding(content, USUAL_ENCODINGS) or "cp1252", errors="replace")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
