"""Whether the cluster is worth it, and what would help. Each forecast starts from what was measured."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rdzv.sync.settings import ModeName
from rdzv.sync.speed.balance import best_seconds
from rdzv.sync.speed.profile import Profile

GOOD = 0.8  # of the nodes' summed speeds
WORTH_A_CHANGE = 1.1
BATCH_FACTORS = (2, 4, 8, 16)


@dataclass(frozen=True)
class Costs:
    """What the other modes would do with this model."""

    compressed_fraction: float  # of the bytes, under PowerSGD
    compressing_seconds: float
    merge_every: int
    warmup_steps: int
    round_trip: float  # seconds of a sum that carries nothing, which only `stream` can save
    streamed_fraction: float = 0  # of the bytes, to each peer


def table(profile: Profile) -> str:
    width = max(map(len, profile.names))
    lines = [f"  {'':{width}}  share  compute     wait     sync"]
    for rank, name in enumerate(profile.names):
        times = "".join(f"{1000 * seconds:6.0f} ms" for seconds in profile.times_of(rank).values())
        lines.append(f"  {name:{width}}  {profile.share_of(rank):5.0%}{times}")
    return "\n".join(lines)


def is_good(profile: Profile) -> bool:
    return profile.speedup >= max(WORTH_A_CHANGE, GOOD * profile.ideal_speedup)


def verdict(profile: Profile) -> str:
    fastest = min(profile.alone, key=profile.alone.__getitem__)
    judgement = "is worth it" if profile.speedup >= WORTH_A_CHANGE else "is not worth it as it is"
    return (
        f"The cluster {judgement}: it runs at {profile.speedup:.2f} times the speed of {fastest} alone, "
        f"of a possible {profile.ideal_speedup:.2f}. In a step of {1000 * profile.seconds:.0f} ms:\n{table(profile)}"
    )


def advice(profile: Profile, mode: ModeName, costs: Costs, links: Mapping[str, float], why_all_train: str = "") -> str:
    """`links` has the speed of each node's link, in any unit. If it is empty, no node is advised to leave."""
    fewer_nodes = dict(_gains_of_fewer_nodes(profile, links))
    after = dict.fromkeys(("powersgd", "diloco"), f", after its {costs.warmup_steps} exact steps")
    options = {f"sync={name}{after.get(name, '')}": gain for name, gain in gains_of_modes(profile, mode, costs).items()}
    options |= dict(_gains_of_other_batches(profile)) | fewer_nodes
    lines = [
        f"  {change}: {gain:.2f} times as fast as now"
        for change, gain in sorted(options.items(), key=lambda option: -option[1])
        if gain >= WORTH_A_CHANGE
    ]
    if not lines:
        return "No setting would help much."
    if why_all_train and max(fewer_nodes.values()) >= WORTH_A_CHANGE:
        lines.append(why_all_train)
    return "\n".join(["What to expect of each change (docs/speed.md says what it gives up):", *lines])


def gains_of_modes(profile: Profile, mode: ModeName, costs: Costs) -> dict[str, float]:
    """The speed-up to expect of each other mode. Only `exact` and `half` load the link enough for a forecast."""
    if mode not in ("exact", "half"):
        return {}
    last = profile.last_to_arrive
    trip = min(costs.round_trip, last.exchange)
    whole = (last.exchange - trip + last.ahead) * (2 if mode == "half" else 1)  # to send all in 32 bits
    rest = profile.seconds - profile.sync_seconds
    syncs = {
        "half": trip + last.packing + max(0, whole / 2 - last.ahead),
        "powersgd": 2 * trip + costs.compressing_seconds + whole * costs.compressed_fraction,
        "diloco": trip + (2 * trip + whole / 2 + 2 * costs.compressing_seconds) / costs.merge_every,
        "stream": costs.compressing_seconds + max(0, whole * costs.streamed_fraction * len(profile.paces) / 2 - rest),
    }
    return {name: profile.seconds / (rest + sync) for name, sync in syncs.items() if name != mode}


def _gains_of_other_batches(profile: Profile) -> Iterator[tuple[str, float]]:
    paces, pieces, seconds = profile.paces, profile.pieces, profile.seconds
    overhead = max(profile.sync_seconds, seconds - best_seconds(paces, pieces))
    for factor in BATCH_FACTORS:
        gain = factor * seconds / (best_seconds(paces, factor * pieces) + overhead)
        if gain * profile.speedup >= GOOD * profile.ideal_speedup or factor == BATCH_FACTORS[-1]:
            yield f"trainer.global_batch {factor} times as large", gain
            break
    halved = [pace._replace(per_piece=pace.per_piece / 2) for pace in paces]
    yield "trainer.micro_batch half as large", seconds / (best_seconds(halved, 2 * pieces) + overhead)


def _gains_of_fewer_nodes(profile: Profile, links: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    alone, seconds = profile.alone, profile.seconds
    if links:
        node = min(links, key=lambda node: _seconds_without(node, profile, links))
        yield f"leaving {profile.name_of(node)} out", seconds / _seconds_without(node, profile, links)
    yield f"{min(alone, key=alone.__getitem__)} alone", 1 / profile.speedup


def _seconds_without(node: str, profile: Profile, links: Mapping[str, float]) -> float:
    def traffic(workers: int) -> float:
        return (workers - 1) / workers  # proportional to the bytes of a ring all-reduce

    rest = [pace for pace, at in zip(profile.paces, profile.nodes, strict=True) if at != node]
    quicker = min(speed for at, speed in links.items() if at != node) / min(links.values())
    last = profile.last_to_arrive
    factor = traffic(len(rest)) / traffic(len(profile.paces)) / quicker
    sync = last.packing + max(0, (last.exchange + last.ahead) * factor - last.ahead) + last.merge * factor
    return best_seconds(rest, profile.pieces) + sync
