"""Python gives a set of strings another order in each process, and so a vocabulary or layers made from one.

PYTHONHASHSEED fixes that order, but only as Python starts. rdzv's torchrun handler sets it for its workers.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).resolve().parents[1]


def restart_with_one_hash_seed() -> None:
    """Only if this process is one of train/'s scripts, and the user has not chosen a seed."""
    if "PYTHONHASHSEED" in os.environ or sys.gettrace() or not _is_own_script():  # a debugger would lose its hold
        return
    if sys.platform == "win32" and "LOCAL_RANK" in os.environ:  # torchrun would end this process, and not its child
        return
    os.environ["PYTHONHASHSEED"] = "0"
    command = [sys.executable, *sys.orig_argv[1:]]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    # There, exec would hand the prompt back at once. Ctrl-C reaches the child by itself.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


def _is_own_script() -> bool:
    """It must follow Python's own flags. A notebook or a profiler that runs a script cannot be started again."""
    if not 0 < len(sys.argv) < len(sys.orig_argv):
        return False
    *flags, started = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if sys.argv[0] == "-m":  # while Python looks for the module
        return started.startswith("train.")
    return started == sys.argv[0] and "-m" not in flags and Path(started).resolve().parent == TRAIN
