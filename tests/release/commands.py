"""Commands that the release and the present code both run. This module uses nothing that only one of them has."""

import contextlib
import io
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import train
from tests.release import tasks
from train.tasks import fashion, text

RECORDED = Path(__file__).parents[1] / "formats" / "0.1.0"
STOPPED_AT = 4

_SHORT = "trainer.steps=9 trainer.global_batch=8 trainer.micro_batch=3 trainer.eval_every=3 schedule.warmup_steps=2"
_CPU = "trainer.device=cpu trainer.precision=fp64"
_FASHION = f"main {_SHORT} {_CPU} task.channels=1 task.hidden=2 task.flip=true task.batch_norm=true"
_TEXT = f"main {_SHORT} {_CPU} task=text task.path=squares.txt task.context=8 task.sample_bytes=4"
_OWN = f"main --config-dir=my_conf {_SHORT} {_CPU} task=own"
_TREES = "trees data.path=homes.csv data.target=price trainer.steps=9 +trees.n_jobs=1"

STORED_RUNS = {
    "fashion": _FASHION,
    "text": f"{_TEXT} optimizer=sgd",
    "pipeline": f"{_TEXT} optimizer=sgd optimizer.momentum=0 task.dropout=0.2 parallel=pipeline",
    "own": f"{_OWN} schedule=constant seed=7",
    "fsdp": f"{_OWN} parallel=fsdp",
    "diloco": f"{_OWN} sync=diloco sync.warmup_steps=1 sync.every=2",
    "powersgd": f"{_OWN} sync=powersgd sync.warmup_steps=1 sync.rank=1",
    "lightgbm": f"{_TREES} trees.num_leaves=4",
    "xgboost": f"{_TREES} trees=xgboost trees.max_depth=2",
}
WITH_DROPOUT = ("fashion", "pipeline")

NAMED_RUNS = [
    "main",
    "main task=text",
    "main optimizer=sgd schedule=constant",
    "main sync=half",
    "main sync=powersgd",
    "main sync=diloco",
    "main experiment=fashion_best",
    "main experiment=text_large",
    "main --config-dir=my_conf task=own task._target_=tests.release.tasks.Large",
    "trees data.path=homes.csv data.target=price",
    "trees data.path=homes.csv data.target=price trees=xgboost",
]

_DRAWING = (
    "main --config-dir=my_conf task=own task._target_=tests.release.tasks.Drawing seed=5 trainer.device=cpu "
    "optimizer=sgd optimizer._target_=tests.release.tasks.DrawingOptimizer "
    "trainer.steps=3 trainer.global_batch=4 trainer.micro_batch=2"
)
DRAWING_MODES = ("data", "pipeline")

_SQUARES = "".join(f"{n} times {n} is {n * n}.\n" for n in range(40))


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def run(command):
    """Runs a script of `train` in this process and in the working folder. Gives what it said."""
    script, *arguments = command.split()
    _write_inputs()
    with (
        _small_and_offline(),
        mock.patch.multiple(sys, argv=[script, *arguments], path=list(sys.path), excepthook=sys.excepthook),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        runpy.run_path(str(Path(train.__file__).with_name(f"{script}.py")), run_name="__main__")
    return said.getvalue()


def name_of(command):
    device = "trainer.device=cpu" if command.startswith("main") else ""
    run(f"{command} trainer.steps=1 {device}")  # neither is part of the name
    return only_run().name


def draws_in(mode):
    tasks.draws.clear()
    run(f"{_DRAWING} parallel={mode}")
    return sorted(tasks.draws)


def only_run():
    (folder,) = Path("outputs/runs").iterdir()
    return folder


def last_weights(run_folder):
    return max(run_folder.glob("checkpoints/step-*")) / "model.safetensors"


def curves(run_folder):
    """Those that do not depend on the machine's speed."""
    found = {}
    for path in sorted(run_folder.glob("tensorboard/*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.tag.startswith(("train/", "val/")) and "second" not in value.tag:
                    found[f"{value.tag} at {event.step}"] = value.simple_value
    return found


def check_resume(case):
    """The command finds the stored run, and ends as the release did."""
    shutil.copytree(RECORDED / case / "runs", "outputs/runs")
    assert f"Resuming from step {STOPPED_AT}," in run(STORED_RUNS[case])
    released, present = recorded("curves")[case], curves(only_run())
    tags = {point.partition(" at ")[0] for point in released}  # more may be logged now
    assert {at: value for at, value in present.items() if at.partition(" at ")[0] in tags} == pytest.approx(
        released, rel=1e-5
    )
    if STORED_RUNS[case].startswith("main"):  # the bytes of trees depend on the library's version
        expected = load_file(RECORDED / case / "final.safetensors")
        torch.testing.assert_close(load_file(last_weights(only_run())), expected, rtol=0, atol=1e-9)


def _write_inputs():
    shutil.copytree(Path(__file__).with_name("conf"), "my_conf", dirs_exist_ok=True)
    Path("squares.txt").write_text(_SQUARES)
    homes = [f"{'ABC'[n % 3]},{n % 47},{n % 47 + 30.5 * (n % 3)}\n" for n in range(200)]
    Path("homes.csv").write_text("".join(["town,area,price\n", *homes]))


@contextlib.contextmanager
def _small_and_offline():
    """Neither the images nor a size's layers are part of a run's name."""

    def twenty_images(name, header_bytes):
        generator = np.random.RandomState(len(name))
        if "labels" in name:
            return generator.randint(10, size=20, dtype=np.uint8)
        return generator.randint(256, size=20 * 28 * 28, dtype=np.uint8)

    with (
        mock.patch.object(fashion, "_read", twenty_images),
        mock.patch.object(text, "default_corpus", _SQUARES.encode),
        mock.patch.dict(text.SIZES, dict.fromkeys(text.SIZES, (1, 4, 1))),
    ):
        yield
