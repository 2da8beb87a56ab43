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
    identity: Identity = Identity()
    blames: dict[str, Fault] = {}  # the members that this one cannot work with
    aside: str = ""  # why it can be in no generation for now


class Generation(BaseModel, frozen=True):
    """One agreed list of members. Only a compare-and-swap replaces it, and it outlives every lease."""

    id: str  # random, because a counter would repeat after etcd loses its data
    parent: str | None
    members: tuple[str, ...]
    state: Literal["open", "broken", "finished"] = "open"
    newcomers: tuple[str, ...] = ()  # if it was formed to let these in, while its parent's members work on
    outcome: str = ""  # for workers, which run finished; for nodes, the script that opened a Replica


@dataclass(frozen=True)
class View:
    """What etcd shows of one role."""

    members: dict[str, Member]  # in order of arrival
    generation: Generation | None
    revision: int = 0  # at which the generation was written
