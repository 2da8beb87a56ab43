"""Files and folders that the coordinator's user has offered to the nodes. `DIR/shared` holds a link to each."""

import asyncio
from functools import lru_cache
from pathlib import Path

from aiohttp import web

from rdzv.checkpoint.manifest import File
from rdzv.errors import RdzvError
from rdzv.files import sha256_of
from rdzv.hub.messages import LISTING, MOST_SHARED_FILES
from rdzv.layout import SERVE_LOCK, is_portable, walk


def share(directory: Path, path: Path) -> str:
    """Gives the name under which the nodes find it."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise RdzvError(f"There is no {path}.")
    if not (directory / SERVE_LOCK).exists():
        raise RdzvError(f"{directory} is not a coordinator's folder. Start `make etcd` first, or pass its --dir.")
    link = directory / "shared" / path.resolve().name
    _files(path.resolve(), link.name)
    link.parent.mkdir(exist_ok=True)
    if link.is_symlink():
        link.unlink()
    try:
        link.symlink_to(path)
    except OSError as error:
        raise RdzvError(f"Cannot link {link}: {error.strerror}. Copy {path.name} into that folder instead.") from error
    return link.name


class Shares:
    def __init__(self, root: Path) -> None:
        self._folder = root / "shared"
        self._paths: dict[str, Path] = {}  # by hash, of all that were listed
        self.routes = [web.get("/v1/shared/{name}", self._list), web.get("/v1/content/{hash}", self._content)]

    async def _list(self, request: web.Request) -> web.Response:
        return web.Response(body=LISTING.dump_json(await asyncio.to_thread(self._listing, request.match_info["name"])))

    async def _content(self, request: web.Request) -> web.StreamResponse:
        path = self._paths.get(request.match_info["hash"])
        return web.FileResponse(path) if path else web.Response(status=404)

    def _listing(self, name: str) -> dict[str, File]:
        shared = {path.name: path for path in self._folder.glob("*") if path.exists()}
        if name not in shared:
            others = ", ".join(shared) or "nothing"
            raise RdzvError(f"nothing is shared as {name}. On the Mac: rdzv share PATH. Shared now: {others}.")
        listing = {}
        for relative, path in _files(shared[name], name).items():
            status = path.stat()
            listing[relative] = File(size=status.st_size, sha256=_hash(path, status.st_size, status.st_mtime_ns))
            self._paths[listing[relative].sha256] = path
        return listing


def _files(root: Path, name: str) -> dict[str, Path]:
    files = {name: root} if root.is_file() else {f"{name}/{relative}": path for relative, path in walk(root).items()}
    if not 0 < len(files) <= MOST_SHARED_FILES:
        raise RdzvError(f"{root} has {len(files):,} files. A shared folder must have from 1 to {MOST_SHARED_FILES:,}.")
    for relative in files:
        if not is_portable(relative):
            raise RdzvError(f"{relative!r} cannot be a file's name on Windows. Rename it.")
    return files


@lru_cache(maxsize=2 * MOST_SHARED_FILES)
def _hash(path: Path, size: int, modified: int) -> str:
    return sha256_of(path)
