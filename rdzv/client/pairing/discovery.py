"""From an address to credentials, so that one torchrun command serves a closed coordinator and an open etcd."""

from contextlib import suppress
from pathlib import Path

from rdzv.base.addresses import LOOPBACK, Endpoint
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.files import replacing
from rdzv.base.paths import home
from rdzv.client.access import Access
from rdzv.client.http_client import is_protocol_error, request_untrusted
from rdzv.client.hub import ask_unpaired
from rdzv.client.pairing.keyring import Pairing


class NoHub(Unreachable):
    """etcd's port is open, but the hub does not answer."""


def given_access(endpoints: str | None, rdzv_conf: str = "") -> Access:
    """For a command of ours. By default, the coordinator that this machine last used, or else one on this machine."""
    if not endpoints:
        with suppress(OSError):
            endpoints = _last_used().read_text(encoding="utf-8", errors="replace")
    pairs = dict(pair.strip().partition("=")[::2] for pair in rdzv_conf.split(",") if pair.strip())
    return Access.of(endpoints or "", pairs)


def note_as_used(access: Access) -> None:
    """Not one on this machine, such as the demo's."""
    if access.endpoints[0].host not in (LOOPBACK, "localhost"):
        with suppress(OSError), replacing(_last_used()) as scratch:
            scratch.write_text(",".join(map(str, access.endpoints)), encoding="utf-8")


def discover(given: Access, may_ask: bool = False) -> Access:
    """Pairs this machine if it must. With `may_ask`, the user is asked for a code that RDZV_TOKEN does not give."""
    if given.protocol == "https":
        return given
    failures = []
    for endpoint in given.endpoints:
        try:
            return given if _speaks_plain_http(endpoint) else _paired_access(endpoint, may_ask)
        except Unreachable as error:
            failures.append(error)
    raise failures[0]


def _speaks_plain_http(endpoint: Endpoint) -> bool:
    """A TLS server hangs up on plain HTTP, or replies that it wants HTTPS."""
    try:
        return b"HTTPS" not in request_untrusted("etcd", endpoint, "/version", use_tls=False, most_bytes=256)
    except Unreachable as error:
        if is_protocol_error(error):
            return False
        raise


def _paired_access(etcd: Endpoint, may_ask: bool) -> Access:
    try:
        pairing = Pairing(ask_unpaired(etcd).decode(errors="replace"))
    except Unreachable as error:
        raise NoHub(
            f"{str(error).splitlines()[0]}\nPort {etcd.port} is open. Allow Python in the Mac's firewall, or forward "
            'that port too. For a TLS etcd of your own: --rdzv_conf "protocol=https,cacert=FILE,cert=FILE,key=FILE"'
        ) from error
    if not pairing.authority.startswith("-----BEGIN CERTIFICATE-----"):
        raise RdzvError(f"What answers at {etcd} is not a coordinator. Use the address that `make etcd` prints.")
    if not pairing.access((etcd,)):
        from rdzv.client.pairing.applicant import pair  # loads cryptography, which a paired machine can spare

        pair(pairing, etcd, may_ask)
    if access := pairing.access((etcd,)):
        return access
    raise RdzvError(f"The pairing in {pairing.folder} cannot be read. Remove that folder, and try again.")


def _last_used() -> Path:
    return home() / "endpoint"
