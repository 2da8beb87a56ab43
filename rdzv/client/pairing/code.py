"""The pairing code, and the proofs that one knows it."""

import hmac
import json
import re
import secrets
from typing import Literal

ALPHABET = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"  # Crockford's, which has no two characters that look alike
LENGTH = 16  # 80 bits, too many to guess from a proof

_LOOKALIKES = str.maketrans("OIL", "011")


def new_code() -> str:
    return _grouped("".join(secrets.choice(ALPHABET) for _ in range(LENGTH)))


def read_code(typed: str) -> str | None:
    """The code as the coordinator prints it, or None if this cannot be one."""
    characters = re.sub(r"[\W_]", "", typed).upper().translate(_LOOKALIKES)
    return _grouped(characters) if len(characters) == LENGTH and set(characters) <= set(ALPHABET) else None


def proof(code: str, speaker: Literal["node", "coordinator"], authority: str, subject: str) -> str:
    """It covers the authority's certificate, so it is of no use to a man in the middle, who must show its own."""
    message = json.dumps(["rdzv pairing 1", speaker, authority, subject])
    return hmac.new(code.encode(), message.encode(), "sha256").hexdigest()


def _grouped(characters: str) -> str:
    return "-".join(characters[at : at + 4] for at in range(0, LENGTH, 4))
