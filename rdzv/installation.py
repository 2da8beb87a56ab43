"""Which build of torch this machine needs. The installer uses it too, so it needs only Python 3.9."""

from __future__ import annotations

import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

TESTED_TORCH = "2.13.0"
INSTALLER = r"py scripts\install.py" if sys.platform == "win32" else "python3 scripts/install.py"
NO_GLOO = (
    "This torch has no working Gloo, which carries gradients between PCs (on Windows, 2.8 to 2.10 lack it). "
    f"To get one that has, run this in the project's folder: {INSTALLER}"
)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: float | None  # old drivers do not tell
    driver: int


@dataclass(frozen=True)
class Build:
    name: str
    oldest_driver: int
    oldest_gpu: float
    newest_gpu: float

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.capability is None or self.oldest_gpu <= gpu.capability <= self.newest_gpu


# From the support matrix in torch's RELEASE.md. A driver runs every CUDA of its own major version.
BUILDS = [Build("cu130", 580, 7.5, 99), Build("cu126", 528, 5.0, 9.9)]


class Unsupported(Exception):
    """No CUDA build fits. The text says what to do."""


def _ask_driver(fields: str) -> list[dict[str, str]]:
    """A row for each GPU, or none if the driver does not know a field. NVML's library is not installed yet."""
    # WSL2 has the program in a folder that is not on every shell's PATH.
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path="/usr/lib/wsl/lib")
    if not program:
        return []
    command, names = [program, f"--query-gpu={fields}", "--format=csv,noheader"], fields.split(",")
    try:
        text = subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.strip().split(", ") for line in text.splitlines()]
    return [dict(zip(names, row)) for row in rows if len(row) >= len(names)]


def find_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that the driver shows."""
    for fields in ("driver_version,compute_cap,name", "driver_version,name"):
        with suppress(ValueError):
            if gpus := [_gpu(row) for row in _ask_driver(fields)]:
                return gpus
    return []


def _gpu(row: dict[str, str]) -> Gpu:
    capability = float(row["compute_cap"]) if "compute_cap" in row else None
    return Gpu(row["name"].strip(), capability, int(row["driver_version"].partition(".")[0]))


def choose_build(gpus: list[Gpu]) -> str:
    """The newest build that all GPUs can run or, if none can, that the newest GPU can."""
    newest = max(gpus, key=lambda gpu: gpu.capability or 0)
    fitting = [build for build in BUILDS if all(map(build.runs_on, gpus))]
    fitting = fitting or [build for build in BUILDS if build.runs_on(newest)]
    if not fitting:
        raise Unsupported(f"The {newest.name} is too old for torch {TESTED_TORCH}.")
    for build in fitting:
        if newest.driver >= build.oldest_driver:
            return build.name
    raise Unsupported(
        f"The {newest.name} has NVIDIA driver {newest.driver}, and torch needs {fitting[-1].oldest_driver} or later. "
        f"Update the driver, then run: {INSTALLER}"
    )


def why_no_cuda(cuda_version: str | None) -> str | None:
    """Why a torch built for this CUDA cannot use the machine's NVIDIA GPU, with the fix. None: it has no GPU."""
    gpus = find_gpus()
    if not gpus:
        return None
    try:
        wanted = choose_build(gpus)
    except Unsupported as error:
        return str(error)
    if cuda_version and wanted == f"cu{cuda_version.replace('.', '')}":
        return f"torch cannot start CUDA on the {gpus[0].name}. Restart the PC, or install its driver again."
    kind = f"is built for CUDA {cuda_version}" if cuda_version else "is the CPU-only build"
    return (
        f"This PC's {gpus[0].name} needs torch's {wanted} build, and the installed torch {kind}. "
        f"To replace it, run this in the project's folder: {INSTALLER}"
    )
