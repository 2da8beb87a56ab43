"""Every config composes, and every mistake gets a message that names it."""

import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import hydra
import numpy as np
import pytest
import torch

import rdzv
from rdzv import fingerprint
from rdzv.base.addresses import Endpoint, parse_endpoints
from rdzv.data.moving import move_batch
from tests.workload.checker import newest
from tests.workload.job import Job
from train.config import Config
from train.hydra_app import CONF
from train.identity import local_keys
from train.task import CheckedTask

TOY = Job(steps=5).overrides()
WITHOUT_DATA = ("task=chat", "task=images")
CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml"))


@pytest.mark.parametrize("choice", [choice for choice in CHOICES if not choice.startswith("trees=")])
def test_every_config_of_the_main_script_composes(choice):
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        config = Config.check(
            hydra.compose("config", [choice, *(["task.path=mine"] if choice in WITHOUT_DATA else [])])
        )
    for target in (config.task, config.optimizer, config.schedule):
        assert callable(hydra.utils.get_object(target["_target_"]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.stpes=3"], "Did you mean trainer.steps?"),
        (["lr=0.1"], "Did you mean optimizer.lr?"),
        (["+lr=0.1"], "lr has no effect"),
        (["tsak=text"], "Did you mean task?"),
        (["task=fashoin"], "There is no task called 'fashoin'. Choose from: chat, fashion, "),
        (["steps"], "key=value"),
        (["trainer.steps=0"], "trainer.steps=0: Input should be greater than 0"),
        (["trainer.micro_batch=1.5"], "trainer.micro_batch=1.5"),
        (["trainer.precision=fp8"], "'bf16', 'fp16'"),
        (["+trainer.extra=1"], "trainer.extra"),
        (["seed=${nowhere}"], "nowhere"),
        (["trainer.device=gpu"], "trainer.device=gpu: There is no device called 'gpu'"),
        (["task.dropout=2"], "task.dropout=2: it must be between 0 and 1"),
        (["+task.depth=2"], "unexpected keyword argument 'depth'"),
        (["task._target_=nowhere.Task"], "in the working folder or on PYTHONPATH"),
        (["task._target_=train.tasks.text.Nothing"], "cannot be found"),
        (["task=text", "task.path=missing.txt"], "missing.txt: No such file"),
        (["task=text", "task.path=où (2).txt"], "où (2).txt: No such file"),
        (["task=text", "task.size=huge"], "choose from tiny, small"),
        (["--config-dir=missing"], "missing"),
        ([*TOY, "optimizer.lr=-1"], "Invalid learning rate"),
        ([*TOY, "optimizer.lr=fast"], "lr=fast"),
        ([*TOY, "schedule.warmup_steps=-1"], "schedule.warmup_steps=-1"),
        ([*TOY, "task.samples=0"], "empty dataset"),
        ([*TOY, "run=../up"], "cannot name a run"),
        ([*TOY, "output_dir=a-file/x"], "Cannot keep checkpoints"),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_mistake_is_named(train_here, overrides, message):
    Path("a-file").touch()
    with pytest.raises(rdzv.RdzvError, match=re.escape(message)):
        train_here(*overrides)


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_steps_before(train_here, monkeypatch):
    calls, real = iter(range(100)), torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda *a: real(*a) * (torch.nan if next(calls) > 11 else 1)
    )
    with pytest.raises(rdzv.RdzvError, match="The loss turned NaN at step 3"):
        train_here(*TOY, "run=mine")
    manifest, weights = newest(Path("outputs/runs/mine"))
    assert manifest.position.step == 2
    assert all(tensor.isfinite().all() for tensor in weights.values())


def test_a_missing_import_inside_a_task_is_the_tasks_own_exception(train_here):
    Path("broken_task.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        train_here("task._target_=broken_task.Task")


def test_sgd_and_a_task_without_validation_data(train_here):
    output = train_here(*TOY, "optimizer=sgd", "optimizer.momentum=0.5", "task.validation=0")
    assert "has finished, at step 5" in output
    assert "val/" not in output


@pytest.mark.parametrize(
    ("key", "value", "is_local"),
    [
        ("task.data_dir", "data", True),
        ("task.corpus", "C:\\Users\\me\\a.txt", True),
        ("task.corpus", "~/a.txt", True),
        ("task.num_workers", 4, True),
        ("task.backbone", "timm/resnet18", False),
        ("task.profile", "wide", False),
        ("task.drop_path", 0.1, False),
        ("task.drop_path", [0.1, 0.2], False),
        ("task.pos_encoding", "sin", False),
        ("task.pattern", "\\w+", False),
    ],
)
def test_what_counts_as_local_to_a_machine(key, value, is_local):
    assert local_keys.is_local(key, value) == is_local


def test_a_fingerprint_sees_data_but_not_its_place_or_its_own_randomness(capsys):
    def dataset(value, path):
        return [(SimpleNamespace(x=np.array([value])), path)]

    assert fingerprint(dataset(1, "/home/a.png")) == fingerprint(dataset(1, "D:\\a.png"))
    assert fingerprint(dataset(1, "/home/a.png")) != fingerprint(dataset(2, "/home/a.png"))

    class Noisy(list):
        def __getitem__(self, index):
            return np.random.default_rng().random()

    assert fingerprint(Noisy([0])) == fingerprint(Noisy([0]))
    assert "randomness of its own" in capsys.readouterr().err


def test_a_task_without_loader_hooks_need_not_be_picklable():
    task = CheckedTask(SimpleNamespace(**dict.fromkeys(["build_model", "build_data", "loss"], lambda: None)))
    assert pickle.loads(pickle.dumps([task.collate, task.batch_weight]))[0]([1, 2]).tolist() == [1, 2]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    moved = move_batch(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]), torch.device("meta"), torch.float64)
    assert (moved.data.is_meta, moved.data.dtype, moved.batch_sizes.is_cpu) == (True, torch.float64, True)


def test_endpoints_as_people_type_them():
    assert parse_endpoints("mac.local, http://10.0.0.2:1/,[::1]:2") == (
        Endpoint("mac.local", 2379),
        Endpoint("10.0.0.2", 1),
        Endpoint("::1", 2),
    )
    with pytest.raises(rdzv.RdzvError, match="not an address"):
        parse_endpoints("10.0.0.2:port")


def test_a_hint_comes_from_the_chosen_task_also_in_the_users_own_folder(train_here):
    with pytest.raises(rdzv.RdzvError, match=r"Did you mean task\.ballast\?"):
        train_here(*Job().overrides(), "task.balast=3")
    with pytest.raises(rdzv.RdzvError) as refusal:
        train_here(*Job().overrides(), "task.contxt=3")  # the text task has one like it
    assert "task.context" not in str(refusal.value)
