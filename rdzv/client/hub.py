"""The client of the hub."""

import json
import secrets
import time
from collections.abc import Callable, Iterable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
from pydantic import BaseModel

from rdzv.base.addresses import HUB_PORT_OFFSET, Endpoint
from rdzv.base.console import say
from rdzv.base.errors import DiskError, RdzvError
from rdzv.base.timeouts import timeouts
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.http_client import Stream, request_untrusted
from rdzv.formats.crash import Crash
from rdzv.formats.hub_messages import (
    CHUNK_BYTES,
    LISTING,
    MANIFESTS,
    MOST_UNPAIRED_BYTES,
    RUNS,
    SIZES,
    Answer,
    Application,
    HubInfo,
    Newest,
    Offer,
    StoredRun,
)
from rdzv.formats.manifest import Damaged, File, Manifest
from rdzv.formats.metrics import Batch, local_clock
from rdzv.formats.tensor_file import Read

CHUNK_SECONDS = 0.5
SMALLEST_CHUNK_BYTES = 128 << 10


class Hub:
    def __init__(self, access: Access, etcd: Endpoint) -> None:
        self._access = access
        self.endpoint = _hub_endpoint(etcd)
        self._clock_offset = local_clock() - time.time()
        self._sender = secrets.token_hex(6)

    @staticmethod
    def beside(etcd: Etcd) -> "Hub | None":
        """None for an etcd that `rdzv serve` did not start."""
        return Hub(etcd.access, etcd.endpoint) if etcd.has_hub() else None

    def greet(self) -> HubInfo:
        info = HubInfo.model_validate_json(self._request("GET", "health", timeouts.connect).data)
        self._clock_offset = info.clock - time.time()
        return info

    def clock(self) -> float:
        """The coordinator's wall clock, as of the last `greet`, so that all logs of a run can be merged."""
        return time.time() + self._clock_offset

    def runs(self) -> list[StoredRun]:
        return RUNS.validate_json(self._request("GET", "runs").data)

    def remove(self, run: str) -> None:
        self._request("DELETE", _run_path(run, "").rstrip("/"))

    def curves(self, run: str) -> dict[str, list[tuple[int, float]]]:
        curves = json.loads(self._request("GET", _run_path(run, "curves")).data)
        return {tag: [(step, value) for step, value in points] for tag, points in curves.items()}

    def log_sizes(self, run: str) -> dict[str, int]:
        return SIZES.validate_json(self._request("GET", _run_path(run, "logs"), timeouts.hub_short_reply).data)

    def log(self, run: str, worker: str, start: int, end: int) -> bytes:
        span = {"Range": f"bytes={start}-{end - 1}"}
        return self._request(
            "GET", _run_path(run, f"logs/{quote(worker, safe='')}"), timeouts.hub_short_reply, headers=span
        ).data

    def shared(self, name: str) -> dict[str, File]:
        return LISTING.validate_json(self._request("GET", f"shared/{quote(name, safe='')}", timeouts.hub_listing).data)

    def download_shared(self, file: File, target: Path) -> None:
        self._download(f"content/{file.sha256}", file.size, target)

    def stream(self, method: str, path: str, seconds: float, body: Iterable[Any] | None = None) -> Stream:
        """Returns once the body has ended and the reply has begun. `seconds` is the longest silence."""
        return Stream("the hub", self.endpoint, self._request(method, path, seconds, body=body, preload_content=False))

    def record(self, run: str, batch: Batch) -> None:
        self._post(run, "records", batch, seconds=timeouts.hub_short_reply)

    def set_crash(self, run: str, crash: Crash | None) -> None:
        if crash:
            self._post(run, "crash", crash, seconds=timeouts.hub_short_reply)
        else:
            self._request("DELETE", _run_path(run, "crash"), timeouts.hub_short_reply)

    def newest(self, run: str, check_unchanged: bool = False) -> Manifest | None:
        """As `CheckpointDir.newest_whole`."""
        path = _run_path(run, "newest?check_unchanged" if check_unchanged else "newest")
        reply = Newest.model_validate_json(self._request("GET", path).data)
        for damage in reply.damage:
            say(f"On the coordinator: {damage}")
        return Manifest.from_text(reply.manifest) if reply.manifest else None

    def manifests(self, run: str) -> list[Manifest]:
        """Of the checkpoints that it keeps, newest first."""
        texts = MANIFESTS.validate_json(self._request("GET", _run_path(run, "checkpoints")).data)
        return [Manifest.from_text(text) for text in texts]

    def download(
        self, run: str, manifest: Manifest, target: Path, after_chunk: Callable[[], None] = lambda: None
    ) -> None:
        """The checkpoint's file that has the name of `target`."""
        path = _run_path(run, f"checkpoints/{manifest.name}/{target.name}")
        self._download(path, manifest.all_files[target.name].size, target, after_chunk)

    def read(self, run: str, manifest: Manifest, name: str, offset: int, size: int) -> bytes:
        return self._read(_run_path(run, f"checkpoints/{manifest.name}/{name}"), name, offset, size)

    def upload(
        self,
        run: str,
        manifest: Manifest,
        read: Callable[[str, int, int], bytes],
        keep: int,
        hurry: Callable[[], bool],
    ) -> bool:
        """Send what the hub still lacks. False if another node is at it, so that we should ask again."""
        offer = Offer(manifest=manifest.to_text(), sender=self._sender, keep=keep)
        files = manifest.all_files
        while (answer := Answer.model_validate_json(self._post(run, "offers", offer))).state == "send":
            for name, offset in answer.received.items():
                if not self._send_file(run, name, offset, files[name].size, partial(read, name), hurry):
                    break
        return answer.state == "done"

    def _send_file(self, run: str, name: str, offset: int, size: int, read: Read, hurry: Callable[[], bool]) -> bool:
        """False if the hub wants a new offer first."""
        chunk_bytes = SMALLEST_CHUNK_BYTES
        while offset < size:
            chunk, started = read(offset, min(chunk_bytes, size - offset)), time.monotonic()
            path = _run_path(run, f"incoming/{self._sender}/{name}?offset={offset}")
            if self._request("PUT", path, body=chunk, seconds=timeouts.hub_chunk, allow=(409,)).status == 409:
                return False
            offset, seconds = offset + len(chunk), time.monotonic() - started
            # On a slow link, a large chunk would outlast our turn, and another node would start over.
            wanted_bytes = 2 * chunk_bytes if seconds < CHUNK_SECONDS else chunk_bytes // 2
            chunk_bytes = max(SMALLEST_CHUNK_BYTES, min(wanted_bytes, CHUNK_BYTES))
            if not hurry():
                time.sleep(seconds)  # leave the link to gradients half the time
        return True

    def _download(self, path: str, size: int, target: Path, after_chunk: Callable[[], None] = lambda: None) -> None:
        """Goes on from whatever an earlier call left in `target`."""
        with target.open("ab") as file:
            while file.tell() < size:
                file.write(self._read(path, target.name, file.tell(), CHUNK_BYTES))
                after_chunk()

    def _read(self, path: str, name: str, offset: int, size: int) -> bytes:
        span = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        response = self._request("GET", path, headers=span, seconds=timeouts.hub_short_reply, allow=(404, 416))
        if response.status != 206:
            raise Damaged(f"the coordinator no longer has all of {name}")
        return response.data

    def _post(self, run: str, path: str, message: BaseModel, seconds: float | None = None) -> bytes:
        headers = {"Content-Type": "application/json"}
        body = message.model_dump_json().encode()
        return self._request("POST", _run_path(run, path), seconds=seconds, body=body, headers=headers).data

    def _request(
        self,
        method: str,
        path: str,
        seconds: float | None = None,
        allow: tuple[int, ...] = (),
        **options: Any,
    ) -> urllib3.BaseHTTPResponse:
        seconds = seconds or timeouts.hub_reply
        # urllib3 sends a body under the timeout for connecting.
        connect_seconds = max(timeouts.connect, seconds if method == "PUT" else 0)
        response = self._access.request(
            "the hub", self.endpoint, method, f"/v1/{path}", timeout=seconds, connect_timeout=connect_seconds, **options
        )
        if response.status >= 300 and response.status not in allow:
            reason = response.data[:2000].decode(errors="replace")
            if response.status == HTTPStatus.INSUFFICIENT_STORAGE:
                raise DiskError(reason)
            raise RdzvError(f"The hub at {self.endpoint} refused: {reason}")
        return response


def ask_unpaired(etcd: Endpoint, application: Application | None = None) -> bytes:
    """The certificate of the hub's authority or, for an application, its grant. Anyone may be answering."""
    body = application.model_dump_json() if application else None
    return request_untrusted(
        "the hub", _hub_endpoint(etcd), "/v1/pairing", use_tls=True, most_bytes=MOST_UNPAIRED_BYTES, body=body
    )


def _hub_endpoint(etcd: Endpoint) -> Endpoint:
    return Endpoint(etcd.host, etcd.port + HUB_PORT_OFFSET)


def _run_path(run: str, path: str) -> str:
    return f"runs/{quote(run, safe='')}/{path}"
