"""Finding an etcd program, or getting one."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rdzv.base.cache import cache_entry
from rdzv.base.console import say
from rdzv.base.downloads import debian_package, download, download_to
from rdzv.base.errors import RdzvError
from rdzv.base.files import sha256_of
from rdzv.base.timeouts import timeouts

OLDEST = (3, 4)
RELEASE = "v3.5.21"  # 3.5 is the last series with the v2 API, which RDZV_STOCK=1 needs
RELEASES_URL = "https://github.com/etcd-io/etcd/releases/download"
HOMEBREW_FOLDERS = ["/opt/homebrew/bin", "/usr/local/bin", "/home/linuxbrew/.linuxbrew/bin"]


@dataclass(frozen=True)
class EtcdBinary:
    path: Path
    version: tuple[int, ...]

    @property
    def has_v2_api(self) -> bool:
        return self.version < (3, 6)


def environment() -> dict[str, str]:
    """etcd reads settings from ETCD_* variables, and exits if one of them meets a flag."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ETCD_")}
    if _architecture() == "arm64":
        variables["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # 3.4 refuses Arm without it
    return variables


def find_etcd() -> EtcdBinary:
    if chosen := os.environ.get("RDZV_ETCD"):
        try:
            return _inspect(Path(chosen).expanduser())
        except RdzvError as error:
            raise RdzvError(f"RDZV_ETCD: {error} Point it at an etcd program, or unset it.") from error
    sources: list[Callable[[], Path]] = [_installed, _from_homebrew, _from_debian, _from_release]
    problems = []
    for source in sources:
        try:
            return _inspect(source())
        except RdzvError as error:
            problems.append(str(error).replace("\n", "\n  "))
    raise RdzvError(
        "Found no etcd, and could not get one:\n  " + "\n  ".join(problems) + "\n"
        "Install it (macOS: brew install etcd; Debian: apt install etcd-server), or set RDZV_ETCD to its path."
    )


def _inspect(path: Path) -> EtcdBinary:
    try:
        command = [str(path), "--version"]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeouts.etcd_version, env=environment()
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RdzvError(f"{path} cannot be run ({getattr(error, 'strerror', 'it hangs')}).") from error
    if not (match := re.search(r"etcd Version: (\d+)\.(\d+)\.(\d+)", done.stdout)):
        raise RdzvError(f"{path} is not etcd.")
    version = tuple(map(int, match.groups()))
    if version < OLDEST:
        raise RdzvError(f"{path} is etcd {'.'.join(match.groups())}, and rdzv needs 3.4 or later.")
    return EtcdBinary(path, version)


def _which(program: str) -> Path:
    found = shutil.which(program) or shutil.which(program, path=os.pathsep.join(HOMEBREW_FOLDERS))
    if not found:
        raise RdzvError(f"No {program} on the PATH.")
    return Path(found)


def _installed() -> Path:
    return _which("etcd")


def _from_homebrew() -> Path:
    brew = _which("brew")
    say("Installing etcd: brew install etcd")
    # Updating itself first would take minutes, and compiling etcd for an older macOS far longer than our own download.
    quickly = {"HOMEBREW_NO_AUTO_UPDATE": "1", "HOMEBREW_NO_INSTALL_CLEANUP": "1"}
    command = [str(brew), "install", "--force-bottle", "etcd"]
    if subprocess.run(command, stdin=subprocess.DEVNULL, env=quickly | dict(os.environ)).returncode != 0:
        raise RdzvError("`brew install etcd` failed.")
    return brew.with_name("etcd")


def _from_debian() -> Path:
    return debian_package("etcd-server") / "usr/bin/etcd"


def _from_release() -> Path:
    folder = f"etcd-{RELEASE}-{platform.system().lower()}-{_architecture()}"
    bundle = folder + (".tar.gz" if sys.platform == "linux" else ".zip")
    program = f"{folder}/etcd{'.exe' if sys.platform == 'win32' else ''}"

    def fill(unfinished: Path) -> None:
        checksums = download(f"{RELEASES_URL}/{RELEASE}/SHA256SUMS").decode(errors="replace")
        with tempfile.TemporaryDirectory(dir=unfinished.parent) as scratch:
            download_to(f"{RELEASES_URL}/{RELEASE}/{bundle}", downloaded := Path(scratch, bundle))
            if [sha256_of(downloaded), bundle] not in map(str.split, checksums.splitlines()):
                raise RdzvError(f"{bundle} does not match its published checksum.")
            _extract(downloaded, program, unfinished)

    path = cache_entry(program, fill)
    path.chmod(0o755)
    return path


def _extract(bundle: Path, member: str, target: Path) -> None:
    with ExitStack() as opened:
        if bundle.suffix == ".zip":
            source: IO[bytes] | None = opened.enter_context(zipfile.ZipFile(bundle)).open(member)
        else:
            source = opened.enter_context(tarfile.open(bundle)).extractfile(member)
        assert source is not None
        shutil.copyfileobj(opened.enter_context(source), opened.enter_context(target.open("wb")))


def _architecture() -> str:
    machine = platform.machine().lower()
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
