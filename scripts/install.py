"""Build .venv with rdzv and the tested torch. Any Python from 3.9 on can start this."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

TESTED_TORCH = "torch==2.13.0"
NOT_AN_INTEL_MAC = "sys_platform != 'darwin' or platform_machine == 'arm64'"
PYTHONS = ["3.14", "3.13", "3.12", "3.11"]
ROOT = Path(__file__).resolve().parent.parent


def find_python() -> str:
    if "{}.{}".format(*sys.version_info) in PYTHONS:
        return sys.executable
    # Homebrew's folders are often missing from the PATH that make sees.
    folders = os.pathsep.join([os.environ.get("PATH", ""), "/opt/homebrew/bin", "/usr/local/bin"])
    for version in PYTHONS:
        found = shutil.which(f"python{version}", path=folders)
        # pyenv puts a shim on the PATH even for a version that is switched off.
        if found and subprocess.run([found, "--version"], capture_output=True).returncode == 0:
            return found
    sys.exit(
        f"rdzv needs Python {PYTHONS[-1]} to {PYTHONS[0]}, and this is {sys.version.split()[0]}.\n"
        "Install one (macOS: brew install python@3.13; Windows: winget install Python.Python.3.13), "
        "then run this again."
    )


def run(*command: str | Path, fix: str) -> None:
    if subprocess.run([str(part) for part in command]).returncode != 0:
        sys.exit(f"The installation stopped; the cause is above. {fix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-dev", action="store_true", help="leave out the tools that `make test` needs")
    project = str(ROOT) if parser.parse_args().no_dev else f"{ROOT}[dev]"

    venv = ROOT / ".venv"
    scripts = venv / ("Scripts" if os.name == "nt" else "bin")
    if not shutil.which("pip", path=str(scripts)):
        run(find_python(), "-m", "venv", venv, fix="On Debian or Ubuntu: sudo apt install python3-venv")
    print(f"Installing rdzv and {TESTED_TORCH} into {venv}. This takes a few minutes.", flush=True)
    pip = [str(scripts / "python"), "-m", "pip", "install", "--quiet"]
    run(
        *pip,
        f"{TESTED_TORCH}; {NOT_AN_INTEL_MAC}",
        "--editable",
        project,
        fix="Check the network, then run this again.",
    )
    activate = r".venv\Scripts\activate" if os.name == "nt" else "source .venv/bin/activate"
    print(f"Installed. To have `rdzv` and `torchrun` in a terminal: {activate}")


if __name__ == "__main__":
    main()
