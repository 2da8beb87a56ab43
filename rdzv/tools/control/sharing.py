"""Offering a file or folder to the nodes. `DIR/shared` holds a link to each."""

from pathlib import Path

from rdzv.base.errors import RdzvError
from rdzv.base.paths import SERVE_LOCK
from rdzv.formats.shared_files import files_of


def share(directory: Path, path: Path) -> str:
    """Gives the name under which the nodes find it."""
    path = path.expanduser().resolve()
    if not path.exists():
        raise RdzvError(f"There is no {path}.")
    if not (directory / SERVE_LOCK).exists():
        raise RdzvError(f"{directory} is not a coordinator's folder. Start `make etcd` first, or pass its --dir.")
    link = directory / "shared" / path.name
    files_of(path, link.name)
    link.parent.mkdir(exist_ok=True)
    if link.resolve() == path:
        return link.name
    if link.exists():
        raise RdzvError(f"{link.name} stands for {link.resolve()} already. Rename one of them, or remove {link}.")
    link.unlink(missing_ok=True)  # whose target is gone
    try:
        link.symlink_to(path)
    except OSError as error:
        raise RdzvError(f"Cannot link {link}: {error.strerror}. Copy {path.name} into that folder instead.") from error
    return link.name
