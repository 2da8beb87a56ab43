"""The few etcd v3 calls that we need, over the HTTP gateway that 3.4 to 3.7 share.

The gateway writes 64-bit integers as strings, and leaves out every field that is zero or false.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import urllib3

from rdzv.base.addresses import Endpoint
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.timeouts import timeouts
from rdzv.client.access import COORDINATOR_NAME, Access
from rdzv.client.http_client import Stream, unreachable


class Entry(NamedTuple):
    value: bytes
    created: int
    modified: int
    lease: int = 0


class Etcd:
    """Tries each endpoint in turn, starting with the last one that answered."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.endpoint = access.endpoints[0]

    def has_hub(self) -> bool:
        members = self._call("cluster/member/list", {}).get("members", [])
        return any(member.get("name") == COORDINATOR_NAME for member in members)

    def status(self) -> dict[str, Any]:
        return self._call("maintenance/status", {})

    def alarms(self) -> list[str]:
        return [each["alarm"] for each in self._call("maintenance/alarm", {}).get("alarms", []) if "alarm" in each]

    def read(self, prefix: str) -> tuple[dict[str, Entry], int]:
        """Every key under `prefix`, and etcd's revision."""
        reply = self._call("kv/range", _range(prefix))
        return dict(_entry(item) for item in reply.get("kvs", [])), int(reply["header"]["revision"])

    def put(self, key: str, value: bytes, lease: int = 0) -> None:
        self._call("kv/put", _put(key, value, lease))

    def swap(self, key: str, value: bytes, modified: int, lease: int = 0) -> bool:
        """Write only if the key was last changed at revision `modified` (0: it does not exist)."""
        unchanged = {"key": _encode(key), "target": "MOD", "result": "EQUAL", "mod_revision": str(modified)}
        transaction = {"compare": [unchanged], "success": [{"request_put": _put(key, value, lease)}]}
        return bool(self._call("kv/txn", transaction).get("succeeded"))

    def delete(self, prefix: str) -> None:
        self._call("kv/deleterange", _range(prefix))

    def grant(self, seconds: int) -> int:
        return int(self._call("lease/grant", {"TTL": str(seconds)})["ID"])

    def keep_alive(self, lease: int, timeout: float) -> bool:
        """False once the lease has lapsed."""
        return int(self._call("lease/keepalive", {"ID": str(lease)}, timeout)["result"].get("TTL", 0)) > 0

    def revoke(self, lease: int, timeout: float) -> None:
        self._call("lease/revoke", {"ID": str(lease)}, timeout)

    def watch(self, prefix: str, after_revision: int) -> "Watch":
        request = {"create_request": {**_range(prefix), "start_revision": str(after_revision + 1)}}
        endpoint = self.endpoint
        response = self._post(
            endpoint,
            "watch",
            request,
            timeouts.etcd_watch_idle,
            connect_timeout=timeouts.connect,
            preload_content=False,
        )
        return Watch(Stream("etcd", endpoint, response))

    def _call(self, path: str, body: dict[str, Any], timeout: float | None = None) -> dict[str, Any]:
        endpoints = self.access.endpoints
        first = endpoints.index(self.endpoint)
        failures = []
        for endpoint in endpoints[first:] + endpoints[:first]:
            try:
                reply = _reply(endpoint, self._post(endpoint, path, body, timeout or timeouts.connect))
            except Unreachable as error:
                failures.append(error)
            else:
                self.endpoint = endpoint
                return reply
        raise failures[0]

    def _post(
        self, endpoint: Endpoint, path: str, body: dict[str, Any], timeout: float, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        return self.access.request("etcd", endpoint, "POST", f"/v3/{path}", json=body, timeout=timeout, **options)


class Watch:
    """Batches of changes, with None for a deleted key. It ends when the stream does, for any reason."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[list[tuple[str, Entry | None]]]:
        with self._stream, suppress(Unreachable, ValueError):
            for line in self._stream.lines():
                result = json.loads(line).get("result")
                if result is None or result.get("canceled"):
                    return
                yield [_change(event) for event in result.get("events", [])]

    def cancel(self) -> None:
        """Safe from any thread."""
        self._stream.cancel()


def _reply(endpoint: Endpoint, response: urllib3.BaseHTTPResponse) -> dict[str, Any]:
    try:
        reply = json.loads(response.data)
    except ValueError:
        reply = None
    if (
        isinstance(reply, dict)
        and response.status == 200
        and (not reply or reply.keys() & {"header", "result", "alarms"})
    ):
        return reply  # a list of alarms has no header, and is empty without any
    if isinstance(reply, dict) and ("error" in reply or "message" in reply):
        # etcd refuses only for a while: during an election or a restart, or when a lease has just lapsed.
        raise unreachable("etcd", endpoint, f"it says: {reply.get('message') or reply['error']}")
    raise RdzvError(
        f"What answers at {endpoint} is not etcd 3.4 or later (HTTP {response.status}). "
        "Check --rdzv_endpoint against the line that `make etcd` prints."
    )


def _encode(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


def _range(prefix: str) -> dict[str, str]:
    return {"key": _encode(prefix), "range_end": _encode(prefix.encode() + b"\xff")}


def _put(key: str, value: bytes, lease: int) -> dict[str, str]:
    return {"key": _encode(key), "value": _encode(value), "lease": str(lease)}


def _entry(item: dict[str, str]) -> tuple[str, Entry]:
    numbers = int(item.get("create_revision", 0)), int(item["mod_revision"]), int(item.get("lease", 0))
    return b64decode(item["key"]).decode(errors="replace"), Entry(b64decode(item.get("value", "")), *numbers)


def _change(event: dict[str, Any]) -> tuple[str, Entry | None]:
    key, entry = _entry(event["kv"])
    return key, None if event.get("type") == "DELETE" else entry
