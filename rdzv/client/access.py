"""The coordinator's endpoints and this machine's credentials, for every connection to etcd or the hub."""

import ssl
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
from rdzv.client.http_client import HttpClient

COORDINATOR_NAME = "rdzv-coordinator"  # in its certificate; an etcd member with this name has a hub beside it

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
        """`HttpClient.request`, with these credentials."""
        return self._client.request(service, endpoint, method, path, timeout=timeout, **options)

    def forget_connections(self) -> None:
        """After this machine's address has changed. Each old connection would otherwise wait for its timeout."""
        self._client.close()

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
    def _client(self) -> HttpClient:
        return HttpClient(self.tls_context() if self.protocol == "https" else None, self.server_name)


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
