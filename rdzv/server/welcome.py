"""What `rdzv serve` prints once it is ready."""

import shutil
from pathlib import Path

from rdzv.base.addresses import HUB_PORT_OFFSET, LOOPBACK, lan_addresses
from rdzv.server.etcd_binary import EtcdBinary


def welcome(directory: Path, port: int, etcd: EtcdBinary, tensorboard: str | None, code: str | None) -> str:
    """`tensorboard` is its URL. `code` is the pairing code, which an open coordinator lacks."""
    address, *others = lan_addresses() or [LOOPBACK]
    version = ".".join(map(str, etcd.version))
    if code:
        security = f"Pairing code: {code}  (each PC asks for it once)"
    else:
        security = "With --open, anyone on this network can read and change the runs."
        version += ", v2 API on" if etcd.has_v2_api else ", which has no v2 API"
    lines = [
        "The coordinator is ready. Ctrl-C stops it.",
        f"  etcd         {address}:{port} (version {version})",
        f"  hub          {address}:{port + HUB_PORT_OFFSET}",
        f"  TensorBoard  {tensorboard or 'off'}",
        f"  runs         {directory.resolve() / 'runs'}",
        "",
        security,
        "",
        "On each PC, in its copy of this project, with .venv activated:",
        "",
        f"  torchrun --rdzv_backend=etcd --rdzv_endpoint={address}:{port} --nnodes=1:8 --nproc_per_node=1 "
        "--max-restarts=3 train/main.py",
        "",
    ]
    if shutil.which("caffeinate"):
        lines.append("This Mac stays awake meanwhile, but not with its lid closed. Keep it open and plugged in.")
    if others:
        lines.append(f"If the PCs cannot reach {address}, this machine also has {', '.join(others)}.")
    if address == LOOPBACK:
        lines.append("This machine is on no network, so only nodes on it can join.")
    return "\n".join(lines)
