"""For runs of an `rdzv.Team`. `python teamwork.py SCRIPT ARGUMENTS` gives a script the controls of controls.py."""

import runpy
import sys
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


if __name__ == "__main__":
    controls.install_common()
    sys.argv[:] = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
