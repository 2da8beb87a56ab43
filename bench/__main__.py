"""`make bench`: prints the tables of docs/benchmarks.md. Run nothing else meanwhile."""

import argparse
import os
from collections.abc import Callable

from bench import (
    checkpoints,
    elastic,
    etcd_load,
    fine_tuning,
    one_worker,
    overhead,
    pauses,
    plot,
    quality,
    relay,
    sharded,
    speed,
    standby,
    trees,
    unchanged,
)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each of its trainers
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--repeats", type=int, default=3, help="how often to repeat a timing; for quality, how many seeds")
parser.add_argument(
    "--case", default="", help="for speed, standby, quality and chat-two-nodes: only the cases whose name contains this"
)

arguments: argparse.Namespace
benchmarks: dict[str, Callable[[], None]] = {
    "pauses": lambda: pauses.run(arguments.repeats),
    "joins": lambda: pauses.run(arguments.repeats, only_joins=True),
    "elastic": lambda: elastic.run(arguments.repeats),
    "elastic-pauses": lambda: pauses.run_with_trainer(arguments.repeats),
    "checkpoints": checkpoints.run,
    "unchanged": unchanged.run,
    "etcd": etcd_load.run,
    "one-worker": lambda: one_worker.run(arguments.repeats),
    "overhead": lambda: overhead.run(arguments.repeats),
    "speed": lambda: speed.run(arguments.repeats, arguments.case),
    "standby": lambda: standby.run(arguments.case),
    "standby-alone": lambda: standby.beside_one_node(arguments.case),
    "standby-kill": standby.kill,
    "stream": standby.stream,
    "quality": lambda: quality.run(arguments.repeats, arguments.case),
    "relay": relay.run,
    "sharded": sharded.run,
    "trees": trees.run,
    "chat-one-worker": lambda: fine_tuning.one_worker(arguments.repeats),
    "chat-two-nodes": lambda: fine_tuning.two_nodes(arguments.case),
    "chat-export": fine_tuning.export,
    "plot": plot.run,
}
ALIASES = {"divided": "sharded"}  # its name in the first release
parser.add_argument("--only", choices=benchmarks, type=lambda name: ALIASES.get(name, name))
arguments = parser.parse_args()
for name in [arguments.only] if arguments.only else benchmarks:
    benchmarks[name]()
