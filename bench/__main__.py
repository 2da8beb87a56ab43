"""`make bench`: prints the tables of docs/benchmarks.md. Run nothing else meanwhile."""

import argparse

from bench import checkpoints, etcd_load, one_worker, pauses

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=["pauses", "checkpoints", "etcd", "one-worker"])
parser.add_argument("--repeats", type=int, default=3, help="of each measurement; the table shows the median")
arguments = parser.parse_args()

if arguments.only in (None, "pauses"):
    pauses.run(arguments.repeats)
if arguments.only in (None, "checkpoints"):
    checkpoints.run()
if arguments.only in (None, "etcd"):
    etcd_load.run()
if arguments.only in (None, "one-worker"):
    one_worker.run(arguments.repeats)
