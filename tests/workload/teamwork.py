"""For runs of an `rdzv.Team`. `python teamwork.py SCRIPT ARGUMENTS` gives a script the controls of controls.py."""

import runpy
import sys
import time
from pathlib import Path

import torch

from tests.workload import controls
from train.tasks.gpt import GPT
from train.tasks.text import Text


class Prose(Text):
    """A GPT whose sizes three workers cannot divide evenly."""

    def build_model(self):
        return GPT(3, 10, 2, self.context, self.dropout)

    def loss(self, model, batch):
        if Path("steps.log").exists():  # a first step gets minutes
            controls.hold_the_gil_if_armed()
            controls.hang_at("hang") if torch.is_grad_enabled() else controls.die_at("evaluation")
        return super().loss(model, batch)


def install():
    from rdzv.formats.snapshot import Snapshot
    from rdzv.membership.generation_store import GenerationStore
    from rdzv.worker.checkpoints.part_archive import PartArchive
    from rdzv.worker.team_reducer import ShardedSteps

    def before_commit(*_):
        controls.die_at("reduction")
        time.sleep(float(controls.read("pace") or 0))

    def after_commit(steps, number, is_evaluation, *_):
        if not is_evaluation:
            controls.log_commit(number, steps._group.size)

    controls._wrap(ShardedSteps, "end", before_commit, after_commit)
    controls._wrap(GenerationStore, "exchange", after=lambda *_: controls.die_at("regroup"))
    controls._wrap(PartArchive, "read", after=lambda *_: controls.die_at("heal"))
    controls._wrap(Snapshot, "write", after=lambda *_: controls.die_at("save"))


if __name__ == "__main__":
    install()
    sys.argv[:] = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
