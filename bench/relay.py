"""The relay's sums beside a plain TCP stream, with only the Mac's link shaped."""

import re
import tempfile
from pathlib import Path

from tests.harness.lab import Lab

LOOP = ["-m", "bench.loops.relay"]
CASES = [("100mbit", 2, 10), ("100mbit", 3, 10), ("1gbit", 2, 40), ("1gbit", 3, 40), ("1gbit", 2, 400)]  # MB


def _measure(rate: str, workers: int, megabytes: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            hub = lab.serve().family()[0]
            lab.mac.port.limit(rate, both_ways=True)
            pcs = [lab.machine(f"pc{rank}") for rank in range(workers)]
            lab.mac.python(*LOOP, "stream").expect("listening")
            link = float(pcs[0].python(*LOOP, "time", lab.mac.address).wait())
            before = hub.memory_info().rss
            running = [pc.python(*LOOP, "sum", lab.endpoint, rank, workers, megabytes) for rank, pc in enumerate(pcs)]
            relayed = workers * megabytes * 1e6 / max(float(each.wait()) for each in running)
            peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{hub.pid}/status").read_text())[0])
        finally:
            lab.close()
    speeds = f"{8e-6 * relayed:.0f} | {8e-6 * link:.0f} | {relayed / link:.2f}"
    return f"| {rate} | {workers} | {megabytes} | {speeds} | {(peak - before) / 1e6:.0f} |"


def run() -> None:
    print("| The Mac's link | Workers | Sum, MB | Relay, Mbit/s each way | Plain TCP | Ratio | Hub's growth, MB |")
    print("|---" * 7 + "|")
    for case in CASES:
        print(_measure(*case), flush=True)
