"""Working out a worker's identity from its settings, its model and its code."""

import json
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn, strided

from rdzv.base.identity import Identity, digest, hash_source
from rdzv.base.model_outline import ModelOutline
from rdzv.base.paths import fit_for_a_run
from rdzv.formats.tensor_bytes import checksums
from rdzv.sync.settings import shaping
from rdzv.worker.settings import Settings


def name_of_run(settings: Settings, rdzv_id: str | None) -> str:
    fixed = _as_text({**settings.fixed, **shaping(settings.sync)})
    name = rdzv_id or settings.run or f"{settings.name}-{digest(fixed, 8)}"
    return fit_for_a_run(f"{name},{settings.sweep.label}") if settings.sweep else name


def hyperparameters(settings: Settings) -> dict[str, object]:
    values = {**settings.fixed, **shaping(settings.sync), **settings.adjustable, "steps": settings.steps}
    return {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}


def identify(settings: Settings, run: str, model: nn.Module, outline: ModelOutline) -> Identity:
    shapes = [(name, parameter.shape, str(parameter.dtype)) for name, parameter in model.named_parameters()]
    size = sum(parameter.numel() for parameter in model.parameters())
    layout = f"{size:,} parameters (layout {digest(shapes, 8)})"
    buckets = {"sync.bucket_mb": float(settings.sync.bucket_mb)}
    lengths = {"steps": settings.steps, "steps between evaluations": settings.evaluate_every}
    rules = {key: getattr(settings, key) for key in ("monitor", "monitor_mode", "patience", "skip_bad_samples")}
    adjustable = {**settings.adjustable, **lengths, **buckets, **rules, **_reloaded(settings, model), "run": run}
    return Identity(
        fixed=_as_text({**settings.fixed, **shaping(settings.sync), "model": layout}),
        adjustable=_as_text(adjustable),
        code=_hash_code(settings.code),
        outline=outline.packed(),
    )


def _reloaded(settings: Settings, model: nn.Module) -> dict[str, str]:
    """A heal must not pass on other pretrained weights. On a resume, the checkpoint's own checksums are compared."""
    if not (keys := set(settings.reloaded_weights)):
        return {}
    held = {key: each for key, each in model.state_dict().items() if key in keys and isinstance(each, Tensor)}
    found = checksums({key: each for key, each in held.items() if not each.is_meta and each.layout == strided})
    return {"pretrained weights as loaded": f"checksum {digest(sorted(found.items()))}"}


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        for key, value in values.items()
    }


def _hash_code(objects: Sequence[object]) -> dict[str, str]:
    """Every loaded module but those of Python and of other people's packages."""
    wanted = {"__main__", "rdzv", *(str(getattr(each, "__module__", "")).partition(".")[0] for each in objects)}
    standard_library = Path(sysconfig.get_path("stdlib"))
    hashes = {}
    for name, module in list(sys.modules.items()):
        # Some modules make up any attribute that is asked of them.
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_foreign = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(standard_library)
        if path.suffix == ".py" and (name.partition(".")[0] in wanted or not is_foreign):
            with suppress(OSError):
                hashes[name] = hash_source(path)
    hashes.pop("__mp_main__", None)  # multiprocessing's second name for the script
    return hashes
