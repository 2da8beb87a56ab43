"""Finding a pretrained model by name or folder, and knowing exactly which weights it has."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

import rdzv

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]  # settings, tokenizers and chat templates
PREPROCESSING_FILES = ["tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json"]
ANNOUNCED_BYTES = 500e6  # hashing less than this is not worth a message

_HUB_NAME = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_SHARED_COPY = re.compile(r".*/cache/shared/[0-9a-f]{16}/(?P<name>.+)")  # where rdzv.fetch_shared puts a folder


@dataclass(frozen=True)
class Pretrained:
    folder: Path  # for `from_pretrained`, which then needs no network
    source: str  # what finds it on another machine: NAME@COMMIT, shared:NAME or the folder
    weights_hash: str  # of the tensors, however they are divided into files

    @property
    def name(self) -> str | None:
        """On Hugging Face. None for a folder."""
        return match["name"] if (match := _HUB_NAME.fullmatch(self.source)) else None

    @property
    def revision(self) -> str | None:
        return match["revision"] if (match := _HUB_NAME.fullmatch(self.source)) else None

    def fixed_settings(self) -> dict[str, str]:
        """For the task's hook. It replaces `task.model`, so a name on one PC and a folder on another are one run."""
        return {"task.model": f"weights with the hash {self.weights_hash}"}

    def metadata(self) -> dict[str, str]:
        """For the task's `weights_metadata`. `find_base` reads it."""
        return {"base": self.source, "base_hash": self.weights_hash}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a call of `from_pretrained`, to keep it quiet and to explain its errors."""
        with quiet_transformers():
            try:
                yield
            except (OSError, ValueError, ImportError) as error:
                reason = str(error).strip().partition("\n")[0]
                if "custom code" in reason:
                    reason = "it needs Python code of its own, which is never run here. Choose another task.model."
                raise rdzv.RdzvError(f"transformers cannot load {self.source}: {reason}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its progress bars, and without its warning that a new head is untrained."""
    from transformers.utils import logging

    library: Any = logging
    verbosity, had_bars = library.get_verbosity(), library.is_progress_bar_enabled()
    library.set_verbosity_error()
    library.disable_progress_bar()
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        if had_bars:
            library.enable_progress_bar()


def require_installed(*modules: str) -> None:
    """Call it before importing any of the extra `finetune`."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise rdzv.RdzvError(
            f"This needs {' and '.join(missing)}. In the project's folder, run: "
            f'{sys.executable} -m pip install --editable ".[finetune]"'
        )


def find_pretrained(model: str) -> Pretrained:
    """`model`: NAME or NAME@REVISION on Hugging Face, a folder, or shared:NAME. What is cached needs no network."""
    require_installed("transformers")
    model = str(model).strip()
    if model.startswith("shared:"):
        name, _, part = model.removeprefix("shared:").partition("/")
        model = str(rdzv.fetch_shared(name) / part)
    if model and os.path.exists(path := os.path.expanduser(model)):
        folder = Path(path).resolve()
        shared = _SHARED_COPY.fullmatch(folder.as_posix())
        source = f"shared:{shared['name']}" if shared else str(folder)
    elif named := _HUB_NAME.fullmatch(model):
        folder = _from_hub(named["name"], named["revision"])
        source = f"{named['name']}@{folder.name}"
    else:
        raise rdzv.RdzvError(
            f"There is no folder {model!r} on this machine, and that is not a model's name such as "
            "microsoft/resnet-50. `rdzv share` takes a folder to the PCs."
        )
    return Pretrained(folder, source, _hash_weights(_weight_files(folder, model)))


def find_base(metadata: Mapping[str, str], where: str | None = None) -> Pretrained:
    """The model that a run started from. `where` is a script's `--base`: its name or folder on this machine."""
    if not {"base", "base_hash"} <= metadata.keys():
        raise rdzv.RdzvError("These weights do not say which pretrained model they started from.")
    source, expected = metadata["base"], metadata["base_hash"]
    fix = f"The run started from {source}. Say where that model is now: --base NAME_OR_FOLDER"
    try:
        found = find_pretrained(where or source)
    except rdzv.RdzvError as error:
        raise rdzv.RdzvError(f"{error}\n{fix}") from error
    if found.weights_hash != expected:
        raise rdzv.RdzvError(
            f"The weights of {found.source} have the hash {found.weights_hash}, but the run's had {expected}.\n{fix}"
        )
    return found


def _from_hub(name: str, revision: str | None) -> Path:
    """A cached revision wins over a newer one, so that a run can resume after the model's authors have updated it."""
    import huggingface_hub as hub

    def snapshot(*, offline: bool) -> Path:
        def fetch(patterns: list[str]) -> Path:
            return Path(
                hub.snapshot_download(
                    name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline
                )
            )

        # The small files say which weights are needed. A repository may hold the same ones in several formats.
        return fetch(_weight_names(fetch(SMALL_FILES)))

    cached = None
    with suppress(OSError, ValueError):
        folder = snapshot(offline=True)
        cached = folder if all((folder / each).is_file() for each in ["config.json", *_weight_names(folder)]) else None
    if cached and any((cached / each).is_file() for each in PREPROCESSING_FILES):
        return cached

    rdzv.say(f"Downloading {name} from Hugging Face, into {hub.constants.HF_HUB_CACHE}")
    try:
        # A download's own first request has no time limit, and hides why it failed.
        hub.model_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return snapshot(offline=False)
    except rdzv.RdzvError:
        raise
    except Exception as error:  # the errors of its HTTP library change with its version
        if cached:
            return cached
        raise rdzv.RdzvError(_explain_download(error, name, revision)) from error


def _explain_download(error: Exception, name: str, revision: str | None) -> str:
    from huggingface_hub import errors

    log_in = f"log in on this machine with `{Path(sys.executable).with_name('hf')} auth login`, or set HF_TOKEN"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is a gated model. Accept its terms on its page at Hugging Face. Then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}. After the @, give a branch, a tag or a commit."
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        given = f"{name}@{revision}" if revision else name
        return (
            f"There is no folder {given} on this machine, and Hugging Face offers no model of that name. "
            f"Check the spelling. If the model is private, {log_in}."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{name} is not on this machine yet, and HF_HUB_OFFLINE forbids a download. Unset it for one start."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"Cannot keep {name} on this machine: {error}. Make room, or set HF_HOME to a writable folder."
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"Cannot download {name} from Hugging Face: {reason}\n"
        "Check the network and try again, or copy the model from another machine and name its folder."
    )


def _weight_names(folder: Path) -> list[str]:
    """Those that transformers loads."""
    if (folder / WEIGHTS).is_file() or not (folder / WEIGHTS_INDEX).is_file():
        return [WEIGHTS]
    try:
        return sorted(set(json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise rdzv.RdzvError(f"{folder / WEIGHTS_INDEX} is damaged. Copy or download the model again.") from error


def _weight_files(folder: Path, model: str) -> list[Path]:
    if not folder.is_dir():
        raise rdzv.RdzvError(f"{model} is a file. Name the folder that holds config.json and {WEIGHTS}.")
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise rdzv.RdzvError(f"{model} holds an adapter, not a whole model. `train/export.py --merge` writes one.")
        inner = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
        fix = f"Did you mean {inner[0].parent}?" if inner else "Name one that `save_pretrained` has written."
        raise rdzv.RdzvError(f"{model} is not a model of transformers: it has no config.json. {fix}")
    names = _weight_names(folder)
    if missing := [name for name in names if not (folder / name).is_file()]:
        if names != [WEIGHTS]:
            raise rdzv.RdzvError(f"{model} lacks {missing[0]}. Copy or download the model again.")
        raise rdzv.RdzvError(
            f"{model} has no {WEIGHTS}. Weights in other formats, such as .bin and .gguf, are not read. "
            "To convert them, load the model with transformers and call its `save_pretrained`."
        )
    return [folder / name for name in names]


def _hash_weights(files: list[Path]) -> str:
    """The files are read once. After that the hash comes from this machine's cache, until one of them changes."""
    stats = {str(file.resolve()): file.stat() for file in files}
    state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats.items()]
    for file in files:
        try:
            with safe_open(file, "pt"):
                pass
        except (OSError, SafetensorError) as error:
            raise rdzv.RdzvError(
                f"{file} is not a whole safetensors file ({error}). Copy or download it again. "
                "After a `git clone`, run `git lfs pull`."
            ) from error

    def compute() -> bytes:
        if (size := sum(stat.st_size for stat in stats.values())) > ANNOUNCED_BYTES:
            rdzv.say(f"Hashing {size / 1e9:.1f} GB of pretrained weights. Later starts skip this.")
        return _digest(sorted(line for file in files for line in _describe_tensors(file))).encode()

    return rdzv.cached(f"weight-hashes/{_digest(state)}", compute).read_text()


def _describe_tensors(file: Path) -> list[str]:
    with safe_open(file, "pt") as opened:
        names = list(opened.keys())
    lines = []
    for name in names:
        with safe_open(file, "pt") as opened:  # anew for each, or the whole file would end up in memory
            tensor, described = opened.get_tensor(name), opened.get_slice(name)
            content = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
            lines.append(f"{name} {described.get_dtype()} {described.get_shape()} {content}")
    return lines


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
