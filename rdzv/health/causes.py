"""Why two machines cannot form a direct group, and what to do on their system. The doctor and the workers share it."""

from collections.abc import Mapping, Sequence
from ipaddress import ip_network

from rdzv.base.addresses import Endpoint, is_loopback
from rdzv.base.errors import Cause
from rdzv.health.probe_server import ProbeFailure
from rdzv.membership.place import System
from rdzv.membership.records import Member

_MIRRORED = (
    "put networkingMode=mirrored under [wsl2] in %UserProfile%\\.wslconfig. Then, in PowerShell as administrator:\n"
    "  Set-NetFirewallHyperVVMSetting -Name '{40E0AC32-46A5-438A-A0B2-2B479E8F2E90}' -DefaultInboundAction Allow\n"
    "  wsl --shutdown"
)
_LET_IN: dict[System, str] = {
    "Windows": (
        "mark the network as private (docs/windows.md). Then, as administrator, in the project's folder:\n"
        '  $python = .venv\\Scripts\\python -c "import psutil; print(psutil.Process().exe())"\n'
        # A dismissed firewall prompt leaves a block rule, which beats any allow rule.
        "  Get-NetFirewallApplicationFilter | Where-Object Program -eq $python | Get-NetFirewallRule "
        "| Where-Object Action -eq Block | Remove-NetFirewallRule\n"
        "  New-NetFirewallRule -DisplayName rdzv -Program $python -Direction Inbound -Protocol TCP -Profile Private "
        "-RemoteAddress LocalSubnet -Action Allow"
    ),
    "WSL2": _MIRRORED,
    "macOS": (
        "allow Python in System Settings > Network > Firewall > Options, "
        "and your terminal in Privacy & Security > Local Network."
    ),
    "Linux": "let the other PCs in on every TCP port; with ufw: sudo ufw allow from NETWORK",
}


def probe_endpoint(peer: Member, me: Member, coordinator_host: str) -> Endpoint:
    """A member on the coordinator's machine knows itself only as loopback."""
    on_coordinator = is_loopback(peer.address) and not is_loopback(me.address) and peer.place.route != "tunnel"
    return Endpoint(coordinator_host if on_coordinator else peer.address, peer.port)


def causes(members: Sequence[Member], failures: Sequence[Mapping[str, ProbeFailure]]) -> list[Cause]:
    """`failures` has, for each member, those that it could not reach. One cause stands for all pairs with its fix."""
    found: dict[str, tuple[dict[str, None], dict[str, None], str]] = {}
    for source, unreached in zip(members, failures, strict=True):
        for target in members:
            if target.id in unreached:
                why, fix = _explain(source, target, unreached[target.id])
                sources, targets, _ = found.setdefault(why, ({}, {}, fix))
                if source.name not in targets:  # of a cause that works both ways, tell one
                    sources[source.name] = targets[target.name] = None
    return [
        Cause(f"{', '.join(sources)} cannot reach {', '.join(targets)}, as {why}", fix)
        for why, (sources, targets, fix) in found.items()
    ]


def out_of_nat(member: Member) -> str:
    if member.place.system == "WSL2":
        return f"On {member.name}, {_MIRRORED}"
    return (
        f"Connect {member.name} to the Mac's own router. "
        "For a virtual machine, use bridged networking; for Docker, --network host."
    )


def _explain(source: Member, target: Member, failure: ProbeFailure) -> tuple[str, str]:
    for member in (target, source):
        if member.place.route == "tunnel":
            fix = f"Put {member.name} on the others' network, and give it the Mac's own address as --rdzv_endpoint."
            return f"{member.name} comes in through a forwarded port", fix
    name, address = target.name, target.address
    if target.place.route == "set by hand":
        fix = f"On {name}, unset RDZV_ADDRESS and leave out --local-addr."
        return f"{name} was told to offer {address}, which is not its address towards the coordinator", fix
    if target.place.route == "translated":
        return f"{name} ({address}) is behind NAT", out_of_nat(target)
    if failure == "no route" and not is_loopback(address):
        fix = f"Put both on one network, not a guest one. On {source.name}, turn off any VPN, or let it use the LAN."
        if source.place.system == "macOS":
            fix += "\nOn a Mac, allow your terminal in Privacy & Security > Local Network."
        fix += f"\nIf that is so, a firewall may be the cause. On {name}, {_let_in(target, source)}"
        return f"{source.name} has no route to {address}", fix
    where = "" if is_loopback(address) else f" ({address})"
    verb = "refuses" if failure == "refused" else "drops"
    isolation = "If it has no firewall, turn off the router's client isolation, and any VPN."
    return f"a firewall {verb} connections to {name}{where}", f"On {name}, {_let_in(target, source)}\n{isolation}"


def _let_in(target: Member, source: Member) -> str:
    address = target.address if is_loopback(source.address) else source.address
    network = ip_network(f"{address}/{64 if ':' in address else 24}", strict=False)  # as home routers have it
    return _LET_IN[target.place.system].replace("NETWORK", str(network))
