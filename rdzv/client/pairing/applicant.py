"""A PC's side: getting the code from its user, and trading a proof of it for a certificate."""

import hmac
import os
import socket
import sys
from collections.abc import Iterator

from pydantic import ValidationError

from rdzv.base.addresses import Endpoint
from rdzv.base.console import say
from rdzv.base.errors import NotPaired
from rdzv.client.hub import ask_unpaired
from rdzv.client.pairing import certificates
from rdzv.client.pairing.code import proof, read_code
from rdzv.client.pairing.keyring import Pairing
from rdzv.formats.hub_messages import Application, Grant

TRIES = 3
_WHERE = "`make etcd` prints the code, such as 7K2M-9XQ4-TB0D-W6HE."


def pair(pairing: Pairing, etcd: Endpoint, may_ask: bool) -> None:
    unpaired = f"{socket.gethostname()} is not paired with the coordinator at {etcd}."
    trouble, may_ask = "", may_ask and bool(sys.stdin and sys.stdin.isatty())
    for origin, typed in _codes(unpaired, may_ask):
        if not (code := read_code(typed)):
            trouble = f"{origin} is not a pairing code, which has four groups of four letters and digits."
        elif _apply(pairing, etcd, code):
            say(f"Paired with the coordinator at {etcd}. This machine will not need the code again.")
            return
        else:
            trouble = f"{origin} is not the pairing code of the coordinator at {etcd}."
        if may_ask:
            say(trouble)
    raise NotPaired(
        f"{trouble or unpaired}\n{_WHERE} Type it into `rdzv pair --endpoint {etcd}`, or set RDZV_TOKEN to it."
    )


def _codes(unpaired: str, may_ask: bool) -> Iterator[tuple[str, str]]:
    if token := os.environ.get("RDZV_TOKEN"):
        yield "RDZV_TOKEN", token
    if may_ask:
        say(f"{unpaired} {_WHERE}")
        for _ in range(TRIES):
            print("Pairing code: ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.readline()):  # Windows takes NUL for a terminal
                say("")
                return
            yield "That", line


def _apply(pairing: Pairing, etcd: Endpoint, code: str) -> bool:
    private, public = certificates.new_key()
    application = Application(public_key=public, proof=proof(code, "node", pairing.authority, public))
    try:
        grant = Grant.model_validate_json(ask_unpaired(etcd, application))
    except ValidationError:
        return False
    if not hmac.compare_digest(grant.proof, proof(code, "coordinator", pairing.authority, grant.certificate)):
        return False
    pairing.remember(private, grant.certificate)
    return True
