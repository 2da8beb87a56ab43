"""Judges a run by what it left in its folder. It knows nothing of the faults."""

from collections import defaultdict
from functools import partial
from statistics import fmean

import pytest
import torch
from safetensors.torch import load
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rdzv.formats.checkpoint_dir import CheckpointDir, locate
from rdzv.formats.weights_file import weights_file


def curves(run_folder):
    """Every (step, value) in the run's files, in the order written, so that a fold or a repeat shows."""
    found = defaultdict(list)
    for path in sorted((run_folder / "tensorboard").glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                text = value.tensor.string_val
                found[value.tag].append((event.step, text[0].decode() if text else value.simple_value))
    return found


def newest(run_folder):
    manifest = CheckpointDir(run_folder / "checkpoints", pytest.fail).newest_whole()
    assert manifest, f"no checkpoint in {run_folder}"
    return manifest, load(b"".join(weights_file(manifest, partial(locate, run_folder / "checkpoints" / manifest.name))))


def check_weights(run_folder, job):
    expected = job.plain_result()
    manifest, weights = newest(run_folder)
    assert manifest.position.step == job.steps
    torch.testing.assert_close(weights, dict(expected.weights), rtol=0, atol=1e-9)
    assert manifest.position.validation == pytest.approx(expected.validation, abs=1e-9)


def check_curve(run_folder, job):
    """A step's loss is a mean over its samples, so it is wrong if any was left out or counted twice."""
    found = curves(run_folder)
    assert [step for step, _ in found["train/loss"]] == list(range(1, job.steps + 1))
    assert [loss for _, loss in found["train/loss"]] == pytest.approx(job.plain_result().losses, rel=1e-6)
    evaluations = sorted({*range(job.eval_every, job.steps, job.eval_every), job.steps})
    assert [step for step, _ in found["val/loss"]] == evaluations


def check_lossy(run_folder, job):
    """The whole curve, exact at first, and about as good in the end."""
    expected, losses = job.but(sync="exact").plain_result(), curves(run_folder)["train/loss"]
    assert [step for step, _ in losses] == list(range(1, job.steps + 1))
    assert losses[0][1] == pytest.approx(expected.losses[0], rel=1e-6)
    assert [loss for _, loss in losses] != pytest.approx(expected.losses, rel=1e-6), "the mode had no effect"
    assert newest(run_folder)[0].position.step == job.steps
    assert fmean(loss for _, loss in losses[-50:]) < fmean(expected.losses[-50:]) + 0.15


def check_agreement(run_folders):
    finals = [newest(folder) for folder in run_folders]
    for manifest, weights in finals:
        if manifest.name == finals[0][0].name:  # a node may have come too late for the end
            torch.testing.assert_close(weights, finals[0][1], rtol=0, atol=0)


def check(run_folder, job):
    if job.sync != "exact":
        check_lossy(run_folder, job)
        return
    check_weights(run_folder, job)
    check_curve(run_folder, job)
