"""The coordinator's side: the code, the authority that signs for every machine, and its own certificate."""

import hmac
import ssl
from pathlib import Path

from rdzv.base.addresses import LOOPBACK, lan_addresses
from rdzv.base.errors import RdzvError
from rdzv.base.files import write_private
from rdzv.base.paths import SERVE_TOKEN
from rdzv.base.text import read_text
from rdzv.client.pairing import certificates
from rdzv.client.pairing.code import new_code, proof, read_code
from rdzv.client.pairing.keyring import FORMAT, Pairing
from rdzv.formats.hub_messages import Application, Grant

_RESET = "Restore it, or start anew and pair each PC again: rdzv serve --reset-pairings"


class Authority:
    """Makes whatever `directory` lacks, and renews the coordinator's own key and certificate."""

    def __init__(self, directory: Path, reset: bool = False) -> None:
        folder, token = directory / "tls" / FORMAT, directory / SERVE_TOKEN
        secret = folder / "authority-key.pem"
        self.certificate_file = folder / "authority.pem"
        self.server_file = folder / "coordinator.pem"  # its key and certificate
        try:
            for path, make in ((token, new_code), (secret, certificates.new_authority)):
                if reset or not path.exists():
                    write_private(path, make() + "\n")
            if not (code := read_code(read_text(token))):
                raise RdzvError(f"{token} holds no pairing code. Remove it to get a new one; the PCs stay paired.")
            self.code = code
            self._secret = secret.read_text(encoding="ascii")
            self.certificate = certificates.certificate_in(self._secret)
            private, public = certificates.new_key()
            own = certificates.for_coordinator(self._secret, public, [LOOPBACK, *lan_addresses()])
            write_private(self.certificate_file, self.certificate)
            write_private(self.server_file, private + own)
        except ValueError as error:
            raise RdzvError(f"{secret} is damaged. {_RESET}") from error
        except OSError as error:
            raise RdzvError(f"Cannot use {error.filename}: {error.strerror}. Choose another --dir.") from error

    def server_context(self) -> ssl.SSLContext:
        """It lets in a client without a certificate, which the hub then allows to pair and nothing else."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=self.certificate)
        context.load_cert_chain(self.server_file)
        context.verify_mode = ssl.CERT_OPTIONAL
        return context

    def grant(self, application: Application) -> Grant | None:
        """None for a wrong code."""
        expected = proof(self.code, "node", self.certificate, application.public_key)
        if not hmac.compare_digest(expected, application.proof):
            return None
        certificate = certificates.for_node(self._secret, application.public_key)
        return Grant(certificate=certificate, proof=proof(self.code, "coordinator", self.certificate, certificate))

    def pair_this_machine(self) -> None:
        if not (pairing := Pairing(self.certificate)).access(()):
            private, public = certificates.new_key()
            pairing.remember(private, certificates.for_node(self._secret, public))
