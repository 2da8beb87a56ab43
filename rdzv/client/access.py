"""The way to the coordinator. Every connection to etcd or the hub gets its credentials here."""

import socket
import ssl
import sys
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import urllib3
from pydantic import BaseModel

from rdzv.base.addresses import Endpoint, parse_endpoints
from rdzv.base.console import Waiting
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.timeouts import timeouts

COORDINATOR_NAME = "rdzv-coordinator"  # in its certificate, and of its etcd, where it tells of a hub
NETWORK_ERRORS = (urllib3.exceptions.HTTPError, OSError)

Result = TypeVar("Result")


class Access(BaseModel, frozen=True):
    """From `protocol` to `key`, the names are torch's own `--rdzv_conf` keys."""

    endpoints: tuple[Endpoint, ...]
    protocol: str = "http"
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None
    server_name: str | None = None  # to expect in the server's certificate, in place of its address

    @staticmethod
    def of(endpoints: str, conf: Mapping[str, Any]) -> "Access":
        """From what `--rdzv_endpoint` and `--rdzv_conf` say."""
        files = {key: conf.get(key) for key in ("cacert", "cert", "key")}
        is_tls = endpoints.startswith("https://") or conf.get("protocol") == "https" or any(files.values())
        return Access(endpoints=parse_endpoints(endpoints), protocol="https" if is_tls else "http", **files)

    def request(
        self, service: str, endpoint: Endpoint, method: str, path: str, *, timeout: float, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        try:
            url = f"{self.protocol}://{endpoint}{path}"
            return self._pool.request(method, url, timeout=timeout, retries=False, **options)
        except NETWORK_ERRORS as error:
            raise unreachable(service, endpoint, error) from error

    def forget_connections(self) -> None:
        """Those from an address that this machine has lost would each wait for their timeout."""
        self._pool.clear()

    def tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.cacert)
            if self.cert:
                context.load_cert_chain(self.cert, self.key)
        except OSError as error:
            files = ", ".join(filter(None, [self.cacert, self.cert, self.key]))
            raise RdzvError(
                f"Cannot read one of {files}: {error}. Check cacert, cert and key in --rdzv_conf."
            ) from error
        return context

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        # urllib3 ignores HTTP_PROXY, as it should on a LAN.
        if self.protocol == "http":
            return urllib3.PoolManager(maxsize=8)
        return urllib3.PoolManager(maxsize=8, ssl_context=self.tls_context(), server_hostname=self.server_name)


def unreachable(service: str, endpoint: Endpoint, error: BaseException | str) -> Unreachable:
    cause = _cause(error)
    fix = (
        "If the coordinator's pairings were reset, or it has another --dir or --open now, start this command again. "
        "For an etcd of your own, check the certificates in --rdzv_conf."
        if cause.startswith("TLS")
        else "Is `make etcd` running on the Mac, at that address? "
        "If it reports no trouble, such as a full disk, allow etcd and Python in System Settings > Network > Firewall."
    )
    return Unreachable(f"No answer from {service} at {endpoint} ({cause}, from {socket.gethostname()}).\n{fix}")


def _cause(error: BaseException | str) -> str:
    if isinstance(error, str):
        return error
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TimeoutError):
            return "timed out"
        if isinstance(cause, socket.gaierror):
            return "that name does not resolve"
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
            return f"TLS failed: {str(getattr(cause, 'reason', cause)).lower().replace('_', ' ')}"
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror.lower() if sys.platform != "win32" else cause.strerror
        cause = cause.__cause__ or cause.__context__
    return "the connection broke"


def patiently(call: Callable[[], Result], on_failure: Callable[[Unreachable], None] = lambda _: None) -> Result:
    """Try until the coordinator answers: it may start after the nodes, or be asleep."""
    waiting = Waiting(quiet_seconds=0)
    while True:
        try:
            return call()
        except Unreachable as error:
            on_failure(error)
            waiting.because(f"{error} Still trying.")
            time.sleep(timeouts.retry)
