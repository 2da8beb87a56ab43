"""A link like a crowded Wi-Fi: vde's wirefilter delays each packet, and the rate wanders."""

import random
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tests.harness import tools
from tests.harness.processes import until

DELAY = "5+4"  # milliseconds in each direction, give or take
MBIT = 50, 150
RATE_SECONDS = 0.5


@contextmanager
def wireless(pc: Any) -> Iterator[None]:
    switch, wirefilter = (tools.from_debian(name, "vde2") for name in ("vde_switch", "wirefilter"))
    number = pc.address.rpartition(".")[2]
    taps = {side: f"{side}{number}" for side in ("near", "far")}
    sockets = [Path(pc.lab.folder, tap) for tap in taps.values()]
    with ExitStack() as running:

        def start(*command: object) -> None:
            line = ["ip", "netns", "exec", pc.lab.lan.switch, *map(str, command)]
            process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)

        for tap, socket in zip(taps.values(), sockets, strict=True):
            start(switch, "--hub", "--tap", tap, "--sock", socket)
            until((socket / "ctl").exists, "vde_switch")
        start(wirefilter, "--vde-plug", f"{sockets[0]}:{sockets[1]}", "--delay", DELAY)
        pc.port.splice(**taps)
        ended, rates = threading.Event(), random.Random(number)

        def wander() -> None:
            while not ended.wait(RATE_SECONDS):
                pc.port.limit(f"{rates.randint(*MBIT)}mbit", both_ways=True)

        wanderer = threading.Thread(target=wander)
        wanderer.start()
        running.callback(wanderer.join)
        running.callback(ended.set)
        yield
