"""Text as UTF-8 bytes, the same however it was saved."""

import unicodedata
from contextlib import suppress
from pathlib import Path

import charset_normalizer

import rdzv

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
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
    text: str | None
    if encoding:
        try:
            text = content.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise rdzv.RdzvError(f"Cannot read {path} with task.encoding={encoding}: {error}") from error
    else:
        text = _decode(path, content)
    if text is None:
        return None
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    return text.rstrip("\n") + "\n" if text else ""  # editors disagree about the last newline


def _decode(path: Path, content: bytes) -> str | None:
    with suppress(UnicodeDecodeError):  # first, since the guesser takes some good UTF-8 for Windows-1252
        if b"\0" not in content:
            return content.decode("utf-8-sig")
    guess = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    if guess is None or "\0" in (text := str(guess)):
        return None
    if guess.encoding == "cp1252":
        rdzv.say(f"{path} is not Unicode, so it is read as Windows-1252. If that is wrong, set task.encoding.")
    return text
