"""task=text: a user's files as really saved, the sizes, and the samples."""

import math
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch

import rdzv
from tests.workload.checker import curves, newest
from train.tasks.corpus import default_corpus, read_corpus
from train.tasks.gpt import GPT
from train.tasks.text import SIZES

CLEAN = "Le café à l'été, naïve señora: « où? » dit-elle.\nIt costs 5 €, and that is all.\n" * 40
WINDOWS = CLEAN.replace("\n", "\r\n")
AS_SAVED = {
    "BOM and CRLF": WINDOWS.encode("utf-8-sig"),
    "UTF-16": WINDOWS.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "Windows-1252": WINDOWS.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "CR, and no last newline": CLEAN.replace("\n", "\r").strip().encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_text_reads_the_same_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "text.txt").write_bytes(AS_SAVED[form])
    assert read_corpus(path) == CLEAN.encode()


@pytest.mark.parametrize(
    "text",
    [
        "é\n",
        "€\n",
        "日本語のテキスト。\n" * 9,
        "}{][;;;$$##@@!!~~ \x1b[0m\x0c±§\n" * 99,
        "plain " * 9999 + "ß\n",
        "ab\n\n" * 9 + "c\n",
    ],
    ids=["short", "could be UTF-16", "japanese", "symbols", "one late accent", "ascii"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_unicode_is_never_taken_for_something_else(tmp_path, text, encoding):
    (path := tmp_path / "text.txt").write_bytes(text.encode(encoding))
    assert read_corpus(path) == text.encode()


def test_a_folder_is_read_in_order_without_hidden_or_binary_files(tmp_path, capsys):
    files = {"b.txt": b"second", "a/z.md": b"first", ".DS_Store": b"x", "desktop.ini": b"x", "c.png": b"\x89PNG\0\0\1"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert read_corpus(tmp_path) == b"first\nsecond\n"
    assert "c.png" in capsys.readouterr().err
    with pytest.raises(rdzv.RdzvError, match="not plain text"):
        read_corpus(tmp_path / "c.png")


def test_a_file_that_kept_its_bom_in_the_release_still_has_that_fingerprint(tmp_path):
    text = "é text with bell\x07 once " + "and more words " * 99 + "\n"
    (path := tmp_path / "text.txt").write_bytes(f"\ufeff{text}".encode("utf-16-le"))
    assert read_corpus(path).decode() == f"\ufeff{text}"


def test_another_code_page_can_be_named(tmp_path):
    (path := tmp_path / "text.txt").write_bytes("Привет\n".encode("cp1251"))
    assert read_corpus(path, "cp1251").decode() == "Привет\n"


@pytest.mark.slow
def test_a_users_copy_trains_like_a_clean_one_and_leaves_samples(train_here):
    Path("clean.txt").write_text(CLEAN, encoding="utf-8")
    Path("Mes données (2)").mkdir()
    Path("Mes données (2)/été, 1.txt").write_bytes(AS_SAVED["UTF-16"])
    common = ["task=text", "task.context=16", "task.sample_bytes=20", "trainer.steps=30", "trainer.global_batch=16"]
    train_here(*common, "task.path=clean.txt", "output_dir=clean")
    train_here(*common, "task.path=Mes données (2)/été, 1.txt", "output_dir=saved")
    (clean,), (saved,) = Path("clean/runs").iterdir(), Path("saved/runs").iterdir()
    assert clean.name == saved.name
    torch.testing.assert_close(newest(clean)[1], newest(saved)[1], rtol=0, atol=0)
    found = curves(saved)
    assert found["val/loss"][-1][1] < 0.7 * math.log(256)
    assert found["samples"][-1][0] == 30


def test_too_little_text_is_explained(train_here):
    Path("short.txt").write_text("Hello")
    with pytest.raises(rdzv.RdzvError, match="more text, or a shorter context"):
        train_here("task=text", "task.path=short.txt")


def test_the_sizes_span_tiny_to_50m_and_the_model_cannot_see_ahead():
    with torch.device("meta"):
        millions = [sum(p.numel() for p in GPT(*size, 256, 0).parameters()) / 1e6 for size in SIZES.values()]
    assert [round(each) for each in millions] == [0, 3, 11, 50]
    model = GPT(*SIZES["tiny"], 4, 0)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]]))
    torch.testing.assert_close(first[:3], second[:3])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian")
def test_without_internet_the_default_text_is_debians_package(tmp_path, monkeypatch, capsys):
    def offline(url):
        raise rdzv.RdzvError(f"Cannot reach {url}")

    name = f"{Path('/usr/bin/python3').resolve().name}-doc"
    monkeypatch.setattr(rdzv, "debian_package", {name: rdzv.debian_package(name)}.get)
    monkeypatch.setattr(rdzv, "download", offline)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path))
    assert b"The Python Tutorial" in default_corpus()
    assert "the default text is Python's manual" in capsys.readouterr().err
