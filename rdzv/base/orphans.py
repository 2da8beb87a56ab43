"""Ends a process's children when it is killed and cannot end them itself.

A small helper process reads their ids from a pipe. The pipe closes however the parent ends, on any system.
"""

import atexit
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

GRACE_SECONDS = 30  # as long as torchrun gives a worker to save


class OrphanGuard:
    def __init__(self) -> None:
        command = [sys.executable, "-P", __file__]
        self._helper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        atexit.register(self.close)

    def close(self) -> None:
        """End whichever children still run, and then the helper."""
        atexit.unregister(self.close)
        self._helper.communicate()

    def watch(self, pid: int) -> None:
        assert self._helper.stdin is not None
        with suppress(OSError):
            self._helper.stdin.write(b"%d\n" % pid)


def _guard() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Windows, Ctrl-C reaches all who share the console
    children = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            children.append(psutil.Process(int(line)))  # psutil notices if the id is used again
    for child in children:
        with suppress(psutil.Error):
            child.terminate()
    for child in psutil.wait_procs([child for child in children if child.is_running()], GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            child.kill()


if __name__ == "__main__":
    _guard()
