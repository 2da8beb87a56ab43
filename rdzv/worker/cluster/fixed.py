"""Under another launcher (c10d, static, torch's own etcd handler): one group, from RANK and WORLD_SIZE."""

import os
import re

from rdzv.base.console import Waiting, worker_name
from rdzv.client.launch import DEFAULT_ID
from rdzv.group.base import Alone, Group, operation_timeout
from rdzv.group.gloo import GlooGroup
from rdzv.group.launcher import meet
from rdzv.group.transports import Transports
from rdzv.worker.cluster.base import Cluster, WorkerInfo


class FixedCluster(Cluster):
    def __init__(self) -> None:
        given = os.environ.get("TORCHELASTIC_RUN_ID", DEFAULT_ID)
        made_up = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", given)  # by --standalone
        self.rdzv_id = None if given == DEFAULT_ID or made_up else given
        self._formed = False

    def enter(self, worker: WorkerInfo) -> None:
        self._transports = Transports(worker_name(), worker.device)

    def must_meet(self) -> bool:
        return True

    def next_group(self) -> Group:
        if self._formed:
            raise RuntimeError("A worker was lost. Only --rdzv_backend=etcd can go on without a restart.")
        self._formed = True
        meeting = meet(self._transports.offer, operation_timeout())
        if len(meeting.nodes) == 1:
            return Alone()
        waiting = Waiting(quiet_seconds=0)

        def check(seconds: float) -> None:
            if seconds > 30:
                waiting.because("Still waiting for the other workers to finish this step.")

        gloo = GlooGroup(meeting.store, meeting.rank, meeting.nodes, meeting.address, check)
        return self._transports.fastest(gloo, meeting.offers, meeting.store, check)
