"""torchrun gives the signs of life that a worker cannot give while one call holds its GIL.

It renews the lease of each worker whose process runs, and names those workers at its own probe server. It also times
such a call, so that one that never ends is a hang like any other. A frozen or unplugged node falls silent as a whole.
"""

import json
from contextlib import suppress

import psutil

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.pulse import TICK_SECONDS, Pulse, Pulses, activity_key
from rdzv.health.verdict import judge_own_work
from rdzv.membership.session import BEATS_PER_LEASE, Session

_NOT_RUNNING = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
MISSED_TICKS = 2  # one may be missed by chance, as the two clocks are not in step


class StandIn:
    def __init__(self, session: Session, workers: int, lease_seconds: int) -> None:
        self._session = session
        self._lease_seconds = lease_seconds
        self.pulses = Pulses(workers)
        self._workers: dict[int, _Worker] = {}  # by local rank
        start_thread(self._keep_timing, "rdzv-stand-in-clock")
        start_thread(self._keep_renewing, "rdzv-stand-in")

    def running(self) -> str:
        """The ids of the workers that are neither dead nor suspended."""
        return " ".join(worker.id for worker in self._running())

    def _running(self) -> list["_Worker"]:
        return [worker for worker in list(self._workers.values()) if worker.is_running]

    def _keep_timing(self) -> None:
        while not self._session.closed.wait(TICK_SECONDS):
            for rank, pulse in enumerate(self.pulses.each):
                with suppress(psutil.Error):
                    if pulse.pid and not (rank in self._workers and self._workers[rank].is_current):
                        self._workers[rank] = _Worker(pulse)
                    if (worker := self._workers.get(rank)) and worker.tick():
                        self._judge(rank, worker)

    def _judge(self, rank: int, worker: "_Worker") -> None:
        """As the worker's watchdog would, if it could run."""
        activity, last = worker.pulse.activity, self._session.mirror.view("workers").generation
        state = judge_own_work(
            activity,
            was_dropped=last is not None and (worker.id not in last.members or last.state != "open"),
            run_has_ended=last is not None and last.state == "finished",
        )
        if state != "well" and not worker.was_named:
            worker.was_named = True
            say(
                f"Worker {rank} has been {activity.work or 'busy'} for {activity.seconds:.0f} s, "
                "far longer than usual, and is in one call that holds Python's GIL. "
                f"`py-spy dump --pid {worker.process.pid}` shows where."
            )
        if state == "must exit":
            say(f"Ending worker {rank}. The others went on without it.")
            worker.process.kill()

    def _keep_renewing(self) -> None:
        """Also while a worker ticks: a run of short calls can starve its heartbeat as one long call does."""
        mirror = self._session.mirror
        while not self._session.closed.wait(self._lease_seconds / BEATS_PER_LEASE):
            for worker in self._running():
                with suppress(RdzvError):
                    if record := mirror.entry(f"workers/members/{worker.id}"):
                        mirror.etcd.keep_alive(record.lease, timeout=max(1, self._lease_seconds / 2))
                    activity = worker.pulse.activity
                    if worker.is_held and activity.seconds > timeouts.hang:
                        # Under the node's lease: if etcd has lost the worker's, it cannot take a new one now.
                        key = mirror.prefix + activity_key(worker.id)
                        mirror.etcd.put(key, json.dumps(activity).encode(), self._session.lease)


class _Worker:
    def __init__(self, pulse: Pulse) -> None:
        self.pulse = pulse
        self.id: str = pulse.member_id.decode()
        self.process = psutil.Process(pulse.pid)
        self.was_named = False
        self._ticks = -1
        self._missed = 0

    @property
    def is_current(self) -> bool:
        return bool(self.pulse.pid == self.process.pid and self.pulse.member_id.decode() == self.id)

    @property
    def is_running(self) -> bool:
        with suppress(psutil.Error):
            return self.is_current and self.process.is_running() and self.process.status() not in _NOT_RUNNING
        return False

    @property
    def is_held(self) -> bool:
        return self._missed >= MISSED_TICKS

    def tick(self) -> bool:
        """Whether the GIL is being held, in which case this tick counts in the place of the worker's own."""
        if self.pulse.ticks != self._ticks:
            self._ticks, self._missed, self.was_named = self.pulse.ticks, 0, False
        else:
            self._missed += 1
        if counts := self.is_held and self.is_running:
            self.pulse.held_seconds += self.pulse.tick_seconds
        return counts
