"""Where a machine sits in the network, as far as that can explain a failure."""

import os
import platform
import sys
from typing import Literal

from pydantic import BaseModel

from rdzv.base.addresses import is_loopback, machine_id
from rdzv.formats.hub_messages import HubInfo

System = Literal["Linux", "WSL2", "Windows", "macOS"]
Route = Literal["plain", "on the coordinator", "tunnel", "translated", "set by hand"]


class Place(BaseModel, frozen=True):
    system: System = "Linux"
    route: Route = "plain"  # how its address relates to the one that the coordinator sees

    @property
    def gloo_kind(self) -> str:
        """Gloo has one transport for Linux and another for the rest, whose addresses differ between those two."""
        return "Linux" if self.system == "WSL2" else self.system


def this_system() -> System:
    if sys.platform == "linux":
        return "WSL2" if "microsoft" in platform.release().lower() else "Linux"
    return "Windows" if sys.platform == "win32" else "macOS"


def locate(address: str, hub: HubInfo | None) -> Place:
    """Without a hub, nothing shows that an address is translated."""
    route: Route = "plain"
    if hub and hub.machine == machine_id():
        route = "on the coordinator"
    elif hub and hub.seen_as != address and os.environ.get("RDZV_ADDRESS"):
        route = "set by hand"
    elif hub and is_loopback(address):
        route = "tunnel"
    elif hub and hub.seen_as != address:
        route = "translated"
    return Place(system=this_system(), route=route)
