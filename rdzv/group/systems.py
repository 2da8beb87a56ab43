"""Which systems can share a Gloo group."""

from collections.abc import Sequence

from rdzv.base.errors import Cause
from rdzv.membership.records import Member


def mixed_systems(members: Sequence[Member]) -> Cause | None:
    first = members[0]
    for other in members:
        if other.place.gloo_kind != first.place.gloo_kind:
            systems = f"{first.name} runs {first.place.system} and {other.name} runs {other.place.system}"
            fix = "Use one system on all nodes. WSL2 makes a Windows PC a Linux one (docs/windows.md)."
            return Cause(f"{systems}, which Gloo cannot join", fix)
    return None
