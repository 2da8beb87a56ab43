"""What `rdzv.elastic` assumes of transformers, and how torchrun finds that call in a script."""

import ast
import inspect
import os
import textwrap
from unittest import mock

import pytest

import rdzv
from rdzv.integrations.trainer.launching import act_as_if_alone
from rdzv.torchrun.elastic_script import prepare_if_elastic
from rdzv.torchrun.script import Script
from tests.harness.lab import ROOT
from tests.workload.chats import ONE_PROCESS

# What Trainer's own loop does. A new call there may be one that rdzv/integrations/trainer/loop.py has to make too.
CALLS_OF_THE_LOOP = """
_clip_grad_norm _evaluate _finalize_training _get_grad_norm _get_learning_rate _init_training_state _load_rng_state
_maybe_log_save_evaluate _prepare_for_training _run_epoch _set_sync_gradients _track_num_input_tokens
_update_auto_batch_size floating_point_ops free_memory get get_batch_samples get_resumed_dataloader get_train_dataloader
on_epoch_begin on_epoch_end on_optimizer_step on_pre_optimizer_step on_step_begin on_step_end on_substep_end
on_train_begin set_initial_training_values step training_step
"""
PACKAGE = ROOT / "rdzv/integrations/trainer"


def in_transformers_process(test):
    for mark in ONE_PROCESS:
        test = mark(test)
    return test


def private_attributes(tree, is_owner):
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_owner(ast.unparse(node.value)))
    return {node.attr for node in found if node.attr.startswith("_") and not node.attr.startswith(("__", "_rdzv"))}


def used_in(path):
    return private_attributes(ast.parse(path.read_text()), lambda owner: owner.endswith(("trainer", "args")))


def test_only_one_file_uses_private_names():
    assert [path.name for path in PACKAGE.glob("*.py") if used_in(path)] == ["private.py"]


@in_transformers_process
def test_trainer_has_every_private_name_and_its_loop_does_nothing_new():
    from transformers import Trainer, TrainingArguments

    from rdzv.integrations.trainer import private

    assert [name for name in private.METHODS if not private._is_as_known(name)] == []
    theirs = ast.parse(inspect.getsource(Trainer) + inspect.getsource(TrainingArguments))
    assert used_in(PACKAGE / "private.py") <= private_attributes(theirs, "self".__eq__)
    loop = ast.parse("".join(textwrap.dedent(inspect.getsource(getattr(Trainer, each))) for each in private.REPLACED))
    calls = [ast.unparse(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call)]
    assert {each.rpartition(".")[2] for each in calls if each.startswith("self.")} == set(CALLS_OF_THE_LOOP.split())


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    def prepare(text, *arguments, workers=1):
        (tmp_path / "script.py").write_text(text, encoding="utf-8-sig")
        return prepare_if_elastic(Script.of(["-u", "script.py", *arguments]), arguments, workers)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("from . import fit")
    (tmp_path / "mine/fit.py").write_text("import script\ndef fit(t):\n    from rdzv import elastic")
    with mock.patch.dict(os.environ):
        yield prepare


@pytest.mark.parametrize(
    ("text", "is_elastic"),
    [
        ("import rdzv\nt = rdzv.elastic(t)", True),
        ("import os, rdzv as r\nr.elastic(Trainer(A(deepspeed=None, fsdp=''))).train()", True),
        ("import mine", True),
        ("import rdzv\n# t = rdzv.elastic(t)\nrdzv.keep_checkpoint('rdzv.elastic')", False),
        ("import rdzv, torch\ntorch.distributed.elastic\nA(deepspeed='zero.json')", False),
        ("import rdzv\nrdzv.elastic(", False),
    ],
)
def test_torchrun_finds_the_call(prepare, text, is_elastic):
    assert prepare(text) == is_elastic == ("RDZV_ELASTIC" in os.environ)


def test_the_user_may_overrule_it_and_sharding_is_refused_before_any_worker_starts(prepare):
    with pytest.raises(rdzv.RdzvError, match="cannot use fsdp"):
        prepare("import mine\nA(fsdp='full_shard')")
    with pytest.raises(rdzv.RdzvError, match="cannot use deepspeed"):
        prepare("import mine", "--deepspeed=zero.json")
    os.environ["RDZV_ELASTIC"] = "0"
    assert not prepare("import mine")
    os.environ["RDZV_ELASTIC"] = "1"
    assert prepare("")


def test_each_worker_of_a_node_sees_one_gpu_and_no_launcher(prepare):
    os.environ.update(CUDA_VISIBLE_DEVICES="2,3", LOCAL_RANK="1", RANK="1", WORLD_SIZE="2")
    prepare("import mine", workers=2)
    for _ in ("the worker", "its child"):
        act_as_if_alone()
        assert (os.environ["CUDA_VISIBLE_DEVICES"], rdzv.base.console.local_rank()) == ("3", 1)
    assert not {"LOCAL_RANK", "RANK", "WORLD_SIZE"} & os.environ.keys()
