"""The hosts file: a line for each PC, with what `ssh` calls it and then any `key=value` options."""

import shlex
from itertools import takewhile
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from rdzv.base.errors import RdzvError
from rdzv.base.text import read_text

_EXAMPLE = r'A line looks like: me@192.168.1.30 folder="C:\my rdzv" workers=2 port=22'
_STRAIGHT_QUOTES = str.maketrans("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '""')


class Host(BaseModel, frozen=True, extra="forbid"):
    destination: str = Field(pattern=r"^[^-\s=][^\s=]*$")  # ssh must not take it for a flag
    folder: str = Field(default="rdzv-node", min_length=1)  # from the user's home
    workers: int | None = Field(default=None, ge=1)  # by default one for each GPU
    port: int | None = Field(default=None, ge=1, le=65535)


def read_hosts(path: Path) -> list[Host]:
    try:
        text = read_text(path).translate(_STRAIGHT_QUOTES)
    except OSError as error:
        from_notepad = path.with_name(f"{path.name}.txt")
        hint = f" There is a {from_notepad.name}, though." if from_notepad.exists() else ""
        raise RdzvError(f"Cannot read the hosts file {path}: {error.strerror}.{hint}\n{_EXAMPLE}") from error
    hosts: dict[tuple[str, int | None], Host] = {}
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if (host := _parse(line)) and hosts.setdefault((host.destination, host.port), host) is not host:
                raise ValueError(f"{host.destination} is listed twice")
        except ValidationError as error:
            first = error.errors()[0]
            raise RdzvError(f"{path}, line {number}: {first['loc'][0]}: {first['msg']}.\n{_EXAMPLE}") from error
        except ValueError as error:
            raise RdzvError(f"{path}, line {number}: {error}.\n{_EXAMPLE}") from error
    if not hosts:
        raise RdzvError(f"{path} lists no PC. {_EXAMPLE}")
    return list(hosts.values())


def _parse(line: str) -> Host | None:
    lexer = shlex.shlex(line, posix=True)
    lexer.escape, lexer.quotes, lexer.whitespace_split = "", '"', True  # a backslash is part of a Windows path
    lexer.whitespace += "\N{NO-BREAK SPACE}"
    lexer.commenters = ""  # or one could begin inside a word
    if not (words := list(takewhile(lambda word: not word.startswith("#"), lexer))):
        return None
    if stray := [word for word in words[1:] if "=" not in word]:
        raise ValueError(f"{stray[0]} is not key=value. Put quotes round a value that has a space")
    return Host.model_validate({**dict(word.partition("=")[::2] for word in words[1:]), "destination": words[0]})
