"""The handle on a coordinator, which the `rdzv` command uses too."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

from rdzv.base.addresses import ETCD_PORT, LOOPBACK
from rdzv.base.console import Waiting
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.paths import SERVE_TOKEN, check_run_name
from rdzv.base.text import read_text
from rdzv.base.timeouts import timeouts
from rdzv.client.access import patiently
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.client.pairing.discovery import discover, given_access
from rdzv.membership.mirror import is_order_open, order_to_leave
from rdzv.membership.status import INTERVAL_SECONDS, NodeReport, WorkerReport, read_reports
from rdzv.server.background import serve_in_background
from rdzv.tools.control.logs import Timeline, is_of_node
from rdzv.tools.control.sharing import share
from rdzv.tools.control.status import RunStatus, describe, nodes_by_run
from rdzv.tools.control.stopping import StopRecord
from rdzv.tools.ssh.deploy import deploy
from rdzv.tools.ssh.hosts import read_hosts
from rdzv.tools.ssh.job import Job

POLL_SECONDS = 0.2


class Coordinator:
    """A running coordinator. `launch` and `share` work only on its own machine, where `directory` is its folder."""

    def __init__(self, endpoint: str | None = None, *, directory: str | Path = "outputs", rdzv_conf: str = "") -> None:
        self._etcd = Etcd(discover(given_access(endpoint, rdzv_conf), may_ask=True))
        self._hub = Hub.beside(self._etcd)
        self._directory = Path(directory).expanduser()
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def start(cls, directory: str | Path = "outputs", port: int = ETCD_PORT, tensorboard: bool = True) -> Self:
        """Run `rdzv serve` in the background, until `close` or the end of this process."""
        process = serve_in_background(Path(directory).expanduser(), port, tensorboard)
        coordinator = cls(f"{LOOPBACK}:{port}", directory=directory)
        coordinator._process = process
        return coordinator

    def close(self) -> None:
        """Stop the coordinator, if `start` started it."""
        if self._process:
            self._process.terminate()
            self._process.wait()

    def status(self, run: str | None = None) -> list[RunStatus]:
        """Every run, the live ones first, or only `run`. A sweep's name stands for all of its runs."""
        runs = describe(*read_reports(self._etcd), self._hub.runs() if self._hub else [])
        if run is not None and not (wanted := [each for each in runs if _is_called(each.name, run)]):
            raise RdzvError(f"There is no run called {run}. {_choices([each.name for each in runs], 'There are')}")
        return runs if run is None else wanted

    def stop(self, run: str, node: str | None = None) -> None:
        """End the run's nodes, or only `node`, after their step.

        Returns once the coordinator has the step at which the run stopped. If a node goes silent before that, the
        error says which PC holds it.
        """
        targets = self._live_nodes(run)
        if not targets:
            live = list(nodes_by_run(*read_reports(self._etcd)))
            raise RdzvError(f"No run called {run} is live. {_choices(live, 'Live are')}")
        if node is not None:
            names = [each.machine.name for each in targets]
            targets = [each for each in targets if node.lower() in (each.machine.name.lower(), each.machine.address)]
            if not targets:
                raise RdzvError(f"Run {run} has no node called {node}. {_choices(names, 'It has')}")
        for each in targets:
            order_to_leave(self._etcd, each.rdzv_id, each.node)
        self._wait_until_safe(run, targets, others_may_go_on=node is not None)

    def logs(self, run: str, node: str | None = None, follow: bool = False) -> Iterator[str]:
        """Every node's messages, by time. With `follow`, it goes on for as long as the run is live."""
        hub, waiting = self._require_hub(), Waiting(quiet_seconds=5)
        self.status(run)  # refuses an unknown name
        timeline = Timeline(hub, node)

        def new_entries() -> list[str]:
            return timeline.new_entries(each.name for each in hub.runs() if _is_called(each.name, run))

        def has_log() -> bool:
            return any(map(timeline.is_wanted, timeline.workers))

        live: list[str] = []
        while follow and (live := [each.machine.name for each in patiently(lambda: self._live_nodes(run))]):
            yield from patiently(new_entries)
            if node and not has_log() and not any(is_of_node(each, node.partition("/")[0]) for each in live):
                break
            if not timeline.workers:
                waiting.because(f"{run} has no log yet. It begins with the first step of an rdzv.Replica.")
            time.sleep(INTERVAL_SECONDS)
        yield from new_entries()
        if not has_log():
            names = sorted({*timeline.workers, *live})
            whose = f" of a node called {node}. {_choices(names, 'It has')}" if node else " yet."
            raise RdzvError(f"Run {run} has no log{whose}")

    def metrics(self, run: str) -> dict[str, list[tuple[int, float]]]:
        """Each curve's steps and values so far, by TensorBoard's tag."""
        return self._require_hub().curves(run)

    def remove(self, run: str) -> None:
        """Delete the coordinator's checkpoints, curves and logs of a run that is not live."""
        if run in nodes_by_run(*read_reports(self._etcd)):
            raise RdzvError(f"Run {run} is live. Stop it first: rdzv stop {run}")
        self._require_hub().remove(run)

    def share(self, path: str | Path) -> str:
        """Offer a file or folder to the nodes. Gives what to write for it in a setting."""
        return f"shared:{share(self._directory, Path(path))}"

    def launch(
        self,
        *arguments: str,
        name: str | None = None,
        hosts: str | Path = "hosts.txt",
        project: str | Path = ".",
        script: str = "train/main.py",
        nnodes: str | None = None,
        ssh_config: str | Path | None = None,
    ) -> dict[str, str | None]:
        """Start torchrun on every host, over SSH. Gives each one's problem, or None. Returns once all have started."""
        listed = read_hosts(Path(hosts).expanduser())
        job = Job(
            endpoint=str(self._etcd.endpoint),
            name=name and check_run_name(name),
            nnodes=nnodes or f"1:{max(8, len(listed))}",
            script=PurePosixPath(script.replace("\\", "/")).as_posix(),
            arguments=list(arguments),
        )
        return deploy(listed, Path(project).expanduser(), job, self._pairing_code(), ssh_config)

    def _wait_until_safe(self, run: str, targets: Sequence[NodeReport], others_may_go_on: bool) -> None:
        record = StopRecord(run, {each.node: each.machine.name for each in targets})
        waiting, seen_at = Waiting(quiet_seconds=5), time.monotonic()

        def note_outage(_: Unreachable) -> None:
            nonlocal seen_at
            seen_at = time.monotonic()  # the nodes need a moment to find etcd again

        def read_state() -> tuple[list[NodeReport], list[WorkerReport], list[str]]:
            silent = [each.node for each in targets if is_order_open(self._etcd, each.rdzv_id, each.node)]
            return *read_reports(self._etcd), silent

        while True:
            nodes, workers, silent = patiently(read_state, note_outage)
            record.update(workers)
            if left := [each.machine.name for each in nodes if each.node in record.names]:
                reasons = {record.names[w.node]: w.waiting for w in workers if w.waiting and w.node in record.names}
                details = "".join(f"\n  {name}: {reason}" for name, reason in sorted(reasons.items()))
                waiting.because(f"Waiting for {', '.join(left)} to finish the step and save.{details}")
                seen_at = time.monotonic()
            else:
                live = {each.node for each in nodes}
                if others_may_go_on and record.is_carried_on([each for each in workers if each.node in live], silent):
                    return
                stored = patiently(self._hub.runs, note_outage) if self._hub else None
                if not (problem := record.why_not_safe(silent, stored)):
                    return
                if time.monotonic() - seen_at > timeouts.stop_silence:
                    raise RdzvError(problem)
            time.sleep(POLL_SECONDS)

    def _pairing_code(self) -> str:
        try:
            return read_text(self._directory / SERVE_TOKEN) if self._etcd.access.server_name else ""
        except OSError as error:
            problem = f"Cannot read the pairing code in {error.filename}: {error.strerror}."
            raise RdzvError(f"{problem} Launch from the coordinator's machine, with its --dir.") from error

    def _live_nodes(self, run: str) -> list[NodeReport]:
        by_run = nodes_by_run(*read_reports(self._etcd))
        return [node for name, nodes in by_run.items() if _is_called(name, run) for node in nodes]

    def _require_hub(self) -> Hub:
        if not self._hub:
            raise RdzvError("This etcd has no hub, so logs and curves are in each node's outputs. `make etcd` has one.")
        return self._hub


def _is_called(name: str, asked: str) -> bool:
    return name == asked or name.startswith(f"{asked},")


def _choices(names: Sequence[str], opening: str) -> str:
    return f"{opening}: {', '.join(names[:20])}." if names else f"{opening} none."
