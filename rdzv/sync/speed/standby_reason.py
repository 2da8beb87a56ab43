"""Telling the user why a node is on standby, and which setting would put it to use."""

from collections.abc import Iterator, Mapping

from rdzv.membership.records import NO_LINK
from rdzv.sync.speed.advice import BATCH_FACTORS, WORTH_A_CHANGE
from rdzv.sync.speed.forecast import Forecast, Node, Nodes
from rdzv.sync.speed.selection import GAIN_TO_GROW
from rdzv.sync.traffic import Traffic

WORTH_ANOTHER_BATCH = 1.3  # as the learning rate would have to be tuned again


def explain(forecast: Forecast, spare: Node, chosen: Nodes, other_modes: Mapping[str, Traffic]) -> str:
    """`other_modes` has what a step would send under each other setting of `sync`."""
    together = [node for node in forecast.nodes if node in chosen or node is spare]
    with_it, without = forecast.step_seconds(together), forecast.step_seconds(chosen)
    why = f"{spare.name} is on standby: a step takes {_duration(without)} without it, and {_duration(with_it)} with it."
    if GAIN_TO_GROW * with_it < without:
        heal = _duration(forecast.heal_seconds(together))
        return f"{why} The steps that are left would not make up for the {heal} that it takes to send it the state."
    link = forecast.link_among(together)
    compute, modelled = forecast.compute_seconds(together), forecast.modelled_seconds(together)
    if GAIN_TO_GROW * compute > forecast.compute_seconds(chosen):
        why += " It would get too little of the batch."
    if link.bytes_per_second <= NO_LINK:
        return f"{why} Its link could not be timed. It is tried again every minute, and `rdzv doctor` can tell why."
    if modelled > GAIN_TO_GROW * compute and GAIN_TO_GROW * modelled > without:
        way = "The relay" if link.is_relayed else "The link"
        mbit, trip = 8e-6 * link.bytes_per_second, _duration(link.round_trip)
        why += f" {way} carries {mbit:,.0f} Mbit/s, with a round trip of {trip}."
    changes = [
        f"{change} ({gain:.1f} times as fast)" for change, gain in _changes(forecast, together, chosen, other_modes)
    ]
    uses = (
        f"To put it to use (see docs/speed.md): {', or '.join(changes)}."
        if changes
        else "No setting would make it pay."
    )
    return f"{why} {uses} With trainer.standby=off it trains anyway."


def _changes(
    forecast: Forecast, together: Nodes, chosen: Nodes, other_modes: Mapping[str, Traffic]
) -> Iterator[tuple[str, float]]:
    def gain(changed: Forecast) -> float:
        """Of the spare, once the setting is changed."""
        with_it, without = (
            changed.step_seconds([node for node in changed.nodes if node.id in {each.id for each in nodes}])
            for nodes in (together, chosen)
        )
        return without / with_it

    modes = {f"sync={name}": gain(Forecast(forecast.nodes, traffic)) for name, traffic in other_modes.items()}
    batches = {f"trainer.global_batch {n} times as large": gain(forecast.with_batch(n)) for n in BATCH_FACTORS}
    pieces = {f"trainer.micro_batch {n} times smaller": gain(forecast.with_batch(1, n)) for n in (2, 4)}
    for kind, least in ((modes, WORTH_A_CHANGE), (pieces, WORTH_A_CHANGE), (batches, WORTH_ANOTHER_BATCH)):
        best = max(kind.values(), default=0)
        if best >= least:  # the mildest change that gets near the best of its kind
            yield next(each for each in kind.items() if each[1] >= max(least, best / WORTH_A_CHANGE))


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.{0 if seconds >= 0.01 else 1}f} ms"
