"""Data and weights that only the coordinator has, and what can be done with a trained model."""

import os
import re
import sys

import pytest
import torch

import rdzv
from rdzv.base.paths import is_portable
from rdzv.client.hub import Hub
from rdzv.formats.hub_messages import CHUNK_BYTES
from tests.harness.commands import typed
from tests.harness.lab import MAIN
from tests.workload.checker import newest
from train import evaluate, generate
from train.hydra_app import run_with_hydra

pytest_plugins = ["tests.harness.serving"]


@pytest.fixture
def coordinator(lab, serve_here, monkeypatch):
    """This process is a PC that has used it before."""
    serve_here()
    (own := lab.folder / "own").mkdir()
    (own / "endpoint").write_text(lab.endpoint)
    monkeypatch.setenv("RDZV_HOME", str(own))
    monkeypatch.setenv("RDZV_TOKEN", lab.token)
    return rdzv.Coordinator(directory=lab.mac.folder / "outputs")


def test_a_folder_comes_once_resumably_and_again_when_it_changes(lab, coordinator, monkeypatch):
    content = {"big.bin": os.urandom(2 * CHUNK_BYTES + 1), "Zoë/empty": b"", "Zoë/a b#%.txt": b"text", ".hidden": b""}
    for name, data in content.items():
        (path := lab.folder / "my data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    with pytest.raises(rdzv.RdzvError, match="rdzv share PATH"):
        rdzv.fetch_shared("my data")
    assert coordinator.share(lab.folder / "my data") == "shared:my data"
    request, chunks = Hub._request, []

    def count_and_break(hub, method, path, *arguments, **options):
        if path.startswith("content/"):
            chunks.append(options["headers"]["Range"])
            if len(chunks) == 2:
                raise KeyboardInterrupt
        return request(hub, method, path, *arguments, **options)

    monkeypatch.setattr(Hub, "_request", count_and_break)
    with pytest.raises(KeyboardInterrupt):
        rdzv.fetch_shared("my data")
    copy = rdzv.fetch_shared("my data")
    del content[".hidden"]
    assert {
        path.relative_to(copy).as_posix(): path.read_bytes() for path in copy.rglob("*") if path.is_file()
    } == content
    assert copy.parent.parent == lab.folder / "own/cache/shared", "where the first release keeps it"
    assert (rdzv.fetch_shared("my data"), len(chunks)) == (copy, 5)
    (lab.folder / "my data/big.bin").write_bytes(b"new")
    assert (rdzv.fetch_shared("my data") / "big.bin").read_bytes() == b"new"


def test_only_what_was_shared_can_be_had_and_never_the_keys(lab, coordinator):
    (lab.mac.folder / "notes.txt").write_text("text")
    assert coordinator.share(lab.mac.folder) == coordinator.share(lab.mac.folder / "outputs/shared/mac")
    (lab.folder / "mac").write_text("a namesake")
    with pytest.raises(rdzv.RdzvError, match="already"):
        coordinator.share(lab.folder / "mac")
    assert [path.name for path in rdzv.fetch_shared("mac").rglob("*")] == ["notes.txt"]
    for name in ("../token", "/etc/passwd", "*"):
        with pytest.raises(rdzv.RdzvError, match="refused"):
            rdzv.fetch_shared(name)
    assert [
        name for name in ("../a", "/a", "a//b", "C:/a", "a\\b", "a/nul.txt", "a/b.", "a/b c") if is_portable(name)
    ] == ["a/b c"]


@pytest.mark.slow
def test_a_text_from_the_mac_trains_and_its_model_evaluates_writes_and_seeds_another_run(
    lab, coordinator, train_here, monkeypatch, capsys
):
    def printed(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["script.py", *map(str, arguments)])
        capsys.readouterr()
        main()
        return capsys.readouterr().out

    (lab.mac.folder / "notes.txt").write_text("round and round it goes, " * 400)
    directory = f"--dir={lab.mac.folder / 'outputs'}"
    assert "task.path=shared:notes.txt" in typed("share", lab.mac.folder / "notes.txt", directory)
    text = [
        "task=text",
        "task.path=shared:notes.txt",
        "task.context=16",
        "task.sample_bytes=0",
        "trainer.global_batch=16",
    ]
    output = lab.machine("pc").torchrun(MAIN, *text, "trainer.steps=120", nnodes=1, flags=["--rdzv_id=first"]).wait()
    result = re.search(r"Result: (.*)", output)[1]
    assert printed(lambda: run_with_hydra(evaluate.main), *text, "trainer.init_from=first").strip() == result

    typed("export", "first", exported := lab.folder / "first.safetensors", directory)
    assert (
        printed(generate.main, exported, "round and r", "--bytes=12", "--temperature=0.1")
        == "round and round it goes\n"
    )
    train_here(*text, "trainer.steps=1", "optimizer.lr=0", "trainer.init_from=first", "run=second")
    torch.testing.assert_close(newest(lab.folder / "outputs/runs/second")[1], newest(lab.mac.run_folder("first"))[1])
    for change, message in {
        "task.size=small": "do not fit this model",
        "trainer.init_from=third": "has no checkpoint",
    }.items():
        with pytest.raises(rdzv.RdzvError, match=message):
            train_here(*text, f"trainer.init_from={exported}", change)
