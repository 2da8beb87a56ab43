"""Models that one worker trains and two may not, tried one after the other on two workers.

`awkward.py OVERRIDES` first trains with those overrides.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import rdzv
from train.hydra_app import run_with_hydra
from train.main import main


class Model(nn.Sequential):
    def forward(self, x):
        hidden = self[0](x)
        if self.kind == "heads":
            hidden = hidden.view(len(x), 3, 2).softmax(-1).flatten(1)
        if self.kind != "skips" or os.environ["RANK"] == "0":
            hidden = self[1](hidden)
        return hidden


class Awkward:
    def __init__(self, kind):
        Model.kind, self.width = kind, 7 if kind == "uneven" else 6

    def build_model(self):
        return Model(nn.Linear(2, self.width), nn.Linear(self.width, 3))

    def build_data(self):
        return torch.ones(64, 2), None

    def loss(self, model, batch):
        return model(batch).square().mean(), {}

    def tensor_plan(self, model):
        return {"0": ColwiseParallel(), "1": RowwiseParallel()}


if __name__ == "__main__":
    run_with_hydra(main)
    (folder := Path(f"conf{os.environ['RANK']}/task")).mkdir(parents=True)
    (folder / "awkward.yaml").write_text("_target_: __main__.Awkward\nkind: null")
    for kind, mode in {"uneven": "tensor", "heads": "tensor", "skips": "fsdp"}.items():
        sys.argv[1:] = [f"--config-dir={folder.parent}", "task=awkward", f"task.kind={kind}", f"parallel={mode}"]
        try:
            run_with_hydra(main)
            print(f"{kind}: trained", flush=True)
        except rdzv.RdzvError as error:
            print(f"{kind}: {error}", flush=True)
