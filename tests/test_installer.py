"""What each machine gets, and what it hears when that fails. tests/test_launch.py installs for real."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from uv import find_uv_bin

import rdzv
from rdzv.base.addresses import free_port
from rdzv.installation import TESTED_TORCH, Gpu, Unsupported, choose_build, find_gpus, why_no_cuda
from rdzv.tools.ssh import remote
from scripts import install
from tests.harness import tools
from tests.harness.lab import ROOT
from tests.harness.wine import ONLY_AS_SOURCE
from tests.workload.job import Job

RTX_2080 = "581.29, 7.5, NVIDIA GeForce RTX 2080"
SYSTEMS = [  # with the oldest macOS, and the torch that it gets
    ("x86_64-manylinux_2_28", "", TESTED_TORCH),
    ("aarch64-manylinux_2_28", "", TESTED_TORCH),
    ("x86_64-pc-windows-msvc", "", TESTED_TORCH),
    ("aarch64-apple-darwin", "14.0", TESTED_TORCH),
    ("aarch64-apple-darwin", "12.0", "2.11.0"),
    ("x86_64-apple-darwin", "12.0", None),
]


def write_program(path, text):
    if sys.platform == "win32":
        pytest.skip("the stand-ins are shell scripts")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'driver'}{os.pathsep}{os.environ['PATH']}")
    return lambda answer, first="": write_program(tmp_path / "driver/nvidia-smi", f"{first}\nprintf '{answer}\\r\\n'")


@pytest.fixture
def project(tmp_path):
    """Its .venv has a Python that prints what it was asked to run with -m."""
    for name in ("scripts", "rdzv"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    write_program(tmp_path / ".venv/bin/pip", "")
    write_program(tmp_path / ".venv/bin/python", f'[ "$3" = -c ] && exec "{sys.executable}" "$@"\necho "$@"')
    return tmp_path


@pytest.mark.parametrize(
    ("gpus", "build"),
    [
        ([(7.5, 581)], "cu130"),
        ([(7.5, 566)], "cu126"),
        ([(6.1, 581)], "cu126"),
        ([(6.1, 581), (8.9, 581)], "cu126"),
        ([(6.1, 581), (12.0, 581)], "cu130"),
        ([(12.0, 576)], "needs 580 or later. Update the driver"),
        ([(None, 472)], "needs 528 or later. Update the driver"),
        ([(3.5, 470)], "too old"),
    ],
)
def test_the_build_fits_the_gpus_and_the_driver(gpus, build):
    gpus = [Gpu("GPU", *each) for each in gpus]
    if build.startswith("cu"):
        assert choose_build(gpus) == build
    else:
        with pytest.raises(Unsupported, match=build):
            choose_build(gpus)


def test_gpus_are_read_from_new_old_and_broken_drivers(driver):
    driver(rf"{RTX_2080}\r\n{RTX_2080} Ti")
    assert find_gpus() == [Gpu(f"NVIDIA GeForce RTX 2080{end}", 7.5, 581) for end in ("", " Ti")]
    driver("472.12, GeForce GTX 1080", first='case "$1" in *compute_cap*) exit 2;; esac')
    assert find_gpus() == [Gpu("GeForce GTX 1080", None, 472)]
    driver("No devices were found")
    assert find_gpus() == []


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one build")
@pytest.mark.parametrize(
    ("answer", "flags", "build"),
    [(RTX_2080, [], "cu130"), (RTX_2080, ["--torch=cpu"], "cpu"), ("No devices were found", [], None)],
)
def test_the_installer_asks_pip_for_that_build_and_then_tries_it(project, driver, answer, flags, build):
    driver(answer)
    command = [sys.executable, "-S", project / "scripts/install.py", "--torch-index=MIRROR/", *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (f"torch=={TESTED_TORCH}+{build} --index-url MIRROR/{build}\n" if build else "No NVIDIA driver") in output
    assert ("--index-url" in output) == bool(build)
    assert output.index("--editable") < output.index("rdzv.tools.doctor.trial") < output.index("Installed.")
    assert ("find_etcd" in output) == (answer == RTX_2080)
    assert output.index("pip>=") < output.index("torch=="), "an old pip refuses PyTorch's index"
    assert all("--prefer-binary" in line for line in output.splitlines() if "-m pip" in line)


def test_make_etcd_installs_no_torch_and_other_targets_complete_or_rebuild_the_venv(project):
    def make(target):
        outer = dict.fromkeys(["MAKEFLAGS", "MFLAGS", "MAKELEVEL", "ARGS"], "")  # of the make that runs the tests
        return tools.run("make", target, f"PYTHON={sys.executable}", "TORCH=cpu", cwd=project, env=os.environ | outer)

    write_program(project / ".venv/bin/rdzv", 'echo "rdzv $@"')
    output = make("etcd")
    asked = " ".join(line for line in output.splitlines() if "-m pip" in line)
    assert "tensorboard>=" in asked and "--no-deps --editable" in asked and "torch" not in asked
    assert output.endswith("rdzv serve\n")
    assert make("doctor") == "rdzv doctor\n"
    assert "torch==" in make("demo")
    assert "-m pip" not in make("demo") + make("etcd")
    write_program(project / ".venv/bin/pip", "exit 1")
    for target in ("etcd", "demo"):
        assert "install.py" in tools.run("make", "--dry-run", target, cwd=project)


@pytest.mark.parametrize(
    ("programs", "is_kept"),
    [
        ({"python": "works", "pip": "works"}, True),
        ({"python": "works"}, True),
        ({"python": "gone", "pip": "gone"}, False),
        ({"python": "works", "pip": "gone"}, False),  # the folder has moved
        ({}, False),  # it was copied from another system
    ],
)
def test_a_venv_that_no_longer_works_is_built_again(tmp_path, monkeypatch, programs, is_kept):
    monkeypatch.setattr(install, "VENV", tmp_path)
    monkeypatch.setattr(install, "PROGRAMS", tmp_path / "bin")
    without_pip = "import sys, venv; venv.main([*sys.argv[3:], '--without-pip'])"  # which would take seconds
    monkeypatch.setattr(install, "find_python", lambda: [sys.executable, "-c", without_pip])
    write_program(tmp_path / "bin/users-own", "")
    (tmp_path / "pyvenv.cfg").touch()
    for name, state in programs.items():
        write_program(tmp_path / "bin" / name, "")
        if state == "gone":
            (tmp_path / "bin" / name).write_text(f"#!{tmp_path}/gone\n")
    install.make_venv()
    assert install.starts("python")
    assert (tmp_path / "bin/users-own").exists() == is_kept


def test_a_launch_installs_again_when_the_pcs_python_is_gone(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    (project / "scripts/install.py").write_text("")
    remote.install()
    remote.install()
    assert capsys.readouterr().out.count("installing") == 1
    write_program(project / ".venv/bin/python", "exit 103")  # as Windows' stub does
    remote.install()
    assert "installing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("--no-index", "no ready-made build of that package for Python 3"),
        ("--index-url=http://127.0.0.1:{port}", "Check the network"),
        ("--no-such-flag", r"the cause is above\.$"),
    ],
)
def test_the_network_is_blamed_only_when_pip_could_not_connect(monkeypatch, source, advice):
    monkeypatch.setattr(install, "VENV_PYTHON", [sys.executable])
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(SystemExit, match=advice) as stop:
        install.install("--isolated", "--dry-run", "--retries=1", source.format(port=free_port()), "rdzv-absent")
    assert ("network" in str(stop.value)) == ("network" in advice)


def test_a_full_disk_is_named():
    said = "ERROR: Could not install packages due to an OSError: [Errno 28] No space left on device"
    assert install.advice_on(said).startswith("The disk is full")


@pytest.mark.slow
def test_every_supported_system_and_python_resolves_to_wheels(tmp_path):
    """With uv, since pip's --platform still judges a dependency's conditions by the system that it runs on."""
    # Importing pip here would turn setuptools' distutils off, and so break torch.compile for the other tests.
    ask_pip = "from pip._internal.models.index import PyPI; print(PyPI.simple_url)"
    index = os.environ.get("PIP_INDEX_URL") or tools.run(sys.executable, "-c", ask_pip).strip()
    # An index may forbid caching, and fetching its pages takes seconds each time.
    caching = 'cache-control = {api = "max-age=3600", files = "max-age=9999999"}'
    (settings := tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{index}"\ndefault = true\n{caching}')
    command = [find_uv_bin(), "pip", "compile", "-", "pyproject.toml", "--extra=dev", "--no-annotate", "--no-header"]
    command += [f"--config-file={settings}", f"--cache-dir={tools.CACHE / 'uv'}", "--only-binary=:all:"]
    command += [f"--no-binary={each.partition('=')[0]}" for each in ONLY_AS_SOURCE]  # they need no compiler
    command += [f"--python={sys.executable}", "--no-python-downloads"]
    options = {"input": "\n".join(install.TORCH), "cwd": ROOT, "capture_output": True, "text": True}
    for python, (system, macos, torch_version) in itertools.product(install.PYTHONS, SYSTEMS):
        target = [f"--python-version={python}", f"--python-platform={system}"]
        done = subprocess.run([*command, *target], env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": macos}, **options)
        if "Failed to fetch" in done.stderr:
            tools.missing(f"the package index: {done.stderr}")
        assert done.returncode == 0, f"{target} {macos}: {done.stderr}"
        versions = dict(line.split("==") for line in done.stdout.splitlines())
        assert {"cryptography", "lightgbm", "pytest"} <= versions.keys()
        assert versions.get("torch") == torch_version, (target, macos)


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None or sys.platform == "darwin", reason="needs torch's CPU build")
def test_a_cpu_only_torch_beside_a_gpu_is_named_with_its_fix(driver, train_here):
    driver(RTX_2080)
    told = r"RTX 2080 needs torch's cu130 build, and the installed torch is the CPU-only build.*install\.py"
    assert "Warning: training on the CPU" in train_here(*Job(steps=5).overrides())
    with pytest.raises(rdzv.RdzvError, match=told):
        train_here(*Job().overrides(), "trainer.device=cuda")
    assert "Warning" not in train_here(*Job(steps=6).overrides(), "trainer.device=cpu")


def test_a_cuda_build_that_cannot_start_is_told_apart_from_a_wrong_one(driver):
    driver(RTX_2080.replace("581", "566"))
    assert "needs torch's cu126 build, and the installed torch is built for CUDA 13.0" in why_no_cuda("13.0")
    assert "Restart the PC" in why_no_cuda("12.6")


def test_a_torch_without_gloo_is_named_with_its_fix(monkeypatch):
    def refuse(hostname):
        raise RuntimeError("makeDeviceForHostname(): unsupported gloo device")

    monkeypatch.setattr(torch.distributed.ProcessGroupGloo, "create_device", refuse)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(rdzv.RdzvError, match=r"no working Gloo.*install\.py"):
        rdzv.init_process_group()
