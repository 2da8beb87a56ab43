"""What a checkpoint costs at two sizes, beside `torch.save`, and how much memory the hub needs for it."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from rdzv.base.files import flush_to_disk
from rdzv.base.identity import Identity
from rdzv.base.paths import RunFolder
from rdzv.client.hub import Hub
from rdzv.formats.manifest import Position
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.state import State
from tests.harness.lab import Lab


@contextmanager
def peak_growth(pid: int) -> Iterator[list[float]]:
    """Yields a list of one item: the peak growth of the process's memory so far, in megabytes."""
    process, done, peak = psutil.Process(pid), threading.Event(), [0.0]
    before = process.memory_info().rss

    def sample() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], (process.memory_info().rss - before) / 1e6)

    threading.Thread(target=sample).start()
    try:
        yield peak
    finally:
        done.set()


def _measure(megabytes: int, folder: Path) -> str:
    model = torch.nn.Linear(1000, megabytes * 250, bias=False)
    started = time.perf_counter()
    torch.save(model.state_dict(), folder / "plain.pt")
    flush_to_disk(folder / "plain.pt")
    plain = time.perf_counter() - started

    lab = Lab(folder)
    try:
        coordinator = lab.serve().popen.pid
        access = lab.access()
        hub = Hub(access, access.endpoints[0])
        manager = CheckpointManager(RunFolder(folder, "bench"), hub, Identity(), keep=1)
        with peak_growth(os.getpid()) as worker_memory, peak_growth(coordinator) as hub_memory:
            started = time.perf_counter()
            manager.save(State({"model": model}).capture(), Position(step=1))
            pause = time.perf_counter() - started
            manager.finish_writing()
            written = time.perf_counter() - started
            assert manager.wait_until_delivered(120) and hub.newest("bench")
            delivered = time.perf_counter() - started
        manager.close()
    finally:
        lab.close()
    seconds = " | ".join(f"{each:.2f}" for each in (pause, plain, pause / plain, written, delivered))
    return f"| {megabytes} MB | {seconds} | {worker_memory[0]:.0f} | {hub_memory[0]:.0f} |"


def run() -> None:
    print("| State | Pause, s | torch.save, s | Ratio | On disk, s | On the hub, s | Worker, +MB | Hub, +MB |")
    print("|---" * 8 + "|")
    for megabytes in (40, 400):
        with tempfile.TemporaryDirectory() as folder:
            print(_measure(megabytes, Path(folder)))
