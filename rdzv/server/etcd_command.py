"""The command that starts the coordinator's etcd, with flags that 3.4 to 3.7 share."""

from pathlib import Path

from rdzv.base.addresses import LOOPBACK, free_port
from rdzv.base.timeouts import timeouts
from rdzv.client.access import COORDINATOR_NAME
from rdzv.server.authority import Authority
from rdzv.server.etcd_binary import EtcdBinary


def etcd_command(binary: EtcdBinary, data: Path, port: int, authority: Authority | None) -> list[str]:
    """Without an authority, it is open to anyone."""
    scheme = "https" if authority else "http"
    clients, peers = f"{scheme}://0.0.0.0:{port}", f"{scheme}://{LOOPBACK}:{free_port()}"
    flags = {
        "name": COORDINATOR_NAME,
        "data-dir": data,
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"{COORDINATOR_NAME}={peers}",
        "heartbeat-interval": 50,  # with the election timeout, this allows leases of one second
        "election-timeout": 500,
        "auto-compaction-mode": "periodic",
        "auto-compaction-retention": f"{timeouts.etcd_history}s",
    }
    if authority:
        own, trusted = authority.server_file, authority.certificate_file
        tls = {"cert-file": own, "key-file": own, "trusted-ca-file": trusted, "client-cert-auth": "true"}
        # The port for other members serves clients too, though only on loopback.
        flags |= {f"{side}{name}": value for side in ("", "peer-") for name, value in tls.items()}
    elif binary.has_v2_api:
        flags["enable-v2"] = "true"
    return [str(binary.path), *(f"--{name}={value}" for name, value in flags.items())]
