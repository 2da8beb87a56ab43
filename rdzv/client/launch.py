"""What torchrun's command line says about the run. The agent hands it to its workers in one variable."""

import os

from pydantic import BaseModel

from rdzv.base.failures import LAUNCH_VARIABLE
from rdzv.client.access import Access

DEFAULT_ID = "none"  # torchrun's value when --rdzv_id is left out


class Launch(BaseModel, frozen=True):
    access: Access
    rdzv_id: str
    node: str
    min_nodes: int
    max_nodes: int
    lease_seconds: int
    node_port: int = 0  # of torchrun's probe server
    pulses: str = ""  # the name of the memory that torchrun shares with its workers

    def export(self) -> None:
        os.environ[LAUNCH_VARIABLE] = self.model_dump_json()

    @staticmethod
    def inherited() -> "Launch | None":
        text = os.environ.get(LAUNCH_VARIABLE)
        return Launch.model_validate_json(text) if text else None
