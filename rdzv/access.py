"""The way to the coordinator. Every connection to etcd or the hub gets its credentials here."""

import socket
import ssl
import sys
from functools import cached_property
from typing import Any

import urllib3
from pydantic import BaseModel

from rdzv.addresses import Endpoint
from rdzv.errors import RdzvError, Unreachable

NETWORK_ERRORS = (urllib3.exceptions.HTTPError, OSError)


class Access(BaseModel, frozen=True):
    """The field names are torch's own `--rdzv_conf` keys."""

    endpoints: tuple[Endpoint, ...]
    protocol: str = "http"
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None

    def request(
        self, service: str, endpoint: Endpoint, method: str, path: str, *, timeout: float, **options: Any
    ) -> urllib3.BaseHTTPResponse:
        try:
            url = f"{self.protocol}://{endpoint}{path}"
            return self._pool.request(method, url, timeout=timeout, retries=False, **options)
        except NETWORK_ERRORS as error:
            raise unreachable(service, endpoint, error) from error

    @cached_property
    def _pool(self) -> urllib3.PoolManager:
        # urllib3 ignores HTTP_PROXY, as it should on a LAN.
        if self.protocol == "http":
            return urllib3.PoolManager(maxsize=4)
        try:
            context = ssl.create_default_context(cafile=self.cacert)
            if self.cert:
                context.load_cert_chain(self.cert, self.key)
        except OSError as error:
            raise RdzvError(f"Cannot read cacert, cert or key from --rdzv_conf: {error}") from error
        return urllib3.PoolManager(maxsize=4, ssl_context=context)


def unreachable(service: str, endpoint: Endpoint, error: BaseException | str) -> Unreachable:
    return Unreachable(
        f"No answer from {service} at {endpoint} ({_cause(error)}, from {socket.gethostname()}).\n"
        "Is `make etcd` running on the Mac, at that address? "
        "If so, allow etcd and Python in System Settings > Network > Firewall."
    )


def _cause(error: BaseException | str) -> str:
    if isinstance(error, str):
        return error
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, TimeoutError):
            return "timed out"
        if isinstance(cause, socket.gaierror):
            return "that name does not resolve"
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror.lower() if sys.platform != "win32" else cause.strerror
        cause = cause.__cause__ or cause.__context__
    return "the connection broke"
