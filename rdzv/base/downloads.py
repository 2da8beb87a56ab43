"""Getting data and programs once per machine, verified, and without root."""

import http.client
import shutil
import ssl
import subprocess
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import truststore
from filelock import FileLock, Timeout

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import replacing, sha256_of
from rdzv.base.paths import home
from rdzv.base.timeouts import timeouts


def cached(name: str, *sources: Callable[[], bytes], sha256: str | None = None) -> Path:
    """The file `name` in this machine's cache, filled from the first source that gives the right bytes.

    A source that cannot deliver raises `RdzvError`. A damaged copy in the cache is fetched again.
    """
    target = home() / "cache" / name
    with _locked(target):
        if target.exists() and sha256 in (None, sha256_of(target)):
            return target
        problems = []
        for source in sources:
            try:
                with replacing(target) as scratch:
                    scratch.write_bytes(source())
                    if sha256 not in (None, sha256_of(scratch)):
                        raise RdzvError(f"What arrived does not have the SHA-256 {sha256}.")
            except (RdzvError, OSError) as error:
                problems.append(f"  {error}")
            else:
                return target
    fix = f"Check the network and try again, or put the file at {target}"
    raise RdzvError("\n".join([f"Cannot get {name}:", *problems, fix]))


def download(url: str) -> bytes:
    say(f"Downloading {url}")
    # The system judges the certificate, since python.org's Python for macOS knows no certificate authority.
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()  # so that SSL_CERT_FILE counts on every system
    try:
        with urllib.request.urlopen(url, timeout=timeouts.download, context=context) as response:
            return bytes(response.read())
    except (OSError, http.client.HTTPException) as error:
        raise RdzvError(f"{url}: {getattr(error, 'reason', error)}") from error


def debian_package(package: str) -> Path:
    """A folder that holds the files of a Debian package, laid out as they would be under `/`."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise RdzvError(f"Debian's package {package}: this system has no apt.")
    target = home() / "cache" / "debian" / package
    with _locked(target):
        if not target.exists():
            say(f"Fetching Debian's package {package}")
            with tempfile.TemporaryDirectory(dir=target.parent) as name:
                scratch = Path(name).resolve()
                _apt_download(package, scratch)
                _run(scratch, "dpkg-deb", "--extract", str(next(scratch.glob("*.deb"))), "files")
                (scratch / "files").rename(target)
    return target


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


@contextmanager
def _locked(target: Path) -> Iterator[None]:
    """The workers of a machine start together; one fetches and the rest wait."""
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=5)
    except Timeout:
        say(f"Waiting for another process to fetch {target.name}")
        lock.acquire()
    except OSError as error:
        raise RdzvError(f"Cannot write the cache: {error}. Set RDZV_HOME to a writable folder.") from error
    try:
        yield
    finally:
        lock.release()
