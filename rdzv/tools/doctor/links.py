"""Checks of the links and versions, from a survey's findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rdzv.base.console import count
from rdzv.group.systems import mixed_systems
from rdzv.health.causes import causes
from rdzv.health.survey import HUB, Findings
from rdzv.tools.doctor.results import Check, Link, failed, passed, warning

SLOW_MBIT = 300


def names_of(everyone: Sequence[Findings]) -> dict[str, str]:
    """By id. PCs that share a name get their addresses too."""
    names = Counter(each.member.name for each in everyone)
    members = [each.member for each in everyone]
    return {each.id: f"{each.name} ({each.address})" if names[each.name] > 1 else each.name for each in members}


def links_of(everyone: Sequence[Findings]) -> list[Link]:
    names = names_of(everyone) | {HUB: "the hub"}
    return [
        Link(
            source=names[findings.member.id],
            target=name,
            reached=not reply.failure,
            latency_ms=None if reply.failure else round(1000 * reply.seconds, 2),
            mbit_per_second=round(8e-6 * reply.bytes_per_second, 1) or None,
        )
        for findings in everyone
        for id_, name in names.items()
        if (reply := findings.replies.get(id_))
    ]


def link_checks(everyone: Sequence[Findings], silent: Sequence[str], has_hub: bool) -> Iterator[Check]:
    """`silent` names those that were asked, and did not report."""
    members = [each.member for each in everyone]
    for name in silent:
        yield failed("links", f"{name} did not report", "It may be frozen, or may just have left. Try again.")
    failures = [{id_: reply.failure for id_, reply in each.replies.items() if reply.failure} for each in everyone]
    relay = "\nMeanwhile a run uses the relay, which is slower." if has_hub else ""
    found = causes(members, failures)
    yield from (failed("links", cause.what, cause.fix + relay) for cause in found)
    for member in (member for member, unreached in zip(members, failures, strict=True) if HUB in unreached):
        yield failed("links", f"{member.name} cannot reach the hub", "On the Mac, allow Python in the firewall.")
    if len(members) < 2:
        detail = f"{count(len(members), 'PC')} here. For the links between PCs, run this during a run"
        yield passed("links", f"{detail}, or on each with --nodes N")
        return
    if not found:
        yield passed("links", f"all {len(members)} PCs reach each other, in both directions")
    if mixed := mixed_systems(members):
        yield (warning if has_hub else failed)("systems", mixed.what, mixed.fix + relay)
    timed = [link for link in links_of(everyone) if link.mbit_per_second and link.target != "the hub"]
    slowest = min(timed, key=lambda link: link.mbit_per_second or 0, default=None)
    if slowest and (slowest.mbit_per_second or 0) < SLOW_MBIT:
        detail = f"{slowest.source} receives from {slowest.target} at {slowest.mbit_per_second:.0f} Mbit/s"
        yield warning(
            "speed", detail, "Use a cable and a Gigabit switch, or sync=stream. A live run also takes its share."
        )


def version_checks(machines: Mapping[str, Mapping[str, str]], coordinator: Mapping[str, str] | None) -> list[Check]:
    """The coordinator's Python and torch do not matter, and it needs only to speak the nodes' protocol."""
    same_project = "Copy the same project to each machine, and start `make etcd` again."
    checks = []
    if spread := _spread("rdzv", machines):
        checks.append(failed("versions", spread, f"A node whose code differs is turned away. {same_project}"))
    elif coordinator and (spread := _spread("rdzv", {**machines, "the coordinator": coordinator})):
        checks.append(warning("versions", spread, same_project))
    if spread := _spread("torch", machines):
        checks.append(warning("versions", spread, "Builds may differ. For one version, run the installer on each."))
    if spread := _spread("Python", machines):
        checks.append(passed("versions", f"{spread}, which is allowed"))
    return checks or [passed("versions", "the same everywhere" if machines else "no PC is here to compare")]


def _spread(package: str, machines: Mapping[str, Mapping[str, str]]) -> str | None:
    holders: dict[str, list[str]] = defaultdict(list)
    for name, versions in machines.items():
        holders[versions.get(package, "none")].append(name)
    listing = "; ".join(f"{version} on {', '.join(names)}" for version, names in holders.items())
    return f"{package} is {listing}" if len(holders) > 1 else None
