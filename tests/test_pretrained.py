"""Finding a pretrained model: in a folder, and on a stand-in for Hugging Face."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import rdzv
from train.tasks import pretrained
from train.tasks.pretrained import find_base, find_pretrained

WEIGHTS = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor(1, dtype=torch.bfloat16)}
COMMIT = "c0ffee00" * 5


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))


def save(folder, weights=WEIGHTS, in_shards=False):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        (folder / name).write_text("{}")
    if not in_shards:
        save_file(weights, folder / "model.safetensors")
        return str(folder)
    files = {key: f"part-{key}.safetensors" for key in weights}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for key, name in files.items():
        save_file({key: weights[key]}, folder / name, {"format": "pt"})
    return str(folder)


class Hub(BaseHTTPRequestHandler):
    """It offers the folder `served` as some/model."""

    def do_GET(self):
        path, _, _ = self.path.partition("?")
        self.server.requests.append(path)
        files = {each.relative_to("served").as_posix(): each.read_bytes() for each in Path("served").rglob("*.*")}
        if self.server.is_silent:
            self.server.closing.wait()
        elif "some/gated" in path:
            self.reply(b"", 403, {"X-Error-Code": "GatedRepo"})
        elif "some/model" not in path:
            self.reply(b"", 401, {"X-Error-Code": "RepoNotFound"})
        elif path.endswith("/revision/v9"):
            self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        elif "/resolve/" in path:
            content = files[path.partition(f"{COMMIT}/")[2]]
            self.reply(content, 200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in files.items()
            ]
            self.reply(json.dumps(tree).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            self.reply(json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.is_silent, server.closing = [], False, threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    yield SimpleNamespace(server=server, constants=constants)
    server.closing.set()
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    save("served", in_shards=True)
    save("served/onnx")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        Path("served", name).write_text(name)
    found = find_pretrained("some/model")
    expected = ["config.json", "model.safetensors.index.json", "part-a.safetensors", "part-b.safetensors"]
    assert sorted(each.name for each in found.folder.iterdir()) == [*expected, "preprocessor_config.json"]
    assert (found.name, found.revision) == ("some/model", COMMIT)
    assert found.fixed_settings() == find_pretrained(save("whole")).fixed_settings()

    hub.server.requests.clear()
    assert find_pretrained("some/model") == find_base(found.metadata()) == found
    assert hub.server.requests == []

    (found.folder / "part-b.safetensors").unlink()  # as after an interrupted download
    assert find_pretrained("some/model") == found


@pytest.mark.parametrize(
    ("model", "error"),
    [
        ("some/mdoel", "no model of that name. Check the spelling"),
        ("some/gated", "gated model. Accept its terms.*auth login"),
        ("some/model@v9", "has no revision v9"),
        (r"C:\models\mine", "There is no folder"),
        ("~/no such/model", "There is no folder"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(hub, model, error):
    with pytest.raises(rdzv.RdzvError, match=error):
        find_pretrained(model)


def test_a_silent_network_and_offline_mode_are_explained(hub, monkeypatch):
    hub.server.is_silent = True
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with pytest.raises(rdzv.RdzvError, match=r"(?s)Cannot download some/model.*Check the network"):
        find_pretrained("some/model")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(rdzv.RdzvError, match="HF_HUB_OFFLINE"):
        find_pretrained("some/model")


def test_the_hash_tells_any_other_weights_apart_and_is_computed_once(monkeypatch):
    others = [WEIGHTS["a"], WEIGHTS["a"].flip(0), WEIGHTS["a"].view(3, 2), WEIGHTS["a"].view(torch.int32)]
    hashes = [find_pretrained(save("model", WEIGHTS | {"a": each})).weights_hash for each in others]
    assert len(set(hashes)) == len(others)
    monkeypatch.setattr(pretrained, "_describe_tensors", None)
    assert find_pretrained("model").weights_hash == hashes[-1]


@pytest.mark.parametrize(
    ("model", "change", "error"),
    [
        ("models", None, r"no config\.json\. Did you mean .*mine\?"),
        ("models/mine/config.json", None, "is a file"),
        ("models/mine", ("config.json", "adapter_config.json"), "an adapter"),
        ("models/mine", ("model.safetensors", "pytorch_model.bin"), r"has no model\.safetensors"),
        ("models/mine", ("preprocessor_config.json", "model.safetensors"), "not a whole safetensors file"),
        ("shards", ("part-b.safetensors", "x"), r"lacks part-b\.safetensors"),
    ],
)
def test_a_folder_without_a_whole_model_is_explained(model, change, error):
    save("models/mine")
    save("shards", in_shards=True)
    if change:
        Path(model, change[0]).replace(Path(model, change[1]))
    with pytest.raises(rdzv.RdzvError, match=error):
        find_pretrained(model)


def test_a_runs_base_is_found_where_it_is_now_and_other_weights_are_refused(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    before = find_pretrained(save("my model@2"))
    shutil.move("my model@2", "moved")
    with pytest.raises(rdzv.RdzvError, match=r"(?s)There is no folder.*--base NAME_OR_FOLDER"):
        find_base(before.metadata())
    assert find_base(before.metadata(), "~/moved").folder == tmp_path.resolve() / "moved"
    other = find_pretrained(save("other", {"a": torch.ones(1)}))
    with pytest.raises(rdzv.RdzvError, match=f"{other.weights_hash}, but the run's had {before.weights_hash}"):
        find_base(before.metadata(), "other")


def test_a_shared_folder_is_remembered_by_its_shared_name(tmp_path, monkeypatch):
    from rdzv.client import fetching
    from tests.in_process.hub import ThreadHub

    save(tmp_path / "mac/shared/models/mine")
    coordinator = ThreadHub(tmp_path / "mac")
    monkeypatch.setattr(fetching, "find_hub", lambda *_: coordinator.new_route().client)
    try:
        on_a_pc = find_pretrained(str(rdzv.fetch_shared("models") / "mine"))  # as the settings give it to a task
        assert on_a_pc.source == "shared:models/mine"
        monkeypatch.setenv("RDZV_HOME", str(tmp_path / "another home"))
        assert find_base(on_a_pc.metadata()).folder.is_relative_to(tmp_path.resolve() / "another home")
    finally:
        coordinator.close()


def test_a_missing_extra_comes_with_its_command():
    with pytest.raises(rdzv.RdzvError, match=re.escape('pip install --editable ".[finetune]"')):
        pretrained.require_installed("torch", "not_installed")
