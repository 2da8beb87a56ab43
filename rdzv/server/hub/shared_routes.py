"""The routes to what `rdzv share` has offered."""

import asyncio
from functools import lru_cache
from pathlib import Path

from aiohttp import web

from rdzv.base.errors import RdzvError
from rdzv.base.files import sha256_of
from rdzv.formats.hub_messages import LISTING, MOST_SHARED_FILES
from rdzv.formats.manifest import File
from rdzv.formats.shared_files import files_of


class SharedRoutes:
    def __init__(self, root: Path) -> None:
        self._folder = root / "shared"
        self._paths: dict[str, Path] = {}  # by hash, of all that were listed
        self.routes = [web.get("/v1/shared/{name}", self._list), web.get("/v1/content/{hash}", self._content)]

    async def _list(self, request: web.Request) -> web.Response:
        try:
            listing = await asyncio.to_thread(self._listing, request.match_info["name"])
        except OSError as error:
            raise RdzvError(f"it cannot read {error.filename}: {error.strerror}.") from error
        return web.Response(body=LISTING.dump_json(listing))

    async def _content(self, request: web.Request) -> web.StreamResponse:
        path = self._paths.get(request.match_info["hash"])
        return web.FileResponse(path) if path else web.Response(status=404)

    def _listing(self, name: str) -> dict[str, File]:
        shared = {path.name: path for path in self._folder.glob("*") if path.exists()}
        if name not in shared:
            others = ", ".join(shared) or "nothing"
            raise RdzvError(f"nothing is shared as {name}. On the Mac: rdzv share PATH. Shared now: {others}.")
        listing = {}
        for relative, path in files_of(shared[name], name).items():
            status = path.stat()
            listing[relative] = File(size=status.st_size, sha256=_hash(path, status.st_size, status.st_mtime_ns))
            self._paths[listing[relative].sha256] = path
        return listing


@lru_cache(maxsize=2 * MOST_SHARED_FILES)
def _hash(path: Path, size: int, modified: int) -> str:
    return sha256_of(path)
