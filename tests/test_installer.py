"""Which torch a PC gets, and what it hears when it has the wrong one. tests/test_windows.py installs for real."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import rdzv
from rdzv.installation import TESTED_TORCH, Card, Unsupported, choose_build, find_cards, why_no_cuda
from tests.harness.lab import ROOT
from tests.workload.job import Job

RTX_2080 = "581.29, 7.5, NVIDIA GeForce RTX 2080"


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


@pytest.mark.parametrize(
    ("cards", "build"),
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
def test_the_build_fits_the_cards_and_the_driver(cards, build):
    cards = [Card("card", *each) for each in cards]
    if build.startswith("cu"):
        assert choose_build(cards) == build
    else:
        with pytest.raises(Unsupported, match=build):
            choose_build(cards)


def test_cards_are_read_from_new_old_and_broken_drivers(driver):
    driver(rf"{RTX_2080}\r\n{RTX_2080} Ti")
    assert find_cards() == [Card(f"NVIDIA GeForce RTX 2080{end}", 7.5, 581) for end in ("", " Ti")]
    driver("472.12, GeForce GTX 1080", first='case "$1" in *compute_cap*) exit 2;; esac')
    assert find_cards() == [Card("GeForce GTX 1080", None, 472)]
    driver("No devices were found")
    assert find_cards() == []


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has one build")
@pytest.mark.parametrize(
    ("answer", "flags", "build"),
    [(RTX_2080, [], "cu130"), (RTX_2080, ["--torch=cpu"], "cpu"), ("No devices were found", [], None)],
)
def test_the_installer_asks_pip_for_that_build_and_then_tries_it(tmp_path, driver, answer, flags, build):
    driver(answer)
    for name in ("scripts", "rdzv"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("python", "pip"):
        write_program(tmp_path / ".venv/bin" / name, 'echo "$@"')
    command = [sys.executable, "-S", tmp_path / "scripts/install.py", "--torch-index=MIRROR/", *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert (f"torch=={TESTED_TORCH}+{build} --index-url MIRROR/{build}\n" if build else "No NVIDIA driver") in output
    assert ("--index-url" in output) == bool(build)
    assert output.index("--editable") < output.index("rdzv.doctor.trial") < output.index("Installed.")


@pytest.mark.skipif(torch.version.cuda is not None or sys.platform == "darwin", reason="needs torch's CPU build")
def test_a_cpu_only_torch_beside_a_card_is_named_with_its_fix(driver, train_here):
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
