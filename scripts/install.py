"""Build .venv with rdzv and the build of torch that this machine needs. Any Python from 3.9 on can start this."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # nothing is installed yet

from rdzv import installation  # noqa: E402

PYTHONS = ["3.14", "3.13", "3.12", "3.11"]
TORCH_INDEX = "https://download.pytorch.org/whl"
NOT_AN_INTEL_MAC = "sys_platform != 'darwin' or platform_machine == 'arm64'"
LONGEST_WINDOWS_PATH = 259
LONGEST_PATH_IN_TORCH = 167
WINDOWS = sys.platform == "win32"
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if WINDOWS else "bin")


def pythons() -> Iterator[list[str]]:
    yield [sys.executable]
    # Homebrew's folders are often missing from the PATH that make sees.
    folders = os.pathsep.join([os.environ.get("PATH", ""), "/opt/homebrew/bin", "/usr/local/bin"])
    for version in PYTHONS:
        if found := shutil.which("py" if WINDOWS else f"python{version}", path=folders):
            yield [found, f"-{version}"] if WINDOWS else [found]


def find_python() -> list[str]:
    fits = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] not in {PYTHONS} or sys.maxsize < 2**32)"
    for python in pythons():
        if subprocess.run([*python, "-c", fits], capture_output=True).returncode == 0:
            return python
    sys.exit(
        f"rdzv needs a 64-bit Python {PYTHONS[-1]} to {PYTHONS[0]}, and this is {sys.version.split()[0]}.\n"
        "Install one (macOS: brew install python@3.13; Windows: winget install Python.Python.3.13), "
        "then run this again."
    )


def allows_long_paths() -> bool:
    if sys.platform == "win32":
        import winreg

        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Control\FileSystem") as key:
                return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
        except OSError:
            return False
    return True


def check_path_length() -> None:
    excess = len(str(VENV / "Lib" / "site-packages")) + 1 + LONGEST_PATH_IN_TORCH - LONGEST_WINDOWS_PATH
    if excess > 0 and not allows_long_paths():
        sys.exit(
            f"The path of this folder is {excess} characters too long for some of torch's files: {ROOT}\n"
            "Move it to a shorter one, such as C:\\rdzv. Or allow long paths, in a terminal run as administrator:\n"
            r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1 /f"
        )


def choose_build(asked: str) -> str | None:
    """None: the one that pip finds by itself."""
    if sys.platform == "darwin":
        return None  # it has one build
    if asked != "auto":
        return asked
    cards = installation.find_cards()
    if not cards:
        print("No NVIDIA driver found. If this PC has such a card, install its driver and run this again.")
        return None
    try:
        build = installation.choose_build(cards)
    except installation.Unsupported as error:
        sys.exit(f"{error}\nTo train on the CPU instead, run: {installation.INSTALLER} --torch cpu")
    print(f"Found {', '.join(card.name for card in cards)} with driver {cards[0].driver}: torch's {build} build fits.")
    return build


def run(*command: str | Path, fix: str) -> None:
    sys.stdout.flush()
    if subprocess.run([str(part) for part in command]).returncode != 0:
        sys.exit(f"The installation stopped; the cause is above. {fix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-dev", action="store_true", help="leave out the tools that the tests need")
    builds = ["auto", "cpu", *(build.name for build in installation.BUILDS)]
    parser.add_argument("--torch", choices=builds, default="auto", help="by default, the one that the driver supports")
    parser.add_argument("--torch-index", default=TORCH_INDEX, metavar="URL", help="a mirror of PyTorch's own index")
    arguments = parser.parse_args()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    check_path_length()
    build = choose_build(arguments.torch)
    if not shutil.which("pip", path=str(PROGRAMS)):
        run(*find_python(), "-m", "venv", VENV, fix="On Debian or Ubuntu: sudo apt install python3-venv")
    torch = f"torch=={installation.TESTED_TORCH}"
    print(f"Installing rdzv and {torch} into {VENV}. This takes a few minutes.")
    # In UTF-8 mode, as the folder's name may have letters that Windows' code page lacks.
    python = [str(PROGRAMS / "python"), "-X", "utf8"]
    pip, fix = [*python, "-m", "pip", "install", "--disable-pip-version-check"], "Check the network, then try again."
    if build:
        # With the build in its version, pip replaces another. Not quietly, since it is some gigabytes.
        run(*pip, f"{torch}+{build}", "--index-url", f"{arguments.torch_index.rstrip('/')}/{build}", fix=fix)
    project = f"{ROOT}[{'lightgbm,xgboost' if arguments.no_dev else 'dev'}]"
    run(*pip, "--quiet", f"{torch}; {NOT_AN_INTEL_MAC}", "--editable", project, fix=fix)
    run(PROGRAMS / "python", "-m", "rdzv.doctor.trial", fix="")
    activate = r".venv\Scripts\activate" if WINDOWS else "source .venv/bin/activate"
    print(f"Installed. To have `rdzv` and `torchrun` in a terminal: {activate}")


if __name__ == "__main__":
    main()
