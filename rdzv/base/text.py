"""Reading a text file that a person saved. This is the only place that guesses an encoding."""

from pathlib import Path

import chardet

# What editors, Excel and PowerShell write. With more code pages to choose from, a short file is guessed wrong.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: str | Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with no BOM, and with `\\n` for each line ending."""
    content = Path(path).read_bytes()
    guess = chardet.detect(content, include_encodings=ENCODINGS, max_bytes=len(content) + 1)
    # chardet names no encoding for text with many control characters, such as a terminal's colours.
    text = content.decode(guess["encoding"] or "cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
