"""Waiting for a transport in a way that the loss of a peer can interrupt."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from rdzv.base.threads import in_background

POLL_SECONDS = 0.025

Check = Callable[[float], None]
"""Is called with the seconds that a wait has lasted, and raises `GenerationBroken` to end it."""

Result = TypeVar("Result")


def interruptibly(call: Callable[[], Result], check: Check) -> Result:
    """Run a call that cannot be cancelled on a thread. If `check` raises, that thread is left running."""
    future, started = in_background(call, "rdzv-connect"), time.monotonic()
    while not wait([future], POLL_SECONDS).done:
        check(time.monotonic() - started)
    return future.result()
