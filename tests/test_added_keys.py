"""A key that is listed under `_added_` leaves earlier runs their names."""

import shutil
from pathlib import Path

import pytest

import rdzv
from tests.release import commands, tasks
from tests.release.commands import RECORDED, STORED_RUNS
from train import hydra_app
from train.identity.added_keys import pop_added_keys


@pytest.fixture
def add_to(tmp_path, monkeypatch):
    """Adds lines to a YAML file, in a copy of conf/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    conf = shutil.copytree(hydra_app.CONF, tmp_path / "conf")
    monkeypatch.setattr(hydra_app, "CONF", conf)

    def add(name, lines):
        (conf / name).write_text(f"{(conf / name).read_text()}{lines}\n")

    return add


def run_names():
    return {path.name for path in Path("outputs/runs").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "file", "key", "default", "other"),
    [
        ("own", "optimizer/adamw.yaml", "eps", "1.0e-8", "optimizer.eps=0.1"),
        ("lightgbm", "trees/lightgbm.yaml", "max_bin", "255", "trees.max_bin=15"),
    ],
    ids=["optimizer", "trees"],
)
def test_a_released_run_resumes_after_a_key_is_added_and_another_value_is_another_run(
    add_to, case, file, key, default, other
):
    add_to(file, f"{key}: {default}\n_added_: {{{key}: {default}}}")
    commands.check_resume(case)
    assert "Resuming" not in commands.run(f"{STORED_RUNS[case]} {other} trainer.steps=1")
    assert len(run_names()) == 2


def test_a_user_adds_a_key_to_their_own_task(add_to, monkeypatch):
    def with_head(task, width, head):
        task.width = width
        heads.append(head)

    heads = []
    monkeypatch.setattr(tasks.Own, "__init__", with_head)
    shutil.copytree(RECORDED / "own/runs", "outputs/runs")
    (released,) = run_names()
    unlisted = f"{STORED_RUNS['own']} +task.head.depth=2"
    listed = f"{unlisted} +task._added_.head.depth=2"

    assert "Resuming from step 4," in commands.run(listed)
    assert (heads, run_names()) == ([{"depth": 2}], {released})
    with pytest.raises(rdzv.RdzvError, match=r"task\.head\.depth: 3 here, not set there"):
        commands.run(f"{listed} task.head.depth=3 run={released}")
    commands.run(f"{unlisted} trainer.steps=1")
    assert len(run_names()) == 2


def test_only_keys_at_their_listed_values_are_left_out_in_any_section():
    section = {"a": 1.0, "b": 2, "c": 3, "_added_": {"a": 1, "b": None}, "inner": {"d": None, "_added_": {"d": None}}}
    assert pop_added_keys(section) == {"a", "inner.d"}
    assert section == {"a": 1.0, "b": 2, "c": 3, "inner": {"d": None}}


@pytest.mark.parametrize(
    ("lines", "override", "message"),
    [
        ("eps: 0.1\n_added_: [eps]", "", r"optimizer\._added_ must give each key its earlier value"),
        ("eps: 0.1\n_added_: {esp: 0.1}", "", r"lists esp, but there is no setting optimizer\.esp"),
        ("eps: 0.1\n_added_: {eps: 0.1}", "eps=1", r"Did you mean optimizer\.eps\?"),
    ],
)
def test_a_mistake_is_named(add_to, lines, override, message):
    add_to("optimizer/adamw.yaml", lines)
    with pytest.raises(rdzv.RdzvError, match=message):
        commands.run(f"main {override}")
