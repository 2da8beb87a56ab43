"""`make chaos`: rounds of random faults. A round that fails keeps its folder, and its seed repeats its faults."""

import argparse
import random
import secrets
import shutil
import signal
import tempfile
from pathlib import Path
from typing import get_args

from rdzv.sync.settings import ModeName
from tests.chaos.faults import FAULTS
from tests.chaos.round import play
from tests.harness.lab import Lab

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--faults", type=int, default=20, help="in each round")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="of the first round")
parser.add_argument("--sync", choices=get_args(ModeName), default="exact")
parser.add_argument("--parallel", choices=["data", "fsdp", "pipeline", "tensor"], default="data")
parser.add_argument("--relay", action="store_true", help="with a firewall on each PC")
parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="FAULT", help="draw from these kinds alone")
arguments = parser.parse_args()
never_merges = arguments.sync not in ("diloco", "stream")
moot = {"die_in_merge": never_merges, "partition": arguments.relay, "slow_uploads": arguments.relay}
kinds = [kind for kind in arguments.only or FAULTS if not moot.get(kind)]
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the round's processes and namespaces go too

for seed in range(arguments.seed, arguments.seed + arguments.rounds):
    folder = Path(tempfile.mkdtemp(prefix=f"rdzv-chaos-{seed}-"))
    print(f"Seed {seed}, in {folder}", flush=True)
    lab = Lab(folder, on_lan=True)
    try:
        for name in "abc" * arguments.relay:
            lab.machine(name).port.drop_inbound()
        play(lab, random.Random(seed).choices(kinds, k=arguments.faults), seed, arguments.sync, arguments.parallel)
    finally:
        lab.close()
    shutil.rmtree(folder)
    print(f"Seed {seed}: {arguments.faults} faults, and the checker is content.", flush=True)
