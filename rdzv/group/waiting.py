"""Waiting for a transport in a way that the loss of a peer can interrupt."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

POLL_SECONDS = 0.025

Check = Callable[[float], None]
"""Hears how many seconds a wait has lasted, and raises `GenerationBroken` to end it."""

Result = TypeVar("Result")


def in_background(call: Callable[[], Result], name: str) -> Future[Result]:
    """Unlike an executor's thread, this one does not hold up the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


def interruptibly(call: Callable[[], Result], check: Check) -> Result:
    """For a call that cannot be cancelled. If `check` raises, the call is left to itself."""
    future, started = in_background(call, "rdzv-connect"), time.monotonic()
    while not wait([future], POLL_SECONDS).done:
        check(time.monotonic() - started)
    return future.result()
