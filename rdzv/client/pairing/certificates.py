"""Keys and certificates, as PEM text."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rdzv.client.access import COORDINATOR_NAME

# No clock can fall outside these. The second is RFC 5280's way to say "never".
VALID_FROM, VALID_UNTIL = datetime(1969, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

_PEM = serialization.Encoding.PEM
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "rdzv authority")])


def new_key() -> tuple[str, str]:
    """Private and public."""
    key = ec.generate_private_key(ec.SECP256R1())
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()


def new_authority() -> str:
    """Its key, and then its certificate."""
    private, public = new_key()
    return private + _sign(private, public, _AUTHORITY, [])


def certificate_in(bundle: str) -> str:
    return x509.load_pem_x509_certificate(bundle.encode()).public_bytes(_PEM).decode()


def for_node(authority: str, public_key: str) -> str:
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "rdzv node")])
    return _sign(authority, public_key, name, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def for_coordinator(authority: str, public_key: str, addresses: Iterable[str]) -> str:
    """Nodes check its fixed name. The addresses are for other programs, and etcd's gateway is its own client."""
    names = [x509.DNSName(COORDINATOR_NAME), *(x509.IPAddress(ipaddress.ip_address(each)) for each in addresses)]
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, COORDINATOR_NAME)])
    return _sign(authority, public_key, name, [uses, x509.SubjectAlternativeName(names)])


def _sign(authority: str, public_key: str, name: x509.Name, extensions: list[x509.ExtensionType]) -> str:
    try:
        signer = serialization.load_pem_private_key(authority.encode(), password=None)
        key = serialization.load_pem_public_key(public_key.encode())
    except UnsupportedAlgorithm as error:
        raise ValueError(str(error)) from error
    if not (isinstance(signer, ec.EllipticCurvePrivateKey) and isinstance(key, ec.EllipticCurvePublicKey)):
        raise ValueError("the key is not on an elliptic curve")
    is_authority = name == _AUTHORITY
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = x509.CertificateBuilder(_AUTHORITY, name, key, x509.random_serial_number())
    builder = builder.not_valid_before(VALID_FROM).not_valid_after(VALID_UNTIL)
    for critical in (x509.BasicConstraints(ca=is_authority, path_length=None), usage):
        builder = builder.add_extension(critical, critical=True)
    # Python 3.13 insists on both identifiers.
    own_id = x509.SubjectKeyIdentifier.from_public_key(key)
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    for extension in (own_id, signer_id, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode()
