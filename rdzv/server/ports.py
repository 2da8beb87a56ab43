"""Whether a port is free and, if not, who has it."""

import shutil
import socket
import subprocess
from contextlib import suppress

import psutil


def holder_of(port: int) -> str | None:
    """None if the port is free."""
    try:
        # macOS lets us bind every adapter while another program has loopback, so try both.
        for address in ("", "127.0.0.1"):
            socket.create_server((address, port)).close()
    except PermissionError:
        return "the system, which reserves it"
    except OSError:
        with suppress(psutil.Error):
            if pid := _listener(port):
                process = psutil.Process(pid)
                return f"{process.name()} (pid {pid}: {' '.join(process.cmdline())[:100]})"
        return "a program of another user"
    return None


def _listener(port: int) -> int | None:
    with suppress(psutil.AccessDenied):
        listening = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        return next((each.pid for each in listening if each.laddr and each.laddr.port == port), None)
    # On macOS only root may list all connections, but lsof shows a user's own.
    if lsof := shutil.which("lsof") or shutil.which("/usr/sbin/lsof"):
        pids = subprocess.run([lsof, "-t", f"-iTCP:{port}", "-sTCP:LISTEN"], capture_output=True).stdout.split()
        return int(pids[0]) if pids else None
    return None
