"""The keys of `--rdzv_conf`."""

from typing import Literal

from pydantic import BaseModel, Field, ValidationError
from torch.distributed.elastic.rendezvous import RendezvousParameters

from rdzv.base.console import say
from rdzv.base.errors import RdzvError


class Options(BaseModel, frozen=True):
    timeout: float = Field(900, gt=0)  # seconds to wait for etcd and for the minimum of nodes
    last_call_timeout: float = Field(2, ge=0)  # seconds that the first nodes wait for more
    lease_seconds: int = Field(2, ge=1)  # how long a silent worker can hold the others up
    protocol: Literal["http", "https"] = "http"
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None

    @staticmethod
    def of(parameters: RendezvousParameters) -> "Options":
        if unknown := sorted(parameters.config.keys() - Options.model_fields.keys()):
            say(f"Ignoring {', '.join(unknown)} in --rdzv_conf. Its keys are {', '.join(Options.model_fields)}.")
        try:
            return Options(**parameters.config)
        except ValidationError as error:
            first = error.errors()[0]
            raise RdzvError(f"--rdzv_conf {first['loc'][0]}={first['input']}: {first['msg']}.") from error
