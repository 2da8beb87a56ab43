"""What members write to etcd."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from rdzv.base.console import plain_name
from rdzv.base.identity import Identity
from rdzv.membership.place import Place

Role = Literal["nodes", "workers"]
Fault = Literal["gone", "hung", "unreachable"]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
NO_LINK = 1  # the bytes a second of one that could not be timed


class Link(BaseModel, frozen=True):
    bytes_per_second: float = Field(gt=0)  # in each direction, while both are in use
    round_trip: Seconds = 0
    is_relayed: bool = False


class Speed(BaseModel, frozen=True):
    """What a worker has measured, for the choice of the nodes that train."""

    batch_seconds: Seconds = 0  # for all micro-batches of a step; 0: not timed yet
    pieces: int = Field(default=1, ge=1)  # in which that work is shared out
    update_seconds: Seconds = 0
    step_seconds: Seconds | None = None
    measured_in: str | None = None  # the generation whose steps take that long
    excess_seconds: Seconds = 0  # beyond the forecast, of a step in the last group that it was part of
    step: int = 0  # that it holds, or can load
    state_bytes: int = 0  # that a heal would send
    links: dict[str, Link] | None = None  # by node; None: not timed yet


class Member(BaseModel, frozen=True):
    """A node or a worker. The record lives as long as its lease."""

    id: str
    node: str
    name: Annotated[str, AfterValidator(plain_name)]
    address: Annotated[str, AfterValidator(lambda text: str(ip_address(text)))]
    port: int = Field(default=0, ge=0, le=65535)  # of its probe server
    node_port: int = Field(default=0, ge=0, le=65535)  # of its torchrun's probe server, which can answer for it
    place: Place = Place()
    min_nodes: int = 1
    max_nodes: int = 1
    workers: int = 1  # how many a node starts
    node_rank: int = 0
    script: str = ""
    sweep: str = ""
    job: int = 0  # in that sweep
    finished: tuple[str, ...] = ()  # the runs that its script has been through
    identity: Identity = Identity()
    blames: dict[str, Fault] = {}  # the members that this one cannot work with
    aside: str = ""  # why it can be in no generation for now
    speed: Speed | None = None  # None: the run is to use every node
    standby: Annotated[str, AfterValidator(lambda text: " ".join(text.split()))] = ""  # why its node should not train
    decided_in: str | None = None  # the generation for which `standby` holds; "" before the first


class Generation(BaseModel, frozen=True):
    """One agreed list of members. Only a compare-and-swap replaces it, and it outlives every lease."""

    id: str  # random, because a counter would repeat after etcd loses its data
    parent: str | None
    members: tuple[str, ...]
    state: Literal["open", "broken", "finished"] = "open"
    newcomers: tuple[str, ...] = ()  # if it was formed to let these in, while its parent's members work on
    outcome: str = ""  # for workers, which run finished; for nodes, the script that opened a Replica


@dataclass(frozen=True, eq=False)
class View:
    """What etcd shows of one role. It never changes, so what follows from it can be cached."""

    members: dict[str, Member]  # in order of arrival
    generation: Generation | None
    revision: int = 0  # at which the generation was written
