"""The HTTP client behind every request to etcd and the hub. Any failure of the network raises `Unreachable`."""

import re
import socket
import ssl
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, Self

import urllib3

from rdzv.base.addresses import Endpoint
from rdzv.base.errors import Unreachable
from rdzv.base.timeouts import timeouts

NETWORK_ERRORS = (urllib3.exceptions.HTTPError, OSError)


class HttpClient:
    """It ignores HTTP_PROXY, as it should on a LAN. It never retries, and follows no redirect."""

    def __init__(self, tls: ssl.SSLContext | None = None, server_name: str | None = None) -> None:
        """Without `tls` it speaks plain HTTP. `server_name` is expected in the certificate, in place of an address."""
        self._scheme = "https" if tls else "http"
        tls_options: dict[str, Any] = {"ssl_context": tls, "server_hostname": server_name} if tls else {}
        self._pool = urllib3.PoolManager(maxsize=8, **tls_options)

    def request(
        self,
        service: str,
        endpoint: Endpoint,
        method: str,
        path: str,
        *,
        timeout: float,
        connect_timeout: float | None = None,
        **options: Any,
    ) -> urllib3.BaseHTTPResponse:
        """`service` names the server in an error. `timeout` is the longest silence. `options` are urllib3's."""
        limits = urllib3.Timeout(connect=connect_timeout or timeout, read=timeout)
        url = f"{self._scheme}://{endpoint}{path}"
        try:
            return self._pool.request(method, url, timeout=limits, retries=False, **options)
        except NETWORK_ERRORS as error:
            raise unreachable(service, endpoint, error) from error

    def close(self) -> None:
        """Drop the idle connections. A later request opens a new one."""
        self._pool.clear()


class Stream:
    """The body of a response that was requested with `preload_content=False`, read as it arrives."""

    def __init__(self, service: str, endpoint: Endpoint, response: urllib3.BaseHTTPResponse) -> None:
        self._service = service
        self._endpoint = endpoint
        self._response = response

    def read(self, size: int) -> bytes:
        """Fewer bytes than `size` mean that the body has ended."""
        try:
            return self._response.read(size, decode_content=False)
        except NETWORK_ERRORS as error:
            raise unreachable(self._service, self._endpoint, error) from error

    def lines(self) -> Iterator[bytes]:
        unfinished = b""
        try:
            for chunk in self._response.stream(None):
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                yield from lines
        except NETWORK_ERRORS as error:
            raise unreachable(self._service, self._endpoint, error) from error

    def cancel(self) -> None:
        """End a read that another thread is waiting in."""
        with suppress(OSError, ValueError, RuntimeError):
            self._response.shutdown()

    def close(self) -> None:
        self._response.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def request_untrusted(
    service: str, endpoint: Endpoint, path: str, *, use_tls: bool, most_bytes: int, body: str | None = None
) -> bytes:
    """The start of an unknown server's reply, whatever its certificate or status. A body is sent with POST."""
    tls = None
    if use_tls:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        # Pairing proves who answered. The filter names the host, so that a user's own requests still get the warning.
        about_this_host = f".*'{re.escape(endpoint.host)}'"
        warnings.filterwarnings("ignore", about_this_host, urllib3.exceptions.InsecureRequestWarning)
    method = "POST" if body else "GET"
    with closing(HttpClient(tls)) as client:
        response = client.request(
            service, endpoint, method, path, timeout=timeouts.connect, body=body, preload_content=False
        )
        with Stream(service, endpoint, response) as stream:
            return stream.read(most_bytes)


def is_protocol_error(error: Unreachable) -> bool:
    """Whether the server took the connection, and then hung up or sent something other than HTTP."""
    return isinstance(error.__cause__, urllib3.exceptions.ProtocolError)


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
