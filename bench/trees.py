"""Trees on two nodes and 1 Gbit/s, beside one machine: the score on real data, and the time of a round."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tests.harness.lab import TREES, Lab
from tests.workload.checker import newest
from tests.workload.tables import write_fashion, write_parquet
from train.boosting.libraries import NAMES

FEATURES = 20


@contextmanager
def _two_nodes(*settings: str) -> Iterator[tuple[Any, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            lab.serve()
            for pc in (pcs := [lab.machine(name) for name in "ab"]):
                pc.port.limit("1gbit")
            nodes = [pc.torchrun(TREES, *settings, nnodes=2) for pc in pcs]
            yield lab, nodes[0]
        finally:
            lab.close()


def _scores(folder: Path) -> None:
    print("| Library | Accuracy, two nodes | One machine | Ratio | Log loss, two nodes | One machine | Ratio |")
    print("|---" * 7 + "|")
    path = write_fashion(folder / "fashion.parquet")
    for library in NAMES:
        settings = f"trees={library}", f"data.path={path}", "data.target=garment", "trainer.steps=50"
        with _two_nodes(*settings) as (lab, node):
            node.wait()
            (pc := lab.machine("alone")).python(TREES, *settings, env={"OMP_NUM_THREADS": 2}).wait()
            two, one = (newest(each.run_folder())[0].position.validation for each in (lab.mac, pc))
        cells = [f"{two[name]:.4f} | {one[name]:.4f} | {two[name] / one[name]:.4f}" for name in ("accuracy", "loss")]
        print(f"| {library} | {' | '.join(cells)} |", flush=True)


def _speeds(folder: Path) -> None:
    print("\n| Rows | Library | A round on two nodes, ms | On one, ms | Speed ratio |\n" + "|---" * 5 + "|")
    for rows in (500_000, 5_000_000):
        generator = np.random.default_rng(0)
        columns = {f"x{index}": generator.standard_normal(rows, np.float32) for index in range(FEATURES)}
        x = list(columns.values())
        label = sum(np.sin(x[at]) * x[at + 1] for at in range(FEATURES - 1)) + generator.standard_normal(rows) > 0
        path = write_parquet(folder / "made-up.parquet", columns | {"label": label})
        for library in NAMES:
            settings = f"trees={library}", f"data.path={path}", "data.target=label", "trainer.compare=15"
            with _two_nodes(*settings) as (_, node):
                found = node.expect(r"a round takes (\S+) ms on 2 workers, and (\S+) ms .* is (\S+) times as fast")
                print(node.output, file=sys.stderr)
            print(f"| {rows:,} | {library} | {' | '.join(found.groups())} |", flush=True)


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _scores(Path(folder))
        _speeds(Path(folder))
