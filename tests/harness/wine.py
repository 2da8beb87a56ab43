"""Windows PCs: Windows' own Python and torch wheel under Wine, set up by the project's installer.

Everything that is a quirk of Wine, and not of Windows, is in this file.
"""

import email
import os
import platform
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version

from packaging.requirements import Requirement

from rdzv.base.identity import digest
from rdzv.installation import TESTED_TORCH
from tests.harness import tools
from tests.harness.lab import ROOT, STARTUP, Machine
from tests.harness.processes import Process

PYTHON = "3.11"
ON_WINDOWS = {"sys_platform": "win32", "platform_system": "Windows", "python_version": PYTHON, "extra": ""}
INSTALLED = ("dependencies", "optional-dependencies", "scripts", "entry-points")
ONLY_AS_SOURCE = ["python-etcd", "antlr4-python3-runtime==4.9.*"]
UNPACKED_OUTSIDE = [
    "networkx",
    "numpy",
    "pygments",
    "scipy",
    "sympy",
]  # of many files, each of which is dear under Wine
MODELS = ["auto", "encoder_decoder", "llama"]
# Wine's own copies of Microsoft's runtime lack functions that torch calls.
RUNTIME = "ucrtbase msvcp140 msvcp140_1 msvcp140_2 msvcp140_atomic_wait vcruntime140 vcruntime140_1 concrt140 vcomp140"
# With random addresses, about one process in a thousand has its heap where Windows keeps a page, and does not start.
WINE = ["setarch", "--addr-no-randomize", "wine"]
PIPED = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "bash", *WINE]  # Python there cannot write to our files


class Wine:
    def __init__(self):
        if sys.platform != "linux" or platform.machine() != "x86_64":
            tools.missing("Wine, on Linux and x86-64")
        tools.from_debian("wine", "wine", "wine64")
        self.system = tools.CACHE / f"windows-python-{PYTHON}"
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        recipe = [
            TESTED_TORCH,
            (ROOT / "scripts/install.py").read_text(),
            [project["project"][key] for key in INSTALLED],
        ]
        self.folder = tools.CACHE / "wine"
        self.project = self.folder / "rdzv"
        self.python = self.project / ".venv/Scripts/python.exe"
        self.environment = {
            "WINEPREFIX": str(self.folder / "prefix"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": f"mscoree,mshtml,winedbg.exe,winemenubuilder.exe=d;{RUNTIME.replace(' ', ',')}=n,b",
            "WINEPATH": f"Z:{self.system};Z:{self.system}/Library/bin",
            "KMP_AFFINITY": "disabled",  # Wine's account of the processors stops Intel's OpenMP
            "LC_ALL": "C.UTF-8",
            "PYTHONDONTWRITEBYTECODE": "",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": f"Z:{self.folder}/wheels",
            "PIP_NO_COMPILE": "0",  # pip reads this backwards; only what gets imported needs compiling
        }
        self._lock = tools.lock("wine").acquire()
        stamp = self.folder / f"complete-{digest(recipe)}"
        if not stamp.exists():
            self._build()
            stamp.touch()
        self._namespace = "none yet"

    def boot(self, namespace):
        """Wine's server opens all sockets, so it must be in the PC's network. It belongs to no test's process."""
        if namespace != self._namespace:
            self._shut_down()
            self._namespace, enter = namespace, ["ip", "netns", "exec", namespace] if namespace else []
            self._quietly(*enter, "wineserver", "--persistent")
            self._quietly(*enter, *WINE, "wineboot")

    def close(self):
        self._shut_down()
        self._lock.lock.release()

    def _shut_down(self):
        self._quietly("wineserver", "--kill")
        self._quietly("wineserver", "--wait")

    def copy_project(self, target):
        for name in ("rdzv", "train", "conf", "scripts"):
            shutil.copytree(ROOT / name, target / name, dirs_exist_ok=True)
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, target)

    def with_transformers(self):
        """A PYTHONPATH that adds transformers and Accelerate. Each import lists all models, so most are left out."""
        pins = {name: f"{name}=={version(name)}" for name in ("transformers", "accelerate")}
        folder = self.project / ".venv" / digest(pins)
        if not folder.exists():
            shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
            install = [sys.executable, "-m", "pip", "install", f"--target={partial}", "--no-compile"]
            install += ["--only-binary=:all:", "--platform=win_amd64", f"--python-version={PYTHON}"]
            tools.run(*install, pins["transformers"])
            tools.run(*install, "--no-deps", pins["accelerate"])
            installed = {path.name for path in (self.project / ".venv/Lib/site-packages").iterdir()}
            unwanted = [path for path in partial.glob("*/") if path.name in installed]
            unwanted += [path for path in partial.glob("transformers/models/*/") if path.name not in MODELS]
            for path in unwanted:
                shutil.rmtree(path)
            partial.rename(folder)
        return f"Z:{ROOT};Z:{STARTUP};Z:{folder}"

    def _build(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        tools.from_conda_forge(self.system, "--platform=win-64", "vc14_runtime", "ucrt", f"python={PYTHON}")
        for made_for_linux in ("lib", "bin"):  # Wine would take `lib` for `Lib`
            shutil.rmtree(self.system / made_for_linux, ignore_errors=True)
        self._fetch_wheels(self.folder / "wheels")
        self._spare_the_installer_files(self.folder / "wheels")
        self._quietly(*WINE, "winecfg", "-v", "win10")
        self._add_random_numbers(self.folder / "prefix/drive_c/windows/system32/bcryptprimitives.dll")
        self.copy_project(self.project)
        install = [self.system / "python.exe", self.project / "scripts/install.py", "--no-dev", "--no-finetune"]
        # Linux shares the CPU out among sessions. In pytest's own, this would get little beside the other tests.
        tools.run(*PIPED, *install, env=os.environ | self.environment, start_new_session=True)
        self._quietly("wineserver", "--wait")

    def _fetch_wheels(self, folder):
        """pip judges a dependency's conditions by the system that it runs on, so torch's are judged here."""
        pip = [sys.executable, "-m", "pip"]
        download = [*pip, "download", f"--dest={folder}", f"--find-links={folder}", "--only-binary=:all:"]
        download += ["--platform=win_amd64", f"--python-version={PYTHON}"]
        tools.run(*pip, "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={folder}", *ONLY_AS_SOURCE)
        tools.run(*download, "--no-deps", f"torch=={TESTED_TORCH}")
        with zipfile.ZipFile(next(folder.glob("torch-*.whl"))) as wheel:
            metadata = email.message_from_bytes(wheel.read(f"torch-{TESTED_TORCH}.dist-info/METADATA"))
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())
        extras = project["project"]["optional-dependencies"]
        lines = [*metadata.get_all("Requires-Dist"), *project["project"]["dependencies"]]
        lines += [*extras["lightgbm"], *extras["xgboost"]]
        needs = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(ON_WINDOWS)]
        wanted = [f"{each.name}{each.specifier}" for each in needs if each.name != "torch"]
        tools.run(*download, *wanted, *project["build-system"]["requires"], "editables", "colorama", "pip")

    def _spare_the_installer_files(self, wheels):
        """Three quarters of torch's files are headers for C++."""
        with zipfile.ZipFile(next(wheels.glob("torch-*.whl")), "a") as wheel:
            wheel.filelist = [each for each in wheel.filelist if not each.filename.startswith("torch/include/")]
            wheel.comment = b""  # makes it write its list of files anew
        for name in UNPACKED_OUTSIDE:
            shutil.unpack_archive(next(wheels.glob(f"{name}-*.whl")), self.project / ".venv/Lib/site-packages", "zip")

    def _add_random_numbers(self, library):
        """Code written in Rust wants this library, which Wine 8 lacks. Its one function exists under another name."""
        if not library.exists():
            linker = tools.from_debian("x86_64-w64-mingw32-ld", "binutils-mingw-w64-x86-64")
            exports, empty = self.folder / "exports.def", self.folder / "empty.o"
            exports.write_text(f"LIBRARY {library.name}\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n")
            tools.run("x86_64-w64-mingw32-as", "-o", empty, os.devnull)
            tools.run(linker, "--shared", "--entry=0", "-o", library, empty, exports)

    def _quietly(self, *command):
        nowhere = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.run(command, env=os.environ | self.environment, **nowhere)


class WindowsProcess(Process):
    def ctrl_c(self):
        """A console tells every program that is attached to it."""
        self._signal_all([each for each in self.family() if each.name().endswith(".exe")], signal.SIGINT)


class WindowsPC(Machine):
    """It runs this checkout's code, with the installed environment."""

    process = WindowsProcess

    def __init__(self, lab, name, wine):
        super().__init__(lab, name)
        self.wine = wine
        self.folder_from_inside = self.folder  # Wine's server opens the files, and sees the disk as we do
        wine.boot(self.port.namespace if self.port else None)
        self.launcher = wine.python.with_name("torchrun.exe")

    def start(self, *command, env=None):
        python = {"PYTHONPATH": f"Z:{ROOT};Z:{STARTUP}", "PYTHONUNBUFFERED": None}
        python["RDZV_HOME"] = f"Z:{self.lab.home}"
        return super().start(*PIPED, *command, env=self.wine.environment | python | (env or {}))

    def python(self, *arguments, env=None):
        return self.start(self.wine.python, *arguments, env=env)
