"""Build .venv with rdzv and the build of torch that this machine needs. Any Python from 3.9 on can start this."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # nothing is installed yet

from rdzv import installation  # noqa: E402

PYTHONS = ["3.14", "3.13", "3.12", "3.11"]
TORCH_INDEX = "https://download.pytorch.org/whl"
PIP = "pip>=25"  # older ones are slower, and some refuse the packages on PyTorch's index that have _ in their names
TORCH = [
    f"torch=={installation.TESTED_TORCH}; sys_platform != 'darwin'",
    # For macOS 13 and older, the last torch is 2.11. An Intel Mac gets none.
    f"torch<={installation.TESTED_TORCH}; sys_platform == 'darwin' and platform_machine == 'arm64'",
]
FETCH_ETCD = "import rdzv, rdzv.server.etcd_binary as etcd; rdzv.explain_errors(); etcd.find_etcd()"
ONLY_FOR_TRAINING = ["torch", "hydra-core", "nvidia-ml-py", "omegaconf"]
LONGEST_WINDOWS_PATH = 259
LONGEST_PATH_IN_TORCH = 167
WINDOWS = sys.platform == "win32"
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if WINDOWS else "bin")
# In UTF-8 mode, as the folder's name may have letters that Windows' code page lacks.
VENV_PYTHON = [str(PROGRAMS / "python"), "-X", "utf8"]

STOPPED = "The installation stopped; the cause is above."
SUPPORTED = (
    f"rdzv installs with Python {PYTHONS[-1]} to {PYTHONS[0]} on macOS 12 or later, on Windows for x64, "
    "and on Linux with glibc 2.28 or later."
)
# What pip says. When it cannot reach its index, it also says that it found no distribution.
FULL_DISK = r"No space left|not enough space|Disk quota exceeded"
BAD_NETWORK = r"Retrying \(|Connection\w*Error|ProxyError|SSLError|timed out|Connection broken|incomplete-download"
NO_WHEEL = r"No matching distribution|no matching distributions|Failed (building wheel|to build)|metadata-generation"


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
    gpus = installation.find_gpus()
    if not gpus:
        print("No NVIDIA driver found. If this PC has an NVIDIA GPU, install its driver and run this again.")
        return None
    try:
        build = installation.choose_build(gpus)
    except installation.Unsupported as error:
        sys.exit(f"{error}\nTo train on the CPU instead, run: {installation.INSTALLER} --torch cpu")
    print(f"Found {', '.join(gpu.name for gpu in gpus)} with driver {gpus[0].driver}: torch's {build} build fits.")
    return build


def starts(program: str) -> bool:
    try:
        return subprocess.run([str(PROGRAMS / program), "--version"], capture_output=True).returncode == 0
    except OSError:
        return False


def make_venv() -> None:
    """pip's launcher stops working when its Python is removed or replaced, and when the folder is moved."""
    if starts("pip"):
        return
    only_lacks_pip = starts("python") and not shutil.which("pip", path=str(PROGRAMS))
    command = [*find_python(), "-m", "venv", str(VENV)]
    if (VENV / "pyvenv.cfg").exists() and not only_lacks_pip:
        print(f"{VENV} no longer works, as its Python is gone or the folder has moved. Building it again.", flush=True)
        command.append("--clear")
    if subprocess.run(command).returncode != 0:
        sys.exit(f"{STOPPED} On Debian or Ubuntu: sudo apt install python3-venv")


def ask_venv(code: str, *arguments: str) -> str:
    """The Python in .venv may be newer than this one, or be made for another processor."""
    done = subprocess.run([*VENV_PYTHON, "-c", code, *arguments], stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode != 0:
        sys.exit(STOPPED)
    return done.stdout.strip()


def coordinator_requirements() -> list[str]:
    read = "import sys, tomllib; print(*tomllib.load(open(sys.argv[1], 'rb'))['project']['dependencies'], sep='\\n')"
    lines = ask_venv(read, str(ROOT / "pyproject.toml")).splitlines()
    return [line for line in lines if re.split(r"[^\w.-]", line)[0] not in ONLY_FOR_TRAINING]


def pip_install(*arguments: str) -> str | None:
    """Gives pip's errors if it failed. They are also shown as they come."""
    # A package's newest release may have no wheel for an older system, and a user has no compiler.
    command = [*VENV_PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--prefer-binary", *arguments]
    sys.stdout.flush()
    errors = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", errors="replace") as pip:
        for line in pip.stderr or ():
            print(line, end="", file=sys.stderr, flush=True)
            errors += line
    return errors if pip.returncode else None


def advice_on(errors: str) -> str:
    if re.search(FULL_DISK, errors):
        return f"The disk is full. Make room for {VENV}, and in {tempfile.gettempdir()}, then try again."
    if re.search(BAD_NETWORK, errors):
        return "Check the network, then try again."
    if re.search(NO_WHEEL, errors):
        system = ask_venv("import platform as p; print('Python', p.python_version(), 'on', p.platform(terse=True))")
        return f"pip found no ready-made build of that package for {system}, or its index lacks it.\n{SUPPORTED}"
    return ""


def install(*arguments: str) -> None:
    if (errors := pip_install(*arguments)) is not None:
        sys.exit(f"{STOPPED} {advice_on(errors)}".strip())


def upgrade_pip() -> None:
    if pip_install("--quiet", PIP) is not None:
        print("Going on with the older pip.")


def install_coordinator() -> None:
    print(f"Installing rdzv without torch into {VENV}.")
    upgrade_pip()
    # Python compiles the few modules that get imported faster than pip compiles all of them.
    install("--quiet", "--no-compile", "--no-warn-conflicts", *coordinator_requirements())
    install("--quiet", "--no-deps", "--editable", str(ROOT))
    print(f"That is all that a coordinator needs. To train here, or for a notebook: {installation.INSTALLER}")


def install_everything(build: str | None, torch_index: str, extras: str) -> None:
    print(f"Installing rdzv and torch into {VENV}. This takes a few minutes.")
    upgrade_pip()
    if build:
        # With the build in its version, pip replaces another. Not quietly, since it is some gigabytes.
        install(f"torch=={installation.TESTED_TORCH}+{build}", "--index-url", f"{torch_index.rstrip('/')}/{build}")
    install("--quiet", *TORCH, "--editable", f"{ROOT}[{extras}]")
    sys.stdout.flush()
    if subprocess.run([str(PROGRAMS / "python"), "-m", "rdzv.tools.doctor.trial"]).returncode != 0:
        sys.exit(STOPPED)
    if extras == "dev" and installation.find_gpus():
        subprocess.run([str(PROGRAMS / "python"), "-c", FETCH_ETCD])  # so that `make gpu-check` needs no network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator", action="store_true", help="only what `rdzv` itself needs, without torch")
    parser.add_argument("--no-dev", action="store_true", help="leave out the tools that the tests need")
    parser.add_argument(
        "--no-finetune", action="store_true", help="with --no-dev: also leave out transformers, peft and bitsandbytes"
    )
    builds = ["auto", "cpu", *(build.name for build in installation.BUILDS)]
    parser.add_argument("--torch", choices=builds, default="auto", help="by default, the one that the driver supports")
    parser.add_argument("--torch-index", default=TORCH_INDEX, metavar="URL", help="a mirror of PyTorch's own index")
    arguments = parser.parse_args()
    if arguments.no_finetune and not arguments.no_dev:
        parser.error("the tests need the libraries for fine-tuning, so --no-finetune needs --no-dev")
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]

    if arguments.coordinator:
        make_venv()
        install_coordinator()
    else:
        check_path_length()
        build = choose_build(arguments.torch)
        make_venv()
        for_users = "lightgbm,xgboost" if arguments.no_finetune else "finetune,lightgbm,xgboost"
        install_everything(build, arguments.torch_index, for_users if arguments.no_dev else "dev")
    activate = r".venv\Scripts\activate" if WINDOWS else "source .venv/bin/activate"
    print(f"Installed. To use it in a terminal: {activate}")


if __name__ == "__main__":
    main()
