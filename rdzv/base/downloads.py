"""Getting data and programs once per machine, verified, and without root."""

import http.client
import shutil
import ssl
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import truststore

from rdzv.base.cache import cache_entry, cache_path
from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import sha256_of
from rdzv.base.timeouts import timeouts

CHUNK_BYTES = 1 << 20


def cached(name: str, *sources: str | Callable[[], bytes], sha256: str | None = None) -> Path:
    """The file `name` in this machine's cache, filled from the first source that gives the right bytes.

    A source is a URL, which is streamed to disk, or a function that returns the bytes or raises `RdzvError`.
    A damaged copy in the cache is fetched again.
    """

    def is_valid(path: Path) -> bool:
        return path.exists() and (sha256 is None or sha256_of(path) == sha256)

    def fill(unfinished: Path) -> None:
        problems = []
        for source in sources:
            try:
                if isinstance(source, str):
                    download_to(source, unfinished)
                else:
                    unfinished.write_bytes(source())
            except (RdzvError, OSError) as error:
                problems.append(f"  {error}")
                continue
            if is_valid(unfinished):
                return
            problems.append(f"  What arrived does not have the SHA-256 {sha256}.")
        unfinished.unlink(missing_ok=True)
        fix = f"Check the network and try again, or put the file at {cache_path(name)}"
        raise RdzvError("\n".join([f"Cannot get {name}:", *problems, fix]))

    return cache_entry(name, fill, is_valid=is_valid)


def download(url: str) -> bytes:
    """The whole content, in memory. For a large file, give its URL to `cached`."""
    return b"".join(_chunks_of(url))


def download_to(url: str, target: Path) -> None:
    with target.open("wb") as file:
        file.writelines(_chunks_of(url))


def _chunks_of(url: str) -> Iterator[bytes]:
    """With urllib, which follows the system's proxy settings. The coordinator's client must ignore those."""
    say(f"Downloading {url}")
    # The system judges the certificate, since python.org's Python for macOS knows no certificate authority.
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()  # so that SSL_CERT_FILE counts on every system
    try:
        with urllib.request.urlopen(url, timeout=timeouts.download, context=context) as response:
            while chunk := response.read(CHUNK_BYTES):
                yield chunk
            if missing := getattr(response, "length", None):  # only a read of the whole body checks this by itself
                raise RdzvError(f"{url}: the connection broke with {missing:,} bytes to go")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise RdzvError(f"{url}: {getattr(error, 'reason', error)}") from error


def debian_package(package: str) -> Path:
    """A folder that holds the files of a Debian package, laid out as they would be under `/`."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise RdzvError(f"Debian's package {package}: this system has no apt.")

    def fill(unfinished: Path) -> None:
        say(f"Fetching Debian's package {package}")
        shutil.rmtree(unfinished, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=unfinished.parent) as name:
            scratch = Path(name).resolve()
            _apt_download(package, scratch)
            _run(scratch, "dpkg-deb", "--extract", str(next(scratch.glob("*.deb"))), str(unfinished.resolve()))

    return cache_entry(f"debian/{package}", fill)


def _apt_download(package: str, folder: Path) -> None:
    """apt checks the package against its signed index."""
    try:
        _run(folder, "apt-get", "download", "--", package)
    except RdzvError:
        # The system's index is missing or old, and only root may update it: use one of our own.
        (folder / "lists" / "partial").mkdir(parents=True)
        private = ["-o", f"Dir::State::Lists={folder / 'lists'}", "-o", f"Dir::Cache={folder}"]
        _run(folder, "apt-get", *private, "update", check=False)  # one dead source fails it, harmlessly
        _run(folder, "apt-get", *private, "download", "--", package)


def _run(folder: Path, *command: str, check: bool = True) -> None:
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=timeouts.apt
        )
    except subprocess.TimeoutExpired as error:
        raise RdzvError(f"{command[0]} did not finish in {timeouts.apt} s.") from error
    if check and done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise RdzvError(f"{command[0]}: {last_line}")
