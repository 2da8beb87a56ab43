"""The hub's routes. Whatever touches the disk runs on a thread, so one slow request holds up no other."""

import asyncio
import logging
import shutil
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rdzv.base.addresses import machine_id
from rdzv.base.console import say, warn
from rdzv.base.errors import DISK_FIX, DiskError, RdzvError
from rdzv.base.paths import RunFolder
from rdzv.base.versions import versions
from rdzv.formats.checkpoint_dir import NAME_PATTERN, CheckpointDir, locate
from rdzv.formats.crash import Crash
from rdzv.formats.hub_messages import CHUNK_BYTES, MOST_UNPAIRED_BYTES, Application, HubInfo, Newest, Offer
from rdzv.formats.manifest import FILE_PATTERN, Damaged
from rdzv.formats.metrics import Batch, local_clock, stamped
from rdzv.formats.recorder import Recorder
from rdzv.formats.relay_frames import PIECE_BYTES
from rdzv.server.authority import Authority
from rdzv.server.hub.relay import Relay
from rdzv.server.hub.run_routes import RunRoutes
from rdzv.server.hub.shared_routes import SharedRoutes
from rdzv.server.hub.uploads import UploadReceiver

MOST_REQUEST_BYTES = 4 * CHUNK_BYTES
MOST_RUNS = 10_000  # that have reported since the hub started
ZEROS_SECONDS = 2

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_RELAY = r"/v1/relay/{room:[0-9a-f]{1,32}}/{size:[0-9]{1,4}}/{rank:[0-9]{1,4}}"
_FILE = "{file:" + FILE_PATTERN + "}"


class _Run:
    def __init__(self, folder: RunFolder) -> None:
        self.uploads = UploadReceiver(folder, self._log)
        self.recorder = Recorder(folder)
        self.recording = asyncio.Lock()

    def _log(self, line: str) -> None:
        self.recorder.add(Batch(worker="coordinator", recipe="0", lines=[stamped(line, local_clock())]))


class HubServer:
    def __init__(self, root: Path, authority: Authority | None) -> None:
        """Without an authority, it is open to anyone."""
        self._root = root
        self._authority = authority
        self._runs: dict[str, _Run] = {}
        self._reached: dict[str, int] = {}  # each run's step, which is known here even when the disk takes nothing
        self._versions = versions()
        relay = Relay()
        self._app = web.Application(
            client_max_size=MOST_REQUEST_BYTES, middlewares=[self._check_access, self._explain_errors]
        )
        self._app.on_shutdown.append(relay.close)
        self._app.add_routes(
            [
                web.get("/v1/pairing", self._authority_certificate),
                web.post("/v1/pairing", self._pair),
                web.get("/v1/health", self._health),
                web.get("/v1/zeros", self._zeros),
                web.put(_RELAY, relay.up),
                web.get(_RELAY, relay.down, allow_head=False),
                *RunRoutes(root, self._reached, self._forget).routes,
                *SharedRoutes(root).routes,
                web.get("/v1/runs/{run}/newest", self._newest),
                web.get("/v1/runs/{run}/checkpoints", self._manifests),
                web.get("/v1/runs/{run}/checkpoints/{name:" + NAME_PATTERN + "}/" + _FILE, self._download),
                web.post("/v1/runs/{run}/offers", self._offer),
                web.put("/v1/runs/{run}/incoming/{sender}/" + _FILE, self._chunk),
                web.post("/v1/runs/{run}/records", self._record),
                web.post("/v1/runs/{run}/crash", self._note_crash),
                web.delete("/v1/runs/{run}/crash", self._forget_crash),
            ]
        )

    @web.middleware
    async def _check_access(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        if "Origin" in request.headers:
            return web.Response(status=403, text="Web pages may not use the hub.")
        is_pairing = request.path == "/v1/pairing"
        if self._authority and not is_pairing and not request.get_extra_info("peercert"):
            return web.Response(status=401, text="This machine is not paired.")
        limit = MOST_UNPAIRED_BYTES if is_pairing else MOST_REQUEST_BYTES
        if (request.content_length or 0) > limit or (is_pairing and "Transfer-Encoding" in request.headers):
            return web.Response(status=413, text=f"This request may hold up to {limit} bytes.")
        return await handler(request)

    @web.middleware
    async def _explain_errors(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except DiskError as error:
            problem = f"On the coordinator: {error}"
        except (RdzvError, Damaged, ValueError) as error:
            return web.Response(status=400, text=str(error))
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            return web.Response(status=400, text="The request broke off.")
        except OSError as error:
            problem = f"The coordinator cannot write to {self._root.resolve()}: {error.strerror}. {DISK_FIX}"
        warn(f"{problem} The nodes keep their checkpoints and curves until then.")
        return web.Response(status=HTTPStatus.INSUFFICIENT_STORAGE, text=problem)

    def runner(self) -> web.AppRunner:
        logger = logging.getLogger(__name__)
        # aiohttp logs a traceback for each request that it cannot parse, and anyone can send those.
        logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
        # A compressed body could outgrow its limit.
        options = {"auto_decompress": False, "read_bufsize": 4 * PIECE_BYTES}
        return web.AppRunner(self._app, logger=logger, access_log=None, shutdown_timeout=2, **options)  # type: ignore[arg-type]

    def _forget(self, run: str) -> None:
        self._runs.pop(run, None)
        self._reached.pop(run, None)

    def _folder(self, request: web.Request) -> RunFolder:
        return RunFolder(self._root, request.match_info["run"])

    def _run(self, request: web.Request) -> _Run:
        folder = self._folder(request)
        if folder.name not in self._runs:
            if len(self._runs) >= MOST_RUNS:
                raise RdzvError(f"it has heard of {MOST_RUNS} runs. Start `make etcd` again.")
            self._runs[folder.name] = _Run(folder)
            say(f"Run {folder.name} is reporting to {folder.path}")
        return self._runs[folder.name]

    async def _authority_certificate(self, request: web.Request) -> web.Response:
        return web.Response(text=self._authority.certificate) if self._authority else web.Response(status=404)

    async def _pair(self, request: web.Request) -> web.Response:
        application = Application.model_validate_json(await request.read())
        if not (self._authority and (grant := self._authority.grant(application))):
            return web.Response(status=403, text="That is not the pairing code.")
        say(f"The machine at {request.remote} is now paired.")
        return web.json_response(grant.model_dump())

    async def _health(self, request: web.Request) -> web.Response:
        free = shutil.disk_usage(self._root).free
        info = HubInfo(
            name=socket.gethostname(),
            machine=machine_id(),
            clock=local_clock(),
            seen_as=request.remote or "",
            free_bytes=free,
            versions=self._versions,
        )
        return web.json_response(info.model_dump())

    async def _zeros(self, request: web.Request) -> web.StreamResponse:
        """For timing the link."""
        response, until = web.StreamResponse(), time.monotonic() + ZEROS_SECONDS
        await response.prepare(request)
        with suppress(ConnectionError):
            while time.monotonic() < until:
                await response.write(bytes(64 << 10))
                await asyncio.sleep(0)
        return response

    async def _newest(self, request: web.Request) -> web.Response:
        damage: list[str] = []
        checkpoints = CheckpointDir(self._folder(request).checkpoints, damage.append)
        manifest = await asyncio.to_thread(checkpoints.newest_whole, "check_unchanged" in request.query)
        for line in damage:
            say(line)
        return web.json_response(Newest(manifest=manifest.to_text() if manifest else None, damage=damage).model_dump())

    async def _manifests(self, request: web.Request) -> web.Response:
        manifests = await asyncio.to_thread(CheckpointDir(self._folder(request).checkpoints, say).manifests)
        return web.json_response([each.to_text() for each in manifests])

    async def _download(self, request: web.Request) -> web.FileResponse:
        info = request.match_info
        return web.FileResponse(locate(self._folder(request).checkpoints / info["name"], info["file"]))

    async def _offer(self, request: web.Request) -> web.Response:
        offer = Offer.model_validate_json(await request.read())
        answer = await asyncio.to_thread(self._run(request).uploads.consider, offer)
        return web.json_response(answer.model_dump())

    async def _chunk(self, request: web.Request) -> web.Response:
        sender, name = request.match_info["sender"], request.match_info["file"]
        offset, chunk = int(request.query.get("offset", "")), await request.read()
        taken = await asyncio.to_thread(self._run(request).uploads.append, sender, name, offset, chunk)
        return web.Response(status=204 if taken else 409)

    async def _record(self, request: web.Request) -> web.Response:
        batch = Batch.model_validate_json(await request.read())
        run = self._run(request)
        if batch.reached:
            self._reached[request.match_info["run"]] = batch.reached
        async with run.recording:
            await asyncio.to_thread(run.recorder.add, batch)
        return web.Response(status=204)

    async def _note_crash(self, request: web.Request) -> web.Response:
        crash = Crash.model_validate_json(await request.read())
        async with self._run(request).recording:
            await asyncio.to_thread(crash.write, self._folder(request))
        return web.Response(status=204)

    async def _forget_crash(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._folder(request).crash.unlink, missing_ok=True)
        return web.Response(status=204)
