"""Threads that do not hold up the exit, and that speak on the console of whoever started them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

Result = TypeVar("Result")


def start_thread(call: Callable[[], object], name: str, *, daemon: bool = True) -> threading.Thread:
    thread = threading.Thread(target=copy_context().run, args=[call], name=name, daemon=daemon)
    thread.start()
    return thread


def in_background(call: Callable[[], Result], name: str) -> Future[Result]:
    """For a call that may never return. An executor would wait for it at the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    start_thread(run, name)
    return future
