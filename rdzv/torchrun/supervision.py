"""Reports how a node's workers end in a line or two, in place of torchrun's tracebacks, and leaves no orphan."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

import psutil
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from rdzv import torch_private
from rdzv.base.console import count, say
from rdzv.base.failures import Failure, explain
from rdzv.base.orphans import OrphanGuard
from rdzv.base.timeouts import timeouts

_NOISY_LOGGERS = [
    "torch.distributed.elastic.agent.server.api",
    "torch.distributed.elastic.multiprocessing.api",
    "torch.distributed.elastic.multiprocessing.errors.error_handler",
]


def tidy_torchrun() -> None:
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _explain_agent
    if "TORCH_LOGS" not in os.environ and "LOGLEVEL" not in os.environ:
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).setLevel(logging.CRITICAL)
    torch_private.skip_name_lookups()


def _explain_agent(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, SignalException | KeyboardInterrupt):
        say("Stopped.")
    elif not isinstance(error, ChildFailedError):  # the supervisor has reported that one
        explain(kind, error, trace)


class Supervisor:
    def __init__(
        self,
        agent: torch_private.Agent,
        on_failure: Callable[[str, bool], None],
        on_success: Callable[[], None],
        follows_other_fault: Callable[[str], bool],
    ) -> None:
        """`on_failure` hears how the workers ended, and whether the node ends with them."""
        self._agent = agent
        self._on_failure = on_failure
        self._shown: set[str] = set()
        self._follows_other_fault = follows_other_fault
        self._orphan_guard = OrphanGuard()
        self._workers: list[psutil.Process] = []
        agent.subscribe(self._started, self._report, on_success)

    def kill_workers_soon(self) -> None:
        """A worker that waits for a lost peer cannot run its own handler of SIGTERM, and torchrun would wait 30 s."""
        timer = threading.Timer(timeouts.stuck_worker, _kill, [list(self._workers)])
        timer.daemon = True
        timer.start()

    def _started(self, pid: int) -> None:
        self._orphan_guard.watch(pid)
        with suppress(psutil.Error):
            self._workers = [*filter(psutil.Process.is_running, self._workers), psutil.Process(pid)]

    def _report(self, ended: list[ProcessFailure]) -> None:
        failures = [failure for one in ended if (failure := Failure.from_error_file(one.error_file_data))]
        # The others were stopped by the agent, because of this one.
        first = min(ended, key=lambda one: one.exitcode == -signal.SIGTERM)
        how = failures[0].text if failures else _how_it_ended(first)
        is_hopeless = bool(failures) and not failures[0].restart_may_help
        if not is_hopeless and self._follows_other_fault(how):
            self._agent.add_restart()
            self._on_failure(how, False)
            say("A worker has lost a peer. Restarting this node's workers, which does not count as a restart.")
            return
        self._on_failure(how, is_hopeless or not self._agent.restarts_left)
        if is_hopeless:
            self._agent.forbid_restarts()
            say(failures[0].text)
            return

        if not failures:
            what = how
        elif failures[0].text in self._shown:
            what = "A worker failed again in the same way"
        else:
            self._shown.add(failures[0].text)
            say(failures[0].text)
            what = "A worker failed with the error above"
        if left := self._agent.restarts_left:
            say(f"{what}. Restarting this node's workers ({count(left - 1, 'restart')} left).")
        else:
            say(f"{what}. This node stops, as it has no restart left (--max-restarts={self._agent.spec.max_restarts}).")


def _kill(workers: list[psutil.Process]) -> None:
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()


def _how_it_ended(failure: ProcessFailure) -> str:
    if failure.exitcode < 0:
        return f"Worker {failure.local_rank} was killed by {failure.signal_name()}"
    return f"Worker {failure.local_rank} exited with code {failure.exitcode}"
