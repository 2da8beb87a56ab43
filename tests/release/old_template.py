"""Runs the release's train/, conf/ and examples/, which PYTHONPATH must lead to, on the present rdzv."""

import os
import runpy
import sys
from contextlib import chdir
from pathlib import Path

import train
from tests.release import commands

TEMPLATE = Path(train.__file__).parents[1]

if __name__ == "__main__":
    print(f"Using {TEMPLATE}")
    for case in ("own", "fsdp", "diloco", "lightgbm", "text"):
        os.mkdir(case)
        with chdir(case):
            commands.check_resume(case)
    with chdir("text"):
        run = commands.only_run().name
        commands.run(f"{commands.STORED_RUNS['text'].replace('main', 'evaluate')} trainer.init_from={run}")
        commands.run(f"generate {run} --bytes=1")
    with chdir("lightgbm"):
        commands.run(f"predict {commands.only_run().name} homes.csv prices.csv")
    commands.run(commands.STORED_RUNS["fashion"])
    commands.run(commands.STORED_RUNS["pipeline"])
    for example, *arguments in (["own_loop"], ["own_team", "fsdp"], ["own_team", "tensor"], ["ddp"]):
        sys.argv[1:] = arguments
        runpy.run_path(str(TEMPLATE / "examples" / f"{example}.py"), run_name="__main__")
