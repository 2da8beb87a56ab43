"""The routes that read and remove whole runs."""

import asyncio
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.paths import RunFolder
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.crash import Crash
from rdzv.formats.event_file import EventFile
from rdzv.formats.hub_messages import RUNS, StoredRun
from rdzv.formats.metrics import log_name


class RunRoutes:
    def __init__(self, root: Path, reached: Mapping[str, int], forget: Callable[[str], object]) -> None:
        """`reached` has the step that each run last reported. `forget` hears of each run that is removed."""
        self._root = root
        self._reached = reached
        self._forget = forget
        self.routes = [
            web.get("/v1/runs", self._list),
            web.delete("/v1/runs/{run}", self._remove),
            web.get("/v1/runs/{run}/curves", self._curves),
            web.get("/v1/runs/{run}/logs", self._logs),
            web.get("/v1/runs/{run}/logs/{worker}", self._log),
        ]

    def _folder(self, request: web.Request) -> RunFolder:
        folder = RunFolder(self._root, request.match_info["run"])
        if folder.name not in [path.name for path in self._root.glob("runs/*/")]:  # a Mac's disk ignores letter case
            raise RdzvError(f"it has no run called {folder.name}. `rdzv runs` lists them.")
        return folder

    async def _list(self, request: web.Request) -> web.Response:
        return web.Response(body=RUNS.dump_json(await asyncio.to_thread(self._describe_all)))

    async def _remove(self, request: web.Request) -> web.Response:
        folder = self._folder(request)
        self._forget(folder.name)
        await asyncio.to_thread(shutil.rmtree, folder.path)
        say(f"Removed {folder.path}")
        return web.Response(status=204)

    async def _curves(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(EventFile(self._folder(request).tensorboard).numbers))

    async def _logs(self, request: web.Request) -> web.Response:
        logs = self._folder(request).logs.glob("worker-*.log")
        return web.json_response({path.stem.removeprefix("worker-"): path.stat().st_size for path in logs})

    async def _log(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(self._folder(request).logs / f"worker-{log_name(request.match_info['worker'])}.log")

    def _describe_all(self) -> list[StoredRun]:
        found = []
        for path in sorted(self._root.glob("runs/*/")):
            with suppress(RdzvError, OSError):  # a folder of the user's own
                found.append(_describe(RunFolder(self._root, path.name), self._reached.get(path.name, 0)))
        return found


def _describe(folder: RunFolder, reached: int) -> StoredRun:
    newest = next(iter(CheckpointDir(folder.checkpoints, say).manifests()), None)
    size = 0
    for path in folder.path.rglob("*"):
        with suppress(OSError):
            size += path.stat().st_size
    return StoredRun(
        name=folder.name,
        checkpoint=newest.position.step if newest else None,
        reached=reached,
        steps=newest.steps if newest else None,
        validation=newest.position.validation if newest else None,
        size_bytes=size,
        has_stopped_early=bool(newest and newest.has_stopped_early),
        crash=Crash.read(folder),
    )
