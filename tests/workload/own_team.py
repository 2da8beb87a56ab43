"""examples/own_team.py in each of its modes. Under torchrun, the same workers regroup once in each."""

import os
import runpy
import sys
from pathlib import Path

import rdzv
from rdzv.base.errors import GenerationBroken

commit, broken = rdzv.Step.commit, set()


def commit_or_break(step):
    if "RANK" in os.environ and step.number == 3 and sys.argv[1] not in broken:
        broken.add(sys.argv[1])
        raise GenerationBroken("the test says so")
    return commit(step)


if __name__ == "__main__":
    rdzv.Step.commit = commit_or_break
    for mode in ("fsdp", "tensor"):
        sys.argv[1:] = [mode]
        runpy.run_path(str(Path(__file__).parents[2] / "examples/own_team.py"))
