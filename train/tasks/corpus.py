"""Text as UTF-8 bytes, the same however it was saved."""

import unicodedata
from pathlib import Path

import rdzv

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
SYSTEM_FILES = {"desktop.ini", "thumbs.db", "__macosx", "__pycache__"}


def read_corpus(path: Path, encoding: str | None = None) -> bytes:
    """A file, or every text file under a folder, in an order that is the same on every system."""
    try:
        if not path.is_dir():
            if (text := _read_text(path, encoding)) is None:
                raise rdzv.RdzvError(f"{path} is not plain text. If it is, name its encoding: task.encoding=NAME")
            return text.encode()
        names = {unicodedata.normalize("NFC", file.relative_to(path).as_posix()): file for file in path.rglob("*")}
        files = [names[name] for name in sorted(names) if names[name].is_file() and not _is_hidden(name)]
        texts = [_read_text(file, encoding) for file in files]
    except OSError as error:
        raise rdzv.RdzvError(
            f"Cannot read {Path(error.filename or path).absolute()}: {error.strerror}. "
            "task.path must name a text file or a folder on this machine."
        ) from error
    if skipped := [file.name for file, text in zip(files, texts, strict=True) if text is None]:
        rdzv.say(f"Left out {len(skipped)} of the files in {path}, which are not text: {', '.join(skipped[:5])}")
    return "".join(filter(None, texts)).encode()


def default_corpus() -> bytes:
    """Tiny Shakespeare or, on Debian without internet, Python's manual from its package."""
    return rdzv.cached("text/default.txt", shakespeare, _manual_instead).read_bytes()


def shakespeare() -> bytes:
    path = rdzv.cached("text/shakespeare.txt", lambda: rdzv.download(SHAKESPEARE_URL), sha256=SHAKESPEARE_SHA256)
    return path.read_bytes()


def python_manual() -> bytes:
    python = Path("/usr/bin/python3").resolve().name
    return read_corpus(rdzv.debian_package(f"{python}-doc") / f"usr/share/doc/{python}/html/_sources")


def _manual_instead() -> bytes:
    text = python_manual()
    rdzv.say("Tiny Shakespeare cannot be had here, so the default text is Python's manual.")
    return text


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part.lower() in SYSTEM_FILES for part in name.split("/"))


def _read_text(path: Path, encoding: str | None) -> str | None:
    """None for a file that is not text."""
    content = path.read_bytes()
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise rdzv.RdzvError(f"Cannot read {path} with task.encoding={encoding}: {error}") from error
    elif guess := rdzv.guess_encoding(content):
        if guess == "cp1252":
            rdzv.say(f"{path} is not Unicode, so it is read as Windows-1252. If that is wrong, set task.encoding.")
        # A rare UTF-16 file is taken for utf_16_le, and keeps its BOM. Dropping that would rename its stored runs.
        text = content.decode("utf-8-sig" if guess == "utf_8" else guess)
    else:
        return None
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.rstrip("\n") + "\n" if text else ""  # editors disagree about the last newline
