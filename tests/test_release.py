"""What users of version 0.1.0 rely on. A failure here means that their runs, scripts or commands would break."""

import os
import re
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import hydra.utils
import pytest
import torch

import rdzv
from rdzv.worker.run_identity import name_of_run
from tests.harness.lab import ROOT
from tests.release import commands, interface
from tests.release.commands import recorded
from tests.workload import chats
from train.identity.settings import run_settings
from train.loop import Trainer


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")


def slow_for_trees(value, command):
    """Trees grow in a process of their own."""
    return pytest.param(value, marks=[pytest.mark.slow] if command.startswith("trees") else [])


@pytest.mark.parametrize("case", [slow_for_trees(case, command) for case, command in commands.STORED_RUNS.items()])
def test_the_same_command_resumes_a_released_run_and_ends_as_the_release_did(case):
    if case in commands.WITH_DROPOUT and not torch.backends.mkl.is_available():
        pytest.skip("without MKL, torch draws other dropout masks")
    commands.check_resume(case)


@pytest.mark.parametrize("command", [slow_for_trees(command, command) for command in commands.NAMED_RUNS])
def test_a_command_names_its_run_as_the_release_did(command):
    hint = "If you added a key, list it under _added_, as conf/config.yaml explains."
    assert commands.name_of(command) == recorded("names")[command], hint


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
def test_a_chat_run_keeps_its_name(train_here):
    """The name covers the settings, the base's hash, the held-out rows, the tokens and the loss mask."""
    chats.smollm()
    rows = chats.write_chats(Path("sums.jsonl"), chats.sums(30))
    with mock.patch.object(Trainer, "run", autospec=True) as run:
        train_here("task=chat", f"task.model={chats.SMOLLM}", f"task.path={rows}", "trainer.device=cpu")
    assert name_of_run(run_settings(run.call_args.args[0].setup, None), None) == "chat-4ca539ab"


def test_samples_with_lengths_keep_their_order():
    order = rdzv.Order(8, 8, 2, seed=0, lengths=[3, 9, 4, 4, 7, 1, 8, 2])
    pieces = [(piece.first, piece.indices) for piece in order.pieces(1)]
    assert pieces == [(0, [1, 6]), (6, [7, 5]), (2, [4, 3]), (4, [2, 0])]


@pytest.mark.parametrize("mode", commands.DRAWING_MODES)
def test_a_task_draws_the_random_numbers_that_it_drew_in_the_release(mode):
    assert commands.draws_in(mode) == recorded("draws")[mode]


@pytest.mark.parametrize(("kind", "find"), [("signatures", interface.signatures), ("hooks", interface.task_hooks)])
def test_public_names_and_hooks_keep_their_arguments_and_new_arguments_are_optional(kind, find):
    present = find()
    for name, released in recorded(kind).items():
        assert name in present
        added = [each for each in present[name] if each not in released]
        assert [each for each in present[name] if each in released] == released, name
        assert all(default != "required" for _, _, default in added), name
        positional = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert present[name][: len(positional)] == positional, name


def test_config_keys_keep_their_defaults_and_targets_are_where_they_were():
    released, present = recorded("config"), interface.config_defaults()
    assert {key: present.get(key, "missing") for key in released} == released
    for key, target in released.items():
        if key.endswith("_target_"):
            assert callable(hydra.utils.get_object(target))


def test_commands_keep_their_flags():
    assert set(recorded("flags")) - set(interface.command_flags()) == set()


def test_documented_variables_are_still_read():
    assert set(recorded("variables")) - interface.variables_in("rdzv/**/*.py") == set()


def test_the_entry_points_of_an_existing_install_still_load():
    for group, released in recorded("entry_points").items():
        assert released.items() <= interface.entry_points()[group].items()
        for name, value in released.items():
            assert callable(metadata.EntryPoint(name, value, group).load())


@pytest.mark.slow
def test_the_releases_own_template_runs_on_this_rdzv(tmp_path):
    with tarfile.open(commands.RECORDED / "template.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(template := tmp_path / "template")
    path = os.pathsep.join([str(template), str(ROOT), os.environ["PYTHONPATH"]])
    variables = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.release.old_template"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert f"Using {template}" in done.stdout
    assert "val/bits_per_byte" in done.stdout
    assert "Wrote 200 predictions" in done.stdout
    assert done.stderr.count("has finished") == 3
    own_loop, ddp = map(float, re.findall(r"Mean squared error: (\S+)", done.stdout))
    assert max(own_loop, ddp) < 0.1
