"""The coordinators that this machine is paired with. Each is known by its authority, and not by its address."""

from dataclasses import dataclass
from pathlib import Path

from rdzv.base.addresses import Endpoint
from rdzv.base.errors import RdzvError
from rdzv.base.files import write_private
from rdzv.base.identity import digest
from rdzv.base.paths import home
from rdzv.client.access import COORDINATOR_NAME, Access

FORMAT = "v1"


@dataclass(frozen=True)
class Pairing:
    authority: str  # its certificate

    @property
    def folder(self) -> Path:
        return home() / "pairings" / FORMAT / digest(self.authority, 32)

    def access(self, endpoints: tuple[Endpoint, ...]) -> Access | None:
        """None if this machine is not paired, or its files have been damaged."""
        files = {"cacert": str(self.folder / "authority.pem"), "cert": str(self.folder / "node.pem")}
        access = Access(endpoints=endpoints, protocol="https", server_name=COORDINATOR_NAME, **files)
        try:
            access.tls_context()
        except RdzvError:
            return None
        return access

    def remember(self, private_key: str, certificate: str) -> None:
        try:
            write_private(self.folder / "authority.pem", self.authority)
            write_private(self.folder / "node.pem", private_key + certificate)
        except OSError as error:
            problem = f"Cannot keep this machine's pairing in {self.folder}: {error.strerror}."
            raise RdzvError(
                f"{problem} Remove it as administrator, or set RDZV_HOME to a folder of your own."
            ) from error
