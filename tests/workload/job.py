"""One set of settings for the toy task: how to start it, and what a plain PyTorch loop makes of it."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.data import default_collate

from rdzv.data.order import Order
from rdzv.data.seeds import reseed
from tests.harness.lab import MAIN, WORKLOAD
from tests.harness.processes import until
from tests.workload.toy import Model, Points

torch.set_num_threads(1)  # tiny models only lose by more, and badly so beside other processes

NO_TIMED_SAVES = "checkpoint.every_seconds=86400"  # else a slow machine would save where a fast one does not
SYNC_SETTINGS = {
    "exact": ["sync.bucket_mb=0.001"],
    "powersgd": ["sync.rank=2", "sync.warmup_steps=10"],
    "diloco": ["sync.every=4", "sync.warmup_steps=10"],
    "stream": ["sync.every=8", "sync.early_steps=20", "sync.delay=2"],
}


class Result(NamedTuple):
    weights: dict
    losses: list
    validation: dict


@dataclass(frozen=True)
class Job:
    steps: int = 30
    global_batch: int = 22
    micro_batch: int = 5
    dropout: float = 0.2
    ballast: int = 5
    schedule: str = "cosine"
    eval_every: int = 25
    portable: bool = False
    sync: str = "exact"
    standby: str = "off"  # a model this small is fastest on one node

    def but(self, **changes):
        return replace(self, **changes)

    def overrides(self):
        return [
            f"--config-dir={WORKLOAD / 'conf'}",
            "task=toy",
            f"task.dropout={self.dropout}",
            f"task.ballast={self.ballast}",
            f"schedule={self.schedule}",
            "schedule.warmup_steps=4",
            "optimizer.lr=0.003",
            "optimizer.weight_decay=0.1",
            "trainer.precision=fp64",
            "trainer.clip_norm=0.5",
            f"trainer.steps={self.steps}",
            f"trainer.global_batch={self.global_batch}",
            f"trainer.micro_batch={self.micro_batch}",
            f"trainer.eval_every={self.eval_every}",
            NO_TIMED_SAVES,
            f"trainer.standby={self.standby}",
            f"sync={self.sync}",
            *SYNC_SETTINGS.get(self.sync, []),
            *["+task.portable=true"] * self.portable,
        ]

    def start(self, machine, *overrides, pace=None, **options):
        if pace is not None:
            (machine.folder / "pace").write_text(str(pace))
        return machine.torchrun(MAIN, *self.overrides(), *overrides, **options)

    def factor(self, step):
        if step <= 4 or self.schedule == "constant":
            return min(1, step / 4)
        return (1 + math.cos(math.pi * (step - 5) / (self.steps - 4))) / 2

    @cache  # noqa: B019
    def plain_result(self):
        """Shares only the data order and the seeding with the product."""
        data, order = Points(101, 1, noise=0.05), Order(101, self.global_batch, self.micro_batch, seed=0)
        torch.manual_seed(0)
        model = Model(self.dropout, False, self.ballast, self.portable).double()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        losses = []
        for step in range(1, self.steps + 1):
            logits, labels = [], []
            for piece in order.pieces(step):
                samples = []
                for position, index in enumerate(piece.indices, piece.first):
                    reseed(*piece.place, position)
                    samples.append(data[index])
                batch = default_collate(samples)
                reseed(*piece.place, piece.first, "model")
                logits.append(model(batch["x"].double(), batch["is_rare"]))
                labels.append(batch["y"])
            loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(labels))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.param_groups[0]["lr"] = 0.003 * self.factor(step)
            optimizer.step()
            losses.append(loss.item())

        batch = default_collate(list(Points(23, 2, noise=0)))
        logits = model.eval()(batch["x"].double(), batch["is_rare"])
        validation = {
            "loss": torch.nn.functional.cross_entropy(logits, batch["y"]).item(),
            "accuracy": (logits.argmax(1) == batch["y"]).double().mean().item(),
        }
        return Result(model.state_dict(), losses, validation)


class Commit(NamedTuple):
    step: int
    workers: int
    pid: int
    time: float


def commits(machine):
    path = machine.folder / "steps.log"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Commit(int(a), int(b), int(c), float(d)) for a, b, c, d in map(str.split, lines)]


def trains(machine, workers=None, steps=2):
    """Wait until the machine has committed more steps, in a group of so many workers. Gives the last."""
    before = len(commits(machine))

    def progressed():
        recent = commits(machine)[before:][-steps:]
        return len(recent) == steps and all(workers in (None, each.workers) for each in recent) and recent[-1]

    def what():
        logs = "\n".join(f"--- {each.log.name}\n{each.output[-1500:]}" for each in machine.lab.processes[-6:])
        return f"{machine.name} to train with {workers} workers:\n{logs}"

    return until(progressed, what)


def arm(machine, place):
    (machine.folder / "trap").write_text(place)


def full_speed(*machines):
    for machine in machines:
        (machine.folder / "pace").unlink(missing_ok=True)
