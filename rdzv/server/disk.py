"""Whether the coordinator's disk can hold etcd."""

import shutil
from pathlib import Path

from rdzv.base.errors import DISK_FIX
from rdzv.base.files import scratch_in

ETCD_MB = 140  # it sets aside two log files of 64 MB as it starts


def disk_trouble(directory: Path) -> str | None:
    try:
        if shutil.disk_usage(directory).free < ETCD_MB * 10**6:
            return f"The disk of {directory.resolve()} is full: etcd needs {ETCD_MB} MB free. Make room on it."
        probe = scratch_in(directory)
        try:
            probe.write_bytes(b"probe")
        finally:
            probe.unlink(missing_ok=True)
    except OSError as error:
        return f"Cannot write to {directory.resolve()}: {error.strerror}. {DISK_FIX}"
    return None
