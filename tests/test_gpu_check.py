"""The table of `make gpu-check`, which needs no GPU."""

import re
import signal

import pytest
import torch

from tests import gpu_check
from tests.gpu_check import Results, Row

SAMPLE = """
import threading, pytest

@pytest.fixture
def messy():
    yield
    raise OSError("left a mess")

@pytest.mark.parametrize("precision", ["fp16"])
def test_it_learns(precision): pass
def test_a_wrong_sum(messy): raise ValueError("3 is not 4\\nmore")
def test_nccl(): pytest.skip("needs Linux")
def test_cleaning_up(messy): pass
def test_a_hang():
    while True:
        threading.Event().wait(0.01)
def test_never_reached(): pass
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs pytest inside pytest, on one file whose tests all have the mark."""

    def run(text, *arguments, seconds=600):
        (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = cuda")
        (path := tmp_path / f"test_{tmp_path.name}.py").write_text(f"{text}\npytestmark = getattr(pytest.mark, 'cuda')")
        return gpu_check.run_tests([path, "-p", "no:timeout", "-p", "no:cacheprovider", *arguments], seconds)

    return run


def test_each_test_gets_a_row_with_its_reason_and_a_failure_fails_the_check(run, capsys):
    rows = run(SAMPLE, "-k", "not hang and not never")
    assert rows == {
        "it learns [fp16]": Row("passed"),
        "a wrong sum": Row("failed", "ValueError: 3 is not 4"),
        "nccl": Row("skipped", "needs Linux"),
        "cleaning up": Row("failed", "OSError: left a mess"),
    }
    capsys.readouterr()
    assert gpu_check.show(rows) == 1
    output = capsys.readouterr().out
    assert re.search(r"it learns \[fp16\] +passed.*nccl +skipped +needs Linux", output, re.S)
    assert "1 passed, 2 failed, 1 skipped" in output
    assert gpu_check.show({name: row for name, row in rows.items() if row.outcome != "failed"}) == 0


def test_what_the_time_limit_cuts_off_has_failed_also_in_a_background_job(run, monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    alarms, timer = [], gpu_check.threading.Timer
    monkeypatch.setattr(gpu_check.threading, "Timer", lambda *given: alarms.append(given[1]) or timer(*given))
    monkeypatch.setattr(Results, "pytest_runtest_call", lambda _: timer(0, alarms[0]).start(), raising=False)
    assert run(SAMPLE, "-k", "hang or never") == dict.fromkeys(["a hang", "never reached"], Results.UNFINISHED)


@pytest.mark.parametrize(("text", "why"), [("import absent", "No module named 'absent'"), ("import pytest", "NO_TEST")])
def test_a_check_that_ran_nothing_has_failed(run, text, why):
    ((outcome, note),) = run(text).values()
    assert outcome == "failed"
    assert why in note


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_it_says_when_there_is_no_gpu_or_torch_cannot_use_it(monkeypatch, capsys):
    asked = []
    monkeypatch.setattr(gpu_check, "run_tests", lambda files, _: asked.extend(files) or {})
    monkeypatch.setattr(gpu_check, "find_gpus", list)
    assert gpu_check.main([]) == 0
    assert "Nothing was checked: this machine has no NVIDIA GPU" in capsys.readouterr().out
    assert "test_cuda.py" in [path.name for path in asked]
    monkeypatch.setattr(gpu_check, "find_gpus", lambda: ["a GPU"])
    with pytest.raises(gpu_check.rdzv.RdzvError, match="cuda does not work here"):
        gpu_check.main([])
