"""`make gpu-check`: tries every CUDA path on this machine's GPU, and prints a table. Other arguments go to pytest.

To add a path, write a test with the mark `cuda`. Its name becomes its row.
"""

import _thread
import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

import rdzv
from bench import one_worker
from rdzv.installation import INSTALLER, find_gpus
from rdzv.server.etcd_binary import find_etcd
from tests.harness.processes import marked

ROOT = Path(__file__).resolve().parent.parent
LOGS = ROOT / "outputs" / "gpu-check"
TOTAL_SECONDS = 560  # which leaves time to start and to clean up
TEST_SECONDS = 240
TIMING_SECONDS = 90  # for each of the two loops
TIMING = "one worker beside a bare loop"
COLORS = {"passed": "green", "failed": "red", "skipped": "yellow"}


class Row(NamedTuple):
    outcome: str
    note: str = ""


class Results:
    """A pytest plugin that keeps a row for each test. A test counts as failed until it has ended otherwise."""

    UNFINISHED = Row("failed", "did not finish: the time ran out, or the check was interrupted")

    def __init__(self):
        self.rows = {}

    def pytest_collection_finish(self, session):
        self.pytest_xdist_node_collection_finished([item.nodeid for item in session.items])

    def pytest_xdist_node_collection_finished(self, ids):
        for name in map(_name, ids):
            self.rows.setdefault(name, self.UNFINISHED)

    def pytest_collectreport(self, report):
        if report.failed:
            self.rows[report.nodeid] = Row("failed", _reason(report))

    def pytest_runtest_logreport(self, report):
        name = _name(report.nodeid)
        earlier = self.rows.get(name, self.UNFINISHED)
        is_first_word = earlier is self.UNFINISHED and (report.when == "call" or not report.passed)
        if is_first_word or (report.failed and earlier.outcome != "failed"):
            self.rows[name] = Row(report.outcome, "" if report.passed else _reason(report))


def _name(test_id):
    return test_id.partition("::")[2].removeprefix("test_").replace("_", " ").replace("[", " [", 1)


def _reason(report):
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return crash.message.partition("\n")[0][:200]
    return str(report.longrepr).strip().splitlines()[-1].removeprefix("E ").strip()[:200]


def run_tests(arguments, seconds):
    import pytest

    results, alarm = Results(), threading.Timer(seconds, _thread.interrupt_main)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
    alarm.start()
    try:
        code = pytest.main(["-m", "cuda", "-q", "-rN", "--tb=short", *map(str, arguments)], plugins=[results])
    finally:
        alarm.cancel()
        signal.signal(signal.SIGINT, earlier)
    if code and not any(row.outcome == "failed" for row in results.rows.values()):
        results.rows["pytest"] = Row("failed", f"it ended with {pytest.ExitCode(code).name}; see above")
    return dict(sorted(results.rows.items()))


def time_one_worker(gpu):
    warm_up, steps = (5, 25) if torch.cuda.get_device_capability(gpu) >= (8, 0) else (2, 6)
    try:
        ours, bare = one_worker.measure(one_worker.Case("large", 256, 128, 16, warm_up, steps), TIMING_SECONDS)
    except subprocess.TimeoutExpired:
        return Row("failed", f"{warm_up + steps} steps took more than {TIMING_SECONDS} s")
    except RuntimeError as error:
        print(error)
        return Row("failed", str(error).splitlines()[-1])
    return Row("passed", f"{ours:,.0f} and {bare:,.0f} tokens a second: ratio {ours / bare:.2f}")


def show(rows):
    """Gives the exit code."""
    table = Table("Check", "Result", "Note", box=None)
    for name, row in rows.items():
        table.add_row(Text(name), Text(row.outcome, COLORS[row.outcome]), Text(row.note))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    counts = Counter(row.outcome for row in rows.values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in COLORS))
    return 1 if counts["failed"] else 0


def _side_by_side(gpu):
    """A test starts up to two nodes, each with its own copy of torch and CUDA."""
    room = psutil.cpu_count() // 2, psutil.virtual_memory().available // 3e9, torch.cuda.mem_get_info(gpu)[0] // 2e9
    return int(max(1, min(*room, 8)))


def _find_etcd_once():
    try:
        os.environ["RDZV_ETCD"] = str(find_etcd().path)
    except rdzv.RdzvError as error:
        print(error)
        os.environ["RDZV_TEST_NO_ETCD"] = "1"


def main(arguments):
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--no-timing", action="store_true", help=f"leave out {TIMING}")
    options, for_pytest = parser.parse_known_args(arguments)
    if not all(map(find_spec, ["pytest", "xdist", "pytest_timeout", "hypothesis"])):
        raise rdzv.RdzvError(f"This needs the tools for the tests. To install them, run: {INSTALLER}")
    # Only these, so that a library that other tests lack cannot fail the check.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if b"mark.cuda" in path.read_bytes()]
    if not torch.cuda.is_available() and not find_gpus():
        code = show(run_tests([*files, *for_pytest], TOTAL_SECONDS) | {TIMING: Row("skipped", "needs a CUDA GPU")})
        print("Nothing was checked: this machine has no NVIDIA GPU, or no driver for it.")
        return code

    gpu = rdzv.pick_device("cuda")
    machine = f"{torch.cuda.get_device_name(gpu)}, torch {torch.__version__}, {sys.platform}"
    print(f"Checking {machine}. Leave the GPU alone meanwhile.", flush=True)
    _find_etcd_once()
    timing = Row("skipped", "--no-timing") if options.no_timing else time_one_worker(gpu)
    LOGS.parent.mkdir(exist_ok=True)
    flags = [f"--numprocesses={_side_by_side(gpu)}", "--maxschedchunk=1", f"--timeout={TEST_SECONDS}"]
    try:
        seconds_left = TOTAL_SECONDS - (time.monotonic() - started)
        rows = run_tests([*files, *flags, f"--basetemp={LOGS}", *for_pytest], seconds_left)
    finally:
        for process in marked(lambda log: Path(log).is_relative_to(LOGS)):  # of a test that was cut short
            with suppress(psutil.Error):
                process.kill()
    code = show(rows | {TIMING: timing})
    print(f"{machine}: {time.monotonic() - started:.0f} s. The nodes' logs are in {LOGS}.")
    return code


if __name__ == "__main__":
    rdzv.explain_errors()
    sys.exit(main(sys.argv[1:]))
