"""Starting the workers of a script that calls `rdzv.elastic` as if each were alone.

Accelerate forms a process group as soon as `TrainingArguments` is built, long before that call, if it sees torchrun's
variables. So torchrun reads the script first, and its workers drop those variables as Python starts.
Workers load this at that moment: keep it light.
"""

import ast
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rdzv.base.errors import RdzvError

ELASTIC_VARIABLE = "RDZV_ELASTIC"  # 1 or 0; torchrun sets it unless the user has
GPUS_VARIABLE = "RDZV_GPUS"  # for a node's workers to divide among them
SHARDING = ("deepspeed", "fsdp")


def refusal_of_sharding(setting: str) -> RdzvError:
    return RdzvError(
        f"rdzv.elastic cannot use {setting}, as each PC must hold the whole model. "
        "Remove that setting, or see docs/large-models.md."
    )


def calls_elastic(script: Path | None, arguments: Sequence[str]) -> bool:
    """Raises for sharding that is plain to see, which transformers would fail on before that call, and obscurely."""
    nodes = [node for tree in _own_modules(script) for node in ast.walk(tree)] if script else []
    imports = (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names)
    aliases = {alias.asname or alias.name for alias in imports if alias.name == "rdzv"}
    chosen = os.environ.get(ELASTIC_VARIABLE)
    if not (chosen != "0" if chosen else any(_names_elastic(node, aliases) for node in nodes)):
        return False
    keywords = (node for node in nodes if isinstance(node, ast.keyword) and isinstance(node.value, ast.Constant))
    given = {node.arg for node in keywords if ast.literal_eval(node.value)}
    given |= {argument.removeprefix("--").partition("=")[0] for argument in arguments if argument.startswith("--")}
    if sharding := next((each for each in SHARDING if each in given), None):
        raise refusal_of_sharding(sharding)
    return True


def act_as_if_alone() -> None:
    if (local_rank := os.environ.pop("LOCAL_RANK", None)) is None:
        return  # a worker's child, which has inherited the result
    os.environ["RDZV_LOCAL_RANK"] = local_rank
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    if gpus := os.environ.get(GPUS_VARIABLE, "").split():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(local_rank) % len(gpus)]


def _names_elastic(node: ast.AST, aliases: set[str]) -> bool:
    match node:
        case ast.Attribute(value=ast.Name(id=name), attr="elastic"):
            return name in aliases
        case ast.ImportFrom(module="rdzv", names=names):
            return any(alias.name == "elastic" for alias in names)
    return False


def _own_modules(script: Path) -> Iterator[ast.Module]:
    """The script, and what it imports from beside it or from the working folder, however indirectly."""
    waiting, seen = [script], {script}
    while waiting:
        path = waiting.pop()
        with suppress(OSError, SyntaxError, ValueError):  # for the worker to report
            yield (tree := ast.parse(path.read_bytes()))
            new = set(_imported_by(tree, path, [script.parent, Path.cwd()])) - seen
            waiting += new
            seen |= new


def _imported_by(tree: ast.Module, path: Path, roots: Sequence[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules, folders = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            modules = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            folders = path.resolve().parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for parts in (module.split(".") for module in modules if module.partition(".")[0] != "rdzv"):
            for stem in (folder.joinpath(*parts[: end + 1]) for folder in folders for end in range(len(parts))):
                yield from filter(Path.is_file, [stem.with_suffix(".py"), stem / "__init__.py"])
