"""The hub's routes. Whatever touches the disk runs on a thread, so one slow request holds up no other."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import cast, get_args

from aiohttp import web

from rdzv.checkpoint.manifest import Damaged, FileName
from rdzv.checkpoint.shelf import NAME_PATTERN, Shelf
from rdzv.console import say
from rdzv.curves.recorder import Recorder
from rdzv.curves.records import Batch
from rdzv.errors import RdzvError
from rdzv.hub.intake import Intake
from rdzv.hub.messages import CHUNK_BYTES, Newest, Offer
from rdzv.layout import RunFolder

_FILE = "{file:" + "|".join(get_args(FileName)).replace(".", r"\.") + "}"


class _Run:
    def __init__(self, folder: RunFolder) -> None:
        self.intake = Intake(Shelf(folder.checkpoints, say))
        self.recorder = Recorder(folder)
        self.recording = asyncio.Lock()


class HubServer:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._runs: dict[str, _Run] = {}
        self.app = web.Application(client_max_size=4 * CHUNK_BYTES, middlewares=[_refusals])
        self.app.add_routes(
            [
                web.get("/v1/health", self._health),
                web.get("/v1/runs/{run}/newest", self._newest),
                web.get("/v1/runs/{run}/checkpoints/{name:" + NAME_PATTERN + "}/" + _FILE, self._download),
                web.post("/v1/runs/{run}/offers", self._offer),
                web.put("/v1/runs/{run}/incoming/{sender}/" + _FILE, self._chunk),
                web.post("/v1/runs/{run}/records", self._record),
            ]
        )

    def _folder(self, request: web.Request) -> RunFolder:
        return RunFolder(self._root, request.match_info["run"])

    def _run(self, request: web.Request) -> _Run:
        folder = self._folder(request)
        if folder.name not in self._runs:
            self._runs[folder.name] = _Run(folder)
            say(f"Run {folder.name} is reporting to {folder.path}")
        return self._runs[folder.name]

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"healthy": True})

    async def _newest(self, request: web.Request) -> web.Response:
        damage: list[str] = []
        manifest = await asyncio.to_thread(Shelf(self._folder(request).checkpoints, damage.append).newest_whole)
        for line in damage:
            say(line)
        return web.json_response(Newest(manifest=manifest.to_text() if manifest else None, damage=damage).model_dump())

    async def _download(self, request: web.Request) -> web.FileResponse:
        info = request.match_info
        return web.FileResponse(self._folder(request).checkpoints / info["name"] / info["file"])

    async def _offer(self, request: web.Request) -> web.Response:
        offer = Offer.model_validate_json(await request.read())
        answer = await asyncio.to_thread(self._run(request).intake.consider, offer)
        return web.json_response(answer.model_dump())

    async def _chunk(self, request: web.Request) -> web.Response:
        sender, name = request.match_info["sender"], cast(FileName, request.match_info["file"])
        offset, chunk = int(request.query.get("offset", "")), await request.read()
        taken = await asyncio.to_thread(self._run(request).intake.append, sender, name, offset, chunk)
        return web.Response(status=204 if taken else 409)

    async def _record(self, request: web.Request) -> web.Response:
        batch = Batch.model_validate_json(await request.read())
        run = self._run(request)
        async with run.recording:
            await asyncio.to_thread(run.recorder.add, batch)
        return web.Response(status=204)


@web.middleware
async def _refusals(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    if "Origin" in request.headers:
        return web.Response(status=403, text="Web pages may not use the hub.")
    try:
        return await handler(request)
    except (RdzvError, Damaged, ValueError) as error:
        return web.Response(status=400, text=str(error))
    except ConnectionError:
        return web.Response(status=400, text="The request broke off.")
    except OSError as error:
        say(f"The hub cannot write: {error}. Is the disk full?")
        return web.Response(status=507, text=f"it cannot write: {error}")
