"""Programs that some tests need and pip cannot give. They are fetched once, into the user's cache."""

import os
import shutil
import subprocess

import platformdirs
import pytest
from filelock import FileLock

CACHE = platformdirs.user_cache_path("rdzv-tests")


def missing(what):
    """A skip at home. CI sets the variable, so that it cannot pass by skipping."""
    (pytest.fail if os.environ.get("RDZV_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    output = done.stdout.decode(errors="replace")
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{output}"
    return output


def lock(name):
    CACHE.mkdir(parents=True, exist_ok=True)
    return FileLock(CACHE / f"{name}.lock")


def from_debian(program, *packages):
    with lock("apt"):
        if not shutil.which(program):
            if not (shutil.which("apt-get") and os.geteuid() == 0):
                missing(f"{program}; on Debian or Ubuntu: sudo apt install {' '.join(packages)}")
            run("apt-get", "update")
            run("apt-get", "install", "--yes", "--no-install-recommends", *packages)
    return program


def from_conda_forge(folder, *packages):
    if not shutil.which("micromamba"):
        missing(f"micromamba, to fetch {packages[-1]} from conda-forge")
    with lock("conda"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            where = ["--root-prefix", CACHE / "conda", "--prefix", folder]
            run("micromamba", "create", "--yes", *where, "--channel", "conda-forge", *packages)
            (folder / "complete").touch()
    return folder


def program(name, package):
    return shutil.which(name) or from_conda_forge(CACHE / package, package) / "bin" / name
